// What one thread can do at best: read memory, multiply, and pass a cache line to another. `ktiree bench --report`
// times these.
#pragma once
#include "executor/waiting.h"
#include "shared/matmul.h"

// In the order of ktiree/measuring/limits.py.
enum { READ, READ_AHEAD, READ_TWO, READ_TWO_AHEAD, BYTES, FLOATS, BYTE_TILES, BF16_TILES, READ_SHORT_RUNS, PASS_LINE };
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

// Reads runs of `run_bytes` from the last to the first, each as a matmul does.
static int64_t read_short_runs(const char* memory, int64_t size, int64_t run_bytes) {
  u32v sum = 0;
  ROLLED for (const char* end = memory + size / run_bytes * run_bytes; end > memory; end -= run_bytes) {
    ROLLED for (const char* at = end - run_bytes; at < end; at += CACHE_LINE) {
      prefetch(at + PREFETCH_BYTES < end ? at + PREFETCH_BYTES : at, CACHE_LINE);
      UNROLL for (int i = 0; i < CACHE_LINE; i += sizeof sum)
        sum ^= *(const u32v*)(at + i);
      IN_ORDER(sum);
    }
  }
  return size / run_bytes * run_bytes;
}

// Two workers take turns at adding to `line`, for so many microseconds. Returns how many turns this one had.
static int64_t pass_line(int64_t* line, int64_t parity, int64_t microseconds) {
  int64_t turns = 0;
  ROLLED for (const uint64_t end = ticks() + ticks_in(microseconds); ticks() < end;) {
    ROLLED for (int tries = 0; tries < 256; ++tries) {
      const int64_t seen = __atomic_load_n(line, __ATOMIC_RELAXED);
      if (seen % 2 == parity) __atomic_store_n(line, seen + 1, __ATOMIC_RELAXED), ++turns;
    }
  }
  return turns;
}

// Each row of `memory` fills at least a tile. Its first word gets the number of bytes read, of products
// made, or of turns taken. Only the first row and the last pass a line, while the others' workers stay away.
MICROKERNEL(run_probe, Size rows, Size words, INOUT int64_t memory[rows][words], Size kind, Size rounds,
            GRID(row, rows)) {
  const char* bytes = (const char*)memory[row];
  if (kind == READ_SHORT_RUNS) return (void)(memory[row][0] = read_short_runs(bytes, 8 * words, rounds));
  if (kind == PASS_LINE) {
    int64_t unshared = 0;
    const bool takes_part = row == 0 || row == rows - 1;
    return (void)(memory[row][0] =
                      pass_line(takes_part ? &memory[0][32] : &unshared, takes_part ? row > 0 : 1, rounds));
  }
  WITH_CONSTANT(n, kind + 1, BF16_TILES + 1,
                memory[row][0] = n <= BYTES        ? read_streams(1 + (n > READ_TWO), n % 2 == 0, bytes, 8 * words)
                                 : n <= BYTE_TILES ? multiply_vectors(n - 1, rounds)
                                                   : multiply_tiles(n - 1, rounds, bytes));
}
