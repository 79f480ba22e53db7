"""What each release wrote still opens. Never make these fixtures again."""

import json

import pytest
import safetensors.numpy
from commands import run
from paths import DATA
from pinned import save_in_q5_1, save_model
from reference import assert_rows_close

import ktiree
from ktiree.compiler import toolchain
from ktiree.tables.targets import runnable_targets

# Both bundles hold one model. Beside them are its logits in format 1's release, and its original's in transformers.
EXPECTED = safetensors.numpy.load_file(DATA / "bundle_v1_logits.safetensors")
PROMPT = "The prompt of a fixture."  # The saved prompts hold it, and three generated tokens.

pytestmark = pytest.mark.filterwarnings("ignore:.*rebuilt")


def runnable(folder, tmp_path):
    if runnable_targets()[0].architecture == "x86_64":  # The fixtures have modules for that alone.
        return folder
    assert run("bundle", folder, "-o", tmp_path / "rebuilt", "--target", "generic")[0] == 0
    return tmp_path / "rebuilt"


def assert_is_the_model(model, shards=1):
    logits = model.logits(EXPECTED["tokens"])
    assert_rows_close(logits, EXPECTED["version_1"], 2e-3 if shards == 1 else 0.02)  # Each shard rounds apart.
    assert_rows_close(logits, EXPECTED["transformers"], 0.08)  # It is int8, and narrow.
    assert model.tokenize([{"role": "user", "content": "Hi"}]) == EXPECTED["chat"].tolist()


def assert_resumes(model, file):
    model.load_prompt(DATA / file)
    stream = model.generate(PROMPT, max_tokens=8, stream=True)
    text = "".join(stream)
    assert stream._statistics.prefilled == 1
    model.generate("?")  # This takes the cache's one block.
    assert model.generate(PROMPT, max_tokens=8) == text


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("version", [1, 2])
def test_a_bundle_runs_its_own_modules(version, shards, tmp_path, monkeypatch):
    folder = runnable(DATA / f"bundle_v{version}", tmp_path)
    manifest = json.loads((folder / "manifest.json").read_text())
    if manifest["built_by"]["iree"] == toolchain.iree_version():
        monkeypatch.setattr("ktiree.bundles.modules.cached_module", None)
    assert_is_the_model(ktiree.load(folder, runtime=ktiree.Runtime(shards=shards)), shards)


def test_a_bundle_of_format_1_gets_new_modules_and_keeps_its_prompts(tmp_path):
    assert run("bundle", DATA / "bundle_v1", "-o", tmp_path)[0] == 0
    assert json.loads((tmp_path / "manifest.json").read_text())["format_version"] == 2
    assert_rows_close(ktiree.load(tmp_path).logits(EXPECTED["tokens"]), EXPECTED["transformers"], 0.12)
    ktiree.load(tmp_path).load_prompt(DATA / "prompt_of_bundle_v1.kv")


@pytest.mark.parametrize("saved_beside", [1, 2])
@pytest.mark.parametrize("version", [1, 2])
def test_a_bundles_saved_prompt(version, saved_beside, tmp_path):
    model = ktiree.load(runnable(DATA / f"bundle_v{version}", tmp_path), cache_tokens=64)
    assert_resumes(model, f"prompt_of_bundle_v{saved_beside}.kv")


def test_a_checkpoints_saved_prompt(tmp_path, tiny_granite):
    assert_resumes(ktiree.load(save_model("granitemoe", tmp_path), cache_tokens=64), "prompt_of_checkpoint_v1.kv")
    with pytest.raises(ktiree.CheckpointError, match="another model"):
        ktiree.load(tiny_granite).load_prompt(DATA / "prompt_of_checkpoint_v1.kv")


def test_a_saved_prompt_of_a_type_that_was_widened(tmp_path):
    assert_resumes(ktiree.load(save_in_q5_1(tmp_path), cache_tokens=64), "prompt_of_widened_checkpoint_v2.kv")


@pytest.mark.exhaustive
def test_a_saved_prompt_from_before_int4_had_parts_in_int6(folder, tmp_path, monkeypatch):
    """No fixture can show this, as int4's bytes depend on the target."""
    with monkeypatch.context() as older:
        older.setattr("ktiree.checkpoints.planner._IN_6_BITS", set())
        older.setattr("ktiree.bundles.sources.PACKING_VERSION", 2)
        (model := ktiree.load(folder, weights="int4")).generate("A prompt", max_tokens=1)
        model.save_prompt(tmp_path / "prompt.kv")
    (model := ktiree.load(folder, weights="int4")).load_prompt(tmp_path / "prompt.kv")
    assert model._parts.runner.contents.packings["layers.0.output"].layout.name == "int6"
    "".join(stream := model.generate("A prompt", max_tokens=1, stream=True))
    assert stream._statistics.prefilled == 1
    with pytest.raises(ktiree.CheckpointError, match="another model"):
        ktiree.load(folder, weights="int8").load_prompt(tmp_path / "prompt.kv")


def test_a_module_of_format_1_that_is_refused_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setattr("ktiree.bundles.modules._OLDEST_INTERFACE", 99)
    with pytest.warns(UserWarning, match="rebuilt"):
        assert_is_the_model(ktiree.load(runnable(DATA / "bundle_v1", tmp_path)))


def test_a_saved_prompt_that_holds_its_latents_twice(tmp_path):
    assert_resumes(
        ktiree.load(save_model("deepseek_v3", tmp_path), cache_tokens=64), "prompt_of_latent_checkpoint_v2.kv"
    )


def test_an_old_module_is_not_given_a_bf16_cache(tmp_path):
    folder = runnable(DATA / "bundle_v1", tmp_path)
    logits = ktiree.load(folder, cache_dtype="bf16").logits(EXPECTED["tokens"])
    assert_rows_close(logits, EXPECTED["transformers"], 0.08)
