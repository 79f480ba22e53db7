"""Times the dispatches of a call where it really runs, by the timeline of `ukernels/executor/timeline.h`."""

import ctypes
import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ktiree.runtime.buffers import Buffer, aligned
from ktiree.runtime.device import Call

_SPAN_WORDS, _COUNT, _START = 18, 7, 8
_FIRST_CAPACITY = 256
_CALIBRATION_SECONDS = 0.05


class Span(NamedTuple):
    """Workgroups of one dispatch that a worker ran in a row, from the place `first` in the flattened grid on."""

    worker: int
    kernel: str
    phase: int
    command: int  # These two only tell the phases and the dispatches apart.
    is_serial: bool
    width: int
    workgroups: int
    first: int
    length: int
    start: float
    end: float
    bindings: tuple[int, ...]  # The addresses of the dispatch's first arrays.


class Dispatch(NamedTuple):
    kernel: str
    width: int  # Of its grid's first axis.
    workgroups: int
    core_seconds: float  # Summed over its workgroups.
    bindings: tuple[int, ...] = ()


class Phase(NamedTuple):
    dispatches: list[Dispatch]
    is_serial: bool = False  # It was run by the worker that ended the phase before it, with no barrier in between.


def record(call: Call, repeats: int, prepare: Callable[[], object] = lambda: None) -> list[list[Span]]:
    """Runs a call so many times, each after `prepare`, and returns each run's spans in the order of their start."""
    workers = len(call.device.placement.masks) if call.device.placement else 1

    def set_timeline(capacity: int) -> Buffer:
        spans = Buffer(aligned(np.full((workers, capacity, _SPAN_WORDS), 0)))
        kept.append(spans)
        call.device.call(call.module, "set_timeline", spans)
        return spans

    kept: list[Buffer] = []  # Each must outlive the workers' use of it.
    runs, capacity = list[list[list[list[int]]]](), _FIRST_CAPACITY
    try:
        first_tick, started = int(set_timeline(1).array[0, 0, _START]), time.perf_counter()
        while len(runs) < repeats:
            spans = set_timeline(capacity).array
            del kept[:-1]
            prepare()
            call.device.run(call)
            if (needed := spans[:, 0, _COUNT].max() + 1) < capacity:
                runs.append([own[1 : 1 + own[0, _COUNT]].tolist() for own in spans])
            capacity = max(capacity, 2 * needed)
        time.sleep(_CALIBRATION_SECONDS)
    finally:
        last_tick = int(set_timeline(1).array[0, 0, _START])
    tick = (time.perf_counter() - started) / (last_tick - first_tick)
    return [sorted(_spans(run, first_tick, tick), key=lambda span: span.start) for run in runs]


def phases_of(runs: Sequence[Sequence[Span]]) -> list[Phase]:
    """Returns the phases of a call that have any workgroups. Each workgroup counts with its median time."""
    commands = {span.command: span for span in runs[0]}
    seconds = {command: np.zeros((len(runs), span.workgroups)) for command, span in commands.items()}
    for index, run in enumerate(runs):
        for span in run:
            seconds[span.command][index, span.first : span.first + span.length] = (span.end - span.start) / span.length
    phases: dict[int, Phase] = {}
    for span in sorted(commands.values(), key=lambda span: span.start):
        phases.setdefault(span.phase, Phase([], span.is_serial))
    for command, span in sorted(commands.items()):
        dispatch = Dispatch(
            span.kernel, span.width, span.workgroups, float(np.median(seconds[command], axis=0).sum()), span.bindings
        )
        phases[span.phase].dispatches.append(dispatch)
    return list(phases.values())


def write_trace(runs: Sequence[Sequence[Span]], path: Path) -> None:
    """Writes the spans in the Trace Event Format, which Perfetto shows with one track for each worker."""
    events = [
        {"name": span.kernel, "ph": "X", "pid": 0, "tid": span.worker}
        | {"ts": round(1e6 * span.start, 2), "dur": round(1e6 * (span.end - span.start), 2)}
        | {"args": {"first workgroup": span.first, "workgroups": span.length}}
        for span in itertools.chain(*runs)
    ]
    path.write_text(json.dumps({"traceEvents": events}))


def _spans(by_worker: Sequence[Sequence[Sequence[int]]], first_tick: int, tick: float) -> Iterator[Span]:
    for worker, rows in enumerate(by_worker):
        for name, phase, command, is_serial, width, workgroups, first, count, start, end, *bindings in rows:
            stem, is_generated, operation = ctypes.string_at(name).decode().partition("_dispatch_")
            kernel = f"linalg {operation.partition('_')[2]}" if is_generated else stem
            times = tick * (start - first_tick), tick * (end - first_tick)
            place = width, workgroups, first, count
            yield Span(worker, kernel, phase, command, bool(is_serial), *place, *times, tuple(bindings))
