// Gives each workgroup a piece of work whose memory is on its own shard's node, or any piece once those are
// taken. IREE hands out workgroups with no regard to nodes, so their numbers serve only to count them.
#pragma once
#include "shared/vector.h"

enum { MOST_SHARDS = 32, MOST_CPUS = 4096, SLOTS = 4096 };  // The first two as in ktiree/runtime/topology.py.

// Each device loads its own copy.
static struct {
  int64_t count;
  uint8_t of_cpu[MOST_CPUS];
  // A slot belongs for good to one weight or cache, which one dispatch reads at a time.
  _Alignas(CACHE_LINE) uintptr_t owners[SLOTS];
  _Alignas(CACHE_LINE) uint32_t exhausted[SLOTS], taken[MOST_SHARDS][SLOTS];
} shards;

int ktiree_set_shards(int64_t* of_cpu, int64_t at, int64_t cpus, int64_t count) {
  shards.count = min(count, MOST_SHARDS);
  ROLLED for (int64_t cpu = 0; cpu < min(cpus, MOST_CPUS); ++cpu) shards.of_cpu[cpu] = of_cpu[at + cpu];
  return 0;
}

// Or -1 if all are taken.
INLINE int64_t slot_of(uintptr_t owner) {
  const uint64_t first = owner * 0x9E3779B97F4A7C15u >> 32;
  ROLLED for (uint64_t probe = 0; probe < SLOTS; ++probe) {
    uintptr_t *slot = &shards.owners[(first + probe) % SLOTS],
              found = __atomic_load_n(slot, __ATOMIC_RELAXED);
    if (!found) __atomic_compare_exchange_n(slot, &found, owner, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    if (!found || found == owner) return slot - shards.owners;
  }
  return -1;
}

static int64_t claim(int64_t slot, int64_t outer, int64_t spread, int64_t inner, uint32_t cpu) {
  const int64_t count = shards.count;
  ROLLED for (int64_t shard = shards.of_cpu[cpu % MOST_CPUS] % count;; shard = (shard + 1) % count) {
    const int64_t first = spread * shard / count * inner, size = spread * (shard + 1) / count * inner - first;
    const int64_t ticket = __atomic_fetch_add(&shards.taken[shard][slot], 1, __ATOMIC_ACQ_REL);
    if (ticket >= outer * size) continue;
    // There are as many pieces as workgroups. So when the last is taken nobody is looking, and all can start
    // anew.
    if (ticket + 1 == outer * size &&
        __atomic_add_fetch(&shards.exhausted[slot], 1, __ATOMIC_ACQ_REL) == min(count, spread)) {
      shards.exhausted[slot] = 0;
      ROLLED for (int64_t each = 0; each < count; ++each) shards.taken[each][slot] = 0;
    }
    return ticket / size * spread * inner + first + ticket % size;
  }
}

// The pieces are [outer][spread][inner], and the shards have equal shares of the middle axis. Returns a flat
// index.
int ktiree_claim(const uint16_t* memory, int64_t at, int64_t workgroup, int64_t outer, int64_t spread,
                 int64_t inner, uint32_t cpu) {
  const int64_t slot = shards.count > 1 ? slot_of((uintptr_t)(memory + at)) : -1;
  if (slot < 0) return workgroup;
  OUTLINE return claim(slot, outer, spread, inner, cpu);
}
