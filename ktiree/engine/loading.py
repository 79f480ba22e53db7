"""From a name to a model that is ready to run."""

import os
from collections.abc import Mapping
from typing import Protocol

from ktiree import arguments
from ktiree.bundles.disk_cache import cached_bundle
from ktiree.bundles.modules import Build, best_bundled_target, bundled_module, cached_module
from ktiree.bundles.reader import WEIGHTS_FILE, Bundle, find_bundle
from ktiree.checkpoints.source import find_checkpoint
from ktiree.engine.decoder import Decoder, Experts
from ktiree.engine.model import Model
from ktiree.errors import ArgumentError
from ktiree.files import content_hash
from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.paged_cache import PagedCache
from ktiree.kvcache.pages import PageFormat
from ktiree.kvcache.sparse import Sparse, within_budget
from ktiree.layouts import BLOCK_TOKENS, check_format
from ktiree.ops.gated import GatedMLP
from ktiree.progress import progress_bar
from ktiree.runtime.buffers import Array
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.modules import Module
from ktiree.runtime.numa import copy_to
from ktiree.runtime.runtime import Runtime, execution_of
from ktiree.text.codec import TextCodec
from ktiree.weights.slicing import chosen_matrices
from ktiree.weights.weight import Weight


def load(
    source: str | os.PathLike[str],
    *,
    weights: str | None = None,
    context: int | None = None,
    cache_dtype: str = "f16",
    sparse_tokens: int | None = None,
    anchor: str = "quest",
    retrieval: str = "kv_head",
    shared_cache: str | None = None,
    runtime: Runtime | None = None,
    progress: bool = True,
) -> Model:
    """Loads a bundle, or a safetensors or GGUF checkpoint, whose first load bundles it into the on-disk cache.

    Args:
        source: A folder, a GGUF file, a bundle, or a model's id on the Hugging Face hub.
        weights: "int4", "int8", "bf16", "f16" or "f32". By default the checkpoint's own formats. What is
            quantized already is only quantized again if that saves bits.
        context: The most tokens in the KV cache, by default the model's limit. Only those in use take memory.
        cache_dtype: The KV cache's type: "f16", "q8_0" or "q4_0".
        sparse_tokens: A generated token attends to at most so many, in selected blocks. By default to all.
        anchor: With `sparse_tokens`, as in `ktiree.ops.Sparse`. So is `retrieval`.
        shared_cache: Names shared memory in which two processes each get `context` tokens, and can lend prompts.
        progress: Whether downloading, packing and compiling show a bar on standard error.
    """
    sparse = None if sparse_tokens is None else within_budget(sparse_tokens, anchor, retrieval)
    return load_model(
        source, weights, context, cache_dtype, execution_of(runtime), progress, None, sparse, shared_cache
    )


class Hosts(Protocol):
    """Other processes that hold some of the experts."""

    def own_experts(self, layer: int, count: int) -> list[int]: ...
    def join(self, layer: int, own: list[Weight]) -> Experts: ...


def load_model(
    source: object,
    weights: str | None,
    context: int | None,
    cache_dtype: str,
    execution: ExecutionContext,
    progress: bool,
    hosts: Hosts | None,
    sparse: Sparse | None = None,
    shared_cache: str | None = None,
) -> Model:
    if shared_cache is not None and (context is None or (sparse and sparse.anchor == "dynamic")):
        raise ArgumentError(
            "a shared cache needs context=, as it takes all its memory at once, and an anchor other than dynamic"
        )
    check_format(weights)
    origin = find_bundle(source) or find_checkpoint(source, progress=progress)
    model = origin.contents.architecture if isinstance(origin, Bundle) else origin.describe()[0]
    context = model.max_positions if context is None else arguments.integer("context", context, 1, model.max_positions)
    format = PageFormat(cache_dtype, *model.cache_shape[1:])
    share = None if hosts is None else {layer: hosts.own_experts(layer, model.experts) for layer in model.routed_layers}
    staged = bool(model.routed_layers) and (hosts is not None or len(execution.shards) > 1)
    text = TextCodec(origin.vocabulary())  # Not a cached bundle's, which outlives a change to it.
    if isinstance(origin, Bundle):
        (bundle := origin).require_weights(weights)
        build = Build(best_bundled_target(bundle, execution), staged, bool(sparse))
        bundle.check_weights(progress=progress)
        module = bundled_module(bundle, build, _parameters(bundle, staged, execution), execution, progress)
    else:
        build = Build(execution.target, staged, bool(sparse))
        bundle = cached_bundle(origin, weights, build, share, execution, progress)
        module = Module(cached_module(bundle.contents, build, progress), _parameters(bundle, staged, execution))

    experts: list[Experts] = []
    with progress_bar("Placing", shown=progress and staged) as report:
        total = sum(bundle.contents.entry_sizes.values())
        for layer in model.routed_layers if staged else []:
            own = bundle.experts(layer)
            if share and bundle is origin:
                own = [chosen_matrices(weight, share[layer]) for weight in own]
            experts.append(hosts.join(layer, own) if hosts else GatedMLP(own, None, execution, sharded=True))
            bundle.release()
            report(total * len(experts) / len(model.routed_layers), total)
    identity = content_hash(repr([model, sorted(bundle.manifest.entries.items())]))
    tokens = context if shared_cache is None else 2 * BLOCK_TOKENS * blocks_for(context)
    cache = PagedCache(model.layers, model.cache_shape[0], model.query_heads, format, tokens, shared_cache)
    if shared_cache is not None:
        cache.share_halves()
    decoder = Decoder(bundle.contents, module, build.target, experts, execution, cache, context, sparse)
    return Model(decoder, text, identity, bundle.folder / WEIGHTS_FILE)


def _parameters(bundle: Bundle, staged: bool, execution: ExecutionContext) -> Mapping[str, Array]:
    if not staged:
        return bundle.entries
    entries = {name: bundle.entries[name] for name in bundle.contents.without_experts().entry_sizes}
    if len(execution.shards) == 1:
        return entries
    # All cores read these, so they are spread over all nodes. Then nothing is left that needs the mapping.
    for name, entry in entries.items():
        (entries[name],) = copy_to(execution.whole, [entry])
        bundle.release()
    return entries
