"""Emits the calls that write to one layer's KV cache, and that attend to it."""

from typing import NamedTuple

from ktiree.modeling.arguments import CacheShape, group_argument
from ktiree.modeling.builder import Operand
from ktiree.modeling.matmuls import only_quantized
from ktiree.modeling.mlir import Value, tensor
from ktiree.modeling.operators import Heads, ModelBuilder
from ktiree.tables.layouts import PADDING

Operands = dict[str, Operand]


class Selected(NamedTuple):
    """The indices of the keys that an indexer chose for each token. A key stands for `pool_size` tokens."""

    indices: Value
    pool_size: int


class SelectedPages(NamedTuple):
    """A list of pages for each token and KV head. Its last item stands for all later pages, up to `reach` in all."""

    lists: Value
    reach: int


Selection = Selected | SelectedPages


class LayerCache:
    """A layer's part of a cache group. `addressing` has the operands by which kernels find its tokens there."""

    def __init__(
        self,
        b: ModelBuilder,
        shape: CacheShape,
        group: int,
        addressing: Operands,
        workers: Operand,
        *,
        sparse: bool,
        max_lookahead: int = 0,
    ) -> None:
        self._b, self._shape, self._group, self._addressing, self._sparse = b, shape, group, addressing, sparse
        self.workers, self._max_lookahead = workers, max_lookahead

    def for_tokens(self, sequences: Value, positions: Value) -> "LayerCache":
        """Returns the same cache for only some of the step's tokens."""
        addressing = self._addressing | {"sequences": sequences, "positions": positions}
        return LayerCache(self._b, self._shape, self._group, addressing, self.workers, sparse=self._sparse)

    @property
    def operands(self) -> Operands:
        return self._addressing | {"pages": self._read("pages")}

    def store(self, keys: Heads, values: Value) -> None:
        b = self._b
        if self._shape.pool_size:
            self.store_rows(b.apply_norm_and_rope(keys), values)
        elif keys.angles and b.can_fuse(keys):
            self._store("rotate_and_store", keys.values, values, b.norm_and_rope_operands(keys))
        else:
            self._store("store", b.apply_norm_and_rope(keys), values, {"are_codes": False})

    def store_latents(self, latents: Heads, rotary_key: Heads | None) -> None:
        """Stores latent attention's keys, which are the latents followed by the rotary key."""
        b = self._b
        if rotary_key and b.can_fuse(latents, rotary_key) and not self._shape.pool_size:
            fused = b.norm_and_rope_operands(latents, rotary_key)
            self._store("store_latents", latents.values, rotary_key.values, fused)
        else:
            values = b.apply_norm_and_rope(latents)
            keys = b.apply("join_channels", values, b.apply_norm_and_rope(rotary_key)) if rotary_key else values
            self.store(Heads(keys, self._shape.key_dim), values)

    def store_rows(self, keys: Value, values: Value | None = None) -> None:
        """For a cache with a `pool_size`: stores the row of each token that completes a pool."""
        has_values = values is not None and not self._shape.values_in_keys
        rows: Operands = {"keys": keys, "values": values or keys, "has_values": has_values}
        self._write("pages", self._b.apply("store_entries", **rows, pool=self._shape.pool_size, **self.operands))

    def attend(
        self,
        queries: Value,
        scale: float,
        selected: Selection | None,
        *,
        sinks: Value | None = None,
        gates: Value | None = None,
        consumer: str | None = None,
    ) -> Value:
        """Has each query attend to its own sequence, and returns one row for each token, with all its heads.

        The rows are multiplied by the sigmoid of any `gates`.
        """
        b, shape = self._b, self._shape
        operands = self._attending(scale, selected)
        operands |= {"sinks": sinks or b.unused(), "has_sinks": bool(sinks)}
        if self._sparse:
            search = {name: b.read(name) for name in ("spans", "initial", "kept")}
            search |= {name: self._read(name) for name in ("anchors", "streams")}
            chosen = b.apply("select", queries, operands["layer"], operands["tables"], **search)
            operands |= {"chosen": chosen, "reach": b.read("reach")}
        if shape.value_dim % PADDING == 0 and (words := b.words_for(consumer)):
            operands |= {"gates": gates or b.unused(rank=2), "has_gates": bool(gates)}
            rows, lse = b.call("attention_and_encode", queries, encoded_width=words, **operands)
            rows = only_quantized(rows, words)
        else:
            heads, lse = b.call("attention", queries, **operands)
            heads = b.with_shape(heads, None, shape.query_heads, shape.value_dim)
            rows = b.with_shape(b.apply("join_heads", heads), None, shape.query_heads * shape.value_dim)
            rows = b.gated(rows, gates, shape.value_dim, consumer=consumer) if gates else rows
        if self._sparse:
            rating: Operands = {"scale": scale, "most": b.read("raters")}
            importance = b.apply("add_importance", self._read("importance"), queries, lse, **rating, **self.operands)
            self._write("importance", importance)
        return rows

    def attend_with_lse(
        self,
        queries: Value,
        scale: float,
        selected: Selected | None = None,
        *,
        sinks: Value | None = None,
        padding: int = 0,
    ) -> list[Value]:
        """Returns the heads and their log-sum-exp. The last `padding` channels of queries and values must be zero."""
        operands = self._attending(scale, selected) | {"padding": padding}
        return self._b.call("attention", queries, **operands, sinks=sinks or self._b.unused(), has_sinks=bool(sinks))

    def _attending(self, scale: float, selected: Selection | None) -> Operands:
        """Returns the operands of attention to all pages, or in a cache with a `pool_size`, to the `selected` rows."""
        b, shape, cache = self._b, self._shape, self.operands
        # The last index stands for all pages after it. Zeros would do, but IREE would fill them in for each layer.
        every_page = b.constant([0, 1], tensor("i64", 1, 1, 2))
        choice: Operands = {"chosen": every_page, "pool": shape.pool_size, "span": 0}
        if isinstance(selected, SelectedPages):
            choice |= {"chosen": selected.lists, "span": 1, "reach": selected.reach}
        elif selected:
            choice |= {"chosen": b.apply("as_chosen", selected.indices), "span": selected.pool_size // shape.pool_size}
        if shape.pool_size and not b.target.tuned:
            source = {name: operand for name, operand in cache.items() if name != "bits"}
            gathered = b.call("gather_entries", **source, **choice, D=shape.key_dim)
            cache |= dict(zip(("pages", "sequences", "positions", "tables"), gathered, strict=True)) | {"layer": 0}
            choice = {"chosen": every_page, "pool": 0, "span": 0}
        assert isinstance(cache["tables"], Value)
        sizes: Operands = {"reach": b.size(cache["tables"], 1), "window": shape.window, "V": shape.value_dim}
        lookahead = b.read("lookahead") if self._max_lookahead else cache["positions"]  # The latter is not read.
        sizes |= {"lookahead": lookahead, "most_ahead": self._max_lookahead, "padding": 0}
        return cache | sizes | choice | {"scale": scale, "workers": self.workers}

    def _store(self, kernel: str, keys: Value, values: Value, options: Operands) -> None:
        self._write("pages", self._b.apply(kernel, keys=keys, values=values, **self.operands, **options))

    def _read(self, argument: str) -> Value:
        return self._b.read(group_argument(argument, self._group))

    def _write(self, argument: str, value: Value) -> None:
        self._b.write(group_argument(argument, self._group), value)
