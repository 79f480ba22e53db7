// Products with q8_0 pages on vpdpwssd, which takes half the instructions of floats. A row of queries or
// weights is rounded to 16 bits under a scale of its own, and the sums are exact.
#pragma once
#include <immintrin.h>

#include "shared/pages.h"

typedef int32_t WordPair __attribute__((may_alias));

INLINE i32v larger_magnitudes(i32v peaks, f32v values) {
  // As integers, NaN ranks highest, and so reaches the result.
  return __builtin_elementwise_max(peaks, __builtin_bit_cast(i32v, values) & 0x7FFFFFFF);
}

// Returns the value of one step.
INLINE float round_to_words(const float* values, int64_t count, i32v peaks, int16_t* words) {
  const int32_t smallest_peak = 0x10000000;  // 2^-95: its step is still a normal number.
  const float peak =
      __builtin_bit_cast(float, __builtin_reduce_max(__builtin_elementwise_max(peaks, (i32v)smallest_peak)));
  const f32v inverse = 32767 / peak, rounder = 0x1.8p23f;
  ROLLED for (int64_t at = 0; at < count; at += LANES) {
    const i32v rounded = __builtin_bit_cast(i32v, multiply_add(load(values + at), inverse, rounder));
    *(i16v*)(words + at) = __builtin_convertvector(rounded, i16v);
  }
  return peak * (1.0f / 32767);
}

// sum[r][0 ... 32) = words[r][k] * codes[k][0 ... 32), over `count` rows k.
INLINE void word_tile(const int rows, const int16_t* words, const int words_stride, const uint8_t* codes,
                      int64_t stride, const int count, const char** ahead, f32v sum[][2]) {
  __m512i dot[ATTENTION_ROWS][2] = {};
  _Pragma("unroll 2") for (int k = 0; k < count; k += 2, codes += 2 * stride) {
    keep_ahead(8, 64, ahead);
    const __m512i first = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const void*)codes));
    const __m512i second = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const void*)(codes + stride)));
    const __m512i pairs[] = {_mm512_unpacklo_epi16(first, second), _mm512_unpackhi_epi16(first, second)};
    UNROLL for (int r = 0; r < rows; ++r) {
      const i32v factors = *(const WordPair*)(words + r * words_stride + k);
      UNROLL for (int v = 0; v < 2; ++v)
        WORD_ADD(dot[r][v], pairs[v], factors);
    }
  }
  UNROLL for (int r = 0; r < rows; ++r) {  // Unpacking dealt the columns out in fours.
    const i32v low = (i32v)dot[r][0], high = (i32v)dot[r][1];
    sum[r][0] = to_floats(__builtin_shufflevector(low, high, 0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23));
    sum[r][1] =
        to_floats(__builtin_shufflevector(low, high, 8, 9, 10, 11, 24, 25, 26, 27, 12, 13, 14, 15, 28, 29, 30, 31));
  }
}

INLINE void word_keys(const int rows, const float* const* queries, Side keys, int64_t depth, float* const* scores,
                      const char* ahead) {
  enum { STRIDE = 128 };  // So many channels are rounded together.
  _Alignas(CACHE_LINE) int16_t words[ATTENTION_ROWS][STRIDE];
  float steps[ATTENTION_ROWS];
  ROLLED for (int64_t first = 0; first < depth; first += 32) {
    ROLLED for (int r = 0; first % STRIDE == 0 && r < rows; ++r) {
      const int64_t count = min(depth - first, STRIDE);
      i32v peaks = 0;
      ROLLED for (int64_t at = 0; at < count; at += LANES)
        peaks = larger_magnitudes(peaks, load(queries[r] + first + at));
      steps[r] = round_to_words(queries[r] + first, count, peaks, words[r]);
    }
    ROLLED for (int token = 0; token < BLOCK; token += 32) {
      f32v sum[ATTENTION_ROWS][2];
      word_tile(rows, words[0] + first % STRIDE, STRIDE, keys.codes + first * BLOCK + token, BLOCK, 32, &ahead, sum);
      UNROLL for (int v = 0; v < 2; ++v) {
        const int at = token + v * LANES;
        const f32v scales = load(keys.scales + first / 32 * BLOCK + at);
        UNROLL for (int r = 0; r < rows; ++r)
          sum[r][v] = multiply_add(sum[r][v], scales * steps[r], load(scores[r] + at));
        UNROLL for (int r = 0; r < rows; ++r)
          store(scores[r] + at, sum[r][v]);
      }
    }
  }
}

// It takes the whole page. Tokens without weight count for nothing, whatever their scales hold.
INLINE void word_values(const int rows, const float* const* weights, Side values, float* const* out,
                        const char* ahead) {
  enum { GROUPS = 4 };  // So many are rounded together.
  _Alignas(CACHE_LINE) int16_t words[ATTENTION_ROWS][GROUPS * BLOCK];
  float steps[ATTENTION_ROWS];
  ROLLED for (int64_t group = 0, groups = values.width / 32; group < groups; ++group) {
    ROLLED for (int r = 0; group % GROUPS == 0 && r < rows; ++r) {
      _Alignas(CACHE_LINE) float scaled[GROUPS * BLOCK];
      const int64_t count = min(groups - group, GROUPS) * BLOCK;
      i32v peaks = 0;
      ROLLED for (int64_t first = 0; first < count; first += BLOCK) {
        UNROLL for (int at = 0; at < BLOCK; at += LANES) {
          const f32v weight = load(weights[r] + at);
          const f32v product = weight == 0 ? 0 : weight * load(values.scales + group * BLOCK + first + at);
          store(scaled + first + at, product);
          peaks = larger_magnitudes(peaks, product);
        }
      }
      steps[r] = round_to_words(scaled, count, peaks, words[r]);
    }
    f32v sum[ATTENTION_ROWS][2];
    word_tile(rows, words[0] + group % GROUPS * BLOCK, GROUPS * BLOCK, values.codes + group * 32, values.width, BLOCK,
              &ahead, sum);
    UNROLL for (int v = 0; v < 2; ++v) {
      const int64_t at = group * 32 + v * LANES;
      UNROLL for (int r = 0; r < rows; ++r)
        sum[r][v] = multiply_add(sum[r][v], steps[r], load(out[r] + at));
      UNROLL for (int r = 0; r < rows; ++r)
        store(out[r] + at, sum[r][v]);
    }
  }
}
