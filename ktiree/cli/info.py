"""`ktiree info`: describes this machine, or a model and the memory that it needs."""

import dataclasses
import importlib.metadata
import math
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ktiree.cli.facts import print_facts
from ktiree.cli.options import MODEL_HELP, AsJson, CacheDtype, CacheTokens, Context, Revision, StepTokens, Weights
from ktiree.errors import CheckpointError
from ktiree.tables.targets import cpu_name, runnable_targets
from ktiree.utils.files import cache_folder
from ktiree.version import __version__

if TYPE_CHECKING:
    from ktiree.engine.cache_options import CacheOptions

_SSD_RATE = 4e9  # Bytes per second, as an NVMe disk of PCIe 4 reads large blocks.


def info(
    model: Annotated[str | None, typer.Argument(help=f"{MODEL_HELP} No weights are downloaded.")] = None,
    weights: Weights = None,
    revision: Revision = None,
    context: Context = None,
    cache_tokens: CacheTokens = None,
    cache_dtype: CacheDtype = "f16",
    step_tokens: StepTokens = None,
    as_json: AsJson = False,
) -> None:
    """Show the CPU, its target and its threads. Or show whether a model is supported, and the memory that it needs."""
    if model is None:
        print_facts(_machine_facts(), as_json)
        return
    from ktiree.engine.cache_options import CacheOptions
    from ktiree.runtime.runtime import execution_of

    target = execution_of(None).target
    options = CacheOptions(
        context=context, tokens=cache_tokens, dtype=cache_dtype, target=target, step_tokens=step_tokens
    )
    print_facts(_model_facts(model, revision, weights, options), as_json)


def _machine_facts() -> dict[str, Any]:
    from ktiree.compiler.module_folder import choose_modules
    from ktiree.compiler.toolchain import native_cpu
    from ktiree.compiler.tools import is_installed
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
    from ktiree.bundles.disk_cache import current_bundle
    from ktiree.bundles.downloading import download_bytes, packed_bytes
    from ktiree.bundles.hub_bundles import bundle_files, hub_manifest
    from ktiree.bundles.origins import find_model
    from ktiree.bundles.reader import Bundle, read_vocabulary
    from ktiree.bundles.sources import checkpoint_source
    from ktiree.checkpoints.hub import HubModel
    from ktiree.engine.memory_budget import MemoryBudget
    from ktiree.engine.scratch import scratch_bytes
    from ktiree.runtime.runtime import execution_of
    from ktiree.runtime.topology import available_memory

    origin, download, packed = find_model(source, weights, revision, progress=False), 0, 0
    if isinstance(origin, Bundle):
        contents, vocabulary = origin.contents, origin.vocabulary()
    elif isinstance(origin, HubModel):
        (manifest := hub_manifest(origin)).require_options(source, weights)
        contents, vocabulary = manifest.contents, read_vocabulary(origin.folder)
        download = origin.download_bytes(bundle_files(origin, manifest, with_modules=False))
    else:
        try:
            found = checkpoint_source(origin, weights, execution_of(None))
        except CheckpointError as refusal:
            return {"model": source, "supported": False, "reason": str(refusal)}
        contents, vocabulary = found.contents, found.vocabulary
        if not current_bundle(origin, weights, None, progress=False):
            download, packed = download_bytes(origin), packed_bytes(contents)
    model, packings = contents.model, contents.packings.values()
    routed = next(iter(model.moe_layers.values()), None)
    weights_bytes, memory = contents.resident_bytes, available_memory()
    budget = MemoryBudget(contents, memory)
    sizes, open_ended = map(budget.cache_sizes, (options, dataclasses.replace(options, context=None, tokens=None)))
    paging = {}
    if per_token := budget.disk_bytes_per_token:
        paging = {"disk_bytes_per_token": per_token, "tokens_per_second_from_ssd": round(_SSD_RATE / per_token, 1)}
    return {
        "model": source,
        "supported": True,
        "has_tokenizer": not isinstance(vocabulary.tokenizer, str),
        "has_chat_template": vocabulary.chat_template is not None,
        "parameters": sum(math.prod(each.shape) for each in packings) + sum(contents.vectors.values()),
        "layers": len(model.layers),
        "experts": routed.router.num_experts if routed else 0,
        "experts_per_token": routed.router.top_k if routed else 0,
        "has_draft_head": model.draft_head is not None,
        "formats": sorted({each.layout.name for each in packings}),
        "context": sizes.context,
        "cache_tokens": sizes.tokens,
        "download_bytes": download,
        "disk_bytes": download + packed,
        "weights_bytes": weights_bytes,
        "ngram_table_bytes": sum(contents.entry_sizes[name] for name in contents.on_disk.values()),
        "vision_tower_bytes": sum(contents.tower().entry_sizes.values()),
        "cache_bytes_per_token": options.bytes_per_token(model),
        "snapshot_bytes": options.snapshot_bytes(model),
        "step_tokens": sizes.step_tokens,
        "scratch_bytes": scratch_bytes(model, options.target, sizes.context, sizes.step_tokens),
        "available_bytes": memory,
        "fits": weights_bytes <= memory and not budget.is_paged and sizes.tokens <= sizes.tokens_that_fit,
        "context_that_fits": min(model.max_positions, open_ended.tokens_that_fit),
        **paging,
    }
