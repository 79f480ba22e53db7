"""A subprocess with time and memory limits for untrusted input: a checkpoint's template or a request's schema."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from ktiree.errors import Error
from ktiree.runtime.process import never_destroy, new_lock

_ATTEMPTS = 3
_TASK_FAULTS: dict[int, str] = {signal.SIGPROF: "timed out", signal.SIGSEGV: "crashed", signal.SIGABRT: "crashed"}


class Sandbox:
    """A subprocess that starts on first use, serves all models, and exits when its standard input closes."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._is_in_sync = False  # Whether every request has been answered. Ctrl-C can interrupt one.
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
            if -status in _TASK_FAULTS:
                return _TASK_FAULTS[-status], ""
        raise Error(f"the helper process for chat templates and schemas keeps ending, last with status {status}")

    def _exchange(self, request: bytes) -> tuple[bytes, int | None]:
        """Returns the reply or, if there is none, the status with which the process ended."""
        with self._lock:
            process = self._ready_process()
            assert process.stdin and process.stdout
            self._is_in_sync = False
            try:
                unsent = memoryview(request)
                while unsent:
                    unsent = unsent[os.write(process.stdin.fileno(), unsent) :]
            except BrokenPipeError:
                return b"", process.wait()
            reply = process.stdout.readline()
            self._is_in_sync = reply.endswith(b"\n")
            return reply, None if self._is_in_sync else process.wait()

    def _forget(self) -> None:
        """Drops the parent's process after a fork. Closing its pipes could wait for a thread that the child lacks."""
        never_destroy(self._process)
        self._process = None

    def _ready_process(self) -> subprocess.Popen[bytes]:
        if self._process and self._is_in_sync and self._process.poll() is None:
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
                start_new_session=True,  # Keeps the terminal's Ctrl-C from reaching it.
            )
        except OSError as error:
            raise Error(f"cannot start the process for chat templates and schemas: {error}") from None
        return self._process
