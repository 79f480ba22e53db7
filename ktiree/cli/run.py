"""`ktiree run`: generates text."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ktiree
from ktiree.cli.batch import answer_all, read_requests
from ktiree.cli.conversation import Messages, converse
from ktiree.cli.options import LoadOptions, ModelName, with_load_options
from ktiree.cli.terminal import is_standard_input, piped_text, read_image, read_input, show
from ktiree.utils.files import expanded, require_replaceable
from ktiree.utils.progress import note

if TYPE_CHECKING:
    from ktiree.engine.stream import Stream


@with_load_options
def run(
    loading: LoadOptions,
    model: ModelName,
    prompt: Annotated[str | None, typer.Argument(help="Follows any piped text. With neither, a chat starts.")] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    image: Annotated[
        list[Path] | None, typer.Option(help="An image for the first message. It can be given several times.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=0, help="The limit on a reply's tokens.")] = 1024,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy.", show_default="the model's")] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="Sample from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, help="The threshold of nucleus sampling.")] = None,
    min_p: Annotated[float | None, typer.Option(min=0, max=1, help="The threshold of min-p sampling.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(help="Above 1, earlier tokens repeat less.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="A stop string. It can be given several times.")] = None,
    batch: Annotated[Path | None, typer.Option(help="A JSON Lines file of prompts, to answer in JSON Lines.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    prompt_file: Annotated[
        Path | None, typer.Option(help="Text that comes before the prompt, or is all of it.")
    ] = None,
    prompt_cache: Annotated[
        Path | None, typer.Option(help="Resume from this file, and save the KV cache to it.")
    ] = None,
) -> None:
    """Answer a prompt, or hold a conversation."""
    settings: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    settings |= {"seed": seed, "max_tokens": max_tokens, "repetition_penalty": repetition_penalty, "stop": stop}
    if batch is not None and (prompt is not None or prompt_cache is not None):
        raise ktiree.ArgumentError(
            "--batch takes its prompts from the file, so leave out the prompt and --prompt-cache"
        )
    if raw and system is not None:
        raise ktiree.ArgumentError("--raw has no messages, so leave out --system")
    if image and (raw or batch is not None):
        raise ktiree.ArgumentError("--image goes into one chat's first message, so leave out --raw and --batch")
    images = [{"type": "image", "image": read_image(path)} for path in image or ()]
    if prompt_cache is not None:
        if str(prompt_cache) == "-":
            raise ktiree.ArgumentError("--prompt-cache is both read and written, so it must name a file")
        require_replaceable(prompt_cache := expanded(prompt_cache))
    beginning: Messages = [] if system is None else [{"role": "system", "content": system}]
    prompt = _whole_prompt(prompt, prompt_file, batch, separator="" if raw else "\n\n")
    requests = None if batch is None else read_requests(batch, raw=raw, preamble=prompt or "", beginning=beginning)
    loaded, settings["draft"] = loading.load(model)
    if requests:
        answer_all(loaded, requests, settings)
        return
    settings["stream"] = True
    if prompt_cache is not None and os.path.isfile(prompt_cache) and prompt_cache.stat().st_size:  # noqa: PTH113
        loaded.load_prompt(prompt_cache)

    def answer(chat: Messages) -> str:
        if images:
            first, *later = chat[len(beginning) :]
            chat = [*beginning, first | {"content": [*images, {"type": "text", "text": first["content"]}]}, *later]
        reply = _shown(loaded.generate(chat[-1]["content"], **settings) if raw else loaded.chat(chat, **settings))
        if prompt_cache is not None and max_tokens:
            loaded.save_prompt(prompt_cache)
        return reply

    if prompt is None:
        converse(beginning, answer)
    else:
        answer([*beginning, {"role": "user", "content": prompt}])


def _whole_prompt(prompt: str | None, file: Path | None, batch: Path | None, separator: str) -> str | None:
    """Joins the prompt file, any piped text and the prompt argument. Returns None if a chat should start instead."""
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
    counts = statistics_of(reply)
    parts = [f"prefill: {counts.prefilled} tokens, {counts.prefill_tokens_per_s:.0f}/s"]
    parts.append(f"decode: {counts.decoded} tokens, {counts.decode_tokens_per_s:.1f}/s")
    if counts.drafted:
        parts.append(f"{counts.accepted} of {counts.drafted} drafted tokens accepted")
    if not counts.ended:
        parts.append("cut short by --max-tokens or the context")
    note(f"[{'; '.join(parts)}]")
    return "".join(pieces)
