// What one thread can do at best: read memory, and multiply. `ktiree bench --report` times these.
#pragma once
#include "ktiree.h"
#include "shared/matmul.h"

// In the order of ktiree/measuring/limits.py.
enum { READ, READ_AHEAD, READ_TWO, READ_TWO_AHEAD, BYTES, FLOATS, BYTE_TILES, BF16_TILES };
enum { CHAINS = 12 };

// CPUs differ in how many streams they prefetch best.
INLINE int64_t read_streams(const int streams, const int prefetches, const char* memory, int64_t size) {
  const int64_t part = size / streams / CACHE_LINE * CACHE_LINE;
  u32v sum = 0;
  ROLLED for (const char* at = memory; at < memory + part; at += CACHE_LINE) {
    UNROLL for (int stream = 0; stream < streams; ++stream) {
      if (prefetches) prefetch(at + stream * part + PREFETCH_BYTES, CACHE_LINE);
      UNROLL for (int i = 0; i < CACHE_LINE; i += sizeof sum)
        sum ^= *(const u32v*)(at + stream * part + i);
    }
    IN_ORDER(sum);
  }
  return streams * part;
}

INLINE int64_t multiply_vectors(const int kind, int64_t rounds) {
  const Layout floats = takes_pairs(layout_bf16) ? layout_bf16 : layout_f32;
  u32v sums[CHAINS] = {}, factor = 0;
  ROLLED for (int64_t round = 0; round < rounds; ++round) {
    UNROLL for (int chain = 0; chain < CHAINS; ++chain) {
      IN_ORDER(factor);  // Otherwise all chains would share one product.
      sums[chain] = kind == BYTES ? (u32v)dot_add(4, (i32v)sums[chain], factor, (i32v)factor)
                                  : __builtin_bit_cast(u32v, float_add(floats, as_floats(sums[chain]), factor, factor));
      IN_ORDER(sums[chain]);
    }
  }
  return rounds * CHAINS * LANES * (kind == BYTES ? 4 : 32 / floats.bits);
}

INLINE int64_t multiply_tiles(const int kind, int64_t rounds, const void* memory) {
#ifdef __AMX_TILE__
  configure_tiles(TILE_HEIGHT);
  ADD_PRODUCTS(_tile_dpbssd, _tile_loadd, 1, memory, memory, CACHE_LINE, memory, memory);
  ROLLED for (int64_t round = 0; round < rounds; ++round) {
    if (kind == BYTE_TILES) _tile_dpbssd(0, 4, 6), _tile_dpbssd(1, 4, 7), _tile_dpbssd(2, 5, 6), _tile_dpbssd(3, 5, 7);
    if (kind == BF16_TILES)
      _tile_dpbf16ps(0, 4, 6), _tile_dpbf16ps(1, 4, 7), _tile_dpbf16ps(2, 5, 6), _tile_dpbf16ps(3, 5, 7);
  }
  _tile_release();
  return rounds * 4 * TILE_WORDS * (kind == BYTE_TILES ? 64 : 32);
#else
  return 0;
#endif
}

// Each row of `memory` fills at least a tile. Its first word gets the number of bytes read, or of products
// made.
MICROKERNEL(run_probe, Size rows, Size words, INOUT int64_t memory[rows][words], Size kind, Size rounds,
            GRID(row, rows)) {
  const char* bytes = (const char*)memory[row];
  WITH_CONSTANT(n, kind + 1, BF16_TILES + 1,
                memory[row][0] = n <= BYTES        ? read_streams(1 + (n > READ_TWO), n % 2 == 0, bytes, 8 * words)
                                 : n <= BYTE_TILES ? multiply_vectors(n - 1, rounds)
                                                   : multiply_tiles(n - 1, rounds, bytes));
}
