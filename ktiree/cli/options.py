"""The options that several commands share."""

from typing import Annotated, Any

import typer

import ktiree

MODEL_HELP = "A folder, a GGUF file, a bundle, or a model's id on the Hugging Face hub."
_DRAFT_CACHE_TOKENS = 2**16

Weights = Annotated[
    str | None,
    typer.Option(
        help="int4, int5, int6, int8, w4a8, w8a8, bf16, f16 or f32; with -experts, for those alone.",
        show_default="the checkpoint's own",
    ),
]
Threads = Annotated[int | None, typer.Option(help="Worker threads.", show_default="one per core")]
Shards = Annotated[int | None, typer.Option(help="Parts to split the experts into.", show_default="one per NUMA node")]
TargetName = Annotated[str | None, typer.Option("--target", help="The kernels to use.", show_default="the best")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ModelName = Annotated[str, typer.Argument(help=MODEL_HELP)]
Revision = Annotated[str | None, typer.Option(help="A branch, a tag or a commit on the hub.", show_default="main")]
Context = Annotated[
    int | None, typer.Option(min=1, help="The most tokens in a sequence.", show_default="the model's, if it fits")
]
CacheTokens = Annotated[
    int | None, typer.Option(min=1, help="The most tokens that all requests hold together.", show_default="by memory")
]
CacheDtype = Annotated[str, typer.Option(help="The KV cache's type: f16, bf16, q8_0 or q4_0.")]
Draft = Annotated[str | None, typer.Option(help="Speculate with 'lookup' in the prompt, or a smaller model.")]
SparseTokens = Annotated[
    int | None, typer.Option(help="Attend to at most so many tokens while generating.", show_default="all")
]
Anchor = Annotated[str, typer.Option(help="With --sparse-tokens: quest, block_mean, block_max, fixed or dynamic.")]
Retrieval = Annotated[str, typer.Option(help="With --sparse-tokens: layer, kv_head or query_head.")]


def load_draft(draft: str | None, weights: str | None, model: "ktiree.Model", runtime: "ktiree.Runtime") -> Any:
    """Returns the setting that `--draft` stands for, to speculate for `model`."""
    from ktiree.engine.model import parts_of

    if draft is None or draft == "lookup":
        return draft
    # The model's own cache has already been sized by the memory.
    parts = parts_of(model)
    tokens = min(parts.runner.cache.capacity_tokens, max(parts.engine.context, _DRAFT_CACHE_TOKENS))
    return ktiree.load(draft, weights=weights, cache_tokens=tokens, runtime=runtime)
