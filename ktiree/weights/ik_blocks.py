"""The block formats of ik_llama.cpp's own GGUF types: where the bits of their codes and multipliers are."""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ktiree.runtime.buffers import FLOAT_TYPES, Array
from ktiree.tables.layouts import LAYOUTS, Layout
from ktiree.weights.matrix import as_fields


@dataclass(frozen=True)
class _Items:
    """Items of `bits` bits, from byte `start` on. Bit i of an item's number moves it on by `strides[i]` bits."""

    start: int
    bits: int
    strides: tuple[int, ...]

    def position(self, number: Array) -> Array:
        return np.asarray(8 * self.start + sum(stride * (number >> i & 1) for i, stride in enumerate(self.strides)))

    def __call__(self, blocks: Array) -> Array:
        """Reads all items of each block."""
        byte, shift = np.divmod(self.position(np.arange(2 ** len(self.strides))), 8)
        return np.asarray(blocks[..., byte] >> shift.astype(np.uint8) & 2**self.bits - 1, np.int32)


def _planes(start: int, bits: int, count: int, width: int = 1) -> _Items:
    """Describes `count` items in runs of `width` bytes, whose lowest bits hold the first `width` items of the run."""
    strides = [8 << i for i in range(width.bit_length() - 1)] + [bits << i for i in range((8 // bits).bit_length() - 1)]
    strides += [8 * width << i for i in range(count.bit_length() - 1 - len(strides))]
    return _Items(start, bits, tuple(strides[: count.bit_length() - 1]))


@dataclass(frozen=True)
class IkBlock:
    id: int
    layout: Layout
    block_bytes: int
    codes: tuple[_Items, ...]  # The parts of a code, lowest first. For a codebook layout, the bits of each word.
    multipliers: Callable[[Array], Array] | None = None  # As the layout stores them, but for any higher bits.
    other_bits: Callable[[Array], Array] | None = None  # What follows them: level shifts, or high index bits.
    has_row_scale: bool = False  # A row begins with its one scale. Otherwise each block begins with its own.
    scale_factor: float = 1  # ik_llama.cpp's matmuls apply this, and its reference decoders do not.
    rewritten: Callable[[Array], Array] | None = None  # Turns stored blocks into those that the other fields describe.
    interleaved: tuple[tuple[int, int], ...] = ()  # For four rows in a block: each part's size, and its bytes per turn.

    @property
    def block_values(self) -> int:
        return 256 if self.multipliers else 32

    @property
    def header_bytes(self) -> int:
        return 2 * self.layout.leading_fields * self.has_row_scale

    def position(self, column: Array, bit: int) -> Array:
        """Returns the `Position` of a bit within one of the blocks that `read` returns."""
        part, within = [(part, within) for part in self.codes for within in range(part.bits)][bit]
        return part.position(column) + within

    def read(self, stored: Array) -> tuple[Array, Array]:
        """Returns the blocks [rows, blocks, bytes] of whole stored rows, and the layout's fields for each block."""
        header, blocks = self._separated(stored)
        if self.rewritten:
            blocks = self.rewritten(blocks)
        scales = np.ascontiguousarray(header[:, None] if self.has_row_scale else blocks[..., :2]).view(np.uint16)
        if self.scale_factor != 1:
            with np.errstate(all="ignore"):  # Packing rejects what is not finite.
                scales = as_fields(scales.view(FLOAT_TYPES["f32"]) * np.float32(self.scale_factor), np.float32)
        scales = np.broadcast_to(scales, (*blocks.shape[:2], scales.shape[-1]))
        return blocks, np.concatenate([scales, self._extra_fields(blocks)], axis=-1)

    def _separated(self, stored: Array) -> tuple[Array, Array]:
        """Returns each row's header, and its blocks."""
        rows = len(stored)
        if not self.interleaved:
            return stored[:, : self.header_bytes], stored[:, self.header_bytes :].reshape(rows, -1, self.block_bytes)
        header, shared = np.split(stored.reshape(rows // 4, -1), [4 * self.header_bytes], axis=1)
        shared = shared.reshape(rows // 4, -1, 4 * self.block_bytes)
        blocks = np.empty((rows // 4, 4, shared.shape[1], self.block_bytes), np.uint8)
        for (size, turn), end in zip(
            self.interleaved, itertools.accumulate(s for s, _ in self.interleaved), strict=True
        ):
            part = shared[..., 4 * (end - size) : 4 * end].view(f"u{turn}").reshape(*shared.shape[:2], -1, 4)
            blocks[..., end - size : end].view(f"u{turn}")[...] = np.moveaxis(part, -1, 1)
        return header.reshape(rows, -1), blocks.reshape(rows, -1, self.block_bytes)

    def _extra_fields(self, blocks: Array) -> Array:
        if self.multipliers is None:
            return np.empty((*blocks.shape[:2], 0), np.uint16)
        layout = self.layout
        extra = _joined(self.multipliers(blocks) & 2**layout.multiplier_bits - 1, layout.multiplier_bits)
        if self.other_bits:
            width = layout.index_bits - layout.low_index_bits if layout.codebook else 1
            extra |= _joined(self.other_bits(blocks), width) << layout.high_bits_at
        stored = np.ascontiguousarray(extra, np.int32)[..., None].view(np.uint8)[..., : layout.extra_bytes]
        return np.ascontiguousarray(stored).reshape(*blocks.shape[:2], -1).view(np.uint16)


def _joined(items: Array, bits: int) -> Array:
    """Packs the items of each of a block's eight groups into one integer, the first lowest."""
    count = items.shape[-1] // 8
    return np.asarray(sum(items[..., i::count] << bits * i for i in range(count)))


def _centred(low: _Items, high: _Items | None = None) -> Callable[[Array], Array]:
    """Reads multipliers that are stored as unsigned numbers, with zero in the middle of their range."""
    if high is None:
        return lambda blocks: low(blocks) - 2 ** (low.bits - 1)
    return lambda blocks: (low(blocks) | high(blocks) << low.bits) - 2 ** (low.bits + high.bits - 1)


def _odd_with_signs(magnitudes: _Items, signs: _Items) -> Callable[[Array], Array]:
    return lambda blocks: magnitudes(blocks) ^ -signs(blocks)  # -(2m + 1) is 2(~m) + 1.


def _ks_multipliers(blocks: Array) -> Array:
    return (blocks[..., :8] >> 1).astype(np.int32) - 64


def _kss_as_ks(blocks: Array) -> Array:
    """Rewrites IQ4_KSS, whose 16-bit words each hold four codes as a running parity and one bit of a multiplier."""
    words = np.ascontiguousarray(blocks).view(np.uint16)
    multipliers, codes = np.packbits((words & 1).astype(np.uint8), axis=-1, bitorder="little"), words & 0xFFFE
    return np.concatenate([multipliers, (codes ^ codes >> 1).view(np.uint8)], axis=-1)


def _kl_fifth_bits(blocks: Array) -> Array:
    """Returns, for each group, the fifth bits of its 16 pairs as one item, in the order of `Layout.key_bits`."""
    halves = np.ascontiguousarray(blocks[..., 70 + np.arange(16).reshape(4, 4).T.flatten()]).view(np.uint64)
    # The multiplication gathers the lowest bits of eight bytes in the top byte.
    bits = (halves[..., None, :] >> np.arange(8, dtype=np.uint64)[:, None] & 0x0101010101010101) * 0x0102040810204080
    return (bits >> 56).astype(np.uint8, order="C").view(np.uint16)[..., 0].astype(np.int32)


def _iq1_kt_high_bits(blocks: Array) -> Array:
    thirteenth = _Items(0, 1, (1, 2, 8, 16, 32))(blocks[..., :8] >> 4)
    return np.asarray(_planes(40, 4, 32, 16)(blocks) | thirteenth << 4)


def _iq4_kt_with_whole_seeds(blocks: Array) -> Array:
    """Rewrites IQ4_KT as a multiplier for each group, followed by the 16-bit seeds."""
    shared = np.ascontiguousarray(blocks[..., :32]).view(np.uint32)[..., None]
    top = (shared >> 8 + 3 * np.arange(8, dtype=np.uint32) & 7 | (shared & 1) << 3).reshape(*blocks.shape[:2], -1)
    seeds = (blocks[..., 32:96] | _planes(96, 4, 64, 32)(blocks) << 8 | top << 12).astype(np.uint16, order="C")
    return np.concatenate([blocks[..., :32:4], seeds.view(np.uint8)], axis=-1)


def _words(start: int, count: int) -> tuple[_Items, ...]:
    """Describes groups that lie as the layout's `count` words do."""
    return tuple(_Items(start + 4 * i, 1, (1, 2, 4, 8, 16, 32 * count, 64 * count, 128 * count)) for i in range(count))


def _codes(start: int, bits: int, width: int = 32) -> _Items:
    return _planes(start, bits, 256, width)


def _type(id: int, layout: str, block_bytes: int, *codes: _Items, **fields: object) -> IkBlock:
    return IkBlock(id, LAYOUTS[layout], block_bytes, codes, **fields)  # type: ignore[arg-type]


def _row_type(id: int, layout: str, block_bytes: int, *codes: _Items, **fields: object) -> IkBlock:
    return _type(id, layout, block_bytes, *codes, has_row_scale=True, **fields)


_KS = {"multipliers": _ks_multipliers, "other_bits": _Items(0, 1, (8, 16, 32))}
_K_SHIFTS = _planes(2, 1, 16)
_K_FIELDS = {"multipliers": _centred(_planes(8, 4, 16), _planes(4, 2, 16)), "other_bits": _K_SHIFTS}
_FIRST_NIBBLES = _planes(0, 4, 8, 4)

IK_BLOCKS = {
    "Q6_0": _type(133, "q6_0", 26, _planes(10, 4, 32, 16), _Items(2, 2, (8, 16, 32, 4, 2))),
    "IQ2_K": _type(137, "iq2_k", 76, _codes(12, 2), multipliers=_centred(_planes(4, 4, 16)), other_bits=_K_SHIFTS),
    "IQ3_K": _type(
        138, "iq3_k", 110, _codes(14, 2), _codes(78, 1),
        multipliers=_odd_with_signs(_planes(6, 4, 16), _planes(4, 1, 16)), other_bits=_K_SHIFTS,
    ),
    "IQ4_K": _type(139, "iq4_k", 144, _codes(16, 4, 16), **_K_FIELDS),
    "IQ5_K": _type(140, "iq5_k", 176, _codes(16, 4), _codes(144, 1), **_K_FIELDS),
    "IQ6_K": _type(
        141, "iq6_k", 212, _codes(20, 4), _codes(148, 2), multipliers=_planes(4, 8, 16), other_bits=_K_SHIFTS
    ),
    "IQ2_KS": _row_type(
        145, "iq2_ks", 70, _codes(6, 2),
        multipliers=_centred(_planes(2, 4, 8), _planes(1, 1, 8)), other_bits=_planes(0, 1, 8),
    ),
    "IQ2_KL": _row_type(
        157, "iq2_kl", 86, *(_Items(start, 1, (1, 2, 32, 16, 8, 4, 128, 256)) for start in (6, 14)),
        multipliers=_centred(_planes(2, 4, 8, 4), _planes(0, 2, 8)), other_bits=_kl_fifth_bits,
    ),
    "IQ3_KS": _row_type(
        156, "iq3_ks", 102, _codes(6, 2), _codes(70, 1),
        multipliers=_centred(_planes(2, 4, 8, 4), _planes(0, 1, 8)), other_bits=_planes(1, 1, 8),
    ),
    "IQ4_KS": _row_type(144, "iq4_ks", 136, _codes(8, 4, 16), **_KS),
    "IQ4_KSS": _row_type(146, "iq4_ks", 128, _codes(8, 4, 16), rewritten=_kss_as_ks, **_KS),
    "IQ5_KS": _row_type(152, "iq5_ks", 168, _codes(8, 4), _codes(136, 1), **_KS),
    "IQ1_KT": _row_type(
        158, "iq1_kt", 56, *_words(8, 1), multipliers=_Items(0, 4, (8, 16, 32)), other_bits=_iq1_kt_high_bits
    ),
    "IQ2_KT": _row_type(153, "iq2_kt", 68, *_words(4, 2), multipliers=_FIRST_NIBBLES, scale_factor=1.05),
    "IQ3_KT": _row_type(
        154, "iq3_kt", 100, *_words(4, 2), _Items(68, 1, (32, 64, 128, 8, 16, 1, 2, 4)),
        multipliers=_FIRST_NIBBLES, scale_factor=1.01,
    ),
    "IQ4_KT": _row_type(
        155, "iq4_kt", 128, *_words(8, 4), multipliers=_ks_multipliers, rewritten=_iq4_kt_with_whole_seeds
    ),
}  # fmt: skip


def _interleave(name: str, id: int, parts: list[tuple[int, int]], *codes: _Items, **fields: object) -> None:
    """Adds a type's form with four rows in a block. One row's parts lie as the plain type's do, in another order."""
    plain = IK_BLOCKS[name]
    IK_BLOCKS[f"{name}_R4"] = dataclasses.replace(plain, id=id, interleaved=tuple(parts), codes=codes, **fields)  # type: ignore[arg-type]


def _r4_nibbles(start: int) -> _Items:
    return _Items(start, 4, (8, 16, 64, 4, 32, 128, 256, 512))


def _r4_pairs(start: int) -> _Items:
    return _Items(start, 2, (8, 16, 2, 4, 32, 64, 128, 256))


def _r4_fifth_bits(start: int) -> _Items:
    return _Items(start, 1, (8, 16, 4, 1, 2, 32, 64, 128))


_R4_SHIFTS = _planes(2, 1, 16, 2)
_R4_FIELDS = {"multipliers": _centred(_planes(8, 4, 16, 8), _planes(4, 2, 16, 4)), "other_bits": _R4_SHIFTS}
_interleave("Q6_0", 233, [(2, 2), (24, 4)], _r4_nibbles(10), _Items(2, 2, (8, 16, 2, 4, 32)))
_interleave(
    "IQ2_K", 337, [(2, 2), (10, 1), (64, 4)], _r4_pairs(12),
    multipliers=_centred(_planes(4, 4, 16, 8)), other_bits=_R4_SHIFTS,
)  # fmt: skip
_interleave(
    "IQ3_K", 338, [(2, 2), (12, 1), (96, 4)], _r4_pairs(14), _Items(78, 1, (8, 16, 1, 2, 4, 32, 64, 128)),
    multipliers=_odd_with_signs(_planes(6, 4, 16, 8), _planes(4, 1, 16, 2)), other_bits=_R4_SHIFTS,
)  # fmt: skip
_interleave("IQ4_K", 339, [(2, 2), (14, 1), (128, 4)], _r4_nibbles(16), **_R4_FIELDS)
_interleave("IQ5_K", 340, [(2, 2), (14, 1), (160, 4)], _r4_nibbles(16), _r4_fifth_bits(144), **_R4_FIELDS)
_interleave("IQ4_KS", 344, [(8, 1), (128, 4)], _r4_nibbles(8))
_interleave("IQ5_KS", 352, [(8, 1), (160, 4)], _r4_nibbles(8), _r4_fifth_bits(136))
