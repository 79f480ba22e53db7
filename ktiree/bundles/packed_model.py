"""A model's packed weights, wherever they lie."""

from pathlib import Path

import numpy as np

from ktiree.bundles.identity import Identity
from ktiree.bundles.manifest import Manifest
from ktiree.modeling.parameters import WHOLE_ENTRY, expert_names
from ktiree.modeling.program import Build
from ktiree.runtime.buffers import Array, Buffer
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.numa import copy_on, reserve_on
from ktiree.weights.weight import Weight


class PackedModel:
    """Weights in this process's own memory. Those of a `Bundle` are mapped from its `weights_file`."""

    weights_file: Path | None = None

    def __init__(self, manifest: Manifest, whole: Array) -> None:
        self.manifest, self.contents, self._whole = manifest, manifest.contents, whole
        self.entries = self.contents.entries(whole)

    @property
    def identity(self) -> Identity:
        return Identity.of(self.manifest)

    def weight(self, name: str) -> Weight:
        """Returns a matrix, without copying it."""
        packing = self.contents.packings[name]
        return Weight(packing, **{array: self._packed_array(name, array) for array in packing.arrays})

    def vector(self, name: str) -> Array:
        """Returns a copy of a vector."""
        return self.entries[name].view(np.float32).copy()

    def experts(self, layer: int) -> list[Weight]:
        return [self.weight(name) for name in expert_names(layer)]

    def parameters(self, execution: ExecutionContext, build: Build) -> dict[str, Array]:
        """Returns what a module reads: its weights themselves or, for a staged module, a copy without the experts."""
        if build.vision:
            return {WHOLE_ENTRY: self._whole[-self.contents.tower().size :]}
        contents = self.contents.without_tower()
        if not build.staged:
            return {WHOLE_ENTRY: self._whole[: contents.size]}
        contents = contents.without_experts()
        # All cores read these, so they are spread over the shards' nodes.
        whole = reserve_on(execution.whole.nodes if execution.whole.shards else (), (contents.size,), np.uint8)
        for name, entry in contents.entries(whole).items():
            if name in contents.on_disk.values():
                continue
            copy_on(execution.whole, [entry], [self.entries[name]])
            self.release()
        return {WHOLE_ENTRY: whole}

    def on_disk(self) -> dict[str, Buffer]:
        """Returns the arguments that are never copied."""
        parts = {argument: name.rpartition(".") for argument, name in self.contents.on_disk.items()}
        return {argument: Buffer(self._packed_array(weight, array)) for argument, (weight, _, array) in parts.items()}

    def release(self) -> None:
        """Takes the pages that can be read again from a file out of this process's memory."""

    def _packed_array(self, weight: str, array: str) -> Array:
        shape, dtype = self.contents.packings[weight].arrays[array]
        return self.entries[f"{weight}.{array}"].view(dtype).reshape(shape)
