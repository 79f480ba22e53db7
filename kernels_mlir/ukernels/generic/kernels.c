// Any x86-64-v2 or 64-bit ARM CPU. Its matmuls and attention are in linalg.
#include "shared/vector.h"

enum { REGISTERS = 16, BYTE_BIAS = 0 };

// Adds four products of signed bytes to each lane.
INLINE i32v dot_add(const int bits, i32v sum, u32v weights, i32v x) {
  typedef int32_t Pairs __attribute__((ext_vector_type(2 * LANES)));
  UNROLL for (int shift = 0; shift <= 8; shift += 8) {
    const Pairs products = __builtin_convertvector((halves)weights << shift >> 8, Pairs) *
                           __builtin_convertvector((halves)x << shift >> 8, Pairs);
    sum += products.even + products.odd;
  }
  return sum;
}

#include "ops/decoded_matmul.h"
#include "ops/gathered_entries.h"
#include "ops/portable.h"
