// LFM2's short convolution, between its two gates.
#pragma once
#include "shared/convolution.h"

// Gives after * convolution(before * x). A row of `inputs` holds those three in that order: before, after and x.
// A workgroup takes 128 channels of one sequence.
MICROKERNEL(short_convolve, STATES, Size T, Size parts, Size C, const float inputs[T][parts][C], TAPS,
            OUT float y[T][C], GRID(part, ceil_div(C, 128)), EACH_SEQUENCE) {
  FOR_OWN_TOKENS(token, T) {
    float *old = OLD_STATE(token), *updated = NEW_STATE(token);
    FOR_SHARE(vector, part, 128 / 16, C / 16) {
      const Size at = 16 * vector;
      const f32x16 gated = load_16(&inputs[token][0][at]) * load_16(&inputs[token][2][at]);
      const f32x16 sum = convolve_16(gated, old + at, updated + at, weights + at, taps, C);
      store_16(&y[token][at], sum * load_16(&inputs[token][1][at]));
    }
  }
}
