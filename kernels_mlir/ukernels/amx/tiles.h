// Two by two AMX tiles: up to 32 rows times both panels, with four products for every four loads.
// The rows of `x` must be consecutive.
#pragma once
#include <immintrin.h>

#include "shared/floats.h"
#include "shared/integers.h"

// By cycle counts, the fewest rows for which tiles beat vectors.
enum { FEWEST_INTEGER_ROWS = 12, FEWEST_FLOAT_ROWS = 5, TILE_HEIGHT = 16 };

// Tile registers are immediates. 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the panels.
#define ZERO_SUMS(two)                     \
  do {                                     \
    _tile_zero(0), _tile_zero(1);          \
    if (two) _tile_zero(2), _tile_zero(3); \
  } while (0)
#define ADD_PRODUCTS(product, two, upper, lower, stride, left, right)           \
  do {                                                                          \
    _tile_loadd(4, upper, stride), _tile_loadd(6, left, CACHE_LINE);            \
    product(0, 4, 6), _tile_loadd(7, right, CACHE_LINE), product(1, 4, 7);      \
    if (two) _tile_loadd(5, lower, stride), product(2, 5, 6), product(3, 5, 7); \
  } while (0)

// The rows of one step. A short last tile starts early, so that nothing past the end is read.
typedef struct {
  int64_t upper, lower;  // The first row of each tile.
  int64_t end;
} Block;

INLINE Block block_from(int64_t first, int64_t rows, int64_t height) {
  return (Block){min(first, rows - height), min(first + height, rows - height),
                 min(first + 2 * height, rows)};
}

// `sums` is [rows from block.upper][COLUMNS].
INLINE void store_sums(Block block, void* sums) {
  uint32_t *upper = sums, *lower = upper + (block.lower - block.upper) * COLUMNS;
  _tile_stored(0, upper, 4 * COLUMNS), _tile_stored(1, upper + PANEL, 4 * COLUMNS);
  if (lower != upper) _tile_stored(2, lower, 4 * COLUMNS), _tile_stored(3, lower + PANEL, 4 * COLUMNS);
}

// `depth` is the bytes of a row that one product takes. Returns the height that shares the rows evenly.
INLINE int64_t configure_tiles(int64_t rows, int depth) {
  const int64_t tiles = (rows + TILE_HEIGHT - 1) / TILE_HEIGHT;
  const uint8_t height = (rows + tiles - 1) / tiles;
  const struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } config = {.palette = 1,
              .row_bytes = {64, 64, 64, 64, depth, depth, 64, 64},
              .rows = {height, height, height, height, height, height, depth / 4, depth / 4}};
  _tile_loadconfig(&config);
  return height;
}

// Each span's exact sums go through memory to be scaled, while the tiles work on the next span.
INLINE void integer_blocks(const Kind kind, const Unpacked* w, int64_t groups, Rows x, int64_t rows,
                           int64_t height, Ahead ahead, float* out) {
  const int per_group = GROUP / kind.span;
  _Alignas(CACHE_LINE) int32_t dots[2][2 * TILE_HEIGHT][COLUMNS];
  for (int64_t first = 0; first < rows; first += 2 * height) {
    const Block block = block_from(first, rows, height);
    const int two = block.lower != block.upper;
    const Int8Group *upper = row_start(x, block.upper), *lower = row_start(x, block.lower);
    ROLLED for (int64_t next = 0; next <= groups * per_group; ++next) {
      if (next < groups * per_group) {
        const int64_t g = next / per_group, quad = next % per_group * kind.span / 4;
        ZERO_SUMS(two);
        ADD_PRODUCTS(_tile_dpbssd, two, upper[g].codes + quad, lower[g].codes + quad, 4 * x.stride,
                     w[2 * g].quads[quad], w[2 * g + 1].quads[quad]);
        store_sums(block, dots[next % 2]);
      }
      if (!next) continue;
      const int64_t g = (next - 1) / per_group, span = (next - 1) % per_group;
      f32v scales[COLUMNS / LANES][2];
      UNROLL for (int v = 0; v < COLUMNS / LANES; ++v) {
        stored_scales(w + 2 * g, v * LANES, scales[v]);
        if (span) scales[v][0] = scales[v][1];
      }
      fetch_ahead(&ahead, 2, 2 * CACHE_LINE);
      const int32_t* words = (const int32_t*)((const Int8Group*)row_start(x, first) + g);
      for (int64_t r = first; r < block.end; ++r, words += x.stride) {
        const float scale = ((const Int8Group*)words)->scale, sum = ((const Int8Group*)words)->sum;
        UNROLL for (int v = 0; v < COLUMNS / LANES; ++v) {
          const i32v dot = *(const i32v*)&dots[(next - 1) % 2][r - block.upper][v * LANES];
          float* home = out + r * COLUMNS + v * LANES;
          store(home, add_span(kind, load(home), dot, scales[v], 0, scale, sum));
        }
      }
    }
  }
}

INLINE void integers_on_amx(const Layout layout, Panels w, Rows x, int64_t rows, float* out) {
  const Kind kind = kind_of(layout);
  const int64_t groups = w.steps / layout.bits, height = configure_tiles(rows, kind.span);
  const int64_t blocks = (rows + 2 * height - 1) / (2 * height);
  for (int64_t first = 0; first < groups; first += CHUNK_GROUPS) {
    const int64_t count = min(groups - first, CHUNK_GROUPS);
    Unpacked chunk[CHUNK_GROUPS][2];
    ROLLED for (int64_t g = 0; g < count; ++g, advance(layout, &w, 1)) {
      UNROLL for (int column = 0; column < COLUMNS; column += LANES) {
        Group group = read_group(layout, w, column);
        // Tiles multiply signed bytes, which spares each sum its offset.
        const int8_t bias = bias_of(kind);
        UNROLL for (int q = 0; q < QUADS; ++q) group.quads[q] = (u32v)((bytes)group.quads[q] - bias);
        store_group(kind, group, chunk[g], column);
      }
    }
    integer_blocks(kind, chunk[0], count, from_word(x, first * sizeof(Int8Group) / 4), rows, height,
                   next_chunk(w, first + count == groups, 2, layout.bits * CACHE_LINE, blocks), out);
  }
}

// The stored bytes of a bf16 panel are its tiles.
INLINE void bf16_blocks(Panels w, Rows x, int64_t rows, int64_t height, const float* scales, float* out) {
  const uint32_t *left = w.codes, *right = from_column(w, PANEL).codes;
  for (int64_t first = 0; first < rows; first += 2 * height) {
    const Block block = block_from(first, rows, height);
    const int two = block.lower != block.upper;
    const uint32_t *upper = row_start(x, block.upper), *lower = row_start(x, block.lower);
    ZERO_SUMS(two);
    ROLLED for (int64_t step = 0; step < w.steps; step += GROUP / 2) {
      if (!scales && !first) {
        prefetch((const char*)(left + step * PANEL) + PREFETCH_BYTES, GROUP / 2 * CACHE_LINE);
        prefetch((const char*)(right + step * PANEL) + PREFETCH_BYTES, GROUP / 2 * CACHE_LINE);
      }
      ADD_PRODUCTS(_tile_dpbf16ps, two, upper + step, lower + step, 4 * x.stride, left + step * PANEL,
                   right + step * PANEL);
    }
    _Alignas(CACHE_LINE) float sums[2 * TILE_HEIGHT][COLUMNS];
    store_sums(block, scales ? sums[0] : out + block.upper * COLUMNS);
    for (int64_t r = first; scales && r < block.end; ++r) {
      UNROLL for (int column = 0; column < COLUMNS; column += LANES) {
        put_sum(out + r * COLUMNS, load(&sums[r - block.upper][column]), scales, column);
      }
    }
  }
}

INLINE void floats_on_amx(const Layout layout, Panels w, Rows x, int64_t rows, float* out) {
  const int64_t height = configure_tiles(rows, CACHE_LINE);
  if (layout.element == BF16) return bf16_blocks(w, x, rows, height, 0, out);
  Span span;
  for (int64_t step = 0; step < w.steps; step += span.steps) {
    const Panels start = w;
    const float* scales = take_span(layout, &span, &w, w.steps - step, COLUMNS);
    UNROLL for (int column = 0; column < COLUMNS; column += PANEL) {
      prefetch(codes_at(w, 0, column), FP8_SPAN_GROUPS * QUADS * CACHE_LINE);
    }
    bf16_blocks(unpack_span(&span, start, COLUMNS), from_word(x, 2 * step), rows, height, scales, out);
  }
}

// Returns 0 if the work is left to the vector tiles.
INLINE int multiply_on_amx(const Layout layout, Panels w, Rows x, int64_t rows, float* out) {
  if (layout.element == INTEGER && rows >= FEWEST_INTEGER_ROWS) {
    integers_on_amx(layout, w, x, rows, out);
  } else if (takes_pairs(layout) && rows >= FEWEST_FLOAT_ROWS) {
    floats_on_amx(layout, w, x, rows, out);
  } else {
    return 0;
  }
  _tile_release();  // Otherwise Linux saves 8 KiB of tiles at every context switch.
  return 1;
}
