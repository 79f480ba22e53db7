// Reads a group of a trellis layout. An input's level is the sum of the low six bits of each byte of a product:
// its entry's seed, times the factor of its place in the entry.
#pragma once
#include "shared/codebooks.h"

INLINE u32v trellis_seed(const Layout layout, const u32v* words, u32v extra, const int n) {
  const int low_bits = layout.low_index_bits, high_bits = layout.index_bits - low_bits;
  const u32v low = words[n * low_bits / 32] >> n * low_bits % 32 & ((1 << low_bits) - 1);
  if (!high_bits) return low + TRELLIS_OFFSET;
  return (low | (extra >> (layout.high_bits_at + n * high_bits) & ((1 << high_bits) - 1)) << low_bits) + TRELLIS_OFFSET;
}

INLINE void generate_levels(const Layout layout, const u32v* words, u32v extra, const int bias, u32v* quads) {
  UNROLL for (int q = 0; q < QUADS; ++q) {
    u32v seed = trellis_seed(layout, words, extra, 4 * q / layout.entry), sums = 0;
    OPAQUE(seed);  // LLVM would multiply the offset by itself, and add it to every product.
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32v parts = seed * trellis_factors[(4 * q + i) % layout.entry] & 0x3F3F3F3Fu;
      sums |= (u32v)dot_end(6, dot_add(6, 0, parts, 0x01010101)) << 8 * i;
    }
    bytes levels = (bytes)sums - (int8_t)TRELLIS_MIDDLE;
    if (layout.signs) {
      const bytes is_negative = (bytes)((bytes)(quad_signs(layout, words, extra, q) & SIGN_BITS) != 0);
      levels = (__builtin_elementwise_abs(levels) ^ is_negative) - is_negative;
    }
    quads[q] = (u32v)(levels + (int8_t)bias);
    IN_ORDER(quads[q]);
  }
}
