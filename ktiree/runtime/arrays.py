"""Validates the caller's NumPy arrays and torch tensors, and returns results of the same kind."""

import sys
from typing import Any, Protocol, TypeVar

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.runtime.buffers import FLOAT_NAMES, FLOAT_TYPES, Array, aligned


class _HasShape(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


_Shaped = TypeVar("_Shaped", bound=_HasShape)


def as_array(name: str, value: Any) -> Array:
    """Returns `value` as a NumPy array, without a copy where possible."""
    if is_tensor(value):
        return _view_tensor(name, value)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{name} must be an array: {error}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def activations(name: str, value: Any, *shape: int | str) -> Array:
    """Checks an f32, f16 or bf16 input. A string in `shape` matches any size."""
    array = as_array(name, value)
    if array.dtype not in FLOAT_NAMES:
        raise ArgumentError(f"{name} must be float32, float16 or bfloat16, not {array.dtype}")
    return with_shape(name, array, shape)


def floats(name: str, value: Any) -> Array:
    """Checks an input of any float type, and converts it to f32 unless it is f16 or bf16."""
    array = as_array(name, value)
    if array.dtype in FLOAT_NAMES:
        return array
    if array.dtype.kind != "f":
        raise ArgumentError(f"{name} must hold floats, not {array.dtype}")
    with np.errstate(over="ignore"):
        return aligned(array, np.float32)


def integers(name: str, value: Any, *shape: int | str) -> Array:
    array = as_array(name, value)
    if array.dtype.kind not in "iu" and array.size:
        raise ArgumentError(f"{name} must hold integers, not {array.dtype}")
    return with_shape(name, array, shape)


def indices(name: str, value: Any, count: int) -> list[int]:
    """Checks a non-empty list of indices below `count`."""
    array = integers(name, value, "N")
    if not array.size or array.min() < 0 or array.max() >= count:
        raise ArgumentError(f"{name} must list one or more numbers from 0 to {count - 1}")
    return list(array.tolist())


def token_ids(name: str, value: Any, vocabulary: int) -> list[int]:
    tokens = integers(name, list(value) if isinstance(value, set | frozenset) else value, "N")
    if len(unknown := tokens[(tokens < 0) | (tokens >= vocabulary)]):
        raise ArgumentError(f"{name}: the token id {unknown[0]} is outside the model's vocabulary of {vocabulary}")
    return list(tokens.tolist())


def broadcast_f32(name: str, value: Any, *shape: int) -> Array:
    """Returns an f32 array of `shape`, from an array of that shape or by broadcasting a scalar."""
    array = as_array(name, value)
    array = array.astype(np.float32) if array.dtype.kind in "iu" else floats(name, array)
    return aligned(with_shape(name, array, shape) if array.ndim else np.broadcast_to(array, shape), np.float32)


def with_shape(name: str, array: _Shaped, shape: tuple[int | str, ...]) -> _Shaped:
    actual = array.shape
    fits = len(actual) == len(shape)
    for size, wanted in zip(actual, shape, strict=False):  # This runs in every call, and all() is 3x slower.
        fits &= size == wanted or isinstance(wanted, str)
    if not fits:
        raise ArgumentError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(actual)}")
    return array


def like(result: Array, original: Any) -> Any:
    """Returns `result` as a torch tensor if `original` is a tensor, and otherwise unchanged."""
    return as_tensor(result) if is_tensor(original) else result


def as_tensor(result: Array) -> Any:
    torch = sys.modules["torch"]
    if result.dtype == FLOAT_TYPES["bf16"]:
        return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(result)


def writable(name: str, value: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Checks an `out=` argument, and returns a view of it."""
    if not (isinstance(value, np.ndarray) or is_tensor(value)):
        raise ArgumentError(f"{name} must be a NumPy array or a torch tensor, not {type(value).__name__}")
    array = value if isinstance(value, np.ndarray) else _view_tensor(name, value)
    if array.dtype != dtype:
        raise ArgumentError(f"{name} must be {dtype} like x, not {array.dtype}")
    if not array.flags.writeable:
        raise ArgumentError(f"{name} is read-only")
    return with_shape(name, array, shape)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # If torch has not been imported, `value` cannot be a tensor.
    return torch is not None and isinstance(value, torch.Tensor)


def _view_tensor(name: str, tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if not tensor.is_cpu:
        raise ArgumentError(f"{name} must be on the CPU, not on {tensor.device}")
    try:
        if tensor.dtype is torch.bfloat16:
            return np.asarray(tensor.view(torch.int16).numpy()).view(FLOAT_TYPES["bf16"])
        return np.asarray((tensor.detach() if tensor.requires_grad else tensor).numpy())
    except (TypeError, RuntimeError) as error:
        raise ArgumentError(f"{name} is a tensor that ktiree cannot read: {error}") from None
