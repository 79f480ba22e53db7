"""Times whole decode steps of a made-up model, and what `many_cores.py` predicts for them."""

import statistics
from pathlib import Path

import ktiree
from ktiree.bundles.origins import find_source
from ktiree.bundles.writer import write_bundle
from ktiree.engine.model import parts_of
from ktiree.measuring import many_cores
from ktiree.measuring.limits import uncached_bytes
from ktiree.measuring.made_up_step import record_step
from ktiree.measuring.profiles import modelled_phases
from ktiree.measuring.slices import SLICES, write_slice
from ktiree.modeling.program import Build
from ktiree.runtime.profiler import phases_of
from ktiree.runtime.runtime import execution_of

DEPTH = 2000
_LAYER_BYTES = 2**25  # What a token reads of one layer.


def thin_model(folder: Path, runtime: "ktiree.Runtime", layers: int | None = None) -> Path:
    """Bundles Qwen3-30B's layers with 16 experts each. By default a token reads more than the CPU's caches hold."""
    layers = layers or max(uncached_bytes(runtime.threads) // _LAYER_BYTES, 1)
    write_slice(SLICES["qwen3-30b"]._replace(layers=layers, experts=16), file := folder / "model.gguf")
    execution = execution_of(runtime)
    write_bundle(find_source(str(file), None, execution), folder / "bundle", [Build(execution.target)], progress=False)
    file.unlink()
    return folder / "bundle"


def decode_figures(model: "ktiree.Model", machine: many_cores.Machine) -> dict[str, float]:
    """Returns the workers' time for a step at `DEPTH`, and the model's for the same number of cores and shards."""
    runs = record_step(model, 1, DEPTH)
    phases = modelled_phases(parts_of(model).runner, phases_of(runs), 1, DEPTH)
    seconds = statistics.median(max(span.end for span in run) - run[0].start for run in runs)
    memory_bytes = sum(work.memory_bytes for phase in phases for work in phase.works)
    return {
        "ms": round(1e3 * seconds, 2),
        "modelled_ms": round(1e3 * many_cores.step_seconds(phases, machine), 2),
        "gb_per_s": round(memory_bytes / seconds / 1e9, 1),
    }
