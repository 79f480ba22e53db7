"""What the operators must compute, in NumPy float64, and helpers to compare with it."""

import ctypes
import gc
import math
import os
from pathlib import Path

import ml_dtypes
import numpy as np

BF16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = [np.dtype(np.float32), np.dtype(np.float16), BF16]


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(np.float32)


def matrices(*shape, seed=0):
    """Weights that keep activations near 1."""
    return normal(*shape, seed=seed, scale=shape[-1] ** -0.5)


def routes(tokens, experts, k, seed=0):
    random = np.random.default_rng(seed)
    ids = np.argsort(random.random((tokens, experts)), axis=1)[:, :k]
    return ids, random.uniform(0.1, 1, (tokens, k)).astype(np.float32)


def wide(array):
    return np.asarray(array).astype(np.float64)


def assert_rows_close(actual, expected, bound):
    """Bounds each row's relative error, so that one wrong row cannot hide among many right ones."""
    assert actual.shape == expected.shape
    errors = np.linalg.norm(wide(actual) - expected, axis=-1)
    wrong = ~(errors <= bound * np.linalg.norm(expected, axis=-1))
    assert not wrong.any(), f"rows {np.argwhere(wrong)[:5].tolist()} of {actual.shape} are off by {errors[wrong][:5]}"


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(actual.view(f"u{actual.itemsize}"), expected.view(f"u{actual.itemsize}"))


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


# With a limit of 1.5 and an alpha of 1.3, where they have those.
ACTIVATIONS = {
    "silu": lambda g, u: g * sigmoid(g) * u,
    "gelu": lambda g, u: g * (1 + np.vectorize(math.erf)(g / 2**0.5)) / 2 * u,
    "gelu_tanh": lambda g, u: g * (1 + np.tanh((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3))) / 2 * u,
    "quick_gelu": lambda g, u: g * sigmoid(1.702 * g) * u,
    "relu2": lambda g, u: np.maximum(g, 0) ** 2 * u,
    "swiglu_oai": lambda g, u: np.minimum(g, 1.5) * sigmoid(1.3 * np.minimum(g, 1.5)) * (np.clip(u, -1.5, 1.5) + 1),
    "swiglu_step": lambda g, u: np.minimum(g * sigmoid(g), 1.5) * np.clip(u, -1.5, 1.5),
}


def experts(x, ids, weights, gate, up, down, activation, biases=(0, 0, 0)):
    """Any kind of them. Without a gate, the activation gets up and ones."""
    y = np.zeros(x.shape)
    for token, route in np.argwhere((ids >= 0) & (ids < len(up))):
        own = ids[token, route]
        gate_bias, up_bias, down_bias = (bias[own] if np.ndim(bias) else bias for bias in biases)
        ups = wide(up[own]) @ x[token] + up_bias
        hidden = activation(ups, 1) if gate is None else activation(wide(gate[own]) @ x[token] + gate_bias, ups)
        y[token] += weights[token, route] * (wide(down[own]) @ hidden + down_bias)
    return y


def mlp(x, gate, up, down, limit=np.inf):
    gates = np.minimum(wide(x) @ wide(gate).T, limit)
    ups = np.clip(wide(x) @ wide(up).T, -limit, limit)
    return (gates / (1 + np.exp(-gates)) * ups) @ wide(down).T


def moe(x, ids, weights, gate, up, down, limit=np.inf):
    y = np.zeros(x.shape)
    for expert in range(len(gate)):
        rows = (ids == expert).any(axis=1)
        share = (wide(weights) * (ids == expert)).sum(axis=1, keepdims=True)
        y[rows] += share[rows] * mlp(x[rows], gate[expert], up[expert], down[expert], limit)
    return y


def attention(queries, keys, values, scale=None):
    """Causal, with the queries as the last positions, over keys and values rounded to f16."""
    return exact_attention(queries, keys.astype(np.float16), values.astype(np.float16), scale)[0]


def exact_attention(queries, keys, values, scale=None, causal=True, visible=True):
    """The result, and the log-sum-exp. `visible` is [heads, tokens]."""
    keys, values = (wide(array).repeat(queries.shape[1] // keys.shape[1], axis=1) for array in (keys, values))
    scores = np.einsum("thd,shd->ths", wide(queries), keys) * (scale or queries.shape[2] ** -0.5)
    scores = np.where(visible, scores, -np.inf)
    if causal:
        positions = np.arange(len(keys) - len(queries), len(keys))
        scores = np.where(np.arange(len(keys)) <= positions[:, None, None], scores, -np.inf)
    return np.einsum("ths,shd->thd", softmax(scores), values), np.logaddexp.reduce(scores, axis=-1)


def block_score(query, keys, importance, sparse):
    """For one head. Anchors are kept in f16."""
    count = sparse.anchor_keys
    if sparse.anchor == "quest":
        return np.maximum(*(query * each.astype(np.float16) for each in (keys.max(axis=0), keys.min(axis=0)))).sum()
    if sparse.anchor == "fixed":
        keys = keys[:: 64 // count][:count]
    elif sparse.anchor == "dynamic":
        keys = keys[np.argsort(-importance, kind="stable")[:count]]
    return query @ (keys.max(axis=0) if sparse.anchor == "block_max" else keys.mean(axis=0)).astype(np.float16)


def selected_tokens(queries, keys, importance, sparse):
    """Which tokens [heads, tokens] a fresh selection attends to."""
    heads, candidates = queries.shape[1], range(sparse.initial, len(keys) // 64 - sparse.local)
    group, mean = heads // keys.shape[1], wide(queries).mean(axis=0)
    importance = np.zeros((len(keys), heads)) if importance is None else importance
    together = {"layer": heads, "kv_head": group, "query_head": 1}[sparse.retrieval]
    visible = np.ones((heads, len(keys)), bool)
    for first in range(0, heads, together):
        blocks = [slice(64 * block, 64 * block + 64) for block in candidates]
        scores = [
            sum(
                block_score(mean[head], wide(keys[block, head // group]), importance[block, head], sparse)
                for head in range(first, first + together)
            )
            for block in blocks
        ]
        for loser in np.argsort(np.negative(scores), kind="stable")[sparse.pick :]:
            visible[first : first + together, blocks[loser]] = False
    return visible


def softmax(logits):
    likelihoods = np.exp(wide(logits) - wide(logits).max(axis=-1, keepdims=True))
    return likelihoods / likelihoods.sum(axis=-1, keepdims=True)


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or tens of freed megabytes count, depending on the tests before.
    return os.sysconf("SC_PAGESIZE") * int(Path("/proc/self/statm").read_text().split()[1])
