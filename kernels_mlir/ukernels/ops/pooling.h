// Pools each group of `pool` tokens into one row, by a softmax over its tokens in each channel. That is an
// online softmax, so the state is three rows, whatever the group's size.
#pragma once
#include "shared/recurrence.h"

typedef struct {
  f32x16 peak, total, sum;
} Pooled;

INLINE Pooled load_pooled(const float* state, Size D) {
  return (Pooled){load_16(state), load_16(state + D), load_16(state + 2 * D)};
}

// Adds a token to a softmax, and stores the result in `state`. Returns the mean so far.
INLINE f32x16 add_to_pool(Pooled old, f32x16 value, f32x16 logit, Elementwise* exp, float* state, Size D) {
  const f32x16 last_peak = old.total == 0 ? logit : old.peak, peak = LARGER(last_peak, logit);
  const f32x16 fading = apply(exp, last_peak - peak), weight = apply(exp, logit - peak);
  const f32x16 total = FMA(old.total, fading, weight), sum = FMA(old.sum, fading, value * weight);
  store_16(state, peak), store_16(state + D, total), store_16(state + 2 * D, sum);
  return sum / total;
}

// The logits are `gates` plus `biases`, which are [pool][C]. A token's result is that of its group so far.
//
// If a row's `C` channels are twice `D`, the groups overlap. A token's second half then counts for its own
// group, and its first half for the next, which has three more rows of state. A workgroup takes 16 channels
// of one sequence.
MICROKERNEL(pool_rows, STATES, Size T, Size C, const float x[T][C], const float gates[T][C], const float biases[],
            const int64_t positions[T], Size pool, Size D, OUT float y[T][D], ELEMENTWISE(exp), GRID(part, D / 16),
            EACH_SEQUENCE) {
  const Size at = part * 16, own_at = C - D + at;
  FOR_OWN_TOKENS(token, T) {
    const Size phase = (uint64_t)positions[token] % pool;
    float *old = OLD_STATE(token) + at, *updated = NEW_STATE(token) + at;
    Pooled own = load_pooled(old, D), next = C > D ? load_pooled(old + 3 * D, D) : (Pooled){};
    if (phase == 0) own = next, next = (Pooled){};
    const f32x16 logit = load_16(&gates[token][own_at]) + load_16(biases + phase * C + own_at);
    store_16(&y[token][at], add_to_pool(own, load_16(&x[token][own_at]), logit, exp, updated, D));
    if (C > D)
      add_to_pool(next, load_16(&x[token][at]), load_16(&gates[token][at]) + load_16(biases + phase * C + at), exp,
                  updated + 3 * D, D);
  }
}
