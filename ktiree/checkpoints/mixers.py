"""The parameters of each kind of mixer, with their rows in the order that the kernels take."""

import numpy as np

from ktiree.checkpoints.planner import Planner
from ktiree.modeling.mixer_specs import (
    CompressedAttention,
    GatedDeltaNet,
    GroupedAttention,
    Indexer,
    LatentAttention,
    Mixer,
    Rope,
)
from ktiree.runtime.buffers import Array
from ktiree.weights.matrix import Matrix
from ktiree.weights.pack import as_floats


def add_mixer(p: Planner, spec: Mixer, hidden: int) -> None:
    match spec:
        case GroupedAttention():
            _add_grouped_attention(p, spec, hidden)
        case LatentAttention():
            _add_latent_attention(p, spec, hidden)
        case CompressedAttention():
            _add_compressed_attention(p, spec, hidden)
        case GatedDeltaNet(decays_by_row=True):
            _add_kimi_delta_attention(p, spec, hidden)
        case GatedDeltaNet():
            _add_gated_delta_net(p, spec, hidden)


def _add_grouped_attention(p: Planner, spec: GroupedAttention, hidden: int) -> None:
    size, heads = spec.head_dim, spec.query_heads
    channels = _head_order(spec.rope, size, p.family.interleaves_rope)
    query_size = size * (2 if spec.gates_output else 1)  # Each head's gate follows its query.
    outputs = {"query": heads * query_size, "key": spec.kv_heads * size}
    orders = {"query": _of_each_head(channels, heads, query_size), "key": _of_each_head(channels, spec.kv_heads, size)}
    if not spec.values_are_keys:
        outputs["value"], orders["value"] = outputs["key"], np.arange(outputs["key"])
    start = 0
    for role, order in orders.items():
        rows = range(start, start + outputs[role])
        start = rows.stop
        matrix, bias = _part_of_qkv(p, role, rows, sum(outputs.values()), hidden, spec.qkv_biases)
        parts = {role: order}
        if role == "query" and spec.gates_output:
            parts["output_gate"] = _of_each_head(np.arange(size, query_size), heads, query_size)
        for part, part_order in parts.items():
            p.add(part, _in_order(matrix, part_order))
            if bias is not None:
                p.add_values(f"{part}_bias", bias[part_order])
        if role != "value" and (spec.head_norm or spec.row_norm):
            norm_order = channels if spec.head_norm else order
            p.add_norm(f"{role}_norm", len(norm_order), norm_order)
    if spec.value_norm:
        p.add_values("value_norm", np.ones(size))
    if spec.sinks:
        p.add_vector("sinks", heads)
    p.add_projection("output", hidden, heads * size, spec.output_bias)
    if spec.indexer:
        _add_indexer_of_means(p, spec.indexer, spec.rope, hidden)


def _add_indexer_of_means(p: Planner, spec: Indexer, rope: Rope, hidden: int) -> None:
    size, roles = spec.head_dim, ("index_query", "index_key")
    order = _head_order(rope, size, is_interleaved=False)
    for role, matrix in zip(roles, p.pair(roles, (spec.heads * size, size), hidden), strict=True):
        p.add(role, matrix.rows(_of_each_head(order, matrix.shape[0] // size, size)))
        p.add_norm(f"{role}_norm", size, order)


def _part_of_qkv(
    p: Planner, role: str, rows: range, outputs: int, hidden: int, biased: bool
) -> tuple[Matrix, Array | None]:
    """The matrix and its bias may each be stored alone, or as `rows` of a fused one with so many `outputs`."""
    fused = p.stems("query_key_value")[0] if p.has("query_key_value") else None
    own, bias = p.stems(role)[0], None
    if biased and fused and f"{fused}.bias" in p.tensors.stored:
        bias = p.values(role, outputs, names=[f"{fused}.bias"])[rows.start : rows.stop]
        p.tensors.used.add(f"{own}.bias")
    elif biased:
        bias = p.values(role, len(rows), names=[f"{own}.bias"])
    if not fused:
        return p.matrix(role, len(rows), hidden), bias
    p.tensors.skip_copy(own)
    return p.matrix("query_key_value", outputs, hidden).rows(rows), bias


def _add_latent_attention(p: Planner, spec: LatentAttention, hidden: int) -> None:
    heads, rank, plain = spec.query_heads, spec.latent_rank, spec.plain_dim
    size = plain + spec.rope.channels
    rotary_order = _head_order(spec.rope, spec.rope.channels, p.family.interleaves_rope)
    if spec.query_rank:
        p.add_projection("query_latent", spec.query_rank, hidden)
        p.add_norm("query_latent_norm", spec.query_rank)
    query = p.matrix("query", heads * size, spec.query_rank or hidden)
    p.add("query", query.rows(_of_each_head(np.arange(plain), heads, size)))
    latent = p.matrix("latent", rank + spec.rope.channels, hidden)
    p.add("latent", latent.rows(range(rank)))
    if spec.rope.turns:
        p.add("rotary_query", query.rows(_of_each_head(plain + rotary_order, heads, size)))
        p.add("rotary_key", latent.rows(rank + rotary_order))
    p.add_norm("latent_norm", rank)

    # Keys and values are never expanded. Each head's key matrix, transposed, takes its query to the latents.
    if p.has("key_value") or not p.has("key"):
        p.tensors.skip_copy(*p.stems("key"), *p.stems("value"))
        step = plain + spec.value_dim
        both = p.matrix("key_value", heads * step, rank)
        starts = range(0, heads * step, step)
        keys = [as_floats(both.rows(range(at, at + plain)), p.execution, transposed=True) for at in starts]
        values = [both.rows(range(at + plain, at + step)) for at in starts]
    else:
        keys, values = p.stack("key", heads, rank, plain), p.stack("value", heads, spec.value_dim, rank)
    p.add_stack("key", keys)
    p.add_stack("value", values)
    p.add_projection("output", hidden, heads * spec.value_dim, spec.output_bias)
    if spec.indexer:
        _add_indexer(p, spec.indexer, spec, hidden)


def _add_indexer(p: Planner, spec: Indexer, attention: LatentAttention, hidden: int) -> None:
    if spec.is_shared:  # Some files repeat the indexer that it shares.
        stems = [stem for role in ("query", "key", "key_norm", "weights") for stem in p.stems(f"index_{role}")]
        p.tensors.skip_copy(*stems)
        p.tensors.used.update(f"{stem}.bias" for stem in stems)
        return
    size = spec.head_dim
    order = _head_order(attention.rope, size, p.family.interleaves_index_rope)
    query = p.matrix("index_query", spec.heads * size, attention.query_rank)
    p.add("index_query", query.rows(_of_each_head(order, spec.heads, size)))
    p.add("index_key", p.matrix("index_key", size, hidden).rows(order))
    p.add_norm("index_key_norm", size, order)
    p.add_vector("index_key_norm_bias", size, order, [f"{stem}.bias" for stem in p.stems("index_key_norm")])
    p.add_projection("index_weights", spec.heads, hidden)
    if spec.pool:
        p.add_projection("index_gate", size, hidden)
        p.add_values("index_pool_biases", p.small_matrix("index_pool_biases", spec.pool, size))


def _add_compressed_attention(p: Planner, spec: CompressedAttention, hidden: int) -> None:
    def add_pooling(role: str, size: int) -> None:
        width = size * (2 if spec.indexer else 1)
        p.add_projection(f"{role}_key", width, hidden)
        p.add_projection(f"{role}_gate", width, hidden)
        p.add_values(f"{role}_pool_biases", p.small_matrix(f"{role}_pool_biases", spec.pool, width))
        p.add_norm(f"{role}_key_norm", size)

    channels, groups = spec.query_heads * spec.head_dim, spec.output_groups
    p.add_projection("query_latent", spec.query_rank, hidden)
    p.add_norm("query_latent_norm", spec.query_rank)
    p.add_projection("query", channels, spec.query_rank)
    p.add_projection("key", spec.head_dim, hidden)
    p.add_norm("key_norm", spec.head_dim)
    p.add_vector("sinks", spec.query_heads)
    p.add_stack("output_groups", p.stack("output_groups", groups, spec.output_rank, channels // groups))
    p.add_projection("output", hidden, groups * spec.output_rank)
    if spec.pool:
        add_pooling("entry", spec.head_dim)
    if indexer := spec.indexer:
        add_pooling("index", indexer.head_dim)
        p.add_projection("index_query", indexer.heads * indexer.head_dim, spec.query_rank)
        p.add_projection("index_weights", indexer.heads, hidden)


def _add_gated_delta_net(p: Planner, spec: GatedDeltaNet, hidden: int) -> None:
    heads, values = spec.value_heads, spec.value_heads * spec.value_dim
    run = heads // spec.key_heads
    key_head = [spec.key_dim, spec.key_dim, run * spec.value_dim, run * spec.value_dim]
    for roles, sizes, parts in [
        (("mixed", "output_gate"), (spec.channels, values), key_head),
        (("beta", "step"), (heads, heads), [run, run]),
    ]:
        for role, matrix in zip(roles, _pair(p, roles, sizes, hidden, parts), strict=True):
            p.add(role, matrix)
    p.add_values("convolution", p.values("convolution", spec.channels, spec.taps).T)
    p.add_values("decay_rate", _decay_rates(p, heads))
    p.add_vector("step_offset", heads)
    p.add_vector("output_norm", spec.value_dim)  # Unlike the family's other norms, it never adds 1.
    p.add_projection("output", hidden, values)


def _add_kimi_delta_attention(p: Planner, spec: GatedDeltaNet, hidden: int) -> None:
    heads, size = spec.value_heads, spec.value_dim
    parts = "query", "key", "value"
    for part in parts:
        p.add_projection(f"mixed_{part}", heads * size, hidden)
    for role in ("step", "output_gate"):
        p.add_projection(f"{role}_latent", size, hidden)
        p.add_projection(role, heads * size, size)
    p.add_projection("beta", heads, hidden)
    if p.has("convolution"):
        taps = p.values("convolution", spec.channels, spec.taps)
    else:
        taps = np.vstack([p.values(f"{part}_convolution", heads * size, spec.taps) for part in parts])
    p.add_values("convolution", taps.T)
    p.add_values("decay_rate", _decay_rates(p, heads).repeat(size))
    p.add_vector("step_offset", heads * size)
    p.add_vector("output_norm", size)
    p.add_projection("output", hidden, heads * size)


def _decay_rates(p: Planner, heads: int) -> Array:
    rates = p.values("decay_rate", heads)
    return rates if p.family.has_decay_rates else np.asarray(-np.exp(np.minimum(rates, 80)))


def _pair(p: Planner, roles: tuple[str, str], sizes: tuple[int, int], inputs: int, key_head: list[int]) -> list[Matrix]:
    """As `Planner.pair`, but the two may also be stored key head by key head.

    `key_head` has the rows of each part of a key head. The last part is the second matrix's.
    """
    by_head = f"{'_and_'.join(roles)}_by_head"
    if p.has(roles[0]) or not p.has(by_head):
        return p.pair(roles, sizes, inputs)
    both = p.matrix(by_head, sum(sizes), inputs)
    parts = np.split(np.arange(sum(sizes)).reshape(-1, sum(key_head)), np.cumsum(key_head)[:-1], axis=1)
    return [both.rows(np.concatenate([part.reshape(-1) for part in own])) for own in (parts[:-1], parts[-1:])]


def _head_order(rope: Rope, size: int, is_interleaved: bool) -> Array:
    """The kernels pair channel i with i + size / 2. Those that do not rotate end each half, and stand still."""
    rotary = np.arange(rope.channels)
    halves = rotary.reshape(-1, 2).T if is_interleaved else rotary.reshape(2, -1)
    return np.concatenate([halves, np.arange(rope.channels, size).reshape(2, -1)], axis=1).reshape(-1)


def _of_each_head(channels: Array, heads: int, size: int) -> Array:
    return np.asarray(size * np.arange(heads)[:, None] + channels).reshape(-1)


def _in_order(matrix: Matrix, order: Array) -> Matrix:
    return matrix if np.array_equal(order, np.arange(matrix.shape[0])) else matrix.rows(order)
