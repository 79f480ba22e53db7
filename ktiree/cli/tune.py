"""`ktiree tune`: times the choices that are otherwise guessed, and keeps the best."""

import dataclasses
import functools
from typing import Annotated

import typer

import ktiree
from ktiree.cli.facts import print_facts
from ktiree.cli.options import MODEL_HELP, AsJson, TargetName, Weights
from ktiree.utils.progress import note


def tune(
    model: Annotated[str | None, typer.Argument(help=f"{MODEL_HELP} Spinning and shards need one.")] = None,
    weights: Weights = None,
    target: TargetName = None,
    reset: Annotated[bool, typer.Option("--reset", help="Go back to the defaults instead.")] = False,
    as_json: AsJson = False,
) -> None:
    """Time where AMX's tiles take over, and the threads, spinning and shards for decoding. Later runs use the best."""
    from ktiree.measuring import search
    from ktiree.runtime.runtime import execution_of
    from ktiree.runtime.topology import detect_topology
    from ktiree.runtime.tuning import Tuning, store_tuning, stored_tuning

    if model is None and weights:
        raise ktiree.ArgumentError("--weights is for a model; name one")
    topology = detect_topology()
    runtime = ktiree.Runtime(threads=topology.default_threads, target=target)
    row = execution_of(runtime).target
    if reset:
        found = Tuning()
    elif model is None:
        found = dataclasses.replace(
            stored_tuning(row, topology), decode_threads=search.find_for_a_layer(runtime, topology)
        )
    else:
        found = search.find_for_a_model(functools.partial(ktiree.load, model, weights=weights), runtime, topology)
    if row.loads_tiles and not reset:
        found = dataclasses.replace(found, tile_rows=search.find_tile_rows(runtime))
    note(f"Kept in {store_tuning(found, row, topology)}")
    print_facts({"target": row.name, **found.chosen()}, as_json)
