"""Builds the operator modules, which take every size at run time and so serve all models."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ktiree.compiler import templates, toolchain
from ktiree.files import BUILT_KERNELS
from ktiree.targets import Target

OPERATOR_MODULES = ("matmul", "attention", "rows", "sampling", "serving", "packing")


def build_operator_module(name: str, target: Target) -> Path:
    """Compiles a module, unless the same sources, flags and compiler have been built already."""
    mlir = templates.render(name, target)
    output = BUILT_KERNELS / target.name / f"{name}-{toolchain.module_hash(mlir, target)}.vmfb"
    if not output.exists():
        toolchain.compile_module(mlir, target, output)
        for outdated in set(output.parent.glob(f"{name}-*.vmfb")) - {output}:
            outdated.unlink(missing_ok=True)
    return output


@contextlib.contextmanager
def compiling_pool() -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 8))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)  # After an error or Ctrl-C, nothing more starts.


def build_all(targets: Sequence[Target], microkernels_only: Sequence[Target] = ()) -> list[Path]:
    """Builds the microkernels and the operator modules of each target, and lists the files."""
    with compiling_pool() as pool:
        bitcode = list(
            pool.map(toolchain.build_bitcode, {target for target in [*targets, *microkernels_only] if target.tuned})
        )
        jobs = [pool.submit(build_operator_module, name, target) for name in OPERATOR_MODULES for target in targets]
        return bitcode + [job.result() for job in jobs]
