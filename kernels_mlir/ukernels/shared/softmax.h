// The arithmetic of a softmax, in base 2.
#pragma once
#ifdef __AVX512DQ__
#include <immintrin.h>
#endif

#include "shared/paging.h"

enum { BLOCK_VECTORS = BLOCK / LANES };

// Returns factor * 2^x for x below 100. It is exact at 0, is 0 far below, and keeps a NaN. The error is 2e-7 if it
// `is_precise`, and otherwise 9e-5.
INLINE f32v exp2_times(float factor, const bool is_precise, f32v x) {
  static const float minimax[2][6] = {{1, 6.9511710e-1f, 2.2764358e-1f, 7.7068338e-2f},
                                      {1, 6.9315131e-1f, 2.4016444e-1f, 5.5799937e-2f, 9.0169968e-3f, 1.8671459e-3f}};
  const int degree = is_precise ? 5 : 3;
#ifdef __AVX512DQ__
  const f32v fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
  x = LARGER(x, -127.0f);
  const f32v whole = __builtin_elementwise_floor(x), fraction = x - whole;
#endif
  f32v power = factor * minimax[is_precise][degree];
  UNROLL for (int i = degree - 1; i >= 0; --i)
    power = multiply_add(power, fraction, factor * minimax[is_precise][i]);
#ifdef __AVX512DQ__
  return _mm512_scalef_ps(power, x);
#else
  return power * as_floats(BITS_AS(u32v, whole + (ROUNDER + 127)) << 23);
#endif
}

// Returns 2^exponent, or 0 below the normal floats. The exponent is a whole number, and at most 0.
INLINE float whole_power_of_two(float exponent) {
  return BITS_AS(float, BITS_AS(uint32_t, LARGER(exponent, -127.0f) + (ROUNDER + 127)) << 23);
}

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
    peaks = LARGER(peaks, others);
  }
  return peaks[0];
}

INLINE float sum_of_lanes(f32v sums) {
  UNROLL for (int distance = LANES / 2; distance; distance /= 2)
    sums += swapped_lanes(sums, distance);
  return sums[0];
}

// Lane r is the sum of the lanes of rows[r], or else their largest. That takes a third of the work of reducing each.
INLINE f32v reduce_each(const bool is_sum, const f32v* rows) {
  f32v parts[LANES];
  UNROLL for (int r = 0; r < LANES; ++r)
    parts[r] = rows[r];
  UNROLL for (int count = LANES / 2; count; count /= 2) {
    UNROLL for (int i = 0; i < count; ++i) {
      f32v even, odd;
      even.lo = parts[2 * i].even, even.hi = parts[2 * i + 1].even;
      odd.lo = parts[2 * i].odd, odd.hi = parts[2 * i + 1].odd;
      OPAQUE(even);
      OPAQUE(odd);
      parts[i] = is_sum ? even + odd : LARGER(even, odd);
    }
  }
  return parts[0];
}

INLINE f32v page_peaks(const float* scores) {
  f32v peaks = load(scores);
  UNROLL for (int at = LANES; at < BLOCK; at += LANES)
    peaks = LARGER(peaks, load(scores + at));
  return peaks;
}

// The tokens of a page that a query sees: from the one up to the other.
typedef struct {
  int expired, visible;
} Sight;

static inline void mask_scores(float* scores, Sight sight) {
  UNROLL for (int at = 0; at < BLOCK; at += LANES) {
    const i32v tokens = *(const i32v*)&LANE_NUMBERS + at;
    store(scores + at, tokens >= sight.expired && tokens < sight.visible ? load(scores + at) : -INFINITY);
  }
}
