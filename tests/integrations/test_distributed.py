"""Two ranks share the experts, over loopback."""

import os
import pickle
import socket
import subprocess
import sys
import types

import numpy as np
import pytest
import tiny_models
from commands import run
from hypothesis import given
from hypothesis import strategies as st
from paths import SUPPORT
from reference import assert_rows_close, assert_same_bits

import ktiree
from ktiree.bundles.origins import open_model
from ktiree.engine.cache_options import CacheOptions
from ktiree.engine.loading import load_model
from ktiree.integrations.distributed import ExpertGroup
from ktiree.integrations.placement import ExpertPlacement
from ktiree.tables.targets import runnable_targets
from ktiree.utils.files import cache_folder

SCRIPT = SUPPORT / "run_rank.py"
TOKENS = list(range(40, 70))


def loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}


def torchrun(scenario, source, folder):
    place = loopback()
    options = ["--nproc-per-node=2", f"--master-addr={place['MASTER_ADDR']}", f"--master-port={place['MASTER_PORT']}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, SCRIPT, scenario, source, folder]
    subprocess.run(command, env=os.environ | place, check=True, timeout=600)
    return [pickle.loads((folder / f"rank{rank}").read_bytes()) for rank in range(2)]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_granite_generates(tmp_path):
    source = "ibm-granite/granite-3.1-1b-a400m-instruct"
    with ktiree.load(source, weights="int4", runtime=ktiree.Runtime(shards=1)) as model:
        expected = model.logits(TOKENS)
    first, second = torchrun("generate", source, tmp_path)
    assert first["held"] == second["held"] == [16] * 24
    assert_same_bits(first["logits"], expected)
    assert "Paris" in first["text"]


@pytest.mark.parametrize("bundled", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_each_rank_has_its_own_work(tiny_granite, tmp_path, bundled):
    if bundled:
        assert run("bundle", tiny_granite, "-o", tmp_path / "bundle")[0] == 0
    reports = torchrun("mixed", tmp_path / "bundle" if bundled else tiny_granite, tmp_path)
    model, moe = ktiree.load(tiny_granite), ktiree.MoE.from_checkpoint(tiny_granite, 1)
    for rank, report in enumerate(reports):
        assert "layer 7 has no routed experts" in report["mistake"]
        assert_rows_close(report["logits"], model.logits(TOKENS[: 7 if rank else 30]), 1e-3)
        assert_rows_close(
            report["y"], moe(np.full((3, 96), rank + 1, np.float32), [[0, 4], [-1, 9], [2, 2]], np.ones((3, 2))), 1e-3
        )
        assert sum(report["loads"][0]) == 2 * (30 + 7)
        assert sum(report["loads"][1]) == 2 * (30 + 7) + 2 * 4
        assert set(report["held"][0]) & set(report["held"][1]) == {1, 4}
        assert report["late"] == "this group is closed"
    if not bundled:
        shares = [
            path for path in cache_folder().glob("models/tiny*/*/manifest.json") if '"modules": {}' in path.read_text()
        ]
        with pytest.raises(ktiree.CheckpointError, match="only one rank's experts"):
            ktiree.load(shares[0])


@pytest.mark.parametrize("signal", ["SIGKILL", "SIGSTOP"])
def test_a_rank_dies_or_hangs(tiny_granite, tmp_path, signal):
    environment = os.environ | loopback() | {"WORLD_SIZE": "2"}  # torchrun would stop the survivor itself.
    command = [sys.executable, SCRIPT, signal, tiny_granite, tmp_path]
    ranks = [subprocess.Popen(command, env=environment | {"RANK": str(rank)}) for rank in range(2)]
    try:
        assert ranks[0].wait(200) == 0
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    for error in pickle.loads((tmp_path / "rank0").read_bytes())["errors"]:
        assert "another rank has died, or has not answered within 3 s" in error


def test_outside_a_group():
    with pytest.raises(ktiree.Error, match="start it with torchrun"):
        ExpertGroup()


@given(st.lists(st.integers(0, 1000), min_size=4, max_size=20), st.integers(2, 4), st.integers(0, 4))
def test_every_route_reaches_a_copy_of_its_expert(loads, ranks, redundant):
    placement = ExpertPlacement(len(loads), ranks, redundant, np.array(loads))
    assert sum(map(len, placement.held)) == len(loads) + redundant
    assert all(len(set(held)) == len(held) in (placement.width - 1, placement.width) for held in placement.held)
    ids = np.arange(-1, len(loads) + 1).repeat(60)
    places = placement.route(ids, np.random.default_rng(0))
    reached = {(id, place) for id, place in zip(ids.tolist(), places.tolist(), strict=True)}
    held = {
        (id, rank * placement.width + slot) for rank, own in enumerate(placement.held) for slot, id in enumerate(own)
    }
    assert reached == held | {(-1, -1), (len(loads), -1)}
    assert placement.loads.tolist() == [60] * len(loads)


@pytest.mark.parametrize("family", ["granitemoe", pytest.param("deepseek_v3", marks=pytest.mark.exhaustive)])
def test_stages_round_as_a_whole_step_does(family, tmp_path):
    """On which the ranks' agreement with one host rests."""
    folder, runtime = tiny_models.save(family, tmp_path), ktiree.Runtime(shards=1)
    hosts = types.SimpleNamespace(
        own_experts=lambda layer, count: list(range(count)),
        join=lambda layer, own: ktiree.MoE(*own.weights, **own.options, runtime=runtime),
    )
    options = CacheOptions(context=None, tokens=None, dtype="f16", target=runnable_targets()[0])
    staged = load_model(open_model(folder, None, progress=False), None, options, runtime._execution, False, hosts)
    assert_same_bits(staged.logits(TOKENS), ktiree.load(folder, runtime=runtime).logits(TOKENS))
