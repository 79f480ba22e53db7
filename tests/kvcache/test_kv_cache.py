import itertools
import resource

import numpy as np
import pytest
import reference
from emulation import assert_paths_agree
from hypothesis import given
from hypothesis import strategies as st
from reference import DTYPES, assert_rows_close, normal

import ktiree


def small_cache(runtime=None, **changes):
    sizes = {"layers": 2, "kv_heads": 2, "query_heads": 6, "head_dim": 32, "max_tokens": 1024}
    return ktiree.KVCache(**sizes | changes, runtime=runtime)


def tokens(count, seed=0):
    """Queries, keys and values for `small_cache`."""
    return normal(count, 6, 32, seed=seed), normal(count, 2, 32, seed=seed), normal(count, 2, 32, seed=seed + 100)


@pytest.mark.parametrize(
    ("kv_heads", "query_heads", "head_dim", "value_dim"),
    [(1, 1, 1, 3), (2, 8, 64, 64), (3, 9, 40, 24), (2, 4, 128, 80), (1, 71, 16, 16)],
)
@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 150])
def test_prefill_and_decode(runtime, kv_heads, query_heads, head_dim, value_dim, length):
    cache = small_cache(runtime, kv_heads=kv_heads, query_heads=query_heads, head_dim=head_dim, value_dim=value_dim)
    queries = normal(length, query_heads, head_dim, scale=2)
    keys, values = normal(length, kv_heads, head_dim, seed=1), normal(length, kv_heads, value_dim, seed=2)
    sequence = cache.sequence()
    sequence.append(1, keys, values)
    prefill = sequence.attend(1, queries)
    assert_rows_close(prefill, reference.attention(queries, keys, values), 1e-4)
    assert_paths_agree(runtime, sequence.attend(1, queries[-1:]), prefill[-1:], 1e-4)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_input_types_and_a_scale_that_would_overflow(runtime, dtype):
    queries, keys, values = (part.astype(dtype) for part in tokens(70))
    sequence = small_cache(runtime).sequence()
    sequence.append(0, keys[:9], values[:9].astype(np.float32))
    sequence.append(0, keys[9:], values[9:])
    result = sequence.attend(0, queries, scale=20)
    assert result.dtype == dtype
    assert_rows_close(result, reference.attention(queries, keys, values, scale=20), 0.01)


def test_any_chunking_gives_the_same_bits(runtime):
    cache, (queries, keys, values) = small_cache(runtime), tokens(140)
    whole = cache.sequence()
    whole.append(0, keys, values)
    expected = whole.attend(0, queries)

    @given(st.sets(st.integers(1, 139), max_size=8))
    def check(cuts):
        with cache.sequence() as sequence:
            for start, end in itertools.pairwise([0, *sorted(cuts), 140]):
                sequence.append(0, keys[start:end], values[start:end])
                assert_paths_agree(runtime, sequence.attend(0, queries[start:end]), expected[start:end], 1e-4)

    check()


def test_many_sequences_with_interleaved_blocks(runtime):
    cache, counts = small_cache(runtime), [1, 30, 0, 5]
    data = [tokens(length, seed) for seed, length in enumerate([130, 70, 9, 5])]
    sequences = [cache.sequence() for _ in data]
    for start in range(0, 130, 50):
        for sequence, (_, keys, values) in zip(sequences, data, strict=True):
            sequence.append(0, keys[start : start + 50], values[start : start + 50])
    asked = [queries[len(queries) - count :] for (queries, _, _), count in zip(data, counts, strict=True)]
    together = cache.attend(0, sequences, np.concatenate(asked), counts=counts)
    expected = [reference.attention(queries, *part[1:]) for queries, part in zip(asked, data, strict=True)]
    assert_rows_close(together, np.concatenate(expected), 1e-4)
    alone = [sequence.attend(0, queries) for sequence, queries in zip(sequences, asked, strict=True)]
    assert_paths_agree(runtime, together, np.concatenate(alone), 1e-4)
    last = cache.attend(0, sequences[::3], np.stack([asked[0][-1], asked[3][-1]]))
    assert_paths_agree(runtime, last, together[[0, -1]], 1e-4)


def test_more_tokens_than_one_call_takes(runtime):
    queries, keys, values = normal(1100, 1, 6), normal(1100, 1, 6, seed=1), normal(1100, 1, 6, seed=2)
    sequence = small_cache(runtime, kv_heads=1, query_heads=1, head_dim=6, max_tokens=1100).sequence()
    sequence.append(0, keys, values)
    assert_rows_close(sequence.attend(0, queries), reference.attention(queries, keys, values), 1e-4)


def test_future_and_stale_tokens_are_never_read(runtime):
    queries, keys, values = tokens(20)
    expected = reference.attention(queries[:10], keys[:10], values[:10])
    keys[10:], values[10:] = np.nan, np.inf
    sequence = small_cache(runtime).sequence()
    sequence.append(0, keys, values)
    assert_rows_close(sequence.attend(0, queries)[:10], expected, 1e-4)
    sequence.truncate(10)
    assert_rows_close(sequence.attend(0, queries[:10]), expected, 1e-4)


def test_forks_share_a_prefix_and_diverge(runtime):
    cache = small_cache(runtime, max_tokens=192)  # Too small for two whole copies.
    _, keys, values = tokens(100)
    parent = cache.sequence()
    for layer in (0, 1):
        parent.append(layer, keys, values)
    child = parent.fork()
    child.truncate(90)
    endings = [(parent, 100, tokens(7, seed=1)), (child, 90, tokens(7, seed=2))]
    for layer in (0, 1):
        for sequence, _, ending in endings:
            sequence.append(layer, *ending[1:])
        for sequence, kept, (queries, more_keys, more_values) in endings:
            history = np.concatenate([keys[:kept], more_keys]), np.concatenate([values[:kept], more_values])
            assert_rows_close(sequence.attend(layer, queries), reference.attention(queries, *history), 1e-4)


def test_a_full_cache_loses_nothing():
    cache, (queries, keys, values) = small_cache(max_tokens=128), tokens(129)
    sequence, other = cache.sequence(), cache.sequence()
    sequence.append(0, keys[:60], values[:60])
    with pytest.raises(ktiree.CacheFullError, match="raise max_tokens"):
        sequence.append(0, keys[60:], values[60:])
    assert sequence.length() == 60
    other.append(0, keys[:1], values[:1])
    del other  # Dropping a sequence frees its block.
    sequence.append(0, keys[60:128], values[60:128])
    expected = reference.attention(queries[:128], keys[:128], values[:128])
    assert_rows_close(sequence.attend(0, queries[:128]), expected, 1e-4)


def test_the_cache_is_updated_in_place(runtime):
    sequence, (queries, keys, values) = small_cache(runtime, max_tokens=2**20).sequence(), tokens(1)
    sequence.append(0, keys, values)
    sequence.attend(0, queries)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    sequence.append(1, keys, values)
    sequence.attend(1, queries)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 200  # A copy would read 131,072 pages.


def test_modules_clamp_the_indices_that_they_load(runtime):
    sequence, (queries, keys, values) = small_cache(runtime).sequence(), tokens(70)
    sequence.append(0, keys, values)
    sequence._state.table[0], sequence._state.table[1] = [-(2**40), 2**40]
    sequence.append(1, keys[:64], values[:64])
    expected = reference.attention(queries[:64], keys[:64], values[:64])
    assert_rows_close(sequence.attend(1, queries[:64]), expected, 1e-4)


def test_mistakes_leave_the_cache_usable():
    cache, (queries, keys, values) = small_cache(), tokens(4)
    sequence = cache.sequence()
    sequence.append(0, keys, values)
    for call, message in [
        (lambda: sequence.append(2, keys, values), "layer must be from 0 to 1"),
        (lambda: sequence.append(0, keys[:, :1], values), r"keys must have shape \[T, 2, 32\]"),
        (lambda: sequence.append(0, keys, values[:3]), "values must have shape"),
        (lambda: sequence.append(0, keys.astype(int), values), "float32, float16 or bfloat16"),
        (lambda: sequence.attend(1, queries), "holds only 0 tokens"),
        (lambda: sequence.attend(0, queries[0]), "queries must have shape"),
        (lambda: sequence.attend(0, queries, scale=np.nan), "finite"),
        (lambda: sequence.truncate(5), "length must be from 0 to 4"),
        (lambda: cache.attend(0, [sequence], queries), "counts must split"),
        (lambda: cache.attend(0, [sequence] * 2, queries, counts=[5, -1]), "counts must split"),
        (lambda: cache.attend(0, sequence, queries), "list of this cache's"),
        (lambda: cache.attend(0, [small_cache().sequence()], queries[:1]), "list of this cache's"),
        (lambda: small_cache(query_heads=5), "multiple of kv_heads"),
        (lambda: small_cache(dtype="f32"), "dtype must be one of f16"),
    ]:
        with pytest.raises(ktiree.ArgumentError, match=message):
            call()
    sequence.append(0, keys[:0], values[:0])
    assert sequence.attend(0, queries[:0]).shape == (0, 6, 32)
    assert_rows_close(sequence.attend(0, queries), reference.attention(queries, keys, values), 1e-4)


def test_closed_and_impossible_caches():
    with small_cache() as cache:
        closed, left_open = cache.sequence(), cache.sequence()
        closed.close()
        with pytest.raises(ktiree.Error, match="sequence is closed"):
            closed.fork()
    with pytest.raises(ktiree.Error, match="cache is closed"):
        left_open.append(0, *tokens(1)[1:])
    with pytest.raises(ktiree.Error, match="cannot reserve"):
        small_cache(layers=4096, head_dim=4096, max_tokens=2**31 - 1)


def test_workgroups_that_take_several_segments(runtime):
    cache = ktiree.KVCache(layers=1, kv_heads=64, query_heads=64, head_dim=4, max_tokens=8000, runtime=runtime)
    (keys, values), queries = normal(2, 6200, 64, 4), normal(2, 64, 4)
    long, short = cache.sequence(), cache.sequence()
    long.append(0, keys, values)
    short.append(0, keys[:9], values[:9])
    wanted = [reference.attention(queries[i][None], keys[:end], values[:end]) for i, end in enumerate([6200, 9])]
    assert_rows_close(cache.attend(0, [long, short], queries), np.concatenate(wanted), 2e-3)
