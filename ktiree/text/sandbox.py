"""A process with limits of time and memory, for what is untrusted: a checkpoint's template, or a request's schema."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from ktiree.errors import Error
from ktiree.runtime.process import never_destroy, new_lock

_ATTEMPTS = 3
_OWN_FAULTS: dict[int, str] = {signal.SIGPROF: "timed out", signal.SIGSEGV: "crashed", signal.SIGABRT: "crashed"}


class Sandbox:
    """The process starts when it is first needed, serves all models, and ends when its input does."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._is_in_step = False  # It has answered all that it was asked. Ctrl-C can leave it otherwise.
        never_destroy(self)  # Otherwise Python would warn at exit that the process still runs.
        os.register_at_fork(after_in_child=self._forget)

    def ask(self, task: str, seconds: float, **arguments: object) -> tuple[str, str]:
        """Returns the kind of the outcome, and its text.

        The kind is "timed out" if the task took more than its `seconds` of CPU time, and "crashed" if it overflowed
        the stack or the memory. A process that dies in any other way is not the task's fault, and is started again.
        """
        request = json.dumps({"task": task, "seconds": seconds, **arguments}).encode() + b"\n"
        for _ in range(_ATTEMPTS):
            reply, status = self._exchange(request)
            if status is None:
                kind, text = json.loads(reply)
                return kind, text
            if -status in _OWN_FAULTS:
                return _OWN_FAULTS[-status], ""
        raise Error(f"the helper process for chat templates and schemas keeps ending, last with status {status}")

    def _exchange(self, request: bytes) -> tuple[bytes, int | None]:
        """Returns the reply or, if there is none, the status with which the process ended."""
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

    def _forget(self) -> None:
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
                [sys.executable, "-P", "-S", Path(__file__).with_name("sandbox_worker.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # Ctrl-C is not meant for it.
            )
        except OSError as error:
            raise Error(f"cannot start the process for chat templates and schemas: {error}") from None
        return self._process
