"""Times each dispatch of a call. IREE's profiler has no Python binding, so its command-line tools rerun the call."""

import bisect
import json
import math
import re
import shutil
import statistics
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import iree.runtime as rt

from ktiree.errors import Error
from ktiree.runtime.buffers import FLOAT_NAMES, Buffer
from ktiree.runtime.device import Argument
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.modules import Module

_TOOLS = Path(rt.__file__).parents[1] / "_runtime_libs"


class Dispatch(NamedTuple):
    kernel: str
    workgroups: int
    core_seconds: float  # Summed over its workgroups.


Phase = list[Dispatch]  # The dispatches between two barriers.


def profile_call(
    execution: ExecutionContext,
    module: Module,
    name: str,
    arguments: Sequence[Argument],
    repeats: int,
    *,
    parameters: Path | None = None,
    trace: Path | None = None,
) -> list[Phase]:
    """Returns the phases of one call, with median times. IREE's raw profile of all repeats is saved to `trace`."""
    threads, scratch = len(execution.whole.masks), execution.workers.scratch_bytes(module, name, *arguments)
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder, "profile")
        _run(
            "iree-benchmark-module",
            *("--device=local-task", "--task_topology_nodes=0"),
            *(f"--task_topology_{flag}={threads}" for flag in ("group_count", "max_group_count")),
            *(f"--module={module.path}", f"--function={name}", f"--benchmark_min_time={repeats}x"),
            *([f"--parameters=model={parameters}"] if parameters else []),
            *(*input_flags(arguments, Path(folder)), f"--input={scratch}xi8"),
            *("--device_profiling_mode=host-execution,executable-metadata", f"--device_profiling_output={profile}"),
        )
        if trace:
            shutil.copyfile(profile, trace)
        return _phases(profile)


def core_utilization(phases: Sequence[Phase], cores: int) -> float:
    """Returns an upper bound on the utilization of `cores` cores, ignoring barriers and memory stalls."""

    def work(phase: Phase) -> float:
        return sum(each.core_seconds for each in phase)

    def duration(phase: Phase) -> float:
        in_rounds = (each.core_seconds / each.workgroups * math.ceil(each.workgroups / cores) for each in phase)
        return max(work(phase) / cores, *in_rounds)

    return sum(map(work, phases)) / (cores * sum(map(duration, phases)))


def _phases(profile: Path) -> list[Phase]:
    listed = _rows("dispatch", "--dispatch_events", str(profile))
    repeats = defaultdict[int, list[dict[str, Any]]](list)
    for event in listed:
        if event["type"] == "host_dispatch_event" and event["tile_count"]:
            repeats[event["command_index"]].append(event)
    commands = [row for row in _rows("command", str(profile)) if "barrier" in row.get("op", "")]
    barriers = sorted({row["command_index"] for row in commands})
    phases = defaultdict[int, Phase](list)
    for index, events in sorted(repeats.items()):
        kernel = re.sub(r".*_dispatch_\d+_", "linalg ", events[0]["key"])
        seconds = statistics.median(event["tile_duration_sum_ns"] for event in events) / 1e9
        phases[bisect.bisect(barriers, index)].append(Dispatch(kernel, events[0]["tile_count"], seconds))
    return list(phases.values())


def _rows(*arguments: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in _run("iree-profile", *arguments, "--format=jsonl").splitlines()]


def input_flags(arguments: Sequence[Argument], folder: Path) -> list[str]:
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


def _run(tool: str, *flags: str) -> str:
    result = subprocess.run([_TOOLS / tool, *flags], capture_output=True, text=True, check=False)
    if result.returncode:
        raise Error(f"{tool} failed with status {result.returncode}: {result.stderr[-2000:]}")
    return result.stdout
