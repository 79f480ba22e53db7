"""The block format of each GGUF type: where the bits of its codes are, and how to read its scales."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ktiree.runtime.buffers import Array
from ktiree.weights.matrix import e8m0_fields

_GROUPS = np.arange(8, dtype=np.uint8)  # The groups of 32 inputs in a block of 256.


@dataclass(frozen=True)
class _Planes:
    """Runs of `width` bytes from byte `start`. Each byte holds `bits` bits of several codes, `width` columns apart."""

    start: int
    width: int
    bits: int

    def position(self, column: Array, bit: int) -> Array:
        run, plane = np.divmod(column // self.width, 8 // self.bits)
        return np.asarray(8 * (self.start + run * self.width + column % self.width) + plane * self.bits + bit)


@dataclass(frozen=True)
class _Items:
    """Codebook indices or signs, from bit `start` on, `stride` bits apart, with `group_stride` bits per 32 inputs."""

    start: int
    stride: int
    group_stride: int
    has_parity: bool = False  # Seven signs are stored, and the eighth is their parity.

    def index_position(self, column: Array, word: int) -> Array:
        """Returns the source bits of the indices' low bytes, in the order in which the layout's `word` holds them."""
        return self._bit(column, 4 * word + column % 32 // 8, column % 8)

    def sign_position(self, column: Array) -> Array:
        byte, quad = np.divmod(column % 32, 8)
        item, sign = np.divmod(4 * quad + byte, 8)
        if not self.has_parity:
            return self._bit(column, item, sign)
        stored = np.arange(7)[:, None]
        return np.where((sign == stored) | (sign == 7), self._bit(column, item, stored), -1)

    def _bit(self, column: Array, item: Array, bit: Array) -> Array:
        return np.asarray(self.start + column // 32 * self.group_stride + item * self.stride + bit)


def _halves(blocks: Array, start: int = 0, count: int = 1) -> Array:
    return blocks.view(np.uint16)[..., start // 2 : start // 2 + count]


def _k_fields(blocks: Array) -> Array:
    """Unpacks eight 6-bit scale and minimum pairs from three words. The last four pairs span all three words."""
    first, second, rest = np.moveaxis(blocks[..., 4:16].view(np.uint32), -1, 0)
    scales = np.stack([first & 0x3F3F3F3F, rest & 0x0F0F0F0F | first >> 2 & 0x30303030], axis=-1)
    minima = np.stack([second & 0x3F3F3F3F, rest >> 4 & 0x0F0F0F0F | second >> 2 & 0x30303030], axis=-1)
    pairs = scales.view(np.uint8) | minima.view(np.uint8).astype(np.uint16) << 8
    # The file's minimum is subtracted, and the layout's is added.
    return np.concatenate([_halves(blocks, 0), _halves(blocks, 2) ^ 0x8000, pairs], axis=-1)


def _q6_k_fields(blocks: Array) -> Array:
    return np.concatenate([_halves(blocks, 208), _halves(blocks, 192, 8)], axis=-1)


def _iq4_xs_fields(blocks: Array) -> Array:
    groups = np.arange(8, dtype=np.uint16)
    low, high = blocks[..., 4:8].view(np.uint32) >> 4 * groups & 15, _halves(blocks, 2) >> 2 * groups & 3
    return np.concatenate([_halves(blocks, 0), ((low | high << 4) - 32 & 255).astype(np.uint16)], axis=-1)


def _q2_k_fields(blocks: Array) -> Array:
    return np.concatenate([_halves(blocks, 80), _halves(blocks, 82) ^ 0x8000, _halves(blocks, 0, 8)], axis=-1)


def _q3_k_fields(blocks: Array) -> Array:
    first, second, high = np.moveaxis(blocks[..., 96:108].copy().view(np.uint32), -1, 0)
    lows = (first, second, first >> 4, second >> 4)
    words = [low & 0x0F0F0F0F | (high >> 2 * quarter & 0x03030303) << 4 for quarter, low in enumerate(lows)]
    return _joined(_halves(blocks, 108), np.stack(words, axis=-1).view(np.uint8) - np.uint8(32))


def _joined(scale: Array, extra: Array) -> Array:
    """Returns a block's scale followed by each group's extra bytes."""
    return np.concatenate([scale, np.ascontiguousarray(extra).view(np.uint16).reshape(*scale.shape[:-1], -1)], axis=-1)


def _with_top_nibbles(blocks: Array, start: int, stride: int) -> Array:
    return _joined(_halves(blocks), blocks[..., start::stride] >> 4)


def _iq2_xs_fields(blocks: Array) -> Array:
    # The multiplication gathers the lowest bit of each of four 16-bit values in the top four bits.
    high = (blocks[..., 2:66].copy().view(np.uint64) >> 8 & 0x0001000100010001) * 0x1000200040008000 >> 60
    return _joined(_halves(blocks), blocks[..., 66:].copy() | high.astype(np.uint16) << 8)


def _iq2_s_fields(blocks: Array) -> Array:
    return _joined(_halves(blocks), blocks[..., 74:] | blocks[..., 66:74].astype(np.uint16) << 8)


def _iq3_s_fields(blocks: Array) -> Array:
    multipliers = (blocks[..., 106:].view(np.uint32) >> 4 * _GROUPS & 15).astype(np.uint16)
    return _joined(_halves(blocks), multipliers | blocks[..., 66:74].astype(np.uint16) << 4)


def _iq1_s_fields(blocks: Array) -> Array:
    own = _halves(blocks, 34, 8).copy()
    return _joined(_halves(blocks), own >> 12 & 7 | (own & 0xFFF) << 3 | own & 0x8000)


@functools.cache
def _iq1_m_extra_bits() -> Array:
    """Returns a lookup table indexed by a group's four nibbles, each of which has three high index bits and a sign."""
    nibbles, octets = np.arange(2**16)[:, None] >> 4 * np.arange(4), np.arange(4)
    return np.asarray(((nibbles & 7) << 6 + 3 * octets | (nibbles >> 3 & 1) << 18 + octets).sum(axis=1), np.uint32)


def _iq1_m_fields(blocks: Array) -> Array:
    """Unpacks IQ1_M, whose last four 16-bit values each hold two groups' multipliers and a nibble of the scale."""
    stored = _halves(blocks, 48, 4).copy()
    scale = ((stored.view(np.uint64) >> 12 & 0x000F000F000F000F) * 0x0001001001001000 >> 48).astype(np.uint16)
    pairs, multipliers = _iq1_m_extra_bits().take(_halves(blocks, 32, 8)).view(np.uint64), stored.astype(np.uint64)
    both = (pairs & 0xFFFFFF | multipliers & 63) | (pairs >> 32 | multipliers >> 6 & 63) << 24
    return _joined(scale, both.view(np.uint16)[..., [at for at in range(16) if at % 4 < 3]])


def _nvfp4_multipliers(blocks: Array) -> Array:
    """Returns the E4M3 scales of NVFP4 blocks. They are unsigned, and the NaN pattern means zero."""
    return np.where(blocks[..., :4] == 0x7F, 0, blocks[..., :4] & 0x7F)


@dataclass(frozen=True)
class Block:
    codes: _Planes | _Items
    high_bits: _Planes | None = None
    fields: Callable[[Array], Array] = _halves
    signs: _Items | None = None

    def position(self, column: Array, bit: int, bits: int) -> Array:
        """Returns the `Position` of a bit within one block. `bits` is the layout's code width."""
        if isinstance(self.codes, _Planes):
            if self.high_bits and bit >= self.codes.bits:
                return self.high_bits.position(column, bit - self.codes.bits)
            return self.codes.position(column, bit)
        if self.signs and bit == bits - 1:
            return self.signs.sign_position(column)
        return self.codes.index_position(column, bit)


# Each type has a layout of the same name in lower case.
BLOCKS = {
    "Q4_0": Block(_Planes(2, 16, 4)),
    "Q4_1": Block(_Planes(4, 16, 4), fields=functools.partial(_halves, count=2)),
    "Q5_0": Block(_Planes(6, 16, 4), _Planes(2, 1, 1)),
    "Q8_0": Block(_Planes(2, 32, 8)),
    "Q4_K": Block(_Planes(16, 32, 4), fields=_k_fields),
    "Q5_K": Block(_Planes(48, 32, 4), _Planes(16, 32, 1), _k_fields),
    "Q6_K": Block(_Planes(0, 64, 4), _Planes(128, 32, 2), _q6_k_fields),
    "IQ4_NL": Block(_Planes(2, 16, 4)),
    "IQ4_XS": Block(_Planes(8, 16, 4), fields=_iq4_xs_fields),
    "MXFP4": Block(_Planes(1, 16, 4), fields=lambda blocks: e8m0_fields(blocks[..., :1])),
    "Q5_1": Block(_Planes(8, 16, 4), _Planes(4, 1, 1), functools.partial(_halves, count=2)),
    "Q2_K": Block(_Planes(16, 32, 2), fields=_q2_k_fields),
    "Q3_K": Block(_Planes(32, 32, 2), _Planes(0, 32, 1), _q3_k_fields),
    "NVFP4": Block(_Planes(4, 8, 4), fields=_nvfp4_multipliers),
    "IQ1_S": Block(_Items(16, 8, 32), fields=_iq1_s_fields),
    "IQ1_M": Block(_Items(0, 8, 32), fields=_iq1_m_fields),
    "IQ2_XXS": Block(_Items(16, 8, 64), None, lambda blocks: _with_top_nibbles(blocks, 9, 8), _Items(48, 7, 64, True)),
    "IQ2_XS": Block(_Items(16, 16, 64), None, _iq2_xs_fields, _Items(25, 16, 64, True)),
    "IQ2_S": Block(_Items(16, 8, 32), None, _iq2_s_fields, _Items(8 * 34, 8, 32)),
    "IQ3_XXS": Block(
        _Items(16, 8, 64), None, lambda blocks: _with_top_nibbles(blocks, 69, 4), _Items(8 * 66, 7, 32, True)
    ),
    "IQ3_S": Block(_Items(16, 8, 64), None, _iq3_s_fields, _Items(8 * 74, 8, 32)),
}
