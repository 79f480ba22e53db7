"""The expert layer as a torch module, and as the custom operator `torch.ops.ktiree.moe`."""

import itertools
import weakref
from typing import Any, NoReturn

import torch

from ktiree.errors import ArgumentError, Error
from ktiree.ops import MoE

__all__ = ["Experts"]

# An operator takes only tensors and numbers, so a number stands for the layer.
_layers: "weakref.WeakValueDictionary[int, MoE]" = weakref.WeakValueDictionary()
_handles = itertools.count()


def _moe(x: torch.Tensor, expert_ids: torch.Tensor, expert_weights: torch.Tensor, handle: int) -> torch.Tensor:
    if (layer := _layers.get(handle)) is None:
        raise ArgumentError(f"no Experts module has the handle {handle}")
    return layer(x, expert_ids, expert_weights)


_operator = torch.library.custom_op("ktiree::moe", _moe, mutates_args=(), device_types="cpu")
_operator.register_fake(lambda x, expert_ids, expert_weights, handle: x.new_empty(x.shape))


class Experts(torch.nn.Module):  # type: ignore[misc]
    """A `ktiree.MoE` that `torch.compile` can trace. It has no gradient."""

    def __init__(self, moe: MoE) -> None:
        if not isinstance(moe, MoE):
            raise ArgumentError(f"moe must be a ktiree.MoE, not {type(moe).__name__}")
        super().__init__()
        self.moe, self.handle = moe, next(_handles)
        _layers[self.handle] = moe

    def forward(self, x: torch.Tensor, expert_ids: torch.Tensor, expert_weights: torch.Tensor) -> torch.Tensor:
        """Maps x [T, H] to [T, H], by routes [T, k]."""
        return _operator(x, expert_ids, expert_weights, self.handle)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Experts":
        return self  # Nothing in it ever changes.

    def _save_to_state_dict(self, *arguments: Any) -> NoReturn:
        raise Error(
            "these experts are packed for ktiree, and would be missing from a saved model; load it anew to save it"
        )
