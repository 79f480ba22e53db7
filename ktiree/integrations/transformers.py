"""Importing this registers the experts implementation "ktiree" with transformers."""

import contextlib
import itertools
from typing import Any

import torch
from transformers.integrations import moe as their_moe

from ktiree.errors import ArgumentError
from ktiree.integrations.torch import Experts
from ktiree.ops import MLP, MoE
from ktiree.runtime.runtime import Runtime
from ktiree.tables.activations import NAMES
from ktiree.tables.layouts import check_format, formats_of
from ktiree.weights.quantize import quantize
from ktiree.weights.weight import Weight

__all__ = ["pack_experts"]

_NAME = "ktiree"
_OWN_FORMATS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


def pack_experts(model: Any, *, weights: str | None = None, runtime: Runtime | None = None) -> None:
    """Packs every expert layer now, frees its original weights, and switches the model to ktiree's experts.

    Without this call, a model with `experts_implementation="ktiree"` is packed at its first forward pass, unquantized.
    """
    check_format(weights)
    layers = [module for module in model.modules() if hasattr(module, "is_concatenated")]
    if not layers:
        raise ArgumentError(f"{type(model).__name__} has no layers that take an experts implementation")
    for module in layers:
        if hasattr(module, _NAME):
            raise ArgumentError("this model's experts are packed already; load it anew to choose other weights")
        _require_support(module)  # Check all layers before freeing any.
    model.set_experts_implementation(_NAME)
    for module in layers:
        _pack(module, weights, runtime)


def _forward(module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
    if module.training and torch.is_grad_enabled():
        raise ArgumentError("ktiree's experts cannot be trained; call model.eval(), or use another implementation")
    if not hasattr(module, _NAME):
        _require_support(module)
        _pack(module, None, None)
    return module.ktiree(hidden_states, top_k_index, top_k_weights)


def _require_support(module: Any) -> None:
    lacking = {
        "a norm after each expert": getattr(module, "has_post_expert_norm", False),
        "weights that are split across ranks": getattr(module, "_is_expert_parallel", False),
    }
    if found := [feature for feature, present in lacking.items() if present]:
        raise ArgumentError(f"{type(module).__name__} has {found[0]}, which ktiree's experts do not support")
    for parameter in _parameters(module, "proj"):
        if parameter.dtype not in _OWN_FORMATS or parameter.device.type != "cpu":
            raise ArgumentError(f"ktiree's experts take floats on the CPU, not {parameter.dtype} on {parameter.device}")
    _activation(module)


def _parameters(module: Any, suffix: str) -> list[Any]:
    return [getattr(module, f"{stem}_{suffix}") for stem in ("gate_up" if module.has_gate else "up", "down")]


def _activation(module: Any) -> dict[str, Any]:
    """Returns `MoE`'s activation options. A model can define any activation, so ours are compared numerically."""
    gates = torch.linspace(-200, 200, 1601)
    ups = gates.roll(500)
    both = torch.cat([gates, ups]) if module.is_concatenated else torch.stack([gates, ups], dim=1).flatten()
    theirs = module._apply_gate(both[None])[0] if module.has_gate else module.act_fn(ups)
    limit, alpha = (getattr(module, name, getattr(module, f"swiglu_{name}", None)) for name in ("limit", "alpha"))
    pairs, first, second, last = torch.stack([gates, ups], dim=1), *map(_f32_weight, ([[1, 0]], [[0, 1]], [[1], [0]]))
    for name, settings in itertools.product(NAMES, [(None, None), (limit, None), (limit, alpha)]):
        options: dict[str, Any] = {"activation": name, "swiglu_limit": settings[0], "swiglu_alpha": settings[1]}
        with contextlib.suppress(ArgumentError):
            ours = MLP(first if module.has_gate else None, second, last, **options)(pairs)[:, 0]
            if torch.allclose(ours, theirs.float(), rtol=1e-5, atol=1e-4):
                return options
    raise ArgumentError(f"{type(module).__name__} has an activation other than {', '.join(NAMES)}")


def _f32_weight(matrix: list[list[int]]) -> Weight:
    return quantize(torch.tensor(matrix, dtype=torch.float32, device="cpu"), "f32")


def _by_projection(module: Any, first: Any, down: Any) -> list[Any]:
    """Splits fused parameters into gate (or None), up and down. The second axis holds the outputs."""
    if not module.has_gate:
        return [None, first, down]
    return [*(first.chunk(2, dim=1) if module.is_concatenated else (first[:, ::2], first[:, 1::2])), down]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _pack(module: Any, weights: str | None, runtime: Runtime | None) -> None:
    parameters, options = _parameters(module, "proj"), _activation(module)
    stacks = _by_projection(module, *(each.mT if module.is_transposed else each for each in parameters))
    gate, up, down = (
        None if stack is None else quantize(stack, formats_of(weights)[0] or _OWN_FORMATS[stack.dtype], runtime=runtime)
        for stack in stacks
    )
    if module.has_bias:
        biases = _by_projection(module, *_parameters(module, "proj_bias"))
        options |= dict(zip(("gate_bias", "up_bias", "down_bias"), biases, strict=True))
    module.ktiree = Experts(MoE(gate, up, down, **options, runtime=runtime))
    for parameter in parameters:
        parameter.data = parameter.new_empty(0)


their_moe.ExpertsInterface.register(_NAME, _forward)
