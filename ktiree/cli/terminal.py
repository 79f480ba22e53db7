"""Standard input, output and error, each of which may be a terminal, a file, a pipe, closed or full."""

import io
import os
import select
import sys
from pathlib import Path

from ktiree.errors import ArgumentError, printable
from ktiree.utils.progress import note

_NOTICE_SECONDS, _PATIENCE_SECONDS = 1, 10


def prepare_streams() -> None:
    """Closed streams are opened on nothing, which also keeps other files from getting their descriptors."""
    if sys.stdout is None:
        raise ArgumentError("standard output is closed")
    sys.stdin = sys.stdin or Path(os.devnull).open()  # noqa: SIM115
    sys.stderr = sys.stderr or Path(os.devnull).open("w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A terminal that lacks a character is no reason to stop.


def show(text: str, end: str = "\n") -> None:
    """Writes a result. A file or a pipe gets it exactly, and a terminal without its control characters."""
    print(printable(text.replace("\r", "")) if sys.stdout.isatty() else text, end=end, flush=True)


def flush_or_discard() -> None:
    """Otherwise Python would try again as it exits, and complain."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def is_standard_input(path: Path | None) -> bool:
    return str(path) in ("-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")


def read_input(path: Path) -> str:
    """The text of a file, a pipe or, for `-`, standard input."""
    from ktiree.checkpoints.small_files import read_stream

    try:
        if is_standard_input(path):
            return read_stream(sys.stdin.buffer, "standard input")
        with path.open("rb") as stream:
            return read_stream(stream, path)
    except FileNotFoundError:
        raise ArgumentError(f"{path} is missing") from None
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None


def piped_text(*, is_needed: bool) -> str:
    """What is piped in, if anything. A parent often leaves a pipe open that it never writes to, so waiting ends."""
    from ktiree.checkpoints.small_files import read_stream

    if sys.stdin.isatty():
        return ""
    if not is_needed and not select.select([sys.stdin], [], [], _NOTICE_SECONDS)[0]:
        note("[waiting for piped text; if there is none, add < /dev/null]")
        if not select.select([sys.stdin], [], [], _PATIENCE_SECONDS - _NOTICE_SECONDS)[0]:
            note(f"warning: nothing was piped in for {_PATIENCE_SECONDS} seconds; to wait longer, add --prompt-file -")
            return ""
    try:
        return read_stream(sys.stdin.buffer, "standard input", "replace").removesuffix("\n")
    except OSError:  # nohup leaves it open only for writing.
        return ""
