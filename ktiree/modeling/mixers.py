"""The forward pass of each kind of mixer, up to its output matrix."""

from collections.abc import Sequence

from ktiree.modeling.mixer_specs import (
    CompressedAttention,
    GatedDeltaNet,
    GroupedAttention,
    Indexer,
    LatentAttention,
    Mixer,
    Rope,
)
from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import Heads, ModelBuilder
from ktiree.modeling.step import Step

_NO_SCORE = -1e30


def mixer(b: ModelBuilder, spec: Mixer, x: Value, step: Step, index: int) -> Value:
    match spec:
        case GroupedAttention():
            return grouped_attention(b, spec, x, step, index)
        case LatentAttention():
            return latent_attention(b, spec, x, step, index)
        case CompressedAttention():
            return compressed_attention(b, spec, x, step, index)
        case GatedDeltaNet():
            return gated_delta_net(b, spec, x, step, index)


def grouped_attention(b: ModelBuilder, spec: GroupedAttention, x: Value, step: Step, index: int) -> Value:
    def rotated(y: Value, role: str, count: int) -> Heads:
        if spec.row_norm:
            y = b.rms_norm(y, f"{role}_norm", spec.row_norm)
        return b.heads(y, count, norm=spec.head_norm, norm_role=f"{role}_norm", angles=angles)

    angles = step.angles(spec.rope, spec.head_dim)
    queries, keys = rotated(b.linear(x, "query"), "query", spec.query_heads), b.linear(x, "key")
    values = keys if spec.values_are_keys else b.linear(x, "value")
    values = b.finished(b.heads(values, spec.kv_heads, norm=spec.value_norm, norm_role="value_norm"))
    step.store(index, rotated(keys, "key", spec.kv_heads), values)
    if spec.indexer:
        select_by_means(b, spec.indexer, spec.rope, x, step, index)
    sinks = b.vector("sinks") if spec.sinks else None
    if not spec.gates_output:
        return step.attend(index, b.finished(queries), spec.scale, sinks=sinks, reader="output")
    gates = b.linear(x, "output_gate")
    return b.gated(step.attend(index, b.finished(queries), spec.scale, sinks=sinks), gates, spec.head_dim)


def select_by_means(b: ModelBuilder, spec: Indexer, rope: Rope, x: Value, step: Step, index: int) -> None:
    """Qwen4's indexer. A group's key is the mean of its tokens', and all heads count alike."""

    def finished(y: Value, role: str, count: int, pool: int) -> Value:
        angles = step.angles(rope, spec.head_dim, pool)
        return b.finished(b.heads(y, count, norm=spec.key_norm, norm_role=f"{role}_norm", angles=angles))

    equal_logits = b.filled(x, spec.head_dim), b.filled_vector(spec.span * spec.head_dim)
    means = step.pool(index, "index", b.linear(x, "index_key"), *equal_logits)
    step.store_entries(index, "index", finished(means, "index_key", 1, spec.span))
    queries = finished(b.linear(x, "index_query"), "index_query", spec.heads, 1)
    step.select(index, queries, b.filled(x, spec.heads, 1.0))


def latent_attention(b: ModelBuilder, spec: LatentAttention, x: Value, step: Step, index: int) -> Value:
    """All heads attend to one head of latents. Their key and value matrices apply to the queries and the results."""
    latents = b.heads(b.linear(x, "latent"), 1, norm=spec.latent_norm, norm_role="latent_norm")
    angles = step.angles(spec.rope, spec.rope.channels)
    step.store_latents(index, latents, b.heads(b.linear(x, "rotary_key"), 1, angles=angles) if angles else None)
    y = b.rms_norm(b.linear(x, "query_latent"), "query_latent_norm", spec.latent_norm) if spec.query_rank else x
    if angles:
        rotary_queries = b.heads(b.linear(y, "rotary_query"), spec.query_heads, angles=angles)
        queries = b.linear_then(b.linear(y, "query", reader="key"), "key", rotary_queries)
    else:
        queries = b.heads(b.linear(b.linear(y, "query", reader="key"), "key"), spec.query_heads).values
    if growth := spec.query_growth:
        queries = b.apply("grow_queries", queries, b.read("positions"), growth.rate, growth.period)
    if spec.indexer and not spec.indexer.is_shared:
        select_latents(b, spec.indexer, spec.rope, x, y, step, index)
    return b.linear(step.attend(index, queries, spec.scale, reader="value"), "value", reader="output")


def select_latents(
    b: ModelBuilder, spec: Indexer, rope: Rope, x: Value, query_latents: Value, step: Step, index: int
) -> None:
    """The indexer of DeepSeek-V3.2 and GLM-5."""
    angles = step.angles(rope, spec.head_dim)
    keys = b.layer_norm(b.linear(x, "index_key"), "index_key_norm", spec.key_norm)
    if spec.pool:
        keys = step.pool(index, "index", keys, b.linear(x, "index_gate"), b.vector("index_pool_biases"))
    step.store_entries(index, "index", b.finished(b.heads(keys, 1, angles=angles)))
    queries = b.heads(b.linear(query_latents, "index_query"), spec.heads, angles=angles)
    step.select(index, b.finished(queries), b.linear(x, "index_weights"))


def compressed_attention(b: ModelBuilder, spec: CompressedAttention, x: Value, step: Step, index: int) -> Value:
    def angles(*, sign: int = 1, pool: int = 1) -> Sequence[Value]:
        # A pair's first channel takes its neighbour's negative.
        rope = Rope(
            turns=tuple(sign * side * each for each in spec.rope.turns for side in (-1, 1)), gain=spec.rope.gain
        )
        return step.angles(rope, rope.channels, pool)

    def rotated(y: Value, count: int, norm_weight: Value | None, by: Sequence[Value]) -> Value:
        return b.with_neighbours_rotated(b.heads(y, count), norm_weight, spec.norm, by)

    def store_pooled(use: str, role: str) -> None:
        inputs = b.linear(x, f"{role}_key"), b.linear(x, f"{role}_gate"), b.vector(f"{role}_pool_biases")
        pooled = step.pool(index, use, *inputs)
        step.store_entries(index, use, rotated(pooled, 1, b.vector(f"{role}_key_norm"), angles(pool=spec.pool)))

    y = b.rms_norm(b.linear(x, "query_latent"), "query_latent_norm", spec.norm)
    queries = rotated(b.linear(y, "query"), spec.query_heads, b.filled_vector(spec.head_dim, 1.0), angles())
    keys = rotated(b.linear(x, "key"), 1, b.vector("key_norm"), angles())
    step.store(index, Heads(keys, spec.head_dim), keys)
    near = step.attend_apart(index, "tokens", queries, spec.scale)
    if spec.indexer:
        store_pooled("index", "index")
        index_queries = rotated(b.linear(y, "index_query"), spec.indexer.heads, None, angles())
        step.select(index, index_queries, b.linear(x, "index_weights"))
    if spec.pool:
        store_pooled("entries", "entry")
        far = step.attend_apart(index, "entries", queries, spec.scale)
    else:
        far = [near[0], b.filled(x, spec.query_heads, _NO_SCORE)]
    heads = Heads(b.apply("join_softmaxes", *near, *far, b.vector("sinks")), spec.head_dim)
    rows = b.apply("join_heads", b.with_neighbours_rotated(heads, None, spec.norm, angles(sign=-1)))
    return b.linear(b.with_shape(rows, None, spec.query_heads * spec.head_dim), "output_groups", reader="output")


def gated_delta_net(b: ModelBuilder, spec: GatedDeltaNet, x: Value, step: Step, index: int) -> Value:
    sizes = spec.key_heads, spec.key_dim, spec.value_heads, spec.value_dim
    rates = b.vector("decay_rate"), b.vector("step_offset")
    if spec.decays_by_row:
        mixed = b.side_by_side(*(b.linear(x, f"mixed_{part}") for part in ("query", "key", "value")))
        gates, steps = (b.linear(b.linear(x, f"{role}_latent", reader=role), role) for role in ("output_gate", "step"))
        scan, decay = "scan_by_row", [b.apply("decays_by_row", steps, *rates, spec.decay_bound)]
    else:
        mixed, gates, steps = (b.linear(x, role) for role in ("mixed", "output_gate", "step"))
        scan, decay = "scan", [steps, *rates]
    betas = b.linear(x, "beta")
    mixed = step.recur(index, "convolution", "convolve", mixed, b.vector("convolution"), *sizes)
    y = step.recur(index, "matrices", scan, mixed, betas, *decay, *sizes, spec.cycles_key_heads, spec.key_dim**-0.5)
    return b.gated(y, gates, spec.value_dim, norm=spec.norm, is_silu=not spec.has_sigmoid_gate)
