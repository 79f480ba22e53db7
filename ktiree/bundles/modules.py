"""The compiled forward pass of a model: from its bundle, from the cache, or compiled now."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ktiree.bundles.reader import Bundle
from ktiree.compiler import templates, toolchain
from ktiree.compiler.operators import MOST_COMPILERS
from ktiree.errors import CheckpointError, Error
from ktiree.files import cache_folder, content_hash, writing_to_cache
from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.pages import PageFormat
from ktiree.modeling.architecture import Architecture
from ktiree.modeling.contents import Contents
from ktiree.progress import progress_bar
from ktiree.runtime.buffers import Array
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.modules import Module
from ktiree.targets import Target, runnable_targets
from ktiree.threads import thread_pool
from ktiree.version import __version__

# Counts the changes to how a model's module is called, or to the layout of the cache that it is given.
MODULE_INTERFACE = 1


class Build(NamedTuple):
    target: Target
    staged: bool  # In stages, without the routed experts, which shards or other hosts run in between.
    sparse: bool = False

    @property
    def name(self) -> str:
        return self.target.label + "-staged" * self.staged + "-sparse" * self.sparse


def full_cache_shape(model: Architecture) -> tuple[int, ...]:
    """That of the default cache, for which a module may have a `decode` function."""
    heads, *channels = model.cache_shape
    return model.layers, blocks_for(model.max_positions), heads, PageFormat("f16", *channels).size


def render_decoder(contents: Contents, build: Build) -> str:
    contents = contents.without_experts() if build.staged else contents
    model = contents.architecture
    still_pairs = 0 if model.latent_rank else (model.head_dim - model.rotary_dim) // 2
    return templates.render(
        "decoder",
        build.target,
        {packing.layout for packing in contents.packings.values()},
        model=model,
        staged=build.staged,
        sparse=build.sparse,
        full_cache=build.target.tuned and not build.sparse and full_cache_shape(model),
        packings=contents.packings,
        vectors=contents.vectors,
        rope_turns=[*model.rope_turns, *[0.0] * still_pairs],
    )


def cached_module(contents: Contents, build: Build, progress: bool) -> Path:
    """Models with the same sizes and layouts share one."""
    slot = _slot(contents, build)
    if module := _intact_module(slot):
        return module
    with writing_to_cache(slot):
        if module := _intact_module(slot):
            return module
        with progress_bar(f"Compiling {build.name}", shown=progress, in_bytes=False):
            toolchain.compile_module(render_decoder(contents, build), build.target, unnamed := slot / "unnamed")
        return unnamed.replace(slot / f"{content_hash(unnamed.read_bytes())}.vmfb")


def cached_modules(contents: Contents, builds: Sequence[Build], progress: bool) -> dict[Build, Path]:
    """Compiles several at once."""
    missing = [build for build in builds if not _intact_module(_slot(contents, build))]
    if len(missing) > 1:
        with (
            progress_bar(f"Compiling {len(missing)} modules", shown=progress, in_bytes=False),
            thread_pool(MOST_COMPILERS) as pool,
        ):
            list(pool.map(lambda build: cached_module(contents, build, False), missing))
    return {build: cached_module(contents, build, progress) for build in builds}


def bundled_targets(bundle: Bundle) -> list[Target]:
    """Those that this CPU runs, best first."""
    return [target for target in runnable_targets() if target.label in bundle.manifest.targets]


def best_bundled_target(bundle: Bundle, execution: ExecutionContext) -> Target:
    """For this CPU, unless the user named one."""
    for target in bundled_targets(bundle):
        if not execution.is_named or target.name == execution.target.name:
            return target
    wanted = f"the target {execution.target.name}" if execution.is_named else "this CPU"
    raise CheckpointError(
        f"{bundle.folder} has no module for {wanted}, only for {', '.join(bundle.manifest.targets)}; "
        f"{_rebuilding(bundle, [*bundle.manifest.targets, execution.target.label])}"
    )


def bundled_module(
    bundle: Bundle, build: Build, parameters: Mapping[str, Array], execution: ExecutionContext, progress: bool
) -> Module:
    """The bundle's own or, if that cannot be used, one that is compiled now."""
    try:
        return stored_module(bundle, build, parameters, execution)
    except CheckpointError as refusal:
        if not (_intact_module(_slot(bundle.contents, build)) or toolchain.is_installed("iree.compiler")):
            raise
        warnings.warn(f"{refusal}. Meanwhile, one that is rebuilt in the cache stands in", stacklevel=4)
    return Module(cached_module(bundle.contents, build, progress), parameters)


def stored_module(bundle: Bundle, build: Build, parameters: Mapping[str, Array], execution: ExecutionContext) -> Module:
    manifest, remedy = bundle.manifest, _rebuilding(bundle, bundle.manifest.targets) + " --sparse" * build.sparse
    if build.name not in manifest.modules:
        raise CheckpointError(f"{bundle.folder} has no {build.name} module; {remedy}")
    if manifest.module_interface == MODULE_INTERFACE:
        execution.workers.start()  # So that a closed runtime is not taken for a bad module.
        with contextlib.suppress(Error):
            execution.workers.load(module := Module(bundle.folder / manifest.modules[build.name], parameters))
            return module
    raise CheckpointError(
        f"the {build.name} module of {bundle.folder} was built by ktiree {manifest.built_by['ktiree']} with IREE "
        f"{manifest.built_by['iree']}, and ktiree {__version__} with IREE {toolchain.iree_version()} cannot run it; "
        f"{remedy}"
    )


def _rebuilding(bundle: Bundle, labels: list[str]) -> str:
    flags = "".join(f" --target {label}" for label in labels)
    return f"where iree-base-compiler is installed, run: ktiree bundle {bundle.folder} -o NEW_FOLDER{flags}"


def _slot(contents: Contents, build: Build) -> Path:
    # Rendering is slower than hashing what goes into it.
    described = repr(contents.without_experts() if build.staged else contents)
    key = content_hash(__version__, templates.sources_hash(), toolchain.toolchain_hash(build.target), described)
    return cache_folder() / "modules" / f"{build.name}-{key}"


def _intact_module(slot: Path) -> Path | None:
    # A damaged module can crash the process, so each is named after its checksum.
    return next((path for path in slot.glob("*.vmfb") if content_hash(path.read_bytes()) == path.stem), None)
