// What a matmul is given: two adjacent panels of a packed weight, and encoded rows of activations.
#pragma once
#include "shared/vector.h"

enum {
  PANEL = 16,
  COLUMNS = 2 * PANEL,
  GROUP = 32,  // Inputs that share an activation scale. A weight's scale covers one or more groups.
  QUADS = GROUP / 4,
  TILE_COLUMNS = VECTORS * LANES,
  TILE_PANELS = TILE_COLUMNS / PANEL,
  PREFETCH_BYTES = 2048,
};

// A row of layouts.toml, always known at compile time. The compiler driver defines EACH_LAYOUT(X),
// which gives X each layout's name and initializer.
typedef struct {
  int id, bits, level_bits, multipliers, leading_fields;
  enum { NONE, INTEGER, F8E4M3FN, BF16, F16, F32 } element, scale;
  enum { NO_MINIMUM, MINIMUM_VALUE, MINIMUM_ZERO } minimum;
  int8_t has_levels, levels[16];
} Layout;

#define DEFINE_LAYOUT(name, ...) static const Layout layout_##name = {__VA_ARGS__};
EACH_LAYOUT(DEFINE_LAYOUT)

// A place in a weight, which moves along its inputs.
typedef struct {
  const uint32_t* codes;   // [panel][steps][PANEL]
  const uint16_t* scales;  // [panel][fields][PANEL]
  int64_t steps, fields;
  int64_t groups_per_scale, groups_into_scale;
} Panels;

typedef struct {
  const int32_t* words;    // [rows of the input][stride]
  const int32_t* sources;  // The input row of each output row.
  int64_t stride;
} Rows;

// Where a vector of columns starts, in an array that holds `depth` entries per column.
INLINE int64_t column_start(int column, int64_t depth) {
  return column / PANEL * PANEL * depth + column % PANEL;
}

INLINE Panels from_column(Panels w, int column) {
  w.codes += column_start(column, w.steps);
  w.scales += column_start(column, w.fields);
  return w;
}

// `groups` must not reach past the end of the scale.
INLINE void advance(const Layout layout, Panels* w, int64_t groups) {
  w->codes += groups * layout.bits * PANEL;
  if ((w->groups_into_scale += groups) < w->groups_per_scale) return;
  w->scales += (layout.leading_fields + (layout.multipliers ? w->groups_per_scale : 0)) * PANEL;
  w->groups_into_scale = 0;
}

INLINE u32v load_codes(Panels w, int64_t step, int column) {
  const uint32_t* at = w.codes + step * PANEL + column_start(column, w.steps);
  if (column % PANEL == 0) prefetch((const char*)at + PREFETCH_BYTES, CACHE_LINE);
  return *(const u32v*)at;
}

INLINE u16v load_field(Panels w, int64_t field, int column) {
  const uint16_t* at = w.scales + field * PANEL + column_start(column, w.fields);
  if (column % PANEL == 0) prefetch((const char*)at + PREFETCH_BYTES / 4, CACHE_LINE);
  return *(const u16v*)at;
}

INLINE const void* row_start(Rows x, int64_t row) { return x.words + x.sources[row] * x.stride; }
INLINE Rows from_row(Rows x, int64_t row) { return (Rows){x.words, x.sources + row, x.stride}; }
INLINE Rows from_word(Rows x, int64_t word) { return (Rows){x.words + word, x.sources, x.stride}; }
