// Gives each workgroup a piece of work whose memory is on its own shard's node, or any piece once those are
// taken. IREE hands out workgroups with no regard to nodes, so their numbers serve only to count them.
#pragma once
#include "ktiree.h"

enum { MOST_SHARDS = 32, MOST_WORKERS = 256, SLOTS = 4096 };  // The first two as in ktiree/runtime/topology.py.

// Each device loads its own copy.
static struct {
  int64_t count;
  uint8_t of_worker[MOST_WORKERS];
  // A slot belongs for good to one weight or cache, which one dispatch reads at a time.
  _Alignas(CACHE_LINE) uintptr_t owners[SLOTS];
  _Alignas(CACHE_LINE) uint32_t exhausted[SLOTS], taken[MOST_SHARDS][SLOTS];
} shards;

// Tells which of `count` shards each worker belongs to. Until then there is one shard.
MICROKERNEL(note_shards, Size workers, INOUT int64_t of_worker[workers], Size count) {
  shards.count = min(count, MOST_SHARDS);
  ROLLED for (Size worker = 0; worker < min(workers, MOST_WORKERS); ++worker)
    shards.of_worker[worker] = of_worker[worker];
}

// A dispatch learns its WORKER from this: the worker's index, not its CPU. IREE gives that only to an imported function
// with a result.
int32_t ktiree_worker(uint32_t processor_id) { return processor_id; }

// Returns the slot of this buffer's counters, or -1 if the table is full.
INLINE int64_t slot_of(uintptr_t owner) {
  const uint64_t first = owner * 0x9E3779B97F4A7C15u >> 32;
  ROLLED for (uint64_t probe = 0; probe < SLOTS; ++probe) {
    uintptr_t *slot = &shards.owners[(first + probe) % SLOTS], found = __atomic_load_n(slot, __ATOMIC_RELAXED);
    if (!found) __atomic_compare_exchange_n(slot, &found, owner, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    if (!found || found == owner) return slot - shards.owners;
  }
  return -1;
}

// The pieces are [outer][spread][inner], and the shards have equal shares of the middle axis. Returns a flat
// index.
static int64_t claim(int64_t slot, int64_t outer, int64_t spread, int64_t inner, uint32_t worker) {
  const int64_t count = shards.count;
  ROLLED for (int64_t shard = shards.of_worker[worker % MOST_WORKERS] % count;; shard = (shard + 1) % count) {
    const int64_t first = spread * shard / count * inner, size = spread * (shard + 1) / count * inner - first;
    const int64_t ticket = __atomic_fetch_add(&shards.taken[shard][slot], 1, __ATOMIC_ACQ_REL);
    if (ticket >= outer * size) continue;
    // There are as many pieces as workgroups. So when the last is taken nobody is looking, and all can start
    // anew.
    if (ticket + 1 == outer * size &&
        __atomic_add_fetch(&shards.exhausted[slot], 1, __ATOMIC_ACQ_REL) == min(count, spread)) {
      shards.exhausted[slot] = 0;
      ROLLED for (int64_t each = 0; each < count; ++each)
        shards.taken[each][slot] = 0;
    }
    return ticket / size * spread * inner + first + ticket % size;
  }
}

// A place in the grid.
typedef struct {
  Size x, y;
} Piece;

INLINE Piece claim_piece(const void* memory, Piece own, Size width, Size outer, Size spread, Size inner, Size worker) {
  const int64_t slot = shards.count > 1 ? slot_of((uintptr_t)memory) : -1;
  if (slot < 0) return own;
  Size place;
  OUTLINE place = claim(slot, outer, spread, inner, worker);
  return (Piece){place % width, place / width};
}

// Returns the piece that workgroup (x, y) should take, if the shards share out `memory` as they do the grid's
// columns.
INLINE Piece claim_column(const void* memory, Size x, Size width, Size y, Size height, Size worker) {
  return claim_piece(memory, (Piece){x, y}, width, height, width, 1, worker);
}

// The same, if they share it out as they do the grid's rows.
INLINE Piece claim_row(const void* memory, Size x, Size width, Size y, Size height, Size worker) {
  return claim_piece(memory, (Piece){x, y}, width, 1, height, width, worker);
}
