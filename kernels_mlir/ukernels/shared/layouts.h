// The rows of layouts.toml, and the parameters by which a microkernel takes a packed weight.
#pragma once
#include "generated_tables.h"
#include "shared/vector.h"

#define PANEL 16  // Outputs that are packed side by side.
#define GROUP 32  // Inputs that share an activation scale. A weight's scale covers one or more groups.

// The parameters of the weight `w`, which is a stack of matrices.
#define WEIGHT(w)                                                          \
  Size w##_experts, Size w##_panels, Size w##_steps, Size w##_fields,      \
      const uint32_t w##_codes[w##_experts][w##_panels][w##_steps][PANEL], \
      const uint16_t w##_scales[w##_experts][w##_panels][w##_fields][PANEL], Size w##_layout

// Returns the place of a pair of panels in a stack. With several `shards`, the stack holds each shard's pairs of all
// experts together, so that they fill whole huge pages on its node. ktiree/weights/placement.py arranges it so.
INLINE Size place_in_stack(Size experts, uint64_t pairs, Size shards, Size expert, Size pair) {
  if (shards <= 1) return expert * pairs + pair;
  const uint64_t shard = ((pair + 1) * shards - 1) / pairs, first = pairs * shard / shards;
  return first * experts + expert * (pairs * (shard + 1) / shards - first) + pair - first;
}

// Writes the next group of a panel as one of AMX's tiles.
struct Panels;
typedef void Expand(const struct Panels* w, uint32_t* tile);

// The generated tables define EACH_LAYOUT(X), which gives X each layout's name and initializer.
typedef struct {
  int id, bits, level_bits, span, offset, multipliers, multiplier_bits, divisor, leading_fields, extra_bytes;
  enum { NONE, INTEGER, F8E4M3FN, BF16, F16, F32 } element, scale;
  enum { NO_MINIMUM, MINIMUM_VALUE, MINIMUM_ZERO, MINIMUM_SCALE } minimum;
  enum { TIMES_SIGNED, TIMES_UNSIGNED, TIMES_ODD, TIMES_SIGNED_ODD, TIMES_E4M3, TIMES_LEVEL } multiplier;
  int8_t is_rotated, shares_loops, is_trellis;
  int entry, index_bits, low_index_bits, signs, level_shift, high_bits_at, shared_bits_at;
  const int8_t* levels;  // At least 16, or null.
  const uint32_t* entry_words;
  const uint8_t* entry_planes;
  Expand* expand;  // Only in the shared loops.
} Layout;

#define DEFINE_LAYOUT(name, ...) static const Layout layout_##name = {__VA_ARGS__};
EACH_LAYOUT(DEFINE_LAYOUT)
