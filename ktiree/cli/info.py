"""`ktiree info`: what ktiree makes of this machine, or of a model."""

import importlib.metadata
import math
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ktiree.cli.facts import print_facts
from ktiree.cli.options import MODEL_HELP, AsJson, CacheDtype, Context, Revision, Weights
from ktiree.errors import CheckpointError
from ktiree.files import cache_folder
from ktiree.targets import cpu_name, runnable_targets
from ktiree.version import __version__

if TYPE_CHECKING:
    from ktiree.engine.cache_options import CacheOptions


def info(
    model: Annotated[str | None, typer.Argument(help=f"{MODEL_HELP} No weights are downloaded.")] = None,
    weights: Weights = None,
    revision: Revision = None,
    context: Context = None,
    cache_dtype: CacheDtype = "f16",
    as_json: AsJson = False,
) -> None:
    """Show the CPU, its target and its threads. Or show whether a model is supported, and the memory that it needs."""
    if model is None:
        print_facts(_machine_facts(), as_json)
        return
    from ktiree.engine.cache_options import CacheOptions

    options = CacheOptions(context=context, tokens=None, dtype=cache_dtype)
    print_facts(_model_facts(model, revision, weights, options), as_json)


def _machine_facts() -> dict[str, Any]:
    from ktiree.compiler.module_folder import choose_modules
    from ktiree.compiler.toolchain import is_installed, native_cpu
    from ktiree.runtime.modules import installed_modules
    from ktiree.runtime.topology import detect_topology
    from ktiree.runtime.tuning import stored_tuning

    target, reason, modules = choose_modules(None)
    topology = detect_topology()
    threads = topology.default_threads
    return {
        "version": __version__,
        "iree": importlib.metadata.version("iree-base-runtime"),
        "cpu": cpu_name(),
        "llvm_cpu": native_cpu() if is_installed("iree.compiler") else None,
        "target": target.name,
        "target_reason": reason,
        "tuned_for": target.tuning,
        "runnable_targets": [each.name for each in runnable_targets()],
        "nodes": len(topology.working_nodes),
        "topology": topology.describe(),
        "cores": topology.cores,
        "cpu_quota": topology.quota,
        "threads": threads,
        "shards": list(map(str, topology.place(threads, min(threads, len(topology.working_nodes))))),
        "tuning": stored_tuning(target, topology).chosen() or None,
        "modules": [str(path) for path in (modules or installed_modules(target)).values()],
        "cache": str(cache_folder()),
    }


def _model_facts(source: str, revision: str | None, weights: str | None, options: "CacheOptions") -> dict[str, Any]:
    from ktiree.bundles.reader import Bundle, find_bundle
    from ktiree.bundles.sources import checkpoint_source
    from ktiree.checkpoints.source import preview_checkpoint
    from ktiree.layouts import check_format
    from ktiree.runtime.runtime import execution_of
    from ktiree.runtime.topology import available_memory

    check_format(weights)
    origin = find_bundle(source, revision) or preview_checkpoint(source, revision)
    if isinstance(origin, Bundle):
        origin.require_weights(weights)
        contents, vocabulary = origin.contents, origin.vocabulary()
    else:
        try:
            found = checkpoint_source(origin, weights, execution_of(None))
        except CheckpointError as refusal:
            return {"model": source, "supported": False, "reason": str(refusal)}
        contents, vocabulary = found.contents, found.vocabulary
    model, packings = contents.model, contents.packings.values()
    context, _ = options.sizes(model)
    routed = next(iter(model.routed_layers.values()), None)
    weights_bytes, token_bytes = contents.resident_bytes, options.bytes_per_token(model)
    memory = available_memory()
    spare = memory - weights_bytes - (snapshot_bytes := options.snapshot_bytes(model))
    fitting = 0 if spare < 0 else min(context, spare // token_bytes) if token_bytes else context
    return {
        "model": source,
        "supported": True,
        "has_tokenizer": not isinstance(vocabulary.tokenizer, str),
        "has_chat_template": vocabulary.chat_template is not None,
        "parameters": sum(math.prod(each.shape) for each in packings) + sum(contents.vectors.values()),
        "layers": len(model.layers),
        "experts": routed.experts if routed else 0,
        "experts_per_token": routed.router.top_k if routed else 0,
        "formats": sorted({each.layout.name for each in packings}),
        "context": context,
        "weights_bytes": weights_bytes,
        "ngram_table_bytes": sum(contents.entry_sizes.values()) - weights_bytes,
        "cache_bytes_per_token": token_bytes,
        "snapshot_bytes": snapshot_bytes,
        "available_bytes": memory,
        # Only the tokens in use take memory, so a context that nobody asked for need not fit whole.
        "fits": fitting >= (options.context or 1),
        "context_that_fits": fitting,
    }
