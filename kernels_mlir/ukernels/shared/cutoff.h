// Selects the best of many scores without sorting them.
#pragma once
#include "ktiree.h"

// Returns integers that sort as the floats do. Unlike floats, they have an order even with NaN.
INLINE i32x16 sort_keys(f32x16 values) {
  const i32x16 bits = BITS_AS(i32x16, values), sign = bits >> 31;
  return (i32x16)((u32x16)(bits ^ (sign & INT32_MAX)) - (u32x16)sign);
}

INLINE int32_t sort_key(float value) { return sort_keys(value)[0]; }

// Keys come in whole vectors, which are padded with INT32_MIN.
INLINE Size count_above(const int32_t* keys, Size count, int32_t bound) {
  i32x16 counts = 0;
  _Pragma("unroll 2") for (Size at = 0; at < count; at += 16) counts -= *(const i32x16*)(keys + at) > bound;
  return __builtin_reduce_add(counts);
}

INLINE float weight_above(const int32_t* keys, const float* weights, Size count, int32_t bound) {
  f32x16 sums = 0;
  ROLLED for (Size at = 0; at < count; at += 16)
    sums += *(const i32x16*)(keys + at) > bound ? load_16(weights + at) : 0;
  return sum_16(sums);
}

// Returns the highest key such that the keys at or above it reach `goal`, in number or else in the sum of
// their `weights`. It is found bit by bit, from the top.
static int32_t find_cutoff(const int32_t* keys, const float* weights, Size count, double goal) {
  int32_t cutoff = INT32_MIN;
  ROLLED for (uint32_t bit = 1u << 31; bit; bit /= 2) {
    const int32_t trial = cutoff ^ bit;
    if ((weights ? weight_above(keys, weights, count, trial - 1) : (double)count_above(keys, count, trial - 1)) >= goal)
      cutoff = trial;
  }
  return cutoff;
}

// Lists the places of the `wanted` highest keys, in ascending order. The earlier place wins a tie.
static void list_highest(const int32_t* keys, Size count, Size wanted, int64_t* places) {
  typedef bool Mask __attribute__((ext_vector_type(16)));
  int32_t cutoff;
  OUTLINE cutoff = find_cutoff(keys, 0, count, wanted);
  Size ties = wanted - count_above(keys, count, cutoff);
  ROLLED for (Size first = 0, listed = 0; first < count && listed < wanted; first += 16) {
    uint32_t reached = BITS_AS(uint16_t, CONVERT(Mask, *(const i32x16*)(keys + first) >= cutoff));
    ROLLED for (; reached; reached &= reached - 1) {
      const Size at = first + __builtin_ctz(reached);
      if (keys[at] > cutoff || ties-- > 0) places[listed++] = at;
    }
  }
}

// Lists the columns of the `k` highest scores, best first, in `k` passes. The lower column wins a tie.
static void list_best_first(const float* scores, Size count, Size k, int64_t* columns) {
  int64_t ceiling = INT64_MAX;
  ROLLED for (Size rank = 0; rank < k; ++rank) {
    // A candidate is a key above its negated column, so all candidates differ.
    i64x8 leaders = INT64_MIN, negated = CONVERT(i64x8, INT32_MAX - LANE_NUMBERS.lo);
    ROLLED for (Size at = 0; at < count; at += 16) {
      const i32x16 keys = sort_keys(load_16_within(scores + at, count - at, 0));
      UNROLL for (int half = 0; half < 2; ++half, negated -= 8) {
        const i64x8 own = CONVERT(i64x8, half ? keys.hi : keys.lo) << 32 | negated;
        leaders = negated > INT32_MAX - count && own < ceiling && own > leaders ? own : leaders;
      }
    }
    ceiling = __builtin_reduce_max(leaders);
    columns[rank] = INT32_MAX - (ceiling & INT32_MAX);
  }
}
