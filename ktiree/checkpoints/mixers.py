"""The parameters of each kind of mixer, with their rows in the order that the kernels take."""

import numpy as np

from ktiree.checkpoints.planner import Planner
from ktiree.layouts import FORMATS, PADDING
from ktiree.modeling.spec import GatedDeltaNet, GroupedAttention, Indexer, LatentAttention, Mixer, Rope
from ktiree.runtime.buffers import Array
from ktiree.weights.matrix import Matrix
from ktiree.weights.pack import as_floats, plan_import, without_rotation


def add_mixer(p: Planner, spec: Mixer, hidden: int) -> None:
    match spec:
        case GroupedAttention():
            _add_grouped_attention(p, spec, hidden)
        case LatentAttention():
            _add_latent_attention(p, spec, hidden)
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
    p.add("rotary_query", query.rows(_of_each_head(plain + rotary_order, heads, size)))
    latent = p.matrix("latent", rank + spec.rope.channels, hidden)
    p.add("latent", latent.rows(range(rank)))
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
    for role, stack in [("key", keys), ("value", values)]:
        if stack[0].columns is not None:
            stack = [as_floats(matrix, p.execution) for matrix in stack]
        format = p.format(role)
        format = format and without_rotation(format)  # Each head's inputs are encoded as it makes them.
        if format and FORMATS[format].scale and stack[0].shape[1] % PADDING:
            format = None
        p.plans[p.name(role)] = plan_import(stack, (heads,), format)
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


def _add_gated_delta_net(p: Planner, spec: GatedDeltaNet, hidden: int) -> None:
    heads, values = spec.value_heads, spec.value_heads * spec.value_dim
    run = heads // spec.key_heads
    key_head = [spec.key_dim, spec.key_dim, run * spec.value_dim, run * spec.value_dim]
    _add_pair(p, ("mixed", "output_gate"), (spec.channels, values), key_head, hidden)
    _add_pair(p, ("beta", "step"), (heads, heads), [run, run], hidden)
    p.add_values("convolution", p.values("convolution", spec.channels, spec.taps).T)
    rates = p.values("decay_rate", heads)
    p.add_values("decay_rate", rates if p.family.has_decay_rates else -np.exp(np.minimum(rates, 80)))
    p.add_vector("step_offset", heads)
    p.add_vector("output_norm", spec.value_dim)  # Unlike the family's other norms, it never adds 1.
    p.add_projection("output", hidden, values)


def _add_pair(p: Planner, roles: tuple[str, str], sizes: tuple[int, int], key_head: list[int], hidden: int) -> None:
    """Two matrices that may be stored apart, one above the other, or key head by key head.

    `key_head` has the rows of each part of a key head. The last part is the second matrix's.
    """
    joined, total = "_and_".join(roles), sum(sizes)
    if p.has(f"{joined}_by_head") and not p.has(roles[0]):
        both = p.matrix(f"{joined}_by_head", total, hidden)
        parts = np.split(np.arange(total).reshape(-1, sum(key_head)), np.cumsum(key_head)[:-1], axis=1)
        matrices = [both.rows(np.concatenate([part.reshape(-1) for part in own])) for own in (parts[:-1], parts[-1:])]
    elif p.has(joined):
        both = p.matrix(joined, total, hidden)
        matrices = [both.rows(range(sizes[0])), both.rows(range(sizes[0], total))]
    else:
        matrices = [p.matrix(role, size, hidden) for role, size in zip(roles, sizes, strict=True)]
    for role, matrix in zip(roles, matrices, strict=True):
        p.add(role, matrix)


def _head_order(rope: Rope, size: int, is_interleaved: bool) -> Array:
    """The kernels pair channel i with i + size / 2. Those that do not rotate end each half, and stand still."""
    rotary = np.arange(rope.channels)
    halves = rotary.reshape(-1, 2).T if is_interleaved else rotary.reshape(2, -1)
    return np.concatenate([halves, np.arange(rope.channels, size).reshape(2, -1)], axis=1).reshape(-1)


def _of_each_head(channels: Array, heads: int, size: int) -> Array:
    return np.asarray(size * np.arange(heads)[:, None] + channels).reshape(-1)


def _in_order(matrix: Matrix, order: Array) -> Matrix:
    return matrix if np.array_equal(order, np.arange(matrix.shape[0])) else matrix.rows(order)
