"""The forward pass, for every family, cache and entry point. Running it emits the MLIR of one step.

Activations are float32 rows, [tokens, features]. `b.apply` calls a kernel of `kernels_mlir/` by its name. Each dispatch
costs a barrier among all cores, so small steps are handed to the operator that follows: an `Update` to the next norm,
and the norm and RoPE of `Heads` to whatever takes them. A `reader` names the weight that a result is meant for.
"""

from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import Heads, ModelBuilder, Update
from ktiree.modeling.spec import (
    GatedDeltaNet,
    GroupedAttention,
    Indexer,
    LatentAttention,
    LayerSpec,
    MixtureOfExperts,
    Mlp,
    ModelSpec,
    RmsNorm,
    Rope,
)
from ktiree.modeling.step import Step


def forward(b: ModelBuilder, model: ModelSpec, step: Step) -> Value:
    """Adds a packed batch of tokens to the KV cache, and gives the logits of the rows that are wanted."""
    x, update = b.embed(b.read("tokens"), model.embedding_multiplier), Update()
    for index, spec in enumerate(model.layers):
        with b.layer(index):
            x, update = layer(b, spec, x, update, step, index)
    _, normed = b.add_and_norm(x, update, "final_norm", model.final_norm)
    logits = b.linear(step.after_layers(normed), "embedding" if model.tied_embedding else "head")
    if model.logits_divisor != 1:
        logits = b.apply("divide", logits, model.logits_divisor)
    return b.apply("soft_cap", logits, model.logits_cap) if model.logits_cap else logits


def layer(b: ModelBuilder, spec: LayerSpec, x: Value, update: Update, step: Step, index: int) -> tuple[Value, Update]:
    """Takes and gives the residual stream, with what is still to be added to it."""
    x, normed = b.add_and_norm(x, update, "attention_norm", spec.mixer_norm)
    match spec.mixer:
        case GroupedAttention():
            mixed = grouped_attention(b, spec.mixer, normed, step, index)
        case LatentAttention():
            mixed = latent_attention(b, spec.mixer, normed, step, index)
        case GatedDeltaNet():
            mixed = gated_delta_net(b, spec.mixer, normed, step, index)
    x, mixed = step.after_mixer(index, x, mixed)
    if spec.post_norm:
        return with_post_norms(b, spec, spec.post_norm, x, b.linear(mixed, "output"), step), Update()
    update = Update(spec.residual_multiplier, dense=b.linear(mixed, "output"))
    x, normed = b.add_and_norm(x, update, "ffn_norm", spec.ffn_norm)
    return feed_forward(b, spec, x, normed, step)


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
    sinks = b.vector("sinks") if spec.sinks else None
    if not spec.gates_output:
        return step.attend(index, b.finished(queries), spec.scale, sinks=sinks, reader="output")
    gates = b.linear(x, "output_gate")
    return b.gated(step.attend(index, b.finished(queries), spec.scale, sinks=sinks), gates, spec.head_dim)


def latent_attention(b: ModelBuilder, spec: LatentAttention, x: Value, step: Step, index: int) -> Value:
    """All heads attend to one head of latents. Their key and value matrices apply to the queries and the results."""
    angles = step.angles(spec.rope, spec.rope.channels)
    latents = b.heads(b.linear(x, "latent"), 1, norm=spec.latent_norm, norm_role="latent_norm")
    rotary_key = b.heads(b.linear(x, "rotary_key"), 1, angles=angles)
    if spec.indexer:
        whole = b.apply("join_channels", b.finished(latents), b.finished(rotary_key))
        step.store(index, index_key(b, spec.indexer, spec.rope, x, step), whole)
    else:
        step.store_latents(index, latents, rotary_key)
    y = b.rms_norm(b.linear(x, "query_latent"), "query_latent_norm", spec.latent_norm) if spec.query_rank else x
    rotary_queries = b.heads(b.linear(y, "rotary_query"), spec.query_heads, angles=angles)
    queries = b.linear_then(b.linear(y, "query", reader="key"), "key", rotary_queries)
    if growth := spec.query_growth:
        queries = b.apply("grow_queries", queries, b.read("positions"), growth.rate, growth.period)
    if (indexer := spec.indexer) and not indexer.is_shared:
        index_queries = b.heads(
            b.linear(y, "index_query"), indexer.heads, angles=step.angles(spec.rope, indexer.head_dim)
        )
        step.select(index, b.finished(index_queries), b.linear(x, "index_weights"), indexer.top_k)
    return b.linear(step.attend(index, queries, spec.scale, reader="value"), "value", reader="output")


def index_key(b: ModelBuilder, spec: Indexer, rope: Rope, x: Value, step: Step) -> Heads:
    if spec.is_shared:
        return b.heads(b.zeros(x, 1), 1)
    key = b.layer_norm(b.linear(x, "index_key"), "index_key_norm", spec.key_norm)
    return b.heads(key, 1, angles=step.angles(rope, spec.head_dim))


def gated_delta_net(b: ModelBuilder, spec: GatedDeltaNet, x: Value, step: Step, index: int) -> Value:
    sizes = spec.key_heads, spec.key_dim, spec.value_heads, spec.value_dim
    mixed, gates, betas, steps = (b.linear(x, role) for role in ("mixed", "output_gate", "beta", "step"))
    mixed = step.recur(index, "convolve", mixed, b.vector("convolution"), *sizes)
    decay = steps, b.vector("decay_rate"), b.vector("step_offset")
    y = step.recur(index, "scan", mixed, betas, *decay, *sizes, spec.cycles_key_heads, spec.key_dim**-0.5)
    return b.gated(y, gates, spec.value_dim, norm=spec.norm, is_silu=True)


def feed_forward(b: ModelBuilder, spec: LayerSpec, x: Value, normed: Value, step: Step) -> tuple[Value, Update]:
    """The layer's MLP, or its shared expert and its routed experts, as an update to the residual `x`."""
    ffn, multiplier = spec.ffn, spec.residual_multiplier
    if isinstance(ffn, Mlp):
        return x, Update(multiplier, dense=b.mlp(normed, ffn))
    shared = b.mlp(normed, ffn.shared_expert, "shared_") if ffn.shared_expert else None
    if shared and ffn.gates_shared_expert:
        shared = b.apply("gate_rows", shared, normed, b.vector("shared_router"))
    return step.experts(x, Update(multiplier, dense=shared), normed, ffn.expert, b.route(normed, ffn.router))


def with_post_norms(b: ModelBuilder, spec: LayerSpec, norm: RmsNorm, x: Value, mixed: Value, step: Step) -> Value:
    """The rest of a layer of Gemma 4, from its mixer's result on. Shared and routed experts have their own norms."""
    ffn, update = spec.ffn, Update(dense=b.rms_norm(mixed, "attention_post_norm", norm))
    if isinstance(ffn, MixtureOfExperts):
        assert ffn.shared_expert
        x, normed = b.add_and_norm(x, update, "experts_norm", spec.ffn_norm)
        routes = b.route(b.rms_norm(x, "router_norm", spec.ffn_norm), ffn.router)
        x, update = step.experts(x, Update(), normed, ffn.expert, routes)
        _, routed = b.add_and_norm(b.zeros(x, x.shape[1]), update, "experts_post_norm", norm)
        shared = b.mlp(b.rms_norm(x, "ffn_norm", spec.ffn_norm), ffn.shared_expert, "shared_")
        _, y = b.add_and_norm(b.rms_norm(shared, "shared_post_norm", norm), Update(dense=routed), "ffn_post_norm", norm)
    else:
        x, normed = b.add_and_norm(x, update, "ffn_norm", spec.ffn_norm)
        y = b.rms_norm(b.mlp(normed, ffn), "ffn_post_norm", norm)
    return b.convert(b.apply("add_and_scale", x, y, b.vector("layer_scale")), x.type)
