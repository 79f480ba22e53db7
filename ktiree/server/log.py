"""Writes the server's log to standard error, without ever making a request wait for that stream's reader."""

import contextlib
import logging
import os
import queue
import threading
import warnings

_MAX_WAITING_LINES = 10_000
_FLUSH_SECONDS = 2
_STANDARD_ERROR = 2


class BackgroundHandler(logging.Handler):
    """Writes to a file descriptor from a thread of its own. Drops lines while too many are waiting, and says so."""

    def __init__(self, descriptor: int, max_waiting: int = _MAX_WAITING_LINES) -> None:
        super().__init__()
        self._waiting, self._dropped = queue.Queue[str](max_waiting), 0
        threading.Thread(target=self._write_all, args=[descriptor], name="ktiree log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        notice = f"({self._dropped} lines were dropped, as the log was not being read)\n" if self._dropped else ""
        try:
            self._waiting.put_nowait(f"{notice}{self.format(record)}\n")
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def flush(self) -> None:
        """Waits a short while for the lines to be written. `logging` calls this at exit."""
        with self._waiting.all_tasks_done:
            self._waiting.all_tasks_done.wait_for(lambda: not self._waiting.unfinished_tasks, _FLUSH_SECONDS)

    def _write_all(self, descriptor: int) -> None:
        while True:
            rest = self._waiting.get().encode(errors="backslashreplace")
            with contextlib.suppress(OSError):  # The reader has gone.
                while rest:  # Blocking in `sys.stderr` would hold its lock, which Python needs at exit.
                    rest = rest[os.write(descriptor, rest) :]
            self._waiting.task_done()


def log_to_standard_error() -> None:
    """Shows the line for each request, and the warnings of the whole process."""
    handlers = [BackgroundHandler(_STANDARD_ERROR)]
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", handlers=handlers, force=True)
    logging.getLogger("ktiree.server").setLevel(logging.INFO)
    warnings.showwarning = lambda message, *place, **more: logging.warning("warning: %s", message)
