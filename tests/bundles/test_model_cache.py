"""The on-disk cache is reused, never stale, and never trusted when damaged."""

import dataclasses
import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import tiny_models
from reference import assert_rows_close, assert_same_bits

import ktiree
from ktiree.bundles import sources, writer
from ktiree.checkpoints.families import by_model_type
from ktiree.checkpoints.source import find_checkpoint
from ktiree.compiler import bitcode, module_folder, toolchain
from ktiree.tables.layouts import FORMATS
from ktiree.tables.targets import runnable_targets
from ktiree.utils.files import cache_folder

TOKENS = [1, 2, 3]
DAMAGE = {
    "missing": os.remove,
    "empty": lambda path: os.truncate(path, 0),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "flipped": lambda path: path.write_bytes((data := path.read_bytes())[:-9] + bytes([data[-9] ^ 1]) + data[-8:]),
    "overwritten": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KTIREE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def new_files():
    """Lists the files of the cache that were written during this test."""
    before = set(cache_folder().rglob("*"))
    return lambda pattern: sorted(set(cache_folder().rglob(pattern)) - before)


def test_a_second_load_neither_packs_nor_compiles(folder, monkeypatch, capsys):
    expected = ktiree.load(folder).logits(TOKENS)
    assert "Packing" in capsys.readouterr().err
    monkeypatch.delattr(writer._Writer, "write")
    monkeypatch.delattr(toolchain, "compile_module")
    assert_same_bits(ktiree.load(folder).logits(TOKENS), expected)
    assert capsys.readouterr() == ("", "")


def test_a_change_that_keeps_size_and_time_is_noticed(folder, tmp_path, new_files):
    old, weights = ktiree.load(folder), folder / "model.safetensors"
    before, stamp = old.logits(TOKENS), weights.stat()
    weights.write_bytes((tiny_models.save("granitemoe", tmp_path / "other", seed=1) / weights.name).read_bytes())
    os.utime(weights, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert weights.stat().st_size == stamp.st_size
    assert_rows_close(ktiree.load(folder).logits(TOKENS), tiny_models.reference_logits(folder, TOKENS), 3e-3)
    assert len(new_files("weights.irpa")) == 1  # The outdated copy is gone,
    assert_same_bits(old.logits(TOKENS), before)  # and the model that mapped it does not mind.


@pytest.mark.parametrize("name", ["weights.irpa", "manifest.json", "text.json"])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_bundle_is_packed_again(folder, new_files, name, damage):
    expected = ktiree.load(folder).logits(TOKENS)
    damage(*new_files(name))
    assert_same_bits(ktiree.load(folder).logits(TOKENS), expected)


@pytest.mark.exhaustive
def test_a_damaged_module_is_compiled_again(folder, new_files):
    tiny_models.edit_json(folder / "config.json", logits_scaling=1.25)  # A module of its own.
    expected = ktiree.load(folder).logits(TOKENS)
    (module,) = new_files("modules/*-*/*.vmfb")
    module.write_bytes(module.read_bytes()[:-5000] + bytes(5000))
    assert_same_bits(ktiree.load(folder).logits(TOKENS), expected)


@pytest.mark.parametrize(
    ("failure", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), ktiree.Error)]
)
def test_failed_packing_is_taken_up_again(folder, tiny_granite, new_files, monkeypatch, failure, raised):
    def fail(*arguments):
        raise failure

    with monkeypatch.context() as patch, pytest.raises(raised):
        patch.setattr(writer, "write_at", fail)
        ktiree.load(folder)
    assert not new_files("manifest.json")
    assert_same_bits(ktiree.load(folder).logits(TOKENS), ktiree.load(tiny_granite).logits(TOKENS))


def test_loads_at_the_same_time_pack_once(folder, new_files):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: ktiree.load(folder, progress=False).logits(TOKENS), range(3)))
    assert_same_bits(results[0], results[2])
    assert len(new_files("weights.irpa")) == 1


def test_a_cache_that_cannot_be_written(folder, monkeypatch):
    monkeypatch.setenv("KTIREE_CACHE", str(folder / "config.json"))
    with pytest.raises(ktiree.Error, match="set KTIREE_CACHE"):
        ktiree.load(folder)


def test_a_change_to_a_microkernel_gives_a_new_module(folder, tmp_path, monkeypatch):
    target = runnable_targets()[0]
    expected, folder_key = ktiree.load(folder).logits(TOKENS), module_folder._sources(target)
    changed = shutil.copytree(bitcode.MICROKERNELS, tmp_path / "ukernels")
    monkeypatch.setattr(bitcode, "MICROKERNELS", changed)
    monkeypatch.setattr(toolchain, "compile_module", mock.Mock(side_effect=ktiree.Error("compiled anew")))
    assert_same_bits(ktiree.load(folder).logits(TOKENS), expected)
    with (changed / "shared/attention.h").open("a") as file:
        file.write("enum { ANOTHER };")
    with pytest.raises(ktiree.Error, match="compiled anew"):
        ktiree.load(folder)
    assert module_folder._sources(target) != folder_key  # KTIREE_MODULES would be refused as outdated.


def test_a_model_is_packed_again_only_if_its_bytes_may_change(folder, tmp_path, monkeypatch):
    def fingerprint():
        return sources.fingerprint(find_checkpoint(folder, progress=False), "int4", None)

    original = fingerprint()
    family = by_model_type()["granitemoe"]
    monkeypatch.setitem(by_model_type(), "granitemoe", dataclasses.replace(family, gguf=None))
    assert fingerprint() == original
    with monkeypatch.context() as patch:
        patch.setitem(FORMATS, "int4", dataclasses.replace(FORMATS["int4"], group_sizes=(64,)))
        assert fingerprint() != original
    interleaved = dataclasses.replace(family.tensors, rope_interleaved=True)
    monkeypatch.setitem(by_model_type(), "granitemoe", dataclasses.replace(family, tensors=interleaved))
    assert fingerprint() != original
