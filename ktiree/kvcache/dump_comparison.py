"""Measures how far the keys and values of a saved sequence are from those that a model computes."""

from collections.abc import Iterator

import numpy as np

from ktiree.kvcache.block_tables import EXPIRED, blocks_for
from ktiree.kvcache.dump import Manager
from ktiree.kvcache.manager import Allocation
from ktiree.kvcache.pages import PageFormat
from ktiree.runtime.buffers import FLOAT_TYPES, Array
from ktiree.tables.layouts import BLOCK_TOKENS

Pages = dict[tuple[int, int], Array]  # Maps (cache group, page index) to [layers, heads, size].


def copy_pages(manager: Manager, allocation: Allocation, tokens: int) -> Pages:
    """Copies the pages of a sequence's first tokens, except those that a sliding window has dropped."""
    return {
        (index, page): group.pages.array[:, block].copy()
        for index, (group, table) in enumerate(zip(manager.groups, allocation.tables, strict=True))
        for page, block in enumerate(table[: blocks_for(tokens)])
        if block != EXPIRED
    }


def largest_difference(manager: Manager, saved: Pages, computed: Pages, tokens: int) -> float | None:
    """Returns the median token's relative error in the layer whose keys or values differ most.

    The median ignores the few tokens for which rounding chose another expert. The result is None if the two sequences
    have no page in common.
    """
    medians = []
    for index, group in enumerate(manager.groups):
        common = [page for group_index, page in saved.keys() & computed.keys() if group_index == index]
        for layer in range(group.model_layers):
            errors = [
                _row_errors(group.format, saved[index, page][layer], computed[index, page][layer], page, tokens)
                for page in common
            ]
            if errors and (rows := np.concatenate(errors, axis=1)).size:
                medians.append(np.median(rows, axis=1).max())
    return float(np.max(medians)) if medians else None


def _row_errors(format: PageFormat, saved: Array, computed: Array, page: int, tokens: int) -> Array:
    """Returns the relative errors [parts, rows] of one layer's pages [heads, size]."""
    start, pool = page * BLOCK_TOKENS, max(format.pool, 1)
    rows = min(tokens, start + BLOCK_TOKENS) // pool - start // pool
    errors = []
    for found, expected in zip(_decoded(format, saved), _decoded(format, computed), strict=True):
        with np.errstate(all="ignore"):
            distance, size = (np.linalg.norm(each[:rows], axis=(1, 2)) for each in (found - expected, expected))
            errors.append(np.nan_to_num(distance / np.maximum(size, 1e-30), nan=np.inf))
    return np.stack(errors)


def _decoded(format: PageFormat, pages: Array) -> Iterator[Array]:
    """Yields the keys and the values, or the pooled rows, each as float32 [rows, heads, channels]."""
    if format.pool:
        rows = pages.view(FLOAT_TYPES[format.dtype]).astype(np.float32)
        yield rows.reshape(len(pages), -(-BLOCK_TOKENS // format.pool), -1).swapaxes(0, 1)
    else:
        yield from format.decode(pages[None])
