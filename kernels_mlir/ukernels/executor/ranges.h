// Which workgroups of a phase belong to which worker. ktiree/measuring/many_cores.py counts by the same rules.
//
// The shards have equal shares of each grid's first axis, as ktiree/weights/placement.py shares out a weight's outputs.
// Each worker of a shard has a contiguous part of each share. Matmuls of the same input, whose workgroups are alike,
// are cut as if they were one, so that a worker reads few long runs of weights.
#pragma once
#include "executor/commands.h"

enum { MOST_WORKERS = 256 };  // As in ktiree/runtime/topology.py.

// Workers are numbered shard by shard.
typedef struct {
  Size count;
  int16_t first_worker[MOST_WORKERS + 1];
} Shards;

INLINE Size workers_in(const Shards* shards, Size shard) {
  return shards->first_worker[shard + 1] - shards->first_worker[shard];
}

// A shard's share of a grid: in each row of `width` workgroups, `columns` of them from `first_column` on.
typedef struct {
  uint32_t width, first_column, columns, size;
} Share;

INLINE Share share_of(const CommandList* list, const Command* command, Size shard, Size shards) {
  const Size total = workgroups_in(list, command), axis = value_of(list, command->grid[0]);
  if (!total) return (Share){};
  const uint64_t width = axis < shards ? total : axis;  // A narrow grid is shared out as one row.
  const uint64_t first = width * shard / shards, columns = width * (shard + 1) / shards - first;
  return (Share){width, first, columns, total / width * columns};
}

// The workgroups of a range, command by command. `first` is a place in the share.
typedef struct {
  Size size, before_matmuls, part_count;
  struct Part {
    const Command* command;
    Share share;
    Size first, count;
  } parts[MOST_COMMANDS];
} Range;

// Works out the range of a shard's workers from `first_rank` up to `end_rank`, of `workers`.
static void find_range(Range* range, const CommandList* list, const Phase* phase, const Shards* shards, Size shard,
                       Size first_rank, Size end_rank) {
  const uint64_t workers = workers_in(shards, shard);
  Size count = 0;
  FOR_COMMANDS(command, phase) {
    range->parts[count++] = (struct Part){command, share_of(list, command, shard, shards->count)};
  }
  range->size = range->before_matmuls = 0, range->part_count = count;
  ROLLED for (Size begin = 0, end; begin < count; begin = end) {
    uint64_t size = range->parts[begin].share.size;
    ROLLED for (end = begin + 1; end < count && range->parts[end].command->joins_previous; ++end)
      size += range->parts[end].share.size;
    const uint64_t shift = begin * size % workers;  // Otherwise all narrow commands would fall to the same workers.
    Size from = (size * first_rank + shift) / workers, to = (size * end_rank + shift) / workers;
    range->size += to - from;
    if (begin < phase->first_matmul) range->before_matmuls = range->size;
    ROLLED for (struct Part* part = range->parts + begin; part < range->parts + end; ++part) {
      const Size own = part->share.size;
      part->first = min(max(from, 0), own), part->count = min(max(to, 0), own) - part->first;
      from -= own, to -= own;
    }
  }
}
