// AVX-512 without VNNI, as on Skylake: 32 registers of 16 lanes, and byte products as in avx2.
#include <immintrin.h>

#include "shared/vector.h"

enum { REGISTERS = 32, VECTORS = 2, INTEGER_ROWS = 8, FLOAT_ROWS = 8, ATTENTION_ROWS = 8 };
enum { STREAM_ROWS = 4, STREAM_VECTORS = 1, MOST_STREAMED_ROWS = 8, ALWAYS_STREAMS = 0 };
enum { BYTE_BIAS = 0 };
typedef halves offsets;

INLINE i32v join_halves(__m512i sums) { return (i32v)_mm512_madd_epi16(sums, _mm512_set1_epi16(1)); }

// vpsignb has no wide form, so a mask moves the sign of an 8-bit weight to x.
INLINE i32v dot_add(const int bits, i32v sum, u32v weights, i32v x) {
  if (bits < 8) return (i32v)_mm512_add_epi16(sum, _mm512_maddubs_epi16(weights, x));
  const __m512i signed_x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(weights), _mm512_setzero_si512(), x);
  return sum + join_halves(_mm512_maddubs_epi16(_mm512_abs_epi8(weights), signed_x));
}
INLINE i32v dot_end(const int bits, i32v sum) { return bits < 8 ? join_halves(sum) : sum; }
INLINE u32v look_up(bytes table, u32v nibbles) { return (u32v)_mm512_shuffle_epi8(table, nibbles); }
INLINE u32v rounded_high_halves(u32v a, u32v b) { return (u32v)_mm512_mulhrs_epi16(a, b); }
#define WORD_ADD(sum, a, b)               \
  do {                                    \
    sum += (i32v)_mm512_madd_epi16(a, b); \
    IN_ORDER(sum);                        \
  } while (0)

#include "ops/tuned.h"
