// Mamba-2. A row of `C` channels holds the inputs of `H` heads of `P`, then B for each group of heads, and then C.
// Those two have `N` channels.
#pragma once
#include "shared/convolution.h"

// A causal convolution with a bias, and SiLU. A workgroup takes 128 channels of one sequence.
MICROKERNEL(convolve_with_bias, STATES, Size T, Size C, const float x[T][C], TAPS, const float biases[C],
            OUT float y[T][C], ELEMENTWISE(sigmoid), GRID(part, ceil_div(C, 128)), EACH_SEQUENCE) {
  FOR_OWN_TOKENS(token, T) {
    float *old = OLD_STATE(token), *updated = NEW_STATE(token);
    FOR_SHARE(vector, part, 128 / 16, C / 16) {
      const Size at = 16 * vector;
      prefetch(&x[min(token + 4, T - 1)][at], 1);  // The rows are too far apart for the hardware to foresee.
      const f32x16 sum =
          convolve_16(load_16(&x[token][at]), old + at, updated + at, weights + at, taps, C) + load_16(biases + at);
      store_16(&y[token][at], sum * apply(sigmoid, sum));
    }
  }
}

enum { SCAN_SUMS = LANES == 16 ? 4 : 2 };  // Enough sums to hide the latency of an fma.

// One token's update of 32 columns of the state S: it decays, and then S += b input^T. Returns S^T c.
INLINE f32x32 update_and_read(const f32x32* old, f32x32* updated, Size N, float decay, f32x32 input, const float* b,
                              const float* c) {
  f32x32 read[SCAN_SUMS] = {};
  ROLLED for (Size first = 0; first < N; first += SCAN_SUMS) {
    UNROLL for (Size n = 0, i = first; n < SCAN_SUMS; ++n, ++i) {
      const f32x32 row = FMA(input, b[i], old[i] * decay);
      read[n] = FMA(row, c[i], read[n]), updated[i] = row;
    }
  }
  UNROLL for (int n = 1; n < SCAN_SUMS; ++n)
    read[0] += read[n];
  return read[0];
}

// The selective scan, its skip connection and its gate. A head's state [N][P] is stored in strips [N][32], and a
// workgroup takes one strip through one sequence, in the first-level cache.
MICROKERNEL(selective_scan, STATES, Size T, Size C, const float x[T][C], Size H, const float steps[T][H], Size width,
            const float gates[T][width], Size N, const float rates[H], const float step_offsets[H],
            const float skips[H], float shortest_step, float longest_step, OUT float y[T][width], ELEMENTWISE(exp),
            ELEMENTWISE(softplus), ELEMENTWISE(sigmoid), GRID(strip, width / 32), EACH_SEQUENCE) {
  const Size at = strip * 32, head = at * H / width, groups = (C - width) / (2 * N);
  const Size b_at = width + head * groups / H * N, c_at = b_at + groups * N;
  _Alignas(CACHE_LINE) float sizes[16], decays[16];  // Of the next 16 tokens, since one would cost as much.
  Size lane = 16;
  FOR_OWN_TOKENS(token, T) {
    if (lane == 16) {
      ROLLED for (lane = 15; lane >= 0; --lane)
        sizes[lane] = steps[min(token + lane, T - 1)][head];
      f32x16 size = apply(softplus, load_16(sizes) + step_offsets[head]);
      size = size < shortest_step ? shortest_step : size > longest_step ? longest_step : size;
      store_16(sizes, size), store_16(decays, apply(exp, size * rates[head])), lane = 0;
    }
    const Size later = min(token + 2, T - 1);  // The rows are too far apart for the hardware to foresee.
    ROLLED for (Size i = 0; i < N; i += 16)
      prefetch(&x[later][b_at + i], 3), prefetch(&x[later][c_at + i], 3);
    UNROLL for (Size i = at; i < at + 32; i += 16)
      prefetch(&x[later][i], 3), prefetch(&gates[later][i], 3);
    const f32x32 input = load_32(&x[token][at]);
    const f32x32 read = update_and_read((f32x32*)OLD_STATE(token) + strip * N, (f32x32*)NEW_STATE(token) + strip * N, N,
                                        decays[lane], input * sizes[lane], &x[token][b_at], &x[token][c_at]);
    const f32x32 gate = load_32(&gates[token][at]);
    store_32(&y[token][at], FMA(input, skips[head], read) * gate * apply_32(sigmoid, gate));
    ++lane;
  }
}
