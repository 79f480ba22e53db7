"""Packs what the step of a model with a vision tower takes besides its tokens."""

from collections.abc import Sequence

import numpy as np

from ktiree.engine.prompt_images import PromptImages
from ktiree.modeling.arguments import ImageInputs
from ktiree.runtime.buffers import Array, Buffer, ReusableBuffer, aligned

Part = tuple[range, PromptImages | None]  # The positions of one sequence's tokens in the step, and its images.


class ImageArguments:
    """Buffers are valid until the next call."""

    def __init__(self, inputs: ImageInputs) -> None:
        self._inputs = inputs
        self._rope_positions, self._lookahead, self._is_image = (ReusableBuffer(np.int64) for _ in range(3))
        self._without_images = _with_rows([np.zeros((1, inputs.width))], [np.array([-1])])  # A place that is skipped.

    def pack(self, parts: Sequence[Part]) -> dict[str, Buffer]:
        rows, places, offset = [], [], 0
        shape = (sum(len(positions) for positions, _ in parts),)
        lookahead, is_image = self._lookahead.with_shape(shape), self._is_image.with_shape(shape)
        lookahead.array[:] = is_image.array[:] = 0
        for positions, images in parts:
            for placed in images.within(positions.start, positions.stop) if images else ():
                assert images
                own = slice(*np.searchsorted(placed.places, [positions.start, positions.stop]))
                rows.append(images.rows[placed][own])
                places.append(placed.places[own] - positions.start + offset)
                lookahead.array[places[-1]] = placed.end - 1 - placed.places[own]
                is_image.array[places[-1]] = 1
            offset += len(positions)
        arguments = {"lookahead": lookahead, "is_image": is_image}
        arguments |= _with_rows(rows, places) if sum(map(len, rows)) else self._without_images
        if self._inputs.rope_sections:
            arguments["rope_positions"] = self._pack_rope_positions(parts, offset)
        return arguments

    def _pack_rope_positions(self, parts: Sequence[Part], tokens: int) -> Buffer:
        buffer, offset, pool = (
            self._rope_positions.with_shape((tokens, self._inputs.rope_axes)),
            0,
            self._inputs.pool_size,
        )
        for span, images in parts:
            own, positions = buffer.array[offset : (offset := offset + len(span))], np.arange(span.start, span.stop)
            for at, each in enumerate([positions, positions - positions % pool] if pool > 1 else [positions]):
                own[:, 3 * at : 3 * at + 3] = images.rope_positions(each) if images else each[:, None]
        return buffer


def _with_rows(rows: list[Array], places: list[Array]) -> dict[str, Buffer]:
    joined = aligned(np.concatenate(rows), np.float32), aligned(np.concatenate(places), np.int64)
    return dict(zip(("image_rows", "image_places"), map(Buffer, joined), strict=True))
