"""The forward pass, for every family, cache and entry point. Running it emits the MLIR of one step.

Activations are float32 rows, [tokens, features], and `b.apply` calls a kernel of `kernels_mlir/` by its name. Each
dispatch costs a barrier among all cores, so small operations are left to the kernel that follows them: a `Residual`
carries its pending addition to the next norm, and `Heads` carry their norm and RoPE to whatever takes them.
"""

from ktiree.modeling.mlir import Value
from ktiree.modeling.operators import ModelBuilder, Residual
from ktiree.modeling.spec import Block, ModelSpec
from ktiree.modeling.step import Step


def forward(b: ModelBuilder, model: ModelSpec, step: Step) -> None:
    """Adds a packed batch of tokens to the KV cache, and writes the logits of the rows that are wanted."""
    embeddings = b.embed(b.read("tokens"), model.embedding_multiplier)
    b.write("logits", compute_logits(b, model, compute_hidden_states(b, model, step, embeddings)))


def compute_hidden_states(b: ModelBuilder, model: ModelSpec, step: Step, embeddings: Value) -> Value:
    """Runs all layers and the final norm, and returns the rows that are wanted."""
    residual = Residual(model.connection.expand(b, embeddings))
    for index, layer in enumerate(model.layers):
        with b.layer(index):
            for position, block in enumerate(layer.blocks):
                is_last_layer, later = index == len(model.layers) - 1, layer.blocks[position + 1 :]
                step.is_last_mixer = is_last_layer and all(each.op.reads_only_its_row for each in later)
                residual = _run_block(b, model, step, block, residual)
            if layer.scales_output:
                assert residual.dense
                scaled = b.apply("add_and_scale", residual.value, residual.dense, b.vector("layer_scale"))
                residual = Residual(b.convert(scaled, residual.value.type))
    return step.after_layers(model.connection.read(b, residual, "final", "final_norm", model.final_norm)[1])


def compute_logits(b: ModelBuilder, model: ModelSpec, hidden_states: Value) -> Value:
    logits = b.linear(hidden_states, "embedding" if model.tie_word_embeddings else "head")
    if model.logits_divisor != 1:
        logits = b.apply("divide", logits, model.logits_divisor)
    return b.apply("soft_cap", logits, model.logits_softcap) if model.logits_softcap else logits


def _run_block(b: ModelBuilder, model: ModelSpec, step: Step, block: Block, residual: Residual) -> Residual:
    op = block.op
    residual, x = model.connection_of(op).read(b, residual, op.name, op.pre_norm_role, block.pre_norm)
    residual = op.forward(b, step, x, residual._replace(multiplier=model.residual_multiplier))
    if block.post_norm:
        assert residual.dense
        return residual._replace(dense=b.rms_norm(residual.dense, f"{op.name}_post_norm", block.post_norm))
    return residual
