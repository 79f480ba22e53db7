// A residual addition, an RMS norm and its encoding for the matmuls, in one dispatch. Rows are whole groups,
// and a workgroup takes one.
#pragma once
#include "shared/encode.h"
#include "shared/rms.h"

// What is added to the residual, times `multiplier`: a scaled dense update, a weighted sum of routes, or both.
typedef struct {
  float multiplier;
  const float* update;
  float update_scale;
  const float *routes, *route_weights;
  Size route_count;
} Added;

// Writes a row's sum, and returns its squares.
INLINE f32x32 add_to_row(const float* x, Added added, Size H, float* sum) {
  f32x32 squares = 0;
  ROLLED for (Size at = 0; at < H; at += GROUP) {
    f32x32 values = load_32(x + at), routed = 0;
    if (added.update) values = FMA(load_32(added.update + at) * added.update_scale, added.multiplier, values);
    for (Size i = 0; i < added.route_count; ++i)
      routed = FMA(load_32(added.routes + i * H + at), added.route_weights[i], routed);  // As in @sum_routes.
    if (added.route_count) values = FMA(routed, added.multiplier, values);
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
  const Added added = {multiplier, update[row], 1};
  normalize_row(sum[row], add_to_row(x[row], added, H, sum[row]), H, norm_weight, epsilon, normed[row], encoded[row],
                width);
}

MICROKERNEL(add_routes_and_normalize, RESIDUAL, ROUTES, NORM) {
  const Added added = {multiplier, 0, 0, slots[row * k], route_weights[row], k};
  normalize_row(sum[row], add_to_row(x[row], added, H, sum[row]), H, norm_weight, epsilon, normed[row], encoded[row],
                width);
}

MICROKERNEL(add_both_and_normalize, RESIDUAL, const float update[T][H], const float update_scales[], bool is_scaled,
            ROUTES, NORM) {
  const Added added = {multiplier,     update[row],        is_scaled ? update_scales[row] : 1,
                       slots[row * k], route_weights[row], k};
  normalize_row(sum[row], add_to_row(x[row], added, H, sum[row]), H, norm_weight, epsilon, normed[row], encoded[row],
                width);
}

// Normalizes each `D` channels of a row by themselves, as Mamba-2 does, and gives only their encoding.
MICROKERNEL(normalize_groups, Size T, Size C, const float x[T][C], Size D, const float norm_weight[C], float epsilon,
            Size width, OUT int32_t encoded[T][ROW_STRIDE(C, width)], GRID(part, C / D), GRID(row, T)) {
  f32x32 squares = 0;
  ROLLED for (Size at = part * D; at < (part + 1) * D; at += GROUP)
    squares = FMA(load_32(&x[row][at]), load_32(&x[row][at]), squares);
  const float factor = inverse_rms(sum_32(squares), D, epsilon);
  ROLLED for (Size at = part * D; at < (part + 1) * D; at += GROUP)
    encode_group(load_32(&x[row][at]) * factor * load_32(norm_weight + at), encoded[row], at / GROUP, width);
}
