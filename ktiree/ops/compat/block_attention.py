"""A layer's attention in one call, from the fused QKV projection to the smoothed output."""

from collections.abc import Sequence as Many
from typing import Any, NamedTuple

import numpy as np

from ktiree.errors import ArgumentError, CacheFullError
from ktiree.ipc.messages import LayerSignals
from ktiree.ops.elementwise import rounded, shifted
from ktiree.ops.kv_cache import KVCache, store_of
from ktiree.ops.kv_sequence import Sequence, states_of
from ktiree.ops.kv_store import SequenceState
from ktiree.ops.packed_batch import PackedBatch
from ktiree.ops.rows import rotated
from ktiree.runtime import arrays
from ktiree.runtime.buffers import Array, aligned
from ktiree.utils import arguments


class _Calibration(NamedTuple):
    """A value is stored as `round(x * scale + zero)`."""

    scale: Array
    zero: Array


class BlockAttention:
    """Splits QKV, applies RoPE, appends to one `layer` of a KV cache, and attends, for a batch of sequences.

    Args:
        theta: RoPE's base. `theta` and `interleaved` have the same meaning as in `rope`.
        key_scale: With `value_scale`, makes a q8_0 cache store `round(x * scale + zero)`, clipped to 127. Each scale
            and zero point is a scalar or [kv_heads * channels].
        shift: The result is `(out + shift) * smooth`. Each is a scalar or [query_heads * value_dim].
        signals: Receives a message when the layer's keys and values have been stored.
    """

    def __init__(
        self,
        cache: KVCache,
        layer: int,
        *,
        theta: float = 10000.0,
        interleaved: bool = False,
        key_scale: Any = None,
        value_scale: Any = None,
        key_zero: Any = 0,
        value_zero: Any = 0,
        shift: Any = 0,
        smooth: Any = 1,
        signals: LayerSignals | None = None,
    ) -> None:
        if not (isinstance(cache, KVCache) and isinstance(signals, LayerSignals | None)):
            raise ArgumentError("cache must be a ktiree.KVCache, and signals a ktiree.ops.LayerSignals")
        store = self._store = store_of(cache)
        self._layer, self._theta, self._interleaved, self._signals = layer, theta, interleaved, signals
        width = store.query_heads * store.value_dim
        self._smoothing = [arrays.broadcast_f32(*each, width).copy() for each in [("shift", shift), ("smooth", smooth)]]
        self._int8: list[_Calibration] = []
        if key_scale is not None or value_scale is not None:
            if store.group.format.dtype != "q8_0" or key_scale is None or value_scale is None:
                raise ArgumentError('int8 needs both key_scale and value_scale, and a cache with dtype="q8_0"')
            for side, scale, zero, size in [
                ("key", key_scale, key_zero, store.head_dim),
                ("value", value_scale, value_zero, store.value_dim),
            ]:
                given = (f"{side}_scale", scale), (f"{side}_zero", zero)
                own = _Calibration(*(arrays.broadcast_f32(*each, store.kv_heads * size).copy() for each in given))
                self._int8.append(own)
                if not (np.isfinite(own).all() and (own.scale > 0).all()):
                    raise ArgumentError(f"{side}_scale must be positive and finite, and {side}_zero finite")

    def __call__(
        self, qkv: Any, sequences: Many[Sequence], counts: Any, *, positions: Any = None, angles: Any = None
    ) -> Any:
        """Maps qkv [T, q + k + v] to [T, query_heads * value_dim], for `counts[i]` tokens of each sequence.

        `positions` and `angles` are as in `rope`. By default, positions continue from each sequence's length.
        """
        store, execution = self._store, self._store.execution
        layer = arguments.integer("layer", self._layer, 0, store.layers - 1)
        members = states_of(sequences, store)
        if len(set(members)) < len(members):
            raise ArgumentError("sequences must not name one twice")
        shapes = [
            (store.query_heads, store.head_dim),
            (store.kv_heads, store.head_dim),
            (store.kv_heads, store.value_dim),
        ]
        edges = np.cumsum([heads * size for heads, size in shapes])
        with store.lock:
            cached = [each.lengths[layer] for each in members]
            batch = PackedBatch(arrays.integers("counts", counts, len(members)), cached)
            rows = arrays.activations("qkv", qkv, len(batch.owners), int(edges[-1]))
            parts = np.split(rows, edges[:-1], axis=1)
            queries, keys, values = (
                aligned(part.reshape(len(rows), *shape), np.float32) for part, shape in zip(parts, shapes, strict=True)
            )
            places = batch.positions if positions is None and angles is None else positions
            queries, keys = (
                rotated(execution, each, places, self._theta, self._interleaved, angles) for each in (queries, keys)
            )
            if self._int8:
                keys, values = map(self._quantized, (keys, values), self._int8)
                # The keys' zero points shift all of a query's scores equally, so softmax ignores them.
                queries = self._by_query_head(queries, np.zeros_like(self._int8[0].zero), 1 / self._int8[0].scale)
            self._append(members, batch, keys, values)
            out = store.attend(
                layer, members, queries, batch.counts, scale=None, causal=True, return_lse=False, sparse=None
            )
        if self._int8:
            out = self._by_query_head(out, -self._int8[1].zero, 1 / self._int8[1].scale)
        flat = out.reshape(len(rows), len(self._smoothing[0]))
        return arrays.like(aligned(shifted(execution, flat, self._smoothing[0], self._smoothing[1]), rows.dtype), qkv)

    def _append(self, members: list[SequenceState], batch: PackedBatch, keys: Array, values: Array) -> None:
        """Appends keys and values to all sequences, or to none if the cache is full."""
        try:
            for member, first, end in zip(members, batch.offsets, batch.offsets[1:], strict=False):
                self._store.append(member, self._layer, keys[first:end], values[first:end], are_codes=bool(self._int8))
        except CacheFullError:
            for member, length in zip(members, batch.cached.tolist(), strict=True):
                member.lengths[self._layer] = length
                self._store.manager.truncate(member.allocation, max(member.lengths))
            raise
        if self._signals:
            self._signals.send(self._layer, np.stack([np.arange(len(members)), batch.cached, batch.counts], axis=1))

    def _quantized(self, heads: Array, calibration: _Calibration) -> Array:
        execution, rows = self._store.execution, heads.reshape(len(heads), len(calibration.scale))
        levels = shifted(execution, rows, calibration.zero / calibration.scale, calibration.scale)
        codes = rounded(execution, levels, np.full(len(rows), 127, np.float32), 127.0)
        return aligned(codes.reshape(heads.shape), np.float32)

    def _by_query_head(self, heads: Array, shifts: Array, factors: Array) -> Array:
        """Shifts and scales each query head by the values of its KV head."""
        kv_heads, group = self._store.kv_heads, self._store.query_heads // self._store.kv_heads
        shifts, factors = (each.reshape(kv_heads, -1).repeat(group, axis=0).reshape(-1) for each in (shifts, factors))
        rows = heads.reshape(len(heads), len(shifts))
        return shifted(self._store.execution, rows, shifts, factors).reshape(heads.shape)
