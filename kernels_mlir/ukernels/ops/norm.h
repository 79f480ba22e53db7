// A residual addition, an RMS norm and its encoding for the matmuls, in one dispatch. Rows are whole groups,
// and a workgroup takes one.
#pragma once
#include "shared/encode.h"
#include "shared/rms.h"

// What is added to the residual, times `multiplier`: a dense update, a sum of terms, or both.
typedef struct {
  float multiplier;
  bool has_update;
  enum { NO_TERMS, PLAIN_TERMS, WEIGHTED_TERMS } kind;
  const float *update, *terms, *term_weights;
  Size term_count, term_stride;
} Added;

// Writes a row's sum, and returns its squares.
INLINE f32x32 add_to_row(const float* x, Added added, Size H, float* sum) {
  f32x32 squares = 0;
  ROLLED for (Size at = 0; at < H; at += GROUP) {
    f32x32 values = load_32(x + at), terms = 0;
    if (added.has_update) values = FMA(load_32(added.update + at), added.multiplier, values);
    for (Size i = 0; i < added.term_count; ++i) {
      const f32x32 term = load_32(added.terms + i * added.term_stride + at);
      terms =
          added.kind == WEIGHTED_TERMS ? FMA(term, added.term_weights[i], terms) : terms + term;  // As in @sum_routes.
    }
    if (added.kind != NO_TERMS) values = FMA(terms, added.multiplier, values);
    store_32(sum + at, values);
    squares = FMA(values, values, squares);
  }
  return squares;
}

INLINE void normalize_row(const float* x, f32x32 squares, Size H, const float* weight, float epsilon, float* normed,
                          int32_t* encoded, Size width) {
  const float factor = inverse_rms(sum_32(squares), H, epsilon);
  ROLLED for (Size at = 0; at < H; at += GROUP) {
    const f32x32 result = load_32(x + at) * factor * load_32(weight + at);
    store_32(normed + at, result);
    encode_group(result, encoded, at / GROUP, width);
  }
  OUTLINE if (width == SUPERBLOCK_WORDS)
    encode_superblocks(normed, H, encoded);
}

// The last parameters of each of these microkernels.
#define NORM                                                                     \
  const float norm_weight[H], float epsilon, Size width, OUT float normed[T][H], \
      OUT int32_t encoded[T][ROW_STRIDE(H, width)], GRID(row, T)
// The first parameters of those that add something. Their first result is the sum.
#define RESIDUAL Size T, Size H, const float x[T][H], float multiplier, OUT float sum[T][H]
// Each token's results from its `k` experts, and their weights.
#define ROUTES const float slots[][H], Size k, const float route_weights[T][k]

MICROKERNEL(normalize, Size T, Size H, const float x[T][H], NORM) {
  f32x32 squares = 0;
  ROLLED for (Size at = 0; at < H; at += GROUP)
    squares = FMA(load_32(&x[row][at]), load_32(&x[row][at]), squares);
  normalize_row(x[row], squares, H, norm_weight, epsilon, normed[row], encoded[row], width);
}

MICROKERNEL(add_and_normalize, RESIDUAL, const float update[T][H], NORM) {
  const Added added = {multiplier, true, NO_TERMS, update[row]};
  normalize_row(sum[row], add_to_row(x[row], added, H, sum[row]), H, norm_weight, epsilon, normed[row], encoded[row],
                width);
}

MICROKERNEL(add_routes_and_normalize, RESIDUAL, ROUTES, NORM) {
  const Added added = {multiplier, false, WEIGHTED_TERMS, 0, slots[row * k], route_weights[row], k, H};
  normalize_row(sum[row], add_to_row(x[row], added, H, sum[row]), H, norm_weight, epsilon, normed[row], encoded[row],
                width);
}

MICROKERNEL(add_both_and_normalize, RESIDUAL, const float update[T][H], ROUTES, NORM) {
  const Added added = {multiplier, true, WEIGHTED_TERMS, update[row], slots[row * k], route_weights[row], k, H};
  normalize_row(sum[row], add_to_row(x[row], added, H, sum[row]), H, norm_weight, epsilon, normed[row], encoded[row],
                width);
}

// `parts` are the experts' sums from each rank.
MICROKERNEL(add_parts_and_normalize, RESIDUAL, Size count, Size part_rows, const float parts[count][part_rows][H],
            NORM) {
  const Added added = {multiplier, false, PLAIN_TERMS, 0, parts[0][row], 0, count, part_rows * H};
  normalize_row(sum[row], add_to_row(x[row], added, H, sum[row]), H, norm_weight, epsilon, normed[row], encoded[row],
                width);
}
