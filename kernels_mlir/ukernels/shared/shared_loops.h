// The matmul of layouts that share their loops. All that such a layout has of its own is a function which
// unpacks it, so another one adds little code.
#pragma once
#include "shared/integers.h"
#ifdef __AMX_TILE__
#include "amx/matmul.h"
#endif

// Unpacks groups of a panel into `chunk` or, given a row `x`, adds their products with it to `out`.
typedef void Unpack(const Panels* w, int64_t groups, Unpacked* chunk, const Int8Group* x, float* out);

INLINE void unpack_panel(const Layout layout, const Panels* start, int64_t groups, Unpacked* chunk, const Int8Group* x,
                         float* out) {
  Panels w = {start->codes, start->scales, .end = start->end, .groups_per_scale = start->groups_per_scale,
              .groups_into_scale = start->groups_into_scale};
  ROLLED for (int64_t g = 0; g < groups; ++g, advance(layout, &w, 1)) {
    ROLLED for (int column = 0; column < PANEL; column += STREAM_VECTORS * LANES) {
      Group group[STREAM_VECTORS];
      UNROLL for (int v = 0; v < STREAM_VECTORS; ++v)
        group[v] = read_group(layout, w, column + v * LANES);
      if (x) {
        add_group(kind_of(layout), 1, group, &x, g, out + column);
        continue;
      }
      UNROLL for (int v = 0; v < STREAM_VECTORS; ++v) {
        store_group(kind_of(layout), arranged_for_tiles(group[v]), chunk + g * TILE_PANELS, column + v * LANES);
      }
    }
  }
}

static void multiply_in_shared_loops(const Layout* own, Unpack* unpack, Tiles* tiles, Expand* expand,
                                     const Panels* start, const Rows* x, int64_t rows, float* out) {
  const Layout layout = {.element = INTEGER,
                         .shares_loops = 1,
                         .bits = own->bits,
                         .leading_fields = own->leading_fields,
                         .extra_bytes = own->extra_bytes,
                         .expand = expand};
#ifdef __AMX_TILE__
  if (suits_tiles(layout, rows)) return multiply_on_tiles(layout, *start, *x, rows, out);
#endif
  const int64_t groups = start->steps / layout.bits, tile_count = (rows + INTEGER_ROWS - 1) / INTEGER_ROWS;
  ROLLED for (int column = 0; rows == 1 && column < COLUMNS; column += PANEL) {
    const Panels w = from_column(*start, column);
    const Int8Group* row = row_start(*x, 0);
    OUTLINE unpack(&w, groups, 0, row, out + column);
  }
  ROLLED for (int column = 0; rows > 1 && column < COLUMNS; column += TILE_COLUMNS) {
    Panels w = from_column(*start, column);
    ROLLED for (int64_t first = 0; first < groups; first += CHUNK_GROUPS) {
      const int64_t count = min(groups - first, CHUNK_GROUPS);
      Unpacked chunk[CHUNK_GROUPS][TILE_PANELS];
      ROLLED for (int panel = 0; panel < TILE_PANELS; ++panel) {
        const Panels own_panel = from_column(w, panel * PANEL);
        OUTLINE unpack(&own_panel, count, &chunk[0][panel], 0, 0);
      }
      ROLLED for (int64_t g = 0; g < count; ++g)
        advance(layout, &w, 1);
      const Ahead ahead = next_chunk(w, first + count == groups, TILE_PANELS, layout.bits * CACHE_LINE, tile_count);
      const Rows inputs = from_word(*x, first * sizeof(Int8Group) / 4);
      OUTLINE tiles(chunk[0], count, inputs, rows, ahead, out + column);
    }
  }
}
