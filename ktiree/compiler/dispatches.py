"""Generates a microkernel's MLIR from its declaration: an executable, and a function that dispatches it."""

import textwrap
from collections.abc import Callable, Iterable, Mapping

from ktiree.compiler.declarations import DeclarationError, Microkernel, Parameter
from ktiree.compiler.frontend.client import CHECK_MARK
from ktiree.compiler.size_expressions import SizeEmitter

OWN_PREFIX = "ktiree_"  # MICROKERNEL puts this before the C function's name.
USER_PREFIX = "user_"  # All of a user's symbols start with this, so that none collides with ktiree's.
_MAX_SCALAR_WORDS, _MAX_ARRAYS = 64, 32  # IREE's limits for one dispatch.
_MAX_ELEMENTS, _MAX_WORKGROUPS = 2**48, 2**31
_BUFFER, _CALLBACK = "memref<i8>", "(!llvm.ptr, index) -> ()"


def definition(
    kernel: Microkernel, callback: Callable[[str], str], constants: Mapping[str, int], *, is_users: bool = False
) -> str:
    """Returns the MLIR that defines a microkernel's function.

    Args:
        callback: Returns the MLIR of an ELEMENTWISE parameter's function, given its name.
        constants: The value of each MODULE_CONSTANT.
        is_users: A user's function has a prefix, and checks its sizes. Python has checked those of ktiree's own.
    """
    passed = kernel.of_kind("SCALAR", "LET")
    if sum(1 + (each.element == "index") for each in passed) > _MAX_SCALAR_WORDS:
        raise DeclarationError(kernel.name, f"the scalars take more than {4 * _MAX_SCALAR_WORDS} bytes")
    if sum(each.is_array for each in kernel.parameters) > _MAX_ARRAYS:
        raise DeclarationError(kernel.name, f"there are more than {_MAX_ARRAYS} arrays")
    if unknown := [each.name for each in kernel.of_kind("MODULE_CONSTANT") if each.name not in constants]:
        raise DeclarationError(kernel.name, f"{unknown[0]} is not a constant of the module")
    name = USER_PREFIX + kernel.name if is_users else kernel.name
    symbol = (USER_PREFIX if is_users else "") + OWN_PREFIX + kernel.name
    try:
        return _executable(kernel, name, symbol, callback, constants) + _Caller(kernel, checks=is_users).function(name)
    except ValueError as error:
        raise DeclarationError(kernel.name, str(error)) from None


def _dispatch_operands(kernel: Microkernel) -> list[Parameter]:
    return kernel.of_kind("IN", "INOUT", "SCALAR", "LET")


def _executable(
    kernel: Microkernel, name: str, symbol: str, callback: Callable[[str], str], constants: Mapping[str, int]
) -> str:
    """Returns an executable whose workgroups each call the C function once."""
    arguments = [
        f"%{each.name}.binding: !stream.binding" if each.is_array else f"%{each.name}: {each.type}"
        for each in [*_dispatch_operands(kernel), *kernel.of_kind("OUT", "SCRATCH")]
    ]
    body, functions = ["%0 = arith.constant 0 : index"], []
    for each in kernel.parameters:
        value = f"%{each.name}"
        if each.is_array:
            body.append(f"{value} = stream.binding.subspan {value}.binding[%0] : !stream.binding -> {_BUFFER}")
        elif each.kind == "GRID":
            body.append(f"{value} = stream.dispatch.workgroup.id[{kernel.of_kind('GRID').index(each)}] : index")
        elif each.kind == "MODULE_CONSTANT":
            body.append(f"{value} = arith.constant {constants[each.name]} : index")
        elif each.kind == "ELEMENTWISE":
            body.append(f"{value} = func.constant @{each.name}.callback : {_CALLBACK}")
            functions.append(callback(each.name))
        elif each.kind in ("WORKER", "LAST_OF_RUN"):
            reader = f"@{OWN_PREFIX}{each.kind.lower()}"
            body.append(f"{value}.id = func.call {reader}() : () -> i32")
            body.append(f"{value} = arith.index_castui {value}.id : i32 to index")
            imported = 'hal.import.bitcode = true, hal.import.fields = ["processor_id"]'
            functions.append(f"func.func private {reader}() -> i32 attributes {{{imported}}}")
    types = _listed(
        _BUFFER if each.is_array else _CALLBACK if each.kind == "ELEMENTWISE" else each.type
        for each in kernel.parameters
    )
    body += [f"func.call @{symbol}({_values(kernel.parameters)}) : ({types}) -> ()", "return"]
    functions.append(f"func.func private @{symbol}({types}) attributes {{hal.import.static, llvm.bareptr = true}}")
    export = f"stream.executable.export public @{name} workgroups(%x: index, %y: index, %z: index)"
    parts = [
        _block(f"{export} -> (index, index, index)", ["stream.return %x, %y, %z : index, index, index"]),
        _block("builtin.module", [_block(f"func.func @{name}({_listed(arguments)})", body), *functions]),
    ]
    return _block(f"stream.executable private @{name}.executable", parts) + "\n"


class _Caller:
    """Emits the function that works out a microkernel's sizes and grid, and dispatches it."""

    def __init__(self, kernel: Microkernel, *, checks: bool) -> None:
        self._kernel, self._checks = kernel, checks
        self._sizes = SizeEmitter(lambda divisor: self._require("sgt", divisor, 0, "a divisor is not positive"))

    def function(self, name: str) -> str:
        kernel, sizes = self._kernel, self._sizes
        sizes.names |= {each.name: f"%{each.name}" for each in kernel.operands if each.type == "index"}
        sizes.names |= {size: self._dimension(*place) for size, place in kernel.inferred.items()}
        for each in kernel.of_kind("LET"):
            sizes.names[each.name] = sizes.evaluate(each.sizes[0])
        shapes = {each: self._dynamic_sizes(each) for each in kernel.parameters if each.is_array}
        counts = [sizes.evaluate(each.sizes[0]) for each in kernel.of_kind("GRID")]
        self._require_count(counts, _MAX_WORKGROUPS, "the grid")

        operands, made = _dispatch_operands(kernel), kernel.of_kind("INOUT") + kernel.of_kind("OUT", "SCRATCH")
        grid = _listed([*counts, *[sizes.constant(1)] * (3 - len(counts))])
        made_types = [(f"%{each.name}" if each.kind == "INOUT" else each.type) + shapes[each] for each in made]
        dispatch = (
            f"{_values(made, '.new')} = flow.dispatch @{name}.executable::@{name}[{grid}]"
            f"({_listed(sizes.names.get(each.name, f'%{each.name}') for each in operands)})\n"
            f"    : ({_listed(each.type + shapes.get(each, '') for each in operands)})\n"
            f"    -> ({_listed(made_types)})"
        )
        arguments = _listed(f"%{each.name}: {each.type}" for each in kernel.operands)
        results = _listed(each.type for each in kernel.results)
        body = [*sizes.lines, dispatch, f"util.return {_values(kernel.results, '.new')} : {results}"]
        return _block(f"util.func private @{name}({arguments}) -> ({results})", body) + "\n"

    def _dimension(self, array: Parameter, axis: int) -> str:
        return self._sizes.emit(f"tensor.dim %{array.name}, {self._sizes.constant(axis)} : {array.type}")

    def _dynamic_sizes(self, array: Parameter) -> str:
        """Returns the sizes that follow an array's type in a dispatch."""
        if array.kind in ("OUT", "SCRATCH"):
            values = [self._sizes.evaluate(size) for size in array.sizes]
            self._require_count(values, _MAX_ELEMENTS, array.name)
        else:
            values = [self._dimension(array, axis) for axis in range(len(array.sizes))]
            for axis, (value, size) in enumerate(zip(values, array.sizes, strict=True)):
                if size and self._checks:
                    self._require("eq", value, self._sizes.evaluate(size), f"axis {axis} of {array.name} is not {size}")
        dynamic = [value for value, known in zip(values, array.shape, strict=True) if known is None]
        return f"{{{_listed(dynamic)}}}" if dynamic else ""

    def _require_count(self, factors: list[str], limit: int, name: str) -> None:
        """Checks that no factor is negative, and that their product is within `limit`, without overflowing."""
        room = self._sizes.constant(limit) if self._checks else ""
        for factor in factors if self._checks else ():
            self._require("ule", factor, room, f"a size of {name} is negative or too large")
            divisor = self._sizes.emit(f"arith.maxui {factor}, {self._sizes.constant(1)} : index")
            room = self._sizes.emit(f"arith.divui {room}, {divisor} : index")

    def _require(self, predicate: str, left: str, right: str | int, problem: str) -> None:
        if self._checks:
            bound = self._sizes.constant(right) if isinstance(right, int) else right
            message = f"{CHECK_MARK}in the microkernel {self._kernel.name}, {problem}"
            self._sizes.lines.append(f'cf.assert {self._sizes.compare(predicate, left, bound)}, "{message}"')


def _block(head: str, lines: Iterable[str]) -> str:
    return "\n".join([f"{head} {{", *(textwrap.indent(line.strip("\n"), "  ") for line in lines), "}"])


def _values(parameters: Iterable[Parameter], suffix: str = "") -> str:
    return _listed(f"%{each.name}{suffix}" for each in parameters)


def _listed(items: Iterable[str]) -> str:
    return ", ".join(items)
