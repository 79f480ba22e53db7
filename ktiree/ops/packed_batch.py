"""Packed (variable-length) batches without padding, and operators that move their rows."""

from typing import Any

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.runtime import arrays
from ktiree.runtime.buffers import FLOAT_NAMES, Array, Buffer, aligned, empty
from ktiree.runtime.runtime import Runtime, execution_of

_MAX_ROWS = 2**28


class PackedBatch:
    """A batch in which sequence i has `counts[i]` new tokens, after `cached[i]` cached ones.

    Attributes:
        offsets: Each sequence's first row, followed by the total number of rows (`cu_seqlens`).
        owners: The index of each row's sequence.
        positions: Each row's position in its sequence.
    """

    def __init__(self, counts: Any, cached: Any = None) -> None:
        self.counts = _counts("counts", counts, "B")
        if self.counts.sum() > _MAX_ROWS:
            raise ArgumentError(f"counts must add up to at most {_MAX_ROWS}")
        self.cached = np.zeros_like(self.counts) if cached is None else _counts("cached", cached, len(self.counts))
        self.offsets = np.concatenate([[0], self.counts.cumsum()])
        self.owners = np.arange(len(self.counts)).repeat(self.counts)
        self.positions = _ranges(self.cached, self.counts)

    def first_rows(self, keep: Any) -> Array:
        """Returns the indices of the first `keep[i]` rows of each sequence, or of all its rows if it has fewer."""
        return _ranges(self.offsets[:-1], self._kept(keep))

    def last_rows(self, keep: Any = 1) -> Array:
        """Returns the indices of the last `keep[i]` rows of each sequence, or of all its rows if it has fewer."""
        kept = self._kept(keep)
        return _ranges(self.offsets[1:] - kept, kept)

    def reordered(self, sequences: Any) -> tuple["PackedBatch", Array]:
        """Returns the batch of `sequences` in that order, and the indices of its rows in this batch."""
        order = _counts("sequences", sequences, "N")
        if (order >= len(self.counts)).any():
            raise ArgumentError(f"sequences must be below {len(self.counts)}")
        return PackedBatch(self.counts[order], self.cached[order]), _ranges(self.offsets[order], self.counts[order])

    def _kept(self, keep: Any) -> Array:
        each = np.full(len(self.counts), keep) if isinstance(keep, int) else keep
        return np.asarray(np.minimum(_counts("keep", each, len(self.counts)), self.counts))


def gather_rows(x: Any, rows: Any, *, runtime: Runtime | None = None) -> Any:
    """Returns `x[rows]` for x [T, H]."""
    execution, values = execution_of(runtime), arrays.activations("x", x, "T", "H")
    sources = _counts("rows", rows, "S")
    if (sources >= len(values)).any():
        raise ArgumentError(f"rows must be below the {len(values)} of x")
    result = empty((len(sources), values.shape[1]), values.dtype)
    if result.size:
        execution.call("rows", f"gather_{FLOAT_NAMES[values.dtype]}", *map(Buffer, (values, sources, result)))
    return arrays.like(result, x)


def split_rows(x: Any, kinds: Any, *, runtime: Runtime | None = None) -> tuple[Any, Any]:
    """Splits x [T, H] into the rows whose kind is 0, such as text, and the other rows, such as images."""
    is_second = _kinds(kinds, len(arrays.activations("x", x, "T", "H")))
    first, second = (gather_rows(x, np.flatnonzero(own), runtime=runtime) for own in (~is_second, is_second))
    return first, second


def merge_rows(first: Any, second: Any, kinds: Any, *, runtime: Runtime | None = None) -> Any:
    """Undoes `split_rows`."""
    is_second = _kinds(kinds, "T")
    ones = arrays.activations("first", first, int((~is_second).sum()), "H")
    others = arrays.activations("second", second, int(is_second.sum()), ones.shape[1])
    places = np.where(is_second, len(ones) + is_second.cumsum(), (~is_second).cumsum()) - 1
    both = np.concatenate([ones, aligned(others, ones.dtype)])
    return arrays.like(gather_rows(both, places, runtime=runtime), first)


def image_boundaries(token_ids: Any, grids: Any, image_token: int) -> Array:
    """Returns [2, n]: the boundaries of text runs and images, from 0, and the number of images before each.

    An image whose grid is (t, h, w) spans h * w / 4 tokens, which are all `image_token`.
    """
    is_image = arrays.integers("token_ids", token_ids, "T") == arrays.integers("image_token", image_token)
    shapes = arrays.integers("grids", grids, "N", 3).tolist() if np.size(grids) else []
    run_ends = [*(np.flatnonzero(np.diff(is_image)) + 1).tolist(), len(is_image)] if len(is_image) else []
    boundaries, at, images = [(0, 0)], 0, 0
    for run_end in run_ends:
        while at < run_end:
            if is_image[at]:
                size = shapes[images][1] * shapes[images][2] // 4 if images < len(shapes) else 0
                if not 0 < size <= run_end - at:
                    raise ArgumentError(f"the {run_end - at} image tokens from {at} on do not fit grid {images}")
                at, images = at + size, images + 1
            else:
                at = run_end
            boundaries.append((at, images))
    return np.array(boundaries).T


def _counts(name: str, value: Any, size: int | str) -> Array:
    array = arrays.integers(name, value, size)
    if array.size and not 0 <= array.min() <= array.max() < 2**31:
        raise ArgumentError(f"{name} must be from 0 to {2**31 - 1}")
    return array.astype(np.int64)


def _kinds(kinds: Any, size: int | str) -> Array:
    array = arrays.with_shape("kinds", arrays.as_array("kinds", kinds), (size,))
    return array if array.dtype == bool else np.asarray(arrays.integers("kinds", array, size) != 0)


def _ranges(starts: Array, counts: Array) -> Array:
    return np.asarray(np.arange(counts.sum()) + (starts - (counts.cumsum() - counts)).repeat(counts))
