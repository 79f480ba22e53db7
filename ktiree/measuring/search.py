"""Times the alternatives for each choice of a `Tuning`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import ktiree
from ktiree.engine.model import parts_of
from ktiree.measuring import workloads
from ktiree.measuring.timings import Attention, Experts, in_turns
from ktiree.runtime.runtime import execution_of
from ktiree.runtime.topology import Topology
from ktiree.runtime.tuning import NO_TILES, TileRows, Tuning
from ktiree.utils.progress import note

_Choice = TypeVar("_Choice")

_ROWS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_ROUNDS = 5
_LEAST_GAIN = 1.03  # Less may be noise, and the default stays.


def best_of(seconds: Mapping[_Choice, float]) -> _Choice:
    """The first is the default."""
    default, fastest = next(iter(seconds)), min(seconds, key=seconds.__getitem__)
    return fastest if seconds[default] > _LEAST_GAIN * seconds[fastest] else default


def crossing(gains: Mapping[int, float]) -> int:
    """From how many rows on tiles should take over, given their speed over that of vectors by rising rows."""
    saved = {first: sum(1 - 1 / gain for rows, gain in gains.items() if rows >= first) for first in [NO_TILES, *gains]}
    return max(saved, key=saved.__getitem__)


def find_tile_rows(runtime: "ktiree.Runtime") -> TileRows:
    """Changes that runtime, and uses it for tiles."""
    with ktiree.Runtime(threads=runtime.threads, shards=runtime.shards, target="avx512-bf16") as vectors:
        execution_of(runtime).use_tiles_from(TileRows(1, 1, 1, 1))
        found = []
        for format in ("q4_k", "w4a8", "bf16"):
            note(f"Timing tiles against vectors in {format}")
            experts = Experts(format, runtime)
            layers = [experts.layer(each) for each in (vectors, runtime)]
            found.append(
                crossing(
                    {
                        rows: _gain(
                            *(functools.partial(experts.seconds, layer, rows, experts.active) for layer in layers)
                        )
                        for rows in _ROWS
                    }
                )
            )
        note("Timing tiles against vectors in attention")
        gains = {}
        for rows in _ROWS[2::2]:
            both = (Attention("bf16", each, 4 * rows, 4, (128, 128), 8192) for each in (vectors, runtime))
            gains[rows] = _gain(*(functools.partial(attention.seconds, 1) for attention in both))
    return TileRows(found[0], found[1], found[2], crossing(gains))


def find_for_a_layer(runtime: "ktiree.Runtime", topology: Topology) -> int:
    """The threads for decoding, by one token through an expert layer."""
    note("Timing threads for decoding")
    experts, counts = Experts("int4", runtime), _thread_counts(runtime, topology)

    def seconds(threads: int) -> float:
        with ktiree.Runtime(threads=threads, shards=runtime.shards, target=runtime.target) as own:
            return experts.seconds(experts.layer(own), 1, workloads.QWEN.routes)

    return best_of(in_turns({threads: functools.partial(seconds, threads) for threads in counts}, _ROUNDS))


def find_for_a_model(load: Callable[..., "ktiree.Model"], runtime: "ktiree.Runtime", topology: Topology) -> Tuning:
    """Decoding is timed for each number of threads, spinning or not. Shards copy the weights, so they go one by one."""
    seconds: dict[Tuning, float] = {}
    # The generic target's shards cut sums, and so would change bits.
    can_choose_shards = execution_of(runtime).target.tuned
    for shards in dict.fromkeys([runtime.shards, 1] if can_choose_shards else [runtime.shards]):
        note(f"Timing the model on {shards} shard{'s' * (shards > 1)}")
        with ktiree.Runtime(shards=shards, target=runtime.target) as own, load(runtime=own) as model:
            choices = [
                Tuning(None, threads, spins, shards)
                for threads in _thread_counts(own, topology)
                for spins in (True, False)
            ]
            seconds |= in_turns(
                {each: functools.partial(_decode_seconds, model, each, topology) for each in choices}, _ROUNDS
            )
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
    before, after = in_turns({"vectors": on_vectors, "tiles": on_tiles}, _ROUNDS).values()
    return before / after
