"""How the forward pass meets its caller: the KV cache, the recurrent state, and its entry points."""

from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.states import slots_for
from ktiree.layouts import PADDING
from ktiree.modeling.arguments import argument_types, default_page_shapes, group_argument
from ktiree.modeling.builder import Operand
from ktiree.modeling.matmuls import only_encoded
from ktiree.modeling.mlir import INDEX, Value, tensor
from ktiree.modeling.operators import Heads, ModelBuilder, Routes, Update
from ktiree.modeling.spec import GatedDeltaNet, LatentAttention, Mlp, ModelSpec, Rope


class Step:
    """The entry point `step`, which takes a packed batch of any size."""

    _is_one_token = False

    def __init__(self, builder: ModelBuilder, model: ModelSpec, *, sparse: bool) -> None:
        self._b, self._model, self._sparse = builder, model, sparse
        self._angles: dict[tuple[Rope, int], list[Value]] = {}
        self._selected: Value | None = None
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

    def store(self, layer: int, keys: Heads, values: Value) -> None:
        """Puts a layer's new keys and values in the cache."""
        b = self._b
        if keys.angles and b.can_fuse(keys):
            self._store(layer, "rotate_and_store", keys.values, values, b.finishing(keys))
        else:
            self._store(layer, "store", b.finished(keys), values, {})

    def store_latents(self, layer: int, latents: Heads, rotary_key: Heads) -> None:
        """The same for keys that consist of these two, and values that are the latents."""
        b = self._b
        if b.can_fuse(latents, rotary_key):
            self._store(layer, "store_latents", latents.values, rotary_key.values, b.finishing(latents, rotary_key))
        else:
            values = b.finished(latents)
            self._store(layer, "store", b.apply("join_channels", values, b.finished(rotary_key)), values, {})

    def select(self, layer: int, queries: Value, weights: Value, count: int) -> None:
        """Has an indexer choose the tokens that this layer attends to, and those after it that have none."""
        self._selected = self._b.apply("select_tokens", queries, weights, most=count, **self._paging(layer))

    def attend(
        self, layer: int, queries: Value, scale: float, *, sinks: Value | None = None, reader: str | None = None
    ) -> Value:
        """Has each query attend to its own sequence. Gives rows that hold all heads."""
        b, mixer, paging = self._b, self._model.layers[layer].mixer, self._paging(layer)
        assert not isinstance(mixer, GatedDeltaNet)
        shape, (group, _) = mixer.cache_shape, self._places[layer]
        if isinstance(mixer, LatentAttention) and mixer.indexer:
            shape = shape._replace(value_dim=mixer.latent_rank)
            paging = self._gathered(paging, mixer.indexer.top_k, mixer.key_dim)
        paging |= {"scale": scale, "V": shape.value_dim}
        softmax: dict[str, Operand] = {"window": shape.window} | ({"sinks": sinks} if sinks else {})
        if self._sparse:
            search = {name: b.read(name) for name in ("spans", "initial", "kept")}
            search |= {name: b.read(group_argument(name, group)) for name in ("anchors", "streams")}
            chosen, reach = b.apply("select", queries, paging["layer"], paging["tables"], **search), b.read("reach")
        else:
            # The last entry stands for all pages after it. Zeros would do, but be filled in anew for each layer.
            chosen = b.constant([0, 1], tensor("i64", 1, 1, 2))
            assert isinstance(paging["tables"], Value)
            reach = b.size(paging["tables"], 1)
        if shape.value_dim % PADDING == 0 and (words := b.words_for(reader)):
            rows, lse = b.call(
                "attend_and_encode", queries, chosen=chosen, reach=reach, encoded_width=words, **paging, **softmax
            )
            rows = only_encoded(rows, words)
        else:
            heads, lse = b.call("attend", queries, chosen=chosen, reach=reach, **paging, **softmax)
            heads = b.with_shape(heads, None, shape.query_heads, shape.value_dim)
            rows = b.with_shape(b.apply("join_heads", heads), None, shape.query_heads * shape.value_dim)
        if self._sparse:
            importance = group_argument("importance", group)
            b.write(importance, b.apply("receive", b.read(importance), queries, lse, most=b.read("raters"), **paging))
        return rows

    def recur(self, layer: int, kernel: str, *operands: Operand) -> Value:
        """Calls a kernel that takes a layer's recurrent state through the step's tokens."""
        b = self._b
        with b.prologue():
            place = b.convert(self._model.recurrent_layers.index(layer), INDEX)
        states, result = b.call(kernel, b.read("states"), place, b.read("slots"), b.read("starts"), *operands)
        b.write("states", states)
        return result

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

    def _gathered(self, paging: dict[str, Operand], count: int, channels: int) -> dict[str, Operand]:
        """The paging of a cache that holds only what each token has selected."""
        source = {name: operand for name, operand in paging.items() if name != "bits"}
        selected = self._selected or self._b.read("selected")  # An earlier stage has left it there.
        gathered = self._b.call("gather_latents", selected, most=count, depth=channels, **source)
        return paging | dict(zip(("pages", "sequences", "positions", "tables"), gathered, strict=True)) | {"layer": 0}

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
        slots = slots_for(blocks_for(self._model.max_positions))
        types |= {"states": tensor("f32", slots, *self._model.state_shape), "slots": tensor("i64", 1, 2)}
        types["starts"] = tensor("i64", 2)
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
        self.end()
        self.begin()
        return b.read("residual"), Update(update.multiplier, parts=b.read("partial_sums"))

    def after_mixer(self, layer: int, *rows: Value) -> list[Value]:
        return list(rows)  # All stages hand over the same buffers, so every row goes on to the end.

    def after_layers(self, x: Value) -> Value:
        return self._picked(x)
