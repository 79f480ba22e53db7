// What one thread of this machine can do at best: read memory, and multiply.
#include <stddef.h>
#include <stdint.h>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

typedef uint64_t Line __attribute__((vector_size(64)));

// Reads `streams` equal parts side by side, since CPUs differ in how many they prefetch best.
uint64_t read_memory(const Line* lines, size_t count, size_t streams, int prefetches) {
  Line sum = {0};
  const size_t part = count / streams;
  for (size_t i = 0; i < part; ++i) {
    for (size_t stream = 0; stream < streams; ++stream) {
      if (prefetches) __builtin_prefetch(&lines[stream * part + i + 64], 0, 2);
      sum ^= lines[stream * part + i];
    }
  }
  return __builtin_reduce_xor(sum);
}

// Returns how many byte products it made and added up: none, where there is no tuned target.
uint64_t multiply_bytes(uint64_t rounds) {
  enum { CHAINS = 12 };
#if defined(__AVX512VNNI__)
  __m512i sums[CHAINS] = {}, factor = _mm512_set1_epi8(1);
#define ADD_PRODUCTS(sum) __asm__ volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(factor))
#elif defined(__AVX2__)
#ifdef __AVX512BW__
  __m512i sums[CHAINS] = {}, factor = _mm512_set1_epi8(1), pairs;
#else
  __m256i sums[CHAINS] = {}, factor = _mm256_set1_epi8(1), pairs;
#endif
#define ADD_PRODUCTS(sum) \
  __asm__ volatile("vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(factor))
#endif
#ifdef ADD_PRODUCTS
  for (uint64_t round = 0; round < rounds; ++round) {
#pragma unroll
    for (int chain = 0; chain < CHAINS; ++chain) ADD_PRODUCTS(sums[chain]);
  }
  return rounds * CHAINS * sizeof factor;
#else
  return 0;
#endif
}

// The same for bf16 products, or for f32 ones on a CPU that lacks them.
uint64_t multiply_floats(uint64_t rounds) {
  enum { CHAINS = 12 };
#if defined(__AVX512BF16__)
  __m512 sums[CHAINS] = {}, factor = _mm512_set1_ps(0);
#define ADD_FLOATS "vdpbf16ps"
  const uint64_t products = 32;
#elif defined(__AVX512F__)
  __m512 sums[CHAINS] = {}, factor = _mm512_set1_ps(0);
#define ADD_FLOATS "vfmadd231ps"
  const uint64_t products = 16;
#elif defined(__AVX2__)
  __m256 sums[CHAINS] = {}, factor = _mm256_set1_ps(0);
#define ADD_FLOATS "vfmadd231ps"
  const uint64_t products = 8;
#endif
#ifdef ADD_FLOATS
  for (uint64_t round = 0; round < rounds; ++round) {
#pragma unroll
    for (int chain = 0; chain < CHAINS; ++chain)
      __asm__ volatile(ADD_FLOATS " %1, %1, %0" : "+v"(sums[chain]) : "v"(factor));
  }
  return rounds * CHAINS * products;
#else
  return 0;
#endif
}
