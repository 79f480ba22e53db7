"""Runs the frontend in a subprocess, so that a crash in MLIR becomes an error and its memory is freed afterwards."""

import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from ktiree.errors import ArgumentError, Error
from ktiree.utils.files import content_hash

CHECK_MARK = "ktiree check: "  # The message prefix of a failed run-time check in a compiled function.
_FOLDER = Path(__file__).parent
# The path is added because a wheel is built from a checkout that is not installed.
_START = f"import sys; sys.path.append({str(_FOLDER.parents[2])!r}); from {__package__}.worker import main; main()"
_MAX_SECONDS = 300
_OPERATION = re.compile(r"\b(?:stablehlo|chlo|linalg|tensor|arith|math|scf)\.\w+")


def ask(task: str, name: str, *, source: str, microkernels: str = "") -> Any:
    """Runs a frontend task on `source`, and returns its answer. Error messages call the source `name`."""
    require_compiler()
    command = [sys.executable, "-P", "-c", _START, task]
    request = json.dumps({"source": source, "microkernels": microkernels})
    try:
        result = subprocess.run(
            command, input=request, capture_output=True, text=True, check=False, timeout=_MAX_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise Error(f"{name}: IREE did not finish reading it in {_MAX_SECONDS} s") from None
    if result.returncode:
        raise Error(f"{name}: IREE failed on it with status {result.returncode}:\n{result.stderr[-2000:]}")
    reply = json.loads(result.stdout)
    if "not_lowered" in reply:
        raise not_compiled(name, source, reply["line"], reply["not_lowered"])
    if "source_error" in reply:
        raise ArgumentError(at_line(name, source, reply["line"], reply["source_error"]))
    return reply["answer"]


def at_line(name: str, source: str, line: int | None, message: str) -> str:
    if line is None:
        return f"{name}: {message[:1000]}"
    quoted = "".join(source.split("\n")[line - 1 : line]).strip()
    return f"{name}, line {line}: {message[:1000]}\n    {quoted[:200]}"


def not_compiled(name: str, source: str, line: int | None, diagnostic: str) -> ArgumentError:
    """Returns the error for valid MLIR that IREE cannot compile. It names the user's operation, not its lowering."""
    written = _OPERATION.search("".join(source.split("\n")[line - 1 : line])) if line else None
    if diagnostic.startswith("failed to legalize"):
        diagnostic = "it has no lowering for that, or none with these types, shapes and attributes"
    problem = f"IREE cannot compile {written[0] if written else 'it'}: {diagnostic[:300]}"
    return ArgumentError(at_line(name, source, line, problem))


def require_compiler() -> None:
    try:
        is_there = importlib.util.find_spec("iree.compiler") is not None
    except (ImportError, ValueError):
        is_there = False
    if not is_there:
        raise Error("compiling needs IREE's compiler; install it with: pip install iree-base-compiler")


def frontend_hash() -> str:
    return content_hash(*(path.read_bytes() for path in sorted(_FOLDER.glob("*.py"))))
