// AMX: amx/tiles.h for many rows, which shared/matmul.h includes, and the avx512-bf16 tiles for few.
#include "avx512-bf16/kernels.c"
