// Products with q8_0 pages on sdot, which takes half the instructions of floats. A row of queries or weights is
// rounded to 16 bits under a scale of its own, and multiplied as two bytes. The sums are exact.
#pragma once
#include "shared/pages.h"

enum { BYTE_COLUMNS = 16, BYTE_VECTORS = BYTE_COLUMNS / LANES, MOST_ROUNDED = 4 * BLOCK };

// Some values of a row, each `step` times (256 * terms[0] + terms[1]).
typedef struct {
  _Alignas(16) int8_t terms[2][MOST_ROUNDED];
  float step;
} ByteRow;

INLINE void round_to_bytes(const float* values, Size count, ByteRow* row) {
  i32x16 peaks = 0x10000000;  // 2^-95, whose step is still a normal number. As integers, NaN ranks highest.
  ROLLED for (Size at = 0; at < count; at += 16)
    peaks = __builtin_elementwise_max(peaks, BITS_AS(i32x16, load_16(values + at)) & INT32_MAX);
  const float peak = BITS_AS(float, __builtin_reduce_max(peaks)), largest = 127 * 256 + 127;
  ROLLED for (Size at = 0; at < count; at += 16) {
    const u16x16 words = CONVERT(u16x16, BITS_AS(u32x16, FMA(load_16(values + at), largest / peak, ROUNDER)));
    *(i8x16*)(row->terms[0] + at) = CONVERT(i8x16, (words + 128) >> 8);
    *(i8x16*)(row->terms[1] + at) = CONVERT(i8x16, words);
  }
  row->step = peak / largest;
}

// sums[r][0 ... 16) = factors[r][first + k] * codes[k][0 ... 16), over `count` rows k, and without the steps.
INLINE void byte_tile(const int rows, const ByteRow* factors, Size first, const uint8_t* codes, Size stride,
                      const int count, const char** ahead, f32v sums[][BYTE_VECTORS]) {
  u32v quads[BLOCK / 4][BYTE_VECTORS];
  ROLLED for (int k = 0; k < count / 4; ++k, codes += 4 * stride) {
    keep_ahead(8, 4 * BYTE_COLUMNS, ahead);
    bytes square[4];
    UNROLL for (int i = 0; i < 4; ++i)
      square[i] = (bytes) * (const u32v*)(codes + i * stride);
    UNROLL for (int v = 0; v < BYTE_VECTORS; ++v)
      quads[k][v] = (u32v)zip(2, v % 2, zip(1, v / 2, square[0], square[1]), zip(1, v / 2, square[2], square[3]));
  }
  i32v dots[ATTENTION_ROWS][BYTE_VECTORS] = {};
  ROLLED for (int term = 0; term < 2; ++term) {
    UNROLL for (int i = 0; i < rows * BYTE_VECTORS; ++i)
      dots[i / BYTE_VECTORS][i % BYTE_VECTORS] *= 256;
    ROLLED for (int k = 0; k < count; k += 16) {
      i32v own[ATTENTION_ROWS];
      UNROLL for (int r = 0; r < rows; ++r)
        own[r] = *(const i32v*)(factors[r].terms[term] + first + k);
      UNROLL for (int i = 0; i < 4 * BYTE_VECTORS; ++i) {
        const int quad = i / BYTE_VECTORS, v = i % BYTE_VECTORS;
        const u32v column = quads[k / 4 + quad][v];
        UNROLL for (int r = 0; r < rows; ++r) {
          dots[r][v] = dot_add(8, dots[r][v], column, own[r][quad]);
          IN_ORDER(dots[r][v]);
        }
      }
    }
  }
  UNROLL for (int i = 0; i < rows * BYTE_VECTORS; ++i)
    sums[i / BYTE_VECTORS][i % BYTE_VECTORS] = to_floats(dots[i / BYTE_VECTORS][i % BYTE_VECTORS]);
}

// Adds sums[r] * `scales` * the row's step to out[r] from column `at` on. Repeated rows share their results, so all are
// read before any is written.
INLINE void add_byte_sums(const int rows, const ByteRow* factors, f32v sums[][BYTE_VECTORS], const float* scales,
                          float* const* out, Size at) {
  UNROLL for (int v = 0; v < BYTE_VECTORS; ++v, at += LANES) {
    UNROLL for (int r = 0; r < rows; ++r)
      sums[r][v] =
          multiply_add(scales ? sums[r][v] * load(scales + at) : sums[r][v], factors[r].step, load(out[r] + at));
    UNROLL for (int r = 0; r < rows; ++r)
      store(out[r] + at, sums[r][v]);
  }
}

INLINE void byte_keys(const int rows, const float* const* queries, Side keys, int64_t depth, float* const* scores,
                      const char* ahead) {
  ByteRow factors[ATTENTION_ROWS];
  ROLLED for (Size first = 0; first < depth; first += 32) {
    ROLLED for (int r = 0; first % SLAB == 0 && r < rows; ++r)
      round_to_bytes(queries[r] + first, min(depth - first, SLAB), factors + r);
    ROLLED for (int token = 0; token < BLOCK; token += BYTE_COLUMNS) {
      f32v sums[ATTENTION_ROWS][BYTE_VECTORS];
      byte_tile(rows, factors, first % SLAB, keys.codes + first * BLOCK + token, BLOCK, 32, &ahead, sums);
      add_byte_sums(rows, factors, sums, keys.scales + first / 32 * BLOCK, scores, token);
    }
  }
}

// It takes the whole page. Tokens without weight count for nothing, whatever their scales hold.
INLINE void byte_values(const int rows, const float* const* weights, Side values, float* const* out,
                        const char* ahead) {
  ByteRow factors[ATTENTION_ROWS];
  ROLLED for (Size at = 0; at < values.width; at += BYTE_COLUMNS) {
    const Size first = at / 32 * BLOCK;  // The weights are scaled for each group of channels.
    ROLLED for (int r = 0; 2 * at % MOST_ROUNDED == 0 && r < rows; ++r) {
      _Alignas(CACHE_LINE) float scaled[MOST_ROUNDED];
      const Size count = min(2 * (values.width - at), MOST_ROUNDED);
      ROLLED for (Size i = 0; i < count; i += 16) {
        const f32x16 weight = load_16(weights[r] + i % BLOCK);
        store_16(scaled + i, weight == 0 ? 0 : weight * load_16(values.scales + first + i));
      }
      round_to_bytes(scaled, count, factors + r);
    }
    f32v sums[ATTENTION_ROWS][BYTE_VECTORS];
    byte_tile(rows, factors, first % MOST_ROUNDED, values.codes + at, values.width, BLOCK, &ahead, sums);
    add_byte_sums(rows, factors, sums, 0, out, at);
  }
}
