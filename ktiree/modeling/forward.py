"""The forward pass, for every family, cache and entry point. Running it emits the MLIR of one step.

Activations are float32 rows, [tokens, features]. `b.apply` calls a kernel of `kernels_mlir/` by its name. Each dispatch
costs a barrier among all cores, so small steps are handed to the operator that follows: an `Update` to the next norm,
and the norm and RoPE of `Heads` to whatever takes them. A `reader` names the weight that a result is meant for.
"""

from ktiree.modeling.mixer_specs import RmsNorm
from ktiree.modeling.mixers import mixer
from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import ModelBuilder, Update
from ktiree.modeling.spec import LayerSpec, MixtureOfExperts, Mlp, ModelSpec
from ktiree.modeling.step import Step
from ktiree.modeling.streams import add_ngrams, as_streams, branch_off


def forward(b: ModelBuilder, model: ModelSpec, step: Step) -> Value:
    """Adds a packed batch of tokens to the KV cache, and gives the logits of the rows that are wanted."""
    x, update = as_streams(b, model.streams, b.embed(b.read("tokens"), model.embedding_multiplier)), Update()
    for index in range(len(model.layers)):
        with b.layer(index):
            x, update = layer(b, model, x, update, step, index)
    _, normed, _ = branch_off(b, model.streams, x, update, "final", model.final_norm)
    logits = b.linear(step.after_layers(normed), "embedding" if model.tied_embedding else "head")
    if model.logits_divisor != 1:
        logits = b.apply("divide", logits, model.logits_divisor)
    return b.apply("soft_cap", logits, model.logits_cap) if model.logits_cap else logits


def layer(b: ModelBuilder, model: ModelSpec, x: Value, update: Update, step: Step, index: int) -> tuple[Value, Update]:
    """Takes and gives the residual, with what is still to be added to it."""
    spec = model.layers[index]
    if spec.ngrams and model.streams:
        x, update = add_ngrams(b, spec.ngrams, model.streams.count, b.add(x, update), step, index), Update()
    x, normed, shares = branch_off(b, model.streams, x, update, "attention", spec.mixer_norm)
    x, mixed = step.after_mixer(index, x), step.after_mixer(index, mixer(b, spec.mixer, normed, step, index))
    if spec.post_norm:
        return with_post_norms(b, spec, spec.post_norm, x, b.linear(mixed, "output"), step), Update()
    update = Update(spec.residual_multiplier, shares and step.after_mixer(index, shares), b.linear(mixed, "output"))
    x, normed, shares = branch_off(b, model.streams, x, update, "ffn", spec.ffn_norm)
    return feed_forward(b, spec, x, normed, Update(spec.residual_multiplier, shares), step)


def feed_forward(
    b: ModelBuilder, spec: LayerSpec, x: Value, normed: Value, update: Update, step: Step
) -> tuple[Value, Update]:
    """Puts the layer's MLP, or its shared expert and its routed experts, into an empty update to the residual `x`."""
    ffn = spec.ffn
    if isinstance(ffn, Mlp):
        return x, update._replace(dense=b.mlp(normed, ffn))
    shared = b.mlp(normed, ffn.shared_expert, "shared_") if ffn.shared_expert else None
    if shared and ffn.gates_shared_expert:
        shared = b.apply("gate_rows", shared, normed, b.vector("shared_router"))
    return step.experts(x, update._replace(dense=shared), normed, ffn.expert, b.route(normed, ffn.router))


def with_post_norms(b: ModelBuilder, spec: LayerSpec, norm: RmsNorm, x: Value, mixed: Value, step: Step) -> Value:
    """The rest of a layer of Gemma 4, from its mixer's result on. Shared and routed experts have their own norms."""
    ffn, update = spec.ffn, Update(dense=b.rms_norm(mixed, "attention_post_norm", norm))
    if isinstance(ffn, MixtureOfExperts):
        assert ffn.shared_expert
        x, normed = b.add_and_norm(x, update, "experts_norm", spec.ffn_norm)
        routes = b.route(b.rms_norm(x, "router_norm", spec.ffn_norm), ffn.router)
        x, update = step.experts(x, Update(), normed, ffn.expert, routes)
        _, routed = b.add_and_norm(b.filled(x, b.hidden), update, "experts_post_norm", norm)
        shared = b.mlp(b.rms_norm(x, "ffn_norm", spec.ffn_norm), ffn.shared_expert, "shared_")
        _, y = b.add_and_norm(b.rms_norm(shared, "shared_post_norm", norm), Update(dense=routed), "ffn_post_norm", norm)
    else:
        x, normed = b.add_and_norm(x, update, "ffn_norm", spec.ffn_norm)
        y = b.rms_norm(b.mlp(normed, ffn), "ffn_post_norm", norm)
    return b.convert(b.apply("add_and_scale", x, y, b.vector("layer_scale")), x.type)
