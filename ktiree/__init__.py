"""CPU kernels for mixture-of-experts models, written in MLIR and compiled ahead of time by IREE."""

import importlib
from typing import TYPE_CHECKING, Any

from ktiree.errors import ArgumentError, CacheFullError, CheckpointError, Error
from ktiree.version import __version__ as __version__

if TYPE_CHECKING:
    from ktiree import ops
    from ktiree.engine.loading import load
    from ktiree.engine.model import Model
    from ktiree.ops import MLP, KVCache, Linear, MoE
    from ktiree.ops.operator import Operator
    from ktiree.runtime.runtime import Runtime
    from ktiree.weights.quantize import quantize
    from ktiree.weights.weight import Weight

__all__ = [
    "MLP",
    "ArgumentError",
    "CacheFullError",
    "CheckpointError",
    "Error",
    "KVCache",
    "Linear",
    "MoE",
    "Model",
    "Operator",
    "Runtime",
    "Weight",
    "load",
    "ops",
    "quantize",
]

# Imported on first use: the wheel's build imports ktiree.compiler where there is no IREE runtime.
_HOMES = {
    "KVCache": "ops",
    "Linear": "ops",
    "MLP": "ops",
    "MoE": "ops",
    "Model": "engine.model",
    "Operator": "ops.operator",
    "Runtime": "runtime.runtime",
    "Weight": "weights.weight",
    "load": "engine.loading",
    "quantize": "weights.quantize",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("ktiree.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'ktiree' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"ktiree.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
