"""Loads all of a model's weights from its checkpoint, and accounts for every other tensor in it."""

import dataclasses
import re
from collections.abc import Callable

from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.checkpoints.draft_heads import FoundHead, find_draft_head
from ktiree.checkpoints.towers import find_tower, plan_tower
from ktiree.errors import CheckpointError, HubError, warn
from ktiree.modeling.contents import Contents
from ktiree.modeling.loader import ExpertShare, WeightLoader
from ktiree.modeling.parameters import VISION
from ktiree.modeling.spec import Decoder, DraftHead, ModelSpec
from ktiree.runtime.execution import ExecutionContext
from ktiree.weights.pack import plan_as, plan_import, warn_of_widening, without_rotation
from ktiree.weights.tensors import unexplained

_LAYER = re.compile(r"(?:layers|blk)\.(\d+)\.")
_MTP_HEAD = re.compile(r"^(model\.)?mtp[._]")
_MTP_LAYER = re.compile(r"(?:layers|blk)\.(\d+)\.(?:nextn\.)?(?:eh_proj|enorm)")
_NOT_TEXT = re.compile(
    r"(model\.)?(visual|(vision|audio)_(tower|model)|embed_(vision|audio)|(mm|multi_modal|vit_large)_projector"
    r"|audio_encoder|speech_embeddings|connector|patch_merge_mlp|vision|aligner|v|a|mm)\.|image_"
)
_CHANGES_LOGITS = re.compile(r"norm|embed|embd|rope|hc_|hyper_|^(lm_head|output)\.")  # Outside the layers.


def plan_weights(
    checkpoint: Checkpoint, weights: str | None, execution: ExecutionContext, share: ExpertShare | None
) -> tuple[Contents, WeightLoader]:
    """Checks that a checkpoint is complete and fits its config. It reads the vectors, and only plans the matrices."""
    model, tensor_map, *_ = checkpoint.describe()
    sizes = model.hidden_size, model.residual_width, model.vocab_size
    w = WeightLoader(checkpoint.tensors(), tensor_map, sizes, weights, execution, share)
    with checkpoint.blamed():
        if model.tie_word_embeddings and _has_own_head(w):
            model = dataclasses.replace(model, tie_word_embeddings=False)
        _load_model(w, model)
        _account_for_other_tensors(w.tensors.unread(), len(model.layers))
    if share is None and (head := find_draft_head(checkpoint)):  # A model that spans hosts does not draft.
        try:
            model = _add_draft_head(w, model, head, weights)
        except CheckpointError as error:
            if checkpoint.named_head or isinstance(error, HubError):
                raise
            warn(f"the model will decode without its draft head: {error}")
    try:
        if share is None and (found := find_tower(checkpoint)):
            if w.missing_for_images:
                raise CheckpointError(f"{checkpoint.path}: there is no tensor {w.missing_for_images[0]}")
            with found.checkpoint.blamed():
                seeing = dataclasses.replace(model, vision=found.description.tower)
            _add_tower_weights(w, plan_tower(found, model, weights, execution))
            model = seeing
    except HubError:
        raise
    except CheckpointError as error:
        warn(f"the model will take no images: {error}")
    warn_of_widening(w.plans.values())
    packings = {name: plan.packing for name, plan in w.plans.items()}
    return Contents(packings, {name: len(values) for name, values in w.vectors.items()}, model), w


def load_all_weights(model: ModelSpec, loader_for: Callable[[int, int, str], WeightLoader]) -> WeightLoader:
    """Loads a model, and any draft head and tower that its description has already.

    `loader_for` takes the hidden size and the width of the residual, and the prefix that the weights will get.
    """
    _load_model(w := loader_for(model.hidden_size, model.residual_width, ""), model)
    if head := model.draft_head:
        _load_draft_head(w, loader_for(head.hidden_size, head.residual_width, ""), model, head)
    if tower := model.vision:
        tower.load_weights(own := loader_for(tower.hidden_size, tower.hidden_size, VISION), model.hidden_size)
        _add_tower_weights(w, own)
    return w


def _add_tower_weights(main: WeightLoader, tower: WeightLoader) -> None:
    main.plans |= {VISION + name: plan for name, plan in tower.plans.items()}
    main.vectors |= {VISION + name: values for name, values in tower.vectors.items()}


def _load_model(w: WeightLoader, model: ModelSpec) -> None:
    # Either of two tied tensors may be the one saved.
    saved = "head" if model.tie_word_embeddings and w.has("head") and not w.has("embedding") else "embedding"
    embedding, format = w.matrix(saved, model.vocab_size, model.hidden_size), w.format(min_bits=8)
    # Its rows are looked up as they are packed, so they can be neither rotated nor in act-order.
    plan = plan_import([embedding], (), format and without_rotation(format))
    w.plans["embedding"] = plan_as(plan.matrices, (), "f16") if plan.packing.reordered else plan
    _load_layers(w, model, 0)
    w.layer = None
    model.connection.load_weights(w, "final", "final_norm")
    if not model.tie_word_embeddings:
        w.add_linear("head", model.vocab_size, model.hidden_size, min_bits=8)


def _load_layers(w: WeightLoader, decoder: Decoder, first_index: int) -> None:
    for w.layer, layer in enumerate(decoder.layers, first_index):
        for block in layer.blocks:
            if block.pre_norm:
                decoder.connection_of(block.op).load_weights(w, block.op.name, block.op.pre_norm_role)
            block.op.load_weights(w)
            if block.post_norm:
                w.add_norm(f"{block.op.name}_post_norm", decoder.hidden_size)
        if layer.scales_output:
            w.add_vector("layer_scale", 1)


def _add_draft_head(main: WeightLoader, model: ModelSpec, found: FoundHead, weights: str | None) -> ModelSpec:
    """Adds the head's weights to the model's, unless it raises."""
    head, tensor_map, counts_from_zero = found.description
    sizes = head.hidden_size, head.residual_width, model.vocab_size
    w = WeightLoader(found.checkpoint.tensors(), tensor_map, sizes, weights, main.execution, None)
    w.first_layer = len(model.layers) if counts_from_zero else 0
    with found.checkpoint.blamed():
        with_head = dataclasses.replace(model, draft_head=head)
        _load_draft_head(main, w, model, head)
    return with_head


def _load_draft_head(main: WeightLoader, w: WeightLoader, model: ModelSpec, head: DraftHead) -> None:
    w.layer = len(model.layers)
    head.projection.load_weights(w, model.hidden_size)
    head.connection.load_weights(w, "final", "final_norm")
    _load_layers(w, head, len(model.layers))
    main.plans |= w.plans
    main.vectors |= w.vectors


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
