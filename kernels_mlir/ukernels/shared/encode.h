// Writes activations in the forms that the matmuls read. A form is known by its `width`, which is the number
// of 32-bit words for each group of 32 values. ktiree/tables/encodings.py says which form a weight needs.
#pragma once
#include "shared/rotation.h"
#include "shared/superblocks.h"

#ifdef __AMX_TILE__
#define GROUP_WORDS INT8_AND_BF16_WORDS
// The words from one group to the next. A tile's rows must each be one cache line.
#define GROUP_PITCH(width) choose(width == GROUP_WORDS, F32_WORDS, width)
#else
#define GROUP_WORDS INT8_WORDS
#define GROUP_PITCH(width) (width)
#endif
// The words of an encoded row. The extra cache line keeps a tile's rows from all falling into the same cache
// sets.
#define ROW_STRIDE(columns, width) (ceil_div(columns, 32) * GROUP_PITCH(width) + 16)

_Static_assert(sizeof(Superblock) == SUPERBLOCK_GROUPS * SUPERBLOCK_WORDS * 4, "its width is wrong");

enum { SMALLEST_PEAK_BITS = 0x05000000 };  // 2^-117, whose scale is still a normal number.

// Comparing magnitudes as integers ranks NaN highest, so that it reaches the scale and the result.
INLINE int32_t peak_bits(f32x32 values, int32_t so_far) {
  return __builtin_elementwise_max(__builtin_reduce_max(BITS_AS(i32x32, values) & INT32_MAX), so_far);
}

// Unlike a conversion, this rounding is defined for NaN.
INLINE i32x32 int8_codes(f32x32 values, float peak) {
  return BITS_AS(i32x32, FMA(values, 127 / peak, ROUNDER)) - BITS_AS(int32_t, ROUNDER);
}

INLINE void encode_bf16(f32x32 values, void* to) {
  ((u16x16*)to)[0] = to_bf16(values.lo), ((u16x16*)to)[1] = to_bf16(values.hi);
}

INLINE void encode_int8(f32x32 values, Int8Group* to) {
  const float peak = BITS_AS(float, peak_bits(values, SMALLEST_PEAK_BITS)), scale = peak / 127;
  const i32x32 codes = int8_codes(values, peak);
  *(i8x32*)to->codes = CONVERT(i8x32, codes);

  // A 32-bit lane multiplies four codes, two in each of its halves. Sum them by half, for each span of 16.
  const i16x32 narrow = CONVERT(i16x32, codes);
  const __auto_type octets =
      __builtin_shufflevector(narrow.lo.lo, narrow.hi.lo, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15) +
      __builtin_shufflevector(narrow.lo.hi, narrow.hi.hi, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  const __auto_type quads = octets.s012389ab + octets.s4567cdef;
  const __auto_type spans = quads.even + quads.odd;
  const __auto_type by_half =
      __builtin_shufflevector(spans.lo + spans.hi, spans.lo, 0, 1, 2, 3);  // All codes, and the first span.
  const __auto_type sums = by_half.even + by_half.odd;

  to->scale = scale, to->sum = sums[0] * scale;
  if (sizeof((offsets){}[0]) == sizeof(int16_t)) {
    *(i16x4*)&to->offset = by_half * -8;
  } else {
    to->offset = -8 * sums[0], to->offset_16 = -8 * sums[1];
  }
#ifdef __AMX_TILE__
  encode_bf16(values, to->pairs);
#endif
}

// Writes one group of a row. Superblocks are left to `encode_superblocks`.
INLINE void encode_group(f32x32 values, int32_t* row, Size group, Size width) {
  void* to = row + group * GROUP_PITCH(width);
  if (width == GROUP_WORDS) return encode_int8(values, to);
#ifdef BF16_ADD
  if (width == BF16_WORDS) return encode_bf16(values, to);
#endif
  if (width != SUPERBLOCK_WORDS) store_32(to, values);
}

// Writes a whole row of superblocks, which may be in the memory of `values`.
static void encode_superblocks(const float* values, Size columns, int32_t* row) {
  Superblock* to = (Superblock*)row;
  ROLLED for (Size first = 0; first < columns; first += SUPERBLOCK_GROUPS * GROUP, ++to) {
    f32x32 groups[SUPERBLOCK_GROUPS];
    int32_t bits = SMALLEST_PEAK_BITS;
    ROLLED for (int g = 0; g < SUPERBLOCK_GROUPS; ++g) {
      groups[g] = rotated(load_32(values + first + g * GROUP));
      bits = peak_bits(groups[g], bits);
    }
    const float peak = BITS_AS(float, bits);
    i32x32 sums = 0;
    ROLLED for (int g = 0; g < SUPERBLOCK_GROUPS; ++g) {
      const i32x32 codes = int8_codes(groups[g], peak);
      *(i8x32*)(to->codes + g * QUADS) = CONVERT(i8x32, codes);
      sums += codes;
    }
    // These stores may be in the floats' memory, so they go through a type that aliases.
    *(i32x2*)&to->scale = (i32x2){BITS_AS(int32_t, peak / 127), __builtin_reduce_add(sums)};
  }
}
