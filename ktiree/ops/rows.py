"""The operators without packed weights: RMS norm, RoPE, top-k routing, and merging attention."""

from typing import Any

import numpy as np

from ktiree.errors import ArgumentError
from ktiree.modeling.rope import inverse_frequencies
from ktiree.ops.batches import with_batches
from ktiree.ops.elementwise import computed, quantize_rows, shifted
from ktiree.runtime import arrays
from ktiree.runtime.buffers import FLOAT_NAMES, Array, Buffer, aligned, empty
from ktiree.runtime.execution import ExecutionContext
from ktiree.runtime.handles import HasHandle, handle_of, is_tracing
from ktiree.runtime.runtime import Runtime, execution_of
from ktiree.utils import arguments


@with_batches("x", "residual")
def rms_norm(
    x: Any,
    weight: Any,
    *,
    eps: float = 1e-6,
    residual: Any = None,
    bias: Any = None,
    norm_bias: Any = None,
    int8_scale: float | None = None,
    rounding: str = "half_even",
    runtime: Runtime | None = None,
) -> Any:
    """Returns `r / sqrt(mean(r**2) + eps) * weight + norm_bias`, where r is `x + bias + residual`, for x [T, H].

    With `residual` [T, H], it returns both the result and r. The weight and the biases are [H]. With `int8_scale`, the
    result is quantized as `quantize_rows` does with that scale and `rounding`.
    """
    if is_tracing():
        from ktiree.ops import torch_ops

        tensors = map(torch_ops.detached, (x, weight, residual, bias, norm_bias))
        made = torch_ops.rms_norm(
            *tensors, eps, int8_scale, rounding, handle_of(_RMS_NORM), runtime and handle_of(runtime)
        )
        return made[0] if residual is None else tuple(made)
    execution = execution_of(runtime)
    rows = arrays.activations("x", x, "T", "H")
    norm_weight = arrays.with_shape("weight", arrays.floats("weight", weight), rows.shape[1:])
    eps = arguments.real("eps", eps, 0)
    inputs = [rows]
    if residual is not None:
        inputs.append(arrays.activations("residual", residual, *rows.shape))
        if inputs[1].dtype != rows.dtype:
            raise ArgumentError(f"residual must be {rows.dtype} like x, not {inputs[1].dtype}")
    if is_extended := bias is not None or norm_bias is not None or int8_scale is not None:
        inputs, ones = [aligned(each, np.float32) for each in inputs], np.ones(norm_weight.shape, np.float32)
    if bias is not None:
        inputs[0] = shifted(execution, inputs[0], arrays.broadcast_f32("bias", bias, len(ones)), ones)
    results = [empty(rows.shape, inputs[0].dtype) for _ in inputs]
    if rows.size:
        function = f"{'rms_norm' if residual is None else 'add_rms_norm'}_{FLOAT_NAMES[inputs[0].dtype]}"
        weight_buffer = Buffer(aligned(norm_weight, np.float32))
        execution.call("rows", function, *map(Buffer, inputs), weight_buffer, eps, *map(Buffer, results))
    if norm_bias is not None:
        results[0] = shifted(execution, results[0], arrays.broadcast_f32("norm_bias", norm_bias, len(ones)), ones)
    given = [aligned(result, rows.dtype) if is_extended else result for result in results]
    if int8_scale is not None:
        scale = arguments.real("int8_scale", int8_scale, 1e-30, 1e30)
        given[0] = quantize_rows(results[0], scale, rounding=rounding, runtime=runtime)[0]
    return arrays.like(given[0], x) if residual is None else tuple(arrays.like(each, x) for each in given)


class _RmsNorm(HasHandle):
    """Gives `rms_norm` a handle, by which torch's custom operator calls it."""

    __call__ = staticmethod(rms_norm)


_RMS_NORM = _RmsNorm()


@with_batches("x", "positions", "angles", row_rank=2)
def rope(
    x: Any,
    positions: Any = None,
    *,
    theta: float = 10000.0,
    interleaved: bool = False,
    angles: Any = None,
    runtime: Runtime | None = None,
) -> Any:
    """Applies RoPE to x [T, heads, D] at `positions` [T]. Channel i pairs with i + D/2, as in transformers.

    Args:
        interleaved: Channel 2i pairs with 2i + 1 instead.
        angles: Each token's own cosines and sines, as two arrays [T, D/2], in place of `positions`.
    """
    heads = arrays.activations("x", x, "T", "heads", "D")
    return arrays.like(rotated(execution_of(runtime), heads, positions, theta, interleaved, angles), x)


def rotated(
    execution: ExecutionContext, heads: Array, positions: Any, theta: float, interleaved: bool, angles: Any
) -> Array:
    pairs, odd = divmod(heads.shape[2], 2)
    if odd:
        raise ArgumentError(f"x must have an even number of channels, not {heads.shape[2]}")
    if angles is None:
        places = aligned(arrays.integers("positions", positions, len(heads)), np.int64)
        turns = inverse_frequencies(heads.shape[2], arguments.real("theta", theta, 1)) / (2 * np.pi)
        if not (interleaved and heads.size):
            result = empty(heads.shape, heads.dtype)
            if heads.size:
                execution.call("rows", f"rope_{FLOAT_NAMES[heads.dtype]}", *map(Buffer, (heads, places, turns, result)))
            return result
        angles = [empty((len(heads), pairs), np.float32) for _ in range(2)]
        execution.call("serving", "angles", *map(Buffer, (places, turns, *angles)))
    elif positions is not None or not (isinstance(angles, list | tuple) and len(angles) == 2):
        raise ArgumentError("angles must be a pair of cosines and sines, and come without positions")
    cos_sin = [arrays.with_shape("each of angles", arrays.floats("angles", a), (len(heads), pairs)) for a in angles]
    result = computed(execution, "rotate", heads.shape, np.float32, heads, *cos_sin, int(bool(interleaved)))
    return aligned(result, heads.dtype)


@with_batches("logits")
def top_k_routing(
    logits: Any, k: int, *, renormalize: bool = True, bias: Any = None, runtime: Runtime | None = None
) -> tuple[Any, Any]:
    """Returns the ids (int64) and softmax probabilities (f32) of each token's top-k experts, best first.

    `logits` is [T, E], and the lower id wins a tie. With `renormalize`, a token's weights add up to 1. A `bias` [E] is
    added to the probabilities to select the experts, but does not affect the weights.
    """
    execution = execution_of(runtime)
    scores = aligned(arrays.activations("logits", logits, "T", "E"), np.float32)
    k = arguments.integer("k", k, 1, scores.shape[1])
    ids, weights = empty((len(scores), k), np.int64), empty((len(scores), k), np.float32)
    biases = [] if bias is None else [Buffer(arrays.broadcast_f32("bias", bias, scores.shape[1]))]
    module, function = ("serving", "route_with_bias") if biases else ("rows", "route")
    if len(scores):
        results = Buffer(ids), Buffer(weights)
        execution.call(module, function, Buffer(scores), *biases, k, int(bool(renormalize)), *results)
    return arrays.like(ids, logits), arrays.like(weights, logits)


def merge_attention(parts: Any, *, runtime: Runtime | None = None) -> tuple[Any, Any]:
    """Merges (output, log-sum-exp) pairs for the same queries over different keys into one such pair."""
    execution = execution_of(runtime)
    listed = parts if isinstance(parts, list | tuple) else ()
    if not (listed and all(isinstance(each, list | tuple) and len(each) == 2 for each in listed)):
        raise ArgumentError("parts must list one or more pairs, as attend gives them with return_lse=True")
    first = arrays.activations("each result", parts[0][0], "T", "heads", "D")
    results = np.array([arrays.activations("each result", result, *first.shape) for result, _ in parts], np.float32)
    lses = np.array([arrays.activations("each log-sum-exp", lse, *first.shape[:2]) for _, lse in parts], np.float32)
    result, lse = empty(first.shape, np.float32), empty(first.shape[:2], np.float32)
    if result.size:
        inputs = results.reshape(len(parts), lse.size, -1), lses.reshape(len(parts), -1)
        outputs = result.reshape(lse.size, -1), lse.reshape(-1)
        execution.call("attention", "merge", *map(Buffer, inputs + outputs))
    return arrays.like(aligned(result, first.dtype), parts[0][0]), arrays.like(lse, parts[0][0])
