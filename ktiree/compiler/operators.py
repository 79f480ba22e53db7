"""Builds the operator modules, which take every size at run time and so serve all models."""

from collections.abc import Sequence
from pathlib import Path

from ktiree.compiler import templates, toolchain
from ktiree.files import BUILT_KERNELS
from ktiree.targets import Target
from ktiree.threads import thread_pool

OPERATOR_MODULES = ("matmul", "attention", "rows", "sampling", "serving", "packing")
MOST_COMPILERS = 8  # Each takes hundreds of megabytes.


def build_operator_module(name: str, target: Target) -> Path:
    """Compiles a module, unless the same sources, flags and compiler have been built already."""
    mlir = templates.render(name, target)
    output = BUILT_KERNELS / target.name / f"{name}-{toolchain.module_hash(mlir, target)}.vmfb"
    if not output.exists():
        toolchain.compile_module(mlir, target, output)
        for outdated in set(output.parent.glob(f"{name}-*.vmfb")) - {output}:
            outdated.unlink(missing_ok=True)
    return output


def build_all(targets: Sequence[Target], microkernels_only: Sequence[Target] = ()) -> list[Path]:
    """Builds the microkernels and the operator modules of each target, and lists the files."""
    with thread_pool(MOST_COMPILERS) as pool:
        bitcode = list(
            pool.map(toolchain.build_bitcode, {target for target in [*targets, *microkernels_only] if target.tuned})
        )
        jobs = [pool.submit(build_operator_module, name, target) for name in OPERATOR_MODULES for target in targets]
        return bitcode + [job.result() for job in jobs]
