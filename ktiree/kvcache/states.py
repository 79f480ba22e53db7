"""State slots, which hold the recurrent state of sequences' snapshots."""

import numpy as np

from ktiree.runtime.buffers import Buffer, reserve

START_SLOT = 0  # Always zeros, which is the state before the first token.
MAX_SLOTS = 256
MAX_DRAFTING = 16  # The most sequences for which a draft head runs at once.


class States:
    """The state slots. With sliding windows but no recurrent layers, they are empty and only count snapshots.

    The last `draft_floats` of a slot are the draft head's. It then also has `MAX_DRAFTING` slots of its own, after
    the others, for the states of tokens that it has only guessed.
    """

    def __init__(self, capacity: int, floats: int, draft_floats: int = 0) -> None:
        self.capacity, self.draft_floats = capacity, draft_floats  # Only the slots in use take memory.
        shape = capacity + (MAX_DRAFTING if draft_floats else 0), floats
        self.values = Buffer(reserve(shape, np.float32, huge_pages=True)) if floats else None
