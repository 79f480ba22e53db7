"""An IREE device, with the contexts and scratch memory of the calls that run on it."""

import contextlib
import os
import weakref

import iree.runtime as rt
import numpy as np
from iree.runtime._binding import create_hal_driver  # Unlike get_driver, it reads the flags anew.

from ktiree.errors import Error
from ktiree.runtime.buffers import Buffer, reserve
from ktiree.runtime.modules import Module
from ktiree.runtime.process import Lock, call_without_preempting, never_destroy, new_workers_confined

Argument = Buffer | int | float

_flags_lock = Lock()  # IREE's flags belong to the whole process.
_devices: "weakref.WeakSet[Device]" = weakref.WeakSet()


class Device:
    """Runs one call at a time. Its threads start on first use, and again in a forked child."""

    _device: rt.HalDevice | None
    _contexts: weakref.WeakKeyDictionary[Module, rt.VmContext]
    _scratch: Buffer

    def __init__(self, workers: int, *, pinned: bool = False) -> None:
        """With no workers, calls run on the caller's thread, which saves waking one."""
        self._workers, self._pinned = workers, pinned
        self._lock = Lock(held_at_exit=True)
        self._closed = False
        self._reset()
        _devices.add(self)

    def call(self, module: Module, name: str, *arguments: Argument) -> None:
        """Runs a function to its end. Results are among the arguments."""
        function, scratch_size = module.lookup(name)
        with self._lock:
            context = self._contexts.get(module) or self.load(module)
            packed, results = self._pack(arguments), rt.VmVariantList(2)
            context.invoke(scratch_size, packed, results)
            # IREE would overrun a scratch buffer that is too small.
            if (needed := results.get_variant(0)) > self._scratch.array.size:
                self._scratch = Buffer(reserve((2 * needed,), np.uint8, huge_pages=True))
                packed = self._pack(arguments)
            if self._workers:
                call_without_preempting(context.invoke, function, packed, results)
            else:
                context.invoke(function, packed, results)

    def start(self) -> rt.HalDevice:
        with self._lock:
            if self._closed:
                raise Error("this runtime is closed")
            self._device = self._device or self._create()
            return self._device

    def load(self, module: Module) -> rt.VmContext:
        """Happens at a module's first call, unless it is wanted earlier."""
        with self._lock:
            self._contexts[module] = context = module.instantiate(self.start())
            return context

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._reset()

    def _pack(self, arguments: tuple[Argument, ...]) -> rt.VmVariantList:
        packed = rt.VmVariantList(len(arguments) + 1)
        for argument in (*arguments, self._scratch):
            if isinstance(argument, Buffer):
                packed.push_ref(argument.view)
            elif isinstance(argument, int):
                packed.push_int(argument)
            else:
                packed.push_float(argument)
        return packed

    def _create(self) -> rt.HalDevice:
        if not self._workers:
            return create_hal_driver("local-sync").create_default_device()
        with _flags_lock:
            # Without a group count, IREE pins a worker to each core in the caller's affinity mask.
            rt.flags.parse_flags(
                "--task_topology_nodes=all",
                f"--task_topology_max_group_count={self._workers}",
                f"--task_topology_group_count={0 if self._pinned else self._workers}",
            )
            with contextlib.nullcontext() if self._pinned else new_workers_confined():
                return create_hal_driver("local-task").create_default_device()

    def _reset(self) -> None:
        self._contexts = weakref.WeakKeyDictionary()
        self._device = None
        self._scratch = Buffer(reserve((1,), np.uint8, huge_pages=False))


def _abandon_inherited_devices() -> None:
    # Their threads did not come along, so using or destroying one would wait for ever.
    for device in _devices:
        never_destroy(device._device, *device._contexts.values())
        device._reset()


os.register_at_fork(after_in_child=_abandon_inherited_devices)
