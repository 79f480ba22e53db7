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
from ktiree.text.tokenizer import MOST_TEXT_BYTES

# Of CPU time. Some real templates go through the whole chat for each message.
_SECONDS, _SECONDS_PER_MESSAGE, _MOST_SECONDS = 3, 0.01, 15


class TemplateError(CheckpointError):
    """The template raised an error, within its limits."""


def render_chat(source: str, variables: Mapping[str, Any], messages: Messages) -> str:
    """The text that asks for the assistant's next turn. `variables` are the special tokens, and any others."""
    seconds = min(_SECONDS + _SECONDS_PER_MESSAGE * len(messages), _MOST_SECONDS)
    variables = {"add_generation_prompt": True, "tools": None, "documents": None, **variables, "messages": messages}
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
        raise TemplateError(f"the model's chat template {text}")
    return str(text)


def with_tool_template(default: object, for_tools: object) -> str | None:
    """Some models have a second template for chats with tools. One source then chooses between the two."""
    if not (isinstance(default, str) and isinstance(for_tools, str)):
        return default if isinstance(default, str) else None
    first, second = (source.removesuffix("\n") for source in (for_tools, default))  # As Jinja does to a whole one.
    return "{% if tools is not none +%}" + first + "{%+ else +%}" + second + "{%+ endif %}"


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
