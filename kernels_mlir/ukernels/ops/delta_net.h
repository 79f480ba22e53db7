// The gated delta net. A row of `C` channels holds the queries and keys of `key_heads` heads of `K`, and then
// the values of `value_heads` heads of `V`.
#pragma once
#include "shared/convolution.h"

#define DELTA_HEADS Size key_heads, Size K, Size value_heads, Size V

// A causal convolution, and SiLU. Each query and key then gets the length 1. A workgroup takes one head of one
// sequence.
MICROKERNEL(convolve, STATES, Size T, Size C, const float x[T][C], TAPS, DELTA_HEADS, OUT float y[T][C],
            ELEMENTWISE(sigmoid), GRID(head, 2 * key_heads + value_heads), EACH_SEQUENCE) {
  const bool is_value = head >= 2 * key_heads;
  const Size first = is_value ? 2 * key_heads * K + (head - 2 * key_heads) * V : head * K,
             end = first + (is_value ? V : K);
  FOR_OWN_TOKENS(token, T) {
    float *old = OLD_STATE(token), *updated = NEW_STATE(token);
    f32x16 squares = 0;
    ROLLED for (Size at = first; at < end; at += 16) {
      const f32x16 sum = convolve_16(load_16(&x[token][at]), old + at, updated + at, weights + at, taps, C);
      const f32x16 output = sum * apply(sigmoid, sum);
      store_16(&y[token][at], output);
      squares = FMA(output, output, squares);
    }
    const float factor = 1 / __builtin_elementwise_sqrt(sum_16(squares) + 1e-6f);
    for (Size at = first; at < end && !is_value; at += 16) store_16(&y[token][at], load_16(&y[token][at]) * factor);
  }
}

enum { DELTA_SUMS = LANES == 16 ? 4 : 2 };  // Enough sums to hide the latency of an fma.

INLINE f32x32 add_in_order(const f32x32 sums[DELTA_SUMS]) {
  f32x32 total = sums[0];
  UNROLL for (int n = 1; n < DELTA_SUMS; ++n)
    total += sums[n];
  return total;
}

// One token's update of 32 columns of the state S: it decays, and then S += k beta (v - S^T k)^T. Returns S^T
// q. With `by_row`, each row of S has its own decay, and otherwise there is only one.
INLINE f32x32 delta_rule(const f32x32* old, f32x32* updated, Size K, const float* q, const float* k, f32x32 v,
                         float beta, const float* decays, const bool by_row) {
  const float decay = by_row ? 1 : *decays;
  f32x32 recalled[DELTA_SUMS] = {}, read[DELTA_SUMS] = {};
  ROLLED for (Size first = 0; first < K; first += DELTA_SUMS) {
    UNROLL for (Size n = 0, i = first; n < DELTA_SUMS; ++n, ++i)
      recalled[n] = FMA(old[i], by_row ? k[i] * decays[i] : k[i], recalled[n]);
  }
  const f32x32 delta = FMA(add_in_order(recalled), -decay, v) * beta;
  ROLLED for (Size first = 0; first < K; first += DELTA_SUMS) {
    UNROLL for (Size n = 0, i = first; n < DELTA_SUMS; ++n, ++i) {
      const f32x32 row = FMA(delta, k[i], old[i] * (by_row ? decays[i] : decay));
      read[n] = FMA(row, q[i], read[n]), updated[i] = row;
    }
  }
  return add_in_order(read);
}

// The parameters of a scan. No column of a head's state [K][V] depends on another, so the state is stored in
// strips [K][32]. A workgroup takes one strip through one sequence, in the first-level cache. Value heads
// take the key heads in equal runs or, if `cycles`, in turn.
#define DELTA_SCAN                                                                                          \
  STATES, Size T, Size C, const float x[T][C], DELTA_HEADS, const float betas[T][value_heads], bool cycles, \
      float scale, OUT float y[T][value_heads * V], ELEMENTWISE(sigmoid), GRID(strip, value_heads* V / 32), \
      EACH_SEQUENCE

// The decay is exp(rate softplus(step + step_offset)).
MICROKERNEL(scan, DELTA_SCAN, const float steps[T][value_heads], const float rates[], const float step_offsets[],
            ELEMENTWISE(exp), ELEMENTWISE(softplus)) {
  const Size head = strip * 32 / V, key_head = cycles ? head % key_heads : head * key_heads / value_heads;
  FOR_OWN_TOKENS(token, T) {
    const float decay = apply_1(exp, rates[head] * apply_1(softplus, steps[token][head] + step_offsets[head]));
    const float *q = &x[token][key_head * K], *k = q + key_heads * K, *v = &x[token][2 * key_heads * K + strip * 32];
    const f32x32 read = delta_rule((f32x32*)OLD_STATE(token) + strip * K, (f32x32*)NEW_STATE(token) + strip * K, K, q,
                                   k, load_32(v), apply_1(sigmoid, betas[token][head]), &decay, false);
    store_32(&y[token][strip * 32], read * scale);
  }
}

// Kimi delta attention, with a decay for each channel of the keys.
MICROKERNEL(scan_by_row, DELTA_SCAN, const float decays[T][key_heads * K]) {
  const Size head = strip * 32 / V, key_head = cycles ? head % key_heads : head * key_heads / value_heads;
  FOR_OWN_TOKENS(token, T) {
    const float *q = &x[token][key_head * K], *k = q + key_heads * K, *v = &x[token][2 * key_heads * K + strip * 32];
    const f32x32 read =
        delta_rule((f32x32*)OLD_STATE(token) + strip * K, (f32x32*)NEW_STATE(token) + strip * K, K, q, k, load_32(v),
                   apply_1(sigmoid, betas[token][head]), &decays[token][key_head * K], true);
    store_32(&y[token][strip * 32], read * scale);
  }
}
