// The rotation of the w4a8 and w8a8 layouts. It keeps dot products, and spreads an outlier over its whole
// group.
#pragma once
#include "generated_tables.h"
#include "ktiree.h"

// Flips some signs, and applies a Hadamard transform.
INLINE f32x32 rotated(f32x32 values) {
  values *= load_32(rotation_factors);
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    f32x32 partners, signs;
    UNROLL for (int lane = 0; lane < 32; ++lane) {
      partners[lane] = values[lane ^ distance], signs[lane] = lane & distance ? -1 : 1;
    }
    values = FMA(values, signs, partners);
  }
  return values;
}
