#define __AVX512VNNI__ 1
#define __AVX512VBMI__ 1
#include "avx512_stand_ins.h"
// The stand-ins must come first.
#include "avx512-bf16/kernels.c"
