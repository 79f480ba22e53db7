// The RMS norm of one row, for the kernels that fuse it with something else.
#pragma once
#include "ktiree.h"

INLINE float inverse_rms(float squares, Size count, float epsilon) {
  return 1 / __builtin_elementwise_sqrt(squares / (int32_t)count + epsilon);
}

// Normalizes the first `size` values in place. That is a multiple of 16, and may be 0.
INLINE void normalize_in_place(float* values, const float* weight, Size size, float epsilon) {
  f32x16 squares = 0;
  for (Size at = 0; at < size; at += 16) squares = FMA(load_16(values + at), load_16(values + at), squares);
  const float factor = inverse_rms(sum_16(squares), size, epsilon);
  for (Size at = 0; at < size; at += 16) store_16(values + at, load_16(values + at) * factor * load_16(weight + at));
}
