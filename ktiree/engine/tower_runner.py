"""Calls a vision tower's module."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeVar

import numpy as np

from ktiree.bundles.modules import ModelModule
from ktiree.engine.step_arguments import Arguments
from ktiree.images.resizing import Tiles
from ktiree.kvcache.block_tables import blocks_for
from ktiree.modeling.vision import Unfold, VisionTower
from ktiree.modeling.vision.tower import LEARNED_MARKERS
from ktiree.runtime.buffers import Array, Buffer, aligned, empty, reserve
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.process import new_lock

_CHUNK_PATCHES = 1024  # In one call, which other requests' steps wait for.
_MAX_SCORES = 2**24  # The generic target holds all those of a call at once.

_Result = TypeVar("_Result")
Calls = Generator[None, None, _Result]  # It yields after each call of the module.


class _Chunk:
    """The patches of one call, with their `positions` in the cache and their `places` in the image."""

    def __init__(self, positions: Array, places: Array, residual: Array) -> None:
        self.positions, self.places = positions, places
        self.residual, self.next_residual = _buffer(residual), Buffer(empty(residual.shape, np.float32))
        self._constants: Arguments = {"places": _buffer(places), "sequences": _buffer(np.zeros_like(positions))}

    def arguments(self, positions: Array) -> Arguments:
        own = {"residual": self.residual, "next_residual": self.next_residual, "positions": _buffer(positions)}
        return self._constants | own


class TowerRunner:
    """`load` may be called from any thread, and `encode` from one."""

    def __init__(
        self, tower: VisionTower, output_size: int, load: Callable[[], ModelModule], execution: ExecutionContext
    ) -> None:
        self._tower, self._output_size, self._load, self._execution = tower, output_size, load, execution
        self._compiled: ModelModule | None = None
        self._lock = new_lock()

    def load(self) -> ModelModule:
        """Loads the module, which the first image of all has to compile."""
        with self._lock:
            self._compiled = self._compiled or self._load()
            return self._compiled

    def encode(self, tiles: Tiles) -> Calls[Array]:
        """Returns an image's rows. It yields after each call of the module, so that steps can run in between."""
        rows = []
        for pixels in tiles.pixels:
            rows.append((yield from self._encode_tile(pixels)))
        return np.concatenate(rows)

    def _encode_tile(self, pixels: Array) -> Calls[Array]:
        tower, (patches, places) = self._tower, self._patches(pixels)
        count, grid = len(places), (pixels.shape[0] // tower.patch_size, pixels.shape[1] // tower.patch_size)
        chunks, cache = [], self._cache(count)
        for own in _split(np.arange(count), self._chunk_size(count)):
            chunks.append(chunk := _Chunk(own, places[own], empty((len(own), tower.hidden_size), np.float32)))
            inputs: Arguments = {"patches": _buffer(self._normalized(patches[own]))}
            if tower.position_table:
                inputs["table_rows"], inputs["table_weights"] = map(
                    _buffer, tower.position_table.look_up(places[own], grid)
                )
            self._call("embed_patches", inputs | {"next_residual": chunk.residual})
            yield

        # The layer that each projector reads, in the order of their columns.
        sources = dict(zip(tower.projectors, (tower.num_layers - 1, *tower.deepstack_layers), strict=True))
        results = {}
        for layer in range(tower.num_layers):
            if window := tower.window(layer):
                chunks = self._reordered(chunks, by_columns=window.by_columns)
            yield from self._layer(layer, chunks, cache, count)
            for prefix in (prefix for prefix, source in sources.items() if source == layer):
                residuals = [chunk.residual for chunk in self._reordered(chunks, by_columns=False)]
                results[prefix] = yield from self._project(prefix, residuals, grid)
        rows = np.hstack([results[prefix] for prefix in sources])
        return self._with_marker_rows(rows, math.ceil(len(pixels) / tower.unit)) if tower.has_marker_rows else rows

    def _reordered(self, chunks: list[_Chunk], *, by_columns: bool) -> list[_Chunk]:
        """Puts the squares of patches row by row, or column by column. The patches within one keep their order."""
        places = np.concatenate([chunk.places for chunk in chunks])
        rows, columns = places.T // self._tower.merge_size
        order = np.lexsort((rows, columns) if by_columns else (columns, rows))
        if np.array_equal(order, np.arange(len(order))):
            return chunks
        places, residual = places[order], np.concatenate([chunk.residual.array for chunk in chunks])[order]
        return [_Chunk(each.positions, places[each.positions], residual[each.positions]) for each in chunks]

    def _layer(self, layer: int, chunks: list[_Chunk], cache: Arguments, count: int) -> Calls[None]:
        for chunk in chunks:
            self._call(f"store_{layer}", cache | chunk.arguments(chunk.positions))
            yield
        for chunk in chunks:
            # Without a window, each patch attends as the last one would, and so sees all.
            positions = chunk.positions if self._tower.window(layer) else np.full_like(chunk.positions, count - 1)
            lookahead = {"lookahead": _buffer(count - 1 - positions)}
            self._call(f"compute_{layer}", cache | chunk.arguments(positions) | lookahead)
            yield
            chunk.residual, chunk.next_residual = chunk.next_residual, chunk.residual

    def _project(self, prefix: str, chunks: Iterable[Buffer], grid: tuple[int, ...]) -> Calls[Array]:
        for name, stages, _, width in self._tower.sections(prefix):
            if isinstance(stages[0], Unfold):
                rows = np.concatenate([chunk.array for chunk in chunks])
                grid = (unfolded := stages[0].gather(rows.reshape(*grid, -1))).shape[:2]
                chunks = _in_chunks(unfolded)
            results, merged = [], math.prod(stage.merged_rows for stage in stages)
            for chunk in chunks:
                results.append(result := Buffer(empty((len(chunk.array) // merged, width), np.float32)))
                self._call(name, {"residual": chunk, "image_rows": result})
                yield
            chunks = results
        return np.concatenate([chunk.array for chunk in chunks])

    def _with_marker_rows(self, rows: Array, height: int) -> Array:
        """Puts the learned rows before the image, after each of its `height` lines of tokens, and after the image."""
        learned = empty((len(LEARNED_MARKERS), self._output_size), np.float32)
        self._call("marker_rows", {"positions": _buffer(np.arange(len(learned))), "image_rows": Buffer(learned)})
        begin, row_end, end = learned
        return np.vstack([begin, *(part for line in np.split(rows, height) for part in (line, row_end)), end])

    def _call(self, name: str, arguments: Arguments) -> None:
        compiled = self.load()
        self._execution.workers.call(compiled.module, name, *compiled.in_order(name, arguments))

    def _cache(self, count: int) -> Arguments:
        """Allocates the keys and values of so many patches, which each layer uses in turn."""
        shape, blocks = self._tower.layer.cache, blocks_for(count)
        format = shape.page_format("f16", self.load().target)
        pages = reserve((1, blocks, shape.kv_heads, format.size), np.uint16, huge_pages=True)
        return {
            "pages": Buffer(pages),
            "cache_type": format.type_code,
            "block_tables": _buffer(np.arange(blocks)[None]),
        }

    def _patches(self, pixels: Array) -> tuple[Array, Array]:
        """Returns each patch as [channel, y, x], and its row and column, in the tower's order."""
        size, merge = self._tower.patch_size, self._tower.merge_size
        rows, columns = (side // (size * merge) for side in pixels.shape[:2])
        patches = pixels.reshape(rows, merge, size, columns, merge, size, -1).transpose(0, 3, 1, 4, 6, 2, 5)
        places = np.indices((rows * merge, columns * merge)).reshape(2, rows, merge, columns, merge)
        return patches.reshape(-1, 3, size**2), places.transpose(1, 3, 2, 4, 0).reshape(-1, 2)

    def _normalized(self, patches: Array) -> Array:
        mean, std = (np.array(each, np.float32)[:, None] for each in (self._tower.image_mean, self._tower.image_std))
        return np.asarray((patches / np.float32(255) - mean) / std).reshape(len(patches), -1)

    def _chunk_size(self, count: int) -> int:
        """Divides the patches evenly, in whole squares."""
        most = (
            _CHUNK_PATCHES if self.load().target.tuned else max(1, _MAX_SCORES // (count * self._tower.layer.num_heads))
        )
        square = self._tower.merge_size**2
        return -(-count // (square * -(-count // most))) * square


def _split(indices: Array, size: int) -> list[Array]:
    return np.split(indices, range(size, len(indices), size))


def _in_chunks(unfolded: Array) -> Iterator[Buffer]:
    """Copies the view that an `Unfold` gives, a few rows at a time."""
    for own in _split(np.arange(math.prod(grid := unfolded.shape[:2])), _CHUNK_PATCHES):
        yield _buffer(unfolded[np.unravel_index(own, grid)].reshape(len(own), -1))


def _buffer(values: Array) -> Buffer:
    return Buffer(aligned(values, np.float32 if values.dtype.kind == "f" else np.int64))
