"""transformers' models run their experts on ktiree."""

import numpy as np
import pytest
import reference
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


@pytest.mark.parametrize("family", [name for name in tiny_models.CONFIGS if name != "llama"])
def test_by_name(family, tmp_path):
    tiny_models.save(family, tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="ktiree")
    assert_rows_close(logits(model), tiny_models.reference_logits(tmp_path, TOKENS[:30]), 1e-4)
    sizes = [parameter.numel() for name, parameter in model.named_parameters() if ".experts." in name]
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


def test_what_is_refused_keeps_its_weights(tiny_granite):
    gelu = transformers.AutoModelForCausalLM.from_pretrained(tiny_granite, hidden_act="gelu")
    sizes = tiny_models.SIZES | {"num_local_experts": 4}
    for model, message in [
        (gelu, "other than plain SwiGLU"),
        (transformers.GptOssForCausalLM(transformers.GptOssConfig(**sizes)).eval(), "has biases"),
        (transformers.LlamaForCausalLM(tiny_models.CONFIGS["llama"]), "no layers"),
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
    with pytest.raises(ktiree.ArgumentError, match="no Experts module has the handle -1"):
        torch.ops.ktiree.moe(*inputs, -1)
