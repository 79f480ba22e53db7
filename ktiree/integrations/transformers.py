"""Importing this registers the experts implementation "ktiree" with transformers."""

from typing import Any

import torch
from transformers.integrations import moe as their_moe

from ktiree.errors import ArgumentError
from ktiree.integrations.torch import Experts
from ktiree.layouts import check_format
from ktiree.ops import MoE
from ktiree.runtime.runtime import Runtime
from ktiree.weights.quantize import quantize

__all__ = ["pack_experts"]

_NAME = "ktiree"
_OWN_FORMATS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


def pack_experts(model: Any, *, weights: str | None = None, runtime: Runtime | None = None) -> None:
    """Packs every expert layer now, frees its original weights, and has the model use ktiree for it.

    Without this, a model with `experts_implementation="ktiree"` does so at its first call, in its own precision.
    """
    check_format(weights)
    layers = [module for module in model.modules() if hasattr(module, "is_concatenated")]
    if not layers:
        raise ArgumentError(f"{type(model).__name__} has no layers that take an experts implementation")
    for module in layers:
        if hasattr(module, _NAME):
            raise ArgumentError("this model's experts are packed already; load it anew to choose other weights")
        _require_support(module)  # Before any is freed.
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
        "biases": module.has_bias,
        "no gate": not module.has_gate,
        "a norm after each expert": getattr(module, "has_post_expert_norm", False),
        "gate and up rows that alternate": not module.is_concatenated,
        "weights that are split across ranks": getattr(module, "_is_expert_parallel", False),
    }
    if found := [feature for feature, present in lacking.items() if present]:
        raise ArgumentError(f"{type(module).__name__} has {found[0]}, which ktiree's experts do not support")
    # A model can define its activation in any way, so try it.
    gates = torch.linspace(-200, 200, 1601)
    given = module._apply_gate(torch.cat([gates, ups := gates.roll(500)])[None])[0]
    if not torch.allclose(given, torch.nn.functional.silu(gates) * ups, rtol=1e-5, atol=1e-6):
        raise ArgumentError(f"{type(module).__name__} has an activation other than plain SwiGLU")
    for parameter in (module.gate_up_proj, module.down_proj):
        if parameter.dtype not in _OWN_FORMATS or parameter.device.type != "cpu":
            raise ArgumentError(f"ktiree's experts take floats on the CPU, not {parameter.dtype} on {parameter.device}")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _pack(module: Any, weights: str | None, runtime: Runtime | None) -> None:
    parameters = module.gate_up_proj, module.down_proj
    gate_up, down = (each.mT if module.is_transposed else each for each in parameters)
    stacks = *gate_up.chunk(2, dim=1), down
    packed = [quantize(stack, weights or _OWN_FORMATS[stack.dtype], runtime=runtime) for stack in stacks]
    module.ktiree = Experts(MoE(*packed, runtime=runtime))
    for parameter in parameters:
        parameter.data = parameter.new_empty(0)


their_moe.ExpertsInterface.register(_NAME, _forward)
