"""What each release wrote still opens. Never make these fixtures again."""

import json
import os
import threading

import pytest
import safetensors.numpy
import tiny_configs
from commands import run
from paths import DATA
from pinned import save_in_q5_1, save_model
from reference import assert_rows_close

import ktiree
from ktiree.bundles import modules
from ktiree.bundles.identity import with_rounded_floats
from ktiree.bundles.manifest import FORMAT_VERSION
from ktiree.bundles.migration import migrated
from ktiree.checkpoints.families import read_config
from ktiree.modeling import loader
from ktiree.tables.targets import runnable_targets

# All bundles hold one model. Beside them are its logits in format 1's release, and its original's in transformers.
EXPECTED = safetensors.numpy.load_file(DATA / "bundle_v1_logits.safetensors")
DESCRIPTIONS = json.loads((DATA / "model_descriptions.json").read_text())
PROMPT = "The prompt of a fixture."  # The saved prompts hold it, and three generated tokens.

pytestmark = pytest.mark.filterwarnings("ignore:.*rebuilt")


def assert_is_the_model(model):
    logits = model.logits(EXPECTED["tokens"])
    assert_rows_close(logits, EXPECTED["version_1"], 2e-3)
    assert_rows_close(logits, EXPECTED["transformers"], 0.08)  # It is int8, and narrow.
    assert model.tokenize([{"role": "user", "content": "Hi"}]) == EXPECTED["chat"].tolist()


def assert_resumes(model, file):
    model.load_prompt(DATA / file)
    stream = model.generate(PROMPT, max_tokens=8, stream=True)
    text = "".join(stream)
    assert stream._statistics.prefilled == 1
    model.generate("?")  # This takes the cache's one block.
    assert model.generate(PROMPT, max_tokens=8) == text


def load_bundle(version, **options):
    """The fixtures' logits and prompts are from the generic target."""
    folder = DATA / f"bundle_v{version}"
    if version == FORMAT_VERSION and runnable_targets()[0].architecture != "x86_64":
        pytest.skip("the fixture has a module only for x86")
    return ktiree.load(folder, runtime=ktiree.Runtime(target="generic", shards=options.pop("shards", 1)), **options)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_bundle_opens(version, shards):
    assert_is_the_model(load_bundle(version, shards=shards))


@pytest.mark.parametrize("version", [1, 2])
def test_old_modules_are_rebuilt_for_this_cpu_or_refused_with_the_remedy(version, tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="rebuilt"):
        model = ktiree.load(DATA / f"bundle_v{version}", cache_dtype="bf16")
    assert model._parts.runner.target == runnable_targets()[0]
    assert_rows_close(model.logits(EXPECTED["tokens"]), EXPECTED["transformers"], 0.12)
    monkeypatch.setattr(modules, "is_installed", lambda name: False)
    monkeypatch.setattr("ktiree.compiler.module_cache.CachedModule.module", lambda self: None)
    with pytest.raises(ktiree.CheckpointError, match="run: ktiree bundle"):
        ktiree.load(DATA / f"bundle_v{version}")


def test_a_bundle_of_format_1_gets_new_modules_and_keeps_its_prompts(tmp_path):
    assert run("bundle", DATA / "bundle_v1", "-o", tmp_path)[0] == 0
    assert json.loads((tmp_path / "manifest.json").read_text())["format_version"] == FORMAT_VERSION
    assert_rows_close(ktiree.load(tmp_path).logits(EXPECTED["tokens"]), EXPECTED["transformers"], 0.12)
    assert_resumes(ktiree.load(tmp_path, cache_tokens=64), "prompt_of_bundle_v1.kv")


@pytest.mark.parametrize("saved_beside", [1, 2])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_bundles_saved_prompt(version, saved_beside):
    assert_resumes(load_bundle(version, cache_tokens=64), f"prompt_of_bundle_v{saved_beside}.kv")


def test_an_old_prompt_is_checked_even_if_it_comes_through_a_pipe(tmp_path, tiny_granite):
    def pipe(name):
        os.mkfifo(path := tmp_path / name)
        data = (DATA / "prompt_of_checkpoint_v1.kv").read_bytes()
        threading.Thread(target=path.write_bytes, args=[data], daemon=True).start()
        return path

    assert_resumes(ktiree.load(save_model("granitemoe", tmp_path / "model"), cache_tokens=64), pipe("first"))
    with pytest.raises(ktiree.CheckpointError, match="another model"):
        ktiree.load(tiny_granite).load_prompt(pipe("second"))


@pytest.mark.parametrize("family", DESCRIPTIONS["2"])
def test_each_familys_description_migrates(family, tmp_path):
    """Release 9e38621 wrote these for the tiny models, and 86a2c31 those of format 1."""
    tiny_configs.CONFIGS[family].save_pretrained(tmp_path)
    expected = comparable(read_config(tmp_path).model.to_json())
    assert comparable(migrated({"format_version": 2, "model": DESCRIPTIONS["2"][family]})["model"]) == expected
    if architecture := DESCRIPTIONS["1"].get(family):
        expected["max_positions"] = architecture["max_positions"]  # That release did not extend it by YaRN.
        assert comparable(migrated({"format_version": 1, "architecture": architecture})["model"]) == expected


def comparable(model):
    def explicit(fields):
        return {"scale": fields["head_dim"] ** -0.5} | fields if fields.get("kind") == "Attention" else fields

    return with_rounded_floats(json.loads(json.dumps(model), object_hook=explicit))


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
        older.delitem(loader._WIDER_FORMATS, 6)
        older.setattr("ktiree.bundles.sources.PACKING_VERSION", 2)
        (model := ktiree.load(folder, weights="int4")).generate("A prompt", max_tokens=1)
        model.save_prompt(tmp_path / "prompt.kv")
    (model := ktiree.load(folder, weights="int4")).load_prompt(tmp_path / "prompt.kv")
    assert model._parts.runner.contents.packings["layers.0.output"].layout.name == "int6"
    "".join(stream := model.generate("A prompt", max_tokens=1, stream=True))
    assert stream._statistics.prefilled == 1
    with pytest.raises(ktiree.CheckpointError, match="another model"):
        ktiree.load(folder, weights="int8").load_prompt(tmp_path / "prompt.kv")


def test_a_saved_prompt_that_holds_its_latents_twice(tmp_path):
    assert_resumes(
        ktiree.load(save_model("deepseek_v3", tmp_path), cache_tokens=64), "prompt_of_latent_checkpoint_v2.kv"
    )
