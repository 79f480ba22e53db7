"""What an expert does between its projections. `kernels_mlir/stablehlo/elementwise.mlir` has the arithmetic."""

import math
from dataclasses import dataclass
from typing import Any

from ktiree.errors import ArgumentError
from ktiree.utils import arguments

# Each function's parameters after gate and up. Its place here is how a module is told it, so new ones go last.
FUNCTIONS = {
    "custom": (),
    "silu": (),
    "limited_silu": ("limit",),
    "gelu": (),
    "gelu_tanh": (),
    "relu2": (),
    "swiglu_oai": ("limit", "alpha"),
    "swiglu_step": ("limit",),
}
BUILT_IN = tuple(name for name in FUNCTIONS if name != "custom")
NAMES = tuple(name for name in BUILT_IN if name != "limited_silu")  # That one is "silu" with a limit.
_IN_CONFIGS = {"swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_WITH_LIMITS = ("silu", "swiglu_oai", "swiglu_step")
_OAI_LIMIT, _OAI_ALPHA = 7.0, 1.702


@dataclass(frozen=True, kw_only=True)
class Activation:
    """Bundles store this by its fields. The name "custom" stands for a user's operator."""

    name: str = "silu"
    limit: float = 0.0  # Zero is no limit.
    alpha: float = 0.0
    gated: bool = True  # Otherwise up's product takes the gate's place, and is multiplied by nothing.

    @property
    def function(self) -> str:
        return "limited_silu" if self.name == "silu" and self.limit else self.name

    @property
    def options(self) -> dict[str, Any]:
        """As `MoE` takes it."""
        limit, alpha = (self.limit, self.alpha) if self.name == "swiglu_oai" else (self.limit or None, None)
        return {"activation": self.name, "swiglu_limit": limit, "swiglu_alpha": alpha}

    @property
    def operands(self) -> dict[str, int | float]:
        """As kernels take it."""
        return {
            "activation": list(FUNCTIONS).index(self.function),
            "limit": self.limit or math.inf,
            "alpha": self.alpha,
            "gated": int(self.gated),
        }


def named_activation(name: object, limit: object = None, alpha: object = None, *, gated: bool = True) -> Activation:
    """Checks a user's arguments. A limit or an alpha of None is the activation's default."""
    name = arguments.choice("activation", name, NAMES)
    is_oai = name == "swiglu_oai"
    limit = _OAI_LIMIT * is_oai if limit is None else arguments.real("swiglu_limit", limit, 0)
    if alpha is not None and not is_oai:
        raise ArgumentError(f'swiglu_alpha is for the activation "swiglu_oai", not {name!r}')
    alpha = _OAI_ALPHA * is_oai if alpha is None else arguments.real("swiglu_alpha", alpha, 0, 1e30)
    if limit and name not in _WITH_LIMITS:
        raise ArgumentError(f"swiglu_limit is for the activations {', '.join(_WITH_LIMITS)}, not {name!r}")
    if not gated and (limit or name.startswith("swiglu")):
        raise ArgumentError(f"{'swiglu_limit' if name == 'silu' else name} needs a gate")
    return Activation(name=name, limit=limit, alpha=alpha, gated=gated)


def name_in_config(key: str, value: object) -> str:
    """The name here of what transformers' configs call `value`."""
    name = arguments.choice(key, value, [*NAMES, *_IN_CONFIGS])
    return _IN_CONFIGS.get(name, name)
