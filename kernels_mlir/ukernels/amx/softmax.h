// Online softmax for many rows at once. Beside tiles, reducing each row's lanes on its own would take longer
// than the products.
#pragma once
#include "shared/softmax.h"

// Lane r is the largest of the lanes of rows[r], or their sum.
INLINE f32v reduce_each(const int is_sum, const f32v* rows) {
  f32v parts[LANES];
  UNROLL for (int r = 0; r < LANES; ++r)
    parts[r] = rows[r];
  UNROLL for (int count = LANES / 2; count; count /= 2) {
    UNROLL for (int i = 0; i < count; ++i) {
      f32v even, odd;
      even.lo = parts[2 * i].even, even.hi = parts[2 * i + 1].even;
      odd.lo = parts[2 * i].odd, odd.hi = parts[2 * i + 1].odd;
      OPAQUE(even);
      OPAQUE(odd);
      parts[i] = is_sum ? even + odd : even > odd ? even : odd;
    }
  }
  return parts[0];
}

// Scales and masks the scores, and raises the maxima. What a row has summed so far is to be multiplied by its
// entry of `shrinks`. `lanes` is room for a vector of each row.
INLINE void raise_maxima(Queries* all, f32v* lanes, float* shrinks) {
  const float scale = all->scale;
  ROLLED for (int r = 0; r < all->count; ++r) {
    scale_and_mask(all->scores[r], all->expired[r], all->visible[r], scale);
    const f32v* score = (const f32v*)all->scores[r];
    f32v peaks = score[0];
    UNROLL for (int v = 1; v < BLOCK_VECTORS; ++v)
      peaks = score[v] > peaks ? score[v] : peaks;
    lanes[r] = peaks;
  }
  ROLLED for (int r = all->count; r % LANES; ++r)
    lanes[r] = all->maxima[r] = all->totals[r] = 0;
  ROLLED for (int r = 0; r < all->count; r += LANES) {
    const f32v old = load(all->maxima + r), own = __builtin_elementwise_ceil(reduce_each(0, lanes + r));
    const f32v maxima = own > old ? own : old;
    store(all->maxima + r, maxima), store(shrinks + r, exp2_nonpositive(old - maxima));
  }
}

// `lanes` hold the sums of each row's weights, times `excess`.
INLINE void add_to_totals(Queries* all, const f32v* lanes, float excess, const float* shrinks) {
  ROLLED for (int r = 0; r < all->count; r += LANES) {
    store(all->totals + r, multiply_add(load(all->totals + r), load(shrinks + r), reduce_each(1, lanes + r) / excess));
  }
}
