"""The forms in which the matmuls read activations. `kernels_mlir/ukernels/shared/encode.h` writes them."""

from ktiree.tables.layouts import Layout
from ktiree.tables.targets import Target

# The 32-bit words per 32 quantized activations, in each format. Kernels identify the format by this number.
SUPERBLOCK_WORDS, INT8_WORDS, BF16_WORDS, F32_WORDS = 10, 12, 16, 32
INT8_AND_BF16_WORDS = INT8_WORDS + BF16_WORDS  # For both AMX's vector and tile paths. It is padded to two cache lines.


def activation_words(layout: Layout, target: Target) -> int:
    """Returns the activation format, in words, that a target's microkernels use for weights of this layout."""
    if layout.is_rotated:
        return SUPERBLOCK_WORDS
    if layout.is_integer:
        return group_words(target)
    return BF16_WORDS if layout.element in ("bf16", "f8E4M3FN") and target.multiplies_bf16 else F32_WORDS


def group_words(target: Target) -> int:
    """Returns the activation format, in words, for integer weights with a scale per group."""
    return INT8_AND_BF16_WORDS if target.loads_tiles else INT8_WORDS
