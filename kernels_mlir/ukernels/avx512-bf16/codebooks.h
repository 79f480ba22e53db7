// With VBMI, a permutation looks up 64 indices in 128 entries at once, so no lane reads memory by itself.
#pragma once
#include <immintrin.h>

#include "shared/operands.h"

enum { ENTRIES_AT_ONCE = 128, MOST_PARTS = 2048 / ENTRIES_AT_ONCE };

// Byte b of each lane gets the lane's eight bits from first + b * step on.
INLINE bytes windows(u32v lanes, const int first, const int step) {
  const int64_t even_lane = first * 0x01010101 + step * 0x03020100, odd_lane = even_lane + 32 * 0x01010101;
  return (bytes)_mm512_multishift_epi64_epi8((__m512i){} + (odd_lane << 32 | even_lane), (__m512i)lanes);
}

// One plane's byte for each index, whose higher bits are the lowest of `high`.
INLINE u32v plane_at(const Layout layout, const int plane, bytes low, bytes high) {
  const int count = (1 << layout.index_bits) / ENTRIES_AT_ONCE;
  const bytes* table = (const bytes*)layout.entry_planes + 2 * count * plane;
  bytes parts[MOST_PARTS];
  UNROLL for (int i = 0; i < count; ++i) {
    parts[i] = (bytes)_mm512_permutex2var_epi8((__m512i)table[2 * i], (__m512i)low, (__m512i)table[2 * i + 1]);
  }
  UNROLL for (int bit = 7; bit < layout.index_bits; ++bit) {
    const bytes is_set = (bytes)(((bit == 7 ? low : high) & (int8_t)(1 << bit % 8)) != 0);
    UNROLL for (int i = 0; i < count >> (bit - 6); ++i)
      parts[i] = is_set ? parts[2 * i + 1] : parts[2 * i];
  }
  return (u32v)parts[0];
}

INLINE u32v mixed(const uint32_t from_first, u32v first, u32v second) {
  return (first & from_first) | (second & ~from_first);
}

// The entries of the four indices in a `word`. Of 8 inputs, each half is a byte of its own plane. Of 4, both
// bytes come together: first for the even quads, then for the odd ones.
INLINE void read_entries(const Layout layout, const u32v* words, u32v extra, const int word, u32v* entries) {
  const int high_bits = layout.index_bits - 8;
  const bytes low = (bytes)words[word], high = windows(extra, layout.high_bits_at + 4 * word * high_bits, high_bits);
  const u32v first = plane_at(layout, 0, low, high), second = plane_at(layout, 1, low, high);
  entries[0] = layout.entry == 8 ? first : mixed(0x00FF00FF, first, second << 8);
  entries[1] = layout.entry == 8 ? second : mixed(0x00FF00FF, first >> 8, second);
}

INLINE void look_up_entries(const Layout layout, const u32v* words, u32v extra, const int bias, u32v* quads) {
  const int code_bits = 16 / layout.entry, code_mask = code_bits == 2 ? 3 : 7;
  // The last permutation reads six bits. Bits 4 and 5 mean nothing, and with two-bit codes nor does bit 2.
  const u32v table = (u32v)level_table(layout.levels, bias);
  const u32v levels = code_bits == 2 ? (u32v)_mm512_shuffle_epi8(
                                           table, _mm512_set4_epi32(0x0B0A0908, 0x0B0A0908, 0x03020100, 0x03020100))
                                     : table;
  u32v entries[2][2];
  read_entries(layout, words, extra, 0, entries[0]);
  if (layout.entry == 4) read_entries(layout, words, extra, 1, entries[1]);
  UNROLL for (int q = 0; q < QUADS; ++q) {
    const u32v own = entries[q / layout.entry][q % 2];
    const u32v codes = (u32v)windows(own, q % layout.entry / 2 * 4 * code_bits, code_bits);
    const u32v keys = mixed(code_mask * 0x01010101u, codes, quad_signs(layout, words, extra, q));
    quads[q] = (u32v)_mm512_permutexvar_epi8((__m512i)keys, (__m512i)levels);
  }
}
