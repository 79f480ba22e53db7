"""Describes a rotary position embedding (RoPE)."""

from dataclasses import dataclass

import numpy as np

from ktiree.runtime.buffers import Array


def inverse_frequencies(rotary_dim: int, theta: float) -> Array:
    """Returns the angle, in radians, by which each pair of channels rotates per position."""
    return np.asarray(theta ** (-np.arange(0, rotary_dim, 2) / rotary_dim))


@dataclass(frozen=True, kw_only=True)
class Rope:
    inv_freq: tuple[float, ...] = ()  # Empty for attention without RoPE.
    attention_factor: float = 1.0  # Multiplies the cosines and the sines.

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.inv_freq)

    def channel_order(self, head_dim: int, *, interleaved: bool) -> Array:
        """Orders a checkpoint's channels for the kernels, which pair channel i with i + head_dim / 2.

        The channels that do not rotate go to the end of each half.
        """
        rotary = np.arange(self.rotary_dim)
        halves = rotary.reshape(-1, 2).T if interleaved else rotary.reshape(2, -1)
        return np.concatenate([halves, np.arange(self.rotary_dim, head_dim).reshape(2, -1)], axis=1).reshape(-1)
