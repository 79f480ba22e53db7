"""Describes a model as a list of layers, each of which is a list of blocks.

Bundles store these classes, and those in `layers/` and `vision/`, by name and field, and saved prompts are identified
by them. Renaming one needs a migration, and a new field needs a default that keeps the behaviour from before it.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ktiree.modeling import layers as layer_kinds
from ktiree.modeling import vision as vision_kinds
from ktiree.modeling.arguments import CacheShape, StepSizes
from ktiree.modeling.kernels import Kernels
from ktiree.modeling.layers import (
    CrossAttention,
    DraftProjection,
    Indexer,
    MoE,
    NgramEmbedding,
    Op,
    ResidualConnection,
    RMSNorm,
)
from ktiree.modeling.parameters import expert_names
from ktiree.modeling.vision import VisionTower
from ktiree.tables.activations import Activation
from ktiree.utils.arguments import multiple, require

_PLAIN_CONNECTION = ResidualConnection()


@dataclass(frozen=True)
class Block:
    """Computes `x + post_norm(op(pre_norm(x)))`. Both norms are optional."""

    op: Op
    pre_norm: RMSNorm | None = None
    post_norm: RMSNorm | None = None

    def __post_init__(self) -> None:
        require(self.op.has_dense_result or not self.post_norm, f"{type(self.op).__name__} cannot have a post_norm")


@dataclass(frozen=True)
class Layer:
    blocks: tuple[Block, ...]
    scales_output: bool = False  # Multiplies the residual by a learned scalar.

    def __post_init__(self) -> None:
        names = [block.op.name for block in self.blocks]
        require(len(set(names)) == len(names), f"the blocks of a layer need different names, not {names}")
        require(self.blocks[-1].op.has_dense_result or not self.scales_output, "scales_output cannot follow an MoE")


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """Layers around one residual, and a final norm: what a model and its draft head have in common."""

    hidden_size: int
    layers: tuple[Layer, ...]
    final_norm: RMSNorm
    residual_multiplier: float = 1.0  # Scales each block's result.
    connection: ResidualConnection = _PLAIN_CONNECTION

    @property
    def ops(self) -> list[tuple[int, Op]]:
        """Lists the operation of every block, with the index of its layer."""
        return [(index, block.op) for index, layer in enumerate(self.layers) for block in layer.blocks]

    @property
    def residual_width(self) -> int:
        return self.hidden_size * self.connection.num_streams

    def connection_of(self, op: Op) -> ResidualConnection:
        return _PLAIN_CONNECTION if op.reads_all_streams else self.connection


@dataclass(frozen=True, kw_only=True)
class DraftHead(Decoder):
    """Predicts the token after next. Its layers are numbered on from the model's, and join their cache groups."""

    projection: DraftProjection
    reads_residual: bool = False  # It reads the model's residual, and its own, before the final norm.

    @property
    def has_cache(self) -> bool:
        return any(op.caches for _, op in self.ops)


@dataclass(frozen=True, kw_only=True)
class ModelSpec(Decoder):
    vocab_size: int
    max_positions: int
    tie_word_embeddings: bool = False
    embedding_multiplier: float = 1.0
    logits_divisor: float = 1.0
    logits_softcap: float = 0.0  # Zero is no cap.
    draft_head: DraftHead | None = None
    vision: VisionTower | None = None

    def __post_init__(self) -> None:
        require(
            shapes := {shape for _, op in self.ops for shape in op.caches}, "at least one layer must have attention"
        )
        require(shapes == self.cache_groups.keys(), "the draft head's attention must be like that of a layer")
        for _, op in self.all_ops:
            if isinstance(op, CrossAttention):
                op.source(self.cache_groups)
        require(not (self.indexer and self.indexer.is_shared), "the first layer with attention must have an indexer")
        require(sum(isinstance(op, NgramEmbedding) for _, op in self.ops) < 2, "only one layer may have n-grams")
        is_plain = self.connection == _PLAIN_CONNECTION
        if any(layer.scales_output for layer in self.layers):
            require(is_plain and self.residual_multiplier == 1, "scales_output needs a plain residual connection")
        if not is_plain:
            multiple("hidden_size", self.hidden_size, 32)
        if self.vision and (count := len(self.vision.deepstack_layers)):
            require(is_plain and count < len(self.layers), "the model has no place for the tower's deepstack rows")

    @property
    def all_layers(self) -> tuple[Layer, ...]:
        """Returns the model's layers, followed by those of its draft head."""
        return (*self.layers, *(self.draft_head.layers if self.draft_head else ()))

    @property
    def all_ops(self) -> list[tuple[int, Op]]:
        return [(index, block.op) for index, layer in enumerate(self.all_layers) for block in layer.blocks]

    @property
    def output_role(self) -> str:
        return "embedding" if self.tie_word_embeddings else "head"

    @property
    def draft_width(self) -> int:
        """Counts the channels of a hidden state that the draft head reads."""
        return self.hidden_size * self.draft_head.connection.num_streams if self.draft_head else 0

    def without_draft_head(self) -> "ModelSpec":
        return dataclasses.replace(self, draft_head=None)

    def require_separable_experts(self) -> None:
        """Raises unless its step can be cut into stages, between which other hosts run the experts."""
        for moe in self.moe_layers.values():
            moe.require_separable()
        is_delayed = isinstance(self.connection, layer_kinds.DelayedHyperConnections)
        require(not is_delayed, "DeepSeek-V4.1's blocks pass on more than the residual, so it runs only on one host")

    @property
    def expert_weights(self) -> set[str]:
        """Names the stacks of routed experts, those of the draft head too."""
        return {
            name for index, op in self.all_ops if isinstance(op, MoE) for name in expert_names(index, op.expert.roles)
        }

    @property
    def moe_layers(self) -> dict[int, MoE]:
        return {index: op for index, op in self.ops if isinstance(op, MoE)}

    @property
    def indexer(self) -> Indexer | None:
        """Returns the model's first indexer, if it has one."""
        return next((op.indexer for _, op in self.ops if isinstance(op, layer_kinds.Mixer) and op.indexer), None)

    @property
    def cache_groups(self) -> dict[CacheShape, list[int]]:
        """Lists the layers of each cache group."""
        groups: dict[CacheShape, list[int]] = {}
        for index, op in self.all_ops:
            for shape in op.caches:
                groups.setdefault(shape, []).append(index)
        return groups

    @property
    def state_parts(self) -> dict[tuple[int, str], int]:
        """Gives the floats in each part of a sequence's recurrent state, by layer and name, in the stored order."""
        parts = {
            (index, name): floats
            for index, layer in enumerate(self.all_layers)
            for block in reversed(layer.blocks)
            for name, floats in block.op.state(self.residual_width).items()
        }
        # A sequence that resumes from a snapshot cannot compute its last token again, which the head would need.
        has_snapshots = parts or any(shape.window for shape in self.cache_groups)
        if has_snapshots and self.draft_head and self.draft_head.has_cache:
            parts[len(self.layers), "hidden_state"] = self.draft_width
        return parts

    @property
    def state_floats(self) -> int:
        return sum(self.state_parts.values())

    @property
    def step_sizes(self) -> StepSizes:
        sizes = self.hidden_size, self.residual_width, self.vocab_size
        pool_size = self.indexer.pool_size if self.indexer else 0
        images = self.vision.inputs(self.hidden_size, pool_size) if self.vision else None
        return StepSizes(*sizes, self.cache_groups, self.state_parts, self.draft_width, images)

    def kernels(self) -> Kernels:
        kernels = Kernels()
        for _, op in self.all_ops:
            op.add_kernels(kernels)
        return kernels

    def to_json(self) -> dict[str, Any]:
        """Lists each kind of layer once. Defaults are left out, so that a new field changes no model's JSON."""
        kinds = list(dict.fromkeys(self.layers))
        layers = {"layer_kinds": _to_json(tuple(kinds)), "layers": [kinds.index(each) for each in self.layers]}
        return dict(_to_json(self) | layers)

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "ModelSpec":
        """Raises `LookupError`, `TypeError` or `ValueError` if `fields` are not as `to_json` makes them."""
        fields = dict(fields)
        kinds = fields.pop("layer_kinds")
        model: ModelSpec = _from_json(fields | {"layers": [kinds[index] for index in fields["layers"]]})
        return model


_KINDS = {name: getattr(kinds, name) for kinds in (layer_kinds, vision_kinds) for name in kinds.__all__}
_KINDS |= {kind.__name__: kind for kind in (ModelSpec, DraftHead, Layer, Block, Activation)}


def _to_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_to_json(each) for each in value]
    if not dataclasses.is_dataclass(value):
        return value
    given = [field.name for field in dataclasses.fields(value) if getattr(value, field.name) != field.default]
    return {"kind": type(value).__name__} | {name: _to_json(getattr(value, name)) for name in given}


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(_from_json(each) for each in value)
    if not isinstance(value, dict):
        return value
    return _KINDS[value["kind"]](**{name: _from_json(each) for name, each in value.items() if name != "kind"})
