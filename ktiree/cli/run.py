"""`ktiree run`: generates text."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ktiree
from ktiree.cli.batch import answer_all, read_requests
from ktiree.cli.options import MODEL_HELP, Shards, TargetName, Threads, Weights

if TYPE_CHECKING:
    from ktiree.engine.model import Stream


def run(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    prompt: Annotated[str | None, typer.Argument(help="Without one: a conversation, or what is piped in.")] = None,
    weights: Weights = None,
    max_tokens: Annotated[int, typer.Option(min=0, help="The most tokens in a reply.")] = 1024,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy.", show_default="the model's")] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="Sample from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, help="Sample from this share of probability.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(help="Above 1, tokens of the reply repeat less.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="Ends the reply. It can be given several times.")] = None,
    draft: Annotated[
        str | None, typer.Option(help="Speculate with 'lookup' in the prompt, or a smaller model.")
    ] = None,
    batch: Annotated[Path | None, typer.Option(help="A JSON Lines file of prompts, to answer in JSON Lines.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    prompt_file: Annotated[
        Path | None, typer.Option(help="Text that comes before the prompt, or is all of it.")
    ] = None,
    prompt_cache: Annotated[
        Path | None, typer.Option(help="Resume from this file, and save the KV cache to it.")
    ] = None,
    cache_dtype: Annotated[str, typer.Option(help="The KV cache's type: f16, q8_0 or q4_0.")] = "f16",
    sparse_tokens: Annotated[
        int | None, typer.Option(help="Attend to at most so many tokens while generating.", show_default="all")
    ] = None,
    anchor: Annotated[
        str, typer.Option(help="With --sparse-tokens: quest, block_mean, block_max, fixed or dynamic.")
    ] = "quest",
    retrieval: Annotated[str, typer.Option(help="With --sparse-tokens: layer, kv_head or query_head.")] = "kv_head",
    threads: Threads = None,
    shards: Shards = None,
    target: TargetName = None,
) -> None:
    """Answer a prompt, or hold a conversation."""
    settings: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    settings |= {"max_tokens": max_tokens, "repetition_penalty": repetition_penalty, "stop": stop}
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # A terminal that lacks a character is no reason to stop.
    if batch is not None and (prompt is not None or prompt_cache is not None):
        raise ktiree.ArgumentError(
            "--batch takes its prompts from the file, so leave out the prompt and --prompt-cache"
        )
    if prompt_file is not None:
        from ktiree.checkpoints.small_files import read_text

        prompt = read_text(prompt_file) + (prompt or "")
    requests = None if batch is None else read_requests(batch, raw=raw, preamble=prompt or "")
    if prompt is None and not requests and not sys.stdin.isatty():
        prompt = sys.stdin.read().removesuffix("\n")
        if not prompt:
            raise ktiree.ArgumentError("there is no prompt; give one after the model's name, or pipe one in")
    runtime = ktiree.Runtime(threads=threads, shards=shards, target=target)
    loaded = ktiree.load(
        model,
        weights=weights,
        cache_dtype=cache_dtype,
        sparse_tokens=sparse_tokens,
        anchor=anchor,
        retrieval=retrieval,
        runtime=runtime,
    )
    settings["draft"] = (
        draft if draft is None or draft == "lookup" else ktiree.load(draft, weights=weights, runtime=runtime)
    )
    if requests:
        answer_all(loaded, requests, settings)
        return
    settings["stream"] = True
    if prompt_cache is not None and os.path.isfile(prompt_cache) and prompt_cache.stat().st_size:  # noqa: PTH113
        loaded.load_prompt(prompt_cache)
    messages: list[dict[str, str]] = []

    def answer(text: str) -> None:
        turn = [*messages, {"role": "user", "content": text}]
        reply = _show(loaded.generate(text, **settings) if raw else loaded.chat(turn, **settings))
        messages[:] = [*turn, {"role": "assistant", "content": reply}]
        if prompt_cache is not None and max_tokens:
            loaded.save_prompt(prompt_cache)

    if prompt is not None:
        answer(prompt)
        return
    for line in _typed_lines():
        try:
            answer(line)
        except KeyboardInterrupt:
            print("\n[stopped; this turn is forgotten]", file=sys.stderr)
        except ktiree.ArgumentError as error:
            print(f"error: {error}", file=sys.stderr)


def _show(reply: "Stream") -> str:
    from ktiree.engine.model import statistics_of

    pieces = []
    for piece in reply:
        print(piece, end="", flush=True)
        pieces.append(piece)
    print(flush=True)
    speeds = statistics_of(reply)
    print(
        f"[prefill: {speeds.prefilled} tokens, {speeds.prefill_tokens_per_s:.0f}/s; "
        f"decode: {speeds.decoded} tokens, {speeds.decode_tokens_per_s:.1f}/s"
        f"{f'; {speeds.accepted} of {speeds.drafted} drafted tokens accepted' if speeds.drafted else ''}"
        f"{'' if speeds.ended else '; cut short by --max-tokens or the context'}]",
        file=sys.stderr,
    )
    return "".join(pieces)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives input() editing and history)
    print("Ctrl-C stops a reply, and Ctrl-D ends the conversation.", file=sys.stderr)
    while True:
        try:
            line = input("> " if sys.stdout.isatty() else "")
        except EOFError:
            print(file=sys.stderr)
            return
        if line.strip():
            yield line
