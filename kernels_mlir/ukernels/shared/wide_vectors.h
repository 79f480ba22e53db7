// Vectors of a fixed number of lanes, which clang splits into the target's registers. Code that uses them
// adds in the same order on every target.
#pragma once
#include "shared/vector.h"

#define WIDE(type, lanes) type __attribute__((ext_vector_type(lanes), aligned(sizeof(type)), may_alias))
typedef WIDE(float, 8) f32x8;
typedef WIDE(float, 16) f32x16;
typedef WIDE(float, 32) f32x32;
typedef WIDE(float, 64) f32x64;
typedef WIDE(_Float16, 16) f16x16;
typedef WIDE(_Float16, 64) f16x64;
typedef WIDE(int8_t, 16) i8x16;
typedef WIDE(int8_t, 32) i8x32;
typedef WIDE(int8_t, 64) i8x64;
typedef WIDE(uint16_t, 8) u16x8;
typedef WIDE(uint16_t, 16) u16x16;
typedef WIDE(int16_t, 4) i16x4;
typedef WIDE(int16_t, 16) i16x16;
typedef WIDE(int16_t, 32) i16x32;
typedef WIDE(uint16_t, 64) u16x64;
typedef WIDE(int32_t, 2) i32x2;
typedef WIDE(int32_t, 8) i32x8;
typedef WIDE(int32_t, 16) i32x16;
typedef WIDE(int32_t, 32) i32x32;
typedef WIDE(int32_t, 64) i32x64;
typedef WIDE(uint32_t, 16) u32x16;
typedef WIDE(uint32_t, 64) u32x64;
typedef WIDE(int64_t, 8) i64x8;

#define INFINITY __builtin_inff()
#define CONVERT(type, vector) __builtin_convertvector(vector, type)
#define BITS_AS(type, value) __builtin_bit_cast(type, value)
// Adding this to a float below 2^22 rounds it, and leaves the integer in the low bits.
#define ROUNDER 0x1.8p23f

static const i32x16 LANE_NUMBERS = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

INLINE f32x16 load_16(const float* at) { return *(const f32x16*)at; }
INLINE f32x32 load_32(const float* at) { return *(const f32x32*)at; }
INLINE void store_16(float* at, f32x16 values) { *(f32x16*)at = values; }
INLINE void store_32(float* at, f32x32 values) { *(f32x32*)at = values; }

INLINE f32x32 joined(f32x16 low, f32x16 high) {
  return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20,
                                 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31);
}

// For the ends of rows. Masked access is slow on some CPUs.
static inline void copy_floats(float* to, const float* from, Size count) {
  _Pragma("clang loop vectorize(disable) unroll(disable)") for (Size i = 0; i < count; ++i) to[i] = from[i];
}

// Loads a vector of which only the first `count` values exist, if that is less than its size.
INLINE f32x16 load_16_within(const float* at, Size count, float padding) {
  if (__builtin_expect(count >= 16, 1)) return load_16(at);
  f32x16 values = padding;
  OUTLINE copy_floats((float*)&values, at, count);
  return values;
}

INLINE f32x32 load_32_within(const float* at, Size count, float padding) {
  if (__builtin_expect(count >= 32, 1)) return load_32(at);
  f32x32 values = padding;
  OUTLINE copy_floats((float*)&values, at, count);
  return values;
}

// Stores at most `count` values.
INLINE void store_16_within(float* at, Size count, f32x16 values) {
  if (__builtin_expect(count >= 16, 1)) return store_16(at, values);
  const f32x16 copy = values;
  OUTLINE copy_floats(at, (const float*)&copy, count);
}

INLINE void store_32_within(float* at, Size count, f32x32 values) {
  if (__builtin_expect(count >= 32, 1)) return store_32(at, values);
  const f32x32 copy = values;
  OUTLINE copy_floats(at, (const float*)&copy, count);
}

// Halving a vector is quicker than adding its lanes in order.
INLINE float sum_16(f32x16 values) {
  const f32x8 eight = values.lo + values.hi;
  const __auto_type four = eight.lo + eight.hi;
  const __auto_type two = four.lo + four.hi;
  return two.lo + two.hi;
}

INLINE float sum_32(f32x32 values) { return sum_16(values.lo + values.hi); }

// The larger or the smaller of each pair of floats, or `a` if either is NaN. That is one instruction on x86.
#define LARGER(a, b) ((a) < (b) ? (b) : (a))
#define SMALLER(a, b) ((a) > (b) ? (b) : (a))

INLINE float largest_16(f32x16 values) {
  const f32x8 eight = LARGER(values.hi, values.lo);
  const __auto_type four = LARGER(eight.hi, eight.lo);
  const __auto_type two = LARGER(four.hi, four.lo);
  return LARGER(two.hi, two.lo);
}

// Rounds to the nearest bf16, and ties to even.
INLINE u16x16 to_bf16(f32x16 values) {
  const u32x16 bits = BITS_AS(u32x16, values);
  return CONVERT(u16x16, values != values ? (u32x16)0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

INLINE f32x16 from_bf16(u16x16 bits) { return BITS_AS(f32x16, CONVERT(u32x16, bits) << 16); }
INLINE u16x16 to_f16(f32x16 values) { return BITS_AS(u16x16, CONVERT(f16x16, values)); }
INLINE f32x16 from_f16(u16x16 bits) { return CONVERT(f32x16, BITS_AS(f16x16, bits)); }
