"""An IREE device, with the contexts and scratch memory of the calls that run on it."""

import os
import weakref
from collections.abc import Iterator, Sequence

import iree.runtime as rt
import numpy as np
from iree.runtime._binding import create_hal_driver  # Unlike get_driver, it reads the flags anew.
from numpy.typing import DTypeLike

from ktiree.errors import Error
from ktiree.runtime.buffers import Array, Buffer, empty, reserve
from ktiree.runtime.modules import Module
from ktiree.runtime.process import Lock, call_without_preempting, never_destroy, new_lock, pinning_new_workers
from ktiree.runtime.topology import Placement
from ktiree.runtime.tuning import TileRows

Argument = Buffer | int | float

_flags_lock = new_lock()  # IREE's flags belong to the whole process.
_devices: "weakref.WeakSet[Device]" = weakref.WeakSet()


class Call:
    """A function with its arguments. Repeated runs reuse the packed arguments and the scratch size."""

    __slots__ = ("__weakref__", "arguments", "device", "function", "module", "name", "packed", "scratch_version")

    function: rt.VmFunction
    packed: rt.VmVariantList  # With the scratch memory, if the function takes any.

    def __init__(self, device: "Device", module: Module, name: str, arguments: Sequence[Argument]) -> None:
        self.device, self.module, self.name, self.arguments = device, module, name, arguments
        self.scratch_version: object = None


class _Queue:
    """What a device needs for calls that take fences. None of it may outlive the device."""

    def __init__(self, device: rt.HalDevice) -> None:
        self.semaphore, self.value = device.create_semaphore(0), 0
        self.fences = rt.HalFence(0), rt.HalFence(1)  # Nothing to wait for, and the semaphore's next value.
        self.packed = weakref.WeakKeyDictionary[Call, rt.VmVariantList]()
        # The running call's results, which stay empty if it was interrupted before it was made, and what it uses.
        self.running: tuple[rt.VmVariantList, object] | None = None


class Device:
    """Runs one call at a time. Its threads start on first use, and again in a forked child."""

    _device: rt.HalDevice | None
    _contexts: weakref.WeakKeyDictionary[Module, rt.VmContext]
    _scratch: Buffer
    _scratch_version: object  # Changes with `_scratch`, so that a call need not keep old memory alive to compare.
    _queue: _Queue | None

    def __init__(self, placement: Placement | None = None, lock: Lock | None = None) -> None:
        """Without a placement, calls run on the caller's thread, which saves waking a worker.

        Devices that share a `lock` never run at the same time.
        """
        self.placement = placement
        self.may_spin = bool(placement and placement.may_spin)
        self._lock = lock or new_lock(guards_device=True)
        self._closed = False
        self._tile_rows: TileRows | None = None
        self._reset()
        _devices.add(self)

    def call(self, module: Module, name: str, *arguments: Argument) -> None:
        """Runs a function and waits for it. The function writes its results into its arguments."""
        self.run(Call(self, module, name, arguments))

    def run(self, call: Call) -> None:
        with self._lock:
            self._invoke(call, rt.VmVariantList(2))

    def evaluate(
        self, module: Module, name: str, arguments: Sequence[Argument], types: Sequence[DTypeLike]
    ) -> list[Array]:
        """Runs a function that allocates results of `types`. Returns copies, which can outlive the device."""
        with self._lock:
            results = rt.VmVariantList(len(types))
            try:
                self._invoke(Call(self, module, name, arguments), results)
                return [_copied(results, index, type) for index, type in enumerate(types)]
            except KeyboardInterrupt:
                never_destroy(self._device)  # The traceback keeps the results alive, and they need their device.
                raise

    def submit(self, call: Call) -> None:
        """Starts a function that takes fences, after this device's earlier calls. `finish` waits for it."""
        with self._lock:
            self.finish()
            queue = self._queue = self._queue or _Queue(self.start())
            context = self._contexts.get(call.module) or self.load(call.module)
            if call.scratch_version is not self._scratch_version or call not in queue.packed:
                call.scratch_version = None
                try:
                    self._prepare(call, queue.fences)
                    queue.packed[call] = call.packed
                finally:
                    call.packed = None
            queue.value += 1
            queue.fences[1].insert(queue.semaphore, queue.value)
            # Ctrl-C can arrive just before or after `invoke`, so record the call first.
            queue.running = (results := rt.VmVariantList(2)), (call, self._scratch)
            context.invoke(call.function, queue.packed[call], results)

    def finish(self) -> None:
        with self._lock:
            if (queue := self._queue) and queue.running:
                if len(queue.running[0]) and queue.semaphore.query() < queue.value:
                    call_without_preempting(queue.semaphore.wait, queue.value)
                queue.running = None

    def release_scratch(self) -> None:
        """Frees the scratch memory. The next call allocates what it needs."""
        with self._lock:
            self.finish()
            self._use_scratch(reserve((1,), np.uint8, huge_pages=False))

    def start(self) -> rt.HalDevice:
        with self._lock:
            if self._closed:
                raise Error("this runtime is closed")
            self._device = self._device or self._create()
            return self._device

    def load(self, module: Module) -> rt.VmContext:
        """Instantiates a module on this device, which otherwise happens at the module's first call."""
        with self._lock:
            context = module.instantiate(self.start())
            for name, arguments in self._setup_calls(module):
                if module.has(name):
                    context.invoke(module.lookup(name)[0], _pack(arguments, ()), rt.VmVariantList(1))
            self._contexts[module] = context
            return context

    def set_amx_thresholds(self, rows: TileRows | None) -> None:
        """Sets the row counts from which AMX is used, for all later calls. None selects the kernels' defaults."""
        with self._lock:
            self.finish()
            self._tile_rows = rows
            self._reset()

    def close(self) -> None:
        with self._lock:
            self.finish()
            self._closed = True
            self._reset()

    def _invoke(self, call: Call, results: rt.VmVariantList) -> None:
        if self._queue:
            self.finish()
        context = self._prepare(call)
        if self.placement:
            call_without_preempting(context.invoke, call.function, call.packed, results)
        else:
            context.invoke(call.function, call.packed, results)

    def _setup_calls(self, module: Module) -> Iterator[tuple[str, tuple[Argument, ...]]]:
        """Yields the calls that configure a newly loaded module for its weights and this device's workers."""
        yield "set_weight_shards", (module.weight_shards,)
        if module.is_paged:
            yield "read_experts_ahead", ()
        if self._tile_rows:
            yield "set_tile_rows", (Buffer(np.array(self._tile_rows, np.int64)),)
        if self.may_spin:
            yield "keep_workers_awake", ()
        if self.placement and self.placement.shards:
            yield "set_shards", (Buffer(np.array(self.placement.shard_of_worker, np.int64)),)

    def _prepare(self, call: Call, fences: tuple[rt.HalFence, ...] = ()) -> rt.VmContext:
        """Looks up the call's function, sizes the scratch memory and packs the arguments, unless that is cached."""
        context = self._contexts.get(call.module) or self.load(call.module)
        if call.scratch_version is not self._scratch_version:
            call.packed = self._packed(call, fences)
            call.function, scratch_size = call.module.lookup(call.name)
            if scratch_size is not None:
                results = rt.VmVariantList(1)
                context.invoke(scratch_size, call.packed, results)
                # IREE would overrun a scratch buffer that is too small.
                if (needed := results.get_variant(0)) > self._scratch.array.size:
                    self._use_scratch(reserve((2 * needed,), np.uint8, huge_pages=True))
                    call.packed = self._packed(call, fences)
            call.scratch_version = self._scratch_version
        return context

    def _packed(self, call: Call, fences: tuple[rt.HalFence, ...]) -> rt.VmVariantList:
        takes_scratch = call.module.lookup(call.name)[1] is not None
        return _pack((*call.arguments, self._scratch) if takes_scratch else call.arguments, fences)

    def _create(self) -> rt.HalDevice:
        if self.placement is None:
            return create_hal_driver("local-sync").create_default_device()
        masks = self.placement.masks
        with _flags_lock:
            # One thread pool of unpinned workers. Naming more nodes would create a thread pool for each.
            counts = (f"--task_topology_{flag}={len(masks)}" for flag in ("group_count", "max_group_count"))
            rt.flags.parse_flags("--task_topology_nodes=0", *counts)
            with pinning_new_workers(masks):
                return create_hal_driver("local-task").create_default_device()

    def _reset(self) -> None:
        self._queue = None
        self._contexts = weakref.WeakKeyDictionary()
        self._device = None
        self._use_scratch(reserve((1,), np.uint8, huge_pages=False))

    def _use_scratch(self, memory: Array) -> None:
        self._scratch_version = object()
        self._scratch = Buffer(memory)


def _pack(arguments: Sequence[Argument], fences: tuple[rt.HalFence, ...]) -> rt.VmVariantList:
    packed = rt.VmVariantList(len(arguments) + len(fences))
    for argument in arguments:
        if isinstance(argument, Buffer):
            packed.push_ref(argument.view)
        elif isinstance(argument, int):
            packed.push_int(argument)
        else:
            packed.push_float(argument)
    for fence in fences:
        packed.push_ref(fence)
    return packed


def _copied(results: rt.VmVariantList, index: int, dtype: DTypeLike) -> Array:
    if isinstance(result := results.get_variant(index), int | float):
        return np.array(result).astype(dtype)
    view = results.get_as_object(index, rt.HalBufferView)
    copy = empty(view.shape, dtype)
    if copy.size:
        copy.reshape(-1).view(np.uint8)[:] = view.map().asarray([copy.nbytes], np.dtype(np.uint8))
    return copy


def _abandon_inherited_devices() -> None:
    # A forked child has none of their threads, so using or destroying a device would hang.
    for device in _devices:
        never_destroy(device._device, device._queue, *device._contexts.values())
        device._reset()


os.register_at_fork(after_in_child=_abandon_inherited_devices)
