"""The operators without packed weights: RMS norm, RoPE, top-k routing, and merging attention."""

from typing import Any

import numpy as np

from ktiree import arguments
from ktiree.checkpoints.rope import plain_turns
from ktiree.errors import ArgumentError
from ktiree.runtime import arrays
from ktiree.runtime.buffers import FLOAT_NAMES, Buffer, aligned, empty
from ktiree.runtime.runtime import Runtime, kernels_of


def rms_norm(x: Any, weight: Any, *, eps: float = 1e-6, residual: Any = None, runtime: Runtime | None = None) -> Any:
    """`x / sqrt(mean(x**2) + eps) * weight`, for x [T, H] and weight [H].

    With `residual` [T, H], it normalizes `x + residual`, and returns the result and that sum.
    """
    kernels = kernels_of(runtime)
    rows = arrays.activations("x", x, "T", "H")
    gains = arrays.with_shape("weight", arrays.floats("weight", weight), rows.shape[1:])
    eps = arguments.real("eps", eps, 0)
    inputs = [rows]
    if residual is not None:
        inputs.append(arrays.activations("residual", residual, *rows.shape))
        if inputs[1].dtype != rows.dtype:
            raise ArgumentError(f"residual must be {rows.dtype} like x, not {inputs[1].dtype}")
    results = [empty(rows.shape, rows.dtype) for _ in inputs]
    if rows.size:
        function = f"{'rms_norm' if residual is None else 'add_rms_norm'}_{FLOAT_NAMES[rows.dtype]}"
        gains_buffer = Buffer(aligned(gains, np.float32))
        kernels.call("rows", function, *map(Buffer, inputs), gains_buffer, eps, *map(Buffer, results))
    given = tuple(arrays.like(result, x) for result in results)
    return given[0] if residual is None else given


def rope(x: Any, positions: Any, *, theta: float = 10000.0, runtime: Runtime | None = None) -> Any:
    """Rotates x [T, heads, D] to `positions` [T]. Channel i pairs with i + D/2, as in transformers."""
    kernels = kernels_of(runtime)
    heads = arrays.activations("x", x, "T", "heads", "D")
    places = aligned(arrays.integers("positions", positions, len(heads)), np.int64)
    if heads.shape[2] % 2:
        raise ArgumentError(f"x must have an even number of channels, not {heads.shape[2]}")
    turns = plain_turns(heads.shape[2], arguments.real("theta", theta, 1))
    result = empty(heads.shape, heads.dtype)
    if heads.size:
        kernels.call("rows", f"rope_{FLOAT_NAMES[heads.dtype]}", *map(Buffer, (heads, places, turns, result)))
    return arrays.like(result, x)


def top_k_routing(logits: Any, k: int, *, renormalize: bool = True, runtime: Runtime | None = None) -> tuple[Any, Any]:
    """The ids (int64) and softmax probabilities (float32) of each token's k best experts, best first.

    `logits` is [T, E], and the lower id wins a tie. With `renormalize`, a token's weights add up to 1.
    """
    kernels = kernels_of(runtime)
    scores = aligned(arrays.activations("logits", logits, "T", "E"), np.float32)
    k = arguments.integer("k", k, 1, scores.shape[1])
    ids, weights = empty((len(scores), k), np.int64), empty((len(scores), k), np.float32)
    if len(scores):
        kernels.call("rows", "route", Buffer(scores), k, int(bool(renormalize)), Buffer(ids), Buffer(weights))
    return arrays.like(ids, logits), arrays.like(weights, logits)


def merge_attention(parts: Any, *, runtime: Runtime | None = None) -> tuple[Any, Any]:
    """Joins a list of (result, log-sum-exp) pairs of the same queries over different keys into one such pair."""
    kernels = kernels_of(runtime)
    if not (
        isinstance(parts, list | tuple)
        and parts
        and all(isinstance(each, list | tuple) and len(each) == 2 for each in parts)
    ):
        raise ArgumentError("parts must list one or more pairs, as attend gives them with return_lse=True")
    first = arrays.activations("each result", parts[0][0], "T", "heads", "D")
    results = np.array([arrays.activations("each result", result, *first.shape) for result, _ in parts], np.float32)
    lses = np.array([arrays.activations("each log-sum-exp", lse, *first.shape[:2]) for _, lse in parts], np.float32)
    result, lse = empty(first.shape, np.float32), empty(first.shape[:2], np.float32)
    if result.size:
        flat = (
            results.reshape(len(parts), lse.size, -1),
            lses.reshape(len(parts), -1),
            result.reshape(lse.size, -1),
            lse.reshape(-1),
        )
        kernels.call("attention", "merge", *map(Buffer, flat))
    return arrays.like(aligned(result, first.dtype), parts[0][0]), arrays.like(lse, parts[0][0])
