"""Bundles on the hub: their machine code runs only if the user trusts it, and their manifests are checked."""

import dataclasses
import json

import llama_cpp_towers
import pytest
import tiny_configs
import tiny_models
import tiny_towers
from commands import mistake, run
from local_hub import serving
from tiny_towers import TOWERS

import ktiree
from ktiree.bundles.manifest import read_manifest
from ktiree.bundles.origins import find_source
from ktiree.bundles.untrusted import check_contents
from ktiree.bundles.writer import write_bundle
from ktiree.modeling.program import Build
from ktiree.modeling.spec import ModelSpec
from ktiree.runtime.runtime import execution_of

PROMPT = ["Hi", "--raw", "--max-tokens", "8"]


@pytest.fixture
def bundle(tiny_granite, tmp_path):
    execution = execution_of(None)
    source = find_source(tiny_granite, None, execution)
    return write_bundle(source, tmp_path / "bundle", [Build(execution.target)], progress=False).folder


def test_its_modules_are_fetched_only_if_it_is_trusted(bundle, tmp_path):
    reply = ktiree.load(bundle).generate("Hi", max_tokens=8) + "\n"
    with serving({"main": bundle}, tmp_path / "hub") as (env, fetched):
        facts = json.loads(run("info", "owner/name", "--json", env=env)[1])
        assert facts["disk_bytes"] == facts["download_bytes"] >= (bundle / "weights.irpa").stat().st_size
        assert "cannot become int4" in mistake("run", "owner/name", *PROMPT, "--weights", "int4", env=env)
        assert not list(tmp_path.glob("hub/**/weights.irpa"))
        assert run("run", "owner/name", *PROMPT, env=env)[1] == reply
        assert not [name for name in fetched if name.startswith("modules")]
        without_compiler = {"env": env | {"KTIREE_CACHE": tmp_path / "empty"}, "missing": ["iree.compiler"]}
        assert run("run", "owner/name", *PROMPT, "--trust-bundle", **without_compiler)[1] == reply
    assert run("run", "owner/name", *PROMPT, env=env | {"HF_HUB_OFFLINE": "1"})[1] == reply


def test_a_false_manifest_is_refused_before_the_download(bundle, tmp_path):
    manifest = read_manifest(path := bundle / "manifest.json")
    contents = dataclasses.replace(
        manifest.contents, model=dataclasses.replace(manifest.contents.model, vocab_size=9999)
    )
    path.write_text(dataclasses.replace(manifest, contents=contents).to_json())
    with serving({"main": bundle}, tmp_path / "hub") as (env, fetched):
        assert "does not describe a valid model: embedding is" in mistake("run", "owner/name", *PROMPT, env=env)
    assert "weights.irpa" not in fetched


@pytest.mark.parametrize(
    ("family", "save"),
    [
        *((each, tiny_models.save) for each in tiny_configs.CONFIGS),
        *((each, lambda name, folder: tiny_towers.save(TOWERS[name], folder)) for each in TOWERS),
        *((each, llama_cpp_towers.save) for each in llama_cpp_towers.PICTURES),
    ],
)
@pytest.mark.filterwarnings("error:the model will take no images")
def test_true_descriptions_pass(family, save, tmp_path):
    contents = find_source(save(family, tmp_path), "f16", execution_of(None)).contents
    check_contents(
        dataclasses.replace(contents, model=ModelSpec.from_json(json.loads(json.dumps(contents.model.to_json()))))
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"hidden_size": ', '"hidden_size": 1', "is .*, not"),
        ('"num_heads": ', '"num_heads": 120000', "num_heads must be from 0 to"),
        ('"renormalize": true', '"renormalize": "} util.func"', "renormalize has the wrong type"),
        ('"inv_freq": [', '"inv_freq": [NaN, ', "not finite|cannot rotate"),
        (
            '"kind": "MLP"',
            '"kind": "MLP", "activation": {"kind": "Activation", "name": "x()"}',
            "activation is unknown",
        ),
    ],
)
def test_false_descriptions_do_not(tiny_granite, old, new, message):
    contents = find_source(tiny_granite, None, execution_of(None)).contents
    text = json.dumps(contents.model.to_json())
    with pytest.raises(ktiree.ArgumentError, match=message):
        check_contents(dataclasses.replace(contents, model=ModelSpec.from_json(json.loads(text.replace(old, new)))))
