// AMX: tiles for many rows, which shared/matmul.h and shared/attention.h include, and avx512-bf16 for few.
#include "avx512-bf16/kernels.c"
