"""Models the time of a profiled step on a larger machine. docs/performance.md gives the constants' sources."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ktiree.runtime.topology import shares
from ktiree.weights.placement import shares_of

LONG_RUN_BYTES = 2**16
_TEAM, _MAX_CLAIMED, _MAX_PREFETCHED = 8, 8, 2**18  # As in `ukernels/executor/executor.h`.
_LINES_PER_WORKGROUP = 2  # What a matmul's workgroup writes for one token: 32 floats.


@dataclass(frozen=True)
class Machine:
    cores: int
    shards: int = 1
    bytes_per_s: float = 400e9
    core_bytes_per_s: float = 10e9
    transfer_seconds: float = 100e-9  # For a cache line to pass from one core to another.
    run_start_seconds: float = 0.7e-6  # Lost whenever a core jumps to other weights.
    lines_in_flight: int = 16

    @property
    def barrier_seconds(self) -> float:
        """A team adds to its counter in turn. One worker reads the counters, ends the phase, and signals the next."""
        counters = math.ceil(self.cores / _TEAM / self.lines_in_flight)
        return (min(self.cores, _TEAM) + counters + 2 + math.log2(self.cores)) * self.transfer_seconds


class Work(NamedTuple):
    """A dispatch. A matmul is one that has `streams`."""

    width: int
    workgroups: int
    seconds: float  # For one workgroup, as profiled.
    memory_bytes: float = 0  # What all its workgroups read from memory.
    streams: tuple[float, ...] = ()  # The bytes of each contiguous piece of weights that a workgroup reads.
    joins_previous: bool = False  # It is the same matmul kernel, on the same input, as the one before it.
    dense_bytes: float = 0  # What an idle worker can prefetch for one workgroup.


class PhaseWork(NamedTuple):
    works: Sequence[Work]  # With the matmuls last.
    is_serial: bool = False


class Run(NamedTuple):
    """Consecutive workgroups in one row of a dispatch's grid."""

    work: int
    first: int
    length: int


def own_ranges(works: Sequence[Work], machine: Machine) -> list[list[Run]]:
    """Returns each worker's own range in a phase, by the rules of `ukernels/executor/ranges.h`."""
    starts = [index for index, work in enumerate(works) if not work.joins_previous]
    batches = [range(*each) for each in itertools.pairwise([*starts, len(works)])]
    ranges: list[list[Run]] = []
    for shard, workers in enumerate(shares(machine.cores, [1] * machine.shards)):
        own: list[list[Run]] = [[] for _ in range(workers)]
        for batch in batches:
            rows = [run for index in batch for run in _share(index, works[index], shard, machine.shards)]
            size = sum(run.length for run in rows)
            ends = [(size * rank + batch[0] * size % workers) // workers for rank in range(workers + 1)]
            for runs, (first, end) in zip(own, itertools.pairwise(ends), strict=True):
                runs += _cut(rows, first, end)
        ranges += own
    return ranges


def share_in_long_runs(phases: Sequence[PhaseWork], machine: Machine) -> float:
    """Returns the share of the weights' bytes that are read in runs of at least `LONG_RUN_BYTES`, if nobody steals."""
    sizes = [
        run.length * size
        for phase in phases
        for run in itertools.chain(*own_ranges(phase.works, machine))
        for size in phase.works[run.work].streams
    ]
    return sum(size for size in sizes if size >= LONG_RUN_BYTES) / sum(sizes)


def step_seconds(phases: Sequence[PhaseWork], machine: Machine) -> float:
    """Returns the modelled time of a step. It gives no credit for stealing, or for weights that stay in a cache."""
    total, idle_seconds, fresh_lines = 0.0, 0.0, 0
    for phase in phases:
        total += (seconds := _phase_seconds(phase, fresh_lines, idle_seconds, machine))
        idle_seconds = idle_seconds + seconds if phase.is_serial else 0
        fresh_lines = _LINES_PER_WORKGROUP * sum(work.workgroups for work in phase.works)
    return total


def share_of_bandwidth(phases: Sequence[PhaseWork], machine: Machine) -> float:
    memory_bytes = sum(work.memory_bytes for phase in phases for work in phase.works)
    return memory_bytes / step_seconds(phases, machine) / machine.bytes_per_s


def share_of_cores(phases: Sequence[PhaseWork], cores: int) -> float:
    """Returns the share of the cores' time that goes into workgroups, if the memory keeps up with them."""
    machine = Machine(cores, bytes_per_s=math.inf, core_bytes_per_s=math.inf)
    busy = sum(work.seconds * work.workgroups for phase in phases for work in phase.works)
    return busy / (cores * step_seconds(phases, machine))


def _phase_seconds(phase: PhaseWork, fresh_lines: int, idle_seconds: float, machine: Machine) -> float:
    """Returns a phase's time.

    Args:
        fresh_lines: What other cores wrote in the phase before. A matmul fetches its few lines with its weights.
        idle_seconds: How long the workers have waited for serial phases, and prefetched.
    """

    def workgroup_seconds(work: Work) -> float:
        lines = 0 if work.streams else fresh_lines / sum(each.workgroups for each in phase.works if not each.streams)
        reading = work.memory_bytes / work.workgroups / machine.core_bytes_per_s
        return max(work.seconds, reading) + lines * machine.transfer_seconds / machine.lines_in_flight

    each = [workgroup_seconds(work) for work in phase.works]
    if phase.is_serial:
        return machine.transfer_seconds + sum(each)

    def worker_seconds(runs: Sequence[Run]) -> float:
        streamed = [run for run in runs if phase.works[run.work].streams]
        claims = _claims(sum(run.length for run in streamed)) + sum(run.length for run in runs if run not in streamed)
        jumps = sum(len(phase.works[run.work].streams) for run in streamed[1:])
        working = sum(run.length * each[run.work] for run in runs)
        return working + claims * machine.transfer_seconds + jumps * machine.run_start_seconds

    def prefetched(runs: Sequence[Run]) -> float:
        first = next((run.length * size for run in runs if (size := phase.works[run.work].dense_bytes)), 0)
        rate = min(machine.core_bytes_per_s, machine.bytes_per_s / machine.cores)
        return min(first, _MAX_PREFETCHED, rate * idle_seconds) if idle_seconds else 0

    ranges = own_ranges(phase.works, machine)
    slowest = max(map(worker_seconds, ranges))
    reading = (sum(work.memory_bytes for work in phase.works) - sum(map(prefetched, ranges))) / machine.bytes_per_s
    # All workers start their first run at once, so nothing hides that wait.
    return machine.run_start_seconds + max(slowest, reading) + machine.barrier_seconds


def _claims(workgroups: int) -> int:
    """Counts the claims for so many workgroups of matmuls. Each may have to fetch its line back from an idle worker."""
    count = 0
    while workgroups:
        workgroups, count = workgroups - min(max(workgroups // 4, 1), _MAX_CLAIMED), count + 1
    return count


def _share(index: int, work: Work, shard: int, shards: int) -> list[Run]:
    width = work.workgroups if work.width < shards else work.width
    first, end = shares_of(width, shards)[shard]
    return [Run(index, row + first, end - first) for row in range(0, work.workgroups, width)]


def _cut(runs: Sequence[Run], first: int, end: int) -> Iterator[Run]:
    """Yields the workgroups from `first` up to `end` of runs that follow each other."""
    for run in runs:
        if (start := max(first, 0)) < (stop := min(end, run.length)):
            yield Run(run.work, run.first + start, stop - start)
        first, end = first - run.length, end - run.length
