"""`ktiree perplexity`: measures a model's perplexity on a text, in the same way as `llama-perplexity`."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ktiree
from ktiree.cli.facts import print_facts
from ktiree.cli.options import AsJson, CacheDtype, ModelName, Revision, Shards, TargetName, Threads, Weights
from ktiree.cli.terminal import read_input
from ktiree.utils.progress import progress_bar

if TYPE_CHECKING:
    from ktiree.runtime.buffers import Array

_WINDOW = 512
_MIN_TOKENS = 4


def perplexity(
    model: ModelName,
    file: Annotated[Path, typer.Argument(help="The text, or - for standard input.")],
    weights: Weights = None,
    against: Annotated[
        str | None, typer.Option(help="Also give the KL divergence from these weights: a format, or 'original'.")
    ] = None,
    revision: Revision = None,
    context: Annotated[
        int | None, typer.Option(min=_MIN_TOKENS, help="The tokens in a window.", show_default=str(_WINDOW))
    ] = None,
    cache_dtype: CacheDtype = "f16",
    threads: Threads = None,
    shards: Shards = None,
    target: TargetName = None,
    as_json: AsJson = False,
) -> None:
    """Measure perplexity over the second half of each window of a text. The first half is only context."""
    import numpy as np

    from ktiree.engine.model import parts_of
    from ktiree.tables.layouts import check_format

    reference_weights = None if against == "original" else against
    check_format(reference_weights)
    text, runtime = read_input(file), ktiree.Runtime(threads=threads, shards=shards, target=target)
    shared: dict[str, Any] = {"revision": revision, "context": context, "runtime": runtime}
    shared["cache_tokens"] = context or _WINDOW
    measured = ktiree.load(model, weights=weights, cache_dtype=cache_dtype, **shared)
    reference = ktiree.load(model, weights=reference_weights, **shared) if against else None
    windows = _windows(measured.tokenize(text), measured.tokenize(""), parts_of(measured).engine.context)

    losses, divergences, agreements = [], [], []
    with progress_bar("Scoring", shown=True, in_bytes=False) as report:
        for done, window in enumerate(windows, 1):
            expected = _predictions(reference, window) if reference else None
            for found, token in zip(_predictions(measured, window), window[len(window) // 2 + 1 :], strict=True):
                losses.append(-found[token])
                if expected:
                    row = next(expected)
                    divergences.append(np.exp(row) @ (row - found))
                    agreements.append(row.argmax() == found.argmax())
            report(done, len(windows))
    facts = {"perplexity": math.exp(min(np.mean(losses), 700)), "tokens": len(losses), "windows": len(windows)}
    if reference:
        facts |= {"kl": float(np.mean(divergences)), "top_1_agreement": float(np.mean(agreements))}
    print_facts(facts, as_json)


def _windows(tokens: list[int], beginning: list[int], size: int) -> list[list[int]]:
    """Splits tokens into full windows, or one short one. Each window begins with the BOS token, if there is one."""
    if len(tokens) < _MIN_TOKENS:
        raise ktiree.ArgumentError(f"the text has {len(tokens)} tokens, and at least {_MIN_TOKENS} are needed")
    size, first = min(size, len(tokens)), beginning[:1]
    return [first + tokens[at + len(first) : at + size] for at in range(0, len(tokens) - size + 1, size)]


def _predictions(model: "ktiree.Model", window: list[int]) -> Iterator["Array"]:
    """Yields the next-token log-probabilities at each position in the window's second half, except the last."""
    import numpy as np

    for logits in model.logits(window[:-1])[len(window) // 2 :]:
        gaps = logits.astype(np.float64) - logits.max()
        yield gaps - np.log(np.exp(gaps).sum())
