"""Real Granite and SmolLM2, against transformers in float32. Run with -n0 -s --exhaustive to see the figures."""

import functools
import re
import shlex
import subprocess
from pathlib import Path

import gguf
import gguf_models
import huggingface_hub
import iree.runtime
import numpy as np
import pytest
import tiny_models
import tokenizers
import torch
import transformers
from emulation import amx, is_not_the_best
from paths import DATA, ROOT
from reference import assert_same_bits

import ktiree
from ktiree.bundles.manifest import read_manifest
from ktiree.checkpoints.source import find_checkpoint
from ktiree.integrations.transformers import pack_experts
from ktiree.tables.targets import runnable_targets
from ktiree.text.codec import TextCodec
from ktiree.utils.files import building_once, cache_folder, content_hash, written_atomically

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = (DATA / "page_of_code.txt").read_text()
DOCS = ROOT / "docs"
QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]


@functools.cache
def page_and_logits(source):
    # Without a tuned target, a whole page would take most of the time that CI has.
    tokens = transformers.AutoTokenizer.from_pretrained(source)(PAGE).input_ids
    tokens = tokens[:256] if ktiree.Runtime().target == "generic" else tokens
    # No ktiree code goes into the reference, so it is kept for other processes and later runs.
    key = content_hash(source, repr(tokens), transformers.__version__, torch.__version__)
    with building_once(path := ROOT / f"build/test-references/{key}.npy") as is_missing:
        if is_missing:
            with written_atomically(path) as partial, partial.open("wb") as file:
                np.save(file, tiny_models.reference_logits(source, tokens).astype(np.float32))
    return tokens, np.load(path)


def cached_int4_granite():
    manifests = cache_folder().glob("models/granite-*-int4-*/*/manifest.json")
    (folder,) = (path.parent for path in manifests if read_manifest(path).modules)  # Not one rank's share.
    return folder


def mean_kl(label, logits, expected):
    theirs, ours = (torch.tensor(np.asarray(each, np.float64)).log_softmax(-1) for each in (expected, logits))
    divergence = float((theirs.exp() * (theirs - ours)).sum(-1).mean())
    print(f"\n{label}: mean KL {divergence:.5f} over {len(logits)} tokens")
    return divergence


@pytest.mark.parametrize(
    ("source", "weights", "bound"),
    [
        pytest.param(GRANITE, "bf16", 0.01, marks=pytest.mark.exhaustive),
        pytest.param(GRANITE, "int8", 0.01, marks=pytest.mark.exhaustive),
        (GRANITE, "int4", 0.139),  # What Q4_0 gives.
        pytest.param(GRANITE, "w4a8", 0.06, marks=pytest.mark.exhaustive),
        pytest.param(GRANITE, "w8a8", 0.0054, marks=pytest.mark.exhaustive),  # Twice what int8 gives.
        pytest.param(SMOL, "bf16", 0.01, marks=pytest.mark.exhaustive),
        (SMOL, "int8", 0.01),
    ],
)
def test_logits_stay_close(source, weights, bound):
    tokens, expected = page_and_logits(source)
    with ktiree.load(source, weights=weights) as model:
        logits = model.logits(tokens)
        assert mean_kl(f"{source} {weights}", logits, expected) <= bound
        assert_same_bits(np.stack(tiny_models.decoded_logits(model, tokens[:70], 60)), logits[60:70])


def through_q4_0(weight):
    """ggml's Q4_0 and back. The gguf package's own takes a minute for a whole model."""
    groups = weight.reshape(-1, 32)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    codes = (groups * (1 / scales).nan_to_num(0, 0, 0) + 8.5).trunc_().clamp_(0, 15)
    return codes.sub_(8).mul_(scales.half().float()).reshape(weight.shape)


@pytest.mark.exhaustive
def test_int4_is_no_worse_than_q4_0():
    tokens, expected = page_and_logits(GRANITE)
    rounded = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    with torch.no_grad():
        # The routers and the embedding stay exact, which only favours Q4_0.
        for name, parameter in rounded.named_parameters():
            if parameter.ndim > 1 and "router" not in name and "embed" not in name:
                sample = gguf.dequantize(gguf.quantize(parameter.numpy().reshape(-1)[:4096], q4_0), q4_0)
                for matrix in parameter.reshape(-1, *parameter.shape[-2:]):
                    matrix.copy_(through_q4_0(matrix))
                assert (parameter.reshape(-1)[:4096].numpy() == sample).all()
        baseline = mean_kl("Q4_0", rounded(torch.tensor([tokens])).logits[0].numpy(), expected)

    with ktiree.load(GRANITE, weights="int4") as model:
        assert mean_kl(f"{GRANITE} int4", model.logits(tokens), expected) <= baseline
    assert 8 * (cached_int4_granite() / "weights.irpa").stat().st_size / rounded.num_parameters() <= 5.2


@pytest.mark.exhaustive
def test_granite_in_transformers_with_our_experts():
    tokens, expected = page_and_logits(GRANITE)
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    pack_experts(model, weights="bf16")
    with torch.no_grad():
        assert mean_kl("ktiree experts", model(torch.tensor([tokens[:200]])).logits[0], expected[:200]) <= 0.001


def test_the_documented_step_runs_without_python(tmp_path):
    """What the cache holds is a bundle too."""
    with ktiree.load(GRANITE, weights="int4", runtime=ktiree.Runtime(shards=1)) as model:
        expected, module = model.logits([1318, 18926, 432])[-1:], model._parts.runner.compiled.module.path
    (command,) = re.findall(r"^iree-run-module (.*?)```", (DOCS / "bundles.md").read_text(), re.DOTALL | re.MULTILINE)
    command = (
        command.replace("\\\n", "")
        .replace("granite/modules/avx2.vmfb", str(module))
        .replace("granite/", f"{cached_int4_granite()}/")
    )
    if not runnable_targets()[0].pairs_pages:
        command = command.replace("8448xi16 --input=18", "8192xi16 --input=16")
    tool = Path(iree.runtime.__file__).parents[1] / "_runtime_libs/iree-run-module"
    subprocess.run([tool, *shlex.split(command)], cwd=tmp_path, check=True)
    assert_same_bits(np.load(tmp_path / "logits.npy"), expected)


@pytest.mark.exhaustive
def test_granites_first_tokens_on_amx(amx_runtime):
    """Emulated tiles are slow, so their prompt is short. On a shorter one, the first token's error rules the mean."""
    if amx_runtime.target != "amx":
        pytest.skip("only the modules that are shipped run a whole model")
    tokens, expected = page_and_logits(GRANITE)
    length = len(tokens) if amx.is_real() else 48
    with ktiree.load(GRANITE, weights="int8", runtime=amx_runtime) as model:
        assert mean_kl("amx", model.logits(tokens[:length]), expected[:length]) <= 0.01


@pytest.mark.exhaustive(when=is_not_the_best)
def test_granite_answers_on_every_target(runtime):
    if runtime._execution.target not in runnable_targets():
        pytest.skip("a whole answer takes minutes under emulation")
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
    # Other tests compare bits with these cached weights, and `generic` would round a few of them the other way.
    ktiree.load(GRANITE, weights="int4").close()
    with ktiree.load(GRANITE, weights="int4", runtime=runtime) as model:
        assert "Paris" in model.chat(messages, max_tokens=12)


@pytest.mark.parametrize(
    ("source", "architecture", "pre"), [(GRANITE, "granitemoe", "refact"), (SMOL, "llama", "smollm")]
)
def test_a_gguf_tokenizer_is_the_original(tmp_path, source, architecture, pre):
    folder = Path(huggingface_hub.snapshot_download(source, allow_patterns=["tokenizer*.json"]))
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", architecture)
    gguf_models.add_vocabulary(writer, folder, pre)
    gguf_models.finish(writer)
    text = TextCodec(find_checkpoint(tmp_path, progress=False).vocabulary())
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for sample in (PAGE, "x =   12.50\n\n 7th  ½ DON'T naïve 日本語 🦙", "<|im_end|><|end_of_text|> <reponame>"):
        assert text.encode_prompt(sample) == original.encode(sample).ids
    assert "".join(map(text.streaming_decoder().read, text.encode_prompt(PAGE))) == PAGE


@pytest.mark.parametrize(("source", "weights"), [(GRANITE, "int4"), (SMOL, "int8")])
def test_chat_prompts_are_those_of_transformers(source, weights):
    expected = transformers.AutoTokenizer.from_pretrained(source).apply_chat_template(
        QUESTION, add_generation_prompt=True
    )
    with ktiree.load(source, weights=weights) as model:
        assert model.tokenize(QUESTION) == expected["input_ids"]
        assert model.chat(QUESTION).endswith("Paris.")


def test_granite_batched_and_speculating_says_what_it_says_alone():
    with ktiree.load(GRANITE, weights="int4") as model:
        # Every other prompt ends just before a block does, so its reply needs another.
        tokens, lengths = model.tokenize(PAGE), [63 - i % 5 if i % 2 else 1 + i for i in range(32)]
        prompts = [model.detokenize(tokens[7 * i :][:length]) for i, length in enumerate(lengths)]
        alone = [model.generate(prompt, max_tokens=12) for prompt in prompts]
    with ktiree.load(GRANITE, weights="int4", cache_tokens=384) as model:
        assert model.generate(prompts, max_tokens=12, draft="lookup") == alone
        assert model._parts.engine._scheduler.preemptions
