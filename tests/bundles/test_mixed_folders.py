"""A checkpoint is data. The machine code of a bundle that lies in its folder runs only if the user names the bundle."""

import shutil

import gguf_models
import pytest
from commands import run
from paths import DATA
from reference import assert_same_bits, normal, routes

import ktiree


@pytest.fixture(params=["safetensors", "gguf"])
def folders(request, tiny_granite, tmp_path):
    """A checkpoint, and a copy of it with another model's bundle inside."""
    clean = tiny_granite
    if request.param == "gguf":
        (clean := tmp_path / "clean").mkdir()
        gguf_models.convert(tiny_granite, clean / "model.GGUF")
    mixed = shutil.copytree(DATA / "bundle_v2", tmp_path / "mixed")
    return clean, shutil.copytree(clean, mixed, dirs_exist_ok=True)


def test_the_checkpoint_is_loaded(folders):
    clean, mixed = folders
    with pytest.warns(UserWarning, match="the bundle in it is ignored"):
        model = ktiree.load(mixed)
    assert_same_bits(model.logits([1, 2]), ktiree.load(clean).logits([1, 2]))


def test_the_checkpoints_experts_are_read(folders):
    with pytest.warns(UserWarning, match="the bundle in it is ignored"):
        layers = [ktiree.MoE.from_checkpoint(folder, 1) for folder in folders]
    assert_same_bits(*(layer(normal(4, 96), *routes(4, 5, 2)) for layer in layers))


@pytest.mark.exhaustive
def test_commands_read_the_checkpoint(folders, tmp_path):
    clean, mixed = folders
    assert "is not a bundle" in run("verify", mixed)[2]
    assert run("bundle", mixed, "-o", tmp_path / "new")[0] == 0
    assert_same_bits(ktiree.load(tmp_path / "new").logits([1, 2]), ktiree.load(clean).logits([1, 2]))
    status, _, err = run("info", mixed)
    assert (status, "the bundle in it is ignored" in err) == (0, True)


def test_a_config_alone_marks_a_checkpoint_and_the_manifest_names_the_bundle(tiny_granite, tmp_path):
    assert run("bundle", tiny_granite, "-o", tmp_path)[0] == 0
    shutil.copy(tiny_granite / "config.json", tmp_path)
    with (
        pytest.warns(UserWarning, match=f"open {tmp_path}/manifest.json"),
        pytest.raises(ktiree.CheckpointError, match="holds no safetensors"),
    ):
        ktiree.load(tmp_path)
    assert_same_bits(ktiree.load(tmp_path / "manifest.json").logits([1, 2]), ktiree.load(tiny_granite).logits([1, 2]))
