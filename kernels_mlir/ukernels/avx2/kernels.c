// AVX2: 16 registers of 8 lanes, and byte products that add up in 16-bit halves.
#include <immintrin.h>

#define LANES 8
#include "shared/vector.h"

enum { REGISTERS = 16, INTEGER_ROWS = 4, FLOAT_ROWS = 5, ATTENTION_ROWS = 6 };

INLINE i32v join_halves(__m256i halves) { return (i32v)_mm256_madd_epi16(halves, _mm256_set1_epi16(1)); }

// A half takes 16 products of at most 15 * 127 per group, so it is widened only once, at the end.
INLINE i32v int4_start(int32_t offset) { return 0; }
INLINE i32v int4_add(i32v sum, u32v nibbles, i32v x) {
  return (i32v)_mm256_add_epi16(sum, _mm256_maddubs_epi16(nibbles, x));
}
INLINE i32v int4_finish(i32v sum, int32_t offset) { return join_halves(sum) + offset; }

// One factor must be unsigned, and a weight plus 128 would saturate, so its sign moves to x.
INLINE i32v int8_start(int32_t offset) { return 0; }
INLINE i32v int8_add(i32v sum, u32v bytes, i32v x) {
  return sum + join_halves(_mm256_maddubs_epi16(_mm256_abs_epi8(bytes), _mm256_sign_epi8(x, bytes)));
}

#include "shared/attention.h"
#include "shared/matmul.h"
