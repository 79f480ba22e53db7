"""`ktiree.load`: turns a path or a hub id into a model that is ready to run."""

import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

from ktiree.bundles.disk_cache import cached_model
from ktiree.bundles.experts import LayerExperts, bundled_experts
from ktiree.bundles.identity import hash_tower
from ktiree.bundles.modules import ModuleWeights, best_bundled_target, module_for
from ktiree.bundles.origins import open_model
from ktiree.bundles.packed_model import PackedModel
from ktiree.bundles.placement import placed_parameters
from ktiree.bundles.reader import Bundle
from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.engine.cache_options import CacheOptions, CacheSizes
from ktiree.engine.chat_reader import ChatReader
from ktiree.engine.generation import Job
from ktiree.engine.image_encoder import ImageEncoder
from ktiree.engine.loop import Engine
from ktiree.engine.memory_budget import MemoryBudget
from ktiree.engine.model import Model
from ktiree.engine.parts import ModelParts
from ktiree.engine.prompt_cache import PromptCache
from ktiree.engine.prompts import Prompts
from ktiree.engine.runner import Experts, ModelRunner
from ktiree.engine.scheduler import Scheduler
from ktiree.engine.tower_runner import TowerRunner
from ktiree.errors import ArgumentError, warn
from ktiree.kvcache.prompt_folder import PromptFolder
from ktiree.kvcache.prompt_layout import PromptLayout
from ktiree.kvcache.prompt_store import PromptStore
from ktiree.kvcache.sparse import within_budget
from ktiree.modeling.program import Build
from ktiree.modeling.vision import VisionTower
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.runtime import Runtime, execution_of
from ktiree.runtime.topology import available_memory
from ktiree.text.codec import TextCodec
from ktiree.utils import arguments
from ktiree.utils.files import size_text
from ktiree.utils.progress import progress_bar
from ktiree.weights.placement import weights_fit


def load(
    source: str | os.PathLike[str],
    *,
    weights: str | None = None,
    revision: str | None = None,
    draft_head: str | os.PathLike[str] | None = None,
    trust_bundle: bool = False,
    context: int | None = None,
    cache_tokens: int | None = None,
    cache_dtype: str = "f16",
    step_tokens: int | None = None,
    sparse_tokens: int | None = None,
    anchor: str = "quest",
    retrieval: str = "kv_head",
    shared_cache: str | None = None,
    chat_template: str | None = None,
    prompt_cache: str | os.PathLike[str] | None = None,
    prompt_cache_gb: float | None = None,
    runtime: Runtime | None = None,
    progress: bool = True,
) -> Model:
    """Loads a bundle, or a safetensors or GGUF checkpoint, whose first load bundles it into the on-disk cache.

    Args:
        source: A folder, a GGUF file, a bundle, or a model's id on the Hugging Face hub.
        weights: A format of `ktiree.quantize`, such as "int4", or "int4-experts" for the routed experts alone. By
            default the checkpoint's own formats. Weights that are already quantized are requantized only to save
            bits, or for AMX's "w4a8" and "w8a8".
        revision: For a hub id, a branch, a tag or a commit.
        draft_head: Another checkpoint that holds the model's draft head, such as Gemma 4's assistant. By default the
            head is in the model's own files, or in an `mtp-*.gguf` beside them.
        trust_bundle: Runs the machine code of a bundle on the hub. By default its modules are compiled here.
        context: The maximum sequence length. By default the model's limit, or as much as the KV cache can hold.
        cache_tokens: The KV cache's capacity. By default it is sized from the memory left after the weights.
        cache_dtype: The KV cache's type: "f16", "bf16", "q8_0" or "q4_0".
        step_tokens: The most tokens in a step. By default from 512 to 4,096, as the model gains and memory allows.
        sparse_tokens: Turns on sparse attention: each generated token attends to at most this many tokens.
        anchor: With `sparse_tokens`, how a block is summarized. See `ktiree.ops.Sparse`, also for `retrieval`.
        shared_cache: The name of a KV cache in shared memory. Two processes each get `cache_tokens` of it.
        chat_template: The text of a Jinja template that replaces the model's own.
        prompt_cache: A folder in which computed prompts are kept, so that they survive eviction and restarts.
        prompt_cache_gb: The size limit of that folder, in GB. By default 50.
        progress: Whether downloading, packing and compiling show a bar on standard error.
    """
    sparse = None if sparse_tokens is None else within_budget(sparse_tokens, anchor, retrieval)
    if prompt_cache is None and prompt_cache_gb is not None:
        raise ArgumentError("prompt_cache_gb limits the prompt cache, so it needs a folder in prompt_cache")
    if prompt_cache is not None and shared_cache is not None:  # The lender could overwrite blocks during a save.
        raise ArgumentError("a shared cache cannot be saved to disk; leave out prompt_cache or shared_cache")
    folder = None if prompt_cache is None else PromptFolder(prompt_cache, prompt_cache_gb)
    execution = execution_of(runtime)
    cache = CacheOptions(
        context=context,
        tokens=cache_tokens,
        dtype=cache_dtype,
        target=execution.target,
        step_tokens=step_tokens,
        sparse=sparse,
        shared=shared_cache,
    )
    if not isinstance(chat_template, str | None):
        raise ArgumentError(f"chat_template must be a template's text, not a {type(chat_template).__name__}")
    arguments.require(isinstance(trust_bundle, bool), f"trust_bundle must be True or False, not {trust_bundle!r}")
    origin = open_model(source, weights, revision, draft_head, trust_bundle=trust_bundle, progress=progress)
    return load_model(origin, weights, cache, execution, progress, None, chat_template, folder)


class Hosts(Protocol):
    """Other processes that hold some of the experts."""

    def own_experts(self, layer: int, count: int) -> list[int]: ...
    def join(self, layer: int, own: LayerExperts) -> Experts: ...


def load_model(
    origin: Bundle | Checkpoint,
    weights: str | None,
    cache_options: CacheOptions,
    execution: ExecutionContext,
    progress: bool,
    hosts: Hosts | None,
    chat_template: str | None = None,
    prompt_folder: PromptFolder | None = None,
) -> Model:
    model = origin.contents.model if isinstance(origin, Bundle) else origin.describe().model
    cache_options.check(model)  # Fail before downloading and packing, which can take hours.
    share = None
    if hosts:
        model.require_separable_experts()
        share = {layer: hosts.own_experts(layer, moe.router.num_experts) for layer, moe in model.moe_layers.items()}
    vocabulary = origin.vocabulary()  # From the checkpoint, since a cached bundle's copy may be stale.
    text = TextCodec(vocabulary if chat_template is None else replace(vocabulary, chat_template=chat_template))
    with_modules = origin if isinstance(origin, Bundle) and origin.with_modules else None
    target = best_bundled_target(with_modules, execution) if with_modules else execution.target
    cache_options = replace(cache_options, target=target)
    build = Build(target, staged=bool(share), sparse=bool(cache_options.sparse))
    # Only the microkernels can read weights that are arranged by shard.
    shards = execution.whole.shards if target.tuned and hosts is None else ()
    if isinstance(origin, Bundle):
        origin.check_weights(progress=progress)
    bundle = origin if isinstance(origin, Bundle) else cached_model(origin, weights, build, share, execution, progress)

    # Linux counts mapped weights as available. This comes before a copy of them takes up memory.
    memory = available_memory() + (0 if isinstance(bundle, Bundle) else bundle.contents.resident_bytes)
    budget = MemoryBudget(bundle.contents, memory)
    sizes = _cache_sizes(cache_options, budget)
    if budget.is_paged and isinstance(bundle, Bundle) and not build.staged:
        warn(
            f"the weights take {size_text(bundle.contents.resident_bytes)} and the memory has {size_text(memory)}, "
            "so experts are read from the disk as they are needed, which is slower"
        )
        bundle.page_experts()
        parameters = ModuleWeights(bundle.parameters(execution, build), are_paged=True)
    elif shards and weights_fit(bundle.contents.resident_bytes, shards):
        with progress_bar("Placing", shown=progress) as report:
            parameters = ModuleWeights(placed_parameters(bundle, shards, report), len(shards))
    else:
        parameters = ModuleWeights(bundle.parameters(execution, build))
    compiled = module_for(bundle, build, parameters, execution, progress)._replace(on_disk=bundle.on_disk())
    experts = _joined_experts(bundle, share if bundle is origin else None, hosts, progress) if hosts else []

    cache, foreign = cache_options.new_cache(bundle.contents.model, sizes, shards)
    runner = ModelRunner(bundle.contents, compiled, experts, execution, cache, cache_options.sparse, sizes.step_tokens)
    prompt_cache = None
    if prompt_folder:
        known_as = cache, bundle.identity.source or bundle.identity.packed, cache_options.sparse
        layouts = [PromptLayout(*known_as)]
        if runner.draft_head and runner.draft_head.has_cache:
            layouts.append(PromptLayout(*known_as, with_draft_head=False))
        prompt_cache = PromptCache(cache, PromptStore(prompt_folder, layouts, text.message_ends))
    scheduler = Scheduler[Job](
        cache,
        retained_tokens=sizes.retained_tokens if sizes.retained_tokens < sizes.tokens else None,
        writes_previous_block=runner.tracks_importance,
        writes_previous_token=bool(runner.draft_head and runner.draft_head.has_cache),
        message_ends=text.message_ends,
        reasoning_ends=text.reasoning_ends,
        prompt_cache=prompt_cache,
    )
    tower = None if build.staged else bundle.contents.model.vision
    images = _image_encoder(bundle, tower, Build(target, vision=True), execution, progress) if tower else None
    engine = Engine(runner, sizes.context, scheduler, images)

    chats = ChatReader(text, tower, functools.partial(hash_tower, bundle.manifest))
    return Model(ModelParts(engine, text, chats, Prompts(engine, bundle.identity, foreign), bundle.weights_file))


def _image_encoder(
    bundle: PackedModel, tower: VisionTower, build: Build, execution: ExecutionContext, progress: bool
) -> ImageEncoder:
    """Neither the tower's module nor its weights are read before the first image."""
    weights = ModuleWeights(bundle.parameters(execution, build))
    load = functools.partial(module_for, bundle, build, weights, execution, progress)
    return ImageEncoder(TowerRunner(tower, bundle.contents.model.hidden_size, load, execution))


def _cache_sizes(options: CacheOptions, budget: MemoryBudget) -> CacheSizes:
    sizes = budget.cache_sizes(options)
    if (options.tokens or options.context) and sizes.tokens > sizes.tokens_that_fit:
        warn(
            f"a KV cache of {sizes.tokens:,} tokens was asked for, but the memory holds only "
            f"{sizes.tokens_that_fit:,}; the process may be killed when the cache fills"
        )
    return sizes


def _joined_experts(
    bundle: PackedModel, chosen: Mapping[int, list[int]] | None, hosts: Hosts, progress: bool
) -> list[Experts]:
    """Joins each layer's local experts (the `chosen` ones, or all in the bundle) with those of the other hosts."""
    layers, weights_bytes = bundle.contents.model.moe_layers, sum(bundle.contents.entry_sizes.values())
    experts: list[Experts] = []
    with progress_bar("Placing", shown=progress and bool(layers)) as report:
        for layer in layers:
            experts.append(hosts.join(layer, bundled_experts(bundle, layer, chosen[layer] if chosen else None)))
            bundle.release()
            report(weights_bytes * len(experts) / len(layers), weights_bytes)
    return experts
