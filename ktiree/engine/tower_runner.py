"""Calls a vision tower's module."""

from collections.abc import Callable, Generator

import numpy as np

from ktiree.bundles.modules import ModelModule
from ktiree.engine.step_arguments import Arguments
from ktiree.images.resizing import Tiles
from ktiree.kvcache.block_tables import blocks_for
from ktiree.modeling.vision import VisionTower
from ktiree.runtime.buffers import Array, Buffer, aligned, empty, reserve
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.process import new_lock

_CHUNK_PATCHES = 1024  # In one call, which other requests' steps wait for.
_MAX_SCORES = 2**24  # The generic target holds all those of a call at once.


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

    def encode(self, tiles: Tiles) -> Generator[None, None, Array]:
        """Returns an image's rows. It yields after each call of the module, so that steps can run in between."""
        rows = []
        for pixels in tiles.pixels:
            rows.append((yield from self._encode_tile(pixels)))
        return np.concatenate(rows)

    def _encode_tile(self, pixels: Array) -> Generator[None, None, Array]:
        tower, compiled = self._tower, self.load()
        patches, places = self._patches(pixels)
        count, grid = len(places), (pixels.shape[0] // tower.patch_size, pixels.shape[1] // tower.patch_size)
        format = tower.layer.cache.page_format("f16", compiled.target)
        pages = reserve((1, blocks_for(count), tower.layer.num_heads, format.size), np.uint16, huge_pages=True)
        cache: Arguments = {"pages": Buffer(pages), "cache_type": format.type_code}
        cache["block_tables"] = _buffer(np.arange(blocks_for(count))[None])

        def call(name: str, arguments: Arguments) -> None:
            self._execution.workers.call(compiled.module, name, *compiled.in_order(name, arguments))

        def call_and_swap(name: str, chunk: Arguments, **others: Buffer) -> None:
            call(name, chunk | others)
            chunk["residual"], chunk["next_residual"] = chunk["next_residual"], chunk["residual"]

        chunks: list[tuple[Array, Arguments]] = []
        for own in np.split(np.arange(count), range(size := self._chunk_size(count, compiled), count, size)):
            chunk = cache | {"places": _buffer(places[own]), "sequences": _buffer(np.zeros_like(own))}
            chunk |= {
                name: Buffer(empty((len(own), tower.hidden_size), np.float32)) for name in ("residual", "next_residual")
            }
            inputs = {"patches": _buffer(self._normalized(patches[own]))}
            if tower.position_table:
                inputs["table_rows"], inputs["table_weights"] = map(
                    _buffer, tower.position_table.look_up(places[own], grid)
                )
            call_and_swap("embed_patches", chunk, **inputs)
            chunks.append((own, chunk))
            yield

        # The layer that each projector reads, in the order of their columns.
        sources = dict(zip(tower.projectors, (tower.num_layers - 1, *tower.deepstack_layers), strict=True))
        results: dict[str, list[Array]] = {prefix: [] for prefix in sources}
        for layer in range(tower.num_layers):
            for own, chunk in chunks:
                call(f"store_{layer}", chunk | {"positions": _buffer(own)})
                yield
            for own, chunk in chunks:
                call_and_swap(
                    f"compute_{layer}", chunk, positions=_buffer(np.full_like(own, count - 1))
                )  # All see all.
                yield
                for prefix in (prefix for prefix, source in sources.items() if source == layer):
                    results[prefix].append(empty((len(own) // tower.merge_size**2, self._output_size), np.float32))
                    call(f"{prefix}merge_patches", chunk | {"image_rows": Buffer(results[prefix][-1])})
                    yield
        return np.hstack([np.concatenate(parts) for parts in results.values()])

    def _patches(self, pixels: Array) -> tuple[Array, Array]:
        """Returns each patch as [channel, y, x], and its row and column, in the tower's order."""
        size, merge = self._tower.patch_size, self._tower.merge_size
        rows, columns = (side // self._tower.unit for side in pixels.shape[:2])
        patches = pixels.reshape(rows, merge, size, columns, merge, size, -1).transpose(0, 3, 1, 4, 6, 2, 5)
        places = np.indices((rows * merge, columns * merge)).reshape(2, rows, merge, columns, merge)
        return patches.reshape(-1, 3, size**2), places.transpose(1, 3, 2, 4, 0).reshape(-1, 2)

    def _normalized(self, patches: Array) -> Array:
        mean, std = (np.array(each, np.float32)[:, None] for each in (self._tower.image_mean, self._tower.image_std))
        return np.asarray((patches / np.float32(255) - mean) / std).reshape(len(patches), -1)

    def _chunk_size(self, count: int, compiled: ModelModule) -> int:
        """Divides the patches evenly, in whole squares."""
        most = _CHUNK_PATCHES if compiled.target.tuned else max(1, _MAX_SCORES // (count * self._tower.layer.num_heads))
        square = self._tower.merge_size**2
        return -(-count // (square * -(-count // most))) * square


def _buffer(values: Array) -> Buffer:
    return Buffer(aligned(values, np.float32 if values.dtype.kind == "f" else np.int64))
