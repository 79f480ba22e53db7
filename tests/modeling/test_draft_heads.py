"""Draft heads' logits. A wrong head would only be slow, so no test of the text could notice it."""

import shutil

import draft_heads
import llama_cpp_source
import numpy as np
import published
import pytest
import tiny_models
import torch
from draft_heads import assert_matches_reference, head_logits
from reference import assert_rows_close, assert_same_bits
from tiny_models import BOUND
from transformers.modeling_layers import MtpModel

import ktiree
from ktiree.bundles.origins import find_source
from ktiree.runtime.runtime import execution_of
from ktiree.tables.targets import host_targets

TOKENS = tiny_models.TOKENS[:140]
USUAL = ("qwen3_5_moe", "deepseek_v3")


@pytest.mark.parametrize("family", draft_heads.FAMILIES)
@pytest.mark.exhaustive(when=lambda family: family not in USUAL)
def test_logits_however_the_cache_was_filled(family, tmp_path):
    head = draft_heads.save(family, folder := tmp_path / "model")
    logits = assert_matches_reference(ktiree.load(folder), folder, head, TOKENS)

    tiny_models.never_expand(model := ktiree.load(folder, step_tokens=50))
    assert_same_bits(head_logits(model, TOKENS, 131)[0], logits[130:])

    # Another sequence has the same first 128 tokens. Its next one has entered the head's keys at place 127.
    tiny_models.never_expand(model := ktiree.load(folder))
    head_logits(model, [*TOKENS[:128], 9, 9, 9, 9, 9], 120)
    found, cached = head_logits(model, TOKENS, 131)
    assert cached in (127, 128)
    assert_same_bits(found, logits[130:])


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_the_reference_is_transformers_own_head(family, tmp_path):
    head = draft_heads.save(family, folder := tmp_path / "model")
    model, tokens = tiny_models.reference_model(folder), torch.tensor([TOKENS[:20]])
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\..*"]
    with torch.no_grad():
        hidden_states = model.model(tokens[:, :-1]).last_hidden_state
        _, expected, _ = MtpModel.from_pretrained(model)(
            tokens[:, 1:], hidden_states, None, torch.arange(1, 20)[None], None
        )
        found = draft_heads.mtp_reference(folder, head, TOKENS[19], 0)(tokens[:, :-1]).logits
    assert_rows_close(found[0, -1:].numpy(), expected[0].double().numpy(), 1e-5)


@pytest.mark.parametrize("target", host_targets()[-1:], ids=lambda target: target.name)
@pytest.mark.exhaustive
def test_on_the_generic_target(target, tmp_path):
    head = draft_heads.save("glm4_moe", folder := tmp_path / "model")
    assert_matches_reference(ktiree.load(folder, runtime=ktiree.Runtime(target=target.name)), folder, head, TOKENS)


def test_only_the_listed_groups_of_tokens_get_logits(tmp_path):
    draft_heads.save("qwen3_5_moe", folder := tmp_path / "model")
    whole, _ = head_logits(model := ktiree.load(folder), TOKENS[:9], 5)
    some, _ = head_logits(model, TOKENS[:9], 5, groups=[1, 4, 8])
    assert_same_bits(some[:, :67], whole[:, [*range(32, 64), *range(128, 160), 256, 257, 258]])
    assert (some[:, 67:] == -np.inf).all()


@pytest.mark.parametrize("in_gguf", [False, True])
@pytest.mark.exhaustive
def test_gemmas_assistant(tmp_path, in_gguf):
    folder, source = tiny_models.save("gemma4", tmp_path / "model"), tmp_path / "assistant"
    assistant = draft_heads.save_assistant(source)
    if in_gguf:
        tiny_models.add_padding_token(folder)
        shutil.copy(folder / "tokenizer.json", source)
        files = llama_cpp_source.convert([folder, source])
        source = files[1].rename(tmp_path / "mtp-model.gguf")
    model = ktiree.load(files[0]) if in_gguf else ktiree.load(folder, draft_head=source)
    for length in (20, 140):  # Within the sliding window, and beyond it.
        expected = draft_heads.assistant_reference(folder, assistant, TOKENS[:length], 2)
        assert_rows_close(head_logits(model, TOKENS[:length], length - 3)[0], expected, BOUND)
    with pytest.raises(ktiree.CheckpointError, match="only drafts for another model"):
        ktiree.load(source)


def has_head(source, **options):
    return find_source(source, None, execution_of(None), **options).contents.model.draft_head is not None


def test_dspark_is_not_taken_for_a_head(tmp_path, recwarn):
    draft_heads.save("deepseek_v4", folder := tmp_path / "model")
    assert has_head(folder)
    dspark = {"mtp.2.markov_head.markov_w1.weight": torch.ones(259, 4)}
    published.edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(dspark))
    assert not has_head(folder)
    assert not [each for each in recwarn if "head" in str(each.message)]
    with pytest.raises(ktiree.CheckpointError, match="DSpark"):
        has_head(folder, draft_head=folder)


def test_an_incomplete_head_is_left_out_unless_it_was_named(tmp_path, tiny_granite):
    draft_heads.save("qwen3_5", folder := tmp_path / "model")
    published.edit_tensors(folder / "model.safetensors", lambda tensors: tensors.pop("mtp.fc.weight"))
    with pytest.warns(UserWarning, match=r"without its draft head: .*mtp\.fc"):
        assert not has_head(folder)
    with pytest.raises(ktiree.CheckpointError, match=r"mtp\.fc"):
        has_head(folder, draft_head=folder)
    with pytest.raises(ktiree.CheckpointError, match="family has no draft head"):
        has_head(tiny_granite, draft_head=folder)
