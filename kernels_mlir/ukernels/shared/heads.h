// A head's norm and RoPE. Heads have a multiple of 16 channels.
#pragma once
#include "shared/rms.h"

enum { WIDEST_HEAD = 2048 };  // As in ktiree/modeling/operators.py.

// The parameters of an optional norm, which covers a head's first `norm_size` channels.
#define HEAD_NORM const float norm_weight[], Size norm_size, float epsilon
// The parameters of RoPE: each token's cosine and sine for each pair of channels.
#define ANGLES Size pairs, const float cosines[][pairs], const float sines[][pairs]

INLINE void copy_head(float* to, const float* from, Size size) {
  for (Size at = 0; at < size; at += 16) store_16(to + at, load_16(from + at));
}

// Rotates the pairs of channels that end at `end`. Channel i pairs with channel i + `pairs`.
INLINE void rotate_halves(float* end, Size pairs, const float* cosines, const float* sines) {
  for (Size pair = 0; pair < pairs; pair += 8) {
    f32x8 *first = (f32x8*)(end - 2 * pairs + pair), *second = (f32x8*)(end - pairs + pair);
    const f32x8 a = *first, b = *second, cosine = *(const f32x8*)(cosines + pair), sine = *(const f32x8*)(sines + pair);
    *first = FMA(b, -sine, a * cosine), *second = FMA(a, sine, b * cosine);
  }
}
