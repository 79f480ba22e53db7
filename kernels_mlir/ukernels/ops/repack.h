// Rearranges weights for packing.
#pragma once
#include "shared/layouts.h"
#include "shared/rotation.h"

// Moves the bits of quantized rows into panels, whatever their format. Packed word s of an output is the
// exclusive or, over its moves m, of the output's word sources[s][m], rotated left and masked.
MICROKERNEL(move_bits, Size P, Size W, const uint32_t words[P][W][PANEL], Size S, Size M, const int32_t sources[S][M],
            const uint32_t rotations[S][M], const uint32_t masks[S][M], OUT uint32_t packed[P][S][PANEL],
            GRID(panel, P)) {
  ROLLED for (Size step = 0; step < S; ++step) {
    u32x16 all = 0;
    ROLLED for (Size move = 0; move < M; ++move) {
      const u32x16 word = *(const u32x16*)words[panel][clamped(sources[step][move], W - 1)];
      const uint32_t rotation = rotations[step][move];
      all ^= (word << rotation % 32 | word >> -rotation % 32) & masks[step][move];
    }
    *(u32x16*)packed[panel][step] = all;
  }
}

// Rotates rows of whole groups.
MICROKERNEL(rotate_groups, Size T, Size K, const float x[T][K], OUT float y[T][K], GRID(row, T)) {
  ROLLED for (Size at = 0; at < K; at += GROUP)
    store_32(&y[row][at], rotated(load_32(&x[row][at])));
}
