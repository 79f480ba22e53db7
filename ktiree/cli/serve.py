"""`ktiree serve`: serves a model through OpenAI's and Anthropic's APIs."""

import contextlib
import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

import ktiree
from ktiree.cli.options import LoadOptions, ModelName, with_load_options
from ktiree.cli.terminal import read_input
from ktiree.errors import warn
from ktiree.utils import arguments
from ktiree.utils.files import expanded
from ktiree.utils.progress import note


def _default(variable: str, meaning: str) -> Any:
    """Returns an option that sets the default of a request's field."""
    return typer.Option(envvar=f"KTIREE_{variable}", help=f"{meaning} A request may override it.")


@with_load_options
def serve(
    loading: LoadOptions,
    model: ModelName,
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 means all.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            help="Clients must send this key. With several keys, each has its own prefix cache.",
            show_default="the lines of KTIREE_API_KEY",
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="Also accept this name in the Host header. It can be given several times.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="Allow CORS requests from this origin. It can be given several times.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The model's name in the API.", show_default="its own")] = None,
    max_requests: Annotated[int, typer.Option(min=1, help="The limit on running and waiting requests.")] = 256,
    temperature: Annotated[float | None, _default("TEMPERATURE", "0 is greedy.")] = None,
    top_k: Annotated[int | None, _default("TOP_K", "Sample from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, _default("TOP_P", "The threshold of nucleus sampling.")] = None,
    min_p: Annotated[float | None, _default("MIN_P", "The threshold of min-p sampling.")] = None,
    repetition_penalty: Annotated[float | None, _default("REPETITION_PENALTY", "Above 1, tokens repeat less.")] = None,
    presence_penalty: Annotated[float | None, _default("PRESENCE_PENALTY", "Penalizes the reply's tokens.")] = None,
    max_tokens: Annotated[int | None, _default("MAX_TOKENS", "The limit on a reply's tokens.")] = None,
    reasoning_budget: Annotated[int | None, _default("REASONING_BUDGET", "The limit on reasoning tokens.")] = None,
    template_args: Annotated[str | None, _default("TEMPLATE_ARGS", "The chat template's variables, as JSON.")] = None,
    chat_template: Annotated[
        Path | None, typer.Option(envvar="KTIREE_CHAT_TEMPLATE", help="A Jinja file, in place of the model's template.")
    ] = None,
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
) -> None:
    """Serve a model to OpenAI's and Anthropic's clients."""
    from ktiree.server import listening
    from ktiree.server.access import Access
    from ktiree.server.app import application
    from ktiree.server.log import log_to_standard_error
    from ktiree.server.service import Service

    keys = _api_keys(api_key)
    template = None if chat_template is None else read_input(expanded(chat_template))
    sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    sampling |= {"repetition_penalty": repetition_penalty, "presence_penalty": presence_penalty}
    for_chats: dict[str, Any] = {"reasoning_budget": reasoning_budget, "template_args": _json_object(template_args)}
    _check_early(sampling, max_tokens, reasoning_budget)
    with listening.bound_socket(host, port) as listener:  # A busy port then fails before an hour of packing.
        is_local = listening.is_loopback(listener)
        if not keys and not is_local:
            warn(f"anyone who can reach {host} may use the model; give --api-key")
        # Other machines may know this one by any name.
        hosts = [host, *(allow_host or ())] if is_local or allow_host else ["*"]
        access = Access(keys, [origin.rstrip("/") for origin in allow_origin or ()], hosts)
        loaded, drafter = loading.load(
            model, prompt_cache=prompt_cache, prompt_cache_gb=prompt_cache_gb, chat_template=template
        )
        loaded.generate([0], max_tokens=1, draft=drafter, **sampling)  # A bad setting fails now, not per request.
        if template is not None or template_args is not None:
            loaded.tokenize([{"role": "user", "content": "Hi"}], template_args=for_chats["template_args"])
        defaults = sampling | for_chats | {"max_tokens": max_tokens, "draft": drafter}
        service = Service(loaded, name or _public_name(model), max_requests, defaults)
        app = application(service, access)
        listener.listen()
        parts = service.parts
        note(f"The context is {parts.engine.context:,} tokens, and the KV cache {parts.runner.cache.capacity_tokens:,}")
        note(f"Serving {service.name} at {listening.url_of(listener)}/v1")
        log_to_standard_error()
        listening.serve_until_signalled(app, listener)


def _api_keys(given: list[str] | None) -> list[str]:
    """Returns the API keys. Typer's `envvar` would split KTIREE_API_KEY at spaces, which a key may contain."""
    keys = given or (os.environ.get("KTIREE_API_KEY") or "").splitlines()
    if any(not key or key != key.strip() for key in keys):
        raise ktiree.ArgumentError("the API key is empty, or has spaces around it")
    return keys


def _json_object(text: str | None) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        if text is None or isinstance(found := json.loads(text), dict):
            return None if text is None else found
    raise ktiree.ArgumentError(
        f"""--template-args must be a JSON object like '{{"enable_thinking": false}}', not {text}"""
    )


def _check_early(sampling: dict[str, Any], max_tokens: int | None, reasoning_budget: int | None) -> None:
    """Refuses a bad default before the model takes minutes to load."""
    ktiree.ops.Sampler(**{name: value for name, value in sampling.items() if value is not None})
    for option, count in [("--max-tokens", max_tokens), ("--reasoning-budget", reasoning_budget)]:
        arguments.integer(option, count or 0, 0)


def _public_name(model: str) -> str:
    """Returns the model's name for clients, without the path to its files."""
    path = expanded(model)
    return path.resolve().name.removesuffix(".gguf") if path.exists() else model
