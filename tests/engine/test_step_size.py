"""Steps are as large as a model gains from, and small while any request decodes."""

import pytest
import tiny_models

import ktiree
from ktiree.checkpoints.families import read_config
from ktiree.engine.runner import ModelRunner
from ktiree.engine.step_size import default_step_tokens, step_tokens_at
from ktiree.tables.targets import TARGETS

TUNED, GENERIC = TARGETS[0], TARGETS[-1]
DEEPSEEK = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128, "qk_rope_head_dim": 64, "head_dim": 64}


def spec_of(family, folder, **changes):
    tiny_models.changed_config(family, changes).save_pretrained(folder)
    return read_config(folder).model


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("llama", {}, 512),
        ("qwen3_moe", {"num_local_experts": 32, "num_experts_per_tok": 8}, 512),
        ("qwen3_moe", {"num_local_experts": 128, "num_experts_per_tok": 8}, 2048),
        ("qwen3_moe", {"num_local_experts": 512, "num_experts_per_tok": 8}, 4096),
        ("deepseek_v3", DEEPSEEK, 2048),
    ],
)
def test_the_default(family, changes, expected, tmp_path):
    model = spec_of(family, tmp_path, **changes)
    assert default_step_tokens(model, TUNED, 2**36) == expected
    assert default_step_tokens(model, TUNED, 2**20) == default_step_tokens(model, GENERIC, 2**36) == 512


def test_an_indexer_shrinks_the_steps_of_long_sequences(tmp_path):
    model = spec_of("deepseek_v32", tmp_path)
    assert [step_tokens_at(model, 4096, length) for length in (100, 2**16, 2**20)] == [4096, 2048, 512]


def test_steps_shrink_while_another_request_decodes(folder, monkeypatch):
    tiny_models.edit_json(folder / "config.json", max_position_embeddings=2048)
    model, steps, run = ktiree.load(folder, step_tokens=1000), [], ModelRunner.run
    if not model._parts.runner.target.tuned:
        pytest.skip("the generic target's scores limit its steps")
    monkeypatch.setattr(
        ModelRunner, "run", lambda own, parts: steps.append([len(each.tokens) for each in parts]) or run(own, parts)
    )
    long, settings = [3] * 2000, {"max_tokens": 2, "min_tokens": 2, "temperature": 0}
    texts = model.generate([long, [4] * 10], **settings)
    assert steps == [[990, 10], [511, 1], [499], [1]]
    assert ktiree.load(folder, step_tokens=64).generate(long, **settings) == texts[0]
    for wrong in (0, 16385, 1.5):
        with pytest.raises(ktiree.ArgumentError, match="step_tokens"):
            ktiree.load(folder, step_tokens=wrong)
