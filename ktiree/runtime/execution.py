"""The internal side of a `Runtime`."""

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
        """`modules` replace the installed ones. `is_named` tells that the user chose the target."""
        self.target, self.is_named, self.whole, self.placements = target, is_named, whole, parts
        self._modules = {name: Module(path) for name, path in modules.items()}
        # The shards have the same cores as `workers`, so they take turns with it.
        self.lock = new_lock(guards_device=True)
        self.workers, self.inline = Device(whole, self.lock), Device()
        self.shards = [Device(part, self.lock, binds=True) for part in parts] if len(parts) > 1 else [self.workers]
        self.decoders = self.workers  # For a model's steps of a few tokens.
        self.queue = TaskQueue()
        self.copies_weights = False  # To its nodes, even with one shard, since the process allocates on others.
        self._tile_rows: TileRows | None = None

    def use_tiles_from(self, rows: TileRows | None) -> None:
        self._tile_rows = rows
        for device in self._devices():
            device.use_tiles_from(rows)

    def decode_on(self, placement: Placement) -> None:
        """Other workers than all, which share their cores and so take turns with them."""
        with self.lock:
            if self.decoders is not self.workers:
                self.decoders.close()
            self.decoders = self.workers
            if placement != self.whole:
                self.decoders = Device(placement, self.lock)
                self.decoders.use_tiles_from(self._tile_rows)

    def module(self, name: str) -> Module:
        return self._modules.get(name) or operator_module(name, self.target)

    def call(self, module: str, function: str, *operands: Argument) -> None:
        self.workers.call(self.module(module), function, *operands)

    def run_chain(self, queue_calls: Callable[[Chain], None]) -> None:
        """Has the devices to itself while `queue_calls` fills a chain, and waits for them, also after an error."""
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
