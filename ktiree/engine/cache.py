"""The on-disk cache of bundles and model modules. Everything in it can be rebuilt."""

import contextlib
import fcntl
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from ktiree.checkpoints.bundle import FORMAT_VERSION, Bundle, Contents, open_bundle
from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.compiler import templates, toolchain
from ktiree.engine import packing
from ktiree.engine.decoder import render_decoder
from ktiree.errors import CheckpointError, Error
from ktiree.files import KERNEL_SOURCES, MODEL_FAMILIES, cache_folder, content_hash
from ktiree.progress import progress_bar
from ktiree.runtime.runtime import Kernels
from ktiree.targets import Target
from ktiree.version import __version__


def cached_bundle(checkpoint: Checkpoint, weights: str | None, kernels: Kernels, progress: bool) -> Bundle:
    """The bundle of the checkpoint as it is now, packed first if need be."""
    label = re.sub(r"[^\w.-]", "_", Path(checkpoint.name).name, flags=re.ASCII)[:60]
    slot = cache_folder() / "models" / f"{label}-{weights or 'original'}-{content_hash(checkpoint.name)[:8]}"
    bundle = slot / _fingerprint(checkpoint)
    with contextlib.suppress(CheckpointError):
        return open_bundle(bundle)

    packer = packing.Packer(checkpoint, weights)
    with _writing(slot):
        with contextlib.suppress(CheckpointError):  # Another process may have packed it meanwhile.
            return open_bundle(bundle)
        for outdated in slot.glob("*/"):
            shutil.rmtree(outdated)
        needed, free = sum(packer.contents.entry_sizes.values()), shutil.disk_usage(slot).free
        if needed > free:
            raise OSError(f"packing needs {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free")
        partial = slot / "partial"
        partial.mkdir()
        try:
            with progress_bar("Packing", shown=progress) as report:
                packer.write(partial, kernels, report)
            if _fingerprint(checkpoint) != bundle.name:
                raise CheckpointError(f"{checkpoint.path} changed while it was being read; load it again")
            partial.rename(bundle)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return open_bundle(bundle)


def cached_module(contents: Contents, target: Target, progress: bool) -> Path:
    """The compiled forward pass. Models with the same sizes and layouts share it."""
    # Rendering is slower than hashing what goes into it.
    key = toolchain.module_hash(content_hash(__version__, templates.sources_hash(), repr(contents)), target)
    slot = cache_folder() / "modules" / f"{target.name}-{key}"
    if module := _intact_module(slot):
        return module
    with _writing(slot):
        if module := _intact_module(slot):
            return module
        with progress_bar("Compiling", shown=progress, in_bytes=False):
            toolchain.compile_module(render_decoder(contents, target), target, unnamed := slot / "unnamed")
        return unnamed.replace(slot / f"{content_hash(unnamed.read_bytes())}.vmfb")


def _intact_module(slot: Path) -> Path | None:
    # A damaged module can crash the process, so each is named after its checksum.
    return next((path for path in slot.glob("*.vmfb") if content_hash(path.read_bytes()) == path.stem), None)


def _fingerprint(checkpoint: Checkpoint) -> str:
    """Changes with the checkpoint's weights and config, and with the way in which they would be packed."""
    files = checkpoint.files
    # Hashing the weights would take as long as packing them. Unlike mtime, no tool can set ctime back.
    stamps = [(file.name, (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for file in files]
    importers = (
        path for layer in ("weights", "checkpoints") for path in (Path(__file__).parents[1] / layer).glob("*.py")
    )
    recipes = sorted(
        [*MODEL_FAMILIES.glob("*.toml"), *importers, KERNEL_SOURCES / "modules/packing.mlir", Path(packing.__file__)]
    )
    return content_hash(repr(stamps), __version__, str(FORMAT_VERSION), *(path.read_bytes() for path in recipes))


@contextlib.contextmanager
def _writing(slot: Path) -> Iterator[None]:
    """Holds the lock on a folder of the cache, which a process that dies gives up."""
    try:
        slot.mkdir(parents=True, exist_ok=True)
        with (slot / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would not release it in a forked child's copy.
    except OSError as error:
        raise Error(f"cannot write to the cache in {slot}: {error}; make room, or set KTIREE_CACHE") from None
