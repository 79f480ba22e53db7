"""Works out rotation speeds from RoPE settings, which are named as in transformers."""

import math
from typing import Any

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.runtime.buffers import Array
from ktiree.utils import arguments

# transformers takes a null here for the default. It fails on a null in any other setting.
_NULLABLE_IN_YARN = ("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")


def rope_frequencies(channels: int, theta: float) -> Array:
    """How many turns each pair of channels makes per position."""
    return np.asarray(theta ** (-np.arange(0, channels, 2) / channels) / (2 * math.pi))


def read_rope(settings: dict[str, Any], channels: int, positions: int) -> tuple[tuple[float, ...], float, float]:
    """Each pair's turns per position, the gain of rotary channels, and the gain of latent attention's scores."""

    kind = settings.get("rope_type", "default")
    arguments.choice("rope_type", kind, ["default", "linear", "llama3", "yarn", "proportional"])

    def number(key: str, default: float | None = None, minimum: float = 1e-6) -> float:
        is_unset = key not in settings or (settings[key] is None and kind == "yarn" and key in _NULLABLE_IN_YARN)
        if is_unset and default is None:
            raise ArgumentError(f"{key} is missing")
        return arguments.real(key, default if is_unset else settings[key], minimum, 1e30)

    theta = number("rope_theta", 10000, minimum=1.001)
    turns = rope_frequencies(channels, theta)
    if kind == "proportional":  # Channels pair across the whole head, but only the first pairs turn.
        turns[int(number("partial_rotary_factor", 1) * channels // 2) :] = 0
        return tuple((turns / number("factor", 1)).tolist()), 1.0, 1.0
    if kind == "default":
        return tuple(turns.tolist()), 1.0, 1.0
    original = 0.0
    if kind != "linear":
        original = number("original_max_position_embeddings", positions if kind == "yarn" else None)
    factor = number("factor", positions / original if kind == "yarn" else None)
    mscale_all_dim = number("mscale_all_dim", 0, minimum=0)  # Zero is unset, as it is for mscale.

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    slowed, gain = np.ones_like(turns), 1.0  # The share of each speed that the factor divides.
    if kind == "llama3":
        low, high = number("low_freq_factor"), number("high_freq_factor")
        if low >= high:
            raise ArgumentError("low_freq_factor must be below high_freq_factor")
        slowed = np.interp(turns * original, [low, high], [1, 0])
    elif kind == "yarn":
        # The pairs that turn so many times within the original context.
        counts = number("beta_fast", 32), number("beta_slow", 1)
        first, last = (channels / 2 * math.log(original / (2 * math.pi * count), theta) for count in counts)
        if (truncates := settings.get("truncate", True)) not in (True, False, None):
            raise ArgumentError(f"truncate must be true or false, not {truncates!r}")
        if truncates:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, channels - 1)
        slowed = np.clip((np.arange(len(turns)) - first) / (last - first or 0.001), 0, 1)
        mscale = number("mscale", 0, minimum=0)
        usual = magnitude(mscale) / magnitude(mscale_all_dim) if mscale and mscale_all_dim else magnitude(1)
        gain = number("attention_factor", usual)
    return tuple((turns * (1 - slowed + slowed / factor)).tolist()), gain, magnitude(mscale_all_dim) ** 2


def yarn_positions(settings: dict[str, Any], positions: int) -> int:
    """The context that checked settings of YaRN reach, or 0 for any other RoPE."""
    if settings.get("rope_type") != "yarn" or not settings.get("factor"):
        return 0
    return int(settings["factor"] * (settings.get("original_max_position_embeddings") or positions))
