// The integer tile on smmla, which multiplies 2 rows by 2 outputs over 8 inputs: twice an sdot's work.
#pragma once
#include <arm_neon.h>

#include "shared/groups.h"

// Two quads of four outputs become eight inputs of the first two outputs, and of the other two.
INLINE Group arranged_for_tiles(Group group) {
  UNROLL for (int q = 0; q < QUADS; q += 2) {
    const u32v first = group.quads[q], second = group.quads[q + 1];
    group.quads[q] = __builtin_shufflevector(first, second, 0, 4, 1, 5);
    group.quads[q + 1] = __builtin_shufflevector(first, second, 2, 6, 3, 7);
  }
  return group;
}

INLINE i32v first_halves(i32v a, i32v b) { return __builtin_shufflevector(a, b, 0, 1, 4, 5); }
INLINE i32v second_halves(i32v a, i32v b) { return __builtin_shufflevector(a, b, 2, 3, 6, 7); }

_Static_assert(INTEGER_ROWS % 2 == 0, "a last odd row is paired with itself, and fills two rows of `dot`");

INLINE void span_dots(const Kind kind, const int rows, const Unpacked* w, const Int8Group* const* x, int span,
                      i32v dot[][VECTORS]) {
  // Until the end, dot[r] holds the first two outputs of rows r and r + 1, and dot[r + 1] the others.
  Inputs inputs[INTEGER_ROWS];
  UNROLL for (int r = 0; r < rows; r += 2) {
    const Int8Group* partner = x[min(r + 1, rows - 1)];
    inputs[r] = load_inputs(x[r]), inputs[r + 1] = load_inputs(partner);
    const i32v start = first_halves(dot_start(kind, x[r], span), dot_start(kind, partner, span));
    UNROLL for (int v = 0; v < VECTORS; ++v)
      dot[r][v] = dot[r + 1][v] = start;
  }
  UNROLL for (int q = span * kind.span / 4; q < (span + 1) * kind.span / 4; q += 2) {
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      UNROLL for (int i = 0; i < 2; ++i) {
        const int8x16_t weights = (int8x16_t)stored_quad(w, q + i, v * LANES);
        UNROLL for (int r = 0; r < rows; r += 2) {
          const i32v upper = inputs[r].spans[q / LANES], lower = inputs[r + 1].spans[q / LANES];
          const i32v pair = q % LANES ? second_halves(upper, lower) : first_halves(upper, lower);
          dot[r + i][v] = (i32v)vmmlaq_s32((int32x4_t)dot[r + i][v], (int8x16_t)pair, weights);
          IN_ORDER(dot[r + i][v]);
        }
      }
    }
  }
  UNROLL for (int r = 0; r < rows; r += 2) {
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      const i32v left = dot[r][v], right = dot[r + 1][v];
      dot[r][v] = first_halves(left, right), dot[r + 1][v] = second_halves(left, right);
    }
  }
}
