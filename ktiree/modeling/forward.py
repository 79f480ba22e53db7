"""The forward pass, for every family, cache and entry point. Running it emits the MLIR of one step.

Activations are float32 rows, [tokens, features], and `b.apply` calls a kernel of `kernels_mlir/` by its name. Each
dispatch costs a barrier among all cores, so small operations are left to the kernel that follows them: a `Residual`
carries its pending addition to the next norm, and `Heads` carry their norm and RoPE to whatever takes them.
"""

from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import ModelBuilder, Residual
from ktiree.modeling.spec import Block, Decoder, DraftHead, ModelSpec
from ktiree.modeling.step import Step


def forward(b: ModelBuilder, model: ModelSpec, step: Step) -> None:
    """Adds a packed batch of tokens to the KV cache, and writes the logits of the rows that are wanted."""
    embeddings = step.with_images(b.embed(b.read("tokens"), model.embedding_multiplier))
    residual = _run_layers(b, model, step, model.connection.expand(b, embeddings))
    if model.draft_head and step.gives_hidden_states:
        hidden_states, for_head = _finish_for_head(b, model, model.draft_head, residual)
        b.write("hidden_states", for_head)
    else:
        hidden_states = _finish(b, model, residual)
    logits = b.linear(step.after_layers(hidden_states), model.output_role)
    if model.logits_divisor != 1:
        logits = b.apply("divide", logits, model.logits_divisor)
    b.write("logits", b.apply("soft_cap", logits, model.logits_softcap) if model.logits_softcap else logits)


def draft(b: ModelBuilder, model: ModelSpec, step: Step) -> None:
    """Predicts what follows each token, from it and the hidden state before it, within part of the vocabulary."""
    head, groups = model.draft_head, b.read("vocab_groups")
    assert head
    residual = _run_draft_head(b, model, head, step)
    with b.resized(head.hidden_size), b.layer(len(model.layers)):
        hidden_states, for_head = _finish_for_head(b, head, head, residual)
        for_head = head.projection.leave(b, for_head)
        logits = b.linear_by_groups(hidden_states, "head", groups) if b.has("head") else None
    b.write("next_hidden_states", for_head)
    b.write("draft_logits", logits or b.linear_by_groups(hidden_states, model.output_role, groups))


def draft_store(b: ModelBuilder, model: ModelSpec, step: Step) -> None:
    """Only adds tokens to the draft head's cache. The compiler drops the rest of its layer, whose result is unused."""
    assert model.draft_head
    _run_draft_head(b, model, model.draft_head, step)


def _run_draft_head(b: ModelBuilder, model: ModelSpec, head: DraftHead, step: Step) -> Residual:
    embeddings, first = b.embed(b.read("tokens"), model.embedding_multiplier), len(model.layers)
    with b.resized(head.hidden_size):
        with b.layer(first):
            x = head.projection.enter(b, embeddings, b.read("hidden_states"))
        return _run_layers(b, head, step, x, first)


def _run_layers(b: ModelBuilder, decoder: Decoder, step: Step, x: Value, first_index: int = 0) -> Residual:
    residual, later = Residual(x), [op for _, op in decoder.ops]
    for index, layer in enumerate(decoder.layers):
        with b.layer(first_index + index):
            for block in layer.blocks:
                later = later[1:]
                step.is_last_mixer = all(op.reads_only_its_row for op in later)
                residual = _run_block(b, decoder, step, block, residual)
            if layer.scales_output:
                assert residual.dense
                scaled = b.apply("add_and_scale", residual.value, residual.dense, b.vector("layer_scale"))
                residual = Residual(b.convert(scaled, residual.value.type))
        residual = step.after_layer(index, residual)
    return residual


def _run_block(b: ModelBuilder, decoder: Decoder, step: Step, block: Block, residual: Residual) -> Residual:
    op = block.op
    residual, x = decoder.connection_of(op).read(b, residual, op.name, op.pre_norm_role, block.pre_norm)
    residual = op.forward(b, step, x, residual._replace(multiplier=decoder.residual_multiplier))
    if block.post_norm:
        assert residual.dense
        return residual._replace(dense=b.rms_norm(residual.dense, f"{op.name}_post_norm", block.post_norm))
    return residual


def _finish(b: ModelBuilder, decoder: Decoder, residual: Residual) -> Value:
    """Mixes any residual streams, and applies the final norm."""
    return decoder.connection.read(b, residual, "final", "final_norm", decoder.final_norm)[1]


def _finish_for_head(b: ModelBuilder, decoder: Decoder, head: DraftHead, residual: Residual) -> tuple[Value, Value]:
    """Also returns what the head reads: the same or the residual before its streams are mixed and normalized."""
    if head.connection.num_streams == 1 and not head.reads_residual:
        return (hidden_states := _finish(b, decoder, residual)), hidden_states
    streams = b.add(residual)
    return _finish(b, decoder, Residual(streams)), streams
