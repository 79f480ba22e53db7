"""Builds the operator modules, which take every size at run time and so serve all models."""

from collections.abc import Sequence
from pathlib import Path

from ktiree.compiler import bitcode, templates, toolchain
from ktiree.tables.targets import TARGETS, Target
from ktiree.utils.files import BUILT_KERNELS, building_once
from ktiree.utils.threads import thread_pool

OPERATOR_MODULES = ("matmul", "attention", "rows", "sampling", "serving", "packing")  # The slowest to compile first.
MAX_COMPILERS = 8  # Each takes hundreds of megabytes.


def building_target(name: str, target: Target) -> Target:
    """Returns the target whose build of a module `target` uses. That is the lowest with all that the module can use."""
    if name == "matmul" or not target.tuned or target not in TARGETS:
        return target

    def used(each: Target) -> tuple[object, ...]:
        in_attention = each.loads_tiles, "avx512vnni" in each.llvm_features
        return each.tuned, each.architecture, each.llvm_cpu, in_attention if name == "attention" else ()

    return [each for each in TARGETS if used(each) == used(target)][-1]


def build_operator_module(name: str, target: Target) -> Path:
    """Compiles a module, unless the same sources, flags and compiler have been built already."""
    target = building_target(name, target)
    mlir = templates.render(name, target)
    output = BUILT_KERNELS / target.name / f"{name}-{toolchain.module_hash(mlir, target)}.vmfb"
    with building_once(output) as is_missing:
        if is_missing:
            toolchain.compile_module(mlir, target, output)
            for outdated in set(output.parent.glob(f"{name}-*.vmfb")) - {output}:
                outdated.unlink(missing_ok=True)
    return output


def build_all(targets: Sequence[Target], microkernels_only: Sequence[Target] = ()) -> list[Path]:
    """Builds the microkernels and the operator modules of each target, and lists the files."""
    modules = dict.fromkeys((name, building_target(name, target)) for name in OPERATOR_MODULES for target in targets)
    with thread_pool(MAX_COMPILERS) as pool:
        own = {target: pool.submit(_build_microkernels, target) for target in dict.fromkeys(targets)}

        def build(name: str, target: Target) -> list[Path]:
            if target in own:
                own[target].result()
            return [build_operator_module(name, target)]

        # The generic target's modules take longest.
        jobs = [pool.submit(build, *module) for module in sorted(modules, key=lambda module: module[1].tuned)]
        others = [pool.submit(_build_microkernels, target) for target in microkernels_only if target not in own]
        return [path for job in [*own.values(), *others, *jobs] for path in job.result()]


def _build_microkernels(target: Target) -> list[Path]:
    return [bitcode.build_declarations(target), bitcode.build_bitcode(target)]
