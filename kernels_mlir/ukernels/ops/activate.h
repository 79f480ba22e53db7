// The experts' activation, whose arithmetic is in StableHLO.
#pragma once
#include "ktiree.h"

// The parameters of an `Activation` of ktiree/tables/activations.py, and the intermediate size before
// padding.
#define ACTIVATION Size activation, float limit, float alpha, bool gated, Size intermediate, ELEMENTWISE(activate)
// The `Activation` of a microkernel that has those parameters.
#define OWN_ACTIVATION \
  (Activation) { activate, activation, intermediate, limit, alpha, gated }

typedef struct {
  Elementwise* function;
  Size choice, intermediate;
  float limit, alpha;
  bool gated;
} Activation;

// Applies the activation to 16 columns from `column` on. Without a gate, it is applied to `gate` alone.
INLINE f32x16 activated(Activation a, f32x16 gate, f32x16 up, Size column) {
  _Alignas(CACHE_LINE) f32x16 operands[] = {gate, a.gated ? up : 1, a.limit, a.alpha};
  a.function(operands, a.choice);
  // Padding must stay finite, and a user's function need not be so at zero.
  return LANE_NUMBERS < (int32_t)(a.intermediate - column) ? operands[0] : 0;
}

// For an activation that is not fused into a matmul.
MICROKERNEL(activate_rows, Size T, Size I, const float gates[T][I], const float ups[T][I], ACTIVATION,
            OUT float y[T][I], GRID(row, T)) {
  ROLLED for (Size at = 0; at < I; at += 16) {
    const f32x16 gate = load_16_within(&gates[row][at], I - at, 0), up = load_16_within(&ups[row][at], I - at, 0);
    store_16_within(&y[row][at], I - at, activated(OWN_ACTIVATION, gate, up, at));
  }
}
