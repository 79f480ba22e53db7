"""`ktiree run --batch`: answers a JSON Lines file of requests."""

import collections
import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from ktiree.cli.conversation import Messages
from ktiree.cli.terminal import read_input, show
from ktiree.errors import ArgumentError, Error
from ktiree.utils.progress import note

if TYPE_CHECKING:
    from ktiree.engine.batch import Outcome
    from ktiree.engine.model import Model


def read_requests(path: Path, *, raw: bool, preamble: str, beginning: Messages) -> dict[int, dict[str, Any]]:
    """Returns the requests by line number. A line is a JSON string, or an object as `Model.generate` takes it."""
    requests = {}
    for number, line in enumerate(read_input(path).replace("\r", "\n").split("\n"), 1):
        if not (line := line.strip().removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")):  # `cat` keeps each file's BOM.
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
        messages = request.get("messages")
        if isinstance(messages, list) and messages and not _is_system(messages[0]):
            request["messages"] = [*beginning, *messages]
        requests[number] = request
    if not requests:
        raise ArgumentError(f"{path} holds no requests")
    return requests


def _is_system(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") == "system"


def answer_all(model: "Model", requests: dict[int, dict[str, Any]], settings: dict[str, Any]) -> None:
    """Prints the replies in order, and fails at the end if any request was refused. Ctrl-C prints finished ones."""
    from ktiree.engine.model import batch_of, parts_of

    labels = [{"id": request.pop("id", number)} for number, request in requests.items()]
    start, counts, printed = time.perf_counter(), collections.Counter[str](), set()

    def report(index: int, outcome: "Outcome") -> None:
        if isinstance(outcome, Error):
            answer = {"error": str(outcome)}
            counts.update(refused=1)
        else:
            answer = {"text": outcome.text, "finish": "stop" if outcome.statistics.ended else "length"}
            counts.update(answered=1, tokens=outcome.reply_length)
        line = json.dumps(labels[index] | answer) + "\n"
        printed.add(index)
        show(line, end="")

    with batch_of(parts_of(model), list(requests.values()), settings, return_errors=True) as batch:
        requests.clear()
        try:
            for index, outcome in batch.in_order():
                report(index, outcome)
        except KeyboardInterrupt:
            for index, outcome in batch.finished():
                if index not in printed:
                    report(index, outcome)
            note(f"[stopped with {len(labels) - len(printed)} unanswered]")
            raise
    rate = counts["tokens"] / (time.perf_counter() - start)
    note(f"[{counts['answered']} answered, {counts['refused']} refused; {counts['tokens']} tokens, {rate:.1f}/s]")
    if counts["refused"]:
        raise typer.Exit(1)
