"""Sparse attention in a `KVCache`, against the definitions of its anchors and selections."""

import dataclasses
import zlib

import numpy as np
import pytest
import reference
from emulation import is_foreign
from reference import assert_rows_close, assert_same_bits, normal
from test_cache_types import DATA, make_cache, rounded, tokens

import ktiree
from ktiree.ops import Sparse

ANCHORS = ["fixed", "block_mean", "block_max", "dynamic", "quest"]
RETRIEVALS = ["layer", "kv_head", "query_head"]
DTYPES = ["f16", "q8_0", "q4_0"]
SMALL = Sparse(pick=2, initial=1, local=1)


def importance(count, seed=0):
    return np.random.default_rng(seed).integers(0, 40, (count, 6)).astype(np.float32)  # With many ties.


def filled(cache, length, seed=0, **options):
    sequence = cache.sequence(**options)
    for layer in range(cache._store.layers):
        sequence.append(layer, *tokens(length, seed + layer))
        sequence.add_importance(layer, importance(length, seed + layer))
    return sequence


def assert_attends(sequence, layer, queries, sparse, visible=None, causal=True):
    """The keys and values that the cache holds are checked elsewhere."""
    keys, values = sequence.read(layer)
    if visible is None:
        visible = reference.selected_tokens(queries, keys, sequence.importance(layer), sparse)
    result, lse = sequence.attend(layer, queries, sparse=sparse, causal=causal, return_lse=True)
    wanted, wanted_lse = reference.exact_attention(queries, keys, values, causal=causal, visible=visible)
    assert_rows_close(result, wanted, 5e-4)
    np.testing.assert_allclose(lse, wanted_lse, atol=5e-4)
    return visible


@pytest.mark.parametrize("retrieval", RETRIEVALS)
@pytest.mark.parametrize("anchor", ANCHORS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_combination(runtime, dtype, anchor, retrieval):
    sparse = Sparse(pick=3, initial=1, local=1, anchor=anchor, anchor_keys=3, retrieval=retrieval)
    cache, (keys, values), rated = make_cache(dtype, runtime, max_tokens=20 * 64), tokens(833), importance(833)
    sequence = cache.sequence(blocks=np.random.default_rng(0).permutation(20))
    for length, count in [(383, 1), (384, 1), (385, 2), (767, 1), (768, 5), (769, 1), (833, 1)]:
        start, queries = sequence.length(1), normal(count, 6, 64, seed=length)
        sequence.append(1, keys[start:length], values[start:length])
        sequence.add_importance(1, rated[:length] * (np.arange(length) >= start)[:, None])
        held = [rounded(dtype, each[:length]) for each in (keys, values)]
        visible = reference.selected_tokens(queries, held[0], rated[:length], sparse)
        assert visible.all() == (length == 383)
        wanted, wanted_lse = reference.exact_attention(queries, *held, visible=visible)
        result, lse = sequence.attend(1, queries, sparse=sparse, return_lse=True)
        assert_rows_close(result, wanted, 5e-4)
        np.testing.assert_allclose(lse, wanted_lse, atol=5e-4)
    every_block = dataclasses.replace(sparse, pick=11)
    assert_same_bits(sequence.attend(1, queries, sparse=every_block), sequence.attend(1, queries))


@pytest.mark.parametrize(("dtype", "anchor"), [("f16", "quest"), ("q4_0", "dynamic")])
@pytest.mark.exhaustive(when=is_foreign)
def test_on_every_target(any_runtime, dtype, anchor):
    sequence = filled(make_cache(dtype, any_runtime, layers=1), 500)
    assert_attends(sequence, 0, normal(1, 6, 64), Sparse(pick=2, anchor=anchor, retrieval="query_head"))


@pytest.mark.parametrize(("initial", "local", "pick"), [(0, 0, 1), (0, 0, 0), (2, 3, 0), (0, 2, 70), (1, 0, 2**25)])
def test_edges_of_the_settings(runtime, initial, local, pick):
    cache = make_cache("f16", runtime, layers=1, head_dim=40, value_dim=24, max_tokens=130 * 64)
    (sequence := cache.sequence()).append(0, normal(129 * 64 + 3, 2, 40), normal(129 * 64 + 3, 2, 24))
    assert_attends(sequence, 0, normal(3, 6, 40), Sparse(pick=pick, initial=initial, local=local), causal=False)
    sequence.truncate(129 * 64)
    if not initial + local + pick:
        assert not sequence.attend(0, normal(1, 6, 40), sparse=Sparse(pick=0, initial=0, local=0)).any()


def test_earlier_blocks_win_ties_and_nan_is_harmless(runtime):
    (keys, values), queries = tokens(640), normal(1, 6, 64)
    (sequence := make_cache("f16", runtime).sequence()).append(0, np.tile(keys[:64], (10, 1, 1)), values)
    blocks = np.arange(640) // 64
    assert_attends(sequence, 0, queries, SMALL, visible=np.tile((blocks < 3) | (blocks == 9), (6, 1)))
    assert np.isnan(sequence.attend(0, queries * np.nan, sparse=SMALL)).all()
    assert_attends(sequence, 0, queries, SMALL)


def test_a_batch_gives_each_sequence_its_own_bits(runtime):
    cache, counts = make_cache("q8_0", runtime, max_tokens=40 * 64), [1, 3, 0, 2]
    sequences = [filled(cache, length, seed=length) for length in (700, 100, 500, 449)]
    batch = cache.attend(1, sequences, queries := normal(6, 6, 64), counts=counts, sparse=SMALL)
    alone = [
        each.attend(1, own, sparse=SMALL)
        for each, own in zip(sequences, np.split(queries, np.cumsum(counts)[:-1]), strict=True)
    ]
    assert_same_bits(batch, np.concatenate(alone))
    assert_attends(sequences[3], 1, queries[4:], SMALL)


@pytest.mark.parametrize("anchor", ANCHORS)
def test_anchors_follow_their_blocks(anchor, tmp_path):
    cache, queries = make_cache("f16", layers=1, max_tokens=40 * 64), normal(1, 6, 64)
    sparse = Sparse(pick=2, local=0, anchor=anchor, retrieval="query_head")
    assert_attends(sequence := filled(cache, 600), 0, queries, sparse)
    sequence.truncate(130)
    sequence.append(0, *tokens(500, seed=1))
    assert not sequence.importance(0)[130:].any()
    assert_attends(sequence, 0, queries, sparse)
    fork, before = sequence.fork(), sequence.importance(0)
    fork.add_importance(0, importance(630, seed=2))
    np.testing.assert_array_equal(fork.importance(0), before + importance(630, seed=2))
    np.testing.assert_array_equal(sequence.importance(0), before)
    for each in (sequence, fork):
        assert_attends(each, 0, queries, sparse)
    fork.clear_importance()
    assert not fork.importance(0).any()
    assert_attends(fork, 0, queries, sparse)

    filled(make_cache("f16", layers=1), 600, seed=3).save(tmp_path / "kv")
    sequence.close()
    assert_attends(cache.load(tmp_path / "kv"), 0, queries, sparse)  # In blocks that have had anchors.

    assert_attends(own := filled(cache, 600, blocks=range(30, 40)), 0, queries, sparse)
    cache.sequence(blocks=range(32, 38)).append(0, *tokens(330, seed=4))
    assert_attends(own, 0, queries, sparse)


def test_reuse_across_layers_and_tokens():
    sparse = Sparse(pick=2, layer_step=2, layer_offset=1, token_step=3)
    sequence, stored = filled(make_cache("f16", layers=4, max_tokens=1024), 630), {}
    for step in range(5):
        for layer, group in enumerate([0, 0, 0, 1]):
            sequence.append(layer, *tokens(50, seed=10 * step + layer))
            queries, length = normal(1, 6, 64, seed=10 * step + layer), sequence.length(layer)
            if step % 3 == 0 and layer % 2:
                stored[group] = assert_attends(sequence, layer, queries, sparse)
                continue
            earlier = stored.get(group, np.ones((6, 0), bool))  # Dense, until there is a selection.
            visible = np.pad(earlier, [(0, 0), (0, length - earlier.shape[1])], constant_values=True)
            assert_attends(sequence, layer, queries, sparse, visible)
    sequence.truncate(500)
    assert_same_bits(sequence.attend(0, queries, sparse=sparse), sequence.attend(0, queries))


def test_sparsity(runtime):
    sequence, queries = filled(make_cache("f16", runtime), 600), normal(2, 6, 64, scale=2)
    keys, _ = sequence.read(0)
    weights = reference.softmax(np.einsum("thd,shd->ths", queries, keys.repeat(3, axis=1)) / 8)
    wanted = (weights * reference.selected_tokens(queries, keys, None, SMALL)).sum(axis=-1)
    sparse = dataclasses.replace(SMALL, token_step=2)
    np.testing.assert_allclose(sequence.sparsity(0, queries, sparse, causal=False), wanted, rtol=1e-4)
    assert_attends(sequence, 0, -queries, sparse)  # Measuring was no step.
    sequence.clear()
    assert (sequence.sparsity(0, queries, sparse, causal=False) == 1).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_loaded_sequence_keeps_its_importance_and_selections(dtype, tmp_path):
    sparse = Sparse(pick=2, anchor="dynamic", token_step=3)
    original = filled(make_cache(dtype), 600)
    original.attend(0, normal(1, 6, 64), sparse=sparse)
    original.save(tmp_path / "kv")
    loaded, fork = make_cache(dtype).load(tmp_path / "kv"), original.fork()
    for step in range(1, 5):
        results = [each.attend(0, normal(1, 6, 64, seed=step), sparse=sparse) for each in (original, loaded, fork)]
        assert_same_bits(results[1], results[0])
        assert_same_bits(results[2], results[0])
    with pytest.raises(ktiree.CheckpointError, match="query_heads = 6, and this one has 4"):
        make_cache(dtype, query_heads=4).load(tmp_path / "kv")

    data = (tmp_path / "kv").read_bytes()
    header = data[20 : 20 + int.from_bytes(data[12:16], "little")]
    forged = header.replace(b'"pick": 2', b'"pick": 3')
    (tmp_path / "kv").write_bytes(
        data[:16] + zlib.crc32(forged).to_bytes(4, "little") + forged + data[20 + len(header) :]
    )
    with pytest.raises(ktiree.CheckpointError, match="damaged"):
        make_cache(dtype).load(tmp_path / "kv")


def test_version_2_still_loads():
    """Never make this fixture again. Its only selection is the second block, though the first would win now."""
    cache = make_cache("q4_0", layers=1, kv_heads=1, query_heads=1, head_dim=32, value_dim=32)
    sequence = cache.load(DATA / "sequence_v2.kv")
    values = np.repeat([-1, 1, 2], [64, 64, 1]).astype(np.float32)[:, None, None].repeat(32, axis=2)
    np.testing.assert_array_equal(sequence.read(0), [values, values])
    np.testing.assert_array_equal(sequence.importance(0)[:, 0], np.arange(129))
    sparse = Sparse(pick=1, initial=0, local=0, token_step=2)
    assert_attends(sequence, 0, -values[-1:], sparse, visible=np.arange(129)[None] >= 64)


def test_mistakes():
    for settings, message in [
        ({"pick": -1}, "pick must be from 0"),
        ({"pick": 1.0}, "pick must be an integer"),
        ({"anchor": "mean"}, "one of quest, block_mean"),
        ({"retrieval": "head"}, "one of layer, kv_head"),
        ({"anchor_keys": 65}, "from 1 to 64"),
        ({"token_step": 0}, "token_step must be from 1"),
        ({"layer_offset": 1}, "below layer_step"),
    ]:
        with pytest.raises(ktiree.ArgumentError, match=message):
            Sparse(**{"pick": 1} | settings)
    sequence = filled(make_cache("f16"), 600)
    with pytest.raises(ktiree.ArgumentError, match=r"must be a ktiree\.ops\.Sparse, not int"):
        sequence.attend(0, normal(1, 6, 64), sparse=4096)
    with pytest.raises(ktiree.ArgumentError, match="601 tokens, but layer 0 holds only 600"):
        sequence.add_importance(0, importance(601))
    with pytest.raises(ktiree.ArgumentError, match=r"shape \[N, 6\]"):
        sequence.add_importance(0, importance(6)[:, :2])
    fork = sequence.fork()
    with pytest.raises(ktiree.CacheFullError):
        fork.add_importance(0, importance(600))
    np.testing.assert_array_equal(fork.importance(0), importance(600))
    assert_attends(fork, 0, normal(1, 6, 64), SMALL)
