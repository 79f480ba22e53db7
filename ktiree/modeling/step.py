"""The entry points of a model's module, through which the forward pass reaches its caller's caches and buffers."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from ktiree.modeling.arguments import CacheShape, StepSizes, group_argument
from ktiree.modeling.builder import Operand
from ktiree.modeling.layer_cache import LayerCache, Operands
from ktiree.modeling.mlir import INDEX, Value, tensor
from ktiree.modeling.operators import ModelBuilder, Residual, Routes
from ktiree.modeling.rope import Rope


class Step:
    """The entry point `step`, which takes a packed batch of any size.

    Attributes:
        selected: The indices that the latest indexer chose.
        candidates: The blocks to which an earlier indexer has limited the later ones.
        gives_hidden_states: It also writes every token's hidden state, for a draft head.
        is_last_mixer: No later block looks at other tokens, so the rows whose logits are not wanted may be dropped.
    """

    name = "step"
    takes_images = True

    def __init__(
        self, builder: ModelBuilder, sizes: StepSizes, *, sparse: bool = False, gives_hidden_states: bool = False
    ) -> None:
        self._b, self._sizes, self._sparse = builder, sizes, sparse
        self.gives_hidden_states, self._images = gives_hidden_states, sizes.images if self.takes_images else None
        self._angles: dict[tuple[Rope, int, int, int], list[Value]] = {}
        self._absorbed: dict[str, Value] = {}
        self.selected: Value | None = None
        self.candidates: Value | None = None
        self.is_last_mixer = self._has_dropped_rows = False
        offsets = itertools.accumulate(sizes.state_parts.values(), initial=0)
        self._state_offsets = dict(zip(sizes.state_parts, offsets, strict=False))

    def begin(self) -> None:
        self._b.begin(self.name, self._sizes.types())

    def end(self) -> None:
        self._b.end()

    def angles(self, rope: Rope, head_dim: int, pool_size: int = 1, *, offset: int = 0) -> list[Value]:
        """Returns RoPE's cosines and sines at each position plus `offset`, or at the start of that one's pool."""
        b, key = self._b, (rope, head_dim, pool_size, offset)
        if rope.inv_freq and key not in self._angles:  # Layers with the same RoPE share them.
            turns = [each / math.tau for each in rope.inv_freq] + [0.0] * (head_dim // 2 - len(rope.inv_freq))
            with b.prologue():
                frequencies = b.constant(turns, tensor("f64", len(turns)))
                if self._images and self._images.rope_sections:
                    axes = _mrope_axes(self._images.rope_sections, len(turns), is_pooled=pool_size > 1)
                    positions = b.read("rope_positions"), frequencies, b.constant(axes, tensor("i64", len(axes)))
                    angles = b.call("rope_angles_by_axis", *positions, rope.attention_factor)
                else:
                    own = b.apply("shift_positions", b.read("positions"), offset) if offset else b.read("positions")
                    starts = b.apply("group_starts", own, pool_size) if pool_size > 1 else own
                    angles = b.call("rope_angles", starts, frequencies, rope.attention_factor)
                self._angles[key] = [b.with_shape(each, None, len(turns)) for each in angles]
        return self._angles.get(key, [])

    def with_images(self, embeddings: Value) -> Value:
        """Puts the rows of the step's images in the place of their placeholders' embeddings."""
        return self._place_image_rows(embeddings, 0) if self._images else embeddings

    def after_layer(self, index: int, residual: Residual) -> Residual:
        """Adds the images' rows for this layer, if the tower has some."""
        if self._images and (column := (index + 1) * self._sizes.hidden_size) < self._images.width:
            return Residual(self._place_image_rows(self._b.add(residual), column))
        return residual

    def is_image(self) -> Value | None:
        """Returns 1 for each current row that belongs to an image and 0 for the others, or None without a tower."""
        if not self._images:
            return None
        b, flags = self._b, self._b.read("is_image")
        return b.apply("pick_integers", flags, b.read("logits_indices")) if self._has_dropped_rows else flags

    def zero_for_images(self, x: Value) -> Value:
        """Clears the rows of the images' tokens."""
        if not self._images:
            return x
        b, places = self._b, self._b.read("image_places")
        zeros = b.apply("filled", b.size(places, 0), b.size(x, 1), 0.0)
        return b.convert(b.apply("place_rows", x, zeros, places, 0, False), x.type)

    def _place_image_rows(self, x: Value, column: int) -> Value:
        b = self._b
        return b.convert(
            b.apply("place_rows", x, b.read("image_rows"), b.read("image_places"), column, column > 0), x.type
        )

    @property
    def cache_groups(self) -> dict[CacheShape, list[int]]:
        return self._sizes.cache_groups

    def cache(self, shape: CacheShape, *, of_layer: int | None = None, query_heads: int = 0) -> LayerCache:
        """Returns the current layer's cache of this shape, or another layer's, to be read by so many heads."""
        b, groups = self._b, self.cache_groups
        group = list(groups).index(shape)
        with b.prologue():  # Outside the layer's own code, which equal layers can then share.
            layer = b.convert(groups[shape].index(b.layer_index if of_layer is None else of_layer), INDEX)
            workers = b.apply("worker_count")
        shape = shape._replace(query_heads=query_heads or shape.query_heads)
        tables, bits = (b.read(group_argument(name, group)) for name in ("block_tables", "cache_type"))
        addressing: Operands = {"layer": layer, "tables": tables, "bits": bits}
        addressing |= {name: b.read(name) for name in ("sequences", "positions")}
        lookahead = self._images.max_lookahead if self._images and shape.window else 0
        return LayerCache(b, shape, group, addressing, workers, sparse=self._sparse, max_lookahead=lookahead)

    @property
    def can_expand(self) -> bool:
        """Tells whether latent attention may take its expanded form."""
        return self._b.target.tuned and not self._sparse

    def absorbed(self, value: Value) -> Value:
        """Returns the rows of `value` that take the absorbed form. It must be the same in all layers."""
        if value.name not in self._absorbed:
            b, rows = self._b, self._b.read("absorbed_rows")
            with b.prologue():
                picked = b.take_rows(value, rows) if len(value.shape) > 1 else b.apply("pick_integers", value, rows)
            self._absorbed[value.name] = picked
        return self._absorbed[value.name]

    def scan(self, part: str, kernel: str, *operands: Operand) -> Value:
        """Calls a kernel that carries one part of the current layer's recurrent state through the step's tokens."""
        b = self._b
        with b.prologue():
            offset = b.convert(self._state_offsets[b.layer_index, part], INDEX)
        batch = b.read("state_slots"), b.read("sequence_starts")
        states, result = b.call(kernel, b.read("states"), offset, *batch, *operands)
        b.write("states", states)
        return result

    def add_experts(self, residual: Residual, x: Value, routes: Routes, compute: Callable[[], Value]) -> Residual:
        """Adds the routed experts' results for `x` to the residual. `compute` emits them, if they run here."""
        return residual._replace(routed=(compute(), routes))

    def after_mixer(self, residual: Residual, mixed: Value) -> tuple[Residual, Value]:
        """After the last mixer, keeps only the rows whose logits are wanted."""
        if not self.is_last_mixer or self.gives_hidden_states:
            return residual, mixed
        self._has_dropped_rows = True
        kept: dict[str, Any] = {name: getattr(residual, name) for name in ("value", "stream_weights", "next_mix")}
        kept = {name: rows and self._wanted_rows(rows) for name, rows in kept.items()}
        return residual._replace(**kept), self._wanted_rows(mixed)

    def after_layers(self, hidden_states: Value) -> Value:
        """Returns the rows whose logits are wanted."""
        return hidden_states if self._has_dropped_rows else self._wanted_rows(hidden_states)

    def _wanted_rows(self, rows: Value) -> Value:
        return self._b.take_rows(rows, self._b.read("logits_indices"))


class AbsorbedStep(Step):
    """The entry point `absorbed_step`, in which all tokens take latent attention's absorbed form.

    It saves the phases that `step` spends on sorting the tokens by form.
    """

    name = "absorbed_step"

    @property
    def can_expand(self) -> bool:
        return False


class DraftStep(AbsorbedStep):
    """The entry point `draft`, in which the draft head takes one token of each sequence, and predicts the next."""

    name = "draft"
    takes_images = False

    def after_mixer(self, residual: Residual, mixed: Value) -> tuple[Residual, Value]:
        return residual, mixed


class DraftStoreStep(DraftStep):
    """The entry point `draft_store`, which only adds a step's tokens to the draft head's cache."""

    name = "draft_store"


class StagedStep(Step):
    """The entry points `stage_0`, `stage_1` and so on, between which an `ExpertGroup` runs the routed experts."""

    takes_images = False

    def begin(self) -> None:
        self._angles.clear()
        self.selected = None
        self._b.begin(f"stage_{len(self._b.entry_points)}", self._sizes.types())

    def add_experts(self, residual: Residual, x: Value, routes: Routes, compute: Callable[[], Value]) -> Residual:
        b = self._b
        outputs = {"next_residual": b.add(residual), "expert_input": x, "expert_ids": routes.ids}
        optional = {"selected": self.selected, "stream_weights": residual.stream_weights}
        for name, value in (outputs | {"expert_weights": routes.weights} | optional).items():
            if value:
                b.write(name, value)
        self.end()
        self.begin()
        weights = residual.stream_weights and b.read("stream_weights")
        return Residual(b.read("residual"), residual.multiplier, weights, dense=b.read("expert_output"))

    def after_mixer(self, residual: Residual, mixed: Value) -> tuple[Residual, Value]:
        return residual, mixed  # All stages hand over the same buffers, so every row goes on to the end.


def _mrope_axes(sections: tuple[int, ...], pairs: int, *, is_pooled: bool) -> list[int]:
    """Returns the column of `rope_positions` for each pair. Time, rows and columns take turns while they last."""
    count = len(sections)
    axes = [pair % count if pair < count * sections[pair % count] else 0 for pair in range(pairs)]
    return [count + axis for axis in axes] if is_pooled else axes
