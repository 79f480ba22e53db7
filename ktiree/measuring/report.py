"""Checks and times a machine for `ktiree bench --report`. The report contains no host name, user name or path."""

import functools
import json
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ktiree
from ktiree.compiler.toolchain import iree_version
from ktiree.compiler.tools import is_installed
from ktiree.measuring import checks
from ktiree.measuring.limits import Limits
from ktiree.measuring.many_cores import Machine
from ktiree.measuring.timings import Attention, Experts, interleaved_medians
from ktiree.measuring.workloads import QWEN
from ktiree.runtime.runtime import execution_of
from ktiree.runtime.topology import available_memory, detect_topology
from ktiree.runtime.tuning import stored_tuning
from ktiree.tables.layouts import LAYOUTS
from ktiree.tables.targets import cpu_flags, cpu_name, named_target, runnable_targets
from ktiree.utils.progress import note
from ktiree.version import __version__

Table = dict[str, dict[str, float]]

_ROWS_PER_EXPERT = (1, 2, 4, 8, 16, 32, 64, 128)
_ATTENTION = {"grouped": (32, 4, (128, 128), 8192), "latent": (128, 1, (576, 512), 4096)}
_PREFILL_TOKENS = 64
_SLOW_SECONDS = 0.25  # After a call this long, no larger one is tried.
_CHECK_SECONDS = 120


def machine_report(threads: int | None, target: str | None) -> dict[str, Any]:
    """Checks all runnable targets, or only `target`, then times the runtime's target unless its checks failed."""
    start, runtime, topology = time.monotonic(), ktiree.Runtime(threads=threads, target=target), detect_topology()
    report: dict[str, Any] = {
        "format_version": 1,
        "ktiree": __version__,
        "iree": iree_version(),
        "linux": ".".join(platform.release().split(".")[:2]),
        "cpu": cpu_name(),
        "cpu_flags": sorted(cpu_flags()),
        "topology": topology.describe(),
        "available_bytes": available_memory(),
        "target": runtime.target,
        "threads": runtime.threads,
        "shards": runtime.shards,
        "tuning": stored_tuning(execution_of(runtime).target, topology).chosen(),
    }
    names = [runtime.target] if named_target(target) else [each.name for each in runnable_targets()]
    report["checks"] = found = {name: _checked(name) for name in names}
    failures = {
        name: [f"{name}: {check}" for check, result in results.items() if not result["passed"]]
        for name, results in found.items()
    }
    report["failures"] = [failure for each in failures.values() for failure in each]
    sections: dict[str, Callable[[ktiree.Runtime], dict[str, Any]]] = {
        "the limits": _limits,
        "each format": _formats,
        "attention": _attention,
        "threads and shards": _scaling,
        "whole decode steps": lambda own: _decode_steps(own, report),
    }
    for subject, measure in sections.items() if not failures[runtime.target] else ():
        note(f"Timing {subject}")
        report |= measure(runtime)
    return report | {"seconds": round(time.monotonic() - start)}


def summary(report: dict[str, Any]) -> dict[str, Any]:
    outcomes = {
        name: f"{sum(each['passed'] for each in results.values())} of {len(results)} passed"
        for name, results in report["checks"].items()
    }
    left_out = ("format_version", "cpu_flags", "failures", "tuning")
    return {name: value for name, value in (report | {"checks": outcomes}).items() if name not in left_out}


def _checked(target: str) -> dict[str, dict[str, Any]]:
    """Runs a target's checks in a subprocess, so that a crash is reported as a result."""
    note(f"Checking {target}")
    command = [sys.executable, "-P", "-m", checks.__name__, target]
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=_CHECK_SECONDS)
    except subprocess.TimeoutExpired:
        return {f"no answer in {_CHECK_SECONDS} s": {"passed": False}}
    if result.returncode < 0:
        return {f"crashed with {signal.Signals(-result.returncode).name}": {"passed": False}}
    if result.returncode:
        note(result.stderr.strip().rpartition("\n")[2])  # It may name a path, so it stays out of the report.
        return {"stopped with an error": {"passed": False}}
    return dict(json.loads(result.stdout))


def _limits(runtime: "ktiree.Runtime") -> dict[str, Any]:
    if not execution_of(runtime).target.tuned:
        return {}
    limits = Limits(runtime)
    peaks = {f"peak_gops_on_{kind}": functools.partial(limits.operations_per_s, kind) for kind in limits.peaks}
    rates = interleaved_medians({"read_gb_per_s": limits.read_bytes_per_s, **peaks}, rounds=5)
    figures = {name: round(rate / 1e9, 1) for name, rate in rates.items()}
    with ktiree.Runtime(threads=1, target=runtime.target) as one:
        alone = Limits(one)
        probes = {"core_gb_per_s": alone.read_bytes_per_s, "run_start_ns": alone.run_start_seconds}
        if execution_of(runtime).workers.may_spin and runtime.threads > 1:
            probes["line_transfer_ns"] = limits.transfer_seconds
        found = interleaved_medians(probes, rounds=5)
    return figures | {name: round(each * (1e9 if name.endswith("_ns") else 1e-9), 1) for name, each in found.items()}


def _formats(runtime: "ktiree.Runtime") -> dict[str, Any]:
    """Times the experts in each format. With AMX, it also times AVX-512 alone, to show where tiles start to win."""
    runtimes = {"gops_by_rows_per_expert": runtime}
    if execution_of(runtime).target.loads_tiles:
        runtimes["gops_without_tiles"] = ktiree.Runtime(threads=runtime.threads, target="avx512-bf16")
    tables: dict[str, Table] = {name: {format: {} for format in LAYOUTS} for name in runtimes}
    bandwidth = {}
    for format in LAYOUTS:
        experts = Experts(format, runtime)
        for name, each in runtimes.items():
            layer = experts.layer(each)
            experts.seconds(layer, 1, experts.active)
            for rows in _ROWS_PER_EXPERT:
                seconds = statistics.median(experts.seconds(layer, rows, experts.active) for _ in range(3))
                operations = rows * experts.active * experts.operations_per_row
                tables[name][format][str(rows)] = round(operations / seconds / 1e9)
                if rows == 1 and each is runtime:
                    bandwidth[format] = round(experts.active * experts.bytes_each / seconds / 1e9, 1)
                if seconds > _SLOW_SECONDS:
                    break
    return {**tables, "gb_per_s_at_one_row": bandwidth}


def _attention(runtime: "ktiree.Runtime") -> dict[str, Any]:
    table: Table = {}
    for kind, shape in _ATTENTION.items():
        for dtype in ("f16", "bf16", "q8_0", "q4_0"):
            attention = Attention(dtype, runtime, *shape)
            decode = statistics.median(attention.seconds(1) for _ in range(3))
            tokens = max(1, min(_PREFILL_TOKENS * runtime.threads // 2, 512, int(_SLOW_SECONDS / decode)))
            prefill = statistics.median(attention.seconds(tokens) for _ in range(3))
            table[f"{kind}, {dtype}"] = {
                "decode_gb_s": round(attention.bytes_each / decode / 1e9, 1),
                "decode_gops": round(attention.operations_per_token / decode / 1e9),
                "prefill_gops": round(tokens * attention.operations_per_token / prefill / 1e9),
            }
    return {"attention": table}


def _scaling(runtime: "ktiree.Runtime") -> dict[str, Any]:
    """Times an int4 expert layer by threads and shards, with one token and with 32 rows per expert."""
    experts, table = Experts("int4", runtime), Table()
    for threads, shards in _settings(runtime):
        with ktiree.Runtime(threads=threads, shards=shards, target=runtime.target) as own:
            layer, sizes = experts.layer(own), [(1, QWEN.routes), (32, experts.active)]
            one, many = interleaved_medians(
                {size: functools.partial(experts.seconds, layer, *size) for size in sizes}
            ).values()
        table[f"threads {threads}, shards {shards}"] = {
            "decode_gb_s": round(QWEN.routes * experts.bytes_each / one / 1e9, 1),
            "prefill_gops": round(32 * experts.active * experts.operations_per_row / many / 1e9),
        }
    return {"scaling": table}


def _decode_steps(runtime: "ktiree.Runtime", report: Mapping[str, Any]) -> dict[str, Any]:
    """Times a model's decode step by threads and shards, beside the time that the `report`'s constants predict."""
    if "read_gb_per_s" not in report or not is_installed("iree.compiler"):
        return {}
    from ktiree.measuring.decode_steps import decode_figures, thin_model

    rates = {"bytes_per_s": 1e9 * report["read_gb_per_s"], "core_bytes_per_s": 1e9 * report["core_gb_per_s"]}
    latencies = {
        "transfer_seconds": 1e-9 * report.get("line_transfer_ns", 0),
        "run_start_seconds": 1e-9 * report["run_start_ns"],
    }
    table: Table = {}
    with tempfile.TemporaryDirectory() as folder:
        source = thin_model(Path(folder), runtime)
        for threads, shards in _settings(runtime):
            with (
                ktiree.Runtime(threads=threads, shards=shards, target=runtime.target) as own,
                ktiree.load(source, runtime=own, progress=False) as model,
            ):
                machine = Machine(threads, shards, **rates, **latencies)
                table[f"threads {threads}, shards {shards}"] = decode_figures(model, machine)
    return {"decode_steps": table}


def _settings(runtime: "ktiree.Runtime") -> list[tuple[int, int]]:
    """Lists the numbers of threads and of shards to time."""
    nodes, most = runtime.shards, runtime.threads
    counts = {most, max(1, 3 * most // 4), *(2**power for power in range(most.bit_length()))}
    sharded = [(most, shards) for shards in (nodes, 2 * nodes) if 1 < shards <= most]
    return [(threads, 1) for threads in sorted(counts)] + sharded
