// NEON with the dot product: 32 registers of 4 lanes, and four signed byte products per lane.
#include <arm_neon.h>

#include "shared/vector.h"

enum { REGISTERS = 32, VECTORS = 4, INTEGER_ROWS = 4, FLOAT_ROWS = 5, ATTENTION_ROWS = 6 };
enum { STREAM_ROWS = 1, STREAM_VECTORS = 2, MOST_STREAMED_ROWS = 3, ALWAYS_STREAMS = 0 };
enum { BYTE_BIAS = 0 };
typedef i32v offsets;

INLINE i32v dot_add(const int bits, i32v sum, u32v weights, i32v x) {
  return (i32v)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)x);
}
INLINE i32v dot_end(const int bits, i32v sum) { return sum; }
INLINE u32v look_up(bytes table, u32v nibbles) { return (u32v)vqtbl1q_s8((int8x16_t)table, (uint8x16_t)nibbles); }

#include "shared/groups.h"

// sdot can take its second factor from any lane, so two loads bring a whole group.
#define INPUTS_IN_REGISTERS
typedef struct {
  i32v spans[2];
} Inputs;
INLINE Inputs load_inputs(const Int8Group* x) {
  return (Inputs){{*(const i32v*)x->codes, *(const i32v*)(x->codes + LANES)}};
}
INLINE i32v input_quad(Inputs x, int quad) { return x.spans[quad / LANES][quad % LANES]; }

#include "ops/tuned.h"
