// Finds the parts of a cache page of any type, and reads them as floats.
#pragma once
#include "shared/transpose.h"

enum {
  MOST_GROUPS = 1024 / 32,  // A quantized cache has at most 1,024 channels.
  SLAB = 128,               // The channels that are rearranged at a time.
};

INLINE f32v widen_page(const int is_bf16, const uint16_t* at) {
  return is_bf16 ? widen_bf16(*(const u16v*)at) : widen_f16(*(const u16v*)at);
}

INLINE f32v nibble_levels(i32v codes) {
#ifdef __AVX512F__
  return _mm512_permutexvar_ps(codes, (f32v){-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7});
#else
  return to_floats((codes & 15) - 8);
#endif
}

// The keys or the values of a page, as docs/kv-cache.md draws them. A key's row is a channel, and a value's a
// token.
typedef struct {
  const uint8_t* codes;
  const float* scales;  // [groups][BLOCK], or a paired page's steps.
  int64_t width;
} Side;

typedef int8_t i8v __attribute__((ext_vector_type(LANES), aligned(1), may_alias));

// Without their scales. A group's first 16 channels are the low nibbles, and its others the high ones.
INLINE f32v read_levels(const int bits, const uint8_t* at, const int is_high) {
  if (bits >= 16) return widen_page(bits == BF16_PAGES, (const uint16_t*)at);
  const i32v levels = __builtin_convertvector(*(const i8v*)at, i32v);
  return bits == 8 ? to_floats(levels) : nibble_levels(is_high ? levels >> 4 : levels);
}

// Each step of a tile prefetches as many bytes as it reads.
INLINE void keep_ahead(const int bits, const int values, const char** ahead) {
  const int bytes = values * (bits & ~1) / 8;
  prefetch(*ahead, bytes);
  *ahead += bytes;
}

INLINE void widen_scales(const uint16_t* halves, int64_t groups, float* scales) {
  ROLLED for (int64_t at = 0; at < groups * BLOCK; at += LANES)
    store(scales + at, widen_f16(*(const u16v*)(halves + at)));
}

// Those of values have their groups innermost. The usual heads, of 64 and 128, need only shuffles.
INLINE void transpose_scales(const uint16_t* halves, int64_t groups, float* scales) {
  typedef uint16_t Twice __attribute__((ext_vector_type(2 * LANES), aligned(2), may_alias));
  typedef uint16_t Wide __attribute__((ext_vector_type(4 * LANES), aligned(2), may_alias));
  ROLLED for (int token = 0; token < BLOCK; token += LANES) {
    const uint16_t* own = halves + token * groups;
    if (groups == 2) {
      const Twice both = *(const Twice*)own;
      store(scales + token, widen_f16(both.even)), store(scales + BLOCK + token, widen_f16(both.odd));
    } else if (groups == 4) {
      const Wide all = *(const Wide*)own;
      const u16v each[] = {all.even.even, all.odd.even, all.even.odd, all.odd.odd};
      UNROLL for (int g = 0; g < 4; ++g)
        store(scales + g * BLOCK + token, widen_f16(each[g]));
    } else {
      ROLLED for (int64_t g = 0; g < groups; ++g) {
        u16v gathered;
        UNROLL for (int i = 0; i < LANES; ++i)
          gathered[i] = own[i * groups + g];
        store(scales + g * BLOCK + token, widen_f16(gathered));
      }
    }
  }
}

typedef struct {
  Side keys, values;
  int has_values;  // Otherwise they are the keys' first channels.
  const uint16_t *next_keys, *next_values;
  _Alignas(CACHE_LINE) float key_scales[MOST_GROUPS * BLOCK], value_scales[MOST_GROUPS * BLOCK];
  _Alignas(CACHE_LINE) uint8_t slab[BLOCK * SLAB * 2];
} Page;

static void open_page(Page* page, int bits, Size depth, Size width, const uint16_t* own, const uint16_t* next,
                      int64_t size) {
  const int64_t halves = codes_size(bits, 1), values_at = side_size(bits, depth);
  page->has_values = size > values_at, page->next_keys = next, page->next_values = next + values_at;
  page->keys = (Side){(const uint8_t*)own, page->key_scales, BLOCK};
  page->values = (Side){(const uint8_t*)(own + values_at), page->value_scales, width};
  if (bits >= PAIRED_PAGES) {
    page->keys.scales = (const float*)(own + paired_steps_at(depth, width));
    page->values.scales = (const float*)(own + size) - BLOCK;
    for (int64_t at = paired_steps_at(depth, width); at < size; at += CACHE_LINE / 2) prefetch(next + at, 1);
  }
  if (bits < 16) {
    // The scales are stored last and needed first.
    for (int64_t at = 0; at < depth * BLOCK / 32; at += CACHE_LINE / 2) prefetch(next + depth * halves + at, 1);
    widen_scales(own + depth * halves, min(depth / 32, MOST_GROUPS), page->key_scales);
  }
  if (bits < 16 && page->has_values) {
    for (int64_t at = 0; at < width * BLOCK / 32; at += CACHE_LINE / 2)
      prefetch(next + values_at + width * halves + at, 1);
    transpose_scales(own + values_at + width * halves, min(width / 32, MOST_GROUPS), page->value_scales);
  }
}

// The values from channel `at` on: all of them, or a slab of the keys.
INLINE Side values_from(Page* page, int bits, int64_t at) {
  if (page->has_values) return page->values;
  const Side values = {page->slab, page->key_scales + at / 32 * BLOCK, min(page->values.width - at, SLAB)};
  OUTLINE keys_as_values(bits, page->keys.codes + at * BLOCK * (bits & ~1) / 8, values.width, page->slab);
  return values;
}

// What to prefetch while those are multiplied.
INLINE const void* values_ahead(const Page* page) {
  return page->has_values ? (const void*)page->next_values : page->slab;
}
