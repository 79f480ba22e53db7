"""Runs the two compilers: clang (from ziglang) for microkernels, and IREE for modules."""

import functools
import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

from ktiree.errors import Error
from ktiree.files import BUILT_KERNELS, IS_CHECKOUT, KERNEL_SOURCES, content_hash, written_atomically
from ktiree.layouts import LAYOUTS, Layout
from ktiree.targets import Target

_MICROKERNELS = KERNEL_SOURCES / "ukernels"


def module_hash(mlir: str, target: Target) -> str:
    """Changes with everything that goes into a module, and needs no compiler."""
    bitcode = bitcode_path(target).name if target.tuned else ""
    return content_hash(mlir, bitcode, _iree_version(), *_iree_flags(target))


def compile_module(mlir: str, target: Target, output: Path) -> None:
    try:
        from iree.compiler.tools.binaries import find_tool
    except ImportError:
        raise Error("compiling needs IREE's compiler; install it with: pip install iree-base-compiler") from None
    flags = _iree_flags(target)
    if target.tuned:
        flags.append(f"--iree-link-bitcode={build_bitcode(target)}")
    with written_atomically(output) as partial:
        _run("iree-compile", [find_tool("iree-compile"), "-", *flags, "-o", str(partial)], mlir)


def bitcode_path(target: Target) -> Path:
    sources = (path.read_bytes() for path in [_main_source(target), *sorted(_MICROKERNELS.rglob("*.[ch]"))])
    return BUILT_KERNELS / target.name / f"ukernels-{content_hash(*sources, *_clang_flags(target))}.bc"


def build_bitcode(target: Target) -> Path:
    """The target's microkernels as LLVM bitcode. A wheel brings them; a checkout builds them once."""
    output = bitcode_path(target)
    if output.exists():
        return output
    if not IS_CHECKOUT:
        raise Error(f"{output} is missing; reinstall ktiree")
    if importlib.util.find_spec("ziglang") is None:
        raise Error("building microkernels needs clang from PyPI; install it with: pip install ziglang")
    with written_atomically(output) as partial:
        clang = [sys.executable, "-m", "ziglang", "cc", *_clang_flags(target), f"-I{_MICROKERNELS}"]
        _run("clang", [*clang, str(_main_source(target)), "-o", str(partial)])
    return output


def _main_source(target: Target) -> Path:
    return target.microkernels or _MICROKERNELS / target.name / "kernels.c"


def _clang_flags(target: Target) -> list[str]:
    return [
        f"--target={target.architecture}-freestanding",
        "-mcpu=" + "+".join([target.llvm_cpu, *target.llvm_features]).replace("-", "_"),
        *("-O3", "-g0", "-c", "-emit-llvm", "-fPIC", "-ffreestanding", "-ffp-contract=off"),
        *("-fno-sanitize=all", "-fno-stack-protector", "-fomit-frame-pointer", "-Wall", "-Werror"),
        "-DEACH_LAYOUT(X)=" + " ".join(f"X({name}, {_initializer(layout)})" for name, layout in LAYOUTS.items()),
    ]


def _initializer(layout: Layout) -> str:
    """A layout as the microkernels' struct of that name."""
    fields = {name: getattr(layout, name) for name in ("id", "bits", "level_bits", "multipliers", "leading_fields")}
    fields |= {
        "element": "INTEGER" if layout.is_integer else layout.element.upper(),
        "scale": (layout.scale or "none").upper(),
        "minimum": f"MINIMUM_{layout.minimum.upper()}" if layout.minimum else "NO_MINIMUM",
        "has_levels": int(bool(layout.levels)),
        "levels": "{" + ", ".join(map(str, layout.levels)) + "}",
    }
    return ", ".join(f".{name} = {value}" for name, value in fields.items())


def _iree_flags(target: Target) -> list[str]:
    return [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-triple={target.architecture}-unknown-unknown-eabi-elf",
        f"--iree-llvmcpu-target-cpu={target.llvm_cpu}",
        "--iree-llvmcpu-target-cpu-features=" + ",".join(f"+{name}" for name in target.llvm_features),
        "--iree-llvmcpu-debug-symbols=false",
        # Sums keep the order of their source, so a row's bits do not depend on how it was tiled.
        "--iree-llvmcpu-reassociate-fp-reductions=false",
        # Fused bindings lose their offsets in dispatches that view them as plain memrefs.
        "--iree-scheduling-optimize-bindings=false",
        "--iree-stream-partitioning-favor=max-concurrency",
        # Weights are used as they are stored: nothing is to be derived from them at load time.
        "--iree-opt-const-expr-hoisting=false",
        "--iree-opt-const-eval=false",
        "--iree-input-demote-f64-to-f32=false",
    ]


@functools.cache
def _iree_version() -> str:
    # The two packages are pinned to one version, and either may be installed without the other.
    try:
        return importlib.metadata.version("iree-base-runtime")
    except importlib.metadata.PackageNotFoundError:
        return importlib.metadata.version("iree-base-compiler")


def _run(name: str, command: list[str], text: str = "") -> None:
    result = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if result.returncode:
        raise Error(f"{name} failed with status {result.returncode}:\n{result.stderr[:4000]}")
