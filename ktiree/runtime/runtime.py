"""The public handle on a target and its worker threads."""

from collections.abc import Sequence
from pathlib import Path

from ktiree import arguments
from ktiree.compiler.module_folder import choose_modules
from ktiree.errors import ArgumentError
from ktiree.runtime.chain import Chain
from ktiree.runtime.closing import Closing
from ktiree.runtime.device import Argument, Device
from ktiree.runtime.modules import Module, operator_module
from ktiree.runtime.process import Lock
from ktiree.runtime.task_queue import TaskQueue
from ktiree.runtime.topology import Placement, detect_topology
from ktiree.targets import Target, named_target

_MOST_THREADS = 1024


class Runtime(Closing):
    """Worker threads, and the kernels of one CPU target.

    Args:
        threads: By default one per physical core that the affinity mask and the cgroup quota allow.
        shards: How many parts the experts are split into, each with its own threads and memory. By default one
            per NUMA node.
        target: By default `KTIREE_TARGET`, or else the best that this CPU runs.
        nodes: The NUMA nodes to use. By default all that have CPUs in the affinity mask.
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
        count = topology.default_threads if threads is None else arguments.integer("threads", threads, 1, _MOST_THREADS)
        if shards is None:
            shards = min(len(topology.working_nodes), count)
        shards = arguments.integer("shards", shards, 1, _MOST_THREADS)
        if threads is not None and shards > count:
            raise ArgumentError(f"{shards} shards need at least as many threads, not {count}")
        target_row, _, modules = choose_modules(target)
        whole, parts = topology.place(count, 1)[0], topology.place(max(count, shards), shards)
        self._kernels = Kernels(target_row, modules, whole, parts, is_named=bool(named_target(target)))

    @property
    def threads(self) -> int:
        return sum(len(placement.masks) for placement in self._kernels.placements)

    @property
    def shards(self) -> int:
        return len(self._kernels.shards)

    @property
    def target(self) -> str:
        return self._kernels.target.name

    def sync(self, allow_pending: int = 0) -> None:
        """Waits until at most `allow_pending` submitted calls remain, and raises the first failure since last time."""
        self._kernels.queue.sync(arguments.integer("allow_pending", allow_pending, 0))

    def close(self) -> None:
        """Finishes what has been submitted, and stops the threads. Whatever uses them raises an error from then on."""
        self._kernels.close()

    def __repr__(self) -> str:
        return f"Runtime(threads={self.threads}, shards={self.shards}, target={self.target!r})"


class Kernels:
    """The side of a runtime that the rest of the package uses."""

    def __init__(
        self, target: Target, modules: dict[str, Path], whole: Placement, parts: list[Placement], *, is_named: bool
    ) -> None:
        """`modules` replace the installed ones. `is_named` tells that the user chose the target."""
        self.target, self.is_named, self.whole, self.placements = target, is_named, whole, parts
        self._modules = {name: Module(path) for name, path in modules.items()}
        # The shards have the same cores as `workers`, so they take turns with it.
        self.lock = Lock(held_at_exit=True)
        self.workers, self.inline = Device(whole, self.lock), Device()
        self.shards = [Device(part, self.lock, binds=True) for part in parts] if len(parts) > 1 else [self.workers]
        self.queue = TaskQueue()

    def module(self, name: str) -> Module:
        return self._modules.get(name) or operator_module(name, self.target)

    def call(self, module: str, function: str, *operands: Argument) -> None:
        self.workers.call(self.module(module), function, *operands)

    def chain(self) -> Chain:
        return Chain([self.workers, *self.shards], self.lock)

    def close(self) -> None:
        self.queue.close()
        for device in (self.workers, self.inline, *self.shards):
            device.close()


_default: Runtime | None = None
_default_lock = Lock()


def kernels_of(runtime: Runtime | None) -> Kernels:
    """Resolves a `runtime=` argument. Everything that is given none shares one."""
    global _default
    if runtime is None:
        with _default_lock:
            runtime = _default = _default or Runtime()
    if not isinstance(runtime, Runtime):
        raise ArgumentError(f"runtime must be a ktiree.Runtime, not {type(runtime).__name__}")
    return runtime._kernels
