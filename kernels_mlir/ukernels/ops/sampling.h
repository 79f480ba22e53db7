// Chooses tokens from logits, with a workgroup for each row. Top-k and top-p search for a cutoff, so nothing
// is sorted.
#pragma once
#include "shared/cutoff.h"

// A row's settings, as ktiree/ops/sampling.py writes them. The last three name its row of each table, or are
// -1.
typedef struct {
  float temperature, top_k, top_p, min_p, uniform, repetition, frequency, presence;
  float counts_row, biases_row, masks_row;
} Sampling;

// `counts` tell how often each token has occurred, or are -1 if it is banned. A token that only the prompt
// has counts less than 1, and gets only the repetition penalty.
INLINE f32x16 penalized(f32x16 logits, f32x16 counts, Sampling s) {
  const f32x16 repeated = logits < 0 ? logits * s.repetition : logits / s.repetition;
  const f32x16 lowered = repeated - (counts >= 1 ? FMA(counts, s.frequency, s.presence) : 0);
  return counts < 0 ? -INFINITY : counts > 0 ? lowered : logits;
}

// The lowest id wins a tie.
INLINE Size first_with_score(const float* scores, Size V, float score) {
  i32x16 first = INT32_MAX;
  ROLLED for (int32_t at = 0; at < V; at += 16) {
    first = __builtin_elementwise_min(first, load_16(scores + at) == score ? at + LANE_NUMBERS : INT32_MAX);
  }
  return __builtin_reduce_min(first);
}

// Sets the weights to zero whose key is below `cutoff`, or that are at most `least`. Returns the sum of the
// others.
INLINE float keep_weights(float* weights, const int32_t* keys, Size V, int32_t cutoff, float least) {
  f32x16 sums = 0;
  ROLLED for (Size at = 0; at < V; at += 16) {
    const f32x16 weight = load_16(weights + at);
    const f32x16 kept = *(const i32x16*)(keys + at) >= cutoff && weight > least ? weight : 0;
    store_16(weights + at, kept);
    sums += kept;
  }
  return sum_16(sums);
}

// Returns the last token with any weight that begins at or before `mark`. It first finds that token's vector.
INLINE Size token_at(const float* weights, Size V, double mark, Size otherwise) {
  Size first = 0, token = otherwise;
  double before_first = 0, before = 0;
  ROLLED for (Size at = 0; at < V && before <= mark; at += 16) {
    const float weight = sum_16(load_16(weights + at));
    if (weight > 0) first = at, before_first = before;
    before += weight;
  }
  before = before_first;
  ROLLED for (Size at = first; at < first + 16 && before <= mark; before += weights[at++]) {
    if (weights[at] > 0) token = at;
  }
  return token;
}

// Gives each row's token, and its scores: the logits after penalties, bans, biases and the mask, which has a
// bit for each allowed token. The token is -1 if any score is NaN, or if the largest is infinite.
MICROKERNEL(sample_rows, Size T, Size V, const float logits[T][V], const float settings[T][11], Size count_width,
            const float counts[][count_width], Size bias_width, const float biases[][bias_width], Size mask_width,
            const uint32_t masks[][mask_width], LET(padded, round_up(V, 16)), OUT int64_t tokens[T],
            OUT float scores[T][padded], SCRATCH float weights[T][padded], SCRATCH int32_t keys[T][padded],
            ELEMENTWISE(exp), GRID(row, T)) {
  Sampling s;
  _Static_assert(sizeof s == sizeof *settings, "a setting is missing");
  __builtin_memcpy(&s, settings[row], sizeof s);

  f32x16 peaks = -INFINITY;
  ROLLED for (Size at = 0; at < V; at += 16) {
    f32x16 score = load_16_within(&logits[row][at], V - at, -INFINITY);
    if (s.counts_row >= 0) score = penalized(score, load_16_within(&counts[(Size)s.counts_row][at], V - at, 0), s);
    if (s.biases_row >= 0) score += load_16_within(&biases[(Size)s.biases_row][at], V - at, 0);
    if (s.masks_row >= 0) {
      const i32x16 bits = masks[(Size)s.masks_row][at / 32] >> at % 32;
      score = (bits & (i32x16)1 << LANE_NUMBERS) != 0 ? score : -INFINITY;
    }
    store_16(&scores[row][at], score);
    const f32x16 ordered = score < INFINITY ? score : INFINITY;  // NaN counts as infinity, which fails the row.
    peaks = LARGER(peaks, ordered);
  }
  const float peak = largest_16(peaks);
  const bool is_finite = __builtin_fabsf(peak) < INFINITY;
  tokens[row] = is_finite ? first_with_score(scores[row], V, peak) : -1;
  if (!(is_finite && s.temperature > 0)) return;

  ROLLED for (Size at = 0; at < V; at += 16) {
    const f32x16 score = load_16(&scores[row][at]);
    *(i32x16*)&keys[row][at] = sort_keys(score);
    store_16(&weights[row][at], apply(exp, (score - peak) / s.temperature));
  }
  int32_t top_k_key = INT32_MIN, top_p_key = INT32_MIN;
  OUTLINE if (s.top_k > 0)
    top_k_key = find_cutoff(keys[row], 0, V, s.top_k);
  const float tiny = 1e-30f;  // IREE's exp gives a little more than zero for -infinity.
  const float within_top_k = keep_weights(weights[row], keys[row], V, top_k_key, tiny);
  OUTLINE if (s.top_p < 1)
    top_p_key = find_cutoff(keys[row], weights[row], V, within_top_k * s.top_p);
  const float total = keep_weights(weights[row], keys[row], V, top_p_key, s.min_p * 0.9999999f);
  tokens[row] = token_at(weights[row], V, total * s.uniform, tokens[row]);
}

// The first of a row's `best` must be its largest logit.
MICROKERNEL(log_sum_exp, Size T, Size V, const float logits[T][V], Size k, const float best[T][k], OUT float logs[T],
            ELEMENTWISE(exp), ELEMENTWISE(log), GRID(row, T)) {
  const float peak = best[row][0];
  f32x16 sums = 0;
  ROLLED for (Size at = 0; at < V; at += 16)
    sums += apply(exp, load_16_within(&logits[row][at], V - at, -INFINITY) - peak);
  logs[row] = peak + apply_1(log, sum_16(sums));
}
