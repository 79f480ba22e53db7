// One step of online softmax: folds one cache block into the running state of some query rows.
//
// Blocks begin at fixed positions and a row reads only the tokens that it may see, so its bits are
// the same in prefill and decode, and stale cache contents never reach it.
#pragma once
#include "shared/vector.h"

enum {
  BLOCK = 64,
  NARROW = 16 / LANES,  // Values are padded to a whole multiple of this many vectors.
  WIDEST = 4,
};

// 2^x for x <= 0, to 2e-7 and exactly 1 at 0. It is 0 below -126, and keeps a NaN.
INLINE f32v exp2_nonpositive(f32v x) {
  const float rounder = 0x1.8p23f;  // Adding it leaves round(x) in the low bits.
  const f32v shifted = x + rounder, fraction = x - (shifted - rounder);
  static const float taylor[] = {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f,
                                 2.4022651e-1f, 6.9314718e-1f, 1};
  f32v power = 1.5403530e-4f;
  UNROLL for (int i = 0; i < 6; ++i) power = multiply_add(power, fraction, taylor[i]);
  power *= as_floats((__builtin_bit_cast(u32v, shifted) + 127) << 23);
  return x < -126.0f ? 0.0f : power;
}

// c[r][at ...] += a[r][k] * b[k][at ...] for k from `first` up to `last`, with b in f16.
// Each step also prefetches as many bytes from *ahead as it reads.
INLINE void product_tile(const int rows, const int vectors, const float* const* a, const uint16_t* b,
                         int64_t width, int64_t first, int64_t last, float* const* c, int64_t at,
                         const char** ahead) {
  f32v sum[ATTENTION_ROWS][WIDEST];
  const float* row[ATTENTION_ROWS];
  UNROLL for (int r = 0; r < rows; ++r) {
    row[r] = a[r];
    UNROLL for (int v = 0; v < vectors; ++v) sum[r][v] = load(c[r] + at + v * LANES);
  }
  for (int64_t k = first; k < last; ++k, *ahead += vectors * sizeof(u16v)) {
    prefetch(*ahead, vectors * sizeof(u16v));
    f32v column[WIDEST];
    UNROLL for (int v = 0; v < vectors; ++v) column[v] =
        widen_f16(*(const u16v*)(b + k * width + at + v * LANES));
    UNROLL for (int r = 0; r < rows; ++r) {
      const f32v factor = row[r][k];
      UNROLL for (int v = 0; v < vectors; ++v) {
        sum[r][v] = multiply_add(column[v], factor, sum[r][v]);
        IN_ORDER(sum[r][v]);
      }
    }
  }
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) store(c[r] + at + v * LANES, sum[r][v]);
  }
}

INLINE void product_row_of_tiles(const int rows, const float* const* a, const uint16_t* b, int64_t width,
                                 int64_t first, int64_t last, float* const* c, const char* ahead) {
  // As wide as the registers allow, to have enough independent sums in flight.
  const int wide = (rows + 2) * WIDEST <= REGISTERS ? WIDEST : 2;
  int64_t at = 0;
  for (; at + wide * LANES <= width; at += wide * LANES)
    product_tile(rows, wide, a, b, width, first, last, c, at, &ahead);
  for (; at < width; at += NARROW * LANES)
    product_tile(rows, NARROW, a, b, width, first, last, c, at, &ahead);
}

static void product(int rows, const float* const* a, const uint16_t* b, int64_t width, int64_t first,
                    int64_t last, float* const* c, const void* ahead) {
  WITH_CONSTANT(n, rows, ATTENTION_ROWS, product_row_of_tiles(n, a, b, width, first, last, c, ahead));
}

// Turns a row's scores into weights under its new maximum, and rescales what it has summed so far.
INLINE void soften(float* scores, int visible, float scale, float* maximum, float* total, float* out,
                   int64_t width) {
  f32v* score = (f32v*)scores;
  UNROLL for (int v = 0; v < BLOCK / LANES; ++v) score[v] *= scale;
  for (int token = visible; token < BLOCK; ++token) scores[token] = -__builtin_inff();
  f32v peaks = *maximum;
  UNROLL for (int v = 0; v < BLOCK / LANES; ++v) peaks = score[v] > peaks ? score[v] : peaks;
  const float peak = __builtin_reduce_max(peaks);

  f32v sums = 0;
  UNROLL for (int v = 0; v < BLOCK / LANES; ++v) sums += score[v] = exp2_nonpositive(score[v] - peak);
  if (peak != *maximum) {
    const f32v shrink = exp2_nonpositive(*maximum - peak);
    for (int64_t at = 0; at < width; at += LANES) store(out + at, load(out + at) * shrink);
    *total *= shrink[0];
    *maximum = peak;
  }
  UNROLL for (int span = LANES / 2; span; span /= 2) {
    UNROLL for (int lane = 0; lane < span; ++lane) sums[lane] += sums[lane + span];
  }
  *total += sums[0];
}

// Row r is row heads[r] of `queries` and of `out`, at position positions[r]. The block holds keys
// [depth][BLOCK] and values [BLOCK][width] from position `start`. `scale` includes log2(e).
int ktiree_attend_block(const float* queries, int64_t queries_at, const uint16_t* keys, int64_t keys_at,
                        const uint16_t* values, int64_t values_at, const uint16_t* next_keys,
                        int64_t next_keys_at, const int32_t* heads, int64_t heads_at,
                        const int32_t* positions, int64_t positions_at, float* maxima, int64_t maxima_at,
                        float* totals, int64_t totals_at, float* out, int64_t out_at, int64_t rows,
                        int64_t depth, int64_t width, int64_t start, float scale) {
  keys += keys_at, values += values_at;
  for (int64_t first = 0; first < rows; first += ATTENTION_ROWS) {
    const int count = min(rows - first, ATTENTION_ROWS);
    _Alignas(CACHE_LINE) float scores[ATTENTION_ROWS][BLOCK];
    const float* query[ATTENTION_ROWS];
    float *weights[ATTENTION_ROWS], *result[ATTENTION_ROWS];
    int visible[ATTENTION_ROWS], visible_to_all = BLOCK;
    for (int r = 0; r < count; ++r) {
      const int64_t head = heads[heads_at + first + r];
      const int64_t seen = positions[positions_at + first + r] - start + 1;
      query[r] = queries + queries_at + head * depth;
      result[r] = out + out_at + head * width;
      weights[r] = scores[r];
      visible[r] = seen < 0 ? 0 : min(seen, BLOCK);
      visible_to_all = min(visible_to_all, visible[r]);
      UNROLL for (int v = 0; v < BLOCK / LANES; ++v) store(scores[r] + v * LANES, 0);
    }

    OUTLINE product(count, query, keys, BLOCK, 0, depth, weights, values);
    for (int r = 0; r < count; ++r) {
      soften(scores[r], visible[r], scale, &maxima[maxima_at + first + r], &totals[totals_at + first + r],
             result[r], width);
    }
    const float* const* weighing = (const float* const*)weights;
    OUTLINE product(count, weighing, values, width, 0, visible_to_all, result, next_keys + next_keys_at);
    for (int r = 0; r < count; ++r) {
      if (visible[r] == visible_to_all) continue;
      OUTLINE product(1, weighing + r, values, width, visible_to_all, visible[r], result + r, values);
    }
  }
  return 0;
}
