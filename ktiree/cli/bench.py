"""`ktiree bench`: times a model, or an expert layer."""

import contextlib
import functools
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import ktiree
from ktiree.cli.facts import print_facts
from ktiree.cli.options import MODEL_HELP, AsJson, Shards, TargetName, Threads, Weights
from ktiree.tables.activations import NAMES
from ktiree.tables.targets import cpu_name
from ktiree.utils.files import written_atomically

_ROUNDS = 3


def bench(
    model: Annotated[str | None, typer.Argument(help=f"{MODEL_HELP} Without one: an int4 expert layer.")] = None,
    weights: Weights = None,
    threads: Threads = None,
    shards: Shards = None,
    target: TargetName = None,
    as_json: AsJson = False,
    profile: Annotated[bool, typer.Option("--profile", help="Also time each kernel.")] = False,
    prompt_tokens: Annotated[
        int | None, typer.Option(min=1, help="The prompt's length in prefill; by default 512.")
    ] = None,
    depth: Annotated[int | None, typer.Option(min=1, help="The context length at which decode is timed.")] = None,
    trace: Annotated[
        Path | None, typer.Option(help="Write the workers' timeline of decode steps to this file, for Perfetto.")
    ] = None,
    activation: Annotated[
        str | None, typer.Option(help="The expert layer's activation: a name, an .mlir file or a saved operator.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(help="Check and time this whole machine, and write JSON to this file.")
    ] = None,
) -> None:
    """Time a model's prefill and decode, or one expert layer. Figures are medians."""
    from ktiree.engine.model import parts_of
    from ktiree.measuring import profiles, workloads

    is_profiled = profile or trace is not None
    if report is not None:
        if model or weights or shards or prompt_tokens or depth or is_profiled or activation:
            raise ktiree.ArgumentError("--report takes no model, and no options but --threads, --target and --json")
        _report(report, threads, target, as_json)
        return
    if model is None and (prompt_tokens or depth):
        raise ktiree.ArgumentError("--prompt-tokens and --depth are for a model; name one")
    if model and activation:
        raise ktiree.ArgumentError("--activation is for the expert layer; leave out the model")
    runtime = ktiree.Runtime(threads=threads, shards=shards, target=target)
    facts: dict[str, Any] = {
        "cpu": cpu_name(),
        "target": runtime.target,
        "threads": runtime.threads,
        "shards": runtime.shards,
    }
    if model is None:
        weights, activation = weights or "int4", activation or "silu"
        layer = workloads.ExpertLayer(workloads.QWEN, weights, runtime, activation=_activation(activation, runtime))
        facts |= {"layer": "128 experts of 2048 x 768, top 8", "weights": weights, "activation": activation}
        for tokens in (1, 8, 64, 512):
            seconds = [layer.seconds(tokens) for _ in range(max(_ROUNDS, 64 // tokens))]
            facts[f"ms_at_{tokens}_tokens"] = round(1000 * statistics.median(seconds), 2)
        profiled = functools.partial(profiles.layer_profiles, layer)
    else:
        loaded = ktiree.load(model, weights=weights, runtime=runtime)
        context = parts_of(loaded).engine.context
        prompt_tokens, depth = prompt_tokens or min(workloads.PREFILL_TOKENS, context), depth or 1
        if prompt_tokens > context or depth >= context:
            raise ktiree.ArgumentError(
                f"the model's context holds {context:,} tokens; lower --prompt-tokens or --depth"
            )
        facts |= {"target": parts_of(loaded).runner.target.name, "model": model, "weights": weights or "original"}
        facts |= {"prompt_tokens": prompt_tokens, "depth": depth}
        for (name, rate), size in zip(workloads.RATES.items(), (prompt_tokens, depth), strict=True):
            facts[f"{name}_tokens_per_s"] = round(statistics.median(rate(loaded, size) for _ in range(_ROUNDS)), 1)
        profiled = functools.partial(profiles.model_profiles, loaded, prompt_tokens, depth)
    if is_profiled:
        with _output_file(trace) if trace else contextlib.nullcontext() as file:
            found = profiled(file)
        facts |= {name: value for name, value in found.items() if profile and (as_json or "ms_by_kernel" not in name)}
    print_facts(facts, as_json)


def _activation(given: str, runtime: "ktiree.Runtime") -> "str | ktiree.Operator":
    if given in NAMES or (given.isidentifier() and not Path(given).exists()):
        return given
    if Path(given).is_dir():
        return ktiree.Operator.load(given, runtime=runtime)
    return ktiree.Operator.compile(Path(given), runtime=runtime)


def _report(path: Path, threads: int | None, target: str | None, as_json: bool) -> None:
    from ktiree.measuring.report import machine_report, summary

    with _output_file(path) as partial:
        partial.touch()  # An unwritable path then fails before minutes of measuring.
        found = machine_report(threads, target)
        partial.write_text(json.dumps(found, indent=1) + "\n")
    print_facts(found if as_json else summary(found), as_json)
    if failures := found["failures"]:
        named = "; ".join(failures[:3])
        if len(failures) > 3:
            named += ", and more"
        raise ktiree.Error(f"FAILED: {named}. Please send us {path}")


@contextlib.contextmanager
def _output_file(path: Path) -> Iterator[Path]:
    try:
        with written_atomically(path) as partial:
            yield partial
    except OSError as error:
        raise ktiree.Error(f"cannot write {path}: {error.strerror}") from None
