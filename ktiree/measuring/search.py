"""Times the alternatives for each choice of a `Tuning`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import ktiree
from ktiree.engine.model import parts_of
from ktiree.measuring import workloads
from ktiree.measuring.timings import Attention, Experts, interleaved_medians
from ktiree.runtime.runtime import execution_of
from ktiree.runtime.topology import Topology
from ktiree.runtime.tuning import NO_TILES, TileRows, Tuning
from ktiree.utils.progress import note

_Choice = TypeVar("_Choice")

_ROWS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_ROUNDS = 5
_MIN_SPEEDUP = 1.03  # A smaller gain may be noise, so the default stays.


def best_of(seconds: Mapping[_Choice, float]) -> _Choice:
    """Returns the fastest choice, unless it barely beats the first one, which is the default."""
    default, fastest = next(iter(seconds)), min(seconds, key=seconds.__getitem__)
    return fastest if seconds[default] > _MIN_SPEEDUP * seconds[fastest] else default


def crossing(gains: Mapping[int, float]) -> int:
    """Returns the row count from which to use AMX tiles, given their speedup over vectors at each row count."""
    saved = {first: sum(1 - 1 / gain for rows, gain in gains.items() if rows >= first) for first in [NO_TILES, *gains]}
    return max(saved, key=saved.__getitem__)


def find_tile_rows(runtime: "ktiree.Runtime") -> TileRows:
    """Finds the row counts from which AMX tiles beat vectors. It leaves `runtime` set to always use tiles."""
    with ktiree.Runtime(threads=runtime.threads, shards=runtime.shards, target="avx512-bf16") as vectors:
        execution_of(runtime).set_amx_thresholds(TileRows(1, 1, 1, 1))
        found = []
        for format in ("q4_k", "w4a8", "bf16"):
            note(f"Timing tiles against vectors in {format}")
            experts = Experts(format, runtime)
            layers = [experts.layer(each) for each in (vectors, runtime)]
            gains = {}
            for rows in _ROWS:
                timers = (functools.partial(experts.seconds, layer, rows, experts.active) for layer in layers)
                gains[rows] = _gain(*timers)
            found.append(crossing(gains))
        note("Timing tiles against vectors in attention")
        gains = {}
        for rows in _ROWS[2::2]:
            both = (Attention("bf16", each, 4 * rows, 4, (128, 128), 8192) for each in (vectors, runtime))
            gains[rows] = _gain(*(functools.partial(attention.seconds, 1) for attention in both))
    return TileRows(found[0], found[1], found[2], crossing(gains))


def tune_layer(runtime: "ktiree.Runtime", topology: Topology) -> int:
    """Returns the best number of decode threads, by timing one token through an expert layer."""
    note("Timing threads for decoding")
    experts, counts = Experts("int4", runtime), _thread_counts(runtime, topology)

    def seconds(threads: int) -> float:
        with ktiree.Runtime(threads=threads, shards=runtime.shards, target=runtime.target) as own:
            return experts.seconds(experts.layer(own), 1, workloads.QWEN.routes)

    return best_of(interleaved_medians({threads: functools.partial(seconds, threads) for threads in counts}, _ROUNDS))


def tune_model(load: Callable[..., "ktiree.Model"], runtime: "ktiree.Runtime", topology: Topology) -> Tuning:
    """Returns the best threads, spin-waiting and shards for decode. Each shard count loads its own weights."""
    seconds: dict[Tuning, float] = {}
    # On the generic target, sharding splits sums and so would change the results' bits.
    can_choose_shards = execution_of(runtime).target.tuned
    for shards in dict.fromkeys([runtime.shards, 1] if can_choose_shards else [runtime.shards]):
        note("Timing the model on 1 shard" if shards == 1 else f"Timing the model on {shards} shards")
        with ktiree.Runtime(shards=shards, target=runtime.target) as own, load(runtime=own) as model:
            counts = _thread_counts(own, topology)
            choices = [Tuning(None, threads, spins, shards) for threads in counts for spins in (True, False)]
            timers = {each: functools.partial(_decode_seconds, model, each, topology) for each in choices}
            seconds |= interleaved_medians(timers, _ROUNDS)
    best = best_of(seconds)
    return best if can_choose_shards else dataclasses.replace(best, shards=None)


def _decode_seconds(model: "ktiree.Model", choice: Tuning, topology: Topology) -> float:
    execution = parts_of(model).runner.execution
    execution.decode_on(topology.fewer(execution.whole, choice.decode_threads, choice.decode_spins))
    workloads.decode_rate(model, tokens=2)  # New workers load the module first.
    return 1 / workloads.decode_rate(model, tokens=16)


def _thread_counts(runtime: "ktiree.Runtime", topology: Topology) -> list[int]:
    counts = (topology.default_threads * eighths // 8 for eighths in (8, 7, 6, 4, 2))
    return list(dict.fromkeys(count for count in counts if count >= runtime.shards))


def _gain(on_vectors: Callable[[], float], on_tiles: Callable[[], float]) -> float:
    before, after = interleaved_medians({"vectors": on_vectors, "tiles": on_tiles}, _ROUNDS).values()
    return before / after
