"""Compares a target's kernels with NumPy in float64. As a program, it prints the named target's result as JSON."""

import dataclasses
import json
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import ktiree
from ktiree.measuring.random_weights import normal, random_stack
from ktiree.runtime.buffers import Array
from ktiree.tables.layouts import FORMATS, LAYOUTS
from ktiree.weights.weight import arrays_of, packing_of

_ROWS = (
    1,
    2,
    3,
    4,
    7,
    11,
    16,
    17,
    33,
    49,
    97,
)  # The rows of each expert. They cover every code path and partial tiles.
_HIDDEN, _INTERMEDIATE = 768, 256
_ATTENTION_BOUNDS = {"f16": 1e-4, "bf16": 0.01, "q8_0": 5e-4, "q4_0": 1e-4}

_random = np.random.default_rng(0)


class Check(NamedTuple):
    name: str
    result: Array
    expected: Array
    bound: float  # On each row's relative error, as in docs/formats.md.


def check_target(name: str) -> dict[str, dict[str, Any]]:
    found = {}
    with ktiree.Runtime(target=name) as runtime:
        for checks in (_packing, _experts, _attention, _rows):
            for check in checks(runtime):
                norms = np.linalg.norm(check.expected, axis=-1)
                errors = np.linalg.norm(check.result - check.expected, axis=-1) / norms
                error = float(f"{errors.max():.2g}") if np.isfinite(errors).all() else None
                found[check.name] = {"error": error, "bound": check.bound, "passed": bool(errors.max() <= check.bound)}
    return found


def _packing(runtime: "ktiree.Runtime") -> Iterator[Check]:
    import gguf

    values = normal(40, _HIDDEN)
    for format, layout in FORMATS.items():
        restored = ktiree.quantize(values, format, runtime=runtime).dequantize()
        yield Check(f"quantizing to {format}", restored, values, max(1.6 / 2**layout.bits, 0.01))
    for kind in (gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.Q5_0):
        blocks = gguf.quantize(values, kind)
        restored = ktiree.Weight.from_gguf(blocks, kind, runtime=runtime).dequantize()
        yield Check(f"importing {kind.name}", restored, gguf.dequantize(blocks, kind), 0)


def _experts(runtime: "ktiree.Runtime") -> Iterator[Check]:
    ids = _random.permutation(np.repeat(np.arange(len(_ROWS)), _ROWS))[:, None]
    x, shares = normal(len(ids), _HIDDEN), _random.uniform(0.5, 1, ids.shape).astype(np.float32)
    shapes = [(_INTERMEDIATE, _HIDDEN)] * 2 + [(_HIDDEN, _INTERMEDIATE)]
    for format, layout in LAYOUTS.items():
        # Quantized as one matrix and then split, so that the experts differ.
        stacks = [_cut(random_stack(format, runtime, 1, len(_ROWS) * outputs, inputs)) for outputs, inputs in shapes]
        gate, up, down = (stack.dequantize().astype(np.float64) for stack in stacks)
        expected = np.zeros(x.shape)
        for expert in range(len(_ROWS)):
            own = ids[:, 0] == expert
            gates = x[own] @ gate[expert].T
            expected[own] = shares[own] * (gates / (1 + np.exp(-gates)) * (x[own] @ up[expert].T)) @ down[expert].T
        bound = 0.03 if layout.is_integer else 1e-5 if format in ("f16", "f32") else 0.01
        yield Check(f"experts in {format}", ktiree.MoE(*stacks, runtime=runtime)(x, ids, shares), expected, bound)


def _attention(runtime: "ktiree.Runtime") -> Iterator[Check]:
    for dtype, bound in _ATTENTION_BOUNDS.items():
        for heads, depth, width in [(2, 64, 64), (8, 128, 128), (32, 576, 512)]:
            sizes: dict[str, Any] = {"kv_heads": 1, "query_heads": heads, "head_dim": depth, "value_dim": width}
            sequence = ktiree.KVCache(layers=1, **sizes, max_tokens=256, dtype=dtype, runtime=runtime).sequence()
            sequence.append(0, normal(230, 1, depth), normal(230, 1, width))
            keys, values = (each[:, 0].astype(np.float64) for each in sequence.read(0))
            for tokens in (1, 50):
                queries = normal(tokens, heads, depth)
                is_seen = np.tri(tokens, len(keys), len(keys) - tokens)[:, None]
                weights = np.exp(queries @ keys.T * depth**-0.5) * is_seen
                expected = weights @ values / weights.sum(-1, keepdims=True)
                name = f"attention in {dtype}, {heads} heads, {tokens} tokens"
                yield Check(name, sequence.attend(0, queries), expected, bound)


def _rows(runtime: "ktiree.Runtime") -> Iterator[Check]:
    x, weight = normal(9, 200), normal(200)
    expected = x / np.sqrt(np.square(x, dtype=np.float64).mean(-1, keepdims=True)) * weight
    yield Check("RMS norm", ktiree.ops.rms_norm(x, weight, runtime=runtime), expected, 1e-4)


def _cut(stack: "ktiree.Weight") -> "ktiree.Weight":
    _, outputs, inputs = stack.shape
    packing = dataclasses.replace(packing_of(stack), shape=(len(_ROWS), outputs // len(_ROWS), inputs))
    return ktiree.Weight(
        packing, **{name: array.reshape(packing.arrays[name][0]) for name, array in arrays_of(stack).items()}
    )


if __name__ == "__main__":
    print(json.dumps(check_target(sys.argv[1])))
