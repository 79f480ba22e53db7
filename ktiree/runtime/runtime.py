"""The public handle on a target and a pool of worker threads."""

from pathlib import Path

from ktiree import arguments
from ktiree.compiler.module_folder import choose_modules
from ktiree.errors import ArgumentError
from ktiree.runtime.closing import Closing
from ktiree.runtime.device import Argument, Device
from ktiree.runtime.modules import Module, operator_module
from ktiree.runtime.process import Lock
from ktiree.runtime.topology import detect_topology
from ktiree.targets import Target, named_target

_MOST_THREADS = 1024


class Runtime(Closing):
    """Worker threads, and the kernels of one CPU target.

    Args:
        threads: By default one per physical core that the affinity mask and the cgroup quota allow.
        shards: How many parts the experts are split into. Only 1 is supported.
        target: By default `KTIREE_TARGET`, or else the best that this CPU runs.
    """

    def __init__(self, *, threads: int | None = None, shards: int | None = None, target: str | None = None) -> None:
        if shards is not None and arguments.integer("shards", shards, 1) != 1:
            raise ArgumentError(f"shards must be 1, not {shards}: experts are not split across NUMA nodes")
        topology = detect_topology()
        wanted = topology.default_threads if threads is None else threads
        self._threads = arguments.integer("threads", wanted, 1, _MOST_THREADS)
        target_row, _, modules = choose_modules(target)
        # Pinning to some of the cores would crowd every such process onto the same ones.
        workers = Device(self._threads, pinned=self._threads == topology.cores)
        self._kernels = Kernels(target_row, workers, modules, is_named=bool(named_target(target)))

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def target(self) -> str:
        return self._kernels.target.name

    def close(self) -> None:
        """Stops the threads. Whatever uses this runtime raises an error from then on."""
        self._kernels.close()

    def __repr__(self) -> str:
        return f"Runtime(threads={self.threads}, target={self.target!r})"


class Kernels:
    """The side of a runtime that the rest of the package uses."""

    def __init__(self, target: Target, workers: Device, modules: dict[str, Path], *, is_named: bool) -> None:
        """`modules` replace the installed ones. `is_named` tells that the user chose the target."""
        self.target, self.is_named = target, is_named
        self._modules = {name: Module(path) for name, path in modules.items()}
        self.workers = workers
        self.inline = Device(0)

    def module(self, name: str) -> Module:
        return self._modules.get(name) or operator_module(name, self.target)

    def call(self, module: str, function: str, *operands: Argument) -> None:
        self.workers.call(self.module(module), function, *operands)

    def close(self) -> None:
        self.workers.close()
        self.inline.close()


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
