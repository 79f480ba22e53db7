// What a matmul is given: two adjacent panels of a packed weight, and encoded rows of activations.
#pragma once
#include "shared/layouts.h"

enum {
  COLUMNS = 2 * PANEL,
  QUADS = GROUP / 4,
  TILE_COLUMNS = VECTORS * LANES,
  TILE_PANELS = TILE_COLUMNS / PANEL,
  PREFETCH_BYTES = 6144,
  PANEL_VECTORS = PANEL / LANES,
};

// A place in a weight, which moves along its inputs.
typedef struct Panels {
  const uint32_t* codes;   // [panel][steps][PANEL]
  const uint16_t* scales;  // [panel][fields][PANEL]
  int64_t steps, fields;
  int64_t depth;  // The steps to multiply. Only f32 weights may have fewer than they hold.
  uintptr_t end;  // Codes from this address on belong to another worker, and are not prefetched.
  int64_t groups_per_scale, groups_into_scale;
} Panels;

typedef struct {
  const int32_t* words;    // [rows of the input][stride]
  const int32_t* sources;  // The input row of each output row.
  int64_t stride;
} Rows;

// Where a vector of columns starts, in an array that holds `depth` entries per column.
INLINE int64_t column_start(int column, int64_t depth) { return column / PANEL * PANEL * depth + column % PANEL; }

INLINE Panels from_column(Panels w, int column) {
  w.codes += column_start(column, w.steps);
  w.scales += column_start(column, w.fields);
  return w;
}

// `groups` must not reach past the end of the scale.
INLINE void advance(const Layout layout, Panels* w, int64_t groups) {
  w->codes += groups * layout.bits * PANEL;
  if ((w->groups_into_scale += groups) < w->groups_per_scale) return;
  w->scales += (layout.leading_fields + w->groups_per_scale * layout.extra_bytes / 2) * PANEL;
  w->groups_into_scale = 0;
}

INLINE const u32v* codes_at(Panels w, int64_t step, int column) {
  return (const u32v*)(w.codes + step * PANEL + column_start(column, w.steps));
}

// It is the same for the steps of a group, which therefore share the comparison.
INLINE int64_t prefetch_distance(Panels w, int64_t step, int column) {
  return (uintptr_t)codes_at(w, step & -8, column) + PREFETCH_BYTES < w.end ? PREFETCH_BYTES : 0;
}

INLINE u32v stream_codes(Panels w, int64_t step, int column) {
  if (column % PANEL == 0)
    prefetch((const char*)codes_at(w, step, column) + prefetch_distance(w, step, column), CACHE_LINE);
  return *codes_at(w, step, column);
}

INLINE u16v load_field(Panels w, int64_t field, int column) {
  const uint16_t* at = w.scales + field * PANEL + column_start(column, w.fields);
  if (column % PANEL == 0) prefetch((const char*)at + (uint64_t)prefetch_distance(w, 0, column) / 4, CACHE_LINE);
  return *(const u16v*)at;
}

// The codes that follow a chunk. Fetching a little of them with each step of its tiles hides the wait.
typedef struct {
  const char* at;
  int64_t pace, panel_bytes;
} Ahead;

// `w` is past the chunk, and `tiles` will each take one step for every `step_bytes` of a panel. After
// the last chunk of some `panels` come the next as many.
INLINE Ahead next_chunk(Panels w, int is_last, const int panels, int64_t step_bytes, int64_t tiles) {
  const int64_t panel_bytes = w.steps * CACHE_LINE;
  return (Ahead){(const char*)w.codes + is_last * (panels - 1) * panel_bytes, step_bytes / tiles, panel_bytes};
}

INLINE void fetch_ahead(Ahead* ahead, const int panels, const int most_bytes) {
  UNROLL for (int p = 0; p < panels; ++p)
    prefetch(ahead->at + p * ahead->panel_bytes, most_bytes);
  ahead->at += min(ahead->pace, most_bytes);
}

INLINE const void* row_start(Rows x, int64_t row) { return x.words + x.sources[row] * x.stride; }
INLINE Rows from_row(Rows x, int64_t row) { return (Rows){x.words, x.sources + row, x.stride}; }
INLINE Rows from_word(Rows x, int64_t word) { return (Rows){x.words + word, x.sources, x.stride}; }
