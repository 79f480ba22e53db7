// out[rows, 32] = x[rows, K] * w[32, K]^T, for two adjacent panels of a packed weight.
//
// A lane owns one output and adds up its inputs in order, so a row's bits do not depend on the tile
// that it lands in. An ISA supplies the tiles' sizes and the integer dot products.
#pragma once
#include "shared/floats.h"
#include "shared/shared_loops.h"
#include "shared/superblocks.h"

INLINE void multiply(const Layout* own, Unpack* unpack, Expand* expand, Panels w, Rows x, int64_t rows, float* out) {
  const Layout layout = *own;
  if (layout.scale) {
    const int64_t groups = w.steps / layout.bits;
    w.groups_per_scale = groups * layout.leading_fields / (w.fields - groups * layout.extra_bytes / 2);
  }
  ROLLED for (int64_t at = 0; at < rows * COLUMNS; at += LANES)
    store(out + at, 0);
  if (layout.shares_loops) {
    Tiles* tiles = tiles_of_kind(kind_of(layout));
    OUTLINE multiply_in_shared_loops(own, unpack, tiles, expand, &w, &x, rows, out);
    return;
  }
#ifdef __AMX_TILE__
  if (suits_tiles(layout, rows)) return multiply_on_tiles(layout, w, x, rows, out);
#endif
  if (layout.is_rotated) return multiply_superblocks(layout, w, x, rows, out);
  if (layout.element == INTEGER) return multiply_integers(layout, w, x, rows, out);
  multiply_floats(layout, w, x, rows, out);
}

#ifdef __AMX_TILE__
#define EXPAND_PANEL(layout) expand_panel(layout, *w, tile)
#else
#define EXPAND_PANEL(layout) (void)0
#endif

// Passing the structs by value would copy them with wider loads than their stores, which then wait for all
// earlier ones.
#define DEFINE_MULTIPLY(name, ...)                                                                              \
  static void unpack_##name(const Panels* w, int64_t groups, Unpacked* chunk, const Int8Group* x, float* out) { \
    if (layout_##name.shares_loops) unpack_panel(layout_##name, w, groups, chunk, x, out);                      \
  }                                                                                                             \
  static void expand_##name(const Panels* w, uint32_t* tile) {                                                  \
    if (layout_##name.shares_loops) EXPAND_PANEL(layout_##name);                                                \
  }                                                                                                             \
  static void multiply_by_##name(const Panels* w, const Rows* x, int64_t rows, float* out) {                    \
    const Panels start = {w->codes, w->scales, w->steps, w->fields, w->depth, w->end};                          \
    multiply(&layout_##name, unpack_##name, expand_##name, start, *x, rows, out);                               \
  }
EACH_LAYOUT(DEFINE_MULTIPLY)

// `possible` is a constant with a bit for each layout that the module can meet, so that the others' code is
// dropped.
INLINE void multiply_panels(Size layout, Size possible, Panels w, Rows x, Size rows, float* out) {
#define CALL_MULTIPLY(name, ...)                                                \
  if (rows && possible >> layout_##name.id & 1 && layout == layout_##name.id) { \
    OUTLINE return multiply_by_##name(&w, &x, rows, out);                       \
  }
  EACH_LAYOUT(CALL_MULTIPLY)
}
