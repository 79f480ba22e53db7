"""Compiles a user's microkernels in the same way as ktiree's own, and reports mistakes by their line in the C."""

import contextlib
import functools
import re
from collections.abc import Iterator
from pathlib import Path

from ktiree.compiler import bitcode, declarations, dispatches, templates
from ktiree.compiler.frontend.client import at_line
from ktiree.compiler.source import Source
from ktiree.compiler.tools import ToolError
from ktiree.errors import ArgumentError
from ktiree.tables.targets import Target
from ktiree.utils.files import cache_folder, content_hash, writing_to_cache, written_atomically

_ELEMENTWISE = ("exp", "log", "sigmoid", "softplus")
# IREE links these three, which clang may call by itself. There is no other library.
_UNDEFINED = re.compile(r"^(?:declare .*?@(?!llvm\.|mem(?:cpy|move|set)\()([\w.]+)\(|@(\w+) = external )", re.MULTILINE)


def declarations_of(c: Source, target: Target) -> str:
    """Returns the declarations of the C, from the cache if possible. It also checks that the C compiles."""
    folder = cache_folder() / "modules" / f"microkernels-{content_hash(c.text, bitcode.sources_hash(target))}"
    for path in folder.glob("*.txt"):
        with contextlib.suppress(OSError):
            if content_hash(data := path.read_bytes()) == path.stem:
                return data.decode()
    _llvm(c, target)
    with _explaining_failure(c, target):
        text = bitcode.read_declarations(c.text, target)
        if not text:
            raise ArgumentError(f"{c.name} declares no MICROKERNEL for the target {target.label}")
        _definitions(text)
    with writing_to_cache(folder), written_atomically(folder / f"{content_hash(text)}.txt") as partial:
        partial.write_bytes(text.encode())
    return text


def mlir_of(c: Source, target: Target, *, with_elementwise: bool) -> str:
    """Returns the MLIR of the microkernels and, if wanted and needed, of the elementwise functions that they take."""
    text = _definitions(declarations_of(c, target))
    if with_elementwise and "ktiree.elementwise" in text:
        return templates.render_file("ops/elementwise.mlir", {"custom_activation": None}) + text
    return text


def write_bitcode(c: Source, target: Target, output: Path) -> None:
    own, user = dispatches.OWN_PREFIX, dispatches.USER_PREFIX
    bitcode.assemble(_llvm(c, target).replace(f"@{own}", f"@{user}{own}"), target, output)


def _definitions(declared: str) -> str:
    kernels = declarations.parse(declared).values()
    for kernel in kernels:
        if unknown := [each.name for each in kernel.of_kind("ELEMENTWISE") if each.name not in _ELEMENTWISE]:
            problem = f"there is no elementwise function {unknown[0]}, only {', '.join(_ELEMENTWISE)}"
            raise declarations.DeclarationError(kernel.name, problem)
    callback = functools.partial(templates.render_callback, values={})
    return "".join(dispatches.definition(kernel, callback, {}, is_users=True) for kernel in kernels)


@functools.lru_cache(16)
def _llvm(c: Source, target: Target) -> str:
    with _explaining_failure(c, target):
        llvm = bitcode.to_llvm(c.text, target)
    if undefined := _UNDEFINED.search(llvm):
        name = undefined[1] or undefined[2]
        problem = f"{name} is not defined, and a microkernel has no C library"
        raise ArgumentError(at_line(c.name, c.text, _line_of(c, rf"{re.escape(name)}\b"), problem))
    return llvm


@contextlib.contextmanager
def _explaining_failure(c: Source, target: Target) -> Iterator[None]:
    try:
        yield
    except declarations.DeclarationError as error:
        line = _line_of(c, rf"MICROKERNEL\s*\(\s*{re.escape(error.name)}\b")
        raise ArgumentError(at_line(c.name, c.text, line, str(error))) from None
    except ToolError as error:
        if not (first := re.search(r"^(.*?)\berror: (.*)", error.output, re.MULTILINE)):
            raise
        # An error in a header is preceded by the line that includes it.
        lines = re.findall(r"source\.c:(\d+)", error.output[: first.end(1)])
        problem = f"{first[2]} (for the target {target.label})"
        raise ArgumentError(at_line(c.name, c.text, int(lines[-1]) if lines else None, problem)) from None


def _line_of(c: Source, pattern: str) -> int | None:
    found = re.search(pattern, c.text)
    return c.text.count("\n", 0, found.start()) + 1 if found else None
