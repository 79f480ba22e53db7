// The generic target's matmul for the layouts that have no loop of their own in ops/linalg_matmul.mlir.
#pragma once
#include "shared/decode.h"

// y[slot] = x[first_row + slot / routes] * w[experts[slot]]^T, for every padded output.
MICROKERNEL(project_decoded, Size K, const float x[][K], Size routes, Size first_row, Size S, const int64_t experts[S],
            WEIGHT(w), OUT float y[S][w_panels][PANEL], GRID(panel, w_panels), GRID(slot, S)) {
  const Size expert = clamped(experts[slot], w_experts - 1);
  const PackedPanel packed = open_panel(w_layout, w_codes[expert][panel], w_steps, w_scales[expert][panel], w_fields);
  const float* row = x[first_row + slot / routes];
  f32x16 sums = 0;
  ROLLED for (Size first = 0; first < K && expert == experts[slot]; first += GROUP) {
    float values[GROUP][PANEL];
    decode_group(packed, first / GROUP, 0, PANEL, values);
    ROLLED for (Size input = 0; input < min(K - first, GROUP); ++input)
      sums += load_16(values[input]) * row[first + input];
  }
  store_16(y[slot][panel], sums);
}
