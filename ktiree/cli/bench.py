"""`ktiree bench`: times a model, or an expert layer."""

import statistics
from typing import Annotated, Any

import typer

import ktiree
from ktiree.cli.facts import print_facts
from ktiree.cli.options import MODEL_HELP, AsJson, Shards, TargetName, Threads, Weights
from ktiree.targets import cpu_name

_ROUNDS = 3


def bench(
    model: Annotated[str | None, typer.Argument(help=f"{MODEL_HELP} Without one: an int4 expert layer.")] = None,
    weights: Weights = None,
    threads: Threads = None,
    shards: Shards = None,
    target: TargetName = None,
    as_json: AsJson = False,
    profile: Annotated[bool, typer.Option("--profile", help="Also time each kernel, on one shard.")] = False,
) -> None:
    """Time a model's prefill of 512 tokens and its decoding, or one expert layer. Figures are medians."""
    from ktiree.cli import profiles, workloads
    from ktiree.engine.model import parts_of

    if profile and shards not in (None, 1):
        raise ktiree.ArgumentError("--profile runs on one shard; leave out --shards")
    runtime = ktiree.Runtime(threads=threads, shards=1 if profile else shards, target=target)
    facts: dict[str, Any] = {
        "cpu": cpu_name(),
        "target": runtime.target,
        "threads": runtime.threads,
        "shards": runtime.shards,
    }
    if model is None:
        layer = workloads.ExpertLayer(workloads.QWEN, weights or "int4", runtime)
        facts |= {"layer": "128 experts of 2048 x 768, top 8", "weights": weights or "int4"}
        for tokens in (1, 8, 64, 512):
            seconds = [layer.seconds(tokens) for _ in range(max(_ROUNDS, 64 // tokens))]
            facts[f"ms_at_{tokens}_tokens"] = round(1000 * statistics.median(seconds), 2)
        facts |= profiles.layer_profiles(layer) if profile else {}
    else:
        loaded = ktiree.load(model, weights=weights, runtime=runtime)
        facts |= {"target": parts_of(loaded).runner.target.name, "model": model, "weights": weights or "original"}
        for name, rate in [("prefill", workloads.prefill_rate), ("decode", workloads.decode_rate)]:
            facts[f"{name}_tokens_per_s"] = round(statistics.median(rate(loaded) for _ in range(_ROUNDS)), 1)
        facts |= profiles.model_profiles(loaded) if profile else {}
    print_facts(facts, as_json)
