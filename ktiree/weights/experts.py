"""Finds a layer's routed experts, under any of the names that checkpoints give them."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.runtime.buffers import Array
from ktiree.tables.layouts import MAX_EXPERTS
from ktiree.weights.matrix import Matrix
from ktiree.weights.pack import Plan, plan_import
from ktiree.weights.tensors import Tensors, unexplained

_IN_LAYER = (
    r"(?:(?P<block>(?:(?:mlp|block_sparse_moe|ffn|feed_forward|mixer)\.)?)"
    r"(?:experts\.(?:(?P<index>\d+)\.)?|input_linear|moe\.down_proj)"
    r"|ffn_down(?:_exps|\.(?P<gguf_index>\d+))\.)"
)
_EXPERT = re.compile(rf"(?P<stem>(?:(?:model\.|language_model\.)*layers|blk)\.(?P<layer>\d+)\.){_IN_LAYER}")
# Either gate, up and down, or a fused gate_up and down. Names without {e} hold all experts in one stacked tensor.
_NAMING_SCHEMES = [
    ("experts.{e}.gate_proj", "experts.{e}.up_proj", "experts.{e}.down_proj"),
    ("experts.{e}.w1", "experts.{e}.w3", "experts.{e}.w2"),
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear", "output_linear"),
    ("moe.gate_proj", "moe.up_proj", "moe.down_proj"),
    ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"),
    ("ffn_gate_up_exps", "ffn_down_exps"),
    ("ffn_gate.{e}", "ffn_up.{e}", "ffn_down.{e}"),
]
_UNGATED_SCHEMES = [  # Up stands for gate too.
    (up, up, down)
    for up, down in [
        ("experts.{e}.up_proj", "experts.{e}.down_proj"),
        ("experts.up_proj", "experts.down_proj"),
        ("ffn_up_exps", "ffn_down_exps"),
    ]
]


class FoundExperts(NamedTuple):
    """One layer's gate, up and down projections, each with a matrix per expert."""

    matrices: list[list[Matrix]]
    biases: list[Array]  # Each is [experts, outputs]. The list is empty without biases.

    def only(self, experts: Sequence[int]) -> "FoundExperts":
        matrices = [[stack[index] for index in experts] for stack in self.matrices]
        return FoundExperts(matrices, [bias[list(experts)] for bias in self.biases])


def is_in_layer(name: str, layer: int) -> bool:
    return f"layers.{layer}." in name


def find_experts(
    tensors: Tensors,
    layer: int,
    count: int | None,
    *,
    with_biases: bool,
    layer_stem: str | None = None,
    has_gate: bool = True,
) -> FoundExperts:
    """Finds a layer's experts. Biases need `with_biases`.

    By default, the tensors' names show the `count` of experts, and the `layer_stem` with which they begin.
    """
    marks = (f"{layer_stem}.",) * 2 if layer_stem else (f"layers.{layer}.", f"blk.{layer}.")
    pattern = re.compile(f"(?P<stem>{re.escape(marks[0])}){_IN_LAYER}") if layer_stem else _EXPERT
    names = (name for name in tensors.stored if marks[0] in name or marks[1] in name)
    found = list(filter(None, map(pattern.match, names)))
    if not found:
        layers = sorted(int(match["layer"]) for match in map(_EXPERT.match, tensors.stored) if match)
        others = f"; layers {layers[0]} to {layers[-1]} have some" if layers else ""
        raise ArgumentError(f"layer {layer} has no routed experts{others}")
    block = found[0]["stem"] + (found[0]["block"] or "")
    named = 1 + max(int(match["index"] or match["gguf_index"] or 0) for match in found)
    if named > MAX_EXPERTS:
        raise ArgumentError(f"layer {layer} has {named} experts, and the limit is {MAX_EXPERTS}")

    def present(scheme: tuple[str, ...]) -> int:
        return sum(bool(tensors.find_stem([block + stem.format(e=0)])) for stem in scheme)

    schemes: Sequence[tuple[str, ...]] = _NAMING_SCHEMES if has_gate else _UNGATED_SCHEMES
    stems = [_stems(tensors, block + stem, max(named, count or 0)) for stem in max(schemes, key=present)]
    biases = [[tensors.bias(stem) if with_biases else None for stem in own] for own in stems]
    stacks = [[matrix for stem in own for matrix in tensors.matrices(stem)] for own in stems]
    tensors.ignore_duplicates(*(block + stem for scheme in schemes for stem in scheme if "{e}" not in stem))
    is_interleaved = tensors.settings.interleaves_gate and len(stacks) == 2
    if len(stacks) == 2 and _are_transposed(stacks[0][0], stacks[1][0]):
        stacks = [tensors.matrices(stem, transposed=True) for (stem,) in stems]
    has_biases = any(bias is not None for own in biases for bias in own)
    rows = [_bias_rows(*each) for each in zip(biases, stacks, strict=True)] if has_biases else []
    if len(stacks) == 2:
        half = stacks[0][0].shape[0] // 2
        _require_shape(stacks[0], len(stacks[0]), (2 * half, stacks[0][0].shape[1]))
        orders = [np.arange(at, 2 * half, 2) if is_interleaved else range(at * half, (at + 1) * half) for at in (0, 1)]
        stacks[:1] = [[both.rows(order) for both in stacks[0]] for order in orders]
        rows[:1] = [both[:, order] for both in rows[:1] for order in orders]
    intermediate, hidden = stacks[0][0].shape
    for stack, shape in zip(stacks, [(intermediate, hidden)] * 2 + [(hidden, intermediate)], strict=True):
        _require_shape(stack, count or len(stacks[0]), shape)
    if any(each.any() for each in rows) and any(matrix.columns is not None for matrix in stacks[2]):
        raise ArgumentError(f"{stacks[2][0].name} is in act-order, which is not supported for experts with biases")
    return FoundExperts(stacks, rows)


def require_all_read(tensors: Tensors, layer: int) -> None:
    """Raises if `find_experts` has left any tensor of this layer's experts unread."""
    for name in tensors.unread():
        if (match := _EXPERT.match(name)) and int(match["layer"]) == layer:
            raise unexplained(name)


def plan_gated(matrices: Sequence[Sequence[Matrix]], stack: tuple[int, ...], format: str | None) -> list[Plan]:
    """Returns the packing plans of gate, up and down. If gate or up is in act-order, both are packed that way."""
    gate, up, down = (plan_import(each, stack, format) for each in matrices)
    if down.packing.reordered:
        # For a down projection in act-order, permute the rows of gate and up, so that they produce that order.
        gate, up = (_with_rows_for(plan, down) for plan in (gate, up))
    reordered = gate.packing.reordered or up.packing.reordered
    return [
        Plan(plan.matrices, dataclasses.replace(plan.packing, reordered=reordered and plan is not down))
        for plan in (gate, up, down)
    ]


def _are_transposed(gate_up: Matrix, down: Matrix) -> bool:
    """Some families store their experts as [experts, inputs, outputs]. No sizes would fit both ways."""
    can_be = not down.layout.scale or down.layout.name == "fp8"
    return can_be and gate_up.shape == (down.shape[1], 2 * down.shape[0])


def _with_rows_for(plan: Plan, down: Plan) -> Plan:
    pairs = zip(plan.matrices, down.matrices, strict=True)
    return Plan([own if other.columns is None else own.rows(other.columns) for own, other in pairs], plan.packing)


def _stems(tensors: Tensors, pattern: str, count: int) -> list[str]:
    stems = [pattern.format(e=index) for index in range(count if "{e}" in pattern else 1)]
    for stem in stems:
        if not tensors.find_stem([stem]):
            raise ArgumentError(f"the tensor {stem}.weight is missing")
    return stems


def _bias_rows(biases: list[Array | None], stack: list[Matrix]) -> Array:
    """Returns biases [experts, outputs] from per-expert biases or one stacked bias. A missing bias is zero."""
    outputs = stack[0].shape[0]
    shape = (outputs,) if len(biases) == len(stack) > 1 else (len(stack), outputs)
    allowed = [shape, (outputs,)] if len(stack) == 1 else [shape]
    for bias in biases:
        if bias is not None and bias.shape not in allowed:
            raise ArgumentError(f"{stack[0].name} has a bias of {list(bias.shape)}, not {list(shape)}")
    return np.vstack([np.zeros(shape, np.float32) if bias is None else bias for bias in biases])


def _require_shape(stack: list[Matrix], count: int, shape: tuple[int, int]) -> None:
    if len(stack) != count:
        raise ArgumentError(f"{stack[0].name} is of a layer with {len(stack)} experts, not {count}")
    for matrix in stack:
        if matrix.shape != shape:
            raise ArgumentError(
                f"{matrix.name} is {list(matrix.shape)}, but the layer's first gate implies {list(shape)}"
            )
