"""The public `Runtime`: a CPU target and its worker threads."""

import dataclasses
from collections.abc import Sequence

from ktiree.compiler.module_folder import choose_modules
from ktiree.errors import ArgumentError, warn
from ktiree.runtime.closing import Closing
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.handles import HasHandle
from ktiree.runtime.process import new_lock
from ktiree.runtime.topology import MAX_WORKERS, detect_topology
from ktiree.runtime.tuning import stored_tuning
from ktiree.tables.targets import named_target
from ktiree.utils import arguments

_MAX_THREADS = 1024


class Runtime(Closing, HasHandle):
    """Worker threads, and the kernels of one CPU target.

    Args:
        threads: By default one per physical core that the affinity mask and the cgroup quota allow, up to 256.
        shards: The number of NUMA shards that the weights are split into, each with its own threads and memory.
            By default one per NUMA node.
        target: By default `KTIREE_TARGET`, or else the best that this CPU runs.
        nodes: The NUMA nodes to use. By default all that have CPUs in the affinity mask.

    If neither `threads` nor `shards` is given, models use the settings that `ktiree tune` has saved.
    """

    def __init__(
        self,
        *,
        threads: int | None = None,
        shards: int | None = None,
        target: str | None = None,
        nodes: Sequence[int] | None = None,
    ) -> None:
        topology = detect_topology()
        if nodes is not None:
            if not (isinstance(nodes, list | tuple | range) and nodes):
                raise ArgumentError(f"nodes must be a list of node numbers, not {nodes!r}")
            topology = topology.only([arguments.integer("each of nodes", node, 0) for node in nodes])
        count = topology.default_threads if threads is None else arguments.integer("threads", threads, 1, _MAX_THREADS)
        if count > MAX_WORKERS:
            warn(f"{count} threads were asked for, but IREE starts at most {MAX_WORKERS}, so that many are used")
        has_defaults = threads is None and shards is None
        if shards is None:
            shards = min(len(topology.working_nodes), count)
        shards = arguments.integer("shards", shards, 1, _MAX_THREADS)
        if threads is not None and shards > count:
            raise ArgumentError(f"{shards} shards need at least as many threads, not {count}")
        target_row, _, modules = choose_modules(target)
        whole = topology.thread_pool(min(max(count, shards), MAX_WORKERS), min(shards, MAX_WORKERS))
        tuning = stored_tuning(target_row, topology)
        if has_defaults and tuning.shards == 1:
            whole = dataclasses.replace(whole, shards=())
        self._execution = ExecutionContext(target_row, modules, whole, is_named=bool(named_target(target)))
        self._execution.set_amx_thresholds(tuning.tile_rows)
        if has_defaults:
            self._execution.decode_on(topology.fewer(whole, tuning.decode_threads, tuning.decode_spins))

    @property
    def threads(self) -> int:
        return len(self._execution.whole.masks)

    @property
    def shards(self) -> int:
        return len(self._execution.placements)

    @property
    def target(self) -> str:
        return self._execution.target.name

    def sync(self, allow_pending: int = 0) -> None:
        """Waits until at most `allow_pending` submitted calls remain. Raises the first error since the last sync."""
        self._execution.queue.sync(arguments.integer("allow_pending", allow_pending, 0))

    def close(self) -> None:
        """Finishes the submitted calls and stops the threads. Any later use of the runtime raises an error."""
        self._execution.close()

    def __repr__(self) -> str:
        return f"Runtime(threads={self.threads}, shards={self.shards}, target={self.target!r})"


_default: Runtime | None = None
_default_lock = new_lock()


def execution_of(runtime: Runtime | None) -> ExecutionContext:
    """Resolves a `runtime=` argument. None selects the shared default runtime."""
    global _default
    if runtime is None:
        with _default_lock:
            runtime = _default = _default or Runtime()
    if not isinstance(runtime, Runtime):
        raise ArgumentError(f"runtime must be a ktiree.Runtime, not {type(runtime).__name__}")
    return runtime._execution
