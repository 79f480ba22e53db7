// AVX-512 with BF16 and VBMI: the avx512 tiles, except that bf16 and FP8 meet bf16 activations, two per lane.
#include <immintrin.h>

#define LANES 16
#include "shared/vector.h"

// The bf16 bits of 1/256 of an E4M3 magnitude. Those below 8 are subnormal, and count in steps of 2^-17.
INLINE int fp8_as_bf16(int code) {
  return code < 8 ? __builtin_bit_cast(uint32_t, code * 0x1p-17f) >> 16 : (code << 4) + (112 << 7);
}

INLINE __m512i fp8_byte(__m512i codes, const int shift) {
  bytes tables[2];
  UNROLL for (int code = 0; code < 128; ++code) tables[code / 64][code % 64] = fp8_as_bf16(code) >> shift;
  return _mm512_permutex2var_epi8(tables[0], codes, tables[1]);
}

INLINE u32v fp8_pairs(u32v word, int part) {
  // In every 16 bytes, the first pairs of four words and then their second pairs.
  const __m512i codes =
      _mm512_shuffle_epi8(word, _mm512_set4_epi32(0x0F0E0B0A, 0x07060302, 0x0D0C0908, 0x05040100));
  const __m512i low = fp8_byte(codes, 0), high = fp8_byte(codes, 8) | (codes & _mm512_set1_epi8(-128));
  return (u32v)(part ? _mm512_unpackhi_epi8(low, high) : _mm512_unpacklo_epi8(low, high));
}

#define FP8_PAIRS fp8_pairs
#define BF16_ADD(sum, pairs, x) _mm512_dpbf16_ps(sum, (__m512bh)(pairs), (__m512bh)(x))
#include "avx512/kernels.c"
