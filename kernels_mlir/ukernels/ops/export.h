// Writes one expert's codes or scales as rows, straight into the memory of tensor-parallel ranks.
#pragma once
#include "ktiree.h"
#include "shared/layouts.h"

// Turns a cache line of each of a panel's outputs into rows. `items` are 32-bit codes, or else 16-bit fields.
INLINE void read_rows(const uint8_t* items, Size count, Size item_bytes, bool has_nibbles, uint8_t rows[][CACHE_LINE]) {
  ROLLED for (Size item = 0; item < count && item_bytes == 2; ++item) {
    UNROLL for (int row = 0; row < PANEL; ++row)
      __builtin_memcpy_inline(&rows[row][2 * item], items + 2 * (item * PANEL + row), 2);
  }
  ROLLED for (Size item = 0; item < count && item_bytes == 4; ++item) {
    u32x16 words = ((const u32x16*)items)[item];
    // Swapping the middle nibbles of each half, and then the middle bytes, turns 04152637 into 01234567.
    UNROLL for (int distance = 4; distance <= 8; distance += 4) {
      const u32x16 differing = (words ^ words >> distance) & has_nibbles * (distance == 4 ? 0x00F000F0 : 0x0000FF00);
      words ^= differing | differing << distance;
    }
    UNROLL for (int row = 0; row < PANEL; ++row)
      __builtin_memcpy_inline(&rows[row][4 * item], (const uint32_t*)&words + row, 4);
  }
}

// The ranks share out either the matrix's `rows`, with `rank_rows` each, or the bytes of each row. A rank gets
// `rank_bytes` of a row, and the next rank's begin `rank_step` bytes later. Python has checked the `addresses`.
MICROKERNEL(export_rows, Size experts, Size panels, Size panel_bytes, const uint8_t stack[experts][panels][panel_bytes],
            Size shards, Size expert, Size item_bytes, bool has_nibbles, Size rows, Size rank_rows, Size rank_bytes,
            Size rank_step, Size ranks, INOUT int64_t addresses[ranks], GRID(panel, ceil_div(rows, PANEL))) {
  const Size pair = place_in_stack(experts, panels / 2, shards, expert, panel / 2);
  const uint8_t* source = **stack + (2 * pair + panel % 2) * panel_bytes;
  const Size first_row = panel * PANEL, height = min(rows - first_row, PANEL);
  ROLLED for (Size part = 0; part < ranks * rank_rows / rows; ++part) {
    uint8_t* targets[PANEL];
    ROLLED for (Size row = 0; row < height; ++row) {
      const Size own = first_row + row;
      targets[row] = (uint8_t*)addresses[own / rank_rows + part] + own % rank_rows * rank_bytes;
    }
    const Size first = part * rank_step, end = first + rank_bytes;
    ROLLED for (Size at = first / item_bytes * item_bytes; at < end; at += CACHE_LINE) {
      _Alignas(CACHE_LINE) uint8_t block[PANEL][CACHE_LINE];
      const Size from = max(first - at, 0), to = min(end - at, CACHE_LINE);
      read_rows(source + at * PANEL, ceil_div(to, item_bytes), item_bytes, has_nibbles, block);
      ROLLED for (Size row = 0; row < height; ++row) {
        if (to - from == CACHE_LINE) {
          __builtin_memcpy_inline(targets[row] + at - first, block[row], CACHE_LINE);
          continue;
        }
        ROLLED for (Size byte = from; byte < to; ++byte)
          targets[row][at - first + byte] = block[row][byte];
      }
    }
  }
}
