// Runs a whole command list in one dispatch, which has a workgroup for each worker.
//
// In each phase, a worker runs its own range from the front. It then steals from the back of the others' ranges,
// those of its own shard first. A phase ends when its workgroups are done, whoever has done them, so nobody ever waits
// for a worker that is late or asleep. The worker that ends a phase goes on alone through any phases of a single
// workgroup, and only then signals the next one.
#pragma once
#include "executor/ranges.h"
#include "executor/timeline.h"

enum { TEAM = 8 };                              // So many workers count their finished workgroups together.
enum { MOST_CHUNKS = 4096, MOST_CLAIMED = 8 };  // A range is claimed in chunks, which are mostly single workgroups.
// In microseconds: until an idle worker steals, and until it sleeps, with and without a core of its own.
enum { STEAL_AFTER = 1, SLEEP_AFTER = 1000, SLEEP_AT_ONCE = 5 };

enum { MOST_PREFETCHED = 1 << 18, PREFETCH_STEP = 2048 };  // Bytes, while a worker waits. They fit its own cache.

// The state of one call, which begins as zeros. A phase is known by its place in the list. A counter has that in its
// high bits, so it is never reset. CPUs fetch cache lines in pairs.
typedef struct {
  _Alignas(2 * CACHE_LINE) Signal phase;
  _Alignas(2 * CACHE_LINE) uint32_t ended;  // One more than the last phase that some worker has undertaken to end.
  struct {
    _Alignas(2 * CACHE_LINE) uint64_t claimed;   // Chunks from the front in bits 0 to 15, and from the back above.
    _Alignas(2 * CACHE_LINE) uint64_t finished;  // Its team's workgroups in bits 0 to 39, for a team's first worker.
  } workers[];
} Progress;

typedef struct {
  CommandList list;
  Progress* progress;
  const Shards* shards;
  Size number, shard;
  Dispatch dispatch;
} Worker;

INLINE const Phase* phase_at(const Worker* self, Size phase) { return (const Phase*)(self->list.words + phase); }

// Runs the workgroups from `first` up to `end` of a range. If `goes_on`, the next one will probably follow.
static void run_in_range(Worker* self, const Phase* phase, const Range* range, Size first, Size end, bool goes_on) {
  ROLLED for (const struct Part* part = range->parts; end > 0; first -= part->count, end -= part->count, ++part) {
    const Share share = part->share;
    const Size last = part->first + min(end, part->count), run_end = goes_on ? part->first + part->count : last;
    ROLLED for (Size at = part->first + max(first, 0), count; at < last; at += count) {
      const uint32_t column = (uint32_t)at % share.columns;
      const uint32_t place = (uint32_t)at / share.columns * share.width + share.first_column + column;
      const Size start = is_recorded(self->number) ? ticks() : 0, run = min(run_end - at, share.columns - column);
      if (self->dispatch.command != part->command) {
        OUTLINE prepare_dispatch(&self->dispatch, &self->list, part->command);
      }
      count = min(last - at, run);
      ROLLED for (Size i = 0; i < count; ++i)
        run_workgroup(&self->dispatch, place + i, self->number, i + 1 == run);
      if (start) {
        OUTLINE record_span(self->number, phase, &self->dispatch, false, place, count, start);
      }
    }
  }
}

// Claims and runs what is left of a range, and returns how many workgroups that was.
INLINE Size drain(Worker* self, Size phase, const Range* range, uint64_t* claimed, bool is_own) {
  const Size size = range->size, chunks = min(size, MOST_CHUNKS);
  const Size first_matmul = size ? ceil_div(range->before_matmuls * chunks, size) : 0;
  Size done = 0;
  ROLLED for (uint64_t seen = size ? __atomic_load_n(claimed, __ATOMIC_RELAXED) : 0; size && seen >> 32 <= phase;) {
    const uint64_t now = max(seen, phase << 32);
    const Size front = now & 0xFFFF, back = chunks - (now >> 16 & 0xFFFF);
    if (front == back) break;
    // Only a matmul's workgroups are alike enough to be claimed several at a time.
    const Size alike = is_own && front < first_matmul ? 0 : back - max(front, first_matmul);
    const Size count = min(max(alike / 4, 1), MOST_CLAIMED), first = is_own ? front : back - count;
    const uint64_t next = now + (is_own ? count : count << 16);
    if (!__atomic_compare_exchange_n(claimed, &seen, next, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) continue;
    const Size from = size * first / chunks, to = size * (first + count) / chunks;
    const Phase* own = phase_at(self, phase);
    OUTLINE run_in_range(self, own, range, from, to, is_own);
    done += to - from, seen = next;
  }
  return done;
}

// Adds finished workgroups to a team's count. Tells whether that ends the phase, which it does for exactly one worker.
INLINE bool ends_phase(Worker* self, Size phase, Size shard, Size rank, Size done, Range* room) {
  const Shards* shards = self->shards;
  const Phase* own = phase_at(self, phase);
  const Size first_rank = rank / TEAM * TEAM, end_rank = min(first_rank + TEAM, workers_in(shards, shard));
  const uint64_t tag = (uint64_t)phase << 40;
  OUTLINE find_range(room, &self->list, own, shards, shard, first_rank, end_rank);
  uint64_t* finished = &self->progress->workers[shards->first_worker[shard] + first_rank].finished;
  uint64_t seen = __atomic_load_n(finished, __ATOMIC_RELAXED), next;
  do next = (seen < tag ? tag : seen) + done;
  while (!__atomic_compare_exchange_n(finished, &seen, next, 0, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
  if (next - tag < room->size) return false;

  Size total = 0;
  ROLLED for (Size each = 0; each < shards->count; ++each) {
    ROLLED for (Size first = shards->first_worker[each]; first < shards->first_worker[each + 1]; first += TEAM) {
      const uint64_t count = __atomic_load_n(&self->progress->workers[first].finished, __ATOMIC_SEQ_CST) - tag;
      total += count >> 40 ? 0 : count;
    }
  }
  if (total < workgroups_in_phase(&self->list, own)) return false;
  uint32_t ended = __atomic_load_n(&self->progress->ended, __ATOMIC_RELAXED);
  return ended <= phase &&
         __atomic_compare_exchange_n(&self->progress->ended, &ended, phase + 1, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

// Does all that this worker can do in a phase. Tells whether it has ended the phase.
INLINE bool work_on_phase(Worker* self, Size phase) {
  const Shards* shards = self->shards;
  const Phase* own = phase_at(self, phase);
  const Size own_rank = self->number - shards->first_worker[self->shard];
  Range range;
  ROLLED for (Size shards_seen = 0; shards_seen < shards->count; ++shards_seen) {
    const Size shard = (self->shard + shards_seen) % shards->count, workers = workers_in(shards, shard);
    ROLLED for (Size ranks_seen = 0; ranks_seen < workers; ++ranks_seen) {
      const Size rank = (own_rank + ranks_seen) % workers, owner = shards->first_worker[shard] + rank;
      const bool is_own = owner == self->number;
      OUTLINE find_range(&range, &self->list, own, shards, shard, rank, rank + 1);
      const Size done = drain(self, phase, &range, &self->progress->workers[owner].claimed, is_own);
      if (done && ends_phase(self, phase, shard, rank, done, &range)) return true;
      if (spin_until_above(&self->progress->phase, phase, is_own ? STEAL_AFTER : 0)) return false;
      if (__atomic_load_n(&self->progress->ended, __ATOMIC_RELAXED) > phase) return false;
    }
  }
  return false;
}

// Until the phase after `phase` is signalled, fetches the first dense weights of this worker's range there.
static void prefetch_next_range(const Worker* self, Size phase) {
  const Phase* next = phase_at(self, phase);
  do next = (const Phase*)((const int64_t*)next + next->length);
  while (next->length && workgroups_in_phase(&self->list, next) <= 1);
  if (!next->length) return;
  const Size rank = self->number - self->shards->first_worker[self->shard];
  Range range;
  OUTLINE find_range(&range, &self->list, next, self->shards, self->shard, rank, rank + 1);
  ROLLED for (const struct Part* part = range.parts; part < range.parts + range.part_count; ++part) {
    if (!part->count || !part->command->dense_bytes) continue;
    const Size width = value_of(&self->list, part->command->grid[0]), column = part->first % part->share.columns;
    const Size each = value_of(&self->list, part->command->dense_bytes) / width;
    const uint8_t* start =
        binding_of(&self->list, part->command, 1) + (part->share.first_column + column) % width * each;
    const Size size = min(min(part->count, part->share.columns - column) * each, MOST_PREFETCHED);
    ROLLED for (Size at = 0; at < size && signalled(&self->progress->phase) <= phase; at += PREFETCH_STEP)
      prefetch(start + at, PREFETCH_STEP);
    return;
  }
}

// Returns the first phase from `phase` on that has more than `most` workgroups, after running those before it.
INLINE Size run_alone(Worker* self, Size phase, Size most) {
  ROLLED for (const Phase* own; (own = phase_at(self, phase))->length; phase += own->length) {
    if (workgroups_in_phase(&self->list, own) > most) break;
    FOR_COMMANDS(command, own) {
      if (!workgroups_in(&self->list, command)) continue;
      const Size start = is_recorded(self->number) ? ticks() : 0;
      OUTLINE prepare_dispatch(&self->dispatch, &self->list, command);
      run_workgroup(&self->dispatch, 0, self->number, true);
      if (start) {
        OUTLINE record_span(self->number, own, &self->dispatch, true, 0, 1, start);
      }
    }
  }
  return phase;
}

static Shards known_shards;  // Each device loads its own copy.

// Tells which shard each worker belongs to, in ascending order. Until then there is one shard.
MICROKERNEL(note_shards, Size workers, INOUT int64_t of_worker[workers]) {
  known_shards.count = 0;
  ROLLED for (Size worker = 0; worker < min(workers, MOST_WORKERS); ++worker) {
    if (!worker || of_worker[worker] != of_worker[worker - 1]) known_shards.first_worker[known_shards.count++] = worker;
    known_shards.first_worker[known_shards.count] = worker + 1;
  }
}

// The first values are the number of workers, and whether each has a core of its own.
INLINE void run_list(CommandList list, Progress* progress, Size worker) {
  const Size workers = list.values[0], patience = list.values[1] ? SLEEP_AFTER : SLEEP_AT_ONCE;
  Shards one;
  one.count = 1, one.first_worker[0] = 0, one.first_worker[1] = workers;
  Worker self;
  self.list = list, self.progress = progress, self.dispatch.command = 0, self.shard = 0;
  self.shards = known_shards.first_worker[known_shards.count] == workers ? &known_shards : &one;
  self.number = worker % workers;  // Without workers, a call runs on one thread, whose number is that of its CPU.
  while (self.shards->first_worker[self.shard + 1] <= self.number) ++self.shard;

  ROLLED for (Size phase; phase_at(&self, phase = run_alone(&self, signalled(&progress->phase), 0))->length;) {
    const int64_t* later = list.words + phase + phase_at(&self, phase)->length;
    prefetch(later, 8 * CACHE_LINE);
    if (work_on_phase(&self, phase)) {
      signal_value(&progress->phase, run_alone(&self, later - list.words, 1));
      continue;
    }
    if (signalled(&progress->phase) <= phase) {
      OUTLINE prefetch_next_range(&self, phase);
    }
    if (!spin_until_above(&progress->phase, phase, patience)) sleep_until_above(&progress->phase, phase);
  }
}

// A dispatch has at most 32 bindings, of which these are left for the buffers that the commands use.
#define EACH_BUFFER(X)                                                                                                \
  X(0), X(1), X(2), X(3), X(4), X(5), X(6), X(7), X(8), X(9), X(10), X(11), X(12), X(13), X(14), X(15), X(16), X(17), \
      X(18), X(19), X(20), X(21), X(22), X(23), X(24), X(25), X(26), X(27), X(28)
#define BUFFER_PARAMETER(number) const uint8_t buffer_##number[]
#define BUFFER_NAME(number) buffer_##number

// ktiree/compiler/command_lists.py writes the dispatches of this microkernel, and gives them their grid.
MICROKERNEL(run_commands, const int64_t words[], const int64_t values[], INOUT uint8_t progress[],
            EACH_BUFFER(BUFFER_PARAMETER), WORKER(worker)) {
  const uint8_t* const buffers[] = {EACH_BUFFER(BUFFER_NAME)};
  run_list((CommandList){words, values, buffers}, (Progress*)progress, worker);
}
