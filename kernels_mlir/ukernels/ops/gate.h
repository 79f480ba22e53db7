// A mixer's output gate, encoded for the matmul that follows. @gate_heads in ops/gates.mlir is the same
// without encoding.
#pragma once
#include "shared/encode.h"
#include "shared/heads.h"

// Multiplies each head of `D` channels, after its optional norm, by the sigmoid or the SiLU of its gates. A
// workgroup takes `each` heads, which are whole groups.
MICROKERNEL(gate_and_encode, Size T, Size C, const float x[T][C], const float gates[T][C], Size D, bool is_silu,
            HEAD_NORM, Size width, LET(H, C / D), LET(each, ceil_div(T * H, 512)),
            OUT int32_t encoded[T][ROW_STRIDE(C, width)], ELEMENTWISE(sigmoid),
            GRID(workgroup, ceil_div(T * H, each))) {
  FOR_SHARE(row, workgroup, each, T * H) {
    const Size token = row / H, first = row % H * D;
    const float* head = &x[token][first];
    f32x32 squares = 0;
    for (Size at = 0; at < norm_size; at += GROUP) squares = FMA(load_32(head + at), load_32(head + at), squares);
    const float factor = inverse_rms(sum_32(squares), D, epsilon);
    ROLLED for (Size at = 0; at < D; at += GROUP) {
      const f32x32 normed = norm_size ? load_32(head + at) * factor * load_32(norm_weight + at) : load_32(head + at);
      const f32x32 gate = load_32(&gates[token][first + at]), share = apply_32(sigmoid, gate);
      encode_group(normed * (is_silu ? gate * share : share), encoded[token], (first + at) / GROUP, width);
    }
  }
}
