// The executor with a kernel that only keeps records, for threads of the tests' own.
#include <stdint.h>

int sched_yield(void), usleep(unsigned);

// Counts each worker's writes to each pair of cache lines, by phase.
enum { WORKERS = 256, PHASES = 16, LINES = 2 + 2 * WORKERS };
int32_t writes[PHASES][WORKERS][LINES];
static _Thread_local struct {
  int64_t worker, phase;
  const char* progress;
} caller;
#define NOTE_WRITE(at) ++writes[caller.phase][caller.worker][((const char*)(at) - caller.progress) / 128]
#define __atomic_compare_exchange_n(at, ...) (NOTE_WRITE(at), __atomic_compare_exchange_n(at, __VA_ARGS__))
#define __atomic_exchange_n(at, ...) (NOTE_WRITE(at), __atomic_exchange_n(at, __VA_ARGS__))

#include "executor/executor.h"
#include "shared/layouts.h"

int64_t done, arrivals, in_lockstep, slow_worker = -1;

// The constants are the phase, and the number of workgroups before it. Each workgroup has three records: how often it
// ran, whether the earlier phases were done, and whether it was told that it ends a run.
static int kernel(const void* environment, const DispatchState* state, const WorkgroupState* at) {
  int64_t* records = (int64_t*)state->bindings[0] + 3 * ((at->z * state->count_y + at->y) * state->count_x + at->x);
  caller.phase = state->constants[0];
  __atomic_fetch_add(records, 1, __ATOMIC_RELAXED);
  records[1] = __atomic_load_n(&done, __ATOMIC_RELAXED) >= state->constants[1];
  records[2] = ktiree_last_of_run(at->processor_id);
  if (ktiree_worker(at->processor_id) == slow_worker) usleep(3000);
  if (in_lockstep) {
    const int64_t round = __atomic_fetch_add(&arrivals, 1, __ATOMIC_RELAXED) / in_lockstep;
    while (__atomic_load_n(&arrivals, __ATOMIC_RELAXED) < (round + 1) * in_lockstep) sched_yield();
  }
  __atomic_fetch_add(&done, 1, __ATOMIC_RELAXED);
  return 0;
}

const Library* iree_hal_executable_library_query(uint32_t version, const void* environment) {
  static Kernel* const kernels[] = {kernel};
  static const char* const names[] = {"kernel"};
  static const Library library = {.count = 1, .kernels = kernels, .names = names};
  return &library;
}

void work(const int64_t* words, const int64_t* values, const uint8_t* records, Progress* progress, Size worker) {
  caller.worker = worker, caller.phase = 0, caller.progress = (const char*)progress;
  run_list((CommandList){words, values, &records}, progress, worker);
}

// Lists the command and the place in the grid of each workgroup in a worker's own range of the first phase.
Size own_range(const int64_t* words, Size worker, int64_t found[][2]) {
  Size shard = 0, count = 0;
  while (known_shards.first_worker[shard + 1] <= worker) ++shard;
  const Size rank = worker - known_shards.first_worker[shard];
  Range range;
  find_range(&range, &(CommandList){words}, (const Phase*)words, &known_shards, shard, rank, rank + 1);
  for (Size command = 0; command < range.part_count; ++command) {
    const struct Part part = range.parts[command];
    for (Size at = part.first; at < part.first + part.count; ++at, ++count) {
      found[count][0] = command;
      found[count][1] = at / part.share.columns * part.share.width + part.share.first_column + at % part.share.columns;
    }
  }
  return count;
}

Size place(Size experts, Size pairs, Size shards, Size expert, Size pair) {
  return place_in_stack(experts, pairs, shards, expert, pair);
}
