// The AMX tiles with AVX2 around them. Two products stand in for the bf16 dot product, which it lacks.
#define BF16_ADD(sum, pairs, x)                                \
  multiply_add(as_floats((pairs) << 16), as_floats((x) << 16), \
               multiply_add(as_floats((pairs) & 0xFFFF0000u), as_floats((x) & 0xFFFF0000u), sum))
#include "avx2/kernels.c"
