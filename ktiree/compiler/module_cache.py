"""Modules that are compiled on demand, and kept in the cache."""

from collections.abc import Callable
from pathlib import Path

from ktiree.compiler import toolchain
from ktiree.tables.targets import Target
from ktiree.utils.files import cache_folder, content_hash, writing_to_cache
from ktiree.utils.progress import progress_bar


class CachedModule:
    """One module's folder in the cache. `key` must change with everything that its MLIR is made from."""

    def __init__(self, label: str, key: str, target: Target) -> None:
        self._label = label
        self._folder = cache_folder() / "modules" / f"{label}-{content_hash(key, toolchain.toolchain_hash(target))}"

    def module(self) -> Path | None:
        # A damaged module can crash the process, so each is named after its checksum.
        return next(
            (path for path in self._folder.glob("*.vmfb") if content_hash(path.read_bytes()) == path.stem), None
        )

    def filled(self, build: Callable[[Path], None], *, progress: bool = False) -> Path:
        """Returns the module's file, which `build` writes first if it is missing."""
        if module := self.module():
            return module
        with writing_to_cache(self._folder):
            if module := self.module():
                return module
            unnamed = self._folder / "unnamed"
            with progress_bar(f"Compiling {self._label}", shown=progress, in_bytes=False):
                build(unnamed)
            return unnamed.replace(self._folder / f"{content_hash(unnamed.read_bytes())}.vmfb")
