"""Finds a model's parameters in its checkpoint, and plans how each is packed."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.checkpoints.experts import find_experts, plan_gated
from ktiree.checkpoints.tensors import unexplained
from ktiree.errors import ArgumentError, warn
from ktiree.layouts import FORMATS, PADDING, formats_of
from ktiree.modeling.config import ModelConfig
from ktiree.modeling.contents import Contents
from ktiree.modeling.spec import GroupedAttention, LatentAttention, MixtureOfExperts, Mlp, Rope, SigmoidRouter
from ktiree.runtime.buffers import Array
from ktiree.runtime.execution import ExecutionContext
from ktiree.weights.matrix import Matrix
from ktiree.weights.pack import Plan, as_floats, plan_as, plan_import, warn_of_widening, without_rotation

# In a model of fewer bits these keep 8 bits: they are a small part of it, and rounding them costs the most accuracy.
_SENSITIVE_ROLES = {"embedding", "head", "key", "value", "latent", "rotary_key"}
_WITH_8_BITS = {"int4": "int8", "int5": "int8", "int6": "int8", "w4a8": "w8a8"}
# In an int4 model these have 6. Every token reads them, and they gain more from a bit than its few experts do.
_IN_6_BITS = {"query", "rotary_query", "output"}
_GATED_ROLES = ("gate", "up", "down")
_LAYER = re.compile(r"(?:layers|blk)\.(\d+)\.")
_DRAFT_HEAD = re.compile(r"^(model\.)?mtp[._]")  # For multi-token prediction, as are layers with these tensors:
_DRAFT_LAYER = re.compile(r"(?:layers|blk)\.(\d+)\.(?:nextn\.)?(?:eh_proj|enorm)")
_MAIN_PATH = re.compile(r"norm|embed|embd|rope|^(lm_head|output)\.")  # Outside the layers, these would change logits.

Share = dict[int, list[int]]  # The experts of each layer that one rank holds.


class Parameters:
    """Checks that a checkpoint is complete and fits its config. It reads only the vectors."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        weights: str | None,
        execution: ExecutionContext,
        share: Share | None,
        *,
        as_in_version_2: bool = False,
    ) -> None:
        """`as_in_version_2` plans as that `PACKING_VERSION` did, which widened more types, and had no int6."""
        self._in_6_bits = set() if as_in_version_2 else _IN_6_BITS
        (self._expert_weights, self._weights), self._execution, self._share = formats_of(weights), execution, share
        self.config, self._family = checkpoint.describe()
        self._tensors = checkpoint.tensors()
        self._tensors.widens_new_types = as_in_version_2
        self._layer: int | None = None
        self.config = self._with_own_head(self.config)
        self._model = self.config.spec()
        self.vectors: dict[str, Array] = {}
        self.plans: dict[str, Plan] = {}
        with checkpoint.blamed():
            self._add_model()
            self._account_for_other_tensors()
        packings = {name: plan.packing for name, plan in self.plans.items()}
        self.contents = Contents(self._model, packings, {name: len(values) for name, values in self.vectors.items()})
        if not as_in_version_2:
            warn_of_widening(self.plans.values())

    def _add_model(self) -> None:
        model, hidden = self._model, self._model.hidden
        self._add("embedding", self._matrix("embedding", model.vocabulary, hidden))
        if self.plans["embedding"].packing.reordered:  # Its rows are looked up as they are packed.
            self.plans["embedding"] = plan_as(self.plans["embedding"].matrices, (), "f16")
        for index, layer in enumerate(model.layers):
            self._layer = index
            self._add_vector("attention_norm", hidden)
            if isinstance(layer.mixer, LatentAttention):
                self._add_latent_attention(layer.mixer)
            else:
                self._add_grouped_attention(layer.mixer)
            self._add_vector("ffn_norm", hidden)
            if isinstance(layer.ffn, Mlp):
                self._add_mlp("", layer.ffn)
            else:
                self._add_experts(index, layer.ffn)
        self._layer = None
        self._add_vector("final_norm", hidden)
        if not model.tied_embedding:
            self._add("head", self._matrix("head", model.vocabulary, hidden))

    def _add_grouped_attention(self, spec: GroupedAttention) -> None:
        hidden, size = self._model.hidden, spec.head_dim
        # The kernels pair channel i with i + size / 2. Those that do not rotate end each half, and stand still.
        still = np.arange(spec.rope.channels, size).reshape(2, -1)
        channels = np.concatenate([self._rotary_order(spec.rope).reshape(2, -1), still], axis=1).reshape(-1)
        orders = {
            "query": _of_each_head(channels, spec.query_heads, size),
            "key": _of_each_head(channels, spec.kv_heads, size),
            "value": np.arange(spec.kv_heads * size),
        }
        start, outputs = 0, sum(map(len, orders.values()))
        for role, order in orders.items():
            self._add_part_of_qkv(role, order, range(start, start + len(order)), outputs, spec.qkv_biases)
            start += len(order)
            if role != "value" and (spec.head_norm or spec.row_norm):
                norm_order = channels if spec.head_norm else order
                self._add_vector(f"{role}_norm", len(norm_order), norm_order)
        self._add_projection("output", hidden, spec.query_heads * size, spec.output_bias)

    def _add_part_of_qkv(self, role: str, order: Array, rows: range, outputs: int, biased: bool) -> None:
        """The matrix and its bias may each be stored alone, or as `rows` of a fused one with so many `outputs`."""
        fused = self._stems("query_key_value")[0] if self._has("query_key_value") else None
        own = self._stems(role)[0]
        if biased and fused and f"{fused}.bias" in self._tensors.stored:
            self._add_vector(f"{role}_bias", outputs, rows.start + order, [f"{fused}.bias"])
            self._tensors.used.add(f"{own}.bias")
        elif biased:
            self._add_vector(f"{role}_bias", len(rows), order, [f"{own}.bias"])
        if fused:
            matrix = self._matrix("query_key_value", outputs, self._model.hidden).rows(rows)
            self._tensors.skip_copy(own)
        else:
            matrix = self._matrix(role, len(rows), self._model.hidden)
        self._add(role, matrix if (np.diff(order) == 1).all() else matrix.rows(order))

    def _add_latent_attention(self, spec: LatentAttention) -> None:
        hidden, heads, rank, plain = self._model.hidden, spec.query_heads, spec.latent_rank, spec.plain_dim
        size, rotary_order = plain + spec.rope.channels, self._rotary_order(spec.rope)
        if spec.query_rank:
            self._add_projection("query_latent", spec.query_rank, hidden)
            self._add_vector("query_latent_norm", spec.query_rank)
        query = self._matrix("query", heads * size, spec.query_rank or hidden)
        self._add("query", query.rows(_of_each_head(np.arange(plain), heads, size)))
        self._add("rotary_query", query.rows(_of_each_head(plain + rotary_order, heads, size)))
        latent = self._matrix("latent", rank + spec.rope.channels, hidden)
        self._add("latent", latent.rows(range(rank)))
        self._add("rotary_key", latent.rows(rank + rotary_order))
        self._add_vector("latent_norm", rank)

        # Keys and values are never expanded. Each head's key matrix, transposed, takes its query to the latents.
        if self._has("key_value") or not self._has("key"):
            self._tensors.skip_copy(*self._stems("key"), *self._stems("value"))
            step = plain + spec.value_dim
            both = self._matrix("key_value", heads * step, rank)
            starts = range(0, heads * step, step)
            keys = [as_floats(both.rows(range(at, at + plain)), self._execution, transposed=True) for at in starts]
            values = [both.rows(range(at + plain, at + step)) for at in starts]
        else:
            keys, values = self._stack("key", heads, rank, plain), self._stack("value", heads, spec.value_dim, rank)
        for role, stack in [("key", keys), ("value", values)]:
            if stack[0].columns is not None:
                stack = [as_floats(matrix, self._execution) for matrix in stack]
            format = self._format(role)
            format = format and without_rotation(format)  # Each head's inputs are encoded as it makes them.
            if format and FORMATS[format].scale and stack[0].shape[1] % PADDING:
                format = None
            self.plans[self._name(role)] = plan_import(stack, (heads,), format)
        self._add_projection("output", hidden, heads * spec.value_dim, spec.output_bias)

    def _add_experts(self, layer: int, spec: MixtureOfExperts) -> None:
        hidden = self._model.hidden
        # Rounding a score can change which experts run.
        self.plans[self._name("router")] = plan_as([self._matrix("router", spec.experts, hidden)], (), "f32")
        if isinstance(spec.router, SigmoidRouter):
            self._add_vector("route_bias", spec.experts)
        stacks = find_experts(self._tensors, layer, spec.experts)
        _require_shape(stacks[0][0].name, stacks[0][0].shape, (spec.expert.intermediate, hidden))
        if self._share is not None:
            stacks = [[stack[expert] for expert in self._share[layer]] for stack in stacks]
        for role, plan in zip(_GATED_ROLES, plan_gated(stacks, (len(stacks[0]),), self._expert_weights), strict=True):
            self.plans[self._name(role)] = plan
        if spec.shared_expert:
            self._add_mlp("shared_", spec.shared_expert)
            if spec.gates_shared_expert:
                self._add_vector("shared_router", hidden)

    def _add_mlp(self, prefix: str, spec: Mlp) -> None:
        widening = spec.intermediate, self._model.hidden
        shapes = {"gate": widening, "up": widening, "down": widening[::-1]}
        matrices = {}
        for role in _GATED_ROLES if spec.activation.gated else ("up", "down"):
            if spec.biases:
                self._add_vector(f"{prefix}{role}_bias", shapes[role][0], names=[f"{self._stem(prefix + role)}.bias"])
            matrices[role] = self._matrix(prefix + role, *shapes[role])
        stacks = [[matrices.get(role, matrices["up"])] for role in _GATED_ROLES]
        plans = dict(zip(_GATED_ROLES, plan_gated(stacks, (), self._weights), strict=True))
        for role, matrix in matrices.items():
            self.plans[name := self._name(prefix + role)] = plans[role]
            if spec.biases and plans[role].matrices[0] is not matrix:  # Its rows are now in the order of down's inputs.
                self.vectors[f"{name}_bias"] = self.vectors[f"{name}_bias"][matrices["down"].columns]

    def _add_projection(self, role: str, outputs: int, inputs: int, biased: bool = False) -> None:
        if biased:
            self._add_vector(f"{role}_bias", outputs, names=[f"{self._stem(role)}.bias"])
        self._add(role, self._matrix(role, outputs, inputs))

    def _add(self, role: str, matrix: Matrix) -> None:
        self.plans[self._name(role)] = plan_import([matrix], (), self._format(role))

    def _add_vector(self, role: str, size: int, order: Array | None = None, names: Sequence[str] = ()) -> None:
        names = names or [stem + suffix for stem in self._stems(role) for suffix in (".weight", ".bias", "")]
        name = next((name for name in names if name in self._tensors.stored), None)
        if name is None:
            raise ArgumentError(
                f"there is no tensor {names[-1] if role == 'route_bias' else names[0]}, which the config calls for"
            )
        values = self._tensors.vector(name)
        _require_shape(f"the tensor {name}", values.shape[values.shape == (1, size) :], (size,))
        self.vectors[self._name(role)] = values.reshape(size)[slice(None) if order is None else order]

    def _matrix(self, role: str, outputs: int, inputs: int) -> Matrix:
        return self._stack(role, 1, outputs, inputs)[0]

    def _stack(self, role: str, count: int, *shape: int) -> list[Matrix]:
        stack = self._tensors.matrices(self._stem(role))
        if len(stack) == 1 < count and stack[0].shape == (count * shape[0], shape[1]):  # As ik_llama.cpp stores heads.
            return [stack[0].rows(range(at, at + shape[0])) for at in range(0, count * shape[0], shape[0])]
        skipped = len(stack) == count == 1
        _require_shape(stack[0].name, (len(stack), *stack[0].shape)[skipped:], (count, *shape)[skipped:])
        return stack

    def _stem(self, role: str) -> str:
        stems = self._stems(role)
        if role == "embedding" and self._model.tied_embedding:
            stems += self._stems("head")  # Either of two tied tensors may be the one saved.
        if stem := self._tensors.first_of(stems):
            return stem
        raise ArgumentError(f"there is no tensor {stems[0]}.weight, which the config calls for")

    def _stems(self, role: str) -> list[str]:
        return [stem.format(layer=self._layer) for stem in self._family.tensors[role]]

    def _name(self, role: str) -> str:
        return role if self._layer is None else f"layers.{self._layer}.{role}"

    def _format(self, role: str) -> str | None:
        if self._weights is None:
            return None
        if self._weights == "int4" and role in self._in_6_bits:
            return "int6"
        format = _WITH_8_BITS.get(self._weights, self._weights) if role in _SENSITIVE_ROLES else self._weights
        return without_rotation(format) if role == "embedding" else format  # Its rows are looked up as they are.

    def _rotary_order(self, rope: Rope) -> Array:
        """The first channel of each rotary pair, and then the second of each."""
        channels = np.arange(rope.channels)
        return channels.reshape(-1, 2).T.reshape(-1) if self._family.interleaves_rope else channels

    def _has(self, role: str) -> bool:
        return role in self._family.tensors and bool(self._tensors.first_of(self._stems(role)))

    def _with_own_head(self, config: ModelConfig) -> ModelConfig:
        """A fine-tuned head is often saved beside a config that still says it is tied. transformers then uses it."""
        if not (config.tied_embedding and self._has("embedding") and self._has("head")):
            return config
        embedding, head = (str(self._tensors.first_of(self._stems(role))) for role in ("embedding", "head"))
        if self._tensors.are_equal(embedding, head):
            self._tensors.skip_copy(head)
            return config
        warn(f"the config ties {head} to the embedding, but the two differ, so each is used as it is")
        return dataclasses.replace(config, tied_embedding=False)

    def _account_for_other_tensors(self) -> None:
        """Refuses those that would change the logits, and warns of the rest."""
        unread = [name for name in self._tensors.unread() if not _DRAFT_HEAD.match(name)]
        drafting = {int(match[1]) for match in map(_DRAFT_LAYER.search, unread) if match}
        ignored = []
        for name in unread:
            layer = _LAYER.search(name)
            if int(layer[1]) < len(self._model.layers) if layer else _MAIN_PATH.search(name):
                raise unexplained(name)
            if not (layer and int(layer[1]) in drafting):
                ignored.append(name)
        if ignored:
            others = f" and {len(ignored) - 1:,} more" if len(ignored) > 1 else ""
            warn(f"the tensor {ignored[0]}{others} will be ignored, as the config has no place for that")


def _of_each_head(channels: Array, heads: int, size: int) -> Array:
    return np.asarray(size * np.arange(heads)[:, None] + channels).reshape(-1)


def _require_shape(name: str, found: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if found != shape:
        raise ArgumentError(f"{name} is {list(found)}, but the config implies {list(shape)}")
