"""A model's cache holds its 16-bit floats as pairs of integers, on the targets that multiply those."""

import numpy as np
import pytest
import tiny_models
from reference import assert_rows_close, assert_same_bits, exact_attention, normal

import ktiree
from ktiree.kvcache.pages import PageFormat
from ktiree.runtime.buffers import FLOAT_TYPES
from ktiree.tables.targets import runnable_targets

pytestmark = pytest.mark.skipif(not runnable_targets()[0].pairs_pages, reason="this CPU keeps plain pages")


def paired_cache(runtime, dtype, heads, depth, width, monkeypatch):
    """The operator never pairs its pages, since it promises more accuracy. Its kernels are a model's, though."""
    if not runtime._execution.target.pairs_pages:
        pytest.skip("this target keeps plain pages")
    monkeypatch.setattr("ktiree.ops.kv_cache.PageFormat", lambda *sizes: PageFormat(*sizes, is_paired=True))
    sizes = {"kv_heads": 2, "query_heads": 2 * heads, "head_dim": depth, "value_dim": width}
    return ktiree.KVCache(layers=1, **sizes, max_tokens=192, dtype=dtype, runtime=runtime)


@pytest.mark.parametrize(("dtype", "heads", "depth", "width"), [("f16", 1, 32, 96), ("bf16", 9, 288, 64)])
def test_what_is_stored_and_attended(runtime, dtype, heads, depth, width, monkeypatch):
    sequence = paired_cache(runtime, dtype, heads, depth, width, monkeypatch).sequence()
    sequence.append(0, np.full((192, 2, depth), np.nan, np.float32), np.full((192, 2, width), np.inf, np.float32))
    sequence.truncate(0)
    keys, values = normal(150, 2, depth), normal(150, 2, width, seed=1) * 10 ** normal(150, 2, 1)
    keys[..., 3] *= 8
    keys[:20], values[:20], keys[70], values[71] = 1.999, -1.999, 0, 0  # Equal signs make the largest sums.
    sequence.append(0, keys[:41], values[:41])
    sequence.append(0, keys[41:], values[41:])
    for found, given in zip(sequence.read(0), (keys, values), strict=True):
        assert (np.abs(found - given) <= np.abs(given).max(axis=-1, keepdims=True) / 16_300).all()  # Half a step.
    queries = normal(30, 2 * heads, depth, seed=2, scale=0.5)
    queries[0] = 0.3
    result = sequence.attend(0, queries)
    assert_rows_close(result, exact_attention(queries, keys, values)[0], 0.01 if runtime.target == "amx" else 5e-3)
    if runtime.target != "amx":
        assert_same_bits(sequence.attend(0, queries[-1:]), result[-1:])


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_numpy_converts_as_the_kernels_store(dtype, monkeypatch):
    runtime = ktiree.Runtime()
    sizes = {"layers": 1, "kv_heads": 2, "query_heads": 2, "head_dim": 288, "value_dim": 32, "max_tokens": 64}
    plain, paired = ktiree.KVCache(**sizes, dtype=dtype), paired_cache(runtime, dtype, 1, 288, 32, monkeypatch)
    keys, values = normal(64, 2, 288) * 10 ** normal(64, 2, 1), normal(64, 2, 32, seed=1)
    keys[5], values[6], keys[7] = 0, 1e-7, 4
    keys, values = (each.astype(FLOAT_TYPES[dtype]).astype(np.float32) for each in (keys, values))
    groups = []
    for cache in (plain, paired):
        (sequence := cache.sequence()).append(0, keys, values)
        groups.append((cache._store.group.format, cache._store.group.pages.array[0, sequence._state.table[0]].copy()))
    (plain_format, plain_pages), (paired_format, paired_pages) = groups
    paired_format.convert(plain_pages, converted := np.zeros_like(paired_pages))
    assert (converted == paired_pages).all()
    plain_format.convert(paired_pages, back := plain_pages.copy())
    for found, given in zip(*(plain_format.decode(each[None]) for each in (back, plain_pages)), strict=True):
        assert (np.abs(found - given) <= np.abs(given).max(axis=-1, keepdims=True) / 8000).all()

    paired_format.clear_after(converted, 21)
    for cleared, whole in zip(*(paired_format.decode(each[None]) for each in (converted, paired_pages)), strict=True):
        assert (cleared[:21] == whole[:21]).all()
    plain_format.clear_after(plain_pages, 21)
    paired_format.convert(plain_pages, paired_pages)
    codes = plain_format.size
    assert (converted[:, :codes] == paired_pages[:, :codes]).all()  # No later token's bytes are left.


def test_a_saved_prompt_goes_from_either_form_to_the_other(tmp_path):
    folder = tiny_models.save("llama", tmp_path / "model", changes={"head_dim": 32})
    runtimes, prompt = [ktiree.Runtime(), ktiree.Runtime(target="generic")], tiny_models.TOKENS[:150]
    expected = tiny_models.reference_logits(folder, prompt)[-1:]
    for saver, loader in (runtimes, runtimes[::-1]):
        (model := ktiree.load(folder, runtime=saver)).generate(prompt, max_tokens=1)
        model.save_prompt(tmp_path / "prompt.kv")
        (model := ktiree.load(folder, runtime=loader)).load_prompt(tmp_path / "prompt.kv")
        assert model._parts.runner.cache.groups[0].format.is_paired == (loader.target != "generic")
        assert model.generate(prompt, max_tokens=1, details=True).cached_tokens == 149
        assert_rows_close(np.stack(tiny_models.decoded_logits(model, prompt, 149)), expected, tiny_models.BOUND)


def test_so_does_the_prompt_cache(tmp_path):
    folder = tiny_models.save("llama", tmp_path / "model", changes={"head_dim": 32})
    runtimes = [ktiree.Runtime(), ktiree.Runtime(target="generic"), ktiree.Runtime()]
    for runtime, cached, length in zip(runtimes, (0, 100, 200), (100, 200, 300), strict=True):
        prompt = tiny_models.TOKENS[:length]
        with ktiree.load(folder, runtime=runtime, prompt_cache=tmp_path / "cache") as model:
            assert model.generate(prompt, max_tokens=1, details=True).cached_tokens == cached
            resumed = np.stack(tiny_models.decoded_logits(model, prompt, length - 1))
        assert_rows_close(resumed, tiny_models.reference_logits(folder, prompt)[-1:], tiny_models.BOUND)
