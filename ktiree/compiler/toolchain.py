"""Compiles MLIR to modules with IREE."""

import functools
import importlib.metadata
import platform
import re
import subprocess
import tempfile
from pathlib import Path

from ktiree.compiler import bitcode, command_lists, elementwise
from ktiree.compiler.dispatches import OWN_PREFIX
from ktiree.compiler.frontend.client import frontend_hash
from ktiree.compiler.tools import run_tool
from ktiree.errors import Error
from ktiree.tables.targets import Target
from ktiree.utils.files import content_hash, written_atomically

_ALWAYS_PRESENT = {"cmov", "neon", "fp-armv8"}  # LLVM lists these for some CPUs only.
_IREE_FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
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
    "--verify=false",  # The input is still verified. Doing so after every pass would take a third of the time.
]

# The attribute of a function that has many callers, and should be cut into dispatches once for them all.
SHARED_FUNCTION = "ktiree.shared"
_NEVER_INLINED = "inlining_policy = #util.inline.never"


def module_hash(mlir: str, target: Target) -> str:
    """Hashes everything that goes into the module of this MLIR text, without needing a compiler."""
    microkernels = bitcode.sources_hash(target) if _calls_microkernels(mlir) else ""
    rewriting = _rewriting_hash() if elementwise.is_used(mlir) else ""
    return content_hash(mlir, _settings_hash(target), microkernels, rewriting)


def toolchain_hash(target: Target) -> str:
    """Hashes everything but the MLIR that can go into a module: microkernels, flags and IREE's version."""
    return content_hash(_settings_hash(target), bitcode.sources_hash(target), _rewriting_hash())


def compile_module(
    mlir: str,
    target: Target,
    output: Path,
    *,
    assembly: Path | None = None,
    name: str = "MLIR",
    own_bitcode: Path | None = None,
    user_bitcode: Path | None = None,
) -> None:
    """Compiles MLIR to a VMFB file. Error messages call the text by `name`.

    Args:
        own_bitcode: Replaces the installed microkernels.
        user_bitcode: Is linked in besides them.
    """
    mlir = elementwise.inlined(mlir, name)
    cpu, features = target.llvm_cpu, [f"+{name}" for name in target.llvm_features]
    if target.tuning:
        # Without what else the CPU has, the module is safe wherever its target is.
        cpu = target.tuning
        own = llvm_features(target.architecture, target.llvm_cpu, target.llvm_features)
        unwanted = llvm_features(target.architecture, target.tuning) - own
        features = [*(f"-{name}" for name in sorted(unwanted)), *(f"+{name}" for name in sorted(own))]
    command = [_iree_tool("iree-compile"), "-", *_IREE_FLAGS, *_cpu_flags(target.architecture, cpu, features)]
    linked = [own_bitcode or bitcode.build_bitcode(target)] if _calls_microkernels(mlir) else []
    linked += [user_bitcode] if user_bitcode else []
    resumed: list[str] = []
    if SHARED_FUNCTION in mlir:
        mlir, resumed = _dispatched_and_inlined(mlir, command), ["--compile-from=flow"]
    with written_atomically(output) as partial, tempfile.TemporaryDirectory() as dump:
        # IREE splits this flag at commas and equals signs, which a real path may have.
        for number, path in enumerate(linked):
            Path(dump, f"{number}.bc").symlink_to(path.absolute())
        command.append("--iree-link-bitcode=" + ",".join(f"{number}.bc" for number in range(len(linked))))
        if assembly:
            command.append("--iree-hal-dump-executable-intermediates-to=.")
        if command_lists.is_wanted(mlir):
            flags = [*resumed, *command_lists.IREE_FLAGS, "--compile-to=hal"]
            scheduled = run_tool("iree-compile", [*command, *flags], mlir, name, folder=dump)
            kernels = bitcode.declared_microkernels(target).values()
            matmuls = {
                kernel.name: all(each.name != "runs" for each in kernel.parameters)
                for kernel in kernels
                if kernel.of_kind("LAST_OF_RUN")
            }
            mlir, resumed = command_lists.with_command_lists(scheduled, matmuls), ["--compile-from=hal"]
        run_tool("iree-compile", [*command, *resumed, "-o", str(partial.absolute())], mlir, name, folder=dump)
        if assembly:
            assembly.write_text("".join(path.read_text() for path in sorted(Path(dump).glob("*.s"))))


@functools.cache
def llvm_features(architecture: str, cpu: str, more: tuple[str, ...] = ()) -> frozenset[str]:
    """Returns the features that LLVM may use on a CPU, together with `more`."""
    listed = re.search(r'cpu_features = "([^"]*)"', _describe(architecture, cpu))
    return frozenset([*re.findall(r"\+([^,]+)", listed[1] if listed else ""), *more]) - _ALWAYS_PRESENT


def known_cpus(architecture: str) -> list[str]:
    listed = re.search(r"accepted CPUs: (.*)", _describe(architecture, "?"))
    return listed[1].split(", ") if listed else []


def native_cpu() -> str:
    """Returns LLVM's name for this machine's CPU."""
    named = re.search(r'\bcpu = "([^"]+)"', _describe(platform.machine(), "host"))
    return named[1] if named else "generic"


def _dispatched_and_inlined(mlir: str, command: list[str]) -> str:
    """Forms the dispatches of shared functions first, and only then inlines them, which IREE does the other way round.

    Calls cannot stay: each would be a command buffer of its own, and analysing many of them takes IREE for ever.
    """
    flow = run_tool("iree-compile", [*command, "--compile-to=flow"], mlir.replace(SHARED_FUNCTION, _NEVER_INLINED))
    flow = flow.replace(f" attributes {{{_NEVER_INLINED}}}", "")
    return run_tool("iree-opt", [_iree_tool("iree-opt"), "--inline", "--verify-each=false"], flow)


@functools.cache
def _rewriting_hash() -> str:
    return content_hash(
        frontend_hash(), *(Path(str(each.__file__)).read_bytes() for each in (elementwise, command_lists))
    )


def _settings_hash(target: Target) -> str:
    cpu = [target.architecture, target.llvm_cpu, *target.llvm_features, target.tuning or ""]
    return content_hash(iree_version(), *_IREE_FLAGS, *cpu)


def _calls_microkernels(mlir: str) -> bool:
    """Tells whether a module needs the bitcode. One that does not is not rebuilt when that changes."""
    return f"func.call @{OWN_PREFIX}" in mlir


def _iree_tool(name: str) -> str:
    try:
        from iree.compiler.tools.binaries import find_tool
    except ImportError:
        raise Error("compiling needs IREE's compiler; install it with: pip install iree-base-compiler") from None
    return str(find_tool(name))


def _describe(architecture: str, cpu: str) -> str:
    """Returns IREE's description of a CPU, or its error message if it does not know the name."""
    command = [
        _iree_tool("iree-compile"),
        "-",
        *_IREE_FLAGS,
        *_cpu_flags(architecture, cpu, []),
        "--compile-to=preprocessing",
    ]
    result = subprocess.run(command, input="module {}", capture_output=True, text=True, check=False)
    return result.stdout + result.stderr


def _cpu_flags(architecture: str, cpu: str, features: list[str]) -> list[str]:
    return [
        f"--iree-llvmcpu-target-triple={architecture}-unknown-unknown-eabi-elf",
        f"--iree-llvmcpu-target-cpu={cpu}",
        f"--iree-llvmcpu-target-cpu-features={','.join(features)}",
    ]


@functools.cache
def iree_version() -> str:
    # The two packages are pinned to one version, and either may be installed without the other.
    try:
        return importlib.metadata.version("iree-base-runtime")
    except importlib.metadata.PackageNotFoundError:
        return importlib.metadata.version("iree-base-compiler")
