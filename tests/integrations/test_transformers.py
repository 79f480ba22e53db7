"""transformers' models run their experts on ktiree."""

import numpy as np
import pytest
import reference
import tiny_configs
import tiny_models
import torch
import transformers
from reference import assert_rows_close
from tiny_models import TOKENS

import ktiree
from ktiree.integrations.torch import Experts
from ktiree.integrations.transformers import pack_experts


def logits(model):
    with torch.no_grad():
        return model(torch.tensor([TOKENS[:30]])).logits[0].double().numpy()


@pytest.mark.parametrize("family", [name for name in tiny_configs.CONFIGS if name not in tiny_configs.DENSE])
def test_by_name(family, tmp_path):
    tiny_models.save(family, tmp_path)
    model = tiny_models.model_class(tiny_configs.CONFIGS[family]).from_pretrained(
        tmp_path, experts_implementation="ktiree"
    )
    expected = tiny_models.reference_logits(tmp_path, TOKENS[:30])
    assert_rows_close(logits(tiny_models.with_makers_scale(model)), expected, 1e-4)
    sizes = [
        parameter.numel() for name, parameter in model.named_parameters() if ".experts." in name and "bias" not in name
    ]
    assert sizes
    assert not any(sizes)
    with pytest.raises(ktiree.Error, match="missing from a saved model"):
        model.save_pretrained(tmp_path / "saved")


def test_packing_ahead(tiny_granite):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_granite)
    expected, prompt = logits(model), torch.tensor([TOKENS[:5]])
    pack_experts(model, weights="int8", runtime=ktiree.Runtime(shards=2))
    assert_rows_close(logits(model)[:5], expected[:5], 0.03)
    assert model.generate(prompt, max_new_tokens=3, do_sample=False)[0, 5] == expected[4].argmax()
    with pytest.raises(ktiree.ArgumentError, match="packed already"):
        pack_experts(model)
    with pytest.raises(ktiree.ArgumentError, match="cannot be trained"):
        model.train()(prompt)


@pytest.mark.parametrize(
    "config",
    [
        transformers.GptOssConfig(**tiny_configs.SIZES, num_local_experts=4),
        transformers.MixtralConfig(**tiny_configs.SIZES, hidden_act="gelu_pytorch_tanh"),
        transformers.MixtralConfig(**tiny_configs.SIZES, hidden_act="gelu"),
        transformers.NemotronHConfig(
            **{name: size for name, size in tiny_configs.SIZES.items() if name != "num_hidden_layers"},
            layers_block_type=["attention", "moe"],
            moe_intermediate_size=48,
        ),
    ],
    ids=["biases and clamps", "gelu_tanh", "gelu", "no gate"],
)
def test_other_kinds_of_experts(config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            torch.nn.init.normal_(parameter, std=0.5)  # Large enough to meet the clamps.
    expected = logits(model)
    pack_experts(model, runtime=ktiree.Runtime(shards=2))
    assert_rows_close(logits(model), expected, 1e-4)


def test_what_is_refused_keeps_its_weights(tiny_granite):
    mish = transformers.AutoModelForCausalLM.from_pretrained(tiny_granite, hidden_act="mish")
    for model, message in [
        (mish, "an activation other than silu"),
        (transformers.LlamaForCausalLM(tiny_configs.CONFIGS["llama"]), "no layers"),
    ]:
        before = logits(model)
        with pytest.raises(ktiree.ArgumentError, match=message):
            pack_experts(model)
        np.testing.assert_array_equal(logits(model), before)


def test_the_custom_operator():
    values = [reference.matrices(4, 32, 32, seed=seed) for seed in range(3)]
    experts = Experts(ktiree.MoE(*(ktiree.quantize(each, "f32") for each in values)))
    x, routing = reference.normal(5, 32), reference.routes(5, 4, 2)
    inputs = [torch.from_numpy(each) for each in (x, *routing)]
    torch.library.opcheck(torch.ops.ktiree.moe, (*inputs, experts.handle))
    traced = torch.compile(lambda *inputs: 2 * experts(*inputs), fullgraph=True, backend="aot_eager")
    assert_rows_close(traced(*inputs).numpy(), 2 * reference.moe(x, *routing, *values), 1e-5)
    with pytest.raises(ktiree.ArgumentError, match="no object has the handle -1"):
        torch.ops.ktiree.moe(*inputs, -1)
