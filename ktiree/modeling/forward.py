"""The forward pass, for every family, cache and entry point. Running it emits the MLIR of one step.

Activations are float32 rows, [tokens, features]. `b.apply` calls a kernel of `kernels_mlir/` by its name. Each dispatch
costs a barrier among all cores, so small steps are handed to the operator that follows: an `Update` to the next norm,
and the norm and RoPE of `Heads` to whatever takes them. A `reader` names the weight that a result is meant for.
"""

from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import Heads, ModelBuilder, Update
from ktiree.modeling.spec import GroupedAttention, LatentAttention, LayerSpec, Mlp, ModelSpec
from ktiree.modeling.step import Step


def forward(b: ModelBuilder, model: ModelSpec, step: Step) -> Value:
    """Adds a packed batch of tokens to the KV cache, and gives the logits of the rows that are wanted."""
    x, update = b.embed(b.read("tokens"), model.embedding_multiplier), Update()
    for index, spec in enumerate(model.layers):
        with b.layer(index):
            x, update = layer(b, spec, x, update, step, index)
    _, normed = b.add_and_norm(x, update, "final_norm", model.final_norm)
    logits = b.linear(step.after_layers(normed), "embedding" if model.tied_embedding else "head")
    return logits if model.logits_divisor == 1 else b.apply("divide", logits, model.logits_divisor)


def layer(b: ModelBuilder, spec: LayerSpec, x: Value, update: Update, step: Step, index: int) -> tuple[Value, Update]:
    """Takes and gives the residual stream, with what is still to be added to it."""
    x, normed = b.add_and_norm(x, update, "attention_norm", spec.mixer_norm)
    match spec.mixer:
        case GroupedAttention():
            mixed = grouped_attention(b, spec.mixer, normed, step, index)
        case LatentAttention():
            mixed = latent_attention(b, spec.mixer, normed, step, index)
    x, mixed = step.after_mixer(index, x, mixed)
    update = Update(spec.residual_multiplier, dense=b.linear(mixed, "output"))
    x, normed = b.add_and_norm(x, update, "ffn_norm", spec.ffn_norm)
    return feed_forward(b, spec, x, normed, step)


def grouped_attention(b: ModelBuilder, spec: GroupedAttention, x: Value, step: Step, index: int) -> Value:
    def rotated(role: str, count: int) -> Heads:
        y = b.linear(x, role)
        if spec.row_norm:
            y = b.rms_norm(y, f"{role}_norm", spec.row_norm)
        return b.heads(y, count, norm=spec.head_norm, norm_role=f"{role}_norm", angles=angles)

    angles = step.angles(spec.rope, spec.head_dim)
    queries, keys = rotated("query", spec.query_heads), rotated("key", spec.kv_heads)
    step.store(index, keys, b.heads(b.linear(x, "value"), spec.kv_heads))
    return step.attend(index, b.finished(queries), spec.scale, reader="output")


def latent_attention(b: ModelBuilder, spec: LatentAttention, x: Value, step: Step, index: int) -> Value:
    """All heads attend to one head of latents. Their key and value matrices apply to the queries and the results."""
    angles = step.angles(spec.rope, spec.rope.channels)
    latents = b.heads(b.linear(x, "latent"), 1, norm=spec.latent_norm, norm_role="latent_norm")
    step.store_latents(index, latents, b.heads(b.linear(x, "rotary_key"), 1, angles=angles))
    if spec.query_rank:
        x = b.rms_norm(b.linear(x, "query_latent"), "query_latent_norm", spec.latent_norm)
    rotary_queries = b.heads(b.linear(x, "rotary_query"), spec.query_heads, angles=angles)
    queries = b.linear_then(b.linear(x, "query", reader="key"), "key", rotary_queries)
    return b.linear(step.attend(index, queries, spec.scale, reader="value"), "value", reader="output")


def feed_forward(b: ModelBuilder, spec: LayerSpec, x: Value, normed: Value, step: Step) -> tuple[Value, Update]:
    """The layer's MLP, or its shared expert and its routed experts, as an update to the residual `x`."""
    ffn, multiplier = spec.ffn, spec.residual_multiplier
    if isinstance(ffn, Mlp):
        return x, Update(multiplier, dense=b.mlp(normed, ffn))
    shared = b.mlp(normed, ffn.shared_expert, "shared_") if ffn.shared_expert else None
    if shared and ffn.gates_shared_expert:
        shared = b.apply("gate_rows", shared, normed, b.vector("shared_router"))
    return step.experts(x, Update(multiplier, dense=shared), normed, ffn.expert, b.route(normed, ffn.router))
