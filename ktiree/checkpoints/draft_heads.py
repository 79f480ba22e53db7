"""Finds a model's draft head: in its own files, in a file beside them, or in the checkpoint that the user named."""

import contextlib
import re
from typing import NamedTuple

from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.checkpoints.family import HeadDescription
from ktiree.errors import ArgumentError
from ktiree.modeling.spec import ModelSpec
from ktiree.utils.arguments import require

_MTP_NORM = re.compile(r"\.(enorm|pre_fc_norm_embedding)\.weight$")
_DSPARK = re.compile(r"markov_(head|w1)")  # DeepSeek gives these drafters the names of a head for MTP.


class FoundHead(NamedTuple):
    checkpoint: Checkpoint
    description: HeadDescription


def find_draft_head(checkpoint: Checkpoint) -> FoundHead | None:
    """Raises `CheckpointError` only if the user named a head that is not this model's."""
    description = checkpoint.describe()
    if named := checkpoint.named_head:
        with named.blamed():
            return _as_head(named, checkpoint)
    if description.mtp:
        with contextlib.suppress(ArgumentError):
            return _as_head(checkpoint, checkpoint)
    for other in checkpoint.heads_beside if description.mtp or description.assistant else ():
        with contextlib.suppress(ArgumentError):
            if _is_as_wide(found := _as_head(other, checkpoint), description.model):
                return found
    return None


def _as_head(source: Checkpoint, checkpoint: Checkpoint) -> FoundHead:
    model, _, mtp, assistant = checkpoint.describe()
    if assistant:
        return FoundHead(source, source.describe_as(assistant))
    if not mtp:
        raise ArgumentError(f"it cannot draft for {checkpoint.name}, whose family has no draft head")
    names = source.tensors().stored
    require(type(source) is type(checkpoint), "a head for multi-token prediction must have its model's file format")
    require(not any(map(_DSPARK.search, names)), "it is a DSpark drafter, which is not supported")
    layer = "mtp." if mtp.counts_from_zero else f".{len(model.layers)}."
    has_head = any(layer in name and _MTP_NORM.search(name) for name in names)
    require(has_head, f"it has no head for multi-token prediction that follows {len(model.layers)} layers")
    return FoundHead(source, mtp)


def _is_as_wide(found: FoundHead, model: ModelSpec) -> bool:
    """Tells whether a GGUF file's head takes this model's embeddings and hidden states."""
    stem = str(found.description.tensors.names["draft_projection"])
    name = f"blk.{len(model.layers)}{stem}.weight" if stem[0] == "." else f"{stem}.weight"
    projection = found.checkpoint.tensors().stored.get(name)
    return projection is not None and projection.value_shape[-1] == 2 * model.hidden_size
