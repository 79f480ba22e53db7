"""Renders a checkpoint's chat template, which is untrusted, in a process with limits."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ktiree.errors import ArgumentError, CheckpointError, Error
from ktiree.runtime.process import never_destroy, new_lock
from ktiree.text.markers import Messages
from ktiree.text.tokenizer import MOST_TEXT_BYTES, require_text

# Of CPU time. Some real templates go through the whole chat for each message.
_SECONDS, _SECONDS_PER_MESSAGE, _MOST_SECONDS = 3, 0.01, 15


def render_chat(source: str, special_tokens: Mapping[str, str], messages: Messages) -> str:
    """The text that asks for the assistant's next turn."""
    seconds = min(_SECONDS + _SECONDS_PER_MESSAGE * len(messages), _MOST_SECONDS)
    variables = {
        **special_tokens,
        "messages": messages,
        "add_generation_prompt": True,
        "tools": None,
        "documents": None,
    }
    request = {"source": source, "variables": variables, "longest": MOST_TEXT_BYTES, "seconds": seconds}
    reply, status = _worker.ask(json.dumps(request).encode() + b"\n")
    if status == -signal.SIGPROF:
        raise CheckpointError(f"the model's chat template runs longer than the limit of {seconds:.0f} seconds")
    if status is not None:
        raise CheckpointError(f"the process that renders the model's chat template ended with status {status}")
    kind, text = json.loads(reply)
    if kind == "refused":
        raise ArgumentError(f"the model's chat template refuses these messages: {text}")
    if kind == "failed":
        raise CheckpointError(f"the model's chat template {text}")
    return str(text)


def checked_messages(messages: Any) -> Messages:
    """A copy that holds only what JSON can."""
    if not (isinstance(messages, list | tuple) and messages and all(map(_is_message, messages))):
        raise ArgumentError('messages must be a list like [{"role": "user", "content": "Hi"}], with text as content')
    require_text("".join(message["content"] for message in messages))
    try:
        copy: Messages = json.loads(json.dumps(messages, default=_as_json))
    except (ValueError, TypeError, RecursionError) as error:
        raise ArgumentError(f"messages must hold plain data: {error}") from None
    return copy


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _as_json(value: object) -> object:
    """Templates read the attributes of objects, such as a client library's tool calls, as they read keys."""
    if isinstance(value, Mapping):
        return dict(value)
    return vars(value) if hasattr(value, "__dict__") else str(value)


class _Worker:
    """The process starts when it is first needed, serves all models, and ends when its input does."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._is_in_step = False  # It has answered all that it was asked. Ctrl-C can leave it otherwise.

    def ask(self, request: bytes) -> tuple[bytes, int | None]:
        """The reply or, if there is none, the status with which the process ended."""
        with self._lock:
            process = self._ready_process()
            assert process.stdin and process.stdout
            self._is_in_step = False
            try:
                unsent = memoryview(request)
                while unsent:
                    unsent = unsent[os.write(process.stdin.fileno(), unsent) :]
            except BrokenPipeError:
                return b"", process.wait()
            reply = process.stdout.readline()
            self._is_in_step = reply.endswith(b"\n")
            return reply, None if self._is_in_step else process.wait()

    def forget(self) -> None:
        """A forked child needs its own. Closing the parent's pipes could wait for a thread that did not come along."""
        never_destroy(self._process)
        self._process = None

    def _ready_process(self) -> subprocess.Popen[bytes]:
        if self._process and self._is_in_step and self._process.poll() is None:
            return self._process
        if self._process:
            with self._process:
                self._process.kill()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-S", Path(__file__).with_name("template_worker.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # Ctrl-C is not meant for it.
            )
        except OSError as error:
            raise Error(f"cannot start the process that renders chat templates: {error}") from None
        return self._process


_worker = _Worker()
never_destroy(_worker)  # Otherwise Python would warn at exit that the process still runs.
os.register_at_fork(after_in_child=_worker.forget)
