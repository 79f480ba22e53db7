// Rotated weights times int8 activations, added to `out`. Both have one scale for 256 inputs, so sums stay
// integers for that long. They are exact, which gives every path the same bits.
#pragma once
#include "shared/groups.h"

enum { SUPERBLOCK_GROUPS = 8, SUPERBLOCK_QUADS = SUPERBLOCK_GROUPS * QUADS, FEW_SUPERBLOCK_ROWS = 4 };

// 256 activations as shared/encode.h writes them.
typedef struct {
  _Alignas(CACHE_LINE) int32_t codes[SUPERBLOCK_QUADS];
  float scale;
  int32_t code_sum;
} Superblock;

INLINE u32v in_both_halves(u32v values) { return values | values << 16; }

// A group's levels as bytes, plus `bias`.
INLINE void read_bytes(const Layout layout, Panels w, int column, const int bias, u32v* quads) {
  u32v word[QUADS];
  UNROLL for (int step = 0; step < layout.bits; ++step)
    word[step] = stream_codes(w, step, column);
  if (layout.bits == 8) {
    UNROLL for (int q = 0; q < QUADS; ++q)
      quads[q] = word[q] ^ bias * 0x01010101u;
    return;
  }
  const u32v both = __builtin_convertvector(load_field(w, 1 + w.groups_into_scale, column), u32v);
  const halves step = (halves)in_both_halves(both & 0xFF);
  const bytes base = (bytes)spread_byte(both ^ bias << 8, 1);
  UNROLL for (int q = 0; q < QUADS; ++q) {
    // No product leaves its byte.
    quads[q] = (u32v)((bytes)((halves)(word[q / 2] >> q % 2 * 4 & 0x0F0F0F0Fu) * step) + base);
  }
}

INLINE f32v superblock_scale(Panels w, int column) { return widen_bf16(load_field(w, 0, column)); }

INLINE void add_superblock(float* home, i32v dot, f32v scale, float x_scale) {
  store(home, multiply_add(to_floats(dot), scale * x_scale, load(home)));
}

// A few rows read one panel front to back, and unpack it in their registers.
INLINE void stream_superblocks(const Layout layout, const int rows, Panels w, Rows x, float* out) {
  const int chains = rows == 1 ? 4 : 2;  // Enough to hide a dot product's latency.
  const Superblock* row[FEW_SUPERBLOCK_ROWS];
  UNROLL for (int r = 0; r < rows; ++r)
    row[r] = row_start(x, r);
  ROLLED for (int64_t at = 0; at < w.steps / layout.bits / SUPERBLOCK_GROUPS; ++at) {
    const Panels start = w;
    ROLLED for (int column = 0; column < PANEL; column += LANES) {
      w = start;
      const f32v scale = superblock_scale(w, column);
      i32v dot[FEW_SUPERBLOCK_ROWS][4] = {};
      ROLLED for (int g = 0; g < SUPERBLOCK_GROUPS; ++g, advance(layout, &w, 1)) {
        u32v quads[QUADS];
        read_bytes(layout, w, column, BYTE_BIAS, quads);
        UNROLL for (int q = 0; q < QUADS; ++q) {
          UNROLL for (int r = 0; r < rows; ++r) {
            dot[r][q % chains] = dot_add(8, dot[r][q % chains], quads[q], row[r][at].codes[g * QUADS + q]);
            IN_ORDER(dot[r][q % chains]);
          }
        }
      }
      UNROLL for (int r = 0; r < rows; ++r) {
        const i32v all = dot[r][0] + dot[r][1] + dot[r][2] + dot[r][3] - BYTE_BIAS * row[r][at].code_sum;
        add_superblock(out + r * COLUMNS + column, all, scale, row[r][at].scale);
      }
    }
  }
}

typedef struct {
  _Alignas(CACHE_LINE) uint32_t quads[SUPERBLOCK_QUADS][TILE_COLUMNS];
  float scales[TILE_COLUMNS];
} UnpackedSuperblock;

INLINE void superblock_tile(const int rows, const UnpackedSuperblock* w, Rows x, Ahead* ahead, float* out) {
  const Superblock* row[INTEGER_ROWS];
  i32v dot[INTEGER_ROWS][VECTORS];
  UNROLL for (int r = 0; r < rows; ++r) {
    row[r] = row_start(x, r);
    UNROLL for (int v = 0; v < VECTORS; ++v)
      dot[r][v] = -BYTE_BIAS * row[r]->code_sum;
  }
  ROLLED for (int first = 0; first < SUPERBLOCK_QUADS; first += 2) {
    fetch_ahead(ahead, TILE_PANELS, 2 * CACHE_LINE);
    UNROLL for (int q = first; q < first + 2; ++q) {
      u32v weights[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; ++v)
        weights[v] = *(const u32v*)&w->quads[q][v * LANES];
      UNROLL for (int r = 0; r < rows; ++r) {
        const i32v quad = row[r]->codes[q];
        UNROLL for (int v = 0; v < VECTORS; ++v) {
          dot[r][v] = dot_add(8, dot[r][v], weights[v], quad);
          IN_ORDER(dot[r][v]);
        }
      }
    }
  }
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      add_superblock(out + r * COLUMNS + v * LANES, dot[r][v], load(w->scales + v * LANES), row[r]->scale);
    }
  }
}

static void superblock_tiles(const UnpackedSuperblock* w, Rows x, int64_t rows, Ahead ahead, float* out) {
  const int64_t tiles = (rows + INTEGER_ROWS - 1) / INTEGER_ROWS;
  for (int64_t tile = 0, first = 0, count; tile < tiles; ++tile, first += count) {
    count = (rows - first) / (tiles - tile);  // A short tile would have too few sums in flight.
    WITH_CONSTANT(n, count, INTEGER_ROWS, superblock_tile(n, w, from_row(x, first), &ahead, out + first * COLUMNS));
  }
}

// More rows share each superblock through the first-level cache.
INLINE void tile_superblocks(const Layout layout, Panels w, Rows x, int64_t rows, float* out) {
  const int64_t count = w.steps / layout.bits / SUPERBLOCK_GROUPS, tiles = (rows + INTEGER_ROWS - 1) / INTEGER_ROWS;
  ROLLED for (int64_t at = 0; at < count; ++at) {
    UnpackedSuperblock unpacked;
    UNROLL for (int column = 0; column < TILE_COLUMNS; column += LANES) {
      store(unpacked.scales + column, superblock_scale(w, column));
    }
    ROLLED for (int g = 0; g < SUPERBLOCK_GROUPS; ++g, advance(layout, &w, 1)) {
      UNROLL for (int column = 0; column < TILE_COLUMNS; column += LANES) {
        u32v quads[QUADS];
        read_bytes(layout, w, column, BYTE_BIAS, quads);
        UNROLL for (int q = 0; q < QUADS; ++q)
          *(u32v*)&unpacked.quads[g * QUADS + q][column] = quads[q];
      }
    }
    const Ahead ahead = next_chunk(w, at + 1 == count, TILE_PANELS, layout.bits * CACHE_LINE / 4, tiles);
    const Rows inputs = from_word(x, at * sizeof(Superblock) / 4);
    OUTLINE superblock_tiles(&unpacked, inputs, rows, ahead, out);
  }
}

INLINE void multiply_superblocks(const Layout layout, Panels w, Rows x, int64_t rows, float* out) {
  ROLLED for (int column = 0; rows <= FEW_SUPERBLOCK_ROWS && column < COLUMNS; column += PANEL) {
    WITH_CONSTANT(n, rows, FEW_SUPERBLOCK_ROWS, stream_superblocks(layout, n, from_column(w, column), x, out + column));
  }
  ROLLED for (int column = 0; rows > FEW_SUPERBLOCK_ROWS && column < COLUMNS; column += TILE_COLUMNS) {
    tile_superblocks(layout, from_column(w, column), x, rows, out + column);
  }
}
