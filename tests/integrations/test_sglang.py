"""`ktiree sglang`, with the real `kt_ep_wrapper.py` of SGLang and of kt-kernel's fork, and the nodes that it gets."""

import email
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import commands
import numpy as np
import published
import pytest
import reference
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from paths import ROOT, SUPPORT

import ktiree
from ktiree.integrations import kt_runtime
from ktiree.integrations.kt_kernel import KTMoEWrapper
from ktiree.runtime import numa, topology
from ktiree.runtime.runtime import execution_of

SGLANGS = ["sglang==1.0.1", "sglang-kt==0.7.2"]
# Each SGLang pins these, and they share dependencies with ktiree.
PINNED_WITH = {"sglang==1.0.1": ["transformers"], "sglang-kt==0.7.2": ["transformers-kt", "kt-kernel", "accelerate-kt"]}
WRAPPER = "sglang/srt/layers/moe/kt_ep_wrapper.py"


def unpacked(requirement):
    """Downloads the wheel on first use. Only its metadata and Python are needed, so any platform's will do."""
    folder = ROOT / "build" / requirement
    if not (folder / "METADATA").exists():
        platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (34, 35)]
        download = ["download", "--quiet", "--no-deps", "--python-version=3.11", *platforms, "--dest", folder]
        subprocess.run([sys.executable, "-m", "pip", *download, requirement], check=True)
        (wheel,) = folder.glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder, {WRAPPER} & set(archive.namelist()))
            metadata = next(name for name in archive.namelist() if re.fullmatch(r"[^/]+-info/METADATA", name))
            (folder / "METADATA").write_bytes(archive.read(metadata))
        wheel.unlink()
    return folder


def requirements_of(requirement):
    listed = email.message_from_bytes((unpacked(requirement) / "METADATA").read_bytes()).get_all("Requires-Dist")
    return [each for each in map(Requirement, listed) if not each.marker or each.marker.evaluate({"extra": ""})]


def our_requirements():
    return list(map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("sglang", SGLANGS)
def test_pip_resolves_our_requirements_with_sglangs(sglang):
    """Only the packages that ktiree needs are resolved, since SGLang's others are gigabytes of CUDA."""
    theirs = requirements_of(sglang)
    pinned = [str(each) for each in theirs if each.name in PINNED_WITH[sglang]]
    assert len(pinned) == len(PINNED_WITH[sglang])
    theirs += [each for requirement in pinned for each in requirements_of(requirement)]
    names = {canonicalize_name(each.name) for each in our_requirements()}
    shared = [each for each in theirs if canonicalize_name(each.name) in names]
    assert {"llguidance", "tokenizers"} <= {each.name for each in shared}
    resolve = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--ignore-installed"]
    subprocess.run([*resolve, *map(str, our_requirements() + shared)], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("sglang", SGLANGS)
def test_no_pin_of_sglang_excludes_ours(sglang):
    """Two ranges overlap if either admits a version that one of them names."""
    ours = {canonicalize_name(each.name): each.specifier for each in our_requirements()}
    for theirs in requirements_of(sglang):
        if (own := ours.get(canonicalize_name(theirs.name))) is not None and (both := own & theirs.specifier):
            assert any(both.contains(each.version) for each in both), f"{theirs} conflicts with {own}"


@pytest.mark.slow
@pytest.mark.exhaustive
def test_schemas_and_tool_calls_with_the_llguidance_of_sglang_kt(tmp_path):
    (pin,) = (str(each) for each in requirements_of(SGLANGS[1]) if each.name == "llguidance")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path, pin], check=True
    )
    tests = [
        "tests/engine/test_replies.py",
        "tests/text/test_reply_formats.py",
        "tests/text/test_constraint_end_tokens.py",
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    subprocess.run([sys.executable, "-m", "pytest", "-n0", "-q", *tests], cwd=ROOT, env=environment, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("requirement", SGLANGS)
def test_a_spawned_scheduler_computes_with_our_wrapper(requirement, tmp_path):
    (package := tmp_path / "site/sglang").mkdir(parents=True)
    (package / "__init__.py").touch()
    shutil.copy(SUPPORT / "stand_in_sglang.py", package / "launch_server.py")
    (tmp_path / "site/kt_kernel.py").write_text("raise SystemExit('the real kt-kernel')")
    values = published.save_layer(tmp_path, published.compressed_tensors, experts=6, intermediate=512)
    x, slots = torch.from_numpy(reference.normal(5, 256)).bfloat16(), torch.tensor([5, 4, 0, 0, 1, 2])
    ids, weights = (torch.from_numpy(each) for each in reference.routes(5, 6, 3))
    torch.save((x, ids.int(), weights.float(), slots), tmp_path / "inputs")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    status, out, err = commands.run(
        "sglang", "serve", unpacked(requirement) / WRAPPER, "--kt-weight-path", tmp_path, env=environment
    )
    assert (status, out) == (0, "ktiree.integrations.kt_kernel\n"), err
    assert err.count("takes the place of kt-kernel in process") == 2
    expected = reference.moe(x.float().numpy(), torch.where(ids < 2, -1, slots[ids]).numpy(), weights.numpy(), *values)
    reference.assert_rows_close(torch.load(tmp_path / "result").float().numpy(), expected + 0.25, 0.03)


def test_arguments_pass_unchanged_and_a_missing_sglang_is_named(tmp_path):
    if not importlib.util.find_spec("sglang"):
        assert "install sglang or sglang-kt" in commands.mistake("sglang", "--model-path", "a")
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang/launch_server.py").write_text("import sys; print(sys.argv[1:]); sys.exit(7)")
    arguments = ["--tp", "2", "-xy", "--version", "--a=b c"]
    status, out, err = commands.run("sglang", *arguments, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (status, out, "without --kt-weight-path" in err) == (7, f"{arguments}\n", True)


@pytest.fixture
def two_nodes(tmp_path, monkeypatch):
    """Each of two real CPUs passes for a node, and this thread is bound to the first."""
    cpus = sorted(mask := os.sched_getaffinity(0))
    if len(cpus) < 2:
        pytest.skip("needs two CPUs")
    for index, cpu in enumerate(cpus):
        (tmp_path / f"sys/devices/system/cpu/cpu{cpu}/node{min(index, 1)}").mkdir(parents=True)
    for function in (topology.detect_topology, topology.nodes_with_cpus):
        monkeypatch.setattr(function, "__defaults__", (tmp_path,))
    os.sched_setaffinity(0, cpus[:1])
    yield cpus
    os.sched_setaffinity(0, mask)


@pytest.mark.parametrize(
    ("shards", "nodes", "used"), [(2, None, [0, 1]), (2, (0, 1), [0, 1]), (1, (1,), [1]), (1, None, [0])]
)
def test_threads_and_weights_go_to_the_nodes_that_are_asked_for(two_nodes, shards, nodes, used, monkeypatch):
    bound, tasks = set(), Path("/proc/self/task")
    before = set(tasks.iterdir())
    monkeypatch.setattr(numa, "_call_with_nodes", lambda call, arguments, nodes: bound.update(nodes) or 0)
    with kt_runtime.shared_runtime.__wrapped__(shards, shards, nodes) as own:
        assert [each.nodes for each in execution_of(own).placements] == [(node,) for node in used]
        assert os.sched_getaffinity(0) == {two_nodes[0]}
        ktiree.MoE(*np.ones((3, 2, 64, 64), np.float32), runtime=own).warm_up()
        masks = [os.sched_getaffinity(int(task.name)) for task in set(tasks.iterdir()) - before]
        assert all(each.masks[0] in masks for each in execution_of(own).placements)
    assert bound == (set() if used == [0] else set(used))


def test_nodes_that_the_cpuset_forbids_get_one_warning(two_nodes, monkeypatch):
    monkeypatch.setattr(numa, "_move_to", lambda cpus: None)
    kt_runtime.shared_runtime.cache_clear()
    with pytest.warns(UserWarning, match="2 NUMA nodes.*--cpuset-cpus") as caught:
        layers = [KTMoEWrapper(index, 2, 1, 64, 64, None, 2, 2, numa_nodes=[0, 1]) for index in range(3)]
    kt_runtime.shared_runtime.cache_clear()
    assert (len(caught), layers[0].cpu_infer.shards) == (1, 2)
