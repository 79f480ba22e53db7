"""How a draft head joins a token's embedding with the hidden state before it, to form its first layer's input."""

import abc
from dataclasses import dataclass

import numpy as np

from ktiree.modeling.layers.hyper_connections import join_rows, norm_each_stream
from ktiree.modeling.loader import WeightLoader
from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import ModelBuilder, Residual, RMSNorm


class DraftProjection(abc.ABC):
    """Subclasses are frozen dataclasses. Their weights belong to the head's first layer."""

    @abc.abstractmethod
    def load_weights(self, w: WeightLoader, model_hidden_size: int) -> None: ...

    @abc.abstractmethod
    def enter(self, b: ModelBuilder, embeddings: Value, hidden_states: Value) -> Value: ...

    def leave(self, b: ModelBuilder, hidden_states: Value) -> Value:
        """Returns what stands for the model's hidden states when the next token is drafted."""
        return hidden_states


@dataclass(frozen=True, kw_only=True)
class MtpProjection(DraftProjection):
    """Multi-token prediction (MTP): each residual stream becomes `eh_proj([enorm(embedding) | hnorm(stream)])`.

    A file has that matrix whole, or in two halves.
    """

    norm: RMSNorm
    shares_norm: bool = True  # Otherwise `hnorm` has weights for each stream.
    has_own_head: bool = False  # It has an output head that is not the model's, if the file holds one.

    def enter(self, b: ModelBuilder, embeddings: Value, hidden_states: Value) -> Value:
        count = (hidden_states.shape[1] or 0) // b.hidden_size
        embedded = b.rms_norm(embeddings, "draft_embedding_norm", self.norm)
        if count == 1:
            normed = b.rms_norm(hidden_states, "draft_hidden_norm", self.norm)
        else:
            normed = norm_each_stream(b, hidden_states, "draft_hidden_norm", self.norm)
        streams = b.heads(normed, count).values
        if is_whole := b.has("draft_projection"):
            streams = b.apply("join_channels", b.apply("repeat_streams", embedded, count), streams)
        rows = b.with_shape(b.apply("join_outer_axes", streams), None, (1 + is_whole) * b.hidden_size)
        projected = b.linear(rows, "draft_projection" if is_whole else "draft_hidden_projection")
        x = join_rows(b, projected, embeddings, count, b.hidden_size)
        if is_whole:
            return x
        return b.add(Residual(x, 1.0, b.filled(x, count, 1.0), b.linear(embedded, "draft_embedding_projection")))

    def load_weights(self, w: WeightLoader, model_hidden_size: int) -> None:
        size, role = w.hidden_size, "draft_hidden_norm"
        w.add_norm("draft_embedding_norm", size)
        if self.shares_norm:
            w.add_norm(role, size, np.arange(w.residual_width) % size)
        else:
            w.add_norm(role, w.residual_width)
        if w.has("draft_hidden_projection"):
            w.add_linear("draft_embedding_projection", size, size, min_bits=8)
            w.add_linear("draft_hidden_projection", size, size, min_bits=8)
        else:
            w.add_linear("draft_projection", size, 2 * size, min_bits=8)
        if self.has_own_head and w.has("head"):
            w.add_linear("head", w.vocab_size, size, min_bits=6)


@dataclass(frozen=True)
class AssistantProjection(DraftProjection):
    """Gemma 4's assistant is narrower than its model, and has an output head of its own."""

    def enter(self, b: ModelBuilder, embeddings: Value, hidden_states: Value) -> Value:
        joined = b.apply("join_channels", *(b.heads(each, 1).values for each in (embeddings, hidden_states)))
        rows = b.with_shape(b.apply("join_heads", joined), None, b.packing("draft_projection").shape[1])
        return b.linear(rows, "draft_projection")

    def leave(self, b: ModelBuilder, hidden_states: Value) -> Value:
        return b.linear(hidden_states, "draft_feedback")

    def load_weights(self, w: WeightLoader, model_hidden_size: int) -> None:
        w.add_linear("draft_projection", w.hidden_size, 2 * model_hidden_size, min_bits=8)
        w.add_linear("draft_feedback", model_hidden_size, w.hidden_size, min_bits=8)
        w.add("head", w.matrix("head" if w.has("head") else "embedding", w.vocab_size, w.hidden_size), min_bits=6)
