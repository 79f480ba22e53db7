"""Helpers over MLIR's Python bindings that the frontend's passes share."""

import collections
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from iree.compiler import ir, passmanager
from iree.compiler.dialects import arith, cf, func, tensor

from ktiree.compiler.frontend.client import CHECK_MARK

TO_LINALG = "iree-stablehlo-input-transformation-pipeline"
_RUN_BY_THE_HOST = {"builtin.module", "func.func", "util.func", "stablehlo.if", "stablehlo.case", "stablehlo.while"}
_RUN_BY_THE_HOST |= {"scf.if", "scf.index_switch", "scf.for", "scf.while", "scf.execute_region"}


class SourceError(Exception):
    """An error in the user's source, with the line of the operation `at`."""

    def __init__(self, message: str, at: Any = None) -> None:
        super().__init__(message)
        self.line = None if at is None else line_of(at.location)


def line_of(location: Any) -> int | None:
    found = re.search(r'"-":([1-9]\d*):', str(location))
    return int(found[1]) if found else None


def run_passes(module: Any, *passes: str) -> None:
    passmanager.PassManager.parse(f"builtin.module({','.join(passes)})").run(module.operation)


def public_functions(module: Any) -> list[Any]:
    functions = [each for each in module.body if isinstance(each, func.FuncOp) and not each.is_external]
    return [each for each in functions if each.sym_visibility is None or each.sym_visibility.value == "public"]


def operations_in(parent: Any) -> Iterator[Any]:
    """Yields the operations at any depth, each after those inside it. It is safe to erase the latest one."""
    for operation in [each for region in parent.regions for block in region for each in block]:
        yield from operations_in(operation)
        yield operation


def replace(operation: Any, results: Sequence[Any]) -> None:
    for old, new in zip(operation.results, results, strict=True):
        old.replace_all_uses_with(new)
    operation.erase()


def rewrite(parent: Any, rewrites: Mapping[str, Callable[[Any], Any]]) -> None:
    """Applies the rewrite for each operation's name, which returns a result, a list of them, or None to keep it."""
    for operation in operations_in(parent):
        if function := rewrites.get(name_of(operation)):
            with ir.InsertionPoint(operation), operation.location:
                results = function(operation)
            if results is not None:
                replace(operation, results if isinstance(results, list) else [results])


def enclosing_kernel(operation: Any) -> Any:
    """Returns the outermost operation that runs this one for each of its elements, or None if the host runs it."""
    kernel = None
    while (operation := operation.parent) is not None:
        if name_of(operation) not in _RUN_BY_THE_HOST:
            kernel = operation
    return kernel


def dimension_numbers(attribute: Any) -> dict[str, Any]:
    """Returns the fields of a gather's or a scatter's dimension numbers. Those that are left out are empty lists."""
    fields = {name: json.loads(value) for name, value in re.findall(r"(\w+) = (\[.*?\]|\d+)", str(attribute))}
    return collections.defaultdict(list, {"index_vector_dim": 0} | fields)


def name_of(operation: Any) -> str:
    return str(operation.operation.name)


def call_target(operation: Any) -> str:
    """Returns a custom call's target, or "" for any other operation."""
    return str(operation.attributes["call_target_name"].value) if name_of(operation) == "stablehlo.custom_call" else ""


def producer(value: Any) -> Any:
    """Returns the operation that defines a value, or None for a block argument."""
    return None if isinstance(value.owner, ir.Block) else value.owner.opview


def broadcast_loop(place: Any) -> int | None:
    """Returns `loop` if `place` is a dynamic broadcast's index, `select(is_repeated, 0, linalg.index loop)`."""
    if (choice := producer(place)) is None or name_of(choice) != "arith.select":
        return None
    zero, counter = producer(choice.true_value), producer(choice.false_value)
    is_zero = zero is not None and name_of(zero) == "arith.constant" and int(zero.value) == 0
    return int(counter.dim) if is_zero and counter is not None and name_of(counter) == "linalg.index" else None


def is_tensor(value: Any) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def index(number: int) -> Any:
    return arith.constant(ir.IndexType.get(), number)


def size(value: Any, axis: int) -> Any:
    return tensor.dim(value, index(axis))


def compare(left: Any, predicate: str, right: Any) -> Any:
    return arith.cmpi(arith.CmpIPredicate[predicate], left, right)


def require(condition: Any, problem: str) -> None:
    """Emits a run-time check that fails the call unless `condition` holds."""
    if line := line_of(ir.Location.current):
        problem += f", in line {line}"
    cf.assert_(condition, CHECK_MARK + problem)
