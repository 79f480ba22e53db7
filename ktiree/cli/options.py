"""The options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

import ktiree

MODEL_HELP = "A folder, a GGUF file, a bundle, or a model's id on the Hugging Face hub."
_DRAFT_CACHE_TOKENS = 2**16

Weights = Annotated[
    str | None,
    typer.Option(
        help="int4, int5, int6, int8, w4a8, w8a8, bf16, f16 or f32; add -experts to convert only the experts.",
        show_default="the checkpoint's own",
    ),
]
Threads = Annotated[int | None, typer.Option(help="Worker threads.", show_default="one per core")]
Shards = Annotated[int | None, typer.Option(help="The number of NUMA shards.", show_default="one per NUMA node")]
TargetName = Annotated[str | None, typer.Option("--target", help="The kernels to use.", show_default="the best")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ModelName = Annotated[str, typer.Argument(help=MODEL_HELP)]
Revision = Annotated[str | None, typer.Option(help="A branch, a tag or a commit on the hub.", show_default="main")]
Context = Annotated[
    int | None, typer.Option(min=1, help="The context length in tokens.", show_default="the model's, if it fits")
]
CacheTokens = Annotated[
    int | None, typer.Option(min=1, help="The KV cache's size in tokens, for all requests.", show_default="by memory")
]
CacheDtype = Annotated[str, typer.Option(help="The KV cache's type: f16, bf16, q8_0 or q4_0.")]
DraftHead = Annotated[
    str | None,
    typer.Option(help="A checkpoint with the model's draft head, such as Gemma 4's assistant.", show_default="its own"),
]
StepTokens = Annotated[
    int | None, typer.Option(min=1, help="The most tokens in a step.", show_default="512 to 4,096, by the model")
]


@dataclasses.dataclass(frozen=True)
class LoadOptions:
    """The options with which `run` and `serve` load a model."""

    weights: Weights = None
    revision: Revision = None
    context: Context = None
    cache_tokens: CacheTokens = None
    cache_dtype: CacheDtype = "f16"
    step_tokens: StepTokens = None
    draft: Annotated[
        str | None,
        typer.Option(
            help="Speculative decoding: mtp, lookup, mtp+lookup, off, or a draft model.",
            show_default="mtp, if the model has a draft head",
        ),
    ] = None
    draft_head: DraftHead = None
    trust_bundle: Annotated[
        bool, typer.Option("--trust-bundle", help="Run the machine code of a bundle on the hub, instead of compiling.")
    ] = False
    sparse_tokens: Annotated[
        int | None, typer.Option(help="The token budget of sparse attention in decode.", show_default="all")
    ] = None
    anchor: Annotated[
        str, typer.Option(help="With --sparse-tokens: quest, block_mean, block_max, fixed or dynamic.")
    ] = "quest"
    retrieval: Annotated[str, typer.Option(help="With --sparse-tokens: layer, kv_head or query_head.")] = "kv_head"
    threads: Threads = None
    shards: Shards = None
    target: TargetName = None

    def load(self, source: str, **more: Any) -> tuple["ktiree.Model", Any]:
        """Returns the model and the value of its `draft` setting. `more` holds further keywords of `ktiree.load`."""
        from ktiree.engine.model import parts_of
        from ktiree.engine.speculation import DRAFT_KINDS

        options = dataclasses.asdict(self)
        runtime = ktiree.Runtime(**{name: options.pop(name) for name in ("threads", "shards", "target")})
        draft = options.pop("draft")
        model = ktiree.load(source, runtime=runtime, **options, **more)
        if draft is None or draft in DRAFT_KINDS:
            return model, draft
        # The draft model's KV cache gets a fixed size, since the main model's was already sized by the free memory.
        parts = parts_of(model)
        tokens = min(parts.runner.cache.capacity_tokens, max(parts.engine.context, _DRAFT_CACHE_TOKENS))
        return model, ktiree.load(draft, weights=self.weights, cache_tokens=tokens, runtime=runtime)


def with_load_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command an option for each field of `LoadOptions`, and passes them as its first argument."""
    shared = inspect.signature(LoadOptions).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        command(LoadOptions(**{name: options.pop(name) for name in shared}), **options)

    wrapper.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    return wrapper
