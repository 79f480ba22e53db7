"""Standard input, output and error, each of which may be a terminal, a file, a pipe, closed or full."""

import io
import os
import select
import sys
from pathlib import Path

from ktiree.errors import ArgumentError, printable
from ktiree.utils.files import expanded
from ktiree.utils.progress import note

_NOTICE_SECONDS, _TIMEOUT_SECONDS = 1, 10


def prepare_streams() -> None:
    """Opens closed standard streams on /dev/null, which also keeps other files from getting their descriptors."""
    if sys.stdout is None:
        raise ArgumentError("standard output is closed")
    sys.stdin = sys.stdin or Path(os.devnull).open()  # noqa: SIM115
    sys.stderr = sys.stderr or Path(os.devnull).open("w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A terminal that lacks a character is no reason to stop.


def show(text: str, end: str = "\n") -> None:
    """Prints a result: unchanged to a file or a pipe, and with control characters escaped on a terminal."""
    print(printable(text.replace("\r", "")) if sys.stdout.isatty() else text, end=end, flush=True)


def flush_or_discard() -> None:
    """Flushes the standard streams, or discards their output so that Python does not fail again at exit."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def is_standard_input(path: Path | None) -> bool:
    return str(path) in ("-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")


def read_input(path: Path) -> str:
    """Returns the text of a file or a pipe, or of standard input for `-`."""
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


def read_image(path: Path) -> bytes:
    """Returns an image's file, after checking that it decodes, which a model may take minutes to get to."""
    from ktiree.images.decoding import MAX_FILE_BYTES, decode, file_bytes

    try:
        with expanded(path).open("rb") as stream:
            decode(data := file_bytes(stream.read(MAX_FILE_BYTES + 1)))
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None
    return data


def piped_text(*, is_needed: bool) -> str:
    """Returns any piped text. Unless it `is_needed`, the wait times out, as parents often leave an unused pipe."""
    from ktiree.checkpoints.small_files import read_stream

    if sys.stdin.isatty():
        return ""
    if not is_needed and not select.select([sys.stdin], [], [], _NOTICE_SECONDS)[0]:
        note("[waiting for piped text; if there is none, add < /dev/null]")
        if not select.select([sys.stdin], [], [], _TIMEOUT_SECONDS - _NOTICE_SECONDS)[0]:
            note(f"warning: nothing was piped in for {_TIMEOUT_SECONDS} seconds; to wait longer, add --prompt-file -")
            return ""
    try:
        return read_stream(sys.stdin.buffer, "standard input", "replace").removesuffix("\n")
    except OSError:  # nohup leaves it open only for writing.
        return ""
