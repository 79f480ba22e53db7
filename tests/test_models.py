"""Every family against transformers, on small random models."""

import multiprocessing
import resource
import sys

import numpy as np
import pytest
import tiny_models
import torch
from reference import assert_rows_close, assert_same_bits

import ktiree

TOKENS = np.random.default_rng(0).integers(0, 259, 530).tolist()


@pytest.mark.parametrize("family", tiny_models.CONFIGS)
def test_logits_by_prefill_and_decode(runtime, family, tmp_path):
    tiny_models.save(family, tmp_path)
    with ktiree.load(tmp_path, runtime=runtime) as model:
        logits = model.logits(TOKENS)
        assert logits.dtype == np.float32
        assert_rows_close(logits[:100], tiny_models.reference_logits(tmp_path, TOKENS[:100]), 3e-3)  # The cache is f16.
        for start in (0, 60, 520):
            decoded = tiny_models.decoded_logits(model, TOKENS[: start + 10], start)
            assert_same_bits(np.stack(decoded), logits[start : start + 10])


@pytest.mark.parametrize(
    ("dtype", "weights", "bound"),
    [
        (torch.bfloat16, None, 0.02),
        (torch.float16, None, 3e-3),
        (torch.float32, "int8", 0.06),
        (torch.float32, "int4", 0.4),
    ],
)
def test_formats_from_a_sharded_checkpoint(tmp_path, dtype, weights, bound):
    tiny_models.save("llama", tmp_path, dtype=dtype, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    logits = ktiree.load(tmp_path, weights=weights).logits(TOKENS[:70])
    assert_rows_close(logits, tiny_models.reference_logits(tmp_path, TOKENS[:70]), bound)


def test_both_spellings_of_a_checkpoint(tiny_granite, tmp_path):
    """Tensor names as transformers 5 has them in memory, and a config as version 4 wrote it."""
    tiny_models.save("granitemoe", tmp_path, save_original_format=False)
    old_rope = {"rope_parameters": None, "rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}}
    tiny_models.edit_json(tmp_path / "config.json", **old_rope)
    assert_same_bits(ktiree.load(tmp_path).logits(TOKENS[:9]), ktiree.load(tiny_granite).logits(TOKENS[:9]))


def test_a_step_copies_neither_cache_nor_weights(folder):
    tiny_models.edit_json(folder / "config.json", max_position_embeddings=2**20)
    model = ktiree.load(folder)
    model.logits([1])
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    model.logits([2])
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 50


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_model_works_in_a_forked_child(tiny_granite):
    model = ktiree.load(tiny_granite)
    expected = model.generate("Hi", max_tokens=5)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(model.generate("Hi", max_tokens=5) != expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_mistakes_leave_the_model_usable(tiny_granite):
    with ktiree.load(tiny_granite, context=64) as model:
        expected = model.logits(TOKENS[:64])
        for tokens, message in [
            ([259], "token id 259 is outside"),
            ([-1], "token id -1 is outside"),
            ([0.5], "integers"),
            ([[1]], "shape"),
            (TOKENS[:65], "context holds 64"),
        ]:
            with pytest.raises(ktiree.ArgumentError, match=message):
                model.logits(tokens)
        assert model.logits([]).shape == (0, 259)
        assert_same_bits(model.logits(torch.tensor(TOKENS[:64])), expected)
    with pytest.raises(ktiree.Error, match="model is closed"):
        model.logits([1])
