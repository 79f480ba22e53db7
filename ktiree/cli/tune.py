"""`ktiree tune`: times the settings that otherwise have guessed defaults, and stores the best."""

import dataclasses
import functools
from typing import Annotated

import typer

import ktiree
from ktiree.cli.facts import print_facts
from ktiree.cli.options import MODEL_HELP, AsJson, TargetName, Weights
from ktiree.utils.progress import note


def tune(
    model: Annotated[str | None, typer.Argument(help=f"{MODEL_HELP} Needed to tune spin-waiting and shards.")] = None,
    weights: Weights = None,
    target: TargetName = None,
    reset: Annotated[bool, typer.Option("--reset", help="Go back to the defaults instead.")] = False,
    as_json: AsJson = False,
) -> None:
    """Tune the threshold for using AMX, and decode's threads, spin-waiting and shards. Later runs use the result."""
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
        threads = search.tune_layer(runtime, topology)
        found = dataclasses.replace(stored_tuning(row, topology), decode_threads=threads)
    else:
        found = search.tune_model(functools.partial(ktiree.load, model, weights=weights), runtime, topology)
    if row.loads_tiles and not reset:
        found = dataclasses.replace(found, tile_rows=search.find_tile_rows(runtime))
    note(f"Kept in {store_tuning(found, row, topology)}")
    print_facts({"target": row.name, **found.chosen()}, as_json)
