"""The internal state of a `Runtime`."""

from collections.abc import Callable
from pathlib import Path

from ktiree.runtime.chain import Chain
from ktiree.runtime.device import Argument, Device
from ktiree.runtime.modules import Module, operator_module
from ktiree.runtime.process import new_lock
from ktiree.runtime.task_queue import TaskQueue
from ktiree.runtime.topology import Placement
from ktiree.runtime.tuning import TileRows
from ktiree.tables.targets import Target


class ExecutionContext:
    """A runtime's devices, operator modules, lock and task queue."""

    def __init__(
        self, target: Target, modules: dict[str, Path], whole: Placement, parts: list[Placement], *, is_named: bool
    ) -> None:
        """`modules` override the installed modules. `is_named` is true if the user chose the target."""
        self.target, self.is_named, self.whole, self.placements = target, is_named, whole, parts
        self._modules = {name: Module(path) for name, path in modules.items()}
        # The shards use the same cores as `workers`, so they all share one lock.
        self.lock = new_lock(guards_device=True)
        self.workers, self.inline = Device(whole, self.lock), Device()
        self.shards = [Device(part, self.lock, binds=True) for part in parts] if len(parts) > 1 else [self.workers]
        self.decoders = self.workers  # Runs a model's decode steps.
        self.queue = TaskQueue()
        self.copies_weights = False  # Copy even for one shard, because the process allocates on other nodes.
        self._tile_rows: TileRows | None = None

    def set_amx_thresholds(self, rows: TileRows | None) -> None:
        self._tile_rows = rows
        for device in self._devices():
            device.set_amx_thresholds(rows)

    def decode_on(self, placement: Placement) -> None:
        """Runs decode steps on `placement`. Its workers use the same cores as `workers`, and so the same lock."""
        with self.lock:
            if self.decoders is not self.workers:
                self.decoders.close()
            self.decoders = self.workers
            if placement != self.whole:
                self.decoders = Device(placement, self.lock)
                self.decoders.set_amx_thresholds(self._tile_rows)

    def module(self, name: str) -> Module:
        return self._modules.get(name) or operator_module(name, self.target)

    def call(self, module: str, function: str, *operands: Argument) -> None:
        self.workers.call(self.module(module), function, *operands)

    def run_chain(self, queue_calls: Callable[[Chain], None]) -> None:
        """Holds the lock while `queue_calls` fills a chain, and waits for the calls, even after an error."""
        with self.lock:
            chain = Chain([self.workers, *self.shards])
            try:
                chain.wait()  # A second Ctrl-C may have cut the last chain's wait short.
                queue_calls(chain)
                chain.wait()
            except BaseException:
                chain.wait()
                raise

    def release_scratch(self) -> None:
        for device in self._devices():
            device.release_scratch()

    def close(self) -> None:
        self.queue.close()
        for device in self._devices():
            device.close()

    def _devices(self) -> list[Device]:
        return [self.workers, self.decoders, self.inline, *self.shards]
