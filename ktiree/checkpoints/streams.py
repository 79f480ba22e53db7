"""The parameters by which a layer's parts read the residual, and those of n-gram embeddings."""

import itertools

import numpy as np

from ktiree.checkpoints.planner import Planner, require_shape
from ktiree.errors import ArgumentError
from ktiree.modeling.contents import NGRAM_TABLE
from ktiree.modeling.spec import GatedStreams, HyperConnections, ModelSpec, NgramEmbedding
from ktiree.weights.matrix import Matrix, one_above_another


def add_branch(p: Planner, model: ModelSpec, part: str) -> None:
    """For the `part` "attention", "ffn" or "final"."""
    spec, width = model.streams, model.residual_width
    p.add_norm(f"{part}_norm", width if isinstance(spec, GatedStreams) else model.hidden)
    if isinstance(spec, HyperConnections) and not (part == "final" and spec.ends_with_mean):
        _add_hyper_connection(p, spec.count, width, part)
    elif isinstance(spec, GatedStreams):
        down, shares = f"{part}_stream_down", f"{part}_stream_shares"
        if part == "final":
            p.add_projection(down, spec.rank, width)
        else:
            down_matrix, shares_matrix = p.pair((down, shares), (spec.rank, spec.count), width)
            p.add(down, down_matrix)
            p.add(shares, shares_matrix)
        p.add_projection(f"{part}_stream_up", width, spec.rank)


def add_ngrams(p: Planner, model: ModelSpec, spec: NgramEmbedding) -> None:
    width, table = model.residual_width, _table(p, spec.head_dim)
    p.add_table(NGRAM_TABLE, table)
    p.add_integers("ngram_multipliers", (spec.longest,), range(2**63 // model.vocabulary + 1))
    sizes = p.add_integers("ngram_head_sizes", (spec.heads,), range(1, table.shape[0] + 1))
    starts = p.add_integers("ngram_head_starts", (spec.heads,), range(table.shape[0]))
    if sizes is not None and starts is not None and (rows := (starts + sizes).max()) > table.shape[0]:
        raise ArgumentError(f"{table.name} has {table.shape[0]:,} rows in all, but its heads need {rows:,}")
    p.add_projection("ngram_key", width, spec.heads * spec.head_dim)
    p.add_projection("ngram_value", model.hidden, spec.heads * spec.head_dim)
    for role in ("query", "key", "value"):
        p.add_norm(f"ngram_{role}_norm", width)
    dilated = np.zeros((spec.reach + 1, width))
    dilated[:: spec.longest] = p.values("ngram_convolution", width, spec.taps).T
    p.add_values("ngram_convolution", dilated)


def _add_hyper_connection(p: Planner, count: int, width: int, part: str) -> None:
    """The scales are folded into the matrix. The last one has only the weights of its input, and gets zeros."""
    sizes = [count] if part == "final" else [count, count, count * count]
    missing = count * (2 + count) - sum(sizes)
    scales = p.values(f"{part}_stream_scales", len(sizes)).repeat(sizes)
    matrix = p.small_matrix(f"{part}_streams", sum(sizes), width) * scales[:, None]
    p.add_values(f"{part}_streams", np.pad(matrix, [(0, missing), (0, 0)]))
    p.add_values(f"{part}_stream_bases", np.pad(p.values(f"{part}_stream_bases", sum(sizes)), (0, missing)))


def _table(p: Planner, inputs: int) -> Matrix:
    """It may be stored in shards, with one scale for all."""
    stem, stored = p.stems(NGRAM_TABLE)[0], p.tensors.stored
    numbered = (f"{stem}.shard_{index}" for index in itertools.count())
    stems = list(itertools.takewhile(lambda shard: f"{shard}.weight" in stored, numbered))
    if stems and (scale := f"{stem}.weight_scale") in stored:
        stored |= {f"{shard}.weight_scale": stored[scale] for shard in stems}
        p.tensors.used.add(scale)
    shards = [matrix for each in stems or [p.stem(NGRAM_TABLE)] for matrix in p.tensors.matrices(each)]
    for shard in shards:
        require_shape(shard.name, shard.shape, (shard.shape[0], inputs))
        if (shard.layout, shard.group_size) != (shards[0].layout, shards[0].group_size):
            raise ArgumentError(f"{shard.name} is {shard.layout.name}, but the first shard is {shards[0].layout.name}")
    return one_above_another(shards)
