"""The expert layer as a torch module, and as the custom operator `torch.ops.ktiree.moe`."""

from typing import Any, NoReturn

import torch

from ktiree.errors import ArgumentError, Error
from ktiree.ops import MoE, torch_ops
from ktiree.runtime.handles import handle_of

__all__ = ["Experts"]


class Experts(torch.nn.Module):  # type: ignore[misc]
    """A `ktiree.MoE` that `torch.compile` can trace. It has no gradient."""

    def __init__(self, moe: MoE) -> None:
        if not isinstance(moe, MoE):
            raise ArgumentError(f"moe must be a ktiree.MoE, not {type(moe).__name__}")
        super().__init__()
        self.moe, self.handle = moe, handle_of(moe)

    def forward(self, x: torch.Tensor, expert_ids: torch.Tensor, expert_weights: torch.Tensor) -> torch.Tensor:
        """Applies the experts to x [..., T, H], with top-k ids and weights [..., T, k]."""
        return torch_ops.moe(x, expert_ids, expert_weights, self.handle)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Experts":
        return self  # The module is immutable.

    def _save_to_state_dict(self, *arguments: Any) -> NoReturn:
        raise Error(
            "these experts are packed for ktiree, and would be missing from a saved model; load it anew to save it"
        )
