"""Sparse attention in whole models, against transformers with the same blocks hidden."""

import numpy as np
import pytest
import reference
import tiny_models
import torch
import transformers
from commands import mistake, run
from reference import assert_rows_close, assert_same_bits
from tiny_models import TOKENS

import ktiree
from ktiree.ops import Sparse

PROMPT, END = 444, 452  # Decoding crosses a block's edge.


def sparse_reference(folder, sparse):
    def attend(module, queries, keys, values, attention_mask, scaling, **unused):
        queries, keys, values = (each[0].transpose(0, 1).numpy() for each in (queries, keys, values))
        keys, values = keys.astype(np.float16), values.astype(np.float16)
        scores = np.einsum("thd,shd->tsh", queries, keys.repeat(queries.shape[1] // keys.shape[1], axis=1)) * scaling
        importance, rows = np.zeros((END, queries.shape[1])), []
        for at in range(END):
            seen = slice(0, at + 1)
            visible = np.ones((queries.shape[1], at + 1), bool)
            if at >= PROMPT:  # The blocks that count as full are those before this token.
                visible[:, :at] = reference.selected_tokens(queries[at][None], keys[:at], importance, sparse)
            row, lse = reference.exact_attention(queries[at][None], keys[seen], values[seen], scaling, visible=visible)
            previous = slice(max(at // 64 - 1, 0) * 64, at // 64 * 64)
            importance[previous] += np.exp(scores[at, previous] - lse)
            rows.append(row)
        return torch.from_numpy(np.concatenate(rows)[None]).float(), None

    transformers.AttentionInterface.register("sparse_reference", attend)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="sparse_reference")
    with torch.no_grad():
        return model(torch.tensor([TOKENS[:END]])).logits[0, PROMPT:].double().numpy()


def decoded(model):
    return np.stack(tiny_models.decoded_logits(model, TOKENS[:END], PROMPT))


@pytest.mark.parametrize(
    ("anchor", "retrieval"),
    [
        ("quest", "kv_head"),
        ("dynamic", "query_head"),
        ("block_mean", "layer"),
        ("fixed", "kv_head"),
        ("block_max", "layer"),
    ],
)
def test_decoding_matches_transformers(tiny_granite, anchor, retrieval):
    model = ktiree.load(tiny_granite, sparse_tokens=320, anchor=anchor, retrieval=retrieval)
    wanted = sparse_reference(tiny_granite, Sparse(pick=2, anchor=anchor, retrieval=retrieval))
    assert_rows_close(decoded(model), wanted, 3e-3)
    dense = ktiree.load(tiny_granite).logits(TOKENS[:END])
    assert np.abs(wanted - dense[PROMPT:]).max() > 0.05
    assert_same_bits(model.logits(TOKENS[:END]), dense)


def test_a_budget_that_holds_everything_is_dense(tiny_granite):
    assert_same_bits(decoded(ktiree.load(tiny_granite, sparse_tokens=512)), decoded(ktiree.load(tiny_granite)))


@pytest.mark.exhaustive
def test_on_shards(tiny_granite):
    model = ktiree.load(tiny_granite, sparse_tokens=320, anchor="dynamic", runtime=ktiree.Runtime(shards=2))
    assert_rows_close(decoded(model), sparse_reference(tiny_granite, Sparse(pick=2, anchor="dynamic")), 3e-3)


def test_a_resumed_prompt_has_the_same_importance(tiny_granite, tmp_path):
    def importance(model):
        (table,) = model._parts.engine.call(lambda scheduler: scheduler.prefixes.latest.allocation.tables)
        return model._parts.runner.cache.groups[0].importance.array[:, table]

    text, dump = "A long text, and more. " * 20, tmp_path / "kv"
    options = ["--raw", "--max-tokens", 60, "--sparse-tokens", 256, "--anchor", "dynamic", "--prompt-cache", dump]
    run("run", tiny_granite, text + "One", *options)
    fresh, resumed = (ktiree.load(tiny_granite, sparse_tokens=256, anchor="dynamic") for _ in range(2))
    resumed.load_prompt(dump)
    reply = fresh.generate(text + "Two", max_tokens=60)
    assert resumed.generate(text + "Two", max_tokens=60) == reply
    assert_same_bits(importance(resumed), importance(fresh))
    _, out, err = run("run", tiny_granite, text + "Two", *options)
    assert (out, "prefill: 15 tokens" in err) == (reply + "\n", True)

    (dense := ktiree.load(tiny_granite)).load_prompt(dump)
    dense.save_prompt(dump)
    assert "without the dynamic anchor" in mistake("run", tiny_granite, text, *options)
    assert "sparse_tokens must be from 256" in mistake("run", tiny_granite, text, "--sparse-tokens", 10)


@pytest.mark.exhaustive
def test_a_bundle_can_hold_the_sparse_modules(tiny_granite, tmp_path, monkeypatch):
    run("bundle", tiny_granite, "-o", tmp_path / "dense")
    with pytest.warns(UserWarning, match=r"no \S+-sparse module.*--sparse"):
        wanted = decoded(ktiree.load(tmp_path / "dense", sparse_tokens=320))
    run("bundle", tmp_path / "dense", "-o", tmp_path / "sparse", "--sparse")
    assert "-sparse" not in run("verify", tmp_path / "sparse")[1].replace(str(tmp_path), "")
    monkeypatch.delattr("ktiree.bundles.modules.cached_module")
    assert_same_bits(decoded(ktiree.load(tmp_path / "sparse", sparse_tokens=320)), wanted)


@pytest.mark.parametrize("anchor", ["quest", "dynamic"])
def test_a_reply_that_attended_sparsely_is_read_again_as_a_prompt(tiny_granite, anchor):
    warm, cold = (ktiree.load(tiny_granite, sparse_tokens=256, anchor=anchor) for _ in range(2))
    settings = {"max_tokens": 70, "end_tokens": [], "details": True, "logprobs": 0}
    next_turn = [*TOKENS[:400], *warm.generate(TOKENS[:400], **settings).token_ids, 1, 2, 3]
    resumed = warm.generate(next_turn, **settings)
    assert 384 <= resumed.cached_tokens <= 400
    assert resumed.logprobs == cold.generate(next_turn, **settings).logprobs
