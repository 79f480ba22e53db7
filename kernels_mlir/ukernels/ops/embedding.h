// Reads the tokens' rows of a packed weight, which the output head can therefore share.
#pragma once
#include "shared/decode.h"

MICROKERNEL(embed, Size T, const int64_t tokens[T], WEIGHT(w), Size H, float multiplier, OUT float x[T][H],
            GRID(part, ceil_div(H, 8 * GROUP)), GRID(token, T)) {
  const Size row = clamped(tokens[token], w_panels * PANEL - 1);
  const PackedPanel panel = open_panel(w_layout, w_codes[0][row / PANEL], w_steps, w_scales[0][row / PANEL], w_fields);
  FOR_SHARE(group, part, 8, ceil_div(H, GROUP)) {
    float values[GROUP][1];
    decode_group(panel, group, row % PANEL, 1, values);
    store_32_within(&x[token][group * GROUP], H - group * GROUP, load_32(*values) * multiplier);
  }
}
