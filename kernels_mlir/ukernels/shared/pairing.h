// Converts a page of any other type to the form of a paired page, once for all the queries of a tile.
#pragma once
#include "shared/pages.h"

enum { HALF_BLOCK = BLOCK / 2, GROUP_VECTORS = 32 / LANES, LARGEST_WORD = (1 << WORD_BITS) - 1 };

typedef int16_t Halves __attribute__((ext_vector_type(2 * LANES), aligned(2), may_alias));

// Takes floats to which ROUNDER has been added.
INLINE u32v paired(f32v low, f32v high) {
  Halves pairs = BITS_AS(Halves, BITS_AS(u32v, high) << 16);
  pairs.even = BITS_AS(Halves, low).even;
  return (u32v)pairs;
}

INLINE u32v rounded_pairs(f32v low, f32v low_inverse, f32v high, f32v high_inverse) {
  return paired(multiply_add(low, low_inverse, ROUNDER), multiply_add(high, high_inverse, ROUNDER));
}

// As integers, NaN ranks highest, and so reaches the step.
INLINE Halves larger_halves(Halves peaks, const uint16_t* at) {
  return __builtin_elementwise_max(peaks, *(const Halves*)at & 0x7FFF);
}

// Finds each token's step over the first `channels` of a side. For codes, an `inverse` turns scales into factors.
INLINE void find_steps(const int bits, const bool is_keys, Side side, Size channels, float* steps, float* inverses) {
  const uint16_t* halves = (const uint16_t*)side.codes;
  union {
    Halves vectors[BLOCK_VECTORS / 2];
    uint16_t each[BLOCK];
  } peaks = {};
  _Pragma("unroll 2") for (Size k = 0; bits >= 16 && is_keys && k < channels; ++k) {
    UNROLL for (int v = 0; v < BLOCK_VECTORS / 2; ++v)
      peaks.vectors[v] = larger_halves(peaks.vectors[v], halves + k * BLOCK + 2 * v * LANES);
  }
  ROLLED for (int token = 0; bits >= 16 && !is_keys && token < BLOCK; token += 4) {
    Halves own[4] = {};
    ROLLED for (Size at = 0; at < channels; at += 2 * LANES) {
      UNROLL for (int i = 0; i < 4; ++i)
        own[i] = larger_halves(own[i], halves + (token + i) * channels + at);
    }
    UNROLL for (int i = 0; i < 4; ++i)
      peaks.each[token + i] = __builtin_reduce_max(own[i]);
  }
  ROLLED for (int at = 0; at < BLOCK; at += LANES) {
    if (bits >= 16) {
      const f32v step = word_steps(widen_page(bits == BF16_PAGES, peaks.each + at));
      store(steps + at, step), store(inverses + at, 1 / step);
      continue;
    }
    i32v largest = 27 << 23;
    ROLLED for (Size group = 0; group < channels / 32; ++group)
      largest = __builtin_elementwise_max(largest, *(const i32v*)(side.scales + group * BLOCK + at) & INT32_MAX);
    const f32v scale = BITS_AS(f32v, largest), factor = LARGEST_WORD / 128 * 128;  // The largest group stays exact.
    store(steps + at, largest < 0x7F800000 ? scale * (1 << (bits - 1)) / factor : __builtin_nanf(""));
    store(inverses + at, factor / scale);
  }
}

// Returns 32 codes, or the low or high nibbles of as many bytes, scaled to fill a byte.
INLINE i8x32 whole_bytes(const int bits, i8x32 codes, const bool is_high) {
  return bits == 8 ? codes : ((is_high ? codes : (i8x32)((i16x16)codes << 4)) & (int8_t)0xF0) ^ (int8_t)0x80;
}

// Pairs two rows of 32 codes, and multiplies each by its factor over 128.
INLINE void pair_codes(i8x32 low, i8x32 high, const u32v factors[GROUP_VECTORS], uint32_t* pairs) {
  i32v dealt[2] = {};  // Each 16 bytes get the codes that they will unpack.
  UNROLL for (int i = 0; i < LANES; ++i) {
    const int from = i % 4 % GROUP_VECTORS * (LANES / 4) + i / 4;
    dealt[0][i] = ((i32x8)low)[from], dealt[1][i] = ((i32x8)high)[from];
  }
  OPAQUE(dealt[0]);
  OPAQUE(dealt[1]);
  UNROLL for (int v = 0; v < GROUP_VECTORS; v += 2) {
    bytes both = zip(1, v / 2, (bytes)dealt[0], (bytes)dealt[1]);
    OPAQUE(both);
    UNROLL for (int half = 0; half < 2; ++half)
      *(u32v*)(pairs + (v + half) * LANES) = rounded_high_halves((u32v)zip(1, half, 0, both), factors[v + half]);
  }
}

// To pairs[channels / 2][BLOCK] and steps[slabs][BLOCK].
INLINE void pair_keys_of(const int bits, Side keys, Size channels, Size slab, uint32_t* pairs, float* steps) {
  const Size row = BLOCK * (bits >= 16 ? 2 : 1), high_row = bits == 4 ? 0 : 16 * row;
  _Alignas(CACHE_LINE) float inverses[BLOCK];
  ROLLED for (Size first = 0, slab_end = 0; first < channels; first += 32, keys.scales += BLOCK) {
    if (first == slab_end) {
      find_steps(bits, true, keys, min(channels - first, slab), steps, inverses);
      steps += BLOCK, slab_end += slab;
    }
    u32v factors[BLOCK_VECTORS];
    UNROLL for (int v = 0; v < BLOCK_VECTORS && bits < 16; ++v) {
      const f32v factor = multiply_add(load(keys.scales + v * LANES), load(inverses + v * LANES), ROUNDER);
      factors[v] = paired(factor, factor);
    }
    ROLLED for (int k = 0; k < 16; ++k, keys.codes += row, pairs += BLOCK) {
      UNROLL for (int at = 0; at < BLOCK && bits >= 16; at += LANES) {
        const f32v inverse = load(inverses + at);
        *(u32v*)(pairs + at) = rounded_pairs(read_levels(bits, keys.codes + 2 * at, 0), inverse,
                                             read_levels(bits, keys.codes + high_row + 2 * at, 1), inverse);
      }
      UNROLL for (int at = 0; at < BLOCK && bits < 16; at += 32) {
        pair_codes(whole_bytes(bits, *(const i8x32*)(keys.codes + at), false),
                   whole_bytes(bits, *(const i8x32*)(keys.codes + high_row + at), true), factors + at / LANES,
                   pairs + at);
      }
    }
    keys.codes += high_row;
  }
}

INLINE i8x32 value_codes(const int bits, const uint8_t* group) {
  if (bits == 8) return *(const i8x32*)group;
  i8x32 twice;
  twice.lo = twice.hi = *(const i8x16*)group;
  twice.lo = whole_bytes(bits, twice, false).lo, twice.hi = whole_bytes(bits, twice, true).hi;
  return twice;
}

// To the columns of pairs[HALF_BLOCK][stride] that `values` has.
INLINE void pair_values_of(const int bits, Side values, const float* inverses, uint32_t* pairs, Size stride) {
  const Size row = values.width * (bits & ~1) / 8, groups = values.width / 32;
  _Alignas(CACHE_LINE) uint32_t factors[MOST_GROUPS][HALF_BLOCK];
  ROLLED for (Size group = 0; group < groups && bits < 16; ++group) {
    const float* scales = values.scales + group * BLOCK;
    UNROLL for (int pair = 0; pair < HALF_BLOCK; pair += LANES) {
      const int token = pair + pair / 16 * 16;
      *(u32v*)&factors[group][pair] = rounded_pairs(load(scales + token), load(inverses + token),
                                                    load(scales + token + 16), load(inverses + token + 16));
    }
  }
  ROLLED for (int pair = 0; pair < HALF_BLOCK; ++pair, pairs += stride) {
    const int token = pair + pair / 16 * 16;
    const uint8_t *low = values.codes + token * row, *high = low + 16 * row;
    const f32v low_inverse = inverses[token], high_inverse = inverses[token + 16];
    ROLLED for (Size group = 0; group < groups; ++group, low += 4 * (bits & ~1), high += 4 * (bits & ~1)) {
      u32v own[GROUP_VECTORS];
      UNROLL for (int v = 0; v < GROUP_VECTORS; ++v) {
        if (bits < 16) own[v] = factors[group][pair];
        if (bits < 16) continue;
        *(u32v*)(pairs + 32 * group + v * LANES) =
            rounded_pairs(read_levels(bits, low + 2 * v * LANES, 0), low_inverse,
                          read_levels(bits, high + 2 * v * LANES, 0), high_inverse);
      }
      if (bits < 16) pair_codes(value_codes(bits, low), value_codes(bits, high), own, pairs + 32 * group);
    }
  }
}

// The same from 16-bit keys, which have their tokens innermost.
INLINE void pair_keys_as_values(const int bits, Side keys, Size width, const float* inverses, uint32_t* pairs) {
  ROLLED for (int pair = 0; pair < HALF_BLOCK; pair += LANES) {
    const int token = pair + pair / 16 * 16;
    const f32v low = load(inverses + token), high = load(inverses + token + 16);
    const uint16_t* codes = (const uint16_t*)keys.codes + token;
    ROLLED for (Size first = 0; first < width; first += LANES) {
      u32v square[LANES];
      UNROLL for (int i = 0; i < LANES; ++i, codes += BLOCK) {
        square[i] =
            rounded_pairs(widen_page(bits == BF16_PAGES, codes), low, widen_page(bits == BF16_PAGES, codes + 16), high);
      }
      transpose_words(square);
      UNROLL for (int i = 0; i < LANES; ++i)
        *(u32v*)(pairs + (pair + i) * width + first) = square[i];
    }
  }
}

INLINE void pair_page_values(const int bits, Page* page, uint32_t* pairs, float* steps) {
  const Size width = page->values.width;
  _Alignas(CACHE_LINE) float inverses[BLOCK];
  page->has_values ? find_steps(bits, false, page->values, width, steps, inverses)
                   : find_steps(bits, true, page->keys, width, steps, inverses);
  if (bits >= 16 && !page->has_values) return pair_keys_as_values(bits, page->keys, width, inverses, pairs);
  ROLLED for (Size at = 0; at < width; at += page->has_values ? width : SLAB)
    pair_values_of(bits, values_from(page, bits, at), inverses, pairs + at, width);
}

#define FOR_UNPAIRED_TYPE(function, ...)    \
  (bits == 4    ? function(4, __VA_ARGS__)  \
   : bits == 8  ? function(8, __VA_ARGS__)  \
   : bits == 16 ? function(16, __VA_ARGS__) \
                : function(BF16_PAGES, __VA_ARGS__))

// Returns the first `channels` of a page's keys in paired form, with a step for each `slab` of them. Their pairs take
// channels * BLOCK / 2 words at `pairs`.
static Side paired_keys(int bits, const Page* page, Size channels, Size slab, uint32_t* pairs, float* steps) {
  if (bits >= PAIRED_PAGES) return page->keys;
  FOR_UNPAIRED_TYPE(pair_keys_of, page->keys, channels, slab, pairs, steps);
  return (Side){(const uint8_t*)pairs, steps, BLOCK};
}

static Side paired_values(int bits, Page* page, uint32_t* pairs, float* steps) {
  if (bits >= PAIRED_PAGES) return page->values;
  FOR_UNPAIRED_TYPE(pair_page_values, page, pairs, steps);
  return (Side){(const uint8_t*)pairs, steps, page->values.width};
}
