// Reads a group of 32 inputs from any integer layout, as bytes and floats.
#pragma once
#include "shared/trellis.h"

enum { MOST_SCALES = 4 };

// 32 activations as shared/encode.h writes them for integer weights.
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
  f32v scales[MOST_SCALES];  // A scale per span, and then any minimum per span.
} Group;

// The same for a panel, in memory.
typedef struct {
  _Alignas(CACHE_LINE) uint32_t quads[QUADS][PANEL];
  float scales[MOST_SCALES][PANEL];
} Unpacked;

INLINE Kind kind_of(const Layout layout) {
  return (Kind){layout.level_bits, layout.span, layout.minimum != NO_MINIMUM};
}

INLINE int scale_count(const Kind kind) { return GROUP / kind.span * (1 + kind.has_minimum); }

// Dot products start from -bias * sum(x). That keeps a sum of 16 levels within 16 bits.
INLINE int bias_of(const Kind kind) {
  if (kind.bits == 8) return BYTE_BIAS;
  return kind.bits == 4 && kind.has_minimum ? 0 : 1 << (kind.bits - 1);
}

// The group's multipliers and so on, from the lowest bit.
INLINE u32v read_extra(const Layout layout, Panels w, int column) {
  const uint64_t byte = w.groups_into_scale * layout.extra_bytes, field = layout.leading_fields + byte / 2;
  u32v extra = __builtin_convertvector(load_field(w, field, column), u32v);
  if (layout.extra_bytes > 2) extra |= __builtin_convertvector(load_field(w, field + 1, column), u32v) << 16;
  return layout.extra_bytes % 2 ? extra >> (uint32_t)(byte % 2 * 8) : extra;
}

INLINE void read_quads(const Layout layout, Panels w, int column, u32v* quads) {
  const int bias = bias_of(kind_of(layout)), low_bits = layout.bits < 4 ? 2 : 4, high_bits = layout.bits - low_bits;
  u32v word[QUADS];
  UNROLL for (int step = 0; step < layout.bits; ++step)
    word[step] = stream_codes(w, step, column);
  if (layout.is_trellis) return generate_levels(layout, word, read_extra(layout, w, column), bias, quads);
  if (layout.entry == 2) return look_up_pairs(layout, word, read_extra(layout, w, column), bias, quads);
  if (layout.index_bits) return look_up_entries(layout, word, read_extra(layout, w, column), bias, quads);
  UNROLL for (int q = 0; q < QUADS; ++q) {
    if (layout.bits == 8) {
      quads[q] = word[q] ^ bias * 0x01010101u;
      continue;
    }
    quads[q] = word[q * low_bits / 8] >> q * low_bits % 8 & ((1 << low_bits) - 1) * 0x01010101u;
    if (high_bits) {
      const u32v high = word[low_bits + q * high_bits / 8];
      const int rise = low_bits - q * high_bits % 8;
      quads[q] |= (rise > 0 ? high << rise : high >> -rise) & ((high_bits * 2 - 1) << low_bits) * 0x01010101u;
    }
    if (layout.offset) quads[q] += (bias - layout.offset) * 0x01010101u;
    if (layout.levels) quads[q] = levels_of(layout.levels, layout.bits, bias, quads[q]);
    if (layout.level_shift) quads[q] = (u32v)((bytes)quads[q] + level_shifts(layout, read_extra(layout, w, column), q));
  }
}

// The group's multiplier of this number. One in E4M3 comes out as 1/256 of its value.
INLINE f32v read_multiplier(const Layout layout, Panels w, int column, const int number) {
  const int width = layout.multiplier_bits, start = number * width, mask = (1 << width) - 1;
  if (width == 8 && layout.extra_bytes == 2) {
    const u16v field = load_field(w, layout.leading_fields + w.groups_into_scale, column);
    if (layout.multiplier == TIMES_E4M3) return widen_f16((number ? field >> 1 : field << 7) & 0x3F80);
    const i32v both = __builtin_convertvector((i16v)field, i32v);
    return to_floats(number ? both >> 8 : (i32v)((u32v)both << 24) >> 24);
  }
  const u32v extra = read_extra(layout, w, column);
  if (layout.multiplier == TIMES_UNSIGNED) return to_floats((i32v)(extra >> start & mask));
  if (layout.multiplier == TIMES_ODD)
    return to_floats((i32v)(((start ? extra >> (start - 1) : extra << 1) & 2 * mask) | 1));
  if (layout.multiplier == TIMES_LEVEL)
    return to_floats((i32v)(levels_of(layout.levels, width, 0, extra >> start & mask) << 24) >> 24);
  const i32v on_top = (i32v)(extra << (32 - start - width));
  return to_floats(layout.multiplier == TIMES_SIGNED ? on_top >> (32 - width) : on_top >> (31 - width) | 1);
}

INLINE void read_scales(const Layout layout, Panels w, int column, f32v* scales) {
  const Kind kind = kind_of(layout);
  const int spans = GROUP / kind.span;
  const u16v bits = load_field(w, 0, column);
  f32v scale = layout.scale == BF16 ? widen_bf16(bits) : widen_f16(bits), minimum = 0;
  if (layout.scale == F32) {
    const u32v upper = __builtin_convertvector(load_field(w, 1, column), u32v) << 16;
    scale = as_floats(upper | __builtin_convertvector(bits, u32v));
  }
  if (layout.minimum) minimum = widen_f16(load_field(w, 1, column));
  if (layout.minimum == MINIMUM_ZERO) minimum *= -scale;
  if (layout.divisor != 1) scale *= (layout.multiplier == TIMES_E4M3 ? 256.0f : 1.0f) / layout.divisor;
  UNROLL for (int span = 0; span < spans; ++span) {
    const int first = (layout.multipliers == GROUP ? 0 : span) * (1 + kind.has_minimum);
    scales[span] = layout.multipliers ? scale * read_multiplier(layout, w, column, first) : scale;
    if (!kind.has_minimum) continue;
    const f32v own = layout.multipliers ? minimum * read_multiplier(layout, w, column, first + 1) : minimum;
    scales[spans + span] = bias_of(kind) ? multiply_add(scales[span], bias_of(kind), own) : own;
  }
}

INLINE Group read_group(const Layout layout, Panels w, int column) {
  Group group;
  read_quads(layout, w, column, group.quads);
  read_scales(layout, w, column, group.scales);
  // The second minimum will meet the whole group's sum. See `span_sum` for the factor.
  if (scale_count(kind_of(layout)) == MOST_SCALES) group.scales[2] = (group.scales[3] - group.scales[2]) * 0.125f;
  return group;
}

INLINE void store_group(const Kind kind, Group group, Unpacked* panels, int column) {
  Unpacked* panel = panels + column / PANEL;
  UNROLL for (int q = 0; q < QUADS; ++q)
    *(u32v*)&panel->quads[q][column % PANEL] = group.quads[q];
  UNROLL for (int i = 0; i < scale_count(kind); ++i)
    store(&panel->scales[i][column % PANEL], group.scales[i]);
}

INLINE u32v stored_quad(const Unpacked* panels, int quad, int column) {
  return *(const u32v*)&panels[column / PANEL].quads[quad][column % PANEL];
}

INLINE void stored_scales(const Unpacked* panels, int column, f32v* scales) {
  UNROLL for (int i = 0; i < MOST_SCALES; ++i)
    scales[i] = load(&panels[column / PANEL].scales[i][column % PANEL]);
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

// What a span's minimum is multiplied by: the group's sum or, for a first half, -8 times that half's.
INLINE f32v span_sum(const Kind kind, const Int8Group* x, int span) {
  if ((span + 1) * kind.span == GROUP) return x->sum;
  return to_floats(dot_end(4, (i32v)x->offset_16)) * x->scale;
}

// Every path ends a span here, which is why they all give the same bits.
INLINE f32v add_span(const Kind kind, f32v total, i32v dot, const f32v* scales, int span, float x_scale, f32v x_sum) {
  total = multiply_add(to_floats(dot), scales[span] * x_scale, total);
  return kind.has_minimum ? multiply_add(scales[GROUP / kind.span + span], x_sum, total) : total;
}
