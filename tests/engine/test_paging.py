"""A model that does not fit the memory reads its chosen experts ahead from the disk."""

import json

import pytest
import tiny_configs
import tiny_models
from reference import assert_same_bits
from typer.testing import CliRunner

import ktiree
from ktiree.cli.main import app

SIZES = {"num_local_experts": 32, "num_experts_per_tok": 2, "intermediate_size": 512, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return tiny_models.save("granitemoe", tmp_path_factory.mktemp("large"), changes=SIZES)


def with_memory(monkeypatch, size):
    for place in ("ktiree.engine.loading", "ktiree.runtime.topology"):
        monkeypatch.setattr(f"{place}.available_memory", lambda: size)


def test_the_bits_stay(large, monkeypatch):
    with ktiree.load(large) as model:
        expected, file = model.logits(tiny_models.TOKENS[:40]), model._parts.weights_file
    with_memory(monkeypatch, file.stat().st_size // 2)
    with pytest.warns(UserWarning, match="experts are read from the disk"):
        model = ktiree.load(large)
    assert model._parts.runner.compiled.module.is_paged
    assert_same_bits(model.logits(tiny_models.TOKENS[:40]), expected)
    assert_same_bits(model.logits(tiny_models.TOKENS[:1]), expected[:1])


def test_shards_do_not_copy_a_paged_model(large, monkeypatch):
    with_memory(monkeypatch, 10**6)
    with ktiree.Runtime(threads=2, shards=2) as runtime, pytest.warns(UserWarning, match="read from the disk"):
        assert ktiree.load(large, runtime=runtime)._parts.runner.compiled.module.weight_shards == 1


def test_info_tells_the_speed(large, monkeypatch):
    def info():
        return json.loads(CliRunner().invoke(app, ["info", str(large), "--json"], catch_exceptions=False).stdout)

    facts = info()
    assert "disk_bytes_per_token" not in facts
    with_memory(monkeypatch, facts["weights_bytes"] // 2)
    expert = 3 * 512 * tiny_configs.CONFIGS["granitemoe"].hidden_size * 4
    facts = info()
    assert (facts["fits"], facts["disk_bytes_per_token"]) == (False, pytest.approx(expert, rel=0.15))
    assert facts["tokens_per_second_from_ssd"] == pytest.approx(4e9 / expert, rel=0.15)
