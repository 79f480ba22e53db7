// Turns codes into the levels that they stand for, a byte for each.
#pragma once
#include "shared/operands.h"
#ifdef __AVX512VBMI__
#include <immintrin.h>
#endif

// Sixteen levels plus `bias`, in every 16 bytes.
INLINE bytes level_table(const int8_t* levels, const int bias) {
  int32_t words[4];
  __builtin_memcpy(words, levels, sizeof words);
  i32v repeated;
  UNROLL for (int i = 0; i < LANES; ++i)
    repeated[i] = words[i % 4];
  return (bytes)repeated + (int8_t)bias;
}

// The levels plus `bias` of codes that have up to six `bits`.
INLINE u32v levels_of(const int8_t* levels, const int bits, const int bias, u32v codes) {
  if (bits <= 4) return look_up(level_table(levels, bias), codes);
#ifdef __AVX512VBMI__
  bytes table = 0;
  __builtin_memcpy(&table, levels, 1 << bits);
  return (u32v)_mm512_permutexvar_epi8((__m512i)codes, (__m512i)(table + (int8_t)bias));
#else
  bytes found = (bytes)look_up(level_table(levels, bias), codes & 0x0F0F0F0Fu);
  UNROLL for (int first = 16; first < 1 << bits; first += 16) {
    const bytes later = (bytes)look_up(level_table(levels + first, bias), codes & 0x0F0F0F0Fu);
    found = (bytes)((bytes)codes > (int8_t)(first - 1)) ? later : found;
  }
  return (u32v)found;
#endif
}

// What to add to the levels of quad `q`, by its bit among a group's extra bytes.
INLINE bytes level_shifts(const Layout layout, u32v extra, const int q) {
  const i32v is_set = (i32v)(extra << (31 - layout.shared_bits_at - 4 * q / layout.multipliers)) >> 31;
  return (bytes)is_set & (int8_t)layout.level_shift;
}

// Reads a group of a layout whose 5-bit indices name pairs of levels. `Layout.key_bits` says where their bits are.
INLINE void look_up_pairs(const Layout layout, const u32v* words, u32v extra, const int bias, u32v* quads) {
  const u32v high = extra >> layout.high_bits_at & 0xFFFF, fifth_bits = high | high << 12;
  UNROLL for (int n = 0; n < QUADS / 2; ++n) {
    const u32v indices = (words[n / 2] >> n % 2 * 4 & 0x0F0F0F0Fu) | (fifth_bits << (4 - n) & 0x10101010u);
    const u32v first = levels_of(layout.levels, 5, bias, indices);
    const u32v second = levels_of(layout.levels + 32, 5, bias, indices);
    quads[2 * n] = (first & 0x00FF00FFu) | (u32v)((halves)second << 8);
    quads[2 * n + 1] = (first >> 8 & 0x00FF00FFu) | (second & 0xFF00FF00u);
  }
}
