"""The slots in which sequences keep snapshots, and the recurrent state that those hold."""

import numpy as np

from ktiree.runtime.buffers import Buffer, reserve

START_SLOT = 0  # Always zeros, which is the state before the first token.
_MIN_SLOTS, MAX_SLOTS = 16, 256


def slots_for(blocks: int) -> int:
    """For a cache of so many blocks. Only those in use take memory."""
    return min(MAX_SLOTS, _MIN_SLOTS + 2 * blocks)


class States:
    """A model with windows but no recurrent state has slots too. They hold nothing, and only count its snapshots.

    Attributes:
        values: [slots, floats].
    """

    def __init__(self, capacity: int, floats: int) -> None:
        self.capacity = capacity
        self.values = Buffer(reserve((capacity, floats), np.float32, huge_pages=True)) if floats else None
