"""The frontend's subprocess, which reads a source as JSON and writes an answer or an error."""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any

from iree.compiler import ir

from ktiree.compiler import declarations
from ktiree.compiler.frontend import (
    arithmetic,
    corrections,
    dynamic_shapes,
    indexing,
    kernel_calls,
    microkernel_calls,
    size_checks,
    sorting,
    unsupported,
    windows,
)
from ktiree.compiler.frontend.mlir import TO_LINALG, SourceError, line_of, public_functions, run_passes
from ktiree.compiler.frontend.scalars import ScalarFunction
from ktiree.compiler.frontend.signature import described, result_sizes


def main() -> None:
    request = json.load(sys.stdin)
    operator = functools.partial(_operator, microkernels=request["microkernels"])
    task: Callable[[Any], Any] = _elementwise if sys.argv[1] == "elementwise" else operator
    reply: dict[str, Any]
    with ir.Context(), ir.Location.unknown():
        try:
            reply = {"answer": task(ir.Module.parse(request["source"]))}
        except SourceError as source_error:
            reply = {"source_error": str(source_error), "line": source_error.line}
        except ir.MLIRError as error:
            reply = _explained(error)
    json.dump(reply, sys.stdout)


def _explained(error: Any) -> dict[str, Any]:
    if not error.error_diagnostics:
        return {"source_error": str(error), "line": None}
    first = error.error_diagnostics[0]
    # What IREE cannot lower is named only in a note.
    cause = next((note for note in first.notes if note.message.startswith("failed to")), first)
    kind = "not_lowered" if cause.message.startswith("failed to legalize") else "source_error"
    return {kind: cause.message, "line": line_of(cause.location)}


def _elementwise(module: ir.Module) -> dict[str, Any]:
    """Returns the operations of each public function, on scalars and on vectors."""
    run_passes(module, "inline", TO_LINALG)
    functions = {function.name.value: ScalarFunction(function) for function in public_functions(module)}
    return {
        name: {"arity": each.arity, "on_scalars": each.text(on_vectors=False), "on_vectors": each.text(on_vectors=True)}
        for name, each in functions.items()
    }


def _operator(module: ir.Module, microkernels: str) -> dict[str, Any]:
    """Returns a user's function as linalg with size checks, along with its signature.

    `microkernels` are the declarations of the user's C.
    """
    if len(functions := public_functions(module)) != 1:
        names = "".join(f" @{function.name.value}" for function in functions)
        raise SourceError(
            f"it must have one public func.func, but has {len(functions)}{names}; mark the others private"
        )
    name = functions[0].name.value
    corrections.expand_composites(module)
    run_passes(module, "inline", "symbol-dce")
    unsupported.refuse_all(module)
    (function,) = public_functions(module)
    function.sym_name = ir.StringAttr.get("main")
    arguments, results = described(function)
    weights = kernel_calls.replace_all(module, function)
    for index in weights:
        arguments[index]["is_weight"] = True
    calls_microkernels = microkernel_calls.replace_all(module, function, declarations.parse(microkernels))
    size_checks.keep_shape_assertions(function)
    _lower_to_linalg(module, function)

    (function,) = public_functions(module)
    for result, sizes in zip(results, result_sizes(module), strict=True):
        result["sizes_from"] = [size and kernel_calls.as_declared(size, arguments) for size in sizes]
    answer = {"name": name, "arguments": arguments, "results": results, **_as_activation(function, arguments + results)}
    if calls_microkernels:
        answer["no_activation"] = "it calls a microkernel, and only elementwise StableHLO or linalg can be fused"
    size_checks.add_all(module, function)
    if not (weights or microkernels):
        return answer | {"mlir": module.operation.get_asm(enable_debug_info=True)}
    # Omit the enclosing module and the kernels' declarations, because the kernels' definitions are joined to this.
    own = [each for each in module.body if not kernel_calls.is_declaration(each)]
    return answer | {"mlir": "\n".join(each.get_asm(enable_debug_info=True, use_local_scope=True) for each in own)}


def _lower_to_linalg(module: ir.Module, function: Any) -> None:
    """Runs IREE's lowering, with rewrites before and after it that work around its bugs."""
    indexing.guard_elements(module)
    sorting.rewrite_all(module)
    corrections.rewrite_functions(module)
    dynamic_shapes.rewrite_all(module, function)  # This expands CHLO, so CHLO's operations are rewritten before it.
    corrections.rewrite_stablehlo(module)
    windows.rewrite_all(module)  # This emits scatters.
    indexing.rewrite_all(module)
    run_passes(module, TO_LINALG, "convert-elementwise-to-linalg")
    sorting.make_stable(module)
    arithmetic.replace_all(module)


def _as_activation(function: Any, values: list[dict[str, Any]]) -> dict[str, str]:
    """Returns the function in the scalar form that `ops/elementwise.mlir` takes, or why it has none."""
    kinds = {(each["element"], each["shape"] is not None and len(each["shape"])) for each in values}
    is_plain = len(kinds) == 1 and values[0]["element"] == "f32" and not any("is_weight" in each for each in values)
    if not is_plain or len(function.type.results) != 1 or len(values) not in (2, 3):
        return {"no_activation": "it must take gate and up, or up alone, and give one result, all f32 of one rank"}
    try:
        body = ScalarFunction(function).text(on_vectors=False)
    except SourceError as source_error:
        return {
            "no_activation": f"{source_error}, in line {source_error.line}" if source_error.line else str(source_error)
        }
    text = f"func.func @custom(%operand_0: f32, %operand_1: f32) -> f32 {{\n{body}\nreturn %result : f32\n}}"
    parsed = ir.Module.parse(text)
    return {"activation": parsed.body.operations[0].get_asm(use_local_scope=True)}
