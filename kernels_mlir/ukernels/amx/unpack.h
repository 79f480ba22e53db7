// Turns packed weights into tiles: 16 outputs by 64 inputs in bytes, or by 32 in bf16.
#pragma once
#include "amx/tiles.h"
#include "shared/floats.h"
#include "shared/superblocks.h"

INLINE int tile_groups(const Layout layout) { return layout.is_rotated ? 2 : 1; }
INLINE int is_stored_as_tiles(const Layout layout) {
  return !layout.shares_loops && layout.bits * tile_groups(layout) == TILE_HEIGHT;
}

#ifdef __AVX512F__
// A permutation reads only the low four bits of a lane, and so decodes a nibble at once.
enum { DECODES_NIBBLES = 1 };
INLINE f32v nibble_as_floats(const Layout layout, u32v word, const int shift) {
  f32v table;
  UNROLL for (int i = 0; i < 16; ++i)
    table[i] = layout.levels ? layout.levels[i] : i - bias_of(kind_of(layout));
  return _mm512_permutexvar_ps(word >> shift, table);
}
#else
enum { DECODES_NIBBLES = 0 };
INLINE f32v nibble_as_floats(const Layout layout, u32v word, const int shift) { return 0; }
#endif

INLINE f32v byte_as_floats(u32v quad, const int byte) {
  bytes alone;
  UNROLL for (int i = 0; i < 4 * LANES; ++i)
    alone[i] = i % 4 ? 0 : ((bytes)quad)[i + byte];
  return to_floats((i32v)alone);
}

// A group of an integer layout in bf16, scales included.
INLINE void expand_group(const Layout layout, Panels w, int column, uint32_t* tile) {
  const Kind kind = kind_of(layout);
  const int by_nibble = DECODES_NIBBLES && layout.bits == 4 && !layout.shares_loops, bias = by_nibble ? 0
                                                                                            : kind.bits == 8
                                                                                                ? 128
                                                                                                : bias_of(kind);
  f32v scales[MOST_SCALES];
  read_scales(layout, w, column, scales);
  UNROLL for (int i = 0; i < scale_count(kind); ++i)
    scales[i] *= BEFORE_CUTTING;
  u32v words[QUADS];
  UNROLL for (int step = 0; step < 4 && by_nibble; ++step)
    words[step] = stream_codes(w, step, column);
  if (!by_nibble) read_quads(layout, w, column, words);
  UNROLL for (int k = 0; k < GROUP; k += 2) {
    const f32v scale = scales[k / kind.span], minimum = kind.has_minimum ? scales[(GROUP + k) / kind.span] : 0;
    const f32v base = bias ? multiply_add(scale, -bias, minimum) : minimum;
    f32v pair[2];
    UNROLL for (int i = k; i < k + 2; ++i) {
      const f32v level = by_nibble ? nibble_as_floats(layout, words[i / 8], i % 4 * 8 + i % 8 / 4 * 4)
                                   : byte_as_floats(words[i / 4] ^ (bias - bias_of(kind)) * 0x01010101u, i % 4);
      pair[i - k] = multiply_add(level, scale, base);
    }
    u32v both = cut_to_pairs(pair[0], pair[1]);
    IN_ORDER(both);
    *(u32v*)(tile + k / 2 * TILE_WIDTH) = both;
  }
}

INLINE void expand_panel(const Layout layout, Panels w, uint32_t* tile) {
  ROLLED for (int column = 0; column < PANEL; column += LANES)
    expand_group(layout, w, column, tile + column);
}

// Makes the next tile of one panel, or brings it near if it is stored as such.
INLINE void unpack_tile(const Layout layout, Panels w, uint32_t* tile) {
  OUTLINE if (layout.shares_loops)
    return layout.expand(&w, tile);
  UNROLL for (int row = 0; row < TILE_HEIGHT && is_stored_as_tiles(layout); ++row) {
    __builtin_prefetch(codes_at(w, row, 0));
    prefetch((const char*)codes_at(w, row, 0) + prefetch_distance(w, row, 0), CACHE_LINE);
  }
  UNROLL for (int column = 0; column < PANEL && !is_stored_as_tiles(layout); column += LANES) {
    uint32_t* at = tile + column;
    if (layout.is_rotated) {
      Panels group = w;
      UNROLL for (int g = 0; g < 2; ++g, advance(layout, &group, 1)) {
        u32v quads[QUADS];
        read_bytes(layout, group, column, 0, quads);
        UNROLL for (int q = 0; q < QUADS; ++q)
          *(u32v*)(at + (g * QUADS + q) * TILE_WIDTH) = quads[q];
      }
    } else if (layout.element == INTEGER) {
      expand_group(layout, w, column, at);
    } else {
      UNROLL for (int step = 0; step < QUADS; ++step) {
        const u32v word = stream_codes(w, step, column);
        UNROLL for (int i = 0; i < 2; ++i)
          *(u32v*)(at + (2 * step + i) * TILE_WIDTH) = float_part(layout, word, i);
      }
    }
  }
}
