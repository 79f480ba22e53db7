"""`ktiree run`: generates text."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ktiree
from ktiree.cli.batch import answer_all, read_requests
from ktiree.cli.conversation import Messages, converse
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
from ktiree.cli.terminal import is_standard_input, piped_text, read_input, show
from ktiree.utils.files import expanded, require_replaceable
from ktiree.utils.progress import note

if TYPE_CHECKING:
    from ktiree.engine.stream import Stream


def run(
    model: ModelName,
    prompt: Annotated[
        str | None, typer.Argument(help="It follows what is piped in. With neither: a conversation.")
    ] = None,
    weights: Weights = None,
    revision: Revision = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    context: Context = None,
    cache_tokens: CacheTokens = None,
    max_tokens: Annotated[int, typer.Option(min=0, help="The most tokens in a reply.")] = 1024,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy.", show_default="the model's")] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="Sample from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, help="Sample from this share of probability.")] = None,
    min_p: Annotated[
        float | None, typer.Option(min=0, max=1, help="Leave out tokens less likely than this share of the best.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(help="Above 1, earlier tokens repeat less.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="Ends the reply. It can be given several times.")] = None,
    draft: Draft = None,
    batch: Annotated[Path | None, typer.Option(help="A JSON Lines file of prompts, to answer in JSON Lines.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    prompt_file: Annotated[
        Path | None, typer.Option(help="Text that comes before the prompt, or is all of it.")
    ] = None,
    prompt_cache: Annotated[
        Path | None, typer.Option(help="Resume from this file, and save the KV cache to it.")
    ] = None,
    cache_dtype: CacheDtype = "f16",
    sparse_tokens: SparseTokens = None,
    anchor: Anchor = "quest",
    retrieval: Retrieval = "kv_head",
    threads: Threads = None,
    shards: Shards = None,
    target: TargetName = None,
) -> None:
    """Answer a prompt, or hold a conversation."""
    settings: dict[str, Any] = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "seed": seed,
    }
    settings |= {"max_tokens": max_tokens, "repetition_penalty": repetition_penalty, "stop": stop}
    if batch is not None and (prompt is not None or prompt_cache is not None):
        raise ktiree.ArgumentError(
            "--batch takes its prompts from the file, so leave out the prompt and --prompt-cache"
        )
    if raw and system is not None:
        raise ktiree.ArgumentError("--raw has no messages, so leave out --system")
    if prompt_cache is not None:
        if str(prompt_cache) == "-":
            raise ktiree.ArgumentError("--prompt-cache is both read and written, so it must name a file")
        require_replaceable(prompt_cache := expanded(prompt_cache))
    beginning: Messages = [] if system is None else [{"role": "system", "content": system}]
    prompt = _whole_prompt(prompt, prompt_file, batch, separator="" if raw else "\n\n")
    requests = None if batch is None else read_requests(batch, raw=raw, preamble=prompt or "", beginning=beginning)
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
    settings["draft"] = load_draft(draft, weights, loaded, runtime)
    if requests:
        answer_all(loaded, requests, settings)
        return
    settings["stream"] = True
    if prompt_cache is not None and os.path.isfile(prompt_cache) and prompt_cache.stat().st_size:  # noqa: PTH113
        loaded.load_prompt(prompt_cache)

    def answer(chat: Messages) -> str:
        reply = _shown(loaded.generate(chat[-1]["content"], **settings) if raw else loaded.chat(chat, **settings))
        if prompt_cache is not None and max_tokens:
            loaded.save_prompt(prompt_cache)
        return reply

    if prompt is None:
        converse(beginning, answer)
    else:
        answer([*beginning, {"role": "user", "content": prompt}])


def _whole_prompt(prompt: str | None, file: Path | None, batch: Path | None, separator: str) -> str | None:
    """The file's text, what is piped in, and the prompt. With none of them, and a terminal, it is None."""
    readers = is_standard_input(file) + is_standard_input(batch) + (prompt == "-")
    if readers > 1:
        raise ktiree.ArgumentError("standard input can be read only once, so name it only once")
    if prompt == "-":
        prompt = read_input(Path("-")).removesuffix("\n")
    is_alone = prompt is None and file is None and batch is None
    if not readers and (piped := piped_text(is_needed=is_alone)):
        prompt = piped if prompt is None and batch is None else piped + separator + (prompt or "")
    if is_alone and prompt is None and not sys.stdin.isatty():
        raise ktiree.ArgumentError("there is no prompt; give one after the model's name, or pipe one in")
    return prompt if file is None else read_input(file) + (prompt or "")


def _shown(reply: "Stream") -> str:
    from ktiree.engine.stream import statistics_of

    pieces = []
    with reply:
        for piece in reply:
            show(piece, end="")
            pieces.append(piece)
    show("")
    speeds = statistics_of(reply)
    note(
        f"[prefill: {speeds.prefilled} tokens, {speeds.prefill_tokens_per_s:.0f}/s; "
        f"decode: {speeds.decoded} tokens, {speeds.decode_tokens_per_s:.1f}/s"
        f"{f'; {speeds.accepted} of {speeds.drafted} drafted tokens accepted' if speeds.drafted else ''}"
        f"{'' if speeds.ended else '; cut short by --max-tokens or the context'}]"
    )
    return "".join(pieces)
