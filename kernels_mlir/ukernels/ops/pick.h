// y[i] = x[picks[i]], for each type of row. In linalg, such a gather goes one element at a time.
#pragma once
#include "ktiree.h"

#define DEFINE_PICK(name, Element)                                                                              \
  MICROKERNEL(name, Size T, Size N, const Element x[T][N], Size P, const int64_t picks[P], OUT Element y[P][N], \
              GRID(row, P)) {                                                                                   \
    const Element* source = x[clamped(picks[row], T - 1)];                                                      \
    for (Size at = 0; at < N; ++at) y[row][at] = source[at];                                                    \
  }
DEFINE_PICK(pick_rows, float)
DEFINE_PICK(pick_encoded_rows, int32_t)

// Puts the columns of `rows` from `first` on at their `places` in x, or adds them there. Places beyond x are skipped.
MICROKERNEL(place_rows, Size T, Size H, INOUT float x[T][H], Size P, Size N, const float rows[P][N],
            const int64_t places[P], Size first, bool adds, GRID(row, P)) {
  const Size token = clamped(places[row], T);
  for (Size at = 0; at < H && token < T; ++at) x[token][at] = rows[row][first + at] + (adds ? x[token][at] : 0);
}

MICROKERNEL(pick_integers, Size T, const int64_t x[T], Size P, const int64_t picks[P], OUT int64_t y[P]) {
  ROLLED for (Size i = 0; i < P; ++i)
    y[i] = x[clamped(picks[i], T - 1)];
}

// Gives the listed groups of 32 columns. Those beyond the last are -infinity.
MICROKERNEL(pick_groups, Size T, Size N, const float x[T][N], Size G, const int64_t groups[G], OUT float y[T][G * 32],
            GRID(row, T)) {
  ROLLED for (Size i = 0; i < G; ++i) {
    const Size first = 32 * clamped(groups[i], (N - 1) / 32);
    store_32(&y[row][32 * i], load_32_within(&x[row][first], N - first, -INFINITY));
  }
}
