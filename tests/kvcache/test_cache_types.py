"""Every type of KV cache: its values, long sequences, callers' own tables, and saving."""

import gguf
import ml_dtypes
import numpy as np
import pytest
import reference
import tiny_configs
import tiny_models
from commands import mistake, run
from emulation import assert_paths_agree, has_tiles, has_tiles_on_avx2, tiles_from
from near_ties import row_errors
from paths import DATA
from reference import assert_rows_close, assert_same_bits, normal
from tiny_models import TOKENS

import ktiree

pytestmark = pytest.mark.parametrize("dtype", ["f16", "bf16", "q8_0", "q4_0"])
SEGMENT = 2048
BOUNDS = {"f16": 1e-4, "bf16": 2e-3, "q8_0": 5e-4, "q4_0": 1e-4}  # bf16 and q8_0 may be multiplied in 16 bits.


def bound_of(dtype, runtime):
    return 0.01 if dtype == "bf16" and has_tiles(runtime) else BOUNDS[dtype]


def make_cache(dtype, runtime=None, **changes):
    sizes = {"layers": 2, "kv_heads": 2, "query_heads": 6, "head_dim": 64, "value_dim": 96, "max_tokens": 640}
    return ktiree.KVCache(**sizes | changes, dtype=dtype, runtime=runtime)


def tokens(count, seed=0):
    return normal(count, 2, 64, seed=seed), normal(count, 2, 96, seed=seed)


def rounded(dtype, values):
    if dtype in ("f16", "bf16"):
        return values.astype(np.float16 if dtype == "f16" else ml_dtypes.bfloat16).astype(np.float32)
    kind = gguf.GGMLQuantizationType[dtype.upper()]
    return gguf.dequantize(gguf.quantize(values, kind), kind)


def expected(dtype, queries, keys, values, **options):
    return reference.exact_attention(queries, rounded(dtype, keys), rounded(dtype, values), **options)


@pytest.mark.exhaustive(when=has_tiles_on_avx2)
def test_it_holds_what_ggml_would(any_runtime, dtype):
    keys, values = tokens(70)
    keys[3], values[4, 0, :32], values[5] = 0, 1e-30, 1000 * values[5]
    sequence = make_cache(dtype, any_runtime).sequence()
    assert [each.shape for each in sequence.read(1)] == [(0, 2, 64), (0, 2, 96)]
    sequence.append(1, keys[:41], values[:41])
    sequence.append(1, keys[41:], values[41:])
    for found, given in zip(sequence.read(1), (keys, values), strict=True):
        # Without an instruction for it, IREE turns f16's subnormals into zeros.
        np.testing.assert_allclose(
            found, rounded(dtype, given), rtol=0, atol=6.2e-5 * (any_runtime.target == "generic")
        )
    for count in (1, 5):
        queries = normal(count, 6, 64, scale=0.5)
        assert_rows_close(
            sequence.attend(1, queries), expected(dtype, queries, keys, values)[0], bound_of(dtype, any_runtime)
        )


@pytest.mark.parametrize("length", [1, 63, 64, 65, 129, SEGMENT, SEGMENT + 1, 2 * SEGMENT + 5])
@pytest.mark.parametrize("query_heads", [2, 4, 14])
def test_shuffled_blocks_and_lengths_around_their_edges(runtime, dtype, length, query_heads):
    cache = make_cache(dtype, runtime, query_heads=query_heads, max_tokens=70 * 64)
    sequence = cache.sequence(blocks=[*np.random.default_rng(0).permutation(70), -1, -1])
    (keys, values), queries = tokens(length), normal(min(length, 9), query_heads, 64, scale=2)
    sequence.append(0, keys, values)
    result, lse = sequence.attend(0, queries, return_lse=True)
    wanted, wanted_lse = expected(dtype, queries, keys, values)
    bound = bound_of(dtype, runtime)
    assert_rows_close(result, wanted, bound)
    np.testing.assert_allclose(lse, wanted_lse, atol=bound)
    for back in range(1, len(queries) + 1, 4):  # As each was decoded, with a narrower table.
        sequence.truncate(length - back + 1)
        assert_paths_agree(runtime, sequence.attend(0, queries[-back][None])[0], result[-back], bound)


def test_partial_results_merge(runtime, dtype):
    cache, (keys, values), queries = make_cache(dtype, runtime), tokens(150), normal(3, 6, 64, scale=30)
    parts = []
    for part in (slice(0, 1), slice(0, 0), slice(1, 150)):
        (sequence := cache.sequence()).append(0, keys[part], values[part])
        parts.append(sequence.attend(0, queries, causal=False, return_lse=True))
    result, lse = ktiree.ops.merge_attention(parts, runtime=runtime)
    wanted, wanted_lse = expected(dtype, queries, keys, values, causal=False)
    assert_rows_close(result, wanted, 5 * BOUNDS[dtype])
    np.testing.assert_allclose(lse, wanted_lse, rtol=BOUNDS[dtype] / 10)
    for nothing, no_lse in (parts[1], ktiree.ops.merge_attention([parts[1]] * 2, runtime=runtime)):
        assert not nothing.any()
        assert (no_lse == -np.inf).all()


def test_a_callers_tables(dtype):
    cache, (keys, values), queries = make_cache(dtype), tokens(100), normal(1, 6, 64)
    with cache.sequence(blocks=[7, 0]) as own:
        own.append(0, keys, values)
        result = own.attend(0, queries)
        (managed := cache.sequence()).append(0, *tokens(8 * 64, seed=1))
        assert sorted(managed._state.table) == [1, 2, 3, 4, 5, 6, 8, 9]
        with pytest.raises(ktiree.CacheFullError, match="own 2 blocks cannot hold 200"):
            own.append(0, keys, values)
        for blocks, message in [
            ([10], "blocks 0 to 9"),
            ([-1, 0], "names -1"),
            ([0, 0], "twice"),
            ([0, 1], "block 1 belongs"),
            ([0.5], "integers"),
        ]:
            with pytest.raises(ktiree.ArgumentError, match=message):
                cache.sequence(blocks=blocks)
    with cache.sequence(blocks=[7, 0], length=100) as again:
        assert_same_bits(again.attend(0, queries), result)
        again.clear()
        assert again.length() == 0
    assert not cache.sequence(blocks=[7, 0], length=100).read(0)[0].any()
    managed.append(0, keys, values)  # Now that they are back.
    assert sorted(managed._state.table) == list(range(10))


def test_clearing_spares_a_fork(dtype):
    (sequence := make_cache(dtype).sequence()).append(0, *tokens(70))
    fork, before = sequence.fork(), sequence.read(0)
    sequence.clear()
    assert_same_bits(fork.read(0)[1], before[1])


def saved_sequence(dtype, path, **changes):
    sequence = make_cache(dtype, **changes).sequence()
    sequence.append(0, *tokens(9))
    sequence.append(1, *tokens(70, seed=1))
    sequence.save(path, model="tiny")
    return sequence


def test_a_loaded_sequence_continues_with_the_same_bits(dtype, tmp_path):
    original = saved_sequence(dtype, tmp_path / "kv")
    (used := (cache := make_cache(dtype)).sequence()).append(1, *tokens(300, seed=2))
    used.truncate(10)
    loaded = cache.load(tmp_path / "kv", model="tiny")
    for sequence, name in [(original, "a"), (loaded, "b")]:
        sequence.append(1, *tokens(70, seed=3))
        sequence.save(tmp_path / name)
    assert (loaded.length(0), loaded.length(1)) == (9, 140)
    assert_same_bits(loaded.attend(1, normal(80, 6, 64)), original.attend(1, normal(80, 6, 64)))
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()  # Nothing stale is saved.


def test_dumps_that_are_refused(dtype, tmp_path):
    original, cache = saved_sequence(dtype, path := tmp_path / "kv"), make_cache(dtype, max_tokens=128)
    data = path.read_bytes()
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in [*range(200), 5000, len(data) - 1]]
    for damaged in [*flipped, *(data[:size] for size in (0, 10, 50, 5000, -1)), data + b"\0"]:
        path.write_bytes(damaged)
        with pytest.raises(
            ktiree.CheckpointError, match=r"kv (is truncated or damaged|is not a saved|has format version)"
        ):
            cache.load(path, model="tiny")
    path.write_bytes(data)
    for other, model, error, message in [
        (cache, "large", ktiree.CheckpointError, "another model"),
        (make_cache(dtype, layers=3), "tiny", ktiree.CheckpointError, "layers = 2, and this one has 3"),
        (make_cache("q8_0" if dtype == "f16" else "f16"), "tiny", ktiree.CheckpointError, f"dtype = {dtype}"),
        (make_cache(dtype, max_tokens=64), "tiny", ktiree.CacheFullError, "full"),
    ]:
        with pytest.raises(error, match=message):
            other.load(path, model=model)
    assert cache.load(path, model="tiny").length(1) == 70  # It needs every block.
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ktiree.ArgumentError, match="was left as it is"):
        original.save(notes)
    with pytest.raises(ktiree.Error, match="cannot write"):
        original.save(notes / "below")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["kv", "notes.txt"]


def test_version_1_still_loads(dtype):
    """Never make these fixtures again."""
    if dtype == "bf16":
        pytest.skip("version 1 had no such type")
    cache = make_cache(dtype, layers=1, kv_heads=1, head_dim=32, value_dim=32)
    values = np.sin(np.arange(2 * 3 * 32, dtype=np.float64)).astype(np.float32).reshape(2, 3, 1, 32)
    for found, given in zip(cache.load(DATA / f"sequence_v1_{dtype}.kv").read(0), values, strict=True):
        np.testing.assert_allclose(found, rounded(dtype, given), atol=1e-6)


def test_memory_is_taken_as_blocks_are_used(dtype):
    def use():
        (sequence := make_cache(dtype, layers=32, max_tokens=2**22).sequence()).append(31, *tokens(100))
        sequence.attend(31, normal(1, 6, 64))
        return sequence

    use()
    before, sequence = reference.resident_bytes(), use()
    assert reference.resident_bytes() - before < 4_000_000
    assert sequence.length(31) == 100


@pytest.mark.exhaustive(when=lambda dtype: dtype != "q8_0")
def test_models(dtype, tmp_path):
    folder, dump = tiny_models.save("llama", tmp_path / "model", changes={"head_dim": 32}), tmp_path / "prompt.kv"
    model = ktiree.load(folder, cache_dtype=dtype)
    logits = model.logits(TOKENS[:80])
    assert_rows_close(
        logits,
        tiny_models.reference_logits(folder, TOKENS[:80]),
        {"f16": 3e-3, "bf16": 0.02, "q8_0": 0.04, "q4_0": 0.5}[dtype],
    )
    assert_same_bits(np.stack(tiny_models.decoded_logits(model, TOKENS[:80], 60)), logits[60:])

    (tmp_path / "document").write_text("é long text. " * 20, encoding="utf-8-sig")
    options = [
        "--raw",
        "--max-tokens",
        9,
        "--cache-dtype",
        dtype,
        "--prompt-file",
        tmp_path / "document",
        "--prompt-cache",
        dump,
    ]
    assert "prefill: 283 tokens" in run("run", folder, "One", *options)[2]
    _, out, err = run("run", folder, "Two", *options)
    assert "prefill: 3 tokens" in err
    assert out == model.generate("é long text. " * 20 + "Two", max_tokens=9) + "\n"
    if dtype == "q8_0":
        other = tiny_models.save("llama", tmp_path / "other", changes={"head_dim": 32}, seed=1)
        assert "from another model" in mistake("run", other, "Two", *options)
        with pytest.raises(ktiree.Error, match="nothing to save"):
            ktiree.load(other).save_prompt(dump)
        with pytest.raises(ktiree.ArgumentError, match="multiples of 32, not 40"):
            ktiree.load(tiny_models.save("llama", tmp_path / "odd"), cache_dtype=dtype)


def test_segments_that_grow(dtype):
    """Past 32,768 tokens they have their largest size. One query splits them among workgroups, and many do not."""
    sequence = make_cache(dtype, layers=1, query_heads=16, max_tokens=40_000).sequence()
    (keys, values), queries = tokens(39_000), normal(400, 16, 64)
    sequence.append(0, keys, values)
    result = sequence.attend(0, queries)
    assert_rows_close(result[-2:], expected(dtype, queries[-2:], keys, values)[0], BOUNDS[dtype])
    assert_same_bits(sequence.attend(0, queries[-1:]), result[-1:])


@pytest.mark.exhaustive(when=lambda dtype: dtype in ("bf16", "q4_0"))
def test_latents_that_are_cached_once(dtype, tmp_path):
    folder = tiny_models.save("deepseek_v3", tmp_path / "model", changes=tiny_configs.WHOLE_GROUP_LATENTS)
    model = ktiree.load(folder, cache_dtype=dtype)
    (group,) = model._parts.runner.cache.groups
    assert group.format.size == 64 * (160 + 32) * {"q8_0": 8.5, "q4_0": 4.5}.get(dtype, 16) / 16
    expanded = model.logits(TOKENS[:140])
    tiny_models.never_expand(model)
    logits = model.logits(TOKENS[:140])
    bound = {"f16": 3e-3, "bf16": 0.02, "q8_0": 0.04, "q4_0": 0.5}[dtype]
    expected_logits = tiny_models.reference_logits(folder, TOKENS[:140])
    for each in (expanded, logits):
        assert np.median(row_errors(each, expected_logits)) < bound
    assert_same_bits(np.stack(tiny_models.decoded_logits(model, TOKENS[:140], 125)), logits[125:])

    text = model.generate("A prompt. " * 9, max_tokens=9)
    model.save_prompt(tmp_path / "prompt.kv")
    (again := ktiree.load(folder, cache_dtype=dtype)).load_prompt(tmp_path / "prompt.kv")
    stream = again.generate("A prompt. " * 9, max_tokens=9, stream=True)
    assert ("".join(stream), stream._statistics.prefilled) == (text, 1)


@pytest.mark.exhaustive
def test_latents_on_tiles(amx_runtime, dtype, tmp_path):
    if amx_runtime.target != "amx":
        pytest.skip("only the modules that are shipped run a whole model")
    folder = tiny_models.save("deepseek_v3", tmp_path / "model", changes=tiny_configs.WHOLE_GROUP_LATENTS)
    expected_logits = tiny_models.reference_logits(folder, TOKENS[:140])
    with ktiree.load(folder, cache_dtype=dtype, runtime=amx_runtime) as model, tiles_from(amx_runtime, 1):
        prefilled, decoded = model.logits(TOKENS[:140]), np.stack(tiny_models.decoded_logits(model, TOKENS[:140], 131))
    # Only later tokens see a whole page, and decoding also meets one that is partly stale.
    for logits in (prefilled[70:], decoded):
        errors = row_errors(logits, expected_logits[-len(logits) :])
        assert np.median(errors) < {"f16": 0.02, "bf16": 0.02, "q8_0": 0.04, "q4_0": 0.5}[dtype]
