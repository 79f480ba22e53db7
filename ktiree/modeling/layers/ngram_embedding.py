"""Qwen4's n-gram embedding: rows of a large table, found by hashing the last tokens, are added to the residual."""

from dataclasses import dataclass

import numpy as np

from ktiree.modeling.layers.base import Op
from ktiree.modeling.layers.hyper_connections import join_rows, norm_each_stream
from ktiree.modeling.loader import WeightLoader
from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import ModelBuilder, Residual, RMSNorm
from ktiree.modeling.parameters import NGRAM_TABLE
from ktiree.modeling.step import Step
from ktiree.tables.layouts import PADDING
from ktiree.utils.arguments import require
from ktiree.weights.pack import plan_import
from ktiree.weights.packing import padded


@dataclass(frozen=True, kw_only=True)
class NgramEmbedding(Op):
    name = "ngram"
    reads_all_streams = True

    ngram_size: int  # The n-grams have from 2 to so many tokens. It is also the convolution's dilation.
    num_heads: int  # Each has its own hash, and looks up one row.
    head_dim: int
    conv_kernel_size: int
    eos_token_id: int  # No n-gram reaches back past this token.
    norm: RMSNorm

    @property
    def _conv_history(self) -> int:
        return (self.conv_kernel_size - 1) * self.ngram_size

    def state(self, residual_width: int) -> dict[str, int]:
        return {"ngram_tokens": padded(self.ngram_size), "ngram_values": self._conv_history * residual_width}

    def scratch_floats(self, hidden_size: int) -> int:
        return self.num_heads * self.head_dim

    def forward(self, b: ModelBuilder, step: Step, x: Value, residual: Residual) -> Residual:
        width = x.shape[1] or 0
        streams = width // b.hidden_size
        hashing = (b.integers(f"ngram_{role}") for role in ("multipliers", "head_sizes", "head_starts"))
        rows = step.scan("ngram_tokens", "hash_ngrams", b.read("tokens"), *hashing, self.eos_token_id, True)
        table = b.read("ngram_codes"), b.read("ngram_scales"), b.on_disk_layout().id
        heads = b.apply("embed", rows, *table, self.head_dim, 1.0)
        embedded = join_rows(b, heads, x, self.num_heads, self.head_dim)
        queries = b.heads(norm_each_stream(b, x, "ngram_query_norm", self.norm), streams)
        keys = b.heads(norm_each_stream(b, b.linear(embedded, "ngram_key"), "ngram_key_norm", self.norm), streams)
        gates = b.apply("ngram_shares", queries.values, keys.values, b.hidden_size**-0.5)
        values = b.add(Residual(b.filled(x, width), 1.0, gates, b.linear(embedded, "ngram_value")))
        normed = norm_each_stream(b, values, "ngram_value_norm", self.norm)
        heads_of_values = 0, 0, width // PADDING, PADDING  # The delta net's convolution, without queries or keys.
        convolved = step.scan("ngram_values", "convolve", normed, b.vector("ngram_convolution"), *heads_of_values)
        return Residual(b.add(Residual(x, dense=values)), dense=convolved)

    def load_weights(self, w: WeightLoader) -> None:
        width, table = w.residual_width, w.table(NGRAM_TABLE, self.head_dim)
        require(table.columns is None, f"{table.name} is in act-order, which an embedding table cannot be")
        w.plans[NGRAM_TABLE] = plan_import([table], (), w.unrotated_format(table, min_bits=8))
        w.add_integers("ngram_multipliers", (self.ngram_size,), range(2**63 // w.vocab_size + 1))
        sizes = w.add_integers("ngram_head_sizes", (self.num_heads,), range(1, table.shape[0] + 1))
        starts = w.add_integers("ngram_head_starts", (self.num_heads,), range(table.shape[0]))
        rows = 0 if sizes is None or starts is None else (starts + sizes).max()
        require(rows <= table.shape[0], f"{table.name} has {table.shape[0]:,} rows in all, but its heads need {rows:,}")
        w.add_linear("ngram_key", width, self.num_heads * self.head_dim, min_bits=8)
        w.add_linear("ngram_value", w.hidden_size, self.num_heads * self.head_dim, min_bits=8)
        for role in ("query", "key", "value"):
            w.add_norm(f"ngram_{role}_norm", width)
        dilated = np.zeros((self._conv_history + 1, width))
        dilated[:: self.ngram_size] = w.values("ngram_convolution", width, self.conv_kernel_size).T
        w.add_values("ngram_convolution", dilated)
