// Float weights times f32 activations, or times bf16 ones where the ISA defines BF16_ADD.
#pragma once
#include "shared/operands.h"

enum {
  FP8_SPAN_GROUPS = 4,
  FLOAT_SPAN_STEPS = 128,
  WIDENED_ROWS = 24,  // From so many rows on, 16-bit weights are widened once, and not by each tile.
};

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
#ifdef FP8_PAIRS
    return FP8_PAIRS(word, part);
#endif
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

// Without `ahead`, the weights are being streamed from memory.
INLINE void float_tile(const Layout layout, const int rows, const int vectors, Panels w, int64_t steps, Rows x,
                       const float* scales, Ahead* ahead, float* out) {
  const int parts = float_parts(layout);
  const uint32_t* row[FLOAT_ROWS];
  f32v sum[FLOAT_ROWS][VECTORS];
  UNROLL for (int r = 0; r < rows; ++r) {
    row[r] = row_start(x, r);
    UNROLL for (int v = 0; v < vectors; ++v)
      sum[r][v] = scales ? 0 : load(out + r * COLUMNS + v * LANES);
  }
  ROLLED for (int64_t step = 0; step < steps; ++step) {
    if (ahead) fetch_ahead(ahead, TILE_PANELS, CACHE_LINE);
    u32v word[VECTORS];
    UNROLL for (int v = 0; v < vectors; ++v) {
      word[v] = ahead ? *codes_at(w, step, v * LANES) : stream_codes(w, step, v * LANES);
    }
    UNROLL for (int part = 0; part < parts; ++part) {
      UNROLL for (int r = 0; r < rows; ++r) {
        const u32v inputs = row[r][step * parts + part];
        UNROLL for (int v = 0; v < vectors; ++v) {
          sum[r][v] = float_add(layout, sum[r][v], float_part(layout, word[v], part), inputs);
          IN_ORDER(sum[r][v]);
        }
      }
    }
  }
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v)
      put_sum(out + r * COLUMNS, sum[r][v], scales, v * LANES);
  }
}

// The weights that are multiplied at a time. FP8 is scaled after each such span.
typedef struct {
  _Alignas(CACHE_LINE) uint32_t parts[COLUMNS * GROUP * FP8_SPAN_GROUPS];
  float scales[COLUMNS];
  int64_t steps;
} Span;

INLINE f32v fp8_scale(Panels w, int column) {
  const u32v low = __builtin_convertvector(load_field(w, 0, column), u32v);
  const u32v high = __builtin_convertvector(load_field(w, 1, column), u32v);
  return as_floats(high << 16 | low) * 256;
}

// Moves `w` past the span, and returns its scales, if any.
INLINE const float* take_span(const Layout layout, Span* span, Panels* w, int64_t most_steps, const int columns) {
  if (!layout.scale) {
    w->codes += (span->steps = min(most_steps, FLOAT_SPAN_STEPS)) * PANEL;
    return 0;
  }
  UNROLL for (int column = 0; column < columns; column += LANES)
    store(span->scales + column, fp8_scale(*w, column));
  const int64_t groups = min(w->groups_per_scale - w->groups_into_scale, FP8_SPAN_GROUPS);
  span->steps = groups * QUADS;
  advance(layout, w, groups);
  return span->scales;
}

// Lays a span out as f32 or bf16 weights.
INLINE Panels unpack_span(const Layout layout, Span* span, Panels w, const int columns) {
  const int parts = float_parts(layout);
  const int64_t words = span->steps * parts;
  ROLLED for (int64_t step = 0; step < span->steps; ++step) {
    UNROLL for (int column = 0; column < columns; column += LANES) {
      const u32v word = *codes_at(w, step, column);
      uint32_t* at = span->parts + step * parts * PANEL + column_start(column, words);
      UNROLL for (int i = 0; i < parts; ++i)
        *(u32v*)(at + i * PANEL) = float_part(layout, word, i);
    }
  }
  return (Panels){.codes = span->parts, .steps = words};
}

INLINE int few_rows(const Layout layout) { return takes_pairs(layout) ? FLOAT_ROWS : 4; }

// A few rows are bound by memory, which serves one stream best. But FP8 in four parts needs more
// sums in flight than one panel may have.
INLINE void stream_floats(const Layout layout, Span* span, Panels both, Rows x, int64_t rows, float* out) {
  const int vectors = float_parts(layout) == 4 ? VECTORS : PANEL_VECTORS;
  ROLLED for (int column = 0; column < COLUMNS; column += vectors * LANES) {
    Panels w = from_column(both, column);
    for (int64_t step = 0; step < w.depth; step += span->steps) {
      const Panels start = w;
      const float* scales = take_span(layout, span, &w, w.depth - step, vectors * LANES);
      const Rows part = from_word(x, step * float_parts(layout));
      WITH_CONSTANT(n, min(rows, few_rows(layout)), FLOAT_ROWS,
                    float_tile(layout, n, vectors, start, span->steps, part, scales, 0, out + column));
    }
  }
}

INLINE void tile_floats(const Layout layout, const bool unpacks, Span* span, Panels both, Rows x, int64_t rows,
                        float* out) {
  const Layout unpacked = !unpacks ? layout : takes_pairs(layout) ? layout_bf16 : layout_f32;
  const int widening = unpacked.bits / layout.bits;
  const int64_t tiles = (rows + FLOAT_ROWS - 1) / FLOAT_ROWS;
  ROLLED for (int column = 0; column < COLUMNS; column += TILE_COLUMNS) {
    Panels w = from_column(both, column);
    for (int64_t step = 0; step < w.depth; step += span->steps) {
      Panels start = w;
      const int64_t room = sizeof span->parts / 4 / (TILE_COLUMNS * widening);
      const float* scales = take_span(layout, span, &w, min(w.depth - step, room), TILE_COLUMNS);
      if (unpacks) start = unpack_span(layout, span, start, TILE_COLUMNS);
      Ahead ahead = next_chunk(w, step + span->steps == w.depth, TILE_PANELS, CACHE_LINE / widening + tiles - 1, tiles);
      const Rows part = from_word(x, step * float_parts(layout));
      for (int64_t tile = 0, first = 0, count; tile < tiles; ++tile, first += count) {
        count = (rows - first) / (tiles - tile);  // A short tile would have too few sums in flight.
        WITH_CONSTANT(n, count, FLOAT_ROWS,
                      float_tile(unpacked, n, VECTORS, start, span->steps * widening, from_row(part, first), scales,
                                 &ahead, out + first * COLUMNS + column));
      }
    }
  }
}

INLINE void multiply_floats(const Layout layout, Panels w, Rows x, int64_t rows, float* out) {
  Span span;
  if (rows <= few_rows(layout)) return stream_floats(layout, &span, w, x, rows, out);
  if (float_parts(layout) == 2 && !layout.scale && rows >= WIDENED_ROWS)
    return tile_floats(layout, true, &span, w, x, rows, out);
  tile_floats(layout, layout.scale, &span, w, x, rows, out);
}
