"""Where ktiree's data and caches are, and how they are written."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

_PACKAGED = Path(__file__).parent / "data"

# A wheel carries its data and built kernels inside the package. A checkout has only the sources.
IS_CHECKOUT = not _PACKAGED.is_dir()
_DATA = Path(__file__).parent.parent if IS_CHECKOUT else _PACKAGED

KERNEL_SOURCES = _DATA / "kernels_mlir"
MODEL_FAMILIES = _DATA / "models"
BUILT_KERNELS = _DATA / "build"


def cache_folder() -> Path:
    if folder := os.environ.get("KTIREE_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ktiree"


def content_hash(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()[:20]


@contextlib.contextmanager
def written_atomically(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which replaces `path` once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
