"""The custom operators `torch.ops.ktiree.*`, which represent calls while torch traces. They have no gradients."""

from collections.abc import Sequence
from typing import Any

import torch

from ktiree.runtime.handles import HasHandle, handle_of, owner_of

_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "f64": torch.float64, "i1": torch.bool}
_TYPES |= {f"{sign}i{bits}": getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)}
_TYPES["index"] = torch.int64
_TENSOR, _NUMBER = -1, -2  # The kinds of an `Operator`'s arguments. Any other kind is a weight's handle.


def _custom(name: str, function: Any, fake: Any) -> Any:
    operator = torch.library.custom_op(f"ktiree::{name}", function, mutates_args=(), device_types="cpu")
    operator.register_fake(fake)
    return operator


def _dense(x: torch.Tensor, outputs: int, handle: int) -> torch.Tensor:
    return owner_of(handle)(x)


def _moe(x: torch.Tensor, expert_ids: torch.Tensor, expert_weights: torch.Tensor, handle: int) -> torch.Tensor:
    return owner_of(handle)(x, expert_ids, expert_weights)


def _rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor,
    residual: torch.Tensor | None,
    bias: torch.Tensor | None,
    norm_bias: torch.Tensor | None,
    eps: float,
    int8_scale: float | None,
    rounding: str,
    function: int,
    runtime: int | None,
) -> list[torch.Tensor]:
    terms = {"residual": residual, "bias": bias, "norm_bias": norm_bias}
    settings = {"eps": eps, "int8_scale": int8_scale, "rounding": rounding}
    result = owner_of(function)(x, weight, **terms, **settings, runtime=None if runtime is None else owner_of(runtime))
    return [result] if residual is None else list(result)


def _fake_rms_norm(
    x: Any, weight: Any, residual: Any, bias: Any, norm_bias: Any, eps: Any, int8_scale: Any, *_: Any
) -> Any:
    normed = x.new_empty(x.shape, dtype=x.dtype if int8_scale is None else torch.int8)
    return [normed] if residual is None else [normed, x.new_empty(x.shape)]


def _operator(tensors: list[torch.Tensor], kinds: list[int], handle: int) -> list[torch.Tensor]:
    given = zip(_arguments(tensors, kinds), kinds, strict=True)
    results = owner_of(handle)(*(each.item() if kind == _NUMBER else each for each, kind in given))
    listed = results if isinstance(results, tuple) else [results]
    wanted = owner_of(handle)._signature.results
    return [torch.as_tensor(each, dtype=_TYPES[result.element]) for each, result in zip(listed, wanted, strict=True)]


def _fake_operator(tensors: list[Any], kinds: list[int], handle: int) -> list[Any]:
    arguments = _arguments(tensors, kinds)

    def size(known: int | None, origin: list[int] | None) -> Any:
        if known is not None:
            return known
        return arguments[origin[0]].shape[origin[1]] if origin else torch.library.get_ctx().new_dynamic_size()

    return [
        torch.empty(list(map(size, result.shape or (), result.sizes_from)), dtype=_TYPES[result.element])
        for result in owner_of(int(handle))._signature.results
    ]


def _arguments(tensors: Sequence[Any], kinds: Sequence[int]) -> list[Any]:
    given = iter(tensors)
    return [next(given) if kind < 0 else owner_of(int(kind)) for kind in kinds]


DENSE = {
    name: _custom(name, _dense, lambda x, outputs, handle: x.new_empty((*x.shape[:-1], outputs)))
    for name in ("linear", "mlp")
}
moe = _custom("moe", _moe, lambda x, expert_ids, expert_weights, handle: x.new_empty(x.shape))
rms_norm = _custom("rms_norm", _rms_norm, _fake_rms_norm)
_custom_operator = _custom("operator", _operator, _fake_operator)


def detached(value: Any) -> Any:
    return None if value is None else torch.as_tensor(value).detach()


def operator(owner: HasHandle, arguments: Sequence[Any]) -> Any:
    tensors, kinds = [], []
    for each in arguments:
        if isinstance(each, HasHandle):
            kinds.append(handle_of(each))
        elif isinstance(each, int | float):
            kinds.append(_NUMBER)
            tensors.append(torch.tensor(each, dtype=torch.float64 if isinstance(each, float) else None))
        else:
            kinds.append(_TENSOR)
            tensors.append(detached(each))
    results = _custom_operator(tensors, kinds, handle_of(owner))
    return results[0] if len(results) == 1 else tuple(results)
