// AVX-512 with VNNI: 32 registers of 16 lanes, and four byte products per lane in one instruction.
#include <immintrin.h>

#define LANES 16
#include "shared/vector.h"

enum { REGISTERS = 32, INTEGER_ROWS = 8, FLOAT_ROWS = 8, ATTENTION_ROWS = 8 };

// vpdpbusd takes unsigned weights. Starting the sum at -8 * sum(x) cancels the nibbles' offset of 8.
INLINE i32v int4_start(int32_t offset) { return offset; }
INLINE i32v int4_add(i32v sum, u32v nibbles, i32v x) { return (i32v)_mm512_dpbusd_epi32(sum, nibbles, x); }
INLINE i32v int4_finish(i32v sum, int32_t offset) { return sum; }

// Flipping the sign bit adds 128 to a byte: sixteen times the nibbles' offset.
INLINE i32v int8_start(int32_t offset) { return offset * 16; }
INLINE i32v int8_add(i32v sum, u32v bytes, i32v x) { return int4_add(sum, bytes ^ 0x80808080u, x); }

#include "shared/attention.h"
#include "shared/matmul.h"
