// Reads a group of 32 inputs from any integer layout, as bytes and floats.
#pragma once
#include "shared/operands.h"

// 32 activations as tiled/encode.mlir writes them for integer weights.
typedef struct {
  int32_t codes[QUADS];
  float scale, sum;           // The sum is of the values that the codes stand for.
  int32_t offset, offset_16;  // -8 * the sum of all codes, and of the first 16, as one lane of `offsets`.
#ifdef __AMX_TILE__
  _Alignas(CACHE_LINE) uint32_t pairs[GROUP / 2];  // The values in bf16.
#endif
} Int8Group;

// All that a tile needs to know of a layout. Layouts of one kind share their tiles.
typedef struct {
  int bits;  // Of a level.
  int span;  // Inputs per scale: the group, or half of it.
  int has_minimum;
} Kind;

// A weight is (byte - bias) * scale + minimum.
typedef struct {
  u32v quads[QUADS];
  f32v scales[2];  // A scale and the minimum, or a scale per span.
} Group;

// The same for a panel, in memory.
typedef struct {
  _Alignas(CACHE_LINE) uint32_t quads[QUADS][PANEL];
  float scales[2][PANEL];
} Unpacked;

INLINE Kind kind_of(const Layout layout) {
  return (Kind){layout.level_bits, layout.multipliers == 16 ? 16 : GROUP, layout.minimum != NO_MINIMUM};
}

// Dot products start from -bias * sum(x). That keeps a sum of 16 levels within 16 bits.
INLINE int bias_of(const Kind kind) {
  if (kind.bits == 8) return BYTE_BIAS;
  return kind.bits == 4 && kind.has_minimum ? 0 : 1 << (kind.bits - 1);
}

INLINE void read_quads(const Layout layout, Panels w, int column, u32v* quads) {
  const int bias = bias_of(kind_of(layout)), high_bits = layout.bits - 4;
  u32v word[QUADS];
  UNROLL for (int step = 0; step < layout.bits; ++step) word[step] = stream_codes(w, step, column);
  UNROLL for (int q = 0; q < QUADS; ++q) {
    if (layout.bits == 8) {
      quads[q] = word[q] ^ bias * 0x01010101u;
      continue;
    }
    quads[q] = word[q / 2] >> q % 2 * 4 & 0x0F0F0F0Fu;
    if (high_bits) {
      const u32v high = word[4 + q * high_bits / 8];
      const int shift = q * high_bits % 8;
      quads[q] |= (shift < 4 ? high << (4 - shift) : high >> (shift - 4)) & (high_bits * 2 - 1) * 0x10101010u;
    }
    if (layout.has_levels) {
      bytes table;
      UNROLL for (int i = 0; i < 4 * LANES; ++i) table[i] = layout.levels[i % 16] + bias;
      quads[q] = look_up(table, quads[q]);
    }
  }
}

INLINE void read_scales(const Layout layout, Panels w, int column, f32v* scales) {
  const u16v bits = load_field(w, 0, column);
  scales[0] = scales[1] = layout.scale == BF16 ? widen_bf16(bits) : widen_f16(bits);
  if (layout.minimum) scales[1] = widen_f16(load_field(w, 1, column));
  if (layout.minimum == MINIMUM_ZERO) scales[1] *= -scales[0];
  if (layout.multipliers) {
    const u16v field = load_field(w, layout.leading_fields + w.groups_into_scale, column);
    const i32v both = __builtin_convertvector((i16v)field, i32v);
    scales[0] *= to_floats((i32v)((u32v)both << 24) >> 24);
    scales[1] *= to_floats(both >> 8);
  }
  const int bias = bias_of(kind_of(layout));
  if (layout.minimum && bias) scales[1] = multiply_add(scales[0], bias, scales[1]);
}

INLINE Group read_group(const Layout layout, Panels w, int column) {
  Group group;
  read_quads(layout, w, column, group.quads);
  read_scales(layout, w, column, group.scales);
  return group;
}

INLINE void store_group(const Kind kind, Group group, Unpacked* panels, int column) {
  Unpacked* panel = panels + column / PANEL;
  UNROLL for (int q = 0; q < QUADS; ++q) * (u32v*)&panel->quads[q][column % PANEL] = group.quads[q];
  store(&panel->scales[0][column % PANEL], group.scales[0]);
  if (kind.has_minimum || kind.span < GROUP) store(&panel->scales[1][column % PANEL], group.scales[1]);
}

INLINE u32v stored_quad(const Unpacked* panels, int quad, int column) {
  return *(const u32v*)&panels[column / PANEL].quads[quad][column % PANEL];
}

INLINE void stored_scales(const Unpacked* panels, int column, f32v* scales) {
  UNROLL for (int i = 0; i < 2; ++i) scales[i] = load(&panels[column / PANEL].scales[i][column % PANEL]);
}

INLINE i32v dot_start(const Kind kind, const Int8Group* x, int span) {
  offsets all = (offsets)(i32v)x->offset, first = (offsets)(i32v)x->offset_16;
  if (bias_of(kind) > 8) {  // LLVM would work on one lane, and then pay for spreading it.
    OPAQUE(all);
    OPAQUE(first);
  }
  all *= (offsets)(bias_of(kind) / 8), first *= (offsets)(bias_of(kind) / 8);
  return (i32v)(kind.span == GROUP ? all : span ? all - first : first);
}

// Every path ends a span here, which is why they all give the same bits.
INLINE f32v add_span(const Kind kind, f32v total, i32v dot, const f32v* scales, int span, float x_scale,
                     float x_sum) {
  total = multiply_add(to_floats(dot), scales[span] * x_scale, total);
  return kind.has_minimum ? multiply_add(scales[1], x_sum, total) : total;
}
