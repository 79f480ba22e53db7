"""Refuses the operations that IREE would accept, and then crash on, fail to run or compute wrongly."""

from typing import Any

from ktiree.compiler.frontend.mlir import SourceError, call_target, enclosing_kernel, name_of, operations_in

_BETWEEN_DEVICES = [
    *("all_gather", "all_reduce", "all_to_all", "reduce_scatter", "partition_id", "replica_id"),
    *("collective_broadcast", "collective_permute", "collective_reduce", "send", "recv", "infeed", "outfeed"),
]
_CAUSES = {
    **{f"stablehlo.{name}": "an operator runs alone, with no other device or process" for name in _BETWEEN_DEVICES},
    **dict.fromkeys(["TopK", "ApproxTopK"], "IREE ignores part of what it asks for; use chlo.top_k"),
}


def refuse_all(module: Any) -> None:
    for operation in operations_in(module.operation):
        if (name := call_target(operation) or name_of(operation)) in _CAUSES:
            raise SourceError(f"{name} is not supported: {_CAUSES[name]}", operation)
        if _computes_16_bit_scalars(operation) and enclosing_kernel(operation) is None:
            raise SourceError(
                f"{name} cannot work on f16 or bf16 scalars outside of linalg; use tensors, or f32", operation
            )


def _computes_16_bit_scalars(operation: Any) -> bool:
    name, values = name_of(operation), [*operation.operands, *operation.results]
    only_moves_bits = name in ("arith.constant", "arith.select", "arith.bitcast")
    is_arithmetic = name.startswith(("arith.", "math.")) and not only_moves_bits
    return is_arithmetic and any(str(each.type) in ("f16", "bf16") for each in values)
