"""How the forward pass meets its caller: its arguments, the KV cache, and the entry points that it is cut into."""

import dataclasses

from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.pages import PageFormat
from ktiree.layouts import BLOCK_TOKENS, PADDING
from ktiree.modeling.builder import Operand
from ktiree.modeling.matmuls import only_encoded
from ktiree.modeling.mlir import INDEX, Type, Value, tensor
from ktiree.modeling.operators import Heads, ModelBuilder, Routes, Update
from ktiree.modeling.spec import CacheShape, Mlp, ModelSpec, Rope


def group_argument(name: str, group: int) -> str:
    """The name of an argument of which each cache group has its own."""
    return f"{name}_{group}" if group else name


def page_format(shape: CacheShape, dtype: str, *, repeats_latents: bool = False) -> PageFormat:
    """Older modules need pages that hold the latents again, as values."""
    format = PageFormat(dtype, shape.key_dim, shape.value_dim)
    is_shared = shape.values_in_keys and format.value_width <= shape.key_dim and not repeats_latents
    return dataclasses.replace(format, values_in_keys=is_shared)


def default_page_shapes(model: ModelSpec) -> list[tuple[int, ...]]:
    """The shape of each cache group's pages in an f16 cache of the model's whole context."""
    blocks = blocks_for(model.max_positions)
    return [
        (len(layers), blocks, shape.kv_heads, page_format(shape, "f16").size)
        for shape, layers in model.cache_groups.items()
    ]


def argument_types(model: ModelSpec) -> dict[str, Type]:
    """Every argument that an entry point may have, in their order. docs/bundles.md explains them."""
    per_token, rows = tensor("i64", None), tensor("f32", None, None)
    pages = [tensor("i16", len(layers), None, shape.kv_heads, None) for shape, layers in model.cache_groups.items()]

    def by_group(name: str, type: Type) -> dict[str, Type]:
        return {group_argument(name, group): type for group in range(len(pages))}

    return {
        "tokens": per_token,
        "residual": tensor("f32", None, model.hidden),
        "partial_sums": tensor("f32", None, None, None),
        "sequences": per_token,
        "positions": per_token,
        **by_group("tables", tensor("i64", None, None)),
        "picks": per_token,
        **{group_argument("pages", group): type for group, type in enumerate(pages)},
        "bits": INDEX,
        "logits": tensor("f32", None, model.vocabulary),
        # What a stage leaves for the routed experts, and for the next stage
        "next_residual": rows,
        "expert_input": rows,
        "expert_ids": tensor("i64", None, None),
        "expert_weights": rows,
        # Sparse attention
        **by_group("anchors", tensor("f16", None, None, None, None, None)),
        "spans": tensor("i64", None, 3),
        **by_group("streams", INDEX),
        **dict.fromkeys(("initial", "kept", "reach", "raters"), INDEX),
        **by_group("importance", tensor("f32", None, None, None, BLOCK_TOKENS)),
    }


class Step:
    """The entry point `step`, which takes a packed batch of any size."""

    _is_one_token = False

    def __init__(self, builder: ModelBuilder, model: ModelSpec, *, sparse: bool) -> None:
        self._b, self._model, self._sparse = builder, model, sparse
        self._angles: dict[tuple[Rope, int], list[Value]] = {}
        self._places = {
            layer: (group, place)
            for group, layers in enumerate(model.cache_groups.values())
            for place, layer in enumerate(layers)
        }

    def begin(self) -> None:
        self._b.begin("step", argument_types(self._model))

    def end(self) -> None:
        self._b.end(takes_scratch=True, takes_fences=False, awake="awake_workers" if self._b.target.tuned else None)

    def angles(self, rope: Rope, channels: int) -> list[Value]:
        """The cosines and sines for heads of so many channels. Layers with equal RoPE share them."""
        b = self._b
        if (rope, channels) not in self._angles:
            turns = [*rope.turns, *[0.0] * (channels // 2 - len(rope.turns))]  # The other pairs stand still.
            with b.prologue():
                frequencies = b.constant(turns, tensor("f64", len(turns)))
                positions = b.read("positions")
                angles = b.call("rope_angles", positions, frequencies, rope.gain)
                self._angles[rope, channels] = [b.with_shape(each, *positions.shape, len(turns)) for each in angles]
        return self._angles[rope, channels]

    def store(self, layer: int, keys: Heads, values: Heads) -> None:
        """Puts a layer's new keys and values in the cache."""
        b = self._b
        if b.can_fuse(keys):
            self._store(layer, "rotate_and_store", keys.values, values.values, b.finishing(keys))
        else:
            self._store(layer, "store", b.finished(keys), values.values, {})

    def store_latents(self, layer: int, latents: Heads, rotary_key: Heads) -> None:
        """The same for keys that consist of these two, and values that are the latents."""
        b = self._b
        if b.can_fuse(latents, rotary_key):
            self._store(layer, "store_latents", latents.values, rotary_key.values, b.finishing(latents, rotary_key))
        else:
            values = b.finished(latents)
            self._store(layer, "store", b.apply("join_channels", values, b.finished(rotary_key)), values, {})

    def attend(self, layer: int, queries: Value, scale: float, *, reader: str) -> Value:
        """Has each query attend to its own sequence. Gives rows that hold all heads."""
        b, shape, paging = self._b, self._model.layers[layer].mixer.cache_shape, self._paging(layer)
        group, _ = self._places[layer]
        paging |= {"scale": scale, "V": shape.value_dim}
        if self._sparse:
            search = {name: b.read(name) for name in ("spans", "initial", "kept")}
            search |= {name: b.read(group_argument(name, group)) for name in ("anchors", "streams")}
            chosen, reach = b.apply("select", queries, paging["layer"], paging["tables"], **search), b.read("reach")
        else:
            # The last entry stands for all pages after it. Zeros would do, but be filled in anew for each layer.
            chosen = b.constant([0, 1], tensor("i64", 1, 1, 2))
            reach = b.size(b.read(group_argument("tables", group)), 1)
        if shape.value_dim % PADDING == 0 and (words := b.words_for(reader)):
            rows, lse = b.call("attend_and_encode", queries, chosen=chosen, reach=reach, encoded_width=words, **paging)
            rows = only_encoded(rows, words)
        else:
            heads, lse = b.call("attend", queries, chosen=chosen, reach=reach, **paging)
            heads = b.with_shape(heads, None, shape.query_heads, shape.value_dim)
            rows = b.with_shape(b.apply("join_heads", heads), None, shape.query_heads * shape.value_dim)
        if self._sparse:
            importance = group_argument("importance", group)
            b.write(importance, b.apply("receive", b.read(importance), queries, lse, most=b.read("raters"), **paging))
        return rows

    def experts(self, residual: Value, update: Update, x: Value, spec: Mlp, routes: Routes) -> tuple[Value, Update]:
        """The residual as it is from here on, and its update with the routed experts' results for `x`."""
        slots = self._b.expert_outputs(x, spec, routes, is_one_token=self._is_one_token)
        return residual, update._replace(routed=(slots, routes))

    def after_mixer(self, layer: int, *rows: Value) -> list[Value]:
        """After the last mixer, only the rows whose logits are wanted go on."""
        return [self._picked(each) if layer == len(self._model.layers) - 1 else each for each in rows]

    def after_layers(self, x: Value) -> Value:
        return x

    def _bits(self) -> Operand:
        return self._b.read("bits")

    def _picked(self, rows: Value) -> Value:
        return self._b.pick_rows(rows, self._b.read("picks"))

    def _store(self, layer: int, kernel: str, keys: Value, values: Value, finishing: dict[str, Operand]) -> None:
        pages = self._b.apply(kernel, keys=keys, values=values, are_codes=False, **self._paging(layer), **finishing)
        self._b.write(group_argument("pages", self._places[layer][0]), pages)

    def _paging(self, layer: int) -> dict[str, Operand]:
        """The operands by which kernels find a layer's tokens in the cache."""
        b, (group, place) = self._b, self._places[layer]
        with b.prologue():  # Outside the layer's code, which equal layers can then share.
            operands: dict[str, Operand] = {"layer": b.convert(place, INDEX)}
        operands |= {name: b.read(group_argument(name, group)) for name in ("pages", "tables")}
        return operands | {"sequences": b.read("sequences"), "positions": b.read("positions"), "bits": self._bits()}


class DecodeStep(Step):
    """The entry point `decode`: one token, in the default cache. With every size fixed, IREE records it only once."""

    _is_one_token = True

    def begin(self) -> None:
        types = argument_types(self._model)
        types |= dict.fromkeys(("tokens", "sequences", "positions"), tensor("i64", 1))
        types["logits"] = tensor("f32", 1, self._model.vocabulary)
        for group, shape in enumerate(default_page_shapes(self._model)):
            types[group_argument("tables", group)] = tensor("i64", 1, shape[1])
            types[group_argument("pages", group)] = tensor("i16", *shape)
        self._b.begin("decode", types)

    def end(self) -> None:
        # The size of scratch memory would be a dynamic one.
        self._b.end(takes_scratch=False, takes_fences=False, awake="all_workers")

    def after_mixer(self, layer: int, *rows: Value) -> list[Value]:
        return list(rows)

    def _bits(self) -> Operand:
        return 16


class StagedStep(Step):
    """The entry points `stage_0`, `stage_1` and so on. Shards or other hosts run the routed experts between them."""

    def begin(self) -> None:
        self._angles.clear()
        self._b.begin(f"stage_{len(self._b.entry_points)}", argument_types(self._model))

    def end(self) -> None:
        self._b.end(takes_scratch=True, takes_fences=True)

    def experts(self, residual: Value, update: Update, x: Value, spec: Mlp, routes: Routes) -> tuple[Value, Update]:
        b = self._b
        b.write("next_residual", b.add(residual, update))
        b.write("expert_input", x)
        b.write("expert_ids", routes.ids)
        b.write("expert_weights", routes.weights)
        self.end()
        self.begin()
        return b.read("residual"), Update(update.multiplier, parts=b.read("partial_sums"))

    def after_mixer(self, layer: int, *rows: Value) -> list[Value]:
        return list(rows)  # All stages hand over the same buffers, so every row goes on to the end.

    def after_layers(self, x: Value) -> Value:
        return self._picked(x)
