// AVX-512 with VNNI: 32 registers of 16 lanes, and four byte products per lane in one instruction.
#include <immintrin.h>

#include "shared/vector.h"

enum { REGISTERS = 32, VECTORS = 2, INTEGER_ROWS = 8, FLOAT_ROWS = 8, ATTENTION_ROWS = 8 };
// Registers hold a group for so few instructions that a layout with its own loops never unpacks chunks into
// memory.
enum { STREAM_ROWS = 4, STREAM_VECTORS = 1, MOST_STREAMED_ROWS = 48, ALWAYS_STREAMS = 1 };
enum { BYTE_BIAS = 128 };  // vpdpbusd takes unsigned weights.
typedef i32v offsets;

INLINE i32v dot_add(const int bits, i32v sum, u32v weights, i32v x) {
  return (i32v)_mm512_dpbusd_epi32(sum, weights, x);
}
INLINE i32v dot_end(const int bits, i32v sum) { return sum; }
INLINE u32v look_up(bytes table, u32v nibbles) { return (u32v)_mm512_shuffle_epi8(table, nibbles); }
INLINE u32v rounded_high_halves(u32v a, u32v b) { return (u32v)_mm512_mulhrs_epi16(a, b); }
#ifndef WORD_ADD
// LLVM would split the intrinsic into a product and a sum.
#define WORD_ADD(sum, a, b) __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#endif

#include "ops/tuned.h"
