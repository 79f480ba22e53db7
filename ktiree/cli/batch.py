"""`ktiree run --batch`: answers a JSON Lines file of requests."""

import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from ktiree.errors import ArgumentError, Error

if TYPE_CHECKING:
    from ktiree.engine.model import Model


def read_requests(path: Path, *, raw: bool, preamble: str) -> dict[int, dict[str, Any]]:
    """By line number. A line is a prompt as a JSON string, or an object as `Model.generate` takes it."""
    from ktiree.checkpoints.small_files import read_text

    requests = {}
    for number, line in enumerate(read_text(path).replace("\r", "\n").split("\n"), 1):
        if not (line := line.strip().removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")):  # Joined files keep their marks.
            continue
        try:
            request = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ArgumentError(f"line {number} of {path} is not JSON ({getattr(error, 'msg', error)})") from None
        if not isinstance(request := {"prompt": request} if isinstance(request, str) else request, dict):
            raise ArgumentError(f'line {number} of {path} must be a string, or an object with a "prompt" or "messages"')
        if isinstance(request.get("prompt"), str):
            request["prompt"] = preamble + request["prompt"]
            if not raw and "messages" not in request:
                request["messages"] = [{"role": "user", "content": request.pop("prompt")}]
        requests[number] = request
    if not requests:
        raise ArgumentError(f"{path} holds no requests")
    return requests


def answer_all(model: "Model", requests: dict[int, dict[str, Any]], settings: dict[str, Any]) -> None:
    """Prints a line for each in order, and fails at the end if any was refused."""
    from ktiree.engine.model import in_batch, parts_of

    labels = [{"id": request.pop("id", number)} for number, request in requests.items()]
    start, tokens, refused = time.perf_counter(), 0, 0
    outcomes = in_batch(parts_of(model), list(requests.values()), settings, return_errors=True)
    for label, outcome in zip(labels, outcomes, strict=True):
        if isinstance(outcome, Error):
            answer, refused = {"error": str(outcome)}, refused + 1
        else:
            answer = {"text": outcome.text, "finish": "stop" if outcome.statistics.ended else "length"}
            tokens += len(outcome.tokens) - outcome.prompt_length
        print(json.dumps(label | answer), flush=True)
    rate = tokens / (time.perf_counter() - start)
    print(f"[{len(labels) - refused} answered, {refused} refused; {tokens} tokens, {rate:.1f}/s]", file=sys.stderr)
    if refused:
        raise typer.Exit(1)
