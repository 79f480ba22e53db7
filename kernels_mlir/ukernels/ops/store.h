// Writes new tokens into a layer of the cache, in place. A token's bytes depend on no other token.
#pragma once
#include "shared/heads.h"
#include "shared/paging.h"

// Keys have their tokens innermost, and values their channels. Returns the index of a token's entry among
// `count`.
INLINE Size index_in_page(bool is_key, Size place, Size entry, Size count) {
  return is_key ? entry * BLOCK + place : place * count + entry;
}

// ggml's Q8_0 or Q4_0, on one group. Values that `are_codes` already get a scale of 1. Returns the scale.
INLINE float quantize_for_cache(f32x32 values, Size bits, bool are_codes, uint8_t codes[32]) {
  const float highest = __builtin_reduce_maximum(values), lowest = __builtin_reduce_minimum(values);
  const float extreme = -lowest > highest ? lowest : highest;
  const float scale = are_codes ? 1 : bits == 8 ? (-lowest > highest ? -lowest : highest) / 127 : extreme / -8;
  const f32x32 scaled = values * (1 / scale);
  // Zeros give NaN here, and so does NaN, which stays in the scale.
  const f32x32 safe = __builtin_elementwise_abs(scaled) < 127.4f ? scaled : 0;
  const f32x32 nudge = bits == 8 ? __builtin_elementwise_copysign((f32x32)0.5f, safe) : 8.5f;
  i32x32 levels = CONVERT(i32x32, safe + nudge) & 255;
  if (bits == 4) {
    levels = __builtin_elementwise_min(levels, (i32x32)15);
    levels.lo |= levels.hi << 4;
  }
  *(i8x32*)codes = CONVERT(i8x32, levels);
  return scale;
}

// Writes the `size` channels of one token's key or value. `side` is that half of its page, and has `width`
// channels.
static void store_side(uint16_t* side, bool is_key, Size width, Size place, const float* values, Size size, Size bits,
                       bool are_codes) {
  const Size step = is_key ? BLOCK : 1;
  ROLLED for (Size at = 0; bits >= 16 && at < size; at += 16) {
    const u16x16 halves = to_cached(bits, load_16_within(values + at, size - at, 0));
    uint16_t* to = side + index_in_page(is_key, place, at, width);
    if (!is_key && at + 16 <= size) {
      *(u16x16*)to = halves;
      continue;
    }
    ROLLED for (Size i = 0; i < min(size - at, 16); ++i)
      to[i * step] = ((const uint16_t*)&halves)[i];
  }
  const Size groups = size / 32, group_bytes = 4 * bits;
  ROLLED for (Size group = 0; bits < 16 && group < groups; ++group) {
    uint8_t codes[32], *to = (uint8_t*)side + index_in_page(is_key, place, group * group_bytes, groups * group_bytes);
    const _Float16 scale = quantize_for_cache(load_32(values + group * 32), bits, are_codes, codes);
    ROLLED for (Size i = 0; i < group_bytes; ++i)
      to[i * step] = codes[i];
    side[codes_size(bits, width) + index_in_page(is_key, place, group, groups)] = BITS_AS(uint16_t, scale);
  }
}

// Rounds `size` values to multiples of their step, which it returns. `words` is the place of the first channel.
static float store_words(int16_t* words, bool is_key, const float* values, Size size) {
  i32x16 peaks = 27 << 23;  // 2^-100. As integers, NaN ranks highest, and so reaches the step.
  ROLLED for (Size at = 0; at < size; at += 16)
    peaks = __builtin_elementwise_max(peaks, BITS_AS(i32x16, load_16(values + at)) & INT32_MAX);
  const float peak = BITS_AS(float, __builtin_reduce_max(peaks));
  const float step = peak < INFINITY ? peak / ((1 << WORD_BITS) - 1) : __builtin_nanf("");
  const Size pitch = is_key ? 2 * BLOCK : 2;
  ROLLED for (Size at = 0; at < size; at += 16) {
    const f32x16 integers = load_16(values + at) * (1 / step) + ROUNDER;
    int16_t* to = words + (is_key ? pair_of(at) * pitch + half_of(at) : at * pitch);
    ROLLED for (int i = 0; i < 16; ++i)  // Another workgroup may be writing the other halves.
      to[i * pitch] = BITS_AS(i32x16, integers)[i];
  }
  return step;
}

INLINE void store_paired(uint16_t* page, Size place, const float* key, Size depth, const float* value, Size V) {
  float* steps = (float*)(page + paired_steps_at(depth, V)) + place;
  ROLLED for (Size at = 0; at < depth; at += KEY_SLAB, steps += BLOCK) {
    const Size channels = min(depth - at, KEY_SLAB);
    OUTLINE steps[0] = store_words((int16_t*)page + at * BLOCK + 2 * place, true, key + at, channels);
  }
  int16_t* values = (int16_t*)page + depth * BLOCK + pair_of(place) * 2 * V + half_of(place);
  OUTLINE steps[0] = store_words(values, false, value, V);
}

// A page without room for values uses its keys' first channels as values.
INLINE void store_token(uint16_t* page, Size page_size, Size place, const float* key, Size depth, const float* value,
                        Size V, Size bits, bool are_codes) {
  if (bits >= PAIRED_PAGES) return store_paired(page, place, key, depth, value, V);
  OUTLINE store_side(page, true, depth, place, key, depth, bits, are_codes);
  const Size values_at = side_size(bits, depth), width = round_up(V, 16);
  OUTLINE if (page_size > values_at)
    store_side(page + values_at, false, width, place, value, V, bits, are_codes);
}

// A workgroup takes 32 tokens of one head, since neighbouring keys share cache lines.
// Reading the old cache after any of these kernels would silently copy all of it.
#define STORING                                                                      \
  PAGES(INOUT), Size bits, Size T, Size D, const float keys[T][kv_heads][D], Size V, \
      const float values[T][kv_heads][V], Size layer, BATCH(T), GRID(kv_head, kv_heads), GRID(chunk, ceil_div(T, 32))
// The page and the place of a token, in the body of a microkernel with those parameters.
#define OWN_PLACE(token)                                                                                            \
  pages[layer][block_of(OWN_BATCH, sequence_of(OWN_BATCH, token), position_of(OWN_BATCH, token) / BLOCK)][kv_head], \
      page_size, position_of(OWN_BATCH, token) % BLOCK

MICROKERNEL(store, STORING, bool are_codes) {
  FOR_SHARE(token, chunk, 32, T) {
    store_token(OWN_PLACE(token), keys[token][kv_head], D, values[token][kv_head], V, bits, are_codes);
  }
}

// Also applies the keys' norm and RoPE.
MICROKERNEL(rotate_and_store, STORING, HEAD_NORM, ANGLES) {
  FOR_SHARE(token, chunk, 32, T) {
    _Alignas(CACHE_LINE) float key[WIDEST_HEAD];
    copy_head(key, keys[token][kv_head], D);
    normalize_in_place(key, norm_weight, norm_size, epsilon);
    rotate_halves(key + D, pairs, cosines[token], sines[token]);
    store_token(OWN_PLACE(token), key, D, values[token][kv_head], V, bits, false);
  }
}

// For latent attention, whose key is `keys` normalized and then `values` rotated. Its pages have no values.
MICROKERNEL(store_latents, STORING, HEAD_NORM, ANGLES) {
  FOR_SHARE(token, chunk, 32, T) {
    _Alignas(CACHE_LINE) float key[WIDEST_HEAD];
    copy_head(key, keys[token][kv_head], D), copy_head(key + D, values[token][kv_head], V);
    normalize_in_place(key, norm_weight, norm_size, epsilon);
    rotate_halves(key + D + V, pairs, cosines[token], sines[token]);
    store_token(OWN_PLACE(token), key, D + V, 0, 0, bits, false);
  }
}
