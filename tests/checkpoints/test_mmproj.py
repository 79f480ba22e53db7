"""Vision towers in the mmproj files that llama.cpp's own converter wrote."""

import json

import llama_cpp_source
import pytest
import tiny_models
import tiny_towers
import transformers
from published_configs import copy_as_published
from tiny_towers import CHAT

import ktiree
from ktiree.checkpoints.checkpoint import GgufCheckpoint
from ktiree.checkpoints.safetensors.vocabulary import read_vocabulary

pytestmark = pytest.mark.exhaustive

# No mmproj file gives the size of Gemma's images and Step's tiles, or of Qwen's and MiniMax's unless it is edited.
TOWERS = tiny_towers.TOWERS | {
    "gemma4": tiny_towers.TOWERS["gemma4"]._replace(image_processor=transformers.Gemma4ImageProcessorPil(patch_size=4)),
    "step3p5": tiny_towers.TOWERS["step3p5"]._replace(image_processor=tiny_towers.StepImageProcessor(patch_size=144)),
}
# The keys of the published configs that the converter reads, and transformers does not write.
PUBLISHED = {
    "kimi_k25": {
        "vision_config": {"init_pos_emb_height": 9, "vt_num_attention_heads": 2},
        "architectures": ["KimiK25ForConditionalGeneration"],
    },
}


def as_published(name, folder):
    folder = copy_as_published(name, folder)
    config = json.loads((folder / "config.json").read_text())
    for key, change in PUBLISHED.get(name, {}).items():
        config[key] = config[key] | change if isinstance(change, dict) else change
    (folder / "config.json").write_text(json.dumps(config))
    tiny_models.edit_json(folder / "preprocessor_config.json", in_patch_limit=200)
    return folder


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Gives each model's safetensors, and a folder with its two GGUF files."""
    root = tmp_path_factory.mktemp("mmproj")
    folders = [as_published(name, tiny_towers.save(tower, root / name)) for name, tower in TOWERS.items()]
    files = zip(llama_cpp_source.convert(folders), llama_cpp_source.convert_towers(folders), strict=True)
    for name, (text, tower) in zip(TOWERS, files, strict=True):
        (both := root / f"{name}-GGUF").mkdir()
        text.rename(both / "model.gguf")
        tower.rename(both / "mmproj-F32.gguf")
        if name.startswith(("qwen", "minimax")):
            size = TOWERS[name].image_processor.size
            sizes = {
                "clip.vision.image_min_pixels": size.shortest_edge,
                "clip.vision.image_max_pixels": size.longest_edge,
            }
            (both / "mmproj-F32.gguf.overrides.json").write_text(json.dumps(sizes))
    (root / "qwen4_exp-GGUF/model.gguf.overrides.json").write_text('{"qwen4exp.attention.compress_ratios": 4}')
    return {name: (root / name, root / f"{name}-GGUF") for name in TOWERS}


def load(path, vocabulary, monkeypatch):
    """The converter takes only the tokenizers of real models."""
    monkeypatch.setattr(GgufCheckpoint, "vocabulary", lambda _: read_vocabulary(vocabulary))
    return ktiree.load(path)


@pytest.mark.parametrize("name", TOWERS)
@pytest.mark.filterwarnings("error:the model will take no images")
def test_logits(converted, name, monkeypatch):
    original, files = converted[name]
    tiny_towers.assert_matches_transformers(load(files, original, monkeypatch), TOWERS[name], original)


def test_another_models_mmproj_file_is_ignored(converted, tmp_path, monkeypatch):
    (tmp_path / "model.gguf").symlink_to(converted["mistral3"][1] / "model.gguf")
    (tmp_path / "mmproj-F32.gguf").symlink_to(converted["gemma4"][1] / "mmproj-F32.gguf")
    with pytest.raises(ktiree.ArgumentError, match="needs an mmproj file"):
        load(tmp_path, converted["mistral3"][0], monkeypatch).chat(CHAT)
