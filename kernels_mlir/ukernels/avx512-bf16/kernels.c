// AVX-512 with BF16: the avx512 tiles, except that bf16 weights meet bf16 activations, two per lane.
#include <immintrin.h>

#define BF16_ADD(sum, pairs, x) _mm512_dpbf16_ps(sum, (__m512bh)(pairs), (__m512bh)(x))
#include "avx512/kernels.c"
