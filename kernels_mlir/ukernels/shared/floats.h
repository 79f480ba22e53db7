// Float weights times f32 activations, or times bf16 ones where the ISA defines BF16_ADD.
#pragma once
#include "shared/operands.h"

enum { FP8_SPAN_GROUPS = 4 };  // FP8 is summed for at most this many groups, and then scaled.

INLINE int takes_pairs(const Layout layout) {
#ifdef BF16_ADD
  return layout.element == BF16 || layout.element == F8E4M3FN;
#else
  return 0;
#endif
}

// A word is multiplied in this many parts, each by 32 bits of the input row.
INLINE int float_parts(const Layout layout) { return (takes_pairs(layout) ? 16 : 32) / layout.bits; }

// Moved down by a bit, E4M3 is an f16 of 1/256 its value, subnormals included.
INLINE u32v widen_fp8(u32v word, int byte) {
  const halves both = (halves)(byte % 2 ? word : word << 8) >> 1 & (int16_t)0xBF80;
  return __builtin_bit_cast(u32v, widen_f16((u16v)(byte / 2 ? both.odd : both.even)));
}

// An f32 or a pair of bf16.
INLINE u32v float_part(const Layout layout, u32v word, int part) {
  if (layout.element == F8E4M3FN) {
    return takes_pairs(layout) ? widen_fp8(word, 2 * part) >> 16 | widen_fp8(word, 2 * part + 1)
                               : widen_fp8(word, part);
  }
  if (float_parts(layout) == 1) return word;
  if (layout.element == BF16) return part ? word & 0xFFFF0000u : word << 16;
  return __builtin_bit_cast(u32v, widen_f16(__builtin_convertvector(word >> 16 * part, u16v)));
}

INLINE f32v float_add(const Layout layout, f32v sum, u32v weights, u32v x) {
#ifdef BF16_ADD
  if (takes_pairs(layout)) return BF16_ADD(sum, weights, x);
#endif
  return multiply_add(as_floats(weights), as_floats(x), sum);
}

// Stores a sum or, given scales, adds their product to what is there.
INLINE void put_sum(float* home, f32v sum, const float* scales, int column) {
  store(home + column, scales ? multiply_add(sum, load(scales + column), load(home + column)) : sum);
}

INLINE void float_tile(const Layout layout, const int rows, Panels w, int64_t steps, Rows x,
                       const float* scales, float* out) {
  const int parts = float_parts(layout);
  const uint32_t* row[FLOAT_ROWS];
  f32v sum[FLOAT_ROWS][VECTORS] = {};
  UNROLL for (int r = 0; r < rows; ++r) row[r] = row_start(x, r);
  for (int64_t step = 0; step < steps; ++step) {
    u32v word[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; ++v) word[v] = load_codes(w, step, v * LANES);
    UNROLL for (int part = 0; part < parts; ++part) {
      UNROLL for (int r = 0; r < rows; ++r) {
        const u32v inputs = row[r][step * parts + part];
        UNROLL for (int v = 0; v < VECTORS; ++v) {
          sum[r][v] = float_add(layout, sum[r][v], float_part(layout, word[v], part), inputs);
          IN_ORDER(sum[r][v]);
        }
      }
    }
  }
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < VECTORS; ++v) put_sum(out + r * COLUMNS, sum[r][v], scales, v * LANES);
  }
}

INLINE void float_tiles(const Layout layout, Panels w, Rows x, int64_t rows, const float* scales,
                        float* out) {
  for (int64_t first = 0; first < rows; first += FLOAT_ROWS) {
    WITH_CONSTANT(n, min(rows - first, FLOAT_ROWS), FLOAT_ROWS,
                  float_tile(layout, n, w, w.steps, from_row(x, first), scales, out + first * COLUMNS));
  }
}

INLINE void multiply_floats(const Layout layout, Panels w, Rows x, int64_t rows, float* out) {
  ROLLED for (int tile = 0; tile < COLUMNS; tile += TILE_COLUMNS) {
    float_tiles(layout, from_column(w, tile), x, rows, 0, out + tile);
  }
}

// The FP8 weights up to the next scale, or as many of them as fit.
typedef struct {
  _Alignas(CACHE_LINE) uint32_t parts[COLUMNS * GROUP * FP8_SPAN_GROUPS];
  float scales[COLUMNS];
  int64_t groups, words;  // The words are those of an input row.
} Span;

INLINE void open_span(Span* span, Panels w, const int columns) {
  span->groups = min(w.groups_per_scale - w.groups_into_scale, FP8_SPAN_GROUPS);
  span->words = span->groups * QUADS * float_parts(layout_fp8);
  UNROLL for (int column = 0; column < columns; column += LANES) {
    const u32v low = __builtin_convertvector(load_field(w, 0, column), u32v);
    const u32v high = __builtin_convertvector(load_field(w, 1, column), u32v);
    store(span->scales + column, as_floats(high << 16 | low) * 256);
  }
}

// Lays the span out as f32 or bf16 weights.
INLINE Panels unpack_span(Span* span, Panels w, const int columns) {
  const int parts = float_parts(layout_fp8);
  const int64_t words = span->words;
  ROLLED for (int64_t step = 0; step < words / parts; ++step) {
    UNROLL for (int column = 0; column < columns; column += LANES) {
      const u32v word = load_codes(w, step, column);
      uint32_t* at = span->parts + step * parts * PANEL + column_start(column, words);
      UNROLL for (int i = 0; i < parts; ++i) * (u32v*)(at + i * PANEL) = float_part(layout_fp8, word, i);
    }
  }
  return (Panels){.codes = span->parts, .steps = words};
}

INLINE void multiply_fp8(Panels both, Rows x, int64_t rows, float* out) {
  ROLLED for (int tile = 0; tile < COLUMNS; tile += TILE_COLUMNS) {
    Panels w = from_column(both, tile);
    Span span;
    for (int64_t word = 0; word < w.steps * float_parts(layout_fp8); word += span.words) {
      open_span(&span, w, TILE_COLUMNS);
      const Rows part = from_word(x, word);
      if (rows <= FEW_ROWS) {
        WITH_CONSTANT(n, rows, FEW_ROWS,
                      float_tile(layout_fp8, n, w, span.groups * QUADS, part, span.scales, out + tile));
      } else {
        float_tiles(takes_pairs(layout_fp8) ? layout_bf16 : layout_f32, unpack_span(&span, w, TILE_COLUMNS),
                    part, rows, span.scales, out + tile);
      }
      advance(layout_fp8, &w, span.groups);
    }
  }
}
