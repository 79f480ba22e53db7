"""Measures the work that an engine skips in a slice's last layer, so that it can be added to a prefill's time.

Every engine leaves out the last layer's experts for the rows whose logits nobody wants, and ktiree also its output
projection. That is up to half of a slice, but 2% of a model. One layer takes a prefill W - S, and two take 2 W - S, so
the skipped time S is the second less twice the first. It does not depend on the depth.
"""

from collections.abc import Callable
from pathlib import Path

import ktiree
from ktiree.engine.model import parts_of
from ktiree.measuring import workloads
from ktiree.measuring.slices import SLICES, slice_file


def skipped_seconds(
    prefill_seconds: Callable[[Path], float], name: str, folder: Path, experts: str | None = None
) -> float:
    if SLICES[name].has_single_blocks:  # Nemotron's slice ends with Mamba-2, of which little can be skipped.
        return 0
    one, two = (prefill_seconds(slice_file(name, folder, experts, layers)) for layers in (1, 2))
    return max(two - 2 * one, 0)  # Noise can make it negative.


def warm_model(file: Path, runtime: ktiree.Runtime, tokens: int) -> ktiree.Model:
    """Loads a slice, and maps the weights and the scratch memory that a step of up to `tokens` uses.

    Another engine's turn may have pushed the weights out of the page cache.
    """
    model = ktiree.load(file, runtime=runtime, progress=False)
    with Path(parts_of(model).weights_file or file).open("rb") as weights:
        while weights.read(2**24):
            pass
    workloads.prefill_rate(model, min(tokens, parts_of(model).runner.step_tokens))
    workloads.decode_rate(model)
    return model


def our_prefill_seconds(runtime: ktiree.Runtime, tokens: int, file: Path) -> float:
    with warm_model(file, runtime, tokens) as model:
        return tokens / workloads.prefill_rate(model, tokens)
