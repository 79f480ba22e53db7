"""The forward pass, for every family, cache and entry point. Running it emits the MLIR of one step.

Activations are float32: [tokens, features], or [tokens, heads, channels] around attention. `b.apply` calls a kernel of
`kernels_mlir/` by its name.
"""

from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import ModelBuilder, Routes
from ktiree.modeling.spec import (
    GroupedAttention,
    LatentAttention,
    LayerSpec,
    Mlp,
    ModelSpec,
    SigmoidRouter,
    SoftmaxRouter,
)
from ktiree.modeling.step import Step


def forward(b: ModelBuilder, model: ModelSpec, step: Step) -> Value:
    """Adds a packed batch of tokens to the KV cache, and gives the logits of the rows that are wanted."""
    x = b.embed(b.read("tokens"), model.embedding_multiplier)
    for index, spec in enumerate(model.layers):
        with b.layer(index):
            x = layer(b, spec, x, step, index)
    x = b.residual_norm(step.after_layers(x), "final_norm", model.final_norm)
    logits = b.linear(x, "embedding" if model.tied_embedding else "head")
    return b.apply("divide", logits, model.logits_divisor)


def layer(b: ModelBuilder, spec: LayerSpec, x: Value, step: Step, index: int) -> Value:
    normed = b.residual_norm(x, "attention_norm", spec.mixer_norm)
    match spec.mixer:
        case GroupedAttention():
            heads = grouped_attention(b, spec.mixer, normed, step, index)
        case LatentAttention():
            heads = latent_attention(b, spec.mixer, normed, step, index)
    x, mixed = step.after_mixer(index, x, b.apply("join_heads", heads))
    x, normed = b.add_and_norm(x, b.linear(mixed, "output"), spec.residual_multiplier, "ffn_norm", spec.ffn_norm)
    return feed_forward(b, spec, x, normed, step)


def grouped_attention(b: ModelBuilder, spec: GroupedAttention, x: Value, step: Step, index: int) -> Value:
    def rotated(role: str, heads: int) -> Value:
        y = b.linear(x, role)
        if spec.row_norm:
            y = b.rms_norm(y, f"{role}_norm", spec.row_norm)
        y = b.split_heads(y, heads, spec.head_dim)
        if spec.head_norm:
            y = b.head_norm(y, f"{role}_norm", spec.head_norm)
        return step.rope(y, spec.rope, spec.head_dim)

    queries = rotated("query", spec.query_heads)
    keys = rotated("key", spec.kv_heads)
    values = b.split_heads(b.linear(x, "value"), spec.kv_heads, spec.head_dim)
    return step.attend(index, queries, keys, values, spec.scale)


def latent_attention(b: ModelBuilder, spec: LatentAttention, x: Value, step: Step, index: int) -> Value:
    """All heads attend to one head of latents. Their key and value matrices apply to the queries and the results."""

    def rotated(source: Value, role: str, heads: int) -> Value:
        y = b.split_heads(b.linear(source, role), heads, spec.rope.channels)
        return step.rope(y, spec.rope, spec.rope.channels)

    query_input = x
    if spec.query_rank:
        query_input = b.rms_norm(b.linear(x, "query_latent"), "query_latent_norm", spec.latent_norm)
    rotary_queries = rotated(query_input, "rotary_query", spec.query_heads)
    rotary_key = rotated(x, "rotary_key", 1)
    plain_queries = b.split_heads(b.linear(query_input, "query"), spec.query_heads, spec.plain_dim)
    absorbed_queries = b.linear_by_head(plain_queries, "key")
    latents = b.split_heads(b.rms_norm(b.linear(x, "latent"), "latent_norm", spec.latent_norm), 1, spec.latent_rank)

    queries = b.apply("join_channels", absorbed_queries, rotary_queries)
    keys = b.apply("join_channels", latents, rotary_key)
    return b.linear_by_head(step.attend(index, queries, keys, latents, spec.scale), "value")


def feed_forward(b: ModelBuilder, spec: LayerSpec, x: Value, normed: Value, step: Step) -> Value:
    """Adds the layer's MLP, or its shared expert and then its routed experts, to the residual `x`."""
    ffn, multiplier = spec.ffn, spec.residual_multiplier
    if isinstance(ffn, Mlp):
        return b.add(x, b.mlp(normed), multiplier)
    if ffn.shared_expert:
        shared = b.mlp(normed, "shared_")
        if ffn.gates_shared_expert:
            shared = b.apply("gate_rows", shared, normed, b.vector("shared_router"))
        x = b.add(x, shared, multiplier)
    x, routed = step.experts(x, normed, route(b, ffn.router, normed))
    return b.add(x, routed, multiplier)


def route(b: ModelBuilder, router: SoftmaxRouter | SigmoidRouter, x: Value) -> Routes:
    logits = b.linear(x, "router")
    if isinstance(router, SoftmaxRouter):
        return Routes(*b.call("top_k", logits, router.top_k, router.renormalize))
    scores, steered = b.call("sigmoid_scores", logits, b.vector("route_bias"))
    if router.chosen_groups < router.groups:
        steered = b.apply("keep_best_groups", steered, router.groups, router.chosen_groups)
    ids, weights = b.call("pick", steered, scores, router.top_k)
    return Routes(ids, b.apply("scale_routes", weights, router.renormalize, router.scale))
