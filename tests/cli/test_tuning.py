"""`ktiree tune` keeps its choices, later runs follow them, and results keep their bits."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
import tiny_models
from commands import mistake, run
from emulation import amx, make_runtime, tiles_from
from paths import DATA
from reference import assert_same_bits, matrices, normal
from tiny_models import TOKENS

import ktiree
from ktiree.measuring import search
from ktiree.runtime.runtime import execution_of
from ktiree.runtime.topology import detect_topology
from ktiree.runtime.tuning import NO_TILES, TileRows, Tuning, stored_tuning, tuning_file
from ktiree.tables.targets import runnable_targets

BEST = runnable_targets()[0]


@pytest.fixture
def stored(monkeypatch, tmp_path):
    """Where the tuning is, in a cache of the test's own."""
    monkeypatch.setenv("KTIREE_CACHE", str(tmp_path / "cache"))
    path = tuning_file(BEST, detect_topology())
    path.parent.mkdir(parents=True)
    return path


def shown():
    return json.loads(run("info", "--json")[1])["tuning"]


def test_tuning_showing_and_resetting(stored):
    assert shown() is None
    status, out, err = run("tune", "--json")
    assert (status, str(stored) in err) == (0, True), err
    chosen = json.loads(out)
    assert 1 <= chosen["decode_threads"] <= ktiree.Runtime().threads
    assert {"target": BEST.name, **shown()} == chosen
    assert run("cache", "list")[0] == 0
    assert run("tune", "--reset")[0] == 0
    assert shown() is None
    assert "--weights is for a model" in mistake("tune", "--weights", "int4")


def test_a_tuned_model_keeps_its_bits(stored, tiny_granite):
    def decoded():
        with ktiree.Runtime() as runtime, ktiree.load(tiny_granite, runtime=runtime) as model:
            return np.stack(tiny_models.decoded_logits(model, TOKENS[:20], 3)), execution_of(runtime).decoders

    before, _ = decoded()
    assert run("tune", tiny_granite)[0] == 0
    assert {"decode_threads", "decode_spins"} <= set(shown())
    shutil.copy(DATA / "tuning_v1.json", stored)
    after, decoders = decoded()
    assert (len(decoders.placement.masks), decoders.may_spin) == (1, False)
    assert_same_bits(after, before)
    named = execution_of(ktiree.Runtime(threads=2))
    assert named.decoders is named.workers


def test_version_1_still_loads(stored):
    """Never make this fixture again."""
    shutil.copy(DATA / "tuning_v1.json", stored)
    assert stored_tuning(BEST, detect_topology()) == Tuning(TileRows(8, 3, 4, 16), 1, False, 1)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"format_version": 2}',
        '{"format_version": 1, "decode_threads": 0}',
        '{"format_version": 1, "decode_spins": "no"}',
        '{"format_version": 1, "tile_rows": {"integers": 1}}',
        '{"format_version": 1, "colour": 1}',
        "[" * 100_000,
    ],
    ids=lambda text: text[:50],
)
def test_a_damaged_tuning_is_ignored(stored, text):
    stored.write_text(text)
    with pytest.warns(UserWarning, match="is damaged .* run: ktiree tune"):
        execution = execution_of(ktiree.Runtime())
    assert execution.decoders is execution.workers


@pytest.mark.parametrize(
    ("gains", "rows"),
    [
        ({2: 0.5, 4: 0.9, 8: 1.2, 16: 2}, 8),
        ({2: 1.02, 4: 0.7, 8: 1.2, 16: 2}, 8),  # One lucky timing does not move it.
        ({2: 1.5, 4: 0.99, 8: 2}, 2),
        ({2: 0.5, 4: 0.9}, NO_TILES),
    ],
)
def test_tiles_take_over_where_that_saves_most(gains, rows):
    assert search.crossing(gains) == rows


def test_noise_does_not_replace_the_default():
    assert search.best_of({"default": 1.02, "other": 1}) == "default"
    assert search.best_of({"default": 1.1, "other": 1.05, "best": 1}) == "best"


@pytest.mark.skipif(amx.is_real(), reason="only the emulator counts instructions")
@pytest.mark.parametrize("format", ["int4", "w4a8", "bf16"])
def test_the_microkernels_follow_the_tile_rows(amx_runtime, format):
    linear = ktiree.Linear(ktiree.quantize(matrices(32, 256), format), runtime=amx_runtime)
    for fewest, rows, uses_tiles in [(2, 1, False), (2, 2, True), (NO_TILES, 96, False)]:
        with tiles_from(amx_runtime, fewest):
            amx.take_counts()
            linear(normal(rows, 256))
            assert bool(amx.take_counts().total()) == uses_tiles


@pytest.mark.exhaustive
@pytest.mark.skipif(amx.is_real(), reason="the test of the command times real tiles")
def test_emulated_tiles_are_found_too_slow(amx_runtime):
    if amx_runtime.target != "amx" or "avx512-bf16" not in (target.name for target in runnable_targets()):
        pytest.skip("the vectors to compare with need AVX-512 BF16")
    small = mock.patch("ktiree.measuring.timings.uncached_bytes", return_value=1)
    short = mock.patch.multiple(search, _ROWS=(2, 4, 8), _ROUNDS=1)
    with small, short, make_runtime(execution_of(amx_runtime).target) as own:
        assert search.find_tile_rows(own) == TileRows(*[NO_TILES] * 4)
