"""The compiled forward pass of a model: from its bundle, from the cache, or compiled now."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ktiree.bundles.packed_model import PackedModel
from ktiree.bundles.reader import Bundle
from ktiree.compiler import toolchain
from ktiree.compiler.module_cache import CachedModule
from ktiree.compiler.operators import MAX_COMPILERS
from ktiree.compiler.tools import is_installed
from ktiree.errors import CheckpointError, Error, warn
from ktiree.modeling.contents import Contents
from ktiree.modeling.program import Build, EntryPoints, emit_program, program_hash
from ktiree.runtime.buffers import Array, Buffer
from ktiree.runtime.device import Argument
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.modules import Module
from ktiree.tables.targets import Target, runnable_targets
from ktiree.utils.progress import progress_bar
from ktiree.utils.threads import thread_pool
from ktiree.version import __version__

# Counts the changes to what an argument of a model's module means, such as the layout of the cache.
# A bundle whose modules have another interface is given rebuilt ones.
MODULE_INTERFACE = 6


class ModuleWeights(NamedTuple):
    """The weights that a module reads, and the number of shards by which their routed experts are arranged."""

    arrays: Mapping[str, Array]
    shards: int = 1
    are_paged: bool = False  # They do not fit the memory, so the chosen experts are read ahead from the disk.


class ModelModule(NamedTuple):
    """A model's loaded module, and how it is called."""

    module: Module
    target: Target
    entry_points: EntryPoints
    on_disk: Mapping[str, Buffer] = {}  # The arguments that never change.

    def in_order(self, entry_point: str, arguments: Mapping[str, Argument]) -> list[Argument]:
        """Returns the arguments that an entry point takes, in its order."""
        return [arguments[name] if name in arguments else self.on_disk[name] for name in self.entry_points[entry_point]]


def cached_module(contents: Contents, build: Build, progress: bool) -> Path:
    """Returns the cached module's file, compiled first if need be. Models with equal sizes and layouts share one."""

    def compile_to(output: Path) -> None:
        toolchain.compile_module(emit_program(contents, build).mlir, build.target, output)

    return _cached(contents, build).filled(compile_to, progress=progress)


def cached_modules(contents: Contents, builds: Sequence[Build], progress: bool) -> dict[Build, Path]:
    """Returns several cached modules, and compiles the missing ones in parallel."""
    missing = [build for build in builds if not _cached(contents, build).module()]
    if len(missing) > 1:
        with (
            progress_bar(f"Compiling {len(missing)} modules", shown=progress, in_bytes=False),
            thread_pool(MAX_COMPILERS) as pool,
        ):
            list(pool.map(lambda build: cached_module(contents, build, False), missing))
    return {build: cached_module(contents, build, progress) for build in builds}


def compiled_module(contents: Contents, build: Build, weights: ModuleWeights, progress: bool) -> ModelModule:
    """Loads a module from the cache, and compiles it first if need be."""
    module = Module(cached_module(contents, build, progress), *weights)
    return ModelModule(module, build.target, module.argument_names())


def bundled_targets(bundle: Bundle) -> list[Target]:
    """Lists the bundle's targets that this CPU runs, best first."""
    return [target for target in runnable_targets() if target.label in bundle.manifest.targets]


def best_bundled_target(bundle: Bundle, execution: ExecutionContext) -> Target:
    """Returns the best of a bundle's targets for this CPU, or the one that the user named."""
    if bundle.manifest.module_interface != MODULE_INTERFACE:  # Its module will be rebuilt, for any target.
        return execution.target
    for target in bundled_targets(bundle):
        if not execution.is_named or target.name == execution.target.name:
            return target
    wanted = f"the target {execution.target.name}" if execution.is_named else "this CPU"
    raise CheckpointError(
        f"{bundle.folder} has no module for {wanted}, only for {', '.join(bundle.manifest.targets)}; "
        f"{_rebuilding(bundle, [*bundle.manifest.targets, execution.target.label])}"
    )


def module_for(
    model: PackedModel, build: Build, weights: ModuleWeights, execution: ExecutionContext, progress: bool
) -> ModelModule:
    """Loads a module from the model's bundle, if that was opened with its modules, and otherwise from the cache."""
    if isinstance(model, Bundle) and model.with_modules:
        return _bundled_module(model, build, weights, execution, progress)
    return compiled_module(model.contents, build, weights, progress)


def _bundled_module(
    bundle: Bundle,
    build: Build,
    weights: ModuleWeights,
    execution: ExecutionContext,
    progress: bool,
) -> ModelModule:
    """Loads the bundle's own module or, if that cannot be used, compiles one into the cache."""
    try:
        return stored_module(bundle, build, weights, execution)
    except CheckpointError as refusal:
        if not (_cached(bundle.contents, build).module() or is_installed("iree.compiler")):
            raise
        warn(f"{refusal}. Until then, a module that is rebuilt in the cache is used")
    return compiled_module(bundle.contents, build, weights, progress)


def stored_module(bundle: Bundle, build: Build, weights: ModuleWeights, execution: ExecutionContext) -> ModelModule:
    """Loads one of a bundle's own modules, or raises an error that tells how to rebuild it."""
    manifest = bundle.manifest
    flags = (" --expert-group" if build.staged else "") + (" --sparse" if build.sparse else "")
    remedy = _rebuilding(bundle, manifest.targets) + flags
    if manifest.module_interface == MODULE_INTERFACE:
        if build.name not in manifest.modules:
            raise CheckpointError(f"{bundle.folder} has no {build.name} module; {remedy}")
        execution.workers.start()  # So that a closed runtime is not taken for a bad module.
        with contextlib.suppress(Error):
            module = Module(bundle.folder / manifest.modules[build.name], *weights)
            execution.workers.load(module)
            return ModelModule(module, build.target, manifest.entry_points[build.name])
    raise CheckpointError(
        f"the {build.name} module of {bundle.folder} was built by ktiree {manifest.built_by['ktiree']} with IREE "
        f"{manifest.built_by['iree']}, and ktiree {__version__} with IREE {toolchain.iree_version()} cannot run it; "
        f"{remedy}"
    )


def _rebuilding(bundle: Bundle, labels: list[str]) -> str:
    flags = "".join(f" --target {label}" for label in labels)
    return f"where iree-base-compiler is installed, run: ktiree bundle {bundle.source} -o NEW_FOLDER{flags}"


def _cached(contents: Contents, build: Build) -> CachedModule:
    return CachedModule(build.name, program_hash(contents, build), build.target)
