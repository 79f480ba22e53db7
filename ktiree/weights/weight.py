"""A matrix, or a stack of them, in a packed layout."""

from typing import Any

from ktiree.runtime.buffers import Array, Buffer
from ktiree.runtime.device import Argument
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.handles import HasHandle
from ktiree.runtime.runtime import Runtime, execution_of
from ktiree.weights.decode import dequantized
from ktiree.weights.from_arrays import plan_gguf, plan_rows
from ktiree.weights.pack import Plan, packed_arrays, warn_of_widening
from ktiree.weights.packing import Packing


class Weight(HasHandle):
    """Packed weights [..., N, K], made by `ktiree.quantize` or `from_gguf`. They work on every target."""

    def __init__(self, packing: Packing, codes: Array, scales: Array, columns: Array | None = None) -> None:
        self._packing, self._codes, self._scales, self._columns = packing, codes, scales, columns

    @staticmethod
    def from_gguf(data: Any, type: Any, *, scale: Any = None, runtime: Runtime | None = None) -> "Weight":
        """Packs a tensor as the `gguf` package holds it: uint8 of shape [..., N, bytes per row].

        Args:
            type: The type's name, such as "Q4_K", or a `gguf.GGMLQuantizationType`.
            scale: For NVFP4 and F8_E4M3, each matrix's scale, which a GGUF file stores in the tensor `.scale`.
            runtime: The runtime whose threads do the work. The result can be used with any runtime.
        """
        plan = plan_gguf(data, type, scale)
        warn_of_widening([plan])
        return pack(plan, execution_of(runtime))

    @staticmethod
    def from_rows(codes: Any, scales: Any, *, bits: int = 8, runtime: Runtime | None = None) -> "Weight":
        """Packs the output of `ops.quantize_rows`: int8 codes [..., N, K] (K/2 with 4 bits) and scales [..., N]."""
        return pack(plan_rows(codes, scales, bits), execution_of(runtime))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._packing.shape

    @property
    def format(self) -> str:
        return self._packing.layout.name

    @property
    def group_size(self) -> int | None:
        return self._packing.group_size

    @property
    def nbytes(self) -> int:
        return sum(size for name, size in self._packing.sizes.items() if self.group_size or name != "scales")

    def dequantize(self) -> Array:
        """Returns the values that the kernels use, as float32."""
        return dequantized(self._packing, **arrays_of(self))

    def __repr__(self) -> str:
        groups = f", group_size={self.group_size}" if self.group_size else ""
        return f"Weight({self.format!r}, shape={self.shape}{groups})"


def arrays_of(weight: Weight) -> dict[str, Array]:
    columns = {} if weight._columns is None else {"columns": weight._columns}
    return {"codes": weight._codes, "scales": weight._scales, **columns}


def operands(weight: Weight) -> tuple[Argument, ...]:
    """Returns the arguments that pass a weight to a compiled module."""
    return Buffer(weight._codes), Buffer(weight._scales), weight._packing.layout.id


def column_order(weight: Weight) -> Buffer | None:
    """Returns the permutation of an act-order weight's inputs, or None for any other weight."""
    return None if weight._columns is None else Buffer(weight._columns)


def packing_of(weight: Weight) -> Packing:
    return weight._packing


def pack(plan: Plan, execution: ExecutionContext) -> Weight:
    return Weight(plan.packing, **packed_arrays(plan, execution))
