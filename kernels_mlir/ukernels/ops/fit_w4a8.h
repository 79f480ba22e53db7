// Gives each group of a w4a8 superblock its integer step and base, such that base + code * step fits a byte.
// A vector holds the 16 outputs of a panel.
#pragma once
#include "ktiree.h"
#include "shared/layouts.h"

typedef struct {
  f32x16 step, base;
} Fit;

INLINE f32x16 nearest_within(f32x16 value, f32x16 low, f32x16 high) {
  const f32x16 raised = LARGER(value, low);
  return (SMALLER(raised, high) + ROUNDER) - ROUNDER;
}

INLINE f32x16 code_of(f32x16 value, f32x16 base, f32x16 inverse_step) {
  return nearest_within((value - base) * inverse_step, 0, 15);
}

// A trial fixes the step and a first base. Its codes then get their least-squares base, and the least error
// wins.
INLINE Fit fit_group(const f32x16 values[GROUP]) {
  f32x16 low = 127, high = -128;
  ROLLED for (int k = 0; k < GROUP; ++k)
    low = SMALLER(low, values[k]), high = LARGER(high, values[k]);
  const f32x16 ideal_step = (high - low) / 15.2f, middle = (high + low) * 0.5f;
  Fit best = {1, 0};
  f32x16 least_error = 1e30f;
  ROLLED for (int trial = 0; trial < 8; ++trial) {
    static const float middle_codes[] = {7.1f, 7.37f, 7.63f, 7.9f};
    const f32x16 step = nearest_within(ideal_step + (trial < 4 ? -0.5f : 0.5f), 1, 17), inverse_step = 1 / step;
    const f32x16 first_base = FMA(-step, middle_codes[trial % 4], middle);
    f32x16 sum = 0, squares = 0;
    ROLLED for (int k = 0; k < GROUP; ++k) {
      const f32x16 rest = FMA(code_of(values[k], first_base, inverse_step), -step, values[k]);
      sum += rest, squares = FMA(rest, rest, squares);
    }
    const f32x16 base = nearest_within(sum / GROUP, -128, FMA(-step, 15, 127));
    const f32x16 error = FMA(base, base * GROUP - (sum + sum), squares);  // The sum of (rest - base)^2.
    const i32x16 is_better = error < least_error;
    best = (Fit){is_better ? step : best.step, is_better ? base : best.base};
    least_error = is_better ? error : least_error;
  }
  return best;
}

// `x` has 256 inputs, and `scales` are bf16. A superblock has 32 words of codes, and 9 fields.
MICROKERNEL(fit_w4a8, Size B, Size inputs, const float x[B][inputs][PANEL], const uint16_t scales[B][PANEL],
            LET(words, inputs / 8), OUT int32_t codes[B][words][PANEL], OUT uint16_t fields[9 * B][PANEL],
            GRID(superblock, B)) {
  const u16x16 scale_bits = *(u16x16*)fields[9 * superblock] = *(const u16x16*)scales[superblock];
  const f32x16 scale = from_bf16(scale_bits), inverse = scale > 1e-37f ? 1 / scale : 0;
  ROLLED for (int group = 0; group < 8; ++group) {
    f32x16 values[GROUP];
    ROLLED for (int k = 0; k < GROUP; ++k)
      values[k] = load_16(x[superblock][group * GROUP + k]) * inverse;
    const Fit fit = fit_group(values);
    *(u16x16*)fields[9 * superblock + 1 + group] = CONVERT(u16x16, CONVERT(i32x16, FMA(fit.base, 256, fit.step)));
    const f32x16 inverse_step = 1 / fit.step;
    ROLLED for (int word = 0; word < 4; ++word) {
      i32x16 nibbles = 0;
      // The low nibbles hold the first four inputs, and the high ones the others.
      ROLLED for (int k = 0; k < 8; ++k)
        nibbles |= CONVERT(i32x16, code_of(values[8 * word + k], fit.base, inverse_step)) << (k % 4 * 8 + k / 4 * 4);
      *(i32x16*)codes[superblock][4 * group + word] = nibbles;
    }
  }
}
