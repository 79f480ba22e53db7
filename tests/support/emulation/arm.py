"""Runs ARM modules with IREE's own `iree-run-module`, under qemu."""

import functools
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import iree.runtime
import numpy as np
import pytest

from ktiree.runtime.buffers import FLOAT_NAMES, Buffer
from ktiree.utils.files import BUILT_KERNELS, locked

LIBRARIES = Path("/usr/aarch64-linux-gnu")
SCRATCH_BYTES = 2**27


class QemuDevice:
    """Stands in for a `Device`. Each call is a process, which takes and leaves its arguments in files."""

    def __init__(self):
        if not (shutil.which("qemu-aarch64") and (LIBRARIES / "lib/libstdc++.so.6").exists()):
            pytest.skip("ARM modules need the packages qemu-user, libc6-arm64-cross and libstdc++6-arm64-cross")
        self._command = ["qemu-aarch64", "-cpu", "max", "-L", LIBRARIES, _tool(), "--device=local-sync"]

    def call(self, module, name, *arguments):
        declaration = module.lookup(name)[0].reflection["iree.abi.declaration"].partition("->")[0]
        outputs = re.findall(r"%input(\d+): [^%]*iree\.abi\.output = (\d+)", declaration)
        results = [arguments[int(index)].array for index, _ in sorted(outputs, key=lambda pair: pair[1])]
        with tempfile.TemporaryDirectory() as folder:
            flags = _input_flags(arguments, Path(folder))
            flags += [f"--input={SCRATCH_BYTES}xi8"] if module.lookup(name)[1] else []
            flags += [f"--output=@{folder}/out{i}.bin" for i in range(len(results))]
            if module.parameters:
                flags.append(f"--parameters=model={_archive(module.parameters, Path(folder, 'model.irpa'))}")
            command = [*self._command, f"--module={module.path}", f"--function={name}", *flags]
            run = subprocess.run(command, capture_output=True, text=True, check=False)
            assert run.returncode == 0, run.stderr
            for i, result in enumerate(results):
                result[...] = np.fromfile(f"{folder}/out{i}.bin", result.dtype).reshape(result.shape)

    def run(self, call):
        self.call(call.module, call.name, *call.arguments)

    def close(self):
        pass


def _input_flags(arguments, folder):
    """Returns the `--input` flags of IREE's tools for `arguments`, and writes the arrays to files in `folder`."""
    flags = []
    for index, argument in enumerate(arguments):
        if isinstance(argument, Buffer):
            (array := argument.array).tofile(file := folder / f"{index}.bin")
            element = FLOAT_NAMES.get(array.dtype) or f"{array.dtype.kind.replace('u', 'i')}{8 * array.itemsize}"
            flags.append(f"--input={'x'.join([*map(str, array.shape), element])}=@{file}")
        else:
            flags.append(f"--input={argument}")
    return flags


def _archive(parameters, path):
    index = iree.runtime.ParameterIndex()
    for name, array in parameters.items():
        index.add_buffer(name, array)
    index.create_archive_file(str(path))
    return path


@functools.cache
def _tool():
    version = importlib.metadata.version("iree-base-runtime")
    folder = BUILT_KERNELS / f"iree-{version}-aarch64"
    with locked(BUILT_KERNELS):
        if not folder.exists():
            options = ["--quiet", "--no-deps", "--platform=manylinux_2_28_aarch64", f"--target={folder}"]
            subprocess.run(
                [sys.executable, "-m", "pip", "install", *options, f"iree-base-runtime=={version}"], check=True
            )
    return folder / "iree/_runtime_libs/iree-run-module"
