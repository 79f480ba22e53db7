// AVX-512 with BF16 and VBMI: the avx512 tiles, except that bf16 and FP8 meet bf16 activations, two per lane.
#include <immintrin.h>

#include "shared/vector.h"

// The bf16 bits of 1/256 of an E4M3 magnitude. Those below 8 are subnormal, and count in steps of 2^-17.
// The tables are constants: a loop would be unrolled in every tile, and double the time to compile.
#define SUBNORMAL_BITS(c) ((c) < 2 ? (c) * (110 << 7) : (c) < 4 ? (110 << 7) + ((c) << 6) : (111 << 7) + ((c) << 5))
#define FP8_BYTE(c, shift) (int8_t)(((c) < 8 ? SUBNORMAL_BITS(c) : ((c) << 4) + (112 << 7)) >> (shift))
#define FP8_4(c, s) FP8_BYTE(c, s), FP8_BYTE(c + 1, s), FP8_BYTE(c + 2, s), FP8_BYTE(c + 3, s)
#define FP8_16(c, s) FP8_4(c, s), FP8_4(c + 4, s), FP8_4(c + 8, s), FP8_4(c + 12, s)
#define FP8_64(c, s) {FP8_16(c, s), FP8_16(c + 16, s), FP8_16(c + 32, s), FP8_16(c + 48, s)}
static const bytes fp8_tables[2][2] = {{FP8_64(0, 0), FP8_64(64, 0)}, {FP8_64(0, 8), FP8_64(64, 8)}};

INLINE __m512i fp8_byte(__m512i codes, const int byte) {
  return _mm512_permutex2var_epi8(fp8_tables[byte][0], codes, fp8_tables[byte][1]);
}

INLINE u32v fp8_pairs(u32v word, int part) {
  // In every 16 bytes, the first pairs of four words and then their second pairs.
  const __m512i codes = _mm512_shuffle_epi8(word, _mm512_set4_epi32(0x0F0E0B0A, 0x07060302, 0x0D0C0908, 0x05040100));
  const __m512i low = fp8_byte(codes, 0), high = fp8_byte(codes, 1) | (codes & _mm512_set1_epi8(-128));
  return (u32v)(part ? _mm512_unpackhi_epi8(low, high) : _mm512_unpacklo_epi8(low, high));
}

#define FP8_PAIRS fp8_pairs
#define BF16_ADD(sum, pairs, x) _mm512_dpbf16_ps(sum, (__m512bh)(pairs), (__m512bh)(x))
#include "avx512/kernels.c"
