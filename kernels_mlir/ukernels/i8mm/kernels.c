// ARM with I8MM and BF16: the neon kernels, with i8mm/tiles.h for many rows and two bf16 per lane.
#include <arm_neon.h>

#define BF16_ADD(sum, pairs, x) (f32v) vbfdotq_f32((float32x4_t)(sum), (bfloat16x8_t)(pairs), (bfloat16x8_t)(x))
#include "neon/kernels.c"
