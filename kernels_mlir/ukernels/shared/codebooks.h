// Reads a group of a layout with a codebook. Each index, of 8 to 11 bits, names the codes of 4 or 8 inputs. A
// set sign adds 8 to a code, and the layout's levels then give its byte.
//
// A codebook comes in two forms. `entry_words` has a word for each entry, with its codes placed as 4-bit
// layouts place theirs. `entry_planes` has the codes side by side in 16 bits: all low bytes, and then all
// high.
#pragma once
#include "shared/levels.h"

enum { SIGN_BITS = 0x08080808 };

// Bit 3 of each byte is the sign of that input of quad `q`. The other bits mean nothing.
INLINE u32v quad_signs(const Layout layout, const u32v* words, u32v extra, const int q) {
  if (layout.signs > 1) return (u32v)((i32v)(extra << (31 - layout.shared_bits_at - 4 * q / layout.signs)) >> 31);
  return q < 3 ? words[layout.bits - 1] << (3 - q) : words[layout.bits - 1] >> (q - 3);
}

#ifdef __AVX512VBMI__
#include "avx512-bf16/codebooks.h"
#else
INLINE u32v entries_at(const uint32_t* table, u32v indices) {
  uint32_t listed[LANES];
  u32v entries;
  *(u32v*)listed = indices;
  __asm__("" : "+m"(listed));  // Loading a lane is quicker than extracting it, and than most CPUs' gathers.
  UNROLL for (int lane = 0; lane < LANES; ++lane)
    entries[lane] = table[listed[lane]];
  return entries;
}

INLINE void look_up_entries(const Layout layout, const u32v* words, u32v extra, const int bias, u32v* quads) {
  const int high_bits = layout.index_bits - 8, quads_each = layout.entry / 4;
  const bytes levels = level_table(layout.levels, bias);
  u32v entries = 0;
  UNROLL for (int q = 0; q < QUADS; ++q) {
    const int n = q / quads_each;
    const u32v high = extra >> (layout.high_bits_at + n * high_bits) & ((1 << high_bits) - 1);
    if (q % quads_each == 0) entries = entries_at(layout.entry_words, (words[n / 4] >> n % 4 * 8 & 255) | high << 8);
    const u32v codes = quads_each == 1 ? entries : entries >> q % 2 * 4 & 0x07070707u;
    quads[q] = look_up(levels, codes | (quad_signs(layout, words, extra, q) & SIGN_BITS));
  }
}
#endif
