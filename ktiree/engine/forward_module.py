"""The compiled forward pass of a model: from its bundle, from the cache, or compiled now."""

import contextlib
import warnings
from pathlib import Path

from ktiree.checkpoints.bundle import Bundle
from ktiree.checkpoints.manifest import Contents
from ktiree.compiler import templates, toolchain
from ktiree.errors import CheckpointError, Error
from ktiree.files import cache_folder, content_hash, locked
from ktiree.progress import progress_bar
from ktiree.runtime.modules import Module
from ktiree.runtime.paged_cache import padded_value_dim
from ktiree.runtime.runtime import Kernels
from ktiree.targets import Target, runnable_targets
from ktiree.version import __version__

# Counts the changes to how a model's module is called, or to the layout of the cache that it is given.
MODULE_INTERFACE = 1


def render_decoder(contents: Contents, target: Target) -> str:
    model = contents.architecture
    still_pairs = 0 if model.latent_rank else (model.head_dim - model.rotary_dim) // 2
    return templates.render(
        "decoder",
        target,
        {packing.layout for packing in contents.packings.values()},
        model=model,
        packings=contents.packings,
        vectors=contents.vectors,
        value_width=padded_value_dim(model.cache_shape[2]),
        rope_turns=[*model.rope_turns, *[0.0] * still_pairs],
    )


def cached_module(contents: Contents, target: Target, progress: bool) -> Path:
    """Models with the same sizes and layouts share one."""
    slot = _slot(contents, target)
    if module := _intact_module(slot):
        return module
    try:
        slot.mkdir(parents=True, exist_ok=True)
        with locked(slot):
            if module := _intact_module(slot):
                return module
            with progress_bar(f"Compiling {target.label}", shown=progress, in_bytes=False):
                toolchain.compile_module(render_decoder(contents, target), target, unnamed := slot / "unnamed")
            return unnamed.replace(slot / f"{content_hash(unnamed.read_bytes())}.vmfb")
    except OSError as error:
        raise Error(f"cannot write to the cache in {slot}: {error.strerror}; make room, or set KTIREE_CACHE") from None


def bundled_targets(bundle: Bundle) -> list[Target]:
    """Those that this CPU runs, best first."""
    return [target for target in runnable_targets() if target.label in bundle.manifest.modules]


def bundled_module(bundle: Bundle, kernels: Kernels, progress: bool) -> tuple[Module, Target]:
    """The bundle's best module for this CPU, or for the target that the user named."""
    usable = [each for each in bundled_targets(bundle) if not kernels.is_named or each.name == kernels.target.name]
    if not usable:
        wanted = f"the target {kernels.target.name}" if kernels.is_named else "this CPU"
        raise CheckpointError(
            f"{bundle.folder} has no module for {wanted}, only for {', '.join(bundle.manifest.modules)}; "
            f"{_rebuilding(bundle, [*bundle.manifest.modules, kernels.target.label])}"
        )
    try:
        return stored_module(bundle, usable[0], kernels), usable[0]
    except CheckpointError as refusal:
        if not (_intact_module(_slot(bundle.contents, usable[0])) or toolchain.is_installed("iree.compiler")):
            raise
        warnings.warn(f"{refusal}. Meanwhile, one that is rebuilt in the cache stands in", stacklevel=3)
    return Module(cached_module(bundle.contents, usable[0], progress), bundle.entries), usable[0]


def stored_module(bundle: Bundle, target: Target, kernels: Kernels) -> Module:
    manifest = bundle.manifest
    if manifest.module_interface == MODULE_INTERFACE:
        kernels.workers.start()  # So that a closed runtime is not taken for a bad module.
        with contextlib.suppress(Error):
            kernels.workers.load(module := Module(bundle.folder / manifest.modules[target.label], bundle.entries))
            return module
    raise CheckpointError(
        f"the {target.label} module of {bundle.folder} was built by ktiree {manifest.built_by['ktiree']} with IREE "
        f"{manifest.built_by['iree']}, and ktiree {__version__} with IREE {toolchain.iree_version()} cannot run it; "
        f"{_rebuilding(bundle, list(manifest.modules))}"
    )


def _rebuilding(bundle: Bundle, labels: list[str]) -> str:
    flags = "".join(f" --target {label}" for label in labels)
    return f"where iree-base-compiler is installed, run: ktiree bundle {bundle.folder} -o NEW_FOLDER{flags}"


def _slot(contents: Contents, target: Target) -> Path:
    # Rendering is slower than hashing what goes into it.
    key = toolchain.module_hash(content_hash(__version__, templates.sources_hash(), repr(contents)), target)
    return cache_folder() / "modules" / f"{target.label}-{key}"


def _intact_module(slot: Path) -> Path | None:
    # A damaged module can crash the process, so each is named after its checksum.
    return next((path for path in slot.glob("*.vmfb") if content_hash(path.read_bytes()) == path.stem), None)
