// Vectors of LANES 32-bit lanes, in clang's portable notation. LANES fill one of the target's registers.
//
// Microkernels never allocate, and only the executor and those that set up AMX keep state or call the system. They
// are compiled without implicit contraction, so that a value is rounded in the same places whichever tile
// computes it.
#pragma once
#include <stdint.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("nounroll")
// Keeps one copy of a callee. It goes on the call, as IREE marks every definition always_inline. It
// applies to every call in its statement, so compute the arguments first.
#define OUTLINE [[clang::noinline]]

#ifndef IN_ORDER  // The tests' stand-ins have vectors that fit no register.
// Makes LLVM compute a sum here and now. Its own schedules for a tile spill dozens of registers.
// It does not merge loads across this, so load each operand once.
#define IN_ORDER(sum) __asm__ volatile("" : IN_VECTOR_REGISTER(sum))
// Hides where a vector came from.
#define OPAQUE(value) __asm__("" : IN_VECTOR_REGISTER(value))
#ifdef __aarch64__
#define IN_VECTOR_REGISTER "+w"
#else
#define IN_VECTOR_REGISTER "+v"
#endif
#endif

#define VECTOR_OF(type) type __attribute__((ext_vector_type(LANES), aligned(2), may_alias))
typedef VECTOR_OF(float) f32v;
typedef VECTOR_OF(int32_t) i32v;
typedef VECTOR_OF(uint32_t) u32v;
typedef VECTOR_OF(uint16_t) u16v;
typedef VECTOR_OF(int16_t) i16v;
typedef VECTOR_OF(_Float16) f16v;
// The same registers, cut finer.
typedef int16_t halves __attribute__((ext_vector_type(2 * LANES)));
typedef int8_t bytes __attribute__((ext_vector_type(4 * LANES)));

enum { CACHE_LINE = 64 };

// A count or an index. A microkernel's declaration may use these functions of sizes too.
typedef int64_t Size;
INLINE Size min(Size a, Size b) { return a < b ? a : b; }
INLINE Size max(Size a, Size b) { return a > b ? a : b; }
INLINE Size ceil_div(Size a, Size b) { return (uint64_t)(a + b - 1) / b; }
INLINE Size round_up(Size a, Size b) { return ceil_div(a, b) * b; }
INLINE Size choose(int condition, Size a, Size b) { return condition ? a : b; }

// a * b + c, in the type of `a`, which is a float or any vector of floats. It is rounded once if the CPU can
// do that.
#if defined(__FMA__) || defined(__aarch64__)
#define FMA(a, b, c) __builtin_elementwise_fma(a, (__typeof__(a))(b), (__typeof__(a))(c))
#else
#define FMA(a, b, c) ((a) * (__typeof__(a))(b) + (__typeof__(a))(c))
#endif

INLINE f32v load(const float* at) { return *(const f32v*)at; }
INLINE void store(float* at, f32v values) { *(f32v*)at = values; }
INLINE f32v as_floats(u32v bits) { return __builtin_bit_cast(f32v, bits); }
INLINE f32v to_floats(i32v values) { return __builtin_convertvector(values, f32v); }
INLINE f32v multiply_add(f32v a, f32v b, f32v c) { return FMA(a, b, c); }
INLINE f32v widen_bf16(u16v bits) { return as_floats(__builtin_convertvector(bits, u32v) << 16); }
INLINE f32v widen_f16(u16v bits) { return __builtin_convertvector(__builtin_bit_cast(f16v, bits), f32v); }

// One byte of each lane, in all four of its bytes.
INLINE u32v spread_byte(u32v values, const int byte) {
  bytes spread;
  UNROLL for (int i = 0; i < 4 * LANES; ++i)
    spread[i] = ((bytes)values)[i / 4 * 4 + byte];
  return (u32v)spread;
}

// A prefetch cannot fault, so the range may run past the end of a buffer. It is for the second-level
// cache, which can wait for more lines at once than the first.
INLINE void prefetch(const void* start, int size) {
  UNROLL for (int at = 0; at < size; at += CACHE_LINE)
    __builtin_prefetch((const char*)start + at, 0, 2);
}

// Prefetches a line that is needed within a few kilobytes. On Zen 4 and 5, which are what runs `avx512-bf16`, the
// first-level cache can wait for enough lines too.
INLINE void prefetch_for_soon(const void* line) {
#if defined(__AVX512BF16__) && !defined(__AMX_TILE__)
  __builtin_prefetch(line, 0, 3);
#else
  prefetch(line, CACHE_LINE);
#endif
}

// Runs `statement` with `constant` equal to `count` (1 to `most`, at most 8) and known at compile
// time, which is what lets a tile keep its accumulators in registers.
#define WITH_CONSTANT(constant, count, most, statement) \
  do {                                                  \
    _Static_assert((most) <= 8, "add a case");          \
    switch (count) {                                    \
      CONSTANT_CASE(1, constant, most, statement)       \
      CONSTANT_CASE(2, constant, most, statement)       \
      CONSTANT_CASE(3, constant, most, statement)       \
      CONSTANT_CASE(4, constant, most, statement)       \
      CONSTANT_CASE(5, constant, most, statement)       \
      CONSTANT_CASE(6, constant, most, statement)       \
      CONSTANT_CASE(7, constant, most, statement)       \
      CONSTANT_CASE(8, constant, most, statement)       \
    }                                                   \
  } while (0)
#define CONSTANT_CASE(n, constant, most, statement) \
  case n:                                           \
    if (n <= (most)) {                              \
      const int constant = n;                       \
      statement;                                    \
    }                                               \
    break;
