"""Loads all of a model's weights from its checkpoint, and accounts for every other tensor in it."""

import dataclasses
import re

from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.errors import warn
from ktiree.modeling.contents import Contents
from ktiree.modeling.loader import ExpertShare, WeightLoader
from ktiree.modeling.spec import ModelSpec
from ktiree.runtime.execution import ExecutionContext
from ktiree.weights.pack import plan_as, plan_import, warn_of_widening, without_rotation
from ktiree.weights.tensors import unexplained

_LAYER = re.compile(r"(?:layers|blk)\.(\d+)\.")
_MTP_HEAD = re.compile(r"^(model\.)?mtp[._]")
_MTP_LAYER = re.compile(r"(?:layers|blk)\.(\d+)\.(?:nextn\.)?(?:eh_proj|enorm)")
_NOT_TEXT = re.compile(
    r"(model\.)?(visual|(vision|audio)_(tower|model)|embed_(vision|audio)|(mm|multi_modal)_projector)\."
)
_CHANGES_LOGITS = re.compile(r"norm|embed|embd|rope|hc_|hyper_|^(lm_head|output)\.")  # Outside the layers.


def plan_weights(
    checkpoint: Checkpoint, weights: str | None, execution: ExecutionContext, share: ExpertShare | None
) -> tuple[Contents, WeightLoader]:
    """Checks that a checkpoint is complete and fits its config. It reads the vectors, and only plans the matrices."""
    model, tensor_map = checkpoint.describe()
    sizes = model.hidden_size, model.residual_width, model.vocab_size
    w = WeightLoader(checkpoint.tensors(), tensor_map, sizes, weights, execution, share)
    with checkpoint.blamed():
        if model.tie_word_embeddings and _has_own_head(w):
            model = dataclasses.replace(model, tie_word_embeddings=False)
        _load_model(w, model)
        _account_for_other_tensors(w.tensors.unread(), len(model.layers))
    warn_of_widening(w.plans.values())
    packings = {name: plan.packing for name, plan in w.plans.items()}
    return Contents(packings, {name: len(values) for name, values in w.vectors.items()}, model), w


def _load_model(w: WeightLoader, model: ModelSpec) -> None:
    # Either of two tied tensors may be the one saved.
    saved = "head" if model.tie_word_embeddings and w.has("head") and not w.has("embedding") else "embedding"
    embedding, format = w.matrix(saved, model.vocab_size, model.hidden_size), w.format(min_bits=8)
    # Its rows are looked up as they are packed, so they can be neither rotated nor in act-order.
    plan = plan_import([embedding], (), format and without_rotation(format))
    w.plans["embedding"] = plan_as(plan.matrices, (), "f16") if plan.packing.reordered else plan
    for w.layer, layer in enumerate(model.layers):
        for block in layer.blocks:
            if block.pre_norm:
                model.connection_of(block.op).load_weights(w, block.op.name, block.op.pre_norm_role)
            block.op.load_weights(w)
            if block.post_norm:
                w.add_norm(f"{block.op.name}_post_norm", model.hidden_size)
        if layer.scales_output:
            w.add_vector("layer_scale", 1)
    w.layer = None
    model.connection.load_weights(w, "final", "final_norm")
    if not model.tie_word_embeddings:
        w.add_linear("head", model.vocab_size, model.hidden_size, min_bits=8)


def _has_own_head(w: WeightLoader) -> bool:
    """Tells whether a head that the config calls tied differs from the embedding, as a fine-tune's often does."""
    if not (w.has("embedding") and w.has("head")):
        return False
    if w.tensors.are_equal(w.stem("embedding"), head := w.stem("head")):
        w.tensors.ignore_duplicates(head)
        return False
    warn(f"the config ties {head} to the embedding, but the two differ, so each is used as it is")
    return True


def _account_for_other_tensors(unread: list[str], layers: int) -> None:
    """Refuses the tensors that would change the logits, and warns of the rest."""
    unread = [name for name in unread if not (_MTP_HEAD.match(name) or _NOT_TEXT.match(name))]
    mtp_layers = {int(match[1]) for match in map(_MTP_LAYER.search, unread) if match}
    ignored = []
    for name in unread:
        layer = _LAYER.search(name)
        if int(layer[1]) < layers if layer else _CHANGES_LOGITS.search(name):
            raise unexplained(name)
        if not (layer and int(layer[1]) in mtp_layers):
            ignored.append(name)
    if ignored:
        others = f" and {len(ignored) - 1:,} more" if len(ignored) > 1 else ""
        warn(f"the tensor {ignored[0]}{others} will be ignored, as the config has no place for that")
