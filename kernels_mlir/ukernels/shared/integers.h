// Integer weights times int8 activations, added to `out`.
#pragma once
#include "shared/groups.h"

enum { CHUNK_GROUPS = 16 };  // Unpacked, they and the totals stay in the first-level cache.

#ifndef INPUTS_IN_REGISTERS
typedef const int32_t* Inputs;
INLINE Inputs load_inputs(const Int8Group* x) { return x->codes; }
INLINE i32v input_quad(Inputs x, int quad) { return x[quad]; }
#endif

INLINE void add_group(const Kind kind, const int rows, const Group* w, const Int8Group* const* x, int64_t g,
                      float* out) {
  const Int8Group* row[STREAM_ROWS];
  Inputs inputs[STREAM_ROWS];
  UNROLL for (int r = 0; r < rows; ++r)
    inputs[r] = load_inputs(row[r] = x[r] + g);
  f32v total[STREAM_ROWS][STREAM_VECTORS];
  UNROLL for (int span = 0; span < GROUP / kind.span; ++span) {
    i32v dot[STREAM_ROWS][STREAM_VECTORS];
    UNROLL for (int r = 0; r < rows; ++r) {
      UNROLL for (int v = 0; v < STREAM_VECTORS; ++v)
        dot[r][v] = dot_start(kind, row[r], span);
    }
    UNROLL for (int q = span * kind.span / 4; q < (span + 1) * kind.span / 4; ++q) {
      UNROLL for (int r = 0; r < rows; ++r) {
        const i32v quad = input_quad(inputs[r], q);
        UNROLL for (int v = 0; v < STREAM_VECTORS; ++v) {
          dot[r][v] = dot_add(kind.bits, dot[r][v], w[v].quads[q], quad);
          IN_ORDER(dot[r][v]);
        }
      }
    }
    UNROLL for (int r = 0; r < rows; ++r) {
      const float scale = row[r]->scale;
      const f32v sum = span_sum(kind, row[r], span);
      UNROLL for (int v = 0; v < STREAM_VECTORS; ++v) {
        float* home = out + r * COLUMNS + v * LANES;
        total[r][v] = add_span(kind, span ? total[r][v] : load(home), dot_end(kind.bits, dot[r][v]), w[v].scales, span,
                               scale, sum);
        if ((span + 1) * kind.span == GROUP) store(home, total[r][v]);
      }
    }
  }
}

INLINE void add_group_to_rows(const Kind kind, const Group* group, const Int8Group* const* starts, int64_t rows,
                              int64_t g, float* sums) {
  int64_t r = 0;
  ROLLED for (; STREAM_ROWS > 1 && r + STREAM_ROWS <= rows; r += STREAM_ROWS) {
    add_group(kind, STREAM_ROWS, group, starts + r, g, sums + r * COLUMNS);
  }
  if (STREAM_ROWS > 2 && r + 2 <= rows) {
    add_group(kind, 2, group, starts + r, g, sums + r * COLUMNS);
    r += 2;
  }
  ROLLED for (; r < rows; ++r)
    add_group(kind, 1, group, starts + r, g, sums + r * COLUMNS);
}

// A panel at a time keeps the weights one steady forward stream, which memory serves best. Each group
// stays in registers while it meets all rows.
INLINE void stream_integers(const Layout layout, Panels both, Rows x, int64_t rows, float* out) {
  const int64_t groups = both.steps / layout.bits;
  const Int8Group* starts[MOST_STREAMED_ROWS];
  ROLLED for (int64_t r = 0; r < rows; ++r)
    starts[r] = row_start(x, r);
  ROLLED for (int panel = 0; panel < COLUMNS; panel += PANEL) {
    Panels w = from_column(both, panel);
    ROLLED for (int64_t g = 0; g < groups; ++g, advance(layout, &w, 1)) {
      UNROLL for (int column = 0; column < PANEL; column += STREAM_VECTORS * LANES) {
        Group group[STREAM_VECTORS];
        UNROLL for (int v = 0; v < STREAM_VECTORS; ++v)
          group[v] = read_group(layout, w, column + v * LANES);
        add_group_to_rows(kind_of(layout), group, starts, rows, g, out + panel + column);
      }
    }
  }
}

#ifdef __ARM_FEATURE_MATMUL_INT8
#include "i8mm/tiles.h"
#else
INLINE Group arranged_for_tiles(Group group) { return group; }

INLINE void span_dots(const Kind kind, const int rows, const Unpacked* w, const Int8Group* const* x, int span,
                      i32v dot[][VECTORS]) {
  Inputs inputs[INTEGER_ROWS];
  UNROLL for (int r = 0; r < rows; ++r) {
    inputs[r] = load_inputs(x[r]);
    UNROLL for (int v = 0; v < VECTORS; ++v)
      dot[r][v] = dot_start(kind, x[r], span);
  }
  UNROLL for (int q = span * kind.span / 4; q < (span + 1) * kind.span / 4; ++q) {
    u32v weights[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; ++v)
      weights[v] = stored_quad(w, q, v * LANES);
    UNROLL for (int r = 0; r < rows; ++r) {
      const i32v quad = input_quad(inputs[r], q);
      UNROLL for (int v = 0; v < VECTORS; ++v) {
        dot[r][v] = dot_add(kind.bits, dot[r][v], weights[v], quad);
        IN_ORDER(dot[r][v]);
      }
    }
  }
}
#endif

INLINE void integer_tile(const Kind kind, const int rows, const Unpacked* w, int64_t groups, Rows x, Ahead* ahead,
                         float* out) {
  const Int8Group* first[INTEGER_ROWS];
  UNROLL for (int r = 0; r < rows; ++r)
    first[r] = row_start(x, r);
  ROLLED for (int64_t g = 0; g < groups; ++g, w += TILE_PANELS) {
    fetch_ahead(ahead, TILE_PANELS, 2 * CACHE_LINE);
    const Int8Group* row[INTEGER_ROWS];
    UNROLL for (int r = 0; r < rows; ++r)
      row[r] = first[r] + g;
    UNROLL for (int span = 0; span < GROUP / kind.span; ++span) {
      i32v dot[INTEGER_ROWS][VECTORS];
      span_dots(kind, rows, w, row, span, dot);
      f32v scales[VECTORS][MOST_SCALES];
      UNROLL for (int v = 0; v < VECTORS; ++v)
        stored_scales(w, v * LANES, scales[v]);
      // The totals change only once per span, so they leave the registers to the dot products.
      UNROLL for (int r = 0; r < rows; ++r) {
        const float scale = row[r]->scale;
        const f32v sum = span_sum(kind, row[r], span);
        UNROLL for (int v = 0; v < VECTORS; ++v) {
          float* home = out + r * COLUMNS + v * LANES;
          store(home, add_span(kind, load(home), dot_end(kind.bits, dot[r][v]), scales[v], span, scale, sum));
        }
      }
    }
  }
}

INLINE void chunk_times_rows(const Kind kind, const Unpacked* w, int64_t groups, Rows x, int64_t rows, Ahead ahead,
                             float* out) {
  for (int64_t first = 0; first < rows; first += INTEGER_ROWS) {
    WITH_CONSTANT(n, min(rows - first, INTEGER_ROWS), INTEGER_ROWS,
                  integer_tile(kind, n, w, groups, from_row(x, first), &ahead, out + first * COLUMNS));
  }
}

// The generated tables define EACH_KIND(X), which gives X the fields of each kind that a layout has.
typedef void Tiles(const Unpacked* w, int64_t groups, Rows x, int64_t rows, Ahead ahead, float* out);
#define DEFINE_TILES(bits, span, has_minimum)                                                                \
  static void tiles_##bits##_##span##_##has_minimum(const Unpacked* w, int64_t groups, Rows x, int64_t rows, \
                                                    Ahead ahead, float* out) {                               \
    chunk_times_rows((Kind){bits, span, has_minimum}, w, groups, x, rows, ahead, out);                       \
  }
EACH_KIND(DEFINE_TILES)

INLINE Tiles* tiles_of_kind(const Kind kind) {
#define CHOOSE_TILES(b, s, m) \
  if (kind.bits == b && kind.span == s && kind.has_minimum == m) return tiles_##b##_##s##_##m;
  EACH_KIND(CHOOSE_TILES)
  __builtin_unreachable();
}

// Each chunk is unpacked once, and all tiles read it from there.
INLINE void tile_integers(const Layout layout, Panels both, Rows x, int64_t rows, float* out) {
  const int64_t groups = both.steps / layout.bits, tiles = (rows + INTEGER_ROWS - 1) / INTEGER_ROWS;
  for (int tile = 0; tile < COLUMNS; tile += TILE_COLUMNS) {
    Panels w = from_column(both, tile);
    for (int64_t first = 0; first < groups; first += CHUNK_GROUPS) {
      const int64_t count = min(groups - first, CHUNK_GROUPS);
      Unpacked chunk[CHUNK_GROUPS][TILE_PANELS];
      ROLLED for (int64_t g = 0; g < count; ++g, advance(layout, &w, 1)) {
        UNROLL for (int column = 0; column < TILE_COLUMNS; column += LANES) {
          store_group(kind_of(layout), arranged_for_tiles(read_group(layout, w, column)), chunk[g], column);
        }
      }
      Tiles* multiply_chunk = tiles_of_kind(kind_of(layout));
      const Rows inputs = from_word(x, first * sizeof(Int8Group) / 4);
      const Ahead ahead = next_chunk(w, first + count == groups, TILE_PANELS, layout.bits * CACHE_LINE, tiles);
      OUTLINE multiply_chunk(chunk[0], count, inputs, rows, ahead, out + tile);
    }
  }
}

INLINE void multiply_integers(const Layout layout, Panels w, Rows x, int64_t rows, float* out) {
  if (!ALWAYS_STREAMS && rows > MOST_STREAMED_ROWS) return tile_integers(layout, w, x, rows, out);
  // More rows at once would each miss the first-level TLB.
  ROLLED for (int64_t first = 0; first < rows; first += MOST_STREAMED_ROWS) {
    stream_integers(layout, w, from_row(x, first), min(rows - first, MOST_STREAMED_ROWS), out + first * COLUMNS);
  }
}
