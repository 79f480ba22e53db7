// Online softmax over one cache block, for the query rows of one call.
#pragma once
#include "shared/paging.h"

#define MOST_QUERIES 48  // In one tile.

enum {
  BLOCK_VECTORS = BLOCK / LANES,
  SLAB = 128,  // The channels that are rearranged at a time.
};

// factor * 2^x for x <= 0, and exact at 0. It is 0 below -126, and keeps a NaN. The error is 2e-7 at degree
// 6, and 8e-4 at 3.
INLINE f32v exp2_times(float factor, const int degree, f32v x) {
  const f32v shifted = x + ROUNDER, fraction = x - (shifted - ROUNDER);
  static const float taylor[] = {
      1, 6.9314718e-1f, 2.4022651e-1f, 5.5504109e-2f, 9.6181291e-3f, 1.3333558e-3f, 1.5403530e-4f};
  f32v power = factor * taylor[degree];
  UNROLL for (int i = degree - 1; i >= 0; --i)
    power = multiply_add(power, fraction, factor * taylor[i]);
  power *= as_floats((__builtin_bit_cast(u32v, shifted) + 127) << 23);
  return x < -126.0f ? 0.0f : power;
}

INLINE f32v exp2_nonpositive(f32v x) { return exp2_times(1, 6, x); }

INLINE f32v swapped_lanes(f32v values, const int distance) {
  f32v swapped;
  UNROLL for (int lane = 0; lane < LANES; ++lane)
    swapped[lane] = values[lane ^ distance];
  OPAQUE(swapped);
  return swapped;
}

// Clang's own reduction goes lane by lane, for the sake of NaN.
INLINE float largest_lane(f32v peaks) {
  UNROLL for (int distance = LANES / 2; distance; distance /= 2) {
    const f32v others = swapped_lanes(peaks, distance);
    peaks = others > peaks ? others : peaks;
  }
  return peaks[0];
}

INLINE float sum_of_lanes(f32v sums) {
  UNROLL for (int distance = LANES / 2; distance; distance /= 2)
    sums += swapped_lanes(sums, distance);
  return sums[0];
}

INLINE void scale_and_mask(float* scores, int expired, int visible, float scale) {
  UNROLL for (int v = 0; v < BLOCK_VECTORS; ++v)
    store(scores + v * LANES, load(scores + v * LANES) * scale);
  for (int token = 0; token < expired; ++token) scores[token] = -__builtin_inff();
  for (int token = visible; token < BLOCK; ++token) scores[token] = -__builtin_inff();
}

// Turns a row's scores into weights under its new maximum, and rescales what it has summed so far. The
// maximum is rounded up to a whole number, so that rescaling is exact.
INLINE void online_softmax_update(float* scores, int expired, int visible, float scale, float* maximum, float* total,
                                  float* out, int64_t width) {
  f32v* score = (f32v*)scores;
  scale_and_mask(scores, expired, visible, scale);
  f32v peaks = *maximum;
  UNROLL for (int v = 0; v < BLOCK_VECTORS; ++v)
    peaks = score[v] > peaks ? score[v] : peaks;
  const float peak = __builtin_ceilf(largest_lane(peaks));

  f32v sums = 0;
  UNROLL for (int v = 0; v < BLOCK_VECTORS; ++v)
    sums += score[v] = exp2_nonpositive(score[v] - peak);
  if (peak != *maximum) {
    const f32v shrink = exp2_nonpositive(*maximum - peak);
    for (int64_t at = 0; at < width; at += LANES) store(out + at, load(out + at) * shrink);
    *total *= shrink[0];
    *maximum = peak;
  }
  *total += sum_of_lanes(sums);
}

// The queries of one call. The rows that fill up the last tile repeat the last one.
typedef struct {
  _Alignas(CACHE_LINE) float scores[MOST_QUERIES][BLOCK];
  const float* query[MOST_QUERIES];
  float *weights[MOST_QUERIES], *result[MOST_QUERIES];
  int expired[MOST_QUERIES], visible[MOST_QUERIES];  // A row sees the tokens from the one up to the other.
  int count;
  float *maxima, *totals, scale;
  int64_t depth, width;
  int32_t* rounded;       // Room for the queries in 16 bits, and for a tile of rows beyond them.
  int64_t rounded_width;  // Of each, in words. With 0, products must be more exact than that.
} Queries;

_Static_assert(MOST_QUERIES % ATTENTION_ROWS == 0, "the last tile must have room");

INLINE void update_row(Queries* all, int r) {
  online_softmax_update(all->scores[r], all->expired[r], all->visible[r], all->scale, all->maxima + r, all->totals + r,
                        all->result[r], all->width);
}

INLINE f32v widen_page(const int is_bf16, const uint16_t* at) {
  return is_bf16 ? widen_bf16(*(const u16v*)at) : widen_f16(*(const u16v*)at);
}
