"""Converts between paired pages and floats, for saved sequences. `ukernels/shared/paging.h` defines the form."""

import numpy as np

from ktiree.runtime.buffers import Array
from ktiree.tables.layouts import BLOCK_TOKENS

_KEY_SLAB, _LARGEST_WORD, _SMALLEST_PEAK = 256, np.float32(8191), np.float32(2.0**-100)


def step_words(key_dim: int) -> int:
    """Returns the 16-bit words that a page's steps take."""
    return 2 * BLOCK_TOKENS * (-(-key_dim // _KEY_SLAB) + 1)


def read(pages: Array, key_dim: int) -> tuple[Array, Array]:
    """Returns the float32 keys and values [pages, tokens, channels] of pages [pages, size]."""
    keys, values, steps = _views(pages, key_dim)
    shape = len(pages), BLOCK_TOKENS, -1
    key_steps = steps[..., :-1].repeat(_KEY_SLAB, axis=-1)[..., :key_dim]
    with np.errstate(invalid="ignore", over="ignore"):  # A page's unused rest may hold anything.
        return keys.reshape(shape) * key_steps, values.reshape(shape) * steps[..., -1:]


def write(pages: Array, keys: Array, values: Array) -> None:
    """Rounds keys and values [pages, tokens, channels] into pages [pages, size], as the kernels do."""
    key_words, value_words, steps = _views(pages, keys.shape[-1])
    slabs = np.split(keys, range(_KEY_SLAB, keys.shape[-1], _KEY_SLAB), axis=-1)
    words = []
    for index, part in enumerate([*slabs, values]):
        peaks = np.maximum(np.abs(part).max(axis=-1), _SMALLEST_PEAK)
        steps[..., index] = np.where(np.isfinite(peaks), peaks / _LARGEST_WORD, np.nan)
        words.append(np.nan_to_num(np.rint(part * (1 / steps[..., index, None]))))
    key_words[...] = np.concatenate(words[:-1], axis=-1).reshape(key_words.shape)
    value_words[...] = words[-1].reshape(value_words.shape)


def clear_from(pages: Array, key_dim: int, token: int) -> None:
    keys, values, steps = _views(pages, key_dim)
    keys[:, token:] = steps[:, token:] = 0
    values[:, np.arange(BLOCK_TOKENS).reshape(values.shape[1:-1]) >= token] = 0


def _views(pages: Array, key_dim: int) -> tuple[Array, Array, Array]:
    """Returns views of the keys, the values and the steps, each with its tokens before its channels."""
    keys, values, steps = np.split(pages.view(np.int16), [key_dim * BLOCK_TOKENS, -step_words(key_dim)], axis=-1)
    count = len(pages)
    return (
        keys.reshape(count, key_dim // 32, 16, BLOCK_TOKENS, 2).transpose(0, 3, 1, 4, 2),
        values.reshape(count, BLOCK_TOKENS // 32, 16, -1, 2).transpose(0, 1, 4, 2, 3),
        steps.view(np.float32).reshape(count, -1, BLOCK_TOKENS).swapaxes(1, 2),
    )
