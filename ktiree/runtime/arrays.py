"""Takes the caller's NumPy arrays and torch tensors, and gives results back in kind."""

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
    """A NumPy view of `value`, sharing its memory where it has any."""
    if is_tensor(value):
        return _view_tensor(name, value)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{name} must be an array: {error}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def activations(name: str, value: Any, *shape: int | str) -> Array:
    """Checks an input whose type the result will have. Names in `shape` stand for any size."""
    array = as_array(name, value)
    if array.dtype not in FLOAT_NAMES:
        raise ArgumentError(f"{name} must be float32, float16 or bfloat16, not {array.dtype}")
    return with_shape(name, array, shape)


def floats(name: str, value: Any) -> Array:
    """Checks an input of any float type. One that modules do not read becomes float32."""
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
    """Checks a list of one or more numbers below `count`."""
    array = integers(name, value, "N")
    if not array.size or array.min() < 0 or array.max() >= count:
        raise ArgumentError(f"{name} must list one or more numbers from 0 to {count - 1}")
    return list(array.tolist())


def token_ids(name: str, value: Any, vocabulary: int) -> list[int]:
    tokens = integers(name, list(value) if isinstance(value, set | frozenset) else value, "N")
    if len(unknown := tokens[(tokens < 0) | (tokens >= vocabulary)]):
        raise ArgumentError(f"{name}: the token id {unknown[0]} is outside the model's vocabulary of {vocabulary}")
    return list(tokens.tolist())


def per_item(name: str, value: Any, *shape: int) -> Array:
    """Float32 values of this shape, from those or from one number for all."""
    array = as_array(name, value)
    array = array.astype(np.float32) if array.dtype.kind in "iu" else floats(name, array)
    return aligned(with_shape(name, array, shape) if array.ndim else np.broadcast_to(array, shape), np.float32)


def with_shape(name: str, array: _Shaped, shape: tuple[int | str, ...]) -> _Shaped:
    actual = array.shape
    fits = len(actual) == len(shape)
    for size, wanted in zip(actual, shape, strict=False):  # A generator would take thrice as long, in every call.
        fits &= size == wanted or isinstance(wanted, str)
    if not fits:
        raise ArgumentError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(actual)}")
    return array


def like(result: Array, original: Any) -> Any:
    """`result` as a torch tensor if `original` is one."""
    if not is_tensor(original):
        return result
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
    torch = sys.modules.get("torch")  # A caller who has a tensor has imported it.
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
