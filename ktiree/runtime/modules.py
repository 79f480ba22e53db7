"""Loads compiled modules."""

import ctypes
import functools
import mmap
from collections.abc import Mapping
from pathlib import Path

import iree.runtime as rt

from ktiree.compiler.operators import OPERATOR_MODULES, build_operator_module, building_target
from ktiree.errors import Error
from ktiree.runtime.buffers import Array
from ktiree.runtime.process import never_destroy
from ktiree.tables.targets import Target
from ktiree.utils.files import BUILT_KERNELS, IS_CHECKOUT, content_hash

# Objects that are alive at exit, some on purpose, are no reason to print a report.
rt._binding.disable_leak_checker()
_INSTANCE = rt.VmInstance()

# Parameters are ranges of this handle. Freeing a handle takes the GIL, and IREE may do that on a worker thread, which
# deadlocks if the caller holds the GIL and closes the device. So there is a single handle, which is never freed.
_ALL_MEMORY = rt.FileHandle.wrap_memory((ctypes.c_char * 2**62).from_address(mmap.PAGESIZE))
never_destroy(_ALL_MEMORY)
# Freeing bytecode takes the GIL too, and a worker holds the bytecode of a call for a moment after that call has ended.
# So bytecode is never freed, and equal modules share theirs.
_BYTECODE: dict[str, rt.VmModule] = {}
never_destroy(_BYTECODE)


class Module:
    """A compiled VMFB file and the arrays that are its IREE parameters. A module can run on any device."""

    def __init__(
        self, path: Path, parameters: Mapping[str, Array] | None = None, weight_shards: int = 1, is_paged: bool = False
    ) -> None:
        """The last two tell how a model's routed experts are arranged, and whether they are read from the disk."""
        self.path, self.weight_shards, self.is_paged = path, weight_shards, is_paged
        self.parameters = parameters or {}
        try:
            key = content_hash(data := path.read_bytes())
            self._bytecode = _BYTECODE.get(key) or _BYTECODE.setdefault(key, rt.VmModule.copy_buffer(_INSTANCE, data))
        except (OSError, ValueError, RuntimeError) as error:
            raise Error(f"cannot load the module {path}: {error}") from None
        self._functions: dict[str, tuple[rt.VmFunction, rt.VmFunction | None]] = {}

    def lookup(self, name: str) -> tuple[rt.VmFunction, rt.VmFunction | None]:
        """Returns an exported function, and the function that computes its scratch size if it has one."""
        if name not in self._functions:
            function = self._exported(name)
            query = function.reflection.get("iree.abi.transients.size")
            self._functions[name] = function, self._exported(query) if query else None
        return self._functions[name]

    def has(self, name: str) -> bool:
        return name in self._bytecode.function_names

    def argument_names(self) -> dict[str, list[str]]:
        """Returns the argument names of each function that declares them."""
        listed = {name: self._exported(name).reflection.get("arguments") for name in self._bytecode.function_names}
        return {name: arguments.split(",") for name, arguments in listed.items() if arguments}

    def instantiate(self, device: rt.HalDevice) -> rt.VmContext:
        index = rt.ParameterIndex()
        for name, array in self.parameters.items():
            index.add_from_file_handle(name, _ALL_MEMORY, array.nbytes, offset=array.ctypes.data - mmap.PAGESIZE)
        parameters = rt.create_io_parameters_module(_INSTANCE, index.create_provider(scope="model"))
        try:
            return rt.VmContext(_INSTANCE, [parameters, rt.create_hal_module(_INSTANCE, device), self._bytecode])
        except (ValueError, RuntimeError, LookupError) as error:
            raise Error(f"cannot load the module {self.path}: {error}") from None

    def _exported(self, name: str) -> rt.VmFunction:
        function = self._bytecode.lookup_function(name)
        if function is None:
            raise Error(f"the module {self.path} has no function {name}")
        return function


def installed_modules(target: Target) -> dict[str, Path]:
    """Returns the paths of the operator modules that were built for `target`, by name."""
    folders = {name: BUILT_KERNELS / building_target(name, target).name for name in OPERATOR_MODULES}
    return {name: path for name, folder in folders.items() for path in folder.glob(f"{name}-*.vmfb")}


@functools.cache
def operator_module(name: str, target: Target) -> Module:
    if IS_CHECKOUT:
        return Module(build_operator_module(name, target))
    if path := installed_modules(target).get(name):
        return Module(path)
    raise Error(f"the {name} module for {target.name} is missing from {BUILT_KERNELS}; reinstall ktiree")
