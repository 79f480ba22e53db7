"""`ktiree serve`: a model behind OpenAI's and Anthropic's APIs."""

import os
from typing import Annotated

import typer

import ktiree
from ktiree.cli.options import (
    Anchor,
    CacheDtype,
    CacheTokens,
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
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            help="Clients must send this key. Each of several has a prefix cache of its own.",
            show_default="the lines of KTIREE_API_KEY",
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="Answer under this host name too. It can be given several times.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="Web pages of this origin may call. It can be given several times.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="What clients see the model as.", show_default="its own")] = None,
    max_requests: Annotated[int, typer.Option(min=1, help="The most requests that run or wait.")] = 256,
    weights: Weights = None,
    revision: Revision = None,
    context: Context = None,
    cache_tokens: CacheTokens = None,
    cache_dtype: CacheDtype = "f16",
    prompt_cache: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER",
            envvar="KTIREE_PROMPT_CACHE",
            help="Keep computed prompts in this folder, so that they survive eviction and restarts.",
        ),
    ] = None,
    prompt_cache_gb: Annotated[
        float | None,
        typer.Option(
            metavar="N", envvar="KTIREE_PROMPT_CACHE_GB", help="The size limit of that folder.", show_default="50"
        ),
    ] = None,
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
    from ktiree.server.access import Access
    from ktiree.server.app import application
    from ktiree.server.service import Service

    keys = _api_keys(api_key)
    with listening.bound_socket(host, port) as listener:  # Before an hour of packing.
        is_local = listening.is_loopback(listener)
        if not keys and not is_local:
            warn(f"anyone who can reach {host} may use the model; give --api-key")
        # Other machines may know this one by any name.
        hosts = [host, *(allow_host or ())] if is_local or allow_host else ["*"]
        access = Access(keys, [origin.rstrip("/") for origin in allow_origin or ()], hosts)
        runtime = ktiree.Runtime(threads=threads, shards=shards, target=target)
        loaded = ktiree.load(
            model,
            weights=weights,
            revision=revision,
            context=context,
            cache_tokens=cache_tokens,
            cache_dtype=cache_dtype,
            prompt_cache=prompt_cache,
            prompt_cache_gb=prompt_cache_gb,
            sparse_tokens=sparse_tokens,
            anchor=anchor,
            retrieval=retrieval,
            runtime=runtime,
        )
        drafter = load_draft(draft, weights, loaded, runtime)
        loaded.generate([0], max_tokens=1, draft=drafter)  # What would fail every request fails now.
        service = Service(loaded, name or _public_name(model), max_requests, drafter)
        app = application(service, access)
        listener.listen()
        parts = service.parts
        note(f"The context is {parts.engine.context:,} tokens, and the KV cache {parts.runner.cache.capacity_tokens:,}")
        note(f"Serving {service.name} at {listening.url_of(listener)}/v1")
        listening.serve_until_signalled(app, listener)


def _api_keys(given: list[str] | None) -> list[str]:
    """Typer would split the environment variable at spaces, which a key may hold."""
    keys = given or (os.environ.get("KTIREE_API_KEY") or "").splitlines()
    if any(not key or key != key.strip() for key in keys):
        raise ktiree.ArgumentError("the API key is empty, or has spaces around it")
    return keys


def _public_name(model: str) -> str:
    """Clients are not shown where its files are."""
    path = expanded(model)
    return path.resolve().name.removesuffix(".gguf") if path.exists() else model
