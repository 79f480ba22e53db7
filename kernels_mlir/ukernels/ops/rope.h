// Each head's norm and RoPE in one dispatch. A workgroup takes `each` heads.
#pragma once
#include "shared/heads.h"

// Writes the result to the end of each head of `y`, whose other channels stay.
MICROKERNEL(rotate_into, Size T, Size H, Size pitch, INOUT float y[T][H][pitch], Size D, const float x[T][H][D],
            HEAD_NORM, ANGLES, LET(each, max(ceil_div(T * H, 512), 4)), GRID(workgroup, ceil_div(T * H, each))) {
  FOR_SHARE(row, workgroup, each, T * H) {
    const Size token = row / H, head = row % H;
    float* own = &y[token][head][pitch - D];
    copy_head(own, x[token][head], D);
    normalize_in_place(own, norm_weight, norm_size, epsilon);
    rotate_halves(own + D, pairs, cosines[token], sines[token]);
  }
}

// DeepSeek-V4's RoPE. Each of a head's last channels has an angle of its own, and its neighbour as its
// partner. Reordering the weights' rows would not do: attention's results are rotated too, and a quantized
// matrix cannot reorder its inputs.
MICROKERNEL(rotate_neighbours, Size T, Size H, Size D, const float x[T][H][D], HEAD_NORM, Size R,
            const float cosines[T][R], const float sines[T][R], OUT float y[T][H][D], LET(each, ceil_div(T * H, 512)),
            GRID(workgroup, ceil_div(T * H, each))) {
  FOR_SHARE(row, workgroup, each, T * H) {
    const Size token = row / H, head = row % H;
    float *own = y[token][head], *rotary = own + D - R;
    copy_head(own, x[token][head], D);
    normalize_in_place(own, norm_weight, norm_size, epsilon);
    for (Size at = 0; at < R; at += 16) {
      const f32x16 values = load_16(rotary + at), neighbours = values.s1032547698badcfe;
      store_16(rotary + at, FMA(neighbours, load_16(&sines[token][at]), values * load_16(&cosines[token][at])));
    }
  }
}
