// Plain C for the AVX-512 intrinsics that the microkernels use, after Intel's descriptions. Clang splits
// their portable vectors by itself, so with these an AVX2 host runs the AVX-512 targets' own sources.
#pragma once
#pragma clang diagnostic ignored "-Wpsabi"
#pragma clang diagnostic ignored "-Wmacro-redefined"
#include <immintrin.h>
#include <stdint.h>

#define __AVX512F__ 1
#define IN_ORDER(sum)
#define OPAQUE(value)

typedef union {
  __m512i all;
  __m256i half[2];
  __m512 floats;
  int8_t i8[64];
  uint8_t u8[64];
  int16_t i16[32];
  uint16_t u16[32];
  int32_t i32[16];
  uint32_t u32[16];
  uint64_t u64[8];
  float f32[16];
} Wide;

// Each is one function, as copies in every tile would take minutes to compile.
#define STAND_IN(name, count, statement)                                                \
  static void name##_entries(Wide* out, const Wide* a, const Wide* b, const Wide* c) {  \
    for (int i = 0; i < count; ++i) statement;                                          \
  }                                                                                     \
  static inline __attribute__((unused)) __m512i name(__m512i a, __m512i b, __m512i c) { \
    Wide out, first = {a}, second = {b}, third = {c};                                   \
    [[clang::noinline]] name##_entries(&out, &first, &second, &third);                  \
    return out.all;                                                                     \
  }
#define CALL(name, a, b, c) name((__m512i)(a), (__m512i)(b), (__m512i)(c))
#define NOTHING ((__m512i){})

// These work on each 128 or 256 bits alone, and AVX2 has them.
#define BY_HALVES(name) STAND_IN(wide_##name, 2, out->half[i] = _mm256_##name(a->half[i], b->half[i]))
BY_HALVES(add_epi16)
BY_HALVES(madd_epi16)
BY_HALVES(maddubs_epi16)
BY_HALVES(mulhrs_epi16)
BY_HALVES(shuffle_epi8)
BY_HALVES(unpacklo_epi8)
BY_HALVES(unpackhi_epi8)
#define _mm512_add_epi16(a, b) CALL(wide_add_epi16, a, b, NOTHING)
#define _mm512_madd_epi16(a, b) CALL(wide_madd_epi16, a, b, NOTHING)
#define _mm512_maddubs_epi16(a, b) CALL(wide_maddubs_epi16, a, b, NOTHING)
#define _mm512_mulhrs_epi16(a, b) CALL(wide_mulhrs_epi16, a, b, NOTHING)
#define _mm512_shuffle_epi8(a, b) CALL(wide_shuffle_epi8, a, b, NOTHING)
#define _mm512_unpacklo_epi8(a, b) CALL(wide_unpacklo_epi8, a, b, NOTHING)
#define _mm512_unpackhi_epi8(a, b) CALL(wide_unpackhi_epi8, a, b, NOTHING)

static inline int32_t four_products(const uint8_t* a, const int8_t* b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
}
static inline float bf16_product_added(float sum, uint32_t a, uint32_t b) {
  return __builtin_fmaf(__builtin_bit_cast(float, a << 16), __builtin_bit_cast(float, b << 16), sum);
}

STAND_IN(byte_dots, 16, out->u32[i] = a->u32[i] + four_products(b->u8 + 4 * i, c->i8 + 4 * i))
STAND_IN(bf16_dots, 16,
         out->f32[i] = bf16_product_added(bf16_product_added(a->f32[i], b->u16[2 * i + 1], c->u16[2 * i + 1]),
                                          b->u16[2 * i], c->u16[2 * i]))
STAND_IN(magnitudes, 64, out->u8[i] = a->i8[i] < 0 ? -a->i8[i] : a->i8[i])
STAND_IN(negated_by_sign, 64, out->u8[i] = b->i8[i] < 0 ? -c->i8[i] : a->i8[i])
STAND_IN(bytes_of_two, 64, out->u8[i] = (b->u8[i] & 64 ? c : a)->u8[b->u8[i] & 63])
STAND_IN(chosen_bytes, 64, out->u8[i] = b->u8[a->u8[i] & 63])
STAND_IN(bit_windows, 64, out->u8[i] = __builtin_rotateright64(b->u64[i / 8], a->u8[i]))
STAND_IN(chosen_floats, 16, out->f32[i] = b->f32[a->u32[i] & 15])
#define _mm512_dpbusd_epi32(sum, a, b) CALL(byte_dots, sum, a, b)
#define _mm512_dpbf16_ps(sum, a, b) ((__m512)CALL(bf16_dots, sum, a, b))
#define _mm512_abs_epi8(a) CALL(magnitudes, a, NOTHING, NOTHING)
// Its one use takes the mask from signs, and subtracts from zero.
#define _mm512_movepi8_mask(a) (a)
#define _mm512_mask_sub_epi8(kept, signs, zero, b) CALL(negated_by_sign, kept, signs, b)
#define _mm512_permutex2var_epi8(a, places, b) CALL(bytes_of_two, a, places, b)
#define _mm512_permutexvar_epi8(places, a) CALL(chosen_bytes, places, a, NOTHING)
#define _mm512_multishift_epi64_epi8(starts, a) CALL(bit_windows, starts, a, NOTHING)
#define _mm512_permutexvar_ps(places, ...) ((__m512)CALL(chosen_floats, places, (__VA_ARGS__), NOTHING))
#define _mm512_set4_epi32(d, c, b, a) ((__m512i)(__v16si){a, b, c, d, a, b, c, d, a, b, c, d, a, b, c, d})
#define _mm512_set1_epi16(a) ((__m512i)((__v32hi){} + (short)(a)))
#define _mm512_set1_epi8(a) ((__m512i)((__v64qi){} + (char)(a)))

#ifdef __AVX512VNNI__
#define WORD_ADD(sum, a, b) (sum) = (typeof(sum))((__v16su)(sum) + (__v16su)_mm512_madd_epi16(a, b))
#endif
