"""The experts' activation functions. `kernels_mlir/ops/elementwise.mlir` implements them."""

import math
from dataclasses import dataclass
from typing import Any

from ktiree.errors import ArgumentError
from ktiree.utils import arguments

# Each function's parameters after gate and up. Modules identify a function by its index here, so add new ones last.
FUNCTIONS = {
    "custom": (),
    "silu": (),
    "limited_silu": ("limit",),
    "gelu": (),
    "gelu_tanh": (),
    "relu2": (),
    "swiglu_oai": ("limit", "alpha"),
    "swiglu_step": ("limit",),
    "quick_gelu": (),
}
BUILT_IN = tuple(name for name in FUNCTIONS if name != "custom")
NAMES = tuple(name for name in BUILT_IN if name != "limited_silu")  # Users write "silu" with a limit.
_CONFIG_ALIASES = {"swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_CLAMPED = ("silu", "swiglu_oai", "swiglu_step")
_OAI_LIMIT, _OAI_ALPHA = 7.0, 1.702


@dataclass(frozen=True, kw_only=True)
class Activation:
    """An activation function. Bundles store these fields. The name "custom" means a user's `Operator`."""

    name: str = "silu"
    limit: float = 0.0  # Zero is no limit.
    alpha: float = 0.0
    gated: bool = True  # If false, the function is applied to the up projection alone.

    @property
    def function(self) -> str:
        return "limited_silu" if self.name == "silu" and self.limit else self.name

    @property
    def options(self) -> dict[str, Any]:
        """Returns the keyword arguments that select this activation in `MoE`."""
        limit, alpha = (self.limit, self.alpha) if self.name == "swiglu_oai" else (self.limit or None, None)
        return {"activation": self.name, "swiglu_limit": limit, "swiglu_alpha": alpha}

    @property
    def operands(self) -> dict[str, int | float]:
        """Returns the kernel operands that select this activation."""
        return {
            "activation": list(FUNCTIONS).index(self.function),
            "limit": self.limit or math.inf,
            "alpha": self.alpha,
            "gated": int(self.gated),
        }


def named_activation(name: object, limit: object = None, alpha: object = None, *, gated: bool = True) -> Activation:
    """Builds an activation from a user's arguments. A limit or an alpha of None selects the default."""
    name = arguments.choice("activation", name, NAMES)
    is_oai = name == "swiglu_oai"
    default_limit, default_alpha = (_OAI_LIMIT, _OAI_ALPHA) if is_oai else (0.0, 0.0)
    limit = default_limit if limit is None else arguments.real("swiglu_limit", limit, 0)
    if alpha is not None and not is_oai:
        raise ArgumentError(f'swiglu_alpha is for the activation "swiglu_oai", not {name!r}')
    alpha = default_alpha if alpha is None else arguments.real("swiglu_alpha", alpha, 0, 1e30)
    if limit and name not in _CLAMPED:
        raise ArgumentError(f"swiglu_limit is for the activations {', '.join(_CLAMPED)}, not {name!r}")
    if not gated and (limit or name.startswith("swiglu")):
        raise ArgumentError(f"{'swiglu_limit' if name == 'silu' else name} needs a gate")
    return Activation(name=name, limit=limit, alpha=alpha, gated=gated)


def name_in_config(key: str, value: object) -> str:
    """Translates an activation's name in a transformers config to ktiree's name."""
    name = arguments.choice(key, value, [*NAMES, *_CONFIG_ALIASES])
    return _CONFIG_ALIASES.get(name, name)
