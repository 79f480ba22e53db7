"""Models on the hub: revisions, sidecars, and what is refused before any weights are downloaded."""

import json
import os
import shutil

import gguf_models
import pytest
import tiny_models
from commands import mistake, run
from local_hub import downloaded, serving

import ktiree

PROMPT = ["Hi", "--raw", "--max-tokens", "8"]


def full_disk(folder):
    """The environment of a process that finds 100 kB free."""
    (folder / "sitecustomize.py").write_text(
        "import shutil\nusage = shutil.disk_usage\nshutil.disk_usage = lambda path: usage(path)._replace(free=10**5)"
    )
    return {"PYTHONPATH": folder, "KTIREE_CACHE": folder / "cache"}


def reply_of(source):
    return ktiree.load(source).generate("Hi", max_tokens=8) + "\n"


def test_revisions_are_downloaded_shard_by_shard_and_once(tiny_granite, tmp_path):
    other = tiny_models.save("granitemoe", tmp_path / "other", seed=1, max_shard_size="500KB")
    assert reply_of(other) != reply_of(tiny_granite)
    with serving({"main": tiny_granite, "v2": other}, tmp_path) as (env, fetched):
        status, out, err = run("run", "owner/name", *PROMPT, "--revision", "v2", env=env)
        assert (status, out, "Downloading 2/" in err) == (0, reply_of(other), True), err
        assert run("run", "owner/name", *PROMPT, env=env)[1] == reply_of(tiny_granite)
        fetched.clear()
        _, out, err = run("run", "owner/name", *PROMPT, "--revision", "v2", env=env)
        assert (out, "Packing" in err, fetched) == (reply_of(other), False, [])
        assert "has no revision v3" in mistake("run", "owner/name", *PROMPT, "--revision", "v3", env=env)
    with pytest.raises(ktiree.ArgumentError, match="only a hub id has revisions"):
        ktiree.load(str(tiny_granite), revision="v2")


def test_a_gguf_model_among_sidecars_and_other_types(tiny_granite, tmp_path):
    (remote := tmp_path / "remote").mkdir()
    gguf_models.convert(tiny_granite, remote / "M-Q8_0.gguf", split_max_tensors=12)
    shards = sorted(path.name for path in remote.iterdir())
    for name in ("mtp-M-Q8_0.gguf", "M.mmproj-Q8_0.gguf", "eagle3-M-Q8_0.gguf", "M-imatrix.gguf", "M-Q4_K_S.gguf"):
        (remote / name).touch()
    with serving({"main": remote}, tmp_path) as (env, _):
        assert f"name one of: M-Q4_K_S.gguf, {shards[0]}\n" in mistake("run", "owner/name", *PROMPT, env=env)
        assert "no GGUF file for Q4_K" in mistake("run", "owner/name:Q4_K", *PROMPT, env=env)
        assert json.loads(run("info", "owner/name:q8_0", "--json", env=env)[1])["supported"]
        assert downloaded(tmp_path) == []
        assert run("run", "owner/name:q8_0", *PROMPT, env=env)[1] == reply_of(tiny_granite)
    assert downloaded(tmp_path) == shards
    assert run("run", "owner/name:q8_0", *PROMPT, env=env | {"HF_HUB_OFFLINE": "1"})[1] == reply_of(tiny_granite)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"model_type": "mamba"}, [], "model_type must be one of"),
        ({"num_hidden_layers": 3}, [], "no tensor model.layers.2"),
        ({}, ["--context", "701"], "context must be from 1 to 700"),
        ({}, ["--cache-dtype", "q8_0"], "multiples of 32"),
    ],
)
def test_refusals_come_before_the_download(folder, tmp_path, changes, options, message):
    tiny_models.edit_json(folder / "config.json", **changes)
    with serving({"main": folder}, tmp_path) as (env, _):
        assert message in mistake("run", "owner/name", *PROMPT, *options, env=env)
    assert downloaded(tmp_path) == []


def test_a_gguf_file_is_refused_by_its_header(tiny_granite, tmp_path):
    (remote := tmp_path / "remote").mkdir()
    gguf_models.convert(tiny_granite, remote / "M.gguf", edit=lambda writer: writer.add_sliding_window(8))
    with serving({"main": remote}, tmp_path) as (env, _):
        assert "sliding_window is not supported" in mistake("run", "owner/name", *PROMPT, env=env)
        facts = json.loads(run("info", "owner/name", "--json", env=env)[1])
    assert (facts["supported"], "sliding_window" in facts["reason"], downloaded(tmp_path)) == (False, True, [])


def test_a_type_that_is_widened_is_named_before_the_download(tmp_path):
    (remote := tmp_path / "remote").mkdir()
    folder = tiny_models.save("llama", tmp_path / "original", changes={"hidden_size": 256})
    gguf_models.convert(folder, remote / "M.gguf", encode=gguf_models.ternary)
    with serving({"main": remote}, tmp_path) as (env, _):
        message = mistake("run", "owner/name", *PROMPT, env=env | full_disk(tmp_path))  # Which stops it just before.
    assert "no kernels for TQ2_0; widening to int8 takes" in message
    assert downloaded(tmp_path) == []


def test_a_download_that_cannot_fit_does_not_start(tiny_granite, tmp_path):
    with serving({"main": tiny_granite}, tmp_path) as (env, _):
        assert "make room, or set HF_HOME" in mistake("run", "owner/name", *PROMPT, env=env | full_disk(tmp_path))
    assert downloaded(tmp_path) == []


@pytest.mark.parametrize("weights", ["int4", "f16"])
def test_info_gives_the_packed_size_without_downloading(tiny_granite, tmp_path, weights):
    with serving({"main": tiny_granite}, tmp_path) as (env, _):
        facts = json.loads(run("info", "owner/name", "--weights", weights, "--json", env=env)[1])
    assert downloaded(tmp_path) == []
    parts = ktiree.load(tiny_granite, weights=weights)._parts
    assert 0.9 < facts["weights_bytes"] / parts.weights_file.stat().st_size <= 1
    assert facts["cache_bytes_per_token"] == parts.runner.cache.groups[0].pages.array[:, 0].nbytes // 64
    assert (facts["supported"], facts["fits"], facts["context"], facts["experts"]) == (True, True, 700, 5)


def test_with_no_home_no_folder_is_named_after_it(tiny_granite, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import pwd\npwd.getpwuid = lambda uid: {}[uid]")
    expected = reply_of(tiny_granite)  # Its module is copied below.
    (work := tmp_path / "work").mkdir()
    with serving({"main": tiny_granite}, tmp_path) as (env, _):
        cache = shutil.copytree(f"{env['KTIREE_CACHE']}/modules", tmp_path / f"ktiree-{os.getuid()}/modules").parent
        env = {
            name: value
            for name, value in env.items()
            if name not in ("HOME", "HF_HOME", "KTIREE_CACHE", "XDG_CACHE_HOME")
        }
        options = {"env": env | {"PYTHONPATH": tmp_path, "TMPDIR": tmp_path}, "cwd": work}
        assert run("run", "owner/name", *PROMPT, **options)[1] == expected
        assert "no home folder" in mistake("run", "owner/name", *PROMPT, "--prompt-cache", "~/saved", **options)
        cache.chmod(0o777)
        assert "not this user's alone" in mistake("cache", "list", **options)
    assert (list(work.iterdir()), (cache / "models").is_dir()) == ([], True)
