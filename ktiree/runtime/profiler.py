"""Times each kernel of a call. IREE's profiler has no Python binding, so its tools run the call again."""

import json
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import iree.runtime as rt

from ktiree.errors import Error
from ktiree.runtime.buffers import FLOAT_NAMES, Buffer
from ktiree.runtime.device import Argument
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.modules import Module

_TOOLS = Path(rt.__file__).parents[1] / "_runtime_libs"


def kernel_seconds(
    execution: ExecutionContext,
    module: Module,
    name: str,
    arguments: Sequence[Argument],
    repeats: int,
    parameters: Path | None = None,
) -> dict[str, float]:
    """Each kernel's time in one call, as a mean over the threads, longest first."""
    threads, scratch = len(execution.whole.masks), execution.workers.scratch_bytes(module, name, *arguments)
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder, "profile")
        _run(
            "iree-benchmark-module",
            *("--device=local-task", "--task_topology_nodes=0", f"--task_topology_group_count={threads}"),
            *(f"--module={module.path}", f"--function={name}", f"--benchmark_min_time={repeats}x"),
            *([f"--parameters=model={parameters}"] if parameters else []),
            *(*input_flags(arguments, Path(folder)), f"--input={scratch}xi8"),
            *("--device_profiling_mode=host-execution", f"--device_profiling_output={profile}"),
        )
        rows = map(json.loads, _run("iree-profile", "statistics", "--format=jsonl", str(profile)).splitlines())
    nanoseconds = Counter[str]()
    for row in rows:
        if row.get("row_type") == "host_execution_function":
            nanoseconds[re.sub(r".*_dispatch_\d+_", "linalg ", row["function_name"])] += row["tile_duration_sum_ns"]
    return {kernel: total / (1e9 * threads * repeats) for kernel, total in nanoseconds.most_common()}


def input_flags(arguments: Sequence[Argument], folder: Path) -> list[str]:
    """Arguments as IREE's tools take them, with the arrays in files."""
    flags = []
    for index, argument in enumerate(arguments):
        if isinstance(argument, Buffer):
            (array := argument.array).tofile(file := folder / f"{index}.bin")
            element = FLOAT_NAMES.get(array.dtype) or f"{array.dtype.kind.replace('u', 'i')}{8 * array.itemsize}"
            flags.append(f"--input={'x'.join([*map(str, array.shape), element])}=@{file}")
        else:
            flags.append(f"--input={argument}")
    return flags


def _run(tool: str, *flags: str) -> str:
    result = subprocess.run([_TOOLS / tool, *flags], capture_output=True, text=True, check=False)
    if result.returncode:
        raise Error(f"{tool} failed with status {result.returncode}: {result.stderr[-2000:]}")
    return result.stdout
