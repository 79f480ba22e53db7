"""Checkpoints that AutoRound 0.16 wrote, of a random model whose own weights lie beside them."""

import shutil

import pytest
import safetensors.numpy
import tiny_models
from paths import DATA
from reference import assert_rows_close

import ktiree
from ktiree.checkpoints.model_weights import plan_weights
from ktiree.checkpoints.source import find_checkpoint
from ktiree.runtime.runtime import execution_of
from ktiree.weights.weight import pack

FOLDER = DATA / "auto_round"
NAMES = {"query": "self_attn.q", "key": "self_attn.k", "output": "self_attn.o", "gate": "mlp.gate", "down": "mlp.down"}


@pytest.mark.parametrize(
    ("packing", "query", "others"), [("gptq", "q8_0", "q4_0"), ("awq", "uint4", "uint4"), ("plain", "q8_0", "uint4")]
)
def test_weights_are_near_the_original(packing, query, others):
    """A zero point that is off by one would triple the error."""
    originals, execution = safetensors.numpy.load_file(FOLDER / "unquantized.safetensors"), execution_of(None)
    _, found = plan_weights(find_checkpoint(FOLDER / packing, progress=False), None, execution, None)
    for role, name in NAMES.items():
        weight = pack(found.plans[f"layers.0.{role}"], execution)
        assert weight.format == (query if role == "query" else others)
        bound = 0.009 if weight.format == "q8_0" else 0.14
        assert_rows_close(weight.dequantize(), originals[f"model.layers.0.{name}_proj.weight"], bound)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"packing_format": "auto_round:mlx"}, "packing_format must be one of"),
        ({"packing_format": "auto_round", "spinquant_config": {"r1": True}}, r"rotated weights \(spinquant_config\)"),
        ({"packing_format": "auto_round"}, "8-bit codes with zero points"),
    ],
)
def test_refusals(tmp_path, settings, message):
    folder = shutil.copytree(FOLDER / "gptq", tmp_path / "model")
    tiny_models.edit_json(folder / "config.json", quantization_config={"quant_method": "auto-round"} | settings)
    with pytest.raises(ktiree.CheckpointError, match=message):
        ktiree.load(folder)
