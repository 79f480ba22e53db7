// AVX2: 16 registers of 8 lanes, and byte products that add up in 16-bit halves.
#include <immintrin.h>

#include "shared/vector.h"

enum { REGISTERS = 16, VECTORS = 2, INTEGER_ROWS = 4, FLOAT_ROWS = 5, ATTENTION_ROWS = 6 };
enum { STREAM_ROWS = 2, STREAM_VECTORS = 2, MOST_STREAMED_ROWS = 8, ALWAYS_STREAMS = 0 };
enum { BYTE_BIAS = 0 };
typedef halves offsets;

INLINE i32v join_halves(__m256i sums) { return (i32v)_mm256_madd_epi16(sums, _mm256_set1_epi16(1)); }

// Below 8 bits, a span's true sums fit the halves. They may wrap on the way, and are widened only once.
// With 8 bits, one factor must be unsigned and a level plus 128 would saturate, so its sign moves to x.
INLINE i32v dot_add(const int bits, i32v sum, u32v weights, i32v x) {
  if (bits < 8) return (i32v)_mm256_add_epi16(sum, _mm256_maddubs_epi16(weights, x));
  return sum + join_halves(_mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(x, weights)));
}
INLINE i32v dot_end(const int bits, i32v sum) { return bits < 8 ? join_halves(sum) : sum; }
INLINE u32v look_up(bytes table, u32v nibbles) { return (u32v)_mm256_shuffle_epi8(table, nibbles); }
INLINE u32v rounded_high_halves(u32v a, u32v b) { return (u32v)_mm256_mulhrs_epi16(a, b); }
#define WORD_ADD(sum, a, b)               \
  do {                                    \
    sum += (i32v)_mm256_madd_epi16(a, b); \
    IN_ORDER(sum);                        \
  } while (0)

#include "ops/tuned.h"
