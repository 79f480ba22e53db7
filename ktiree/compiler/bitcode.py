"""Compiles microkernels from C to LLVM bitcode with clang, which comes from the package ziglang."""

import dataclasses
import functools
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from ktiree.compiler import declarations, tables
from ktiree.compiler.dispatches import OWN_PREFIX
from ktiree.compiler.tools import is_installed, run_tool
from ktiree.errors import ArgumentError, Error
from ktiree.tables import encodings, layouts
from ktiree.tables.targets import Target
from ktiree.utils.files import (
    BUILT_KERNELS,
    IS_CHECKOUT,
    KERNEL_SOURCES,
    building_once,
    cache_folder,
    content_hash,
    written_atomically,
)

MICROKERNELS = KERNEL_SOURCES / "ukernels"
# IREE generates code for every function that the bitcode exports, and so for every layout. With `linkonce_odr`, which
# C cannot ask for, LLVM drops what a module does not call.
_EXPORTED = re.compile(rf"^define (?!internal)(?=.*@{OWN_PREFIX}\w+\()", re.MULTILINE)


def has_clang() -> bool:
    return is_installed("ziglang")


def bitcode_path(target: Target) -> Path:
    folder = cache_folder() / "microkernels" if _retunes(target) else BUILT_KERNELS
    return folder / target.name / f"ukernels-{sources_hash(target)}.bc"


def sources_hash(target: Target) -> str:
    """Hashes everything that goes into a target's bitcode."""
    generators = map(Path, (__file__, tables.__file__, encodings.__file__, layouts.__file__))
    sources = [
        _main_source(target),
        *sorted(MICROKERNELS.rglob("*.[ch]")),
        KERNEL_SOURCES / "layouts.toml",
        *generators,
    ]
    return content_hash(*(path.read_bytes() for path in sources), *_clang_flags(target))


def build_bitcode(target: Target) -> Path:
    """Returns the target's microkernels as LLVM bitcode. A wheel brings them; a checkout builds them once."""

    def build(output: Path) -> None:
        assemble(to_llvm(_main_source(target).read_text(), target, *_own_flags(target)), target, output)

    return _built(bitcode_path(target), build, may_build=IS_CHECKOUT or _retunes(target))


def build_declarations(target: Target) -> Path:
    """Returns a file with the declarations of the target's microkernels, in which all other macros are expanded."""
    target = dataclasses.replace(target, tuning=None)

    def build(output: Path) -> None:
        output.write_text(read_declarations(_main_source(target).read_text(), target, *_own_flags(target)))

    return _built(bitcode_path(target).with_suffix(".txt"), build, may_build=IS_CHECKOUT)


def declared_microkernels(target: Target) -> dict[str, declarations.Microkernel]:
    return _parsed(build_declarations(target))


def compile_edited(folder: Path, target: Target, output: Path) -> None:
    """Compiles an edited copy of `MICROKERNELS`, whose declarations must be the installed ones."""
    source, flags = f'#include "{target.name}/kernels.c"', (f"-I{folder}",)
    llvm = to_llvm(source, target, *flags)
    if read_declarations(source, target, *flags) != build_declarations(target).read_text():
        raise ArgumentError(
            f"a microkernel's parameters in {folder} were changed, but the kept MLIR was generated from the old ones; "
            "make such changes in a checkout of ktiree"
        )
    assemble(llvm, target, output)


def read_declarations(source: str, target: Target, *flags: str) -> str:
    return declarations.declarations_in(_clang(source, target, "-E", "-P", "-DKTIREE_READING_DECLARATIONS", *flags))


def to_llvm(source: str, target: Target, *flags: str) -> str:
    """Compiles C to optimized LLVM IR, as text."""
    return _EXPORTED.sub("define linkonce_odr ", _clang(source, target, "-S", "-emit-llvm", *flags))


def assemble(llvm: str, target: Target, output: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder, "microkernels.ll")).write_text(llvm, encoding="utf-8")
        unchanged = "-c", "-emit-llvm", "-Xclang", "-disable-llvm-passes", "-w"
        run_tool("clang", [*_clang_command(target), *unchanged, str(text), "-o", str(output)])


def _built(output: Path, build: Callable[[Path], None], *, may_build: bool) -> Path:
    if output.exists():
        return output
    if not may_build:
        raise Error(f"{output} is missing; reinstall ktiree")
    with building_once(output) as is_missing:
        if is_missing:
            with written_atomically(output) as partial:
                build(partial)
    return output


@functools.cache
def _parsed(path: Path) -> dict[str, declarations.Microkernel]:
    return declarations.parse(path.read_text())


def _clang(source: str, target: Target, *flags: str) -> str:
    """Runs clang on the text of a C file, which its messages call `source.c`, and returns what it wrote."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (tables.headers() | {"source.c": source}).items():
            Path(folder, name).write_text(text, encoding="utf-8")
        paths = f"-I{MICROKERNELS}", f"-I{folder}", f"{folder}/source.c", "-o", f"{folder}/output"
        run_tool("clang", [*_clang_command(target), *flags, *paths])
        return Path(folder, "output").read_text(encoding="utf-8", errors="replace")


def _clang_command(target: Target) -> list[str]:
    if not has_clang():
        raise Error("compiling microkernels needs clang from PyPI; install it with: pip install ziglang")
    # Without -P, a ziglang.py in the working folder, which may be a checkpoint's, would run.
    return [sys.executable, "-P", "-m", "ziglang", "cc", *_clang_flags(target), "-Qunused-arguments"]


def _retunes(target: Target) -> bool:
    return bool(target.tuning) and has_clang()


def _main_source(target: Target) -> Path:
    return target.microkernels or MICROKERNELS / target.name / "kernels.c"


def _own_flags(target: Target) -> list[str]:
    return [f"-I{_main_source(target).parent}", "-Wall", "-Werror"]


def _clang_flags(target: Target) -> list[str]:
    return [
        f"--target={target.architecture}-freestanding",
        "-mcpu=" + "+".join([target.llvm_cpu, *target.llvm_features]).replace("-", "_"),
        *(["-Xclang", "-tune-cpu", "-Xclang", str(target.tuning)] if _retunes(target) else []),
        *("-O3", "-g0", "-fPIC", "-ffreestanding", "-ffp-contract=off", "-Wno-psabi"),
        # Most sizes become constants only in a model's module, where IREE unrolls what pays.
        *("-mllvm", "-unroll-runtime=false"),
        *("-fno-sanitize=all", "-fno-stack-protector", "-fomit-frame-pointer"),
    ]
