"""The internal side of a `Runtime`."""

from pathlib import Path

from ktiree.runtime.chain import Chain
from ktiree.runtime.device import Argument, Device
from ktiree.runtime.modules import Module, operator_module
from ktiree.runtime.process import Lock
from ktiree.runtime.task_queue import TaskQueue
from ktiree.runtime.topology import Placement
from ktiree.targets import Target


class ExecutionContext:
    """A runtime's devices, operator modules, lock and task queue."""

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
