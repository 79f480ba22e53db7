// Converts a page of any type to AMX's tiles of bf16, once for all the queries of a tile.
//
// Where 16 bits are enough, each factor is one term. Otherwise it is the sum of two, and three of the four products
// are made, which leaves an error of about 2^-16. A lane holds a pair: entries i and i + 16 of a group of 32.
#pragma once
#include "amx/tiles.h"
#include "shared/pages.h"
#include "shared/queries.h"

// The second factor of a product: 32 columns, and 32 of what is summed.
typedef uint32_t Columns[2][TILE_HEIGHT][TILE_WIDTH];

enum { COLUMNS_WORDS = 2 * TILE_WORDS, PAGE_STEPS = BLOCK / 32 };

// Writes one vector of pairs, and with a `second` other than 0, what they lack so many words further on.
INLINE void store_terms(uint32_t* at, Size second, f32v low, f32v high) {
  const u32v first = *(u32v*)at = cut_to_pairs(low * BEFORE_CUTTING, high * BEFORE_CUTTING);
  if (!second) return;
  low -= as_floats(first << 16), high -= as_floats(first & 0xFFFF0000u);
  *(u32v*)(at + second) = cut_to_pairs(low * BEFORE_CUTTING, high * BEFORE_CUTTING);
}

// The same for floats that were read from a page of `bits`.
INLINE void store_page_terms(const int bits, uint32_t* at, Size second, f32v low, f32v high) {
  if (bits != BF16_PAGES) return store_terms(at, second, low, high);
  *(u32v*)at = BITS_AS(u32v, low) >> 16 | BITS_AS(u32v, high);  // The shifts cancel.
}

INLINE f32v widen_half(const uint32_t* pairs, const bool is_high) {
  return to_floats((i32v)(is_high ? *(const u32v*)pairs : *(const u32v*)pairs << 16) >> 16);
}

// Returns channel k, or else k + 16, of a group of the keys from `token` on.
INLINE f32v key_floats(const int bits, Side keys, Size group, int k, int token, const bool is_high) {
  if (bits == PAIRED_PAGES) {
    const f32v steps = load(keys.scales + (uint64_t)group / (KEY_SLAB / 32) * BLOCK + token);
    return widen_half((const uint32_t*)keys.codes + (16 * group + k) * BLOCK + token, is_high) * steps;
  }
  const Size row = bits == 4 ? 16 * group + k : 32 * group + 16 * is_high + k;
  const f32v levels = read_levels(bits, keys.codes + (row * BLOCK + token) * (bits >= 16 ? 2 : 1), is_high);
  return bits < 16 ? levels * load(keys.scales + group * BLOCK + token) : levels;
}

// Returns token k, or else k + 16, of a step of the values, from a channel of a group on.
INLINE f32v value_floats(const int bits, Side values, int step, int k, Size group, int channel, const bool is_high) {
  const int token = 32 * step + 16 * is_high + k;
  if (bits == PAIRED_PAGES) {
    const uint32_t* pairs = (const uint32_t*)values.codes + (16 * step + k) * values.width + 32 * group + channel;
    return widen_half(pairs, is_high) * values.scales[token];
  }
  const uint8_t* codes = values.codes + (token * values.width + 32 * group) * (bits & ~1) / 8;
  const f32v levels = read_levels(bits, codes + (bits == 4 ? channel % 16 : channel * (bits & ~1) / 8), channel / 16);
  return bits < 16 ? levels * values.scales[group * BLOCK + token] : levels;
}

// To to[PAGE_STEPS][groups].
INLINE void split_keys_of(const int bits, Side keys, Size groups, Columns* to, Size second) {
  ROLLED for (Size group = 0; group < groups; ++group) {
    ROLLED for (int k = 0; k < TILE_HEIGHT; ++k) {
      UNROLL for (int token = 0; token < BLOCK; token += LANES) {
        store_page_terms(bits, &to[token / 32 * groups + group][token / 16 % 2][k][token % 16], second,
                         key_floats(bits, keys, group, k, token, false), key_floats(bits, keys, group, k, token, true));
      }
    }
  }
}

// To the first PAGE_STEPS of to[groups][SPAN_PAGES * PAGE_STEPS].
INLINE void split_values_of(const int bits, Side values, Columns* to, Size second) {
  ROLLED for (Size group = 0; group < values.width / 32; ++group, to += SPAN_PAGES * PAGE_STEPS) {
    ROLLED for (int step = 0; step < PAGE_STEPS; ++step) {
      _Pragma("unroll 4") for (int k = 0; k < TILE_HEIGHT; ++k) {
        UNROLL for (int channel = 0; channel < 32; channel += LANES) {
          store_page_terms(bits, &to[step][channel / 16][k][channel % 16], second,
                           value_floats(bits, values, step, k, group, channel, false),
                           value_floats(bits, values, step, k, group, channel, true));
        }
      }
    }
  }
}

// The same in one term from 16-bit keys, whose channels have the tokens innermost.
INLINE void split_keys_as_values(const int bits, Side keys, Size width, Columns* to) {
  ROLLED for (Size first = 0; first < width; first += LANES) {
    ROLLED for (int pair = 0; pair < BLOCK / 2; pair += LANES) {
      const uint16_t* codes = (const uint16_t*)keys.codes + first * BLOCK + pair + pair / 16 * 16;
      u32v square[LANES];
      UNROLL for (int i = 0; i < LANES; ++i, codes += BLOCK) {
        store_page_terms(bits, (uint32_t*)&square[i], 0, widen_page(bits == BF16_PAGES, codes),
                         widen_page(bits == BF16_PAGES, codes + 16));
      }
      transpose_words(square);
      uint32_t* at = &to[first / 32 * SPAN_PAGES * PAGE_STEPS + pair / 16][first / 16 % 2][pair % 16][first % 16];
      UNROLL for (int i = 0; i < LANES; ++i)
        *(u32v*)(at + i * TILE_WIDTH) = square[i];
    }
  }
}

INLINE void split_page_values(const int bits, Page* page, Columns* to, Size second) {
  const Size width = page->values.width;
  if (bits == PAIRED_PAGES) return split_values_of(bits, page->values, to, second);
  if (bits >= 16 && !page->has_values && !second) return split_keys_as_values(bits, page->keys, width, to);
  ROLLED for (Size at = 0; at < width; at += page->has_values ? width : SLAB)
    split_values_of(bits, values_from(page, bits, at), to + at / 32 * SPAN_PAGES * PAGE_STEPS, second);
}

#define FOR_PAGE_TYPE(function, ...)                        \
  (bits == 4            ? function(4, __VA_ARGS__)          \
   : bits == 8          ? function(8, __VA_ARGS__)          \
   : bits == 16         ? function(16, __VA_ARGS__)         \
   : bits == BF16_PAGES ? function(BF16_PAGES, __VA_ARGS__) \
                        : function(PAIRED_PAGES, __VA_ARGS__))

static void split_keys(int bits, const Page* page, Size groups, Columns* to, Size second) {
  FOR_PAGE_TYPE(split_keys_of, page->keys, groups, to, second);
}

static void split_values(int bits, Page* page, Columns* to, Size second) {
  FOR_PAGE_TYPE(split_page_values, page, to, second);
}

// On tiles, a value that is not finite would reach even the queries that give it no weight. So this zeroes such a value
// and makes its key NaN, which reaches only those that see it.
static void quarantine_values(Columns* keys, Size key_groups, Columns* values, Size groups, Size second) {
  ROLLED for (int pair = 0; pair < BLOCK / 2; ++pair) {
    i16x32 exponents = 0;
#define FOR_OWN_PAIRS(terms, statement)                                                                      \
  ROLLED for (Size i = 0; i < 2 * groups * (terms); ++i) {                                                   \
    i16x32* own = (i16x32*)(values[i / 2 % groups * SPAN_PAGES * PAGE_STEPS + pair / 16][i % 2][pair % 16] + \
                            i / (2 * groups) * second);                                                      \
    statement;                                                                                               \
  }
    FOR_OWN_PAIRS(1, exponents = __builtin_elementwise_max(exponents, *own & 0x7F80))
    const bool is_finite[2] = {__builtin_reduce_max(exponents.even) < 0x7F80,
                               __builtin_reduce_max(exponents.odd) < 0x7F80};
    if (is_finite[0] && is_finite[1]) continue;
    const i16x32 kept = (i16x32)(u32x16)(is_finite[0] * 0xFFFFu | is_finite[1] * 0xFFFF0000u);
    FOR_OWN_PAIRS(second ? 2 : 1, *own &= kept)
#undef FOR_OWN_PAIRS
    ROLLED for (int half = 0; half < 2; ++half) {
      if (!is_finite[half]) keys[pair / 16 * key_groups][half][0][pair % 16] = 0x7FC07FC0;
    }
  }
}
