"""Finds a model's parameters in its checkpoint, and plans how each is packed."""

import dataclasses
import re

from ktiree.checkpoints.checkpoint import Checkpoint
from ktiree.checkpoints.mixers import add_mixer
from ktiree.checkpoints.planner import Planner, require_shape
from ktiree.checkpoints.streams import add_branch, add_ngrams
from ktiree.errors import ArgumentError, warn
from ktiree.modeling.config import ModelConfig
from ktiree.modeling.contents import Contents
from ktiree.modeling.spec import LayerSpec, MixtureOfExperts, Mlp, SigmoidRouter
from ktiree.runtime.execution import ExecutionContext
from ktiree.tables.layouts import formats_of
from ktiree.weights.experts import find_experts, plan_gated
from ktiree.weights.pack import plan_as, warn_of_widening
from ktiree.weights.tensors import unexplained

_GATED_ROLES = ("gate", "up", "down")
_LAYER = re.compile(r"(?:layers|blk)\.(\d+)\.")
_DRAFT_HEAD = re.compile(r"^(model\.)?mtp[._]")  # For multi-token prediction, as are layers with these tensors:
_DRAFT_LAYER = re.compile(r"(?:layers|blk)\.(\d+)\.(?:nextn\.)?(?:eh_proj|enorm)")
_NOT_TEXT = re.compile(
    r"(model\.)?(visual|(vision|audio)_(tower|model)|embed_(vision|audio)|(mm|multi_modal)_projector)\."
)
_MAIN_PATH = re.compile(
    r"norm|embed|embd|rope|hc_|hyper_|^(lm_head|output)\."
)  # Outside the layers, these would change logits.

Share = dict[int, list[int]]  # The experts of each layer that one rank holds.


class Parameters:
    """Checks that a checkpoint is complete and fits its config. It reads only the vectors."""

    def __init__(
        self, checkpoint: Checkpoint, weights: str | None, execution: ExecutionContext, share: Share | None
    ) -> None:
        self._expert_weights, weights = formats_of(weights)
        config, family = checkpoint.describe()
        self._tensors, self._share = checkpoint.tensors(), share
        self._p = Planner(self._tensors, family, weights, execution)
        self.config = self._with_own_head(config)
        self._model = self.config.spec()
        self.vectors, self.plans = self._p.vectors, self._p.plans
        with checkpoint.blamed():
            self._add_model()
            self._account_for_other_tensors()
        packings = {name: plan.packing for name, plan in self.plans.items()}
        self.contents = Contents(self._model, packings, {name: len(values) for name, values in self.vectors.items()})
        warn_of_widening(self.plans.values())

    def _add_model(self) -> None:
        p, model, hidden = self._p, self._model, self._model.hidden
        # Either of two tied tensors may be the one saved.
        saved = "head" if model.tied_embedding and p.has("head") and not p.has("embedding") else "embedding"
        p.add("embedding", p.matrix(saved, model.vocabulary, hidden))
        if p.plans["embedding"].packing.reordered:  # Its rows are looked up as they are packed.
            p.plans["embedding"] = plan_as(p.plans["embedding"].matrices, (), "f16")
        for index, layer in enumerate(model.layers):
            p.layer = index
            if layer.ngrams:
                add_ngrams(p, model, layer.ngrams)
            add_branch(p, model, "attention")
            add_mixer(p, layer.mixer, hidden)
            add_branch(p, model, "ffn")
            if layer.post_norm:
                self._add_post_norms(layer)
            if isinstance(layer.ffn, Mlp):
                self._add_mlp("", layer.ffn)
            else:
                self._add_router(layer.ffn)
                self._add_experts(index, layer.ffn)
        p.layer = None
        add_branch(p, model, "final")
        if not model.tied_embedding:
            p.add("head", p.matrix("head", model.vocabulary, hidden))

    def _add_post_norms(self, spec: LayerSpec) -> None:
        p, hidden = self._p, self._model.hidden
        p.add_norm("attention_post_norm", hidden)
        p.add_norm("ffn_post_norm", hidden)
        p.add_vector("layer_scale", 1)
        if isinstance(spec.ffn, MixtureOfExperts):
            for role in ("experts_norm", "experts_post_norm", "shared_post_norm"):
                p.add_norm(role, hidden)
            p.add_values("router_norm", p.values("router_norm", hidden) * hidden**-0.5)

    def _add_router(self, spec: MixtureOfExperts) -> None:
        p = self._p
        if isinstance(spec.router, SigmoidRouter) and spec.router.is_listed:
            p.add_integers("route_table", (self._model.vocabulary, spec.router.top_k), range(spec.experts))
            self._tensors.used.update(p.stems("route_bias"))  # It has no choice to steer.
        elif isinstance(spec.router, SigmoidRouter):
            p.add_vector("route_bias", spec.experts)
        else:
            if spec.router.bias:
                p.add_bias("router", spec.experts)
            if spec.router.scales_experts:
                p.add_vector("expert_scales", spec.experts)
        # Rounding a score can change which experts run.
        p.plans[p.name("router")] = plan_as([p.matrix("router", spec.experts, self._model.hidden)], (), "f32")

    def _add_experts(self, layer: int, spec: MixtureOfExperts) -> None:
        p, hidden = self._p, self._model.hidden
        found = find_experts(self._tensors, layer, spec.experts, with_biases=spec.expert.biases)
        first = found.matrices[0][0]
        require_shape(first.name, first.shape, (spec.expert.intermediate, hidden))
        if spec.expert.biases and not found.biases:
            raise ArgumentError(f"layer {layer}'s experts have no biases, which the config calls for")
        if self._share is not None:
            found = found.only(self._share[layer])
        plans = plan_gated(found.matrices, (len(found.matrices[0]),), self._expert_weights)
        p.plans |= {p.name(role): plan for role, plan in zip(_GATED_ROLES, plans, strict=True)}
        for role, bias in zip(_GATED_ROLES, found.biases, strict=False):
            p.add_values(f"{role}_bias", bias)
        if spec.shared_expert:
            self._add_mlp("shared_", spec.shared_expert)
            if spec.gates_shared_expert:
                p.add_vector("shared_router", hidden)

    def _add_mlp(self, prefix: str, spec: Mlp) -> None:
        p, widening = self._p, (spec.intermediate, self._model.hidden)
        shapes = {"gate": widening, "up": widening, "down": widening[::-1]}
        matrices = {}
        for role in _GATED_ROLES if spec.activation.gated else ("up", "down"):
            if spec.biases:
                p.add_bias(prefix + role, shapes[role][0])
            matrices[role] = p.matrix(prefix + role, *shapes[role])
        stacks = [[matrices.get(role, matrices["up"])] for role in _GATED_ROLES]
        plans = dict(zip(_GATED_ROLES, plan_gated(stacks, (), p.weights), strict=True))
        for role, matrix in matrices.items():
            p.plans[name := p.name(prefix + role)] = plans[role]
            if spec.biases and plans[role].matrices[0] is not matrix:  # Its rows are now in the order of down's inputs.
                p.vectors[f"{name}_bias"] = p.vectors[f"{name}_bias"][matrices["down"].columns]

    def _with_own_head(self, config: ModelConfig) -> ModelConfig:
        """A fine-tuned head is often saved beside a config that still says it is tied. transformers then uses it."""
        if not (config.tied_embedding and self._p.has("embedding") and self._p.has("head")):
            return config
        embedding, head = (str(self._tensors.first_of(self._p.stems(role))) for role in ("embedding", "head"))
        if self._tensors.are_equal(embedding, head):
            self._tensors.skip_copy(head)
            return config
        warn(f"the config ties {head} to the embedding, but the two differ, so each is used as it is")
        return dataclasses.replace(config, tied_embedding=False)

    def _account_for_other_tensors(self) -> None:
        """Refuses those that would change the logits, and warns of the rest."""
        unread = [name for name in self._tensors.unread() if not (_DRAFT_HEAD.match(name) or _NOT_TEXT.match(name))]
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
