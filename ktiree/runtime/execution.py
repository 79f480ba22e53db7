"""The internal state of a `Runtime`."""

from pathlib import Path

from ktiree.runtime.device import Argument, Device
from ktiree.runtime.modules import Module, operator_module
from ktiree.runtime.process import new_lock
from ktiree.runtime.task_queue import TaskQueue
from ktiree.runtime.topology import Placement
from ktiree.runtime.tuning import TileRows
from ktiree.tables.targets import Target


class ExecutionContext:
    """A runtime's devices, operator modules, lock and task queue."""

    def __init__(self, target: Target, modules: dict[str, Path], whole: Placement, *, is_named: bool) -> None:
        """`modules` override the installed modules. `is_named` is true if the user chose the target."""
        self.target, self.is_named, self.whole = target, is_named, whole
        self.placements = whole.shards or (whole,)
        self._modules = {name: Module(path) for name, path in modules.items()}
        self.lock = new_lock(guards_device=True)
        self.workers, self.inline = Device(whole, self.lock), Device()
        self.decoders = self.workers  # Runs a model's decode steps.
        self.queue = TaskQueue()
        self.copies_weights = False  # Copy even for one shard, because the process allocates on other nodes.
        self._tile_rows: TileRows | None = None

    @property
    def weight_shards(self) -> tuple[Placement, ...]:
        """Returns the shards to which weights are copied, if any. Only the microkernels can read such a copy."""
        return self.placements if self.target.tuned and (self.whole.shards or self.copies_weights) else ()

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

    def release_scratch(self) -> None:
        for device in self._devices():
            device.release_scratch()

    def close(self) -> None:
        self.queue.close()
        for device in self._devices():
            device.close()

    def _devices(self) -> list[Device]:
        return [self.workers, self.decoders, self.inline]
