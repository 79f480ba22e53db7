// Chooses each token's experts, and sorts the routes by expert. A slot is one (token, route) pair, in that
// order.
#pragma once
#include "shared/cutoff.h"

// A run is the slots of one expert that one workgroup multiplies. Its longest length is a multiple of the
// integer tiles' heights.
#define LONGEST_RUN 96
// The grid is fixed before the routes are known. Runs are most when each expert's last holds one slot.
#define MOST_RUNS(slots, experts) (min(slots, experts) + ((slots) - min(slots, experts)) / LONGEST_RUN)

typedef struct {
  int32_t expert, first, length;  // `first` is a place in the order. Unused runs have a length of 0.
} Run;

// A counting sort, which drops the slots whose id names no expert.
static void sort_by_expert(const int64_t* ids, Size S, Size E, int32_t* cursors, int32_t* order, Run* runs, Size R) {
  ROLLED for (Size expert = 0; expert < E; ++expert)
    cursors[expert] = 0;
  ROLLED for (Size slot = 0; slot < S; ++slot) {
    if ((uint64_t)ids[slot] < (uint64_t)E) ++cursors[ids[slot]];
  }
  Size used = 0;
  ROLLED for (Size expert = 0, start = 0, end; expert < E; ++expert, start = end) {
    end = start + cursors[expert], cursors[expert] = start;
    ROLLED for (Size first = start; first < end; first += LONGEST_RUN)
      runs[used++] = (Run){expert, first, min(end - first, LONGEST_RUN)};
  }
  ROLLED for (; used < R; ++used)
    runs[used] = (Run){};
  ROLLED for (Size slot = 0; slot < S; ++slot) {
    if ((uint64_t)ids[slot] < (uint64_t)E) order[cursors[ids[slot]]++] = slot;
  }
}

MICROKERNEL(sort, Size T, Size k, const int64_t ids[T][k], Size E,
            LET(R, MOST_RUNS(T * k, E)), OUT int32_t order[T * k],
            OUT int32_t runs[R][3], SCRATCH int32_t cursors[E]) {
  OUTLINE sort_by_expert(*ids, T * k, E, cursors, order, (Run*)runs, R);
}

// Completes the order and the runs that a router gave. For a single token, it has no workgroup.
MICROKERNEL(sort_routes, INOUT int32_t order[], Size R, INOUT int32_t runs[R][3], Size T, Size k,
            const int64_t ids[T][k], Size E, SCRATCH int32_t cursors[E], GRID(unused, T > 1)) {
  OUTLINE sort_by_expert(*ids, T * k, E, cursors, order, (Run*)runs, R);
}

INLINE void pick_row(const float* scores, const float* values, Size E, Size k, int64_t* ids, float* picked) {
  OUTLINE list_best_first(scores, E, k, ids);
  ROLLED for (Size route = 0; route < k; ++route)
    picked[route] = values[ids[route]];
}

// Gives the columns of each row's `k` highest scores, best first, and their `values`. The lower column wins a
// tie.
MICROKERNEL(pick_best, Size T, Size E, const float scores[T][E], const float values[T][E], Size k,
            OUT int64_t ids[T][k], OUT float picked[T][k], GRID(row, T)) {
  pick_row(scores[row], values[row], E, k, ids[row], picked[row]);
}

// Chooses a row's best logits, and weighs them by a softmax over the chosen ones or, without `renormalize`,
// over all.
INLINE void route_by_softmax(const float* logits, Size E, Size k, bool renormalize, Elementwise* exp, int64_t* ids,
                             float* weights) {
  pick_row(logits, logits, E, k, ids, weights);
  const float peak = weights[0], *summed = renormalize ? weights : logits;
  const Size count = renormalize ? k : E;
  float total = 0;
  ROLLED for (Size at = 0; at < count; at += 16) {
    const f32x16 terms = apply(exp, load_16_within(summed + at, count - at, 0) - peak);
    ROLLED for (Size lane = 0; lane < min(count - at, 16); ++lane)
      total += ((const float*)&terms)[lane];
  }
  ROLLED for (Size at = 0; at < k; at += 16) {
    store_16_within(weights + at, k - at, apply(exp, load_16_within(weights + at, k - at, 0) - peak) / total);
  }
}

// Gives the `k` likeliest columns of each row, best first, with their softmax probabilities.
MICROKERNEL(top_k, Size T, Size E, const float logits[T][E], Size k, bool renormalize, OUT int64_t ids[T][k],
            OUT float weights[T][k], ELEMENTWISE(exp), GRID(row, T)) {
  route_by_softmax(logits[row], E, k, renormalize, exp, ids[row], weights[row]);
}

// The parameters of a model's router. A row of `products` holds the router's products with `parts` slices of
// the token. The order and the runs are written only for a single token, whose routes need no sort.
#define ROUTER                                                                                          \
  Size T, Size columns, const float products[T][columns], Size parts, Size E, Size k, bool renormalize, \
      const float bias[], OUT int64_t ids[T][k], OUT float weights[T][k], OUT int32_t order[T * k],     \
      OUT int32_t runs[MOST_RUNS(T * k, E)][3], SCRATCH float scores[T][round_up(E, 16)], GRID(row, T)

INLINE f32x16 add_parts(f32x16 sum, const float* products, Size parts, Size pitch, Size at) {
  ROLLED for (Size part = 0; part < parts; ++part)
    sum += load_16_within(products + part * pitch + at, pitch - at, 0);
  return sum;
}

INLINE void write_single_runs(const int64_t* ids, Size k, int32_t* order, Run* runs) {
  ROLLED for (Size route = 0; route < k; ++route)
    order[route] = route, runs[route] = (Run){ids[route], route, 1};
}

MICROKERNEL(softmax_routes, ROUTER, bool has_bias, ELEMENTWISE(exp)) {
  ROLLED for (Size at = 0; at < E; at += 16) {
    const f32x16 start = has_bias ? load_16_within(bias + at, E - at, 0) : 0;
    store_16(&scores[row][at], add_parts(start, products[row], parts, columns / parts, at));
  }
  route_by_softmax(scores[row], E, k, renormalize, exp, ids[row], weights[row]);
  if (T == 1) write_single_runs(ids[row], k, order, (Run*)runs);
}

// Sets the scores to -infinity outside the `kept` groups whose two best scores add up to the most.
INLINE void keep_best_groups(float* scores, Size groups, Size size, Size kept, float* marks) {
  ROLLED for (Size group = 0; group < groups; ++group) {
    float best = -INFINITY, second = -INFINITY;
    ROLLED for (Size member = 0; member < size; ++member) {
      const float score = scores[group * size + member], loser = score > best ? best : score;
      best = LARGER(best, score), second = LARGER(second, loser);
    }
    marks[group] = best + second;
  }
  ROLLED for (Size group = 0; group < groups; ++group) {
    Size rank = 0;
    ROLLED for (Size other = 0; other < groups; ++other) {
      rank += marks[other] > marks[group] || (marks[other] == marks[group] && other < group);
    }
    ROLLED for (Size member = 0; rank >= kept && member < size; ++member)
      scores[group * size + member] = -INFINITY;
  }
}

// DeepSeek-V3's routing. The bias steers the choice of experts, but not their weights. With
// `has_image_bias`, a second one follows it, for the tokens of images.
MICROKERNEL(sigmoid_routes, ROUTER, Size groups, Size kept_groups, float scale, bool has_image_bias,
            const int64_t is_image[], SCRATCH float shares[T][round_up(E, 16)], SCRATCH float marks[T][groups],
            ELEMENTWISE(route_score)) {
  if (has_image_bias && is_image[row]) bias += E;
  ROLLED for (Size at = 0; at < E; at += 16) {
    const f32x16 share = apply(route_score, add_parts(0, products[row], parts, columns / parts, at));
    store_16(&shares[row][at], share), store_16(&scores[row][at], share + load_16_within(bias + at, E - at, 0));
  }
  if (kept_groups < groups) keep_best_groups(scores[row], groups, E / groups, kept_groups, marks[row]);
  pick_row(scores[row], shares[row], E, k, ids[row], weights[row]);
  float total = 1e-20f;
  ROLLED for (Size route = 0; route < k; ++route)
    total += weights[row][route];
  ROLLED for (Size route = 0; route < k; ++route)
    weights[row][route] = weights[row][route] / (renormalize ? total : 1) * scale;
  if (T == 1) write_single_runs(ids[row], k, order, (Run*)runs);
}
