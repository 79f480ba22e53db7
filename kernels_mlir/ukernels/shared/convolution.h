// A causal convolution of each channel by itself. Its state is the last `taps` - 1 rows, of `C` channels each.
#pragma once
#include "shared/recurrence.h"

// The parameters of its weights, which are [taps][C].
#define TAPS Size weight_count, const float weights[weight_count], LET(taps, weight_count / C)

// Convolves 16 channels, and moves their `input` into the state. The pointers are those of the first of them.
INLINE f32x16 convolve_16(f32x16 input, const float* old, float* updated, const float* weights, Size taps, Size C) {
  f32x16 later = input, sum = later * load_16(weights + (taps - 1) * C);
  // From the newest row to the oldest, each gives its place to the one after it.
  for (Size tap = taps - 2; tap >= 0; --tap) {
    const f32x16 earlier = load_16(old + tap * C);
    store_16(updated + tap * C, later);
    sum = FMA(earlier, load_16(weights + tap * C), sum), later = earlier;
  }
  return sum;
}
