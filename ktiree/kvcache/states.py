"""State slots, which hold the recurrent state of sequences' snapshots."""

import numpy as np

from ktiree.runtime.buffers import Buffer, reserve

START_SLOT = 0  # Always zeros, which is the state before the first token.
MAX_SLOTS = 256


class States:
    """The state slots. With sliding windows but no recurrent layers, they are empty and only count snapshots."""

    def __init__(self, capacity: int, floats: int) -> None:
        self.capacity = capacity  # Only the slots in use take memory.
        self.values = Buffer(reserve((capacity, floats), np.float32, huge_pages=True)) if floats else None
