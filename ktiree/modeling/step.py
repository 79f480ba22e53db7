"""How the forward pass meets its caller: its arguments, the KV cache, and the entry points that it is cut into."""

from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.pages import PageFormat
from ktiree.layouts import BLOCK_TOKENS
from ktiree.modeling.builder import Operand
from ktiree.modeling.mlir import INDEX, Type, Value, tensor
from ktiree.modeling.operators import ModelBuilder, Routes
from ktiree.modeling.spec import ModelSpec, Rope


def group_argument(name: str, group: int) -> str:
    """The name of an argument of which each cache group has its own."""
    return f"{name}_{group}" if group else name


def default_page_shapes(model: ModelSpec) -> list[tuple[int, ...]]:
    """The shape of each cache group's pages in an f16 cache of the model's whole context."""
    blocks = blocks_for(model.max_positions)
    return [
        (len(layers), blocks, shape.kv_heads, PageFormat("f16", shape.key_dim, shape.value_dim).size)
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
        self._b.end(takes_scratch=True, takes_fences=False)

    def rope(self, x: Value, rope: Rope, channels: int) -> Value:
        """Rotates heads of so many channels by their tokens' positions. Layers with equal RoPE share the angles."""
        b = self._b
        if (rope, channels) not in self._angles:
            turns = [*rope.turns, *[0.0] * (channels // 2 - len(rope.turns))]  # The other pairs stand still.
            with b.prologue():
                frequencies = b.constant(turns, tensor("f64", len(turns)))
                positions = b.read("positions")
                angles = b.call("rope_angles", positions, frequencies, rope.gain)
                self._angles[rope, channels] = [b.with_shape(each, *positions.shape, len(turns)) for each in angles]
        return b.apply("rope", x, *self._angles[rope, channels])

    def attend(self, layer: int, queries: Value, keys: Value, values: Value, scale: float) -> Value:
        """Stores a layer's new keys and values in the cache, and has each query attend to its own sequence."""
        b, shape = self._b, self._model.layers[layer].mixer.cache_shape
        group, place = self._places[layer]
        pages, importance = group_argument("pages", group), group_argument("importance", group)
        with b.prologue():  # Outside the layer's code, which equal layers can then share.
            index = b.convert(place, INDEX)
        tables = b.read(group_argument("tables", group))
        paging: dict[str, Operand] = {name: b.read(name) for name in ("sequences", "positions")}
        paging |= {"tables": tables, "layer": index, "bits": self._bits()}

        b.write(pages, b.apply("store", b.read(pages), keys=keys, values=values, are_codes=False, **paging))
        paging |= {"pages": b.read(pages), "scale": scale, "V": shape.value_dim}
        if self._sparse:
            search = {name: b.read(name) for name in ("spans", "initial", "kept")}
            search |= {name: b.read(group_argument(name, group)) for name in ("anchors", "streams")}
            chosen, reach = b.apply("select", queries, index, tables, **search), b.read("reach")
        else:
            # The last entry stands for all pages after it. Zeros would do, but be filled in anew for each layer.
            chosen, reach = b.constant([0, 1], tensor("i64", 1, 1, 2)), b.size(tables, 1)
        heads, lse = b.call("attend", queries, chosen=chosen, reach=reach, **paging)
        if self._sparse:
            b.write(importance, b.apply("receive", b.read(importance), queries, lse, most=b.read("raters"), **paging))
        return b.with_shape(heads, None, shape.query_heads, shape.value_dim)

    def experts(self, residual: Value, x: Value, routes: Routes) -> tuple[Value, Value]:
        """The residual as it is from here on, and the routed experts' sum for `x`."""
        return residual, self._b.mlp(x, routes=routes)

    def after_mixer(self, layer: int, *rows: Value) -> list[Value]:
        """After the last mixer, only the rows whose logits are wanted go on."""
        return [self._picked(each) if layer == len(self._model.layers) - 1 else each for each in rows]

    def after_layers(self, x: Value) -> Value:
        return x

    def _bits(self) -> Operand:
        return self._b.read("bits")

    def _picked(self, rows: Value) -> Value:
        return self._b.with_shape(self._b.apply("pick_rows", rows, self._b.read("picks")), None, rows.shape[1])


class DecodeStep(Step):
    """The entry point `decode`: one token, in the default cache. With every size fixed, IREE records it only once."""

    def begin(self) -> None:
        types = argument_types(self._model)
        types |= dict.fromkeys(("tokens", "sequences", "positions"), tensor("i64", 1))
        types["logits"] = tensor("f32", 1, self._model.vocabulary)
        for group, shape in enumerate(default_page_shapes(self._model)):
            types[group_argument("tables", group)] = tensor("i64", 1, shape[1])
            types[group_argument("pages", group)] = tensor("i16", *shape)
        self._b.begin("decode", types)

    def end(self) -> None:
        self._b.end(takes_scratch=False, takes_fences=False)  # The size of scratch memory would be a dynamic one.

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

    def experts(self, residual: Value, x: Value, routes: Routes) -> tuple[Value, Value]:
        b = self._b
        b.write("next_residual", residual)
        b.write("expert_input", x)
        b.write("expert_ids", routes.ids)
        b.write("expert_weights", routes.weights)
        self.end()
        self.begin()
        residual = b.read("residual")
        return residual, b.apply("merge", b.read("partial_sums"), b.size(residual, 0), self._model.hidden)

    def after_mixer(self, layer: int, *rows: Value) -> list[Value]:
        return list(rows)  # All stages hand over the same buffers, so every row goes on to the end.

    def after_layers(self, x: Value) -> Value:
        return self._picked(x)
