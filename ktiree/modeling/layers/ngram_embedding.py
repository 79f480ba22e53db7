"""N-gram embeddings: rows of a large table, found by hashing the last tokens, are added to the residual."""

import itertools
from dataclasses import dataclass

import numpy as np

from ktiree.modeling.layers.base import Op
from ktiree.modeling.layers.hyper_connections import join_rows, norm_each_stream
from ktiree.modeling.loader import WeightLoader
from ktiree.modeling.mlir import Value, tensor
from ktiree.modeling.operators import ModelBuilder, Residual, RMSNorm
from ktiree.modeling.parameters import NGRAM_TABLE
from ktiree.modeling.step import Step
from ktiree.tables.layouts import PADDING
from ktiree.utils.arguments import multiple, require
from ktiree.weights.matrix import Matrix, concatenate_rows
from ktiree.weights.pack import plan_import
from ktiree.weights.packing import padded

_NO_TOKEN = 2**23  # No vocabulary has this id.


@dataclass(frozen=True, kw_only=True)
class NgramEmbedding(Op):
    """Qwen4's, which also adds a convolution of what it has found."""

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
        hashing = (b.integers(f"ngram_{role}") for role in ("multipliers", "head_sizes", "head_starts"))
        rows = step.scan(
            "ngram_tokens", "hash_ngrams", b.read("tokens"), *hashing, self.eos_token_id, self.eos_token_id
        )
        gates, found = _look_up(b, x, rows, self.num_heads, self.head_dim, self.norm)
        values = b.add(Residual(b.filled(x, width), 1.0, gates, found))
        normed = norm_each_stream(b, values, "ngram_value_norm", self.norm)
        heads_of_values = 0, 0, width // PADDING, PADDING  # The delta net's convolution, without queries or keys.
        convolved = step.scan("ngram_values", "convolve", normed, b.vector("ngram_convolution"), *heads_of_values)
        return Residual(b.add(Residual(x, dense=values)), dense=convolved)

    def load_weights(self, w: WeightLoader) -> None:
        width = w.residual_width
        _add_table(w, table := w.table(NGRAM_TABLE, self.head_dim))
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


@dataclass(frozen=True, kw_only=True)
class Engram(Op):
    """DeepSeek-V4.1's. Tokens that are spelt alike hash alike, and each layer has its own rows of the one table."""

    name = "ngram"
    reads_all_streams = True

    multipliers: tuple[int, ...]  # One for each token of the longest n-gram.
    head_sizes: tuple[int, ...]  # The rows of each head, which follow each other from `first_row` on.
    first_row: int
    head_dim: int
    pad_token_id: int  # Stands for the tokens before the first.
    norm: RMSNorm

    def __post_init__(self) -> None:
        require(
            len(self.multipliers) > 1 and all(0 <= each < 2**63 for each in self.multipliers),
            "Engram's multipliers are invalid",
        )
        multiple("the number of Engram's heads", len(self.head_sizes), len(self.multipliers) - 1)
        require(min(self.head_sizes) > 0, "each of Engram's heads needs rows")

    def state(self, residual_width: int) -> dict[str, int]:
        return {"ngram_tokens": padded(len(self.multipliers))}

    def scratch_floats(self, hidden_size: int) -> int:
        return len(self.head_sizes) * self.head_dim

    def forward(self, b: ModelBuilder, step: Step, x: Value, residual: Residual) -> Residual:
        starts = list(itertools.accumulate(self.head_sizes[:-1], initial=self.first_row))
        hashing = (b.constant(each, tensor("i64", len(each))) for each in (self.multipliers, self.head_sizes, starts))
        tokens = b.apply("pick_integers", b.integers("ngram_token_map"), b.read("tokens"))
        if is_image := step.is_image():  # No n-gram reaches back into an image, and its own tokens look up nothing.
            tokens = b.apply("with_image_id", tokens, is_image, _NO_TOKEN)
        rows = step.scan("ngram_tokens", "hash_ngrams", tokens, *hashing, self.pad_token_id, _NO_TOKEN)
        gates, found = _look_up(b, x, rows, len(self.head_sizes), self.head_dim, self.norm)
        return residual._replace(multiplier=1.0, stream_weights=step.zero_for_images(gates), dense=found)

    def load_weights(self, w: WeightLoader) -> None:
        table, end = w.table(NGRAM_TABLE, self.head_dim), self.first_row + sum(self.head_sizes)
        if table.shape[0] < end and (earlier := w.plans.get(NGRAM_TABLE)):  # The file has a table in each layer.
            table = concatenate_rows([earlier.matrices[0], table])
            require(table.shape[0] == end, f"the layers' tables have {table.shape[0]:,} rows, and not {end:,}")
        require(end <= table.shape[0], f"{table.name} has {table.shape[0]:,} rows, but its heads need {end:,}")
        _add_table(w, table)
        ids = w.add_integers("ngram_token_map", (w.vocab_size,), range(w.vocab_size))
        is_its_own = ids is None or list(ids[self.pad_token_id :][:1]) == [self.pad_token_id]
        require(is_its_own, "Engram's padding token must come before any two tokens that are spelt alike")
        outputs, inputs = (w.residual_width, w.hidden_size), len(self.head_sizes) * self.head_dim
        for role, matrix in zip(roles := ("ngram_key", "ngram_value"), w.pair(roles, outputs, inputs), strict=True):
            w.add(role, matrix, min_bits=8)
        w.add_values("ngram_query_norm", w.reshaped("ngram_query_norm", w.residual_width))
        is_folded = not w.has("ngram_key_norm")  # GGUF files have only the product of the two norms' weights.
        w.add_values("ngram_key_norm", np.ones(outputs[0]) if is_folded else w.reshaped("ngram_key_norm", outputs[0]))


def _add_table(w: WeightLoader, table: Matrix) -> None:
    require(table.columns is None, f"{table.name} is in act-order, which an embedding table cannot be")
    w.plans[NGRAM_TABLE] = plan_import([table], (), w.unrotated_format(table, min_bits=8))


def _look_up(b: ModelBuilder, x: Value, rows: Value, heads: int, head_dim: int, norm: RMSNorm) -> tuple[Value, Value]:
    """Returns each residual stream's gate, and the value that the table's `rows` give."""
    table, streams = (
        (b.read("ngram_codes"), b.read("ngram_scales"), b.on_disk_layout().id),
        (x.shape[1] or 0) // b.hidden_size,
    )
    embedded = join_rows(b, b.apply("embed", rows, *table, head_dim, 1.0), x, heads, head_dim)
    queries = b.heads(norm_each_stream(b, x, "ngram_query_norm", norm), streams)
    keys = b.heads(norm_each_stream(b, b.linear(embedded, "ngram_key"), "ngram_key_norm", norm), streams)
    return b.apply("ngram_shares", queries.values, keys.values, b.hidden_size**-0.5), b.linear(embedded, "ngram_value")
