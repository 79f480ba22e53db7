"""A saved prompt opens with its own model on any machine, and its keys and values never serve another model."""

import collections
import contextlib
import types

import numpy as np
import pinned
import pytest
import safetensors.numpy
import tiny_models
from commands import run
from reference import assert_same_bits

import ktiree
from ktiree.bundles.identity import Identity, hash_checkpoint
from ktiree.bundles.origins import find_source
from ktiree.checkpoints import rope_parameters
from ktiree.checkpoints.source import find_checkpoint
from ktiree.runtime.runtime import execution_of

PROMPT = "Several blocks of text, so that only the first are compared. " * 6
NAMES = {
    "gpt_oss": "9da120de247275fd510b",
    "gemma4": "c4426c49883d40da4ebb",
    "deepseek_v4": "306d954c91f0a5e2412d",
    "glm5_next": "bc7520870e24f7b7e612",
    "qwen4_exp": "9cbaeb9085cbbca89393",
}
VALUES = "model.layers.1.self_attn.v_proj.weight"

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@contextlib.contextmanager
def on_another_cpu(monkeypatch, cache):
    """Its RoPE frequencies differ in their last bit, as those of NumPy's AVX-512 `power` do from libm's."""
    frequencies = rope_parameters.inverse_frequencies
    with monkeypatch.context() as other:
        other.setenv("KTIREE_CACHE", str(cache))
        other.setattr(
            rope_parameters, "inverse_frequencies", lambda *arguments: np.nextafter(frequencies(*arguments), 1)
        )
        yield


def save(source, path, **options):
    with ktiree.load(source, **options) as model:
        model.generate(PROMPT, max_tokens=1)
        model.save_prompt(path)
    return path


def save_with_unknown_hash(source, path, monkeypatch, **options):
    """Earlier releases wrote only the hash of the packed model, which another CPU cannot reproduce."""
    with monkeypatch.context() as older:
        older.setattr(Identity, "name", "0123456789abcdef0123")
        return save(source, path, **options)


def assert_resumes(model, path):
    model.load_prompt(path)
    "".join(stream := model.generate(PROMPT + "?", max_tokens=1, stream=True))
    assert stream._statistics.prefilled == 1


def edit_values(folder, change):
    tensors = safetensors.numpy.load((folder / "model.safetensors").read_bytes())
    change(tensors[VALUES])
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_another_cpu_and_packer_give_the_same_identity(tiny_granite, tmp_path, monkeypatch):
    with on_another_cpu(monkeypatch, tmp_path / "cache"), monkeypatch.context() as packer:
        packer.setattr("ktiree.modeling.loader._WIDER_FORMATS", {})
        path = save(tiny_granite, tmp_path / "prompt.kv", weights="int6")
    monkeypatch.setattr("ktiree.engine.prompts.check_saved_prompt", None)  # The hashes alone must settle it.
    assert_resumes(ktiree.load(tiny_granite, weights="int6"), path)
    with pytest.raises(ktiree.CheckpointError, match="another model"):
        ktiree.load(tiny_granite).load_prompt(path)


def test_bundles_keep_their_checkpoints_identity(tiny_granite, tmp_path):
    assert run("bundle", tiny_granite, "-o", tmp_path / "first")[0] == 0
    assert run("bundle", tmp_path / "first", "-o", tmp_path / "second")[0] == 0
    sources = tiny_granite, tmp_path / "first", tmp_path / "second"
    (identity,) = {ktiree.load(source)._parts.prompts._identity.source for source in sources}
    assert identity


def test_a_cached_pack_is_neither_hashed_nor_packed_again_on_another_cpu(tiny_granite, monkeypatch):
    ktiree.load(tiny_granite)
    monkeypatch.setattr("ktiree.bundles.disk_cache.checkpoint_source", None)
    monkeypatch.setattr("ktiree.bundles.identity._checksum", None)
    with on_another_cpu(monkeypatch, ktiree.utils.files.cache_folder()):
        ktiree.load(tiny_granite)


@pytest.mark.parametrize("change", ["one weight", "a setting"])
def test_the_smallest_change_makes_another_model(folder, tmp_path, change):
    path = save(folder, tmp_path / "prompt.kv")
    if change == "one weight":
        edit_values(folder, lambda values: values.put(777, 0.5))
    else:
        tiny_models.edit_json(folder / "config.json", rope_parameters={"rope_theta": 1001.0})
    with pytest.raises(ktiree.CheckpointError, match="another model"):
        ktiree.load(folder).load_prompt(path)


def test_the_hash_ignores_sharding_but_not_how_tensors_are_read(tmp_path):
    def hashed(folder):
        return hash_checkpoint(find_checkpoint(folder, progress=False), lambda done, total: None)

    whole = tiny_models.save("deepseek_v3", tmp_path / "whole")
    sharded = tiny_models.save("deepseek_v3", tmp_path / "sharded", max_shard_size="200KB")
    assert len(list(sharded.glob("*.safetensors"))) > 1
    assert hashed(whole) == hashed(sharded)
    tiny_models.edit_json(sharded / "config.json", rope_interleave=False)
    assert hashed(whole) != hashed(sharded)


@pytest.mark.exhaustive(when=lambda family, options: family != "granitemoe" or bool(options))
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in ("granitemoe", "mistral", "gemma4", "qwen3_5", "deepseek_v32", "deepseek_v4")),
        *(("gpt_oss", {"cache_dtype": dtype}) for dtype in ("bf16", "q4_0")),
    ],
)
def test_an_old_file_is_known_by_its_keys_and_values(family, options, tmp_path, monkeypatch):
    own, other = (tiny_models.save(family, tmp_path / str(seed), seed=seed) for seed in (0, 1))
    path = save_with_unknown_hash(own, tmp_path / "prompt.kv", monkeypatch, **options)
    assert_resumes(ktiree.load(own, **options), path)
    with pytest.raises(ktiree.CheckpointError, match="another model"):
        ktiree.load(other, **options).load_prompt(path)


def test_an_old_file_of_a_fine_tune_is_computed_again(folder, tmp_path, monkeypatch):
    path = save_with_unknown_hash(folder, tmp_path / "prompt.kv", monkeypatch)
    edit_values(folder, lambda values: np.multiply(values, 1.1, out=values))
    model, tokens = ktiree.load(folder), ktiree.load(folder).tokenize(PROMPT + "?")
    with pytest.warns(UserWarning, match="computed again"):
        assert_resumes(model, path)
    assert_same_bits(tiny_models.decoded_logits(model, tokens, len(tokens) - 1)[0], model.logits(tokens)[-1])


def test_an_old_file_with_tokens_outside_the_vocabulary(tiny_granite, tmp_path, monkeypatch):
    larger = tiny_models.save("granitemoe", tmp_path / "larger", changes={"vocab_size": 300})
    monkeypatch.setattr(Identity, "name", "0123456789abcdef0123")
    (model := ktiree.load(larger)).generate([1, 299, 2], max_tokens=1)
    model.save_prompt(tmp_path / "prompt.kv")
    with pytest.raises(ktiree.CheckpointError, match="another model"):
        ktiree.load(tiny_granite).load_prompt(tmp_path / "prompt.kv")


@pytest.mark.parametrize("family", NAMES)
def test_a_models_name_stays_the_same(family, tmp_path):
    """Saved prompts and prompt caches hold these names. A change to the spec's JSON would make them another model's."""
    source = find_source(pinned.save_model(family, tmp_path), None, execution_of(None))
    facts = {"requested_weights": None, "checkpoint_hash": source.checkpoint_hash(lambda done, total: None)}
    assert (
        Identity.of(
            types.SimpleNamespace(contents=source.contents, entries=collections.defaultdict(int), **facts)
        ).source
        == NAMES[family]
    )
