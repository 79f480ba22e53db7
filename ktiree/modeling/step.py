"""How the forward pass meets its caller: the KV cache, the recurrent state, and its entry points."""

import itertools

from ktiree.kvcache.states import MAX_SLOTS
from ktiree.modeling.arguments import argument_types, decode_shapes, group_argument
from ktiree.modeling.builder import Operand
from ktiree.modeling.matmuls import only_encoded
from ktiree.modeling.mixer_specs import CacheShape, GatedDeltaNet, Rope
from ktiree.modeling.mlir import INDEX, Value, tensor
from ktiree.modeling.operators import Heads, ModelBuilder, Routes, Update
from ktiree.modeling.spec import Mlp, ModelSpec
from ktiree.tables.layouts import PADDING


class Step:
    """The entry point `step`, which takes a packed batch of any size."""

    _is_one_token = False

    def __init__(self, builder: ModelBuilder, model: ModelSpec, *, sparse: bool) -> None:
        self._b, self._model, self._sparse = builder, model, sparse
        self._angles: dict[tuple[Rope, int, int], list[Value]] = {}
        self._selected: Value | None = None
        self._groups = model.cache_groups
        parts = model.state_parts
        self._offsets = dict(zip(parts, itertools.accumulate(parts.values(), initial=0), strict=False))

    def begin(self) -> None:
        self._b.begin("step", argument_types(self._model))

    def end(self) -> None:
        self._b.end(takes_scratch=True, takes_fences=False, awake="awake_workers" if self._b.target.tuned else None)

    def angles(self, rope: Rope, channels: int, pool: int = 1) -> list[Value]:
        """The cosines and sines for heads of so many channels, at the first position of each token's `pool`."""
        b, key = self._b, (rope, channels, pool)
        if rope.turns and key not in self._angles:  # Layers with equal RoPE share them.
            turns = [*rope.turns, *[0.0] * (channels // 2 - len(rope.turns))]  # The other pairs stand still.
            with b.prologue():
                frequencies = b.constant(turns, tensor("f64", len(turns)))
                positions = b.read("positions")
                starts = b.apply("group_starts", positions, pool) if pool > 1 else positions
                angles = b.call("rope_angles", starts, frequencies, rope.gain)
                self._angles[key] = [b.with_shape(each, *positions.shape, len(turns)) for each in angles]
        return self._angles.get(key, [])

    def store(self, layer: int, keys: Heads, values: Value) -> None:
        """Puts a layer's new keys and values in the cache."""
        b = self._b
        if self._shape(layer, "tokens").pool:
            self.store_entries(layer, "tokens", b.finished(keys), values)
        elif keys.angles and b.can_fuse(keys):
            self._store(layer, "rotate_and_store", keys.values, values, b.finishing(keys))
        else:
            self._store(layer, "store", b.finished(keys), values, {})

    def store_latents(self, layer: int, latents: Heads, rotary_key: Heads | None) -> None:
        """The same for keys that consist of these two, and values that are the latents."""
        b = self._b
        if rotary_key and b.can_fuse(latents, rotary_key) and not self._shape(layer, "tokens").pool:
            self._store(layer, "store_latents", latents.values, rotary_key.values, b.finishing(latents, rotary_key))
        else:
            values = b.finished(latents)
            keys = b.apply("join_channels", values, b.finished(rotary_key)) if rotary_key else values
            self.store(layer, Heads(keys, self._shape(layer, "tokens").key_dim), values)

    def store_entries(self, layer: int, use: str, keys: Value, values: Value | None = None) -> None:
        """Keeps the rows of the tokens that end a group."""
        shape = self._shape(layer, use)
        has_values = values is not None and not shape.values_in_keys
        entries: dict[str, Operand] = {"keys": keys, "values": values or keys, "has_values": has_values}
        pages = self._b.apply("store_entries", **entries, pool=shape.pool, **self._paging(layer, use))
        self._b.write(self._argument("pages", layer, use), pages)

    def pool(self, layer: int, use: str, x: Value, gates: Value, biases: Value) -> Value:
        """Each token's group so far as one row, by a softmax of `gates` and `biases`. Rows twice as wide overlap."""
        shape = self._shape(layer, use)
        kernel = "pool" if x.shape[1] == shape.key_dim else "pool_with_overlap"
        pooled = self.recur(layer, use, kernel, x, gates, biases, self._b.read("positions"), shape.pool)
        return self._b.with_shape(pooled, None, shape.key_dim)

    def select(self, layer: int, queries: Value, weights: Value) -> None:
        """Has an indexer choose what this layer attends to, and those after it that have none."""
        assert self._model.indexer
        counts = {"pool": self._shape(layer, "index").pool, "most": self._model.indexer.top_k}
        self._selected = self._b.apply("select_entries", queries, weights, **counts, **self._paging(layer, "index"))

    def attend(
        self, layer: int, queries: Value, scale: float, *, sinks: Value | None = None, reader: str | None = None
    ) -> Value:
        """Has each query attend to its own sequence. Gives rows that hold all heads."""
        b, shape = self._b, self._shape(layer, "tokens")
        paging = self._readable(layer, "tokens") | {"scale": scale, "V": shape.value_dim}
        softmax: dict[str, Operand] = {"window": shape.window} | ({"sinks": sinks} if sinks else {})
        if self._sparse:
            search = {name: b.read(name) for name in ("spans", "initial", "kept")}
            search |= {name: b.read(self._argument(name, layer, "tokens")) for name in ("anchors", "streams")}
            chosen = b.apply("select", queries, paging["layer"], paging["tables"], **search)
            softmax |= {"chosen": chosen, "reach": b.read("reach")}
        else:
            softmax |= self._all_pages(paging)
        if shape.value_dim % PADDING == 0 and (words := b.words_for(reader)):
            rows, lse = b.call("attend_and_encode", queries, encoded_width=words, **paging, **softmax)
            rows = only_encoded(rows, words)
        else:
            heads, lse = b.call("attend", queries, **paging, **softmax)
            heads = b.with_shape(heads, None, shape.query_heads, shape.value_dim)
            rows = b.with_shape(b.apply("join_heads", heads), None, shape.query_heads * shape.value_dim)
        if self._sparse:
            importance = self._argument("importance", layer, "tokens")
            b.write(importance, b.apply("receive", b.read(importance), queries, lse, most=b.read("raters"), **paging))
        return rows

    def attend_apart(self, layer: int, use: str, queries: Value, scale: float) -> list[Value]:
        """For a softmax that spans several caches: the heads by one of them, and their log-sum-exp."""
        shape, paging = self._shape(layer, use), self._readable(layer, use)
        paging |= {"scale": scale, "V": shape.value_dim, "window": shape.window}
        return self._b.call("attend", queries, **paging, **self._all_pages(paging))

    def recur(self, layer: int, part: str, kernel: str, *operands: Operand) -> Value:
        """Calls a kernel that takes a part of a layer's recurrent state through the step's tokens."""
        b = self._b
        with b.prologue():
            offset = b.convert(self._offsets[layer, part], INDEX)
        states, result = b.call(kernel, b.read("states"), offset, b.read("slots"), b.read("starts"), *operands)
        b.write("states", states)
        return result

    def experts(self, residual: Value, update: Update, x: Value, spec: Mlp, routes: Routes) -> tuple[Value, Update]:
        """The residual as it is from here on, and its update with the routed experts' results for `x`."""
        slots = self._b.expert_outputs(x, spec, routes, is_one_token=self._is_one_token)
        return residual, update._replace(routed=(slots, routes))

    def after_mixer(self, layer: int, rows: Value) -> Value:
        """After the last mixer, only the rows whose logits are wanted go on."""
        return self._picked(rows) if layer == len(self._model.layers) - 1 else rows

    def after_layers(self, x: Value) -> Value:
        return x

    def _bits(self) -> Operand:
        return self._b.read("bits")

    def _picked(self, rows: Value) -> Value:
        return self._b.pick_rows(rows, self._b.read("picks"))

    def _all_pages(self, paging: dict[str, Operand]) -> dict[str, Operand]:
        assert isinstance(paging["tables"], Value)
        # The last entry stands for all pages after it. Zeros would do, but be filled in anew for each layer.
        return {"chosen": self._b.constant([0, 1], tensor("i64", 1, 1, 2)), "reach": self._b.size(paging["tables"], 1)}

    def _readable(self, layer: int, use: str) -> dict[str, Operand]:
        """The paging that attention takes. Entries are first gathered: those that each token has selected, or all."""
        b, shape, paging = self._b, self._shape(layer, use), self._paging(layer, use)
        if not shape.pool:
            return paging
        source = {name: operand for name, operand in paging.items() if name != "bits"}
        source |= {"pool": shape.pool, "D": shape.key_dim, "V": 0 if shape.values_in_keys else shape.value_dim}
        mixer = self._model.layers[layer].mixer
        assert not isinstance(mixer, GatedDeltaNet)
        if indexer := mixer.indexer:
            selected = self._selected or b.read("selected")  # An earlier stage has left it there.
            gathered = b.call("gather_selected", selected, indexer.top_k, indexer.span // shape.pool, **source)
        else:
            gathered = b.call("gather_all", b.read("starts"), **source)
        return paging | dict(zip(("pages", "sequences", "positions", "tables"), gathered, strict=True)) | {"layer": 0}

    def _store(self, layer: int, kernel: str, keys: Value, values: Value, finishing: dict[str, Operand]) -> None:
        paging = self._paging(layer, "tokens")
        pages = self._b.apply(kernel, keys=keys, values=values, are_codes=False, **paging, **finishing)
        self._b.write(self._argument("pages", layer, "tokens"), pages)

    def _paging(self, layer: int, use: str) -> dict[str, Operand]:
        """The operands by which kernels find a layer's tokens in one of its caches."""
        b = self._b
        with b.prologue():  # Outside the layer's code, which equal layers can then share.
            place = b.convert(self._groups[self._shape(layer, use)].index(layer), INDEX)
        operands: dict[str, Operand] = {name: b.read(self._argument(name, layer, use)) for name in ("pages", "tables")}
        operands |= {name: b.read(name) for name in ("sequences", "positions")}
        return operands | {"layer": place, "bits": self._bits()}

    def _argument(self, name: str, layer: int, use: str) -> str:
        return group_argument(name, list(self._groups).index(self._shape(layer, use)))

    def _shape(self, layer: int, use: str) -> CacheShape:
        return self._model.layers[layer].mixer.caches[use]


class DecodeStep(Step):
    """The entry point `decode`: one token, in an f16 cache. With every size fixed, IREE records it only once."""

    _is_one_token = True

    def begin(self) -> None:
        types = argument_types(self._model) | self._b.on_disk_types()
        types |= dict.fromkeys(("tokens", "sequences", "positions"), tensor("i64", 1))
        types["logits"] = tensor("f32", 1, self._model.vocabulary)
        for group, (pages, tables) in enumerate(decode_shapes(self._model)):
            types[group_argument("tables", group)] = tensor("i64", *tables)
            types[group_argument("pages", group)] = tensor("i16", *pages)
        types |= {"states": tensor("f32", MAX_SLOTS, self._model.state_floats), "slots": tensor("i64", 1, 2)}
        types["starts"] = tensor("i64", 2)
        self._b.begin("decode", types)

    def end(self) -> None:
        # The size of scratch memory would be a dynamic one.
        self._b.end(takes_scratch=False, takes_fences=False, awake="all_workers")

    def after_mixer(self, layer: int, rows: Value) -> Value:
        return rows

    def _bits(self) -> Operand:
        return 16

    def _paging(self, layer: int, use: str) -> dict[str, Operand]:
        b, paging = self._b, super()._paging(layer, use)
        tables = b.read(self._argument("tables", layer, use))
        with b.prologue():
            own = b.with_shape(b.apply("table_row", tables, paging["layer"]), 1, tables.shape[1])
        return paging | {"tables": own, "layer": 0}


class StagedStep(Step):
    """The entry points `stage_0`, `stage_1` and so on. Shards or other hosts run the routed experts between them."""

    def begin(self) -> None:
        self._angles.clear()
        self._selected = None
        self._b.begin(f"stage_{len(self._b.entry_points)}", argument_types(self._model))

    def end(self) -> None:
        self._b.end(takes_scratch=True, takes_fences=True)

    def experts(self, residual: Value, update: Update, x: Value, spec: Mlp, routes: Routes) -> tuple[Value, Update]:
        b = self._b
        b.write("next_residual", b.add(residual, update))
        b.write("expert_input", x)
        b.write("expert_ids", routes.ids)
        b.write("expert_weights", routes.weights)
        if self._selected:
            b.write("selected", self._selected)
        if update.shares:
            b.write("shares", update.shares)
        self.end()
        self.begin()
        shares = b.read("shares") if update.shares else None
        return b.read("residual"), Update(update.multiplier, shares, parts=b.read("partial_sums"))

    def after_mixer(self, layer: int, rows: Value) -> Value:
        return rows  # All stages hand over the same buffers, so every row goes on to the end.

    def after_layers(self, x: Value) -> Value:
        return self._picked(x)
