// out[rows, 32] = x[rows, K] * w[32, K]^T, for two adjacent panels of a packed weight.
//
// A lane owns one output and adds up its inputs in order, so a row's bits do not depend on the tile
// that it lands in. An ISA supplies the tile heights and the integer dot products; the compiler
// driver defines LAYOUT_* from layouts.toml.
#pragma once
#include "shared/vector.h"

enum {
  PANEL = 16,
  COLUMNS = 2 * PANEL,
  GROUP = 32,
  VECTORS = 2,            // Per tile row: a panel of 8-lane vectors, or both panels of 16-lane ones.
  WORKING_REGISTERS = 9,  // What an integer tile needs besides its sums.
  PREFETCH_BYTES = 2048,
};

// 32 activations as tuned/encode.mlir writes them for integer weights.
typedef struct {
  int32_t codes[GROUP / 4];
  float scale;
  int32_t offset;  // -8 * the sum of the codes
} Int8Group;

typedef struct {
  const uint32_t* codes;   // [panel][steps][PANEL]
  const uint16_t* scales;  // [panel][scale_count][PANEL]
  int64_t steps, scale_count;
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

INLINE const void* row_start(Rows x, int row) { return x.words + x.sources[row] * x.stride; }

INLINE u32v load_codes(const uint32_t* codes, Panels w, int vector) {
  const uint32_t* at = codes + column_start(vector * LANES, w.steps);
  if (vector * LANES % PANEL == 0) prefetch((const char*)at + PREFETCH_BYTES, CACHE_LINE);
  return *(const u32v*)at;
}

INLINE f32v load_scales(const uint16_t* scales, Panels w, int vector) {
  const uint16_t* at = scales + column_start(vector * LANES, w.scale_count);
  if (vector * LANES % PANEL == 0) prefetch((const char*)at + PREFETCH_BYTES / 4, CACHE_LINE);
  return widen_bf16(*(const u16v*)at);
}

INLINE void store_tile(const int rows, const int vectors, f32v total[][VECTORS], float* out) {
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) store(out + r * COLUMNS + v * LANES, total[r][v]);
  }
}

INLINE void integer_tile(const int bits, const int rows, const int vectors, Panels w, Rows x, float* out) {
  const int steps_per_group = bits, quads_per_step = 8 / bits;
  const int64_t groups = w.steps / steps_per_group, groups_per_scale = groups / w.scale_count;
  const Int8Group* row[INTEGER_ROWS];
  UNROLL for (int r = 0; r < rows; ++r) row[r] = row_start(x, r);
  // The float totals change only once per group, so they give way when registers are short. Left to
  // itself, LLVM spills them to unaligned slots.
  const int in_memory = 2 * rows * vectors + WORKING_REGISTERS > REGISTERS;
  f32v total[INTEGER_ROWS][VECTORS] = {};
  if (in_memory) store_tile(rows, vectors, total, out);

  const uint32_t* codes = w.codes;
  const uint16_t* scales = w.scales;
  for (int64_t g = 0, scale_end = groups_per_scale; g < groups; ++g) {
    i32v dot[INTEGER_ROWS][VECTORS];
    UNROLL for (int r = 0; r < rows; ++r) {
      UNROLL for (int v = 0; v < vectors; ++v) {
        dot[r][v] = bits == 4 ? int4_start(row[r][g].offset) : int8_start(row[r][g].offset);
      }
    }
    UNROLL for (int step = 0; step < steps_per_group; ++step, codes += PANEL) {
      u32v word[VECTORS];
      UNROLL for (int v = 0; v < vectors; ++v) word[v] = load_codes(codes, w, v);
      UNROLL for (int quad = 0; quad < quads_per_step; ++quad) {
        UNROLL for (int r = 0; r < rows; ++r) {
          const i32v inputs = row[r][g].codes[step * quads_per_step + quad];
          UNROLL for (int v = 0; v < vectors; ++v) {
            dot[r][v] = bits == 4 ? int4_add(dot[r][v], word[v] >> 4 * quad & 0x0F0F0F0Fu, inputs)
                                  : int8_add(dot[r][v], word[v], inputs);
            IN_ORDER(dot[r][v]);
          }
        }
      }
    }
    f32v scale[VECTORS];
    UNROLL for (int v = 0; v < vectors; ++v) scale[v] = load_scales(scales, w, v);
    UNROLL for (int r = 0; r < rows; ++r) {
      const float row_scale = row[r][g].scale;
      const int32_t offset = row[r][g].offset;
      UNROLL for (int v = 0; v < vectors; ++v) {
        const i32v exact = bits == 4 ? int4_finish(dot[r][v], offset) : dot[r][v];
        float* home = out + r * COLUMNS + v * LANES;
        const f32v before = in_memory ? load(home) : total[r][v];
        total[r][v] = multiply_add(__builtin_convertvector(exact, f32v), scale[v] * row_scale, before);
        if (in_memory) store(home, total[r][v]);
      }
    }
    if (g + 1 == scale_end) scales += PANEL, scale_end += groups_per_scale;
  }
  if (!in_memory) store_tile(rows, vectors, total, out);
}

// A word of a float layout is multiplied in this many parts, each by 32 bits of the input row.
INLINE int float_parts(const int layout) {
#ifdef BF16_ADD
  if (layout == LAYOUT_BF16) return 1;
#endif
  return layout == LAYOUT_F32 ? 1 : 2;
}

INLINE f32v float_add(const int layout, f32v sum, u32v word, int part, u32v x) {
#ifdef BF16_ADD
  if (layout == LAYOUT_BF16) return BF16_ADD(sum, word, x);
#endif
  f32v weights = as_floats(word);
  if (layout == LAYOUT_BF16) weights = as_floats(part ? word & 0xFFFF0000u : word << 16);
  if (layout == LAYOUT_F16) weights = widen_f16(__builtin_convertvector(word >> 16 * part, u16v));
  return multiply_add(weights, as_floats(x), sum);
}

INLINE void float_tile(const int layout, const int rows, const int vectors, Panels w, Rows x, float* out) {
  const int parts = float_parts(layout);
  const uint32_t* row[FLOAT_ROWS];
  f32v total[FLOAT_ROWS][VECTORS] = {};
  UNROLL for (int r = 0; r < rows; ++r) row[r] = row_start(x, r);
  for (int64_t step = 0; step < w.steps; ++step) {
    u32v word[VECTORS];
    UNROLL for (int v = 0; v < vectors; ++v) word[v] = load_codes(w.codes + step * PANEL, w, v);
    UNROLL for (int part = 0; part < parts; ++part) {
      UNROLL for (int r = 0; r < rows; ++r) {
        const u32v inputs = row[r][step * parts + part];
        UNROLL for (int v = 0; v < vectors; ++v) {
          total[r][v] = float_add(layout, total[r][v], word[v], part, inputs);
          IN_ORDER(total[r][v]);
        }
      }
    }
  }
  store_tile(rows, vectors, total, out);
}

INLINE void tile(const int layout, const int rows, const int vectors, Panels w, Rows x, int column,
                 float* out) {
  w.codes += column_start(column, w.steps);
  w.scales += column_start(column, w.scale_count);
  if (layout == LAYOUT_INT4 || layout == LAYOUT_INT8) {
    integer_tile(layout == LAYOUT_INT4 ? 4 : 8, rows, vectors, w, x, out + column);
  } else {
    float_tile(layout, rows, vectors, w, x, out + column);
  }
}

_Static_assert(INTEGER_ROWS <= FLOAT_ROWS, "all_tiles has a case for each height up to FLOAT_ROWS");

INLINE void all_tiles(const int layout, Panels w, Rows x, int64_t rows, float* out) {
  const int integer = layout == LAYOUT_INT4 || layout == LAYOUT_INT8;
  const int height = integer ? INTEGER_ROWS : FLOAT_ROWS;
  if (rows == 1 && integer) {
    // One token is bound by memory: a panel at a time keeps the weights a single forward stream.
    for (int column = 0; column < COLUMNS; column += PANEL) tile(layout, 1, PANEL / LANES, w, x, column, out);
    return;
  }
  for (int column = 0; column < COLUMNS; column += VECTORS * LANES) {
    for (int64_t first = 0; first < rows; first += height) {
      const Rows part = {x.words, x.sources + first, x.stride};
      WITH_CONSTANT(n, min(rows - first, height), FLOAT_ROWS,
                    if (n <= height) tile(layout, n, VECTORS, w, part, column, out + first * COLUMNS));
    }
  }
}

static void any_layout(int64_t layout, Panels w, Rows x, int64_t rows, float* out) {
  if (layout == LAYOUT_INT4) all_tiles(LAYOUT_INT4, w, x, rows, out);
  if (layout == LAYOUT_INT8) all_tiles(LAYOUT_INT8, w, x, rows, out);
  if (layout == LAYOUT_BF16) all_tiles(LAYOUT_BF16, w, x, rows, out);
  if (layout == LAYOUT_F16) all_tiles(LAYOUT_F16, w, x, rows, out);
  if (layout == LAYOUT_F32) all_tiles(LAYOUT_F32, w, x, rows, out);
}

// IREE passes each buffer as a base pointer and an offset in elements.
int ktiree_matmul(const uint32_t* codes, int64_t codes_at, const uint16_t* scales, int64_t scales_at,
                  const int32_t* x, int64_t x_at, const int32_t* sources, int64_t sources_at, float* out,
                  int64_t out_at, int64_t layout, int64_t steps, int64_t scale_count, int64_t stride,
                  int64_t rows) {
  const Panels w = {codes + codes_at, scales + scales_at, steps, scale_count};
  const Rows input = {x + x_at, sources + sources_at, stride};
  if (rows) OUTLINE
    any_layout(layout, w, input, rows, out + out_at);
  return 0;
}
