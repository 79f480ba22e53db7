"""`ktiree serve`: a model behind OpenAI's and Anthropic's APIs."""

from typing import Annotated

import typer

import ktiree
from ktiree.cli.options import (
    Anchor,
    CacheDtype,
    Context,
    Draft,
    ModelName,
    Retrieval,
    Revision,
    Shards,
    SparseTokens,
    TargetName,
    Threads,
    Weights,
    load_draft,
)
from ktiree.cli.terminal import note
from ktiree.errors import warn
from ktiree.files import expanded


def serve(
    model: ModelName,
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 is every one.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar="KTIREE_API_KEY", help="Clients must send this key.")] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="Web pages of this origin may call. It can be given several times.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="What clients see the model as.", show_default="its own")] = None,
    max_requests: Annotated[int, typer.Option(min=1, help="The most requests that run or wait.")] = 256,
    weights: Weights = None,
    revision: Revision = None,
    context: Context = None,
    cache_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="The most tokens that all requests hold together.", show_default="--context"),
    ] = None,
    cache_dtype: CacheDtype = "f16",
    draft: Draft = None,
    sparse_tokens: SparseTokens = None,
    anchor: Anchor = "quest",
    retrieval: Retrieval = "kv_head",
    threads: Threads = None,
    shards: Shards = None,
    target: TargetName = None,
) -> None:
    """Serve a model to OpenAI's and Anthropic's clients."""
    from ktiree.server import listening
    from ktiree.server.app import application
    from ktiree.server.service import Service

    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise ktiree.ArgumentError("the API key is empty, or has spaces around it")
    with listening.bound_socket(host, port) as listener:  # Before an hour of packing.
        if api_key is None and not listening.is_loopback(listener):
            warn(f"anyone who can reach {host} may use the model; give --api-key")
        runtime = ktiree.Runtime(threads=threads, shards=shards, target=target)
        loaded = ktiree.load(
            model,
            weights=weights,
            revision=revision,
            context=context,
            cache_tokens=cache_tokens,
            cache_dtype=cache_dtype,
            sparse_tokens=sparse_tokens,
            anchor=anchor,
            retrieval=retrieval,
            runtime=runtime,
        )
        drafter = load_draft(draft, weights, cache_tokens or context, runtime)
        loaded.generate([0], max_tokens=1, draft=drafter)  # What would fail every request fails now.
        service = Service(loaded, name or _public_name(model), max_requests, drafter)
        app = application(service, api_key, [origin.rstrip("/") for origin in allow_origin or ()])
        listener.listen()
        note(f"Serving {service.name} at {listening.url_of(listener)}/v1")
        listening.serve_until_signalled(app, listener)


def _public_name(model: str) -> str:
    """Clients are not shown where its files are."""
    path = expanded(model)
    return path.resolve().name.removesuffix(".gguf") if path.exists() else model
