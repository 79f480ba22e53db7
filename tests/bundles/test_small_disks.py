"""Models whose download and packed copy do not both fit the disk, and whose download has been removed."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import gguf_models
import pytest
import tiny_models
from commands import COMMAND, mistake, run
from local_hub import downloaded, serving
from reference import assert_same_bits

import ktiree

PROMPT = ["Hi", "--raw", "--max-tokens", "8"]
# Makes a process see a filesystem of so many bytes, which holds the files under a folder.
SMALL_DISK = """
import pathlib, shutil
usage = shutil.disk_usage
used = lambda: sum(each.lstat().st_size for each in pathlib.Path({root!r}).rglob("*") if not each.is_dir())
shutil.disk_usage = lambda path: usage(path)._replace(free={capacity} - used())
"""


def size_of(folder):
    return sum(each.lstat().st_size for each in folder.rglob("*") if not each.is_dir())


@pytest.fixture(scope="module")
def eight_files(tmp_path_factory):
    """A checkpoint, its reply, and the size of its bundle."""
    folder = tmp_path_factory.mktemp("eight")
    tiny_models.save("granitemoe", folder, changes={"num_hidden_layers": 8}, max_shard_size="450KB")
    assert len(list(folder.glob("*.safetensors"))) >= 8
    model = ktiree.load(folder)
    return folder, model.generate("Hi", max_tokens=8) + "\n", size_of(model._parts.weights_file.parent)


def on_disk_of(capacity, tmp_path):
    """The environment of a process whose hub cache and own cache share a small disk."""
    (cache := tmp_path / "disk/cache").mkdir(parents=True, exist_ok=True)
    if not (cache / "modules").exists():
        (cache / "modules").symlink_to(Path(os.environ["KTIREE_CACHE"], "modules"))
    (tmp_path / "sitecustomize.py").write_text(SMALL_DISK.format(root=str(cache.parent), capacity=int(capacity)))
    return {"PYTHONPATH": str(tmp_path), "KTIREE_CACHE": str(cache)}


def test_a_model_is_packed_as_it_arrives_and_resumes_after_a_kill(eight_files, tmp_path):
    (folder, reply, packed), disk, sizes = eight_files, tmp_path / "disk", []
    small, victims, peaks = on_disk_of(1.3 * packed, tmp_path), [], []

    def on_range(size):
        sizes.append(size)
        journals = list(disk.glob("cache/models/*/*/unfinished.jsonl"))
        if victims and journals and len(journals[0].read_text().splitlines()) > 50:
            victims.pop().kill()
            peaks.append(size_of(disk))

    with serving({"main": folder}, disk / "hub", on_range) as (env, _):
        command = [*COMMAND, "run", "owner/name", *PROMPT]
        victims.append(first := subprocess.Popen(command, env=env | small, stderr=subprocess.DEVNULL))
        assert first.wait(600) == -signal.SIGKILL
        before, sizes[:] = sum(sizes), []
        status, out, err = run(*command[len(COMMAND) :], env=env | small)
    assert (status, out, "packed as it arrives" in err, downloaded(disk / "hub")) == (0, reply, True, []), err
    assert sum(sizes) < before
    assert max(*peaks, size_of(disk)) <= 1.3 * packed


@pytest.mark.parametrize("in_gguf", [False, True])
def test_a_packed_model_loads_without_its_download(tiny_granite, tmp_path, in_gguf):
    remote, home = shutil.copytree(tiny_granite, tmp_path / "remote"), tmp_path / "disk/hub"
    if in_gguf:
        (remote := tmp_path / "gguf").mkdir()
        gguf_models.convert(tiny_granite, remote / "M.gguf")
    own, reply = on_disk_of(1e12, tmp_path), ktiree.load(remote).generate("Hi", max_tokens=8) + "\n"

    def sizes():
        facts = json.loads(run("info", "owner/name", "--json", env=env | own)[1])
        return facts["download_bytes"], facts["disk_bytes"]

    with serving({"main": remote}, home) as (env, _):
        download, total = sizes()
        assert run("run", "owner/name", *PROMPT, env=env | own)[1] == reply
        (weights,) = tmp_path.glob("disk/cache/models/*/*/weights.irpa")
        assert (download, total - download) == ((remote / downloaded(home)[0]).stat().st_size, weights.stat().st_size)
        shutil.rmtree(home)
        assert run("run", "owner/name", *PROMPT, env=env | own | {"HF_HUB_OFFLINE": "1"})[1] == reply
    (remote / "README.md").write_text("A new commit that leaves the weights alone.")
    with serving({"main": remote, "newer": remote}, home) as (env, _):
        _, out, err = run("run", "owner/name", *PROMPT, env=env | own)
        assert (out, "Packing" in err, downloaded(home), sizes()) == (reply, False, [], (0, 0))


def test_new_weights_on_the_hub_replace_the_packed_ones(tiny_granite, tmp_path):
    other, own = tiny_models.save("granitemoe", tmp_path / "other", seed=1), on_disk_of(1e12, tmp_path)
    for folder in (tiny_granite, other):
        with serving({"main": folder}, home := tmp_path / "disk/hub") as (env, _):
            out = run("run", "owner/name", *PROMPT, env=env | own)[1]
        assert out == ktiree.load(folder).generate("Hi", max_tokens=8) + "\n"
        shutil.rmtree(home)


def test_a_local_checkpoint_is_packed_into_memory(folder, monkeypatch, tiny_granite):
    expected, files = ktiree.load(tiny_granite).logits([1, 2, 3]), sorted(folder.iterdir())
    monkeypatch.setattr("ktiree.bundles.disk_cache.free_bytes", lambda path: 1000)
    with pytest.warns(UserWarning, match="so it is packed into memory at each load"):
        model = ktiree.load(folder)
    assert_same_bits(model.logits([1, 2, 3]), expected)
    assert (model._parts.weights_file, sorted(folder.iterdir())) == (None, files)
    monkeypatch.setattr("ktiree.bundles.disk_cache.available_memory", lambda: 1000)
    with pytest.raises(ktiree.Error, match=r"and the memory has only .* set KTIREE_CACHE"):
        ktiree.load(folder)


def test_a_bundle_that_cannot_fit_is_refused_before_the_download(tiny_granite, tmp_path):
    with serving({"main": tiny_granite}, home := tmp_path / "disk/hub") as (env, _):
        message = mistake("bundle", "owner/name", "-o", tmp_path / "disk/out", env=env | on_disk_of(3e5, tmp_path))
    assert ("the bundle needs" in message, downloaded(home)) == (True, [])
