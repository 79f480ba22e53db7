"""A bundle opens anywhere, with few packages, and any damage to it is refused by name."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import iree.runtime
import numpy as np
import pytest
import reference
import tiny_models
from commands import mistake, run
from reference import assert_rows_close, assert_same_bits
from tiny_models import TOKENS

import ktiree
from ktiree.bundles import modules
from ktiree.bundles.manifest import read_manifest
from ktiree.bundles.modules import MODULE_INTERFACE
from ktiree.bundles.reader import Bundle
from ktiree.compiler import toolchain
from ktiree.tables.targets import runnable_targets
from ktiree.utils.files import file_checksum

OTHER_ARCHITECTURE = "neon" if runnable_targets()[0].architecture == "x86_64" else "avx2"
NOT_DEPLOYED = ["iree.compiler", "torch", "transformers", "huggingface_hub", "safetensors", "gguf", "ziglang", "tqdm"]


@pytest.fixture(scope="module")
def original(tiny_granite, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    targets = ["--target", ktiree.Runtime().target, OTHER_ARCHITECTURE]
    status, _, err = run("bundle", tiny_granite, "-o", folder, "--weights", "int8", *targets)
    assert status == 0, err
    assert "Packing" in err
    return folder


@pytest.fixture
def bundle(original, tmp_path):
    return shutil.copytree(original, tmp_path / "bundle")


@pytest.fixture
def module(bundle):
    return bundle / Bundle(bundle).manifest.modules[runnable_targets()[0].label]


def refused(folder, message):
    with pytest.raises(ktiree.CheckpointError, match=message):
        ktiree.load(folder)


def rewrite_manifest(folder, **changes):
    """As another version would have written it."""
    manifest = read_manifest(path := folder / "manifest.json")
    files = {name: file_checksum(folder / name) for name in manifest.files}
    path.write_text(dataclasses.replace(manifest, files=files, **changes).to_json())


def test_it_runs_read_only_without_the_packages_that_built_it(bundle, tiny_granite, tmp_path):
    expected = ktiree.load(tiny_granite, weights="int8").chat([{"role": "user", "content": "Hi"}], max_tokens=9)
    subprocess.run(["chmod", "-R", "a-w", bundle], check=True)
    before = {path: path.stat().st_mtime_ns for path in bundle.rglob("*")}
    environment = os.environ | {"KTIREE_CACHE": "/dev/null/none", "HF_HUB_OFFLINE": "1"}
    status, out, err = run("run", bundle, "Hi", "--max-tokens", 9, missing=NOT_DEPLOYED, env=environment)
    assert (status, out) == (0, f"{expected}\n"), err
    assert "Intact" in run("verify", bundle, missing=NOT_DEPLOYED, env=environment)[1]
    assert json.loads(run("bench", bundle, "--json", missing=NOT_DEPLOYED)[1])["decode_tokens_per_s"] > 0
    assert before == {path: path.stat().st_mtime_ns for path in bundle.rglob("*")}
    subprocess.run(["chmod", "-R", "u+w", bundle], check=True)


def test_it_serves_any_number_of_shards_and_then_is_not_mapped(bundle):
    with ktiree.load(bundle, runtime=ktiree.Runtime(shards=1)) as model:
        expected = model.logits(TOKENS[:9])
        assert str(bundle) in Path("/proc/self/maps").read_text()
    model = ktiree.load(bundle, runtime=ktiree.Runtime(shards=2))
    moe = ktiree.MoE.from_checkpoint(bundle, 0, runtime=ktiree.Runtime(shards=3))
    assert str(bundle) not in Path("/proc/self/maps").read_text()
    assert_rows_close(model.logits(TOKENS[:9]), expected, 0.02)
    assert moe(reference.normal(1, 96), [[0]], [[1.0]]).any()
    assert run("run", bundle, "Hi", "--max-tokens", 2, "--shards", 2, missing=NOT_DEPLOYED)[0] == 0


def test_staged_modules_are_built_on_request(original, tmp_path):
    assert run("bundle", original, "-o", tmp_path, "--expert-group")[0] == 0
    assert list(Bundle(tmp_path).manifest.modules) == [runnable_targets()[0].label + kind for kind in ("", "-staged")]
    assert run("verify", tmp_path)[0] == 0


def test_what_it_holds(original):
    names = runnable_targets()[0].label, OTHER_ARCHITECTURE
    modules = [f"modules/{name}.{kind}" for name in names for kind in ("mlir", "vmfb")]
    others = ["manifest.json", "weights.irpa", "tokenizer.json", "text.json", "requirements.txt"]
    assert {str(path.relative_to(original)) for path in original.rglob("*.*")} == {*modules, *others}
    assert (original / "manifest.json").read_text().startswith('{\n "format_version": 3,')
    needs = re.findall(r"^[\w-]+", (original / "requirements.txt").read_text().replace("_", "-"), re.MULTILINE)
    assert needs == [
        "iree-base-runtime",
        "jinja2",
        "ml-dtypes",
        "numpy",
        "prompt-toolkit",
        "rich",
        "tokenizers",
        "typer",
        *("llguidance", "pillow", "prometheus-client", "pydantic", "sse-starlette", "starlette", "uvicorn"),
    ]

    (index := iree.runtime.ParameterIndex()).load(str(original / "weights.irpa"))
    listed = {name: bytes(entry.file_view) for name, entry in index.items()}
    whole = listed.pop("weights")
    assert listed == {name: entry.tobytes() for name, entry in Bundle(original).entries.items()}
    assert all(entry in whole for entry in listed.values())


def test_a_layer_is_mapped_from_it(bundle, tiny_granite):
    x, routing = reference.normal(5, 96), reference.routes(5, 5, 2)
    expected = ktiree.MoE.from_checkpoint(tiny_granite, 1, weights="int8")(x, *routing)
    assert_same_bits(ktiree.MoE.from_checkpoint(bundle, 1)(x, *routing), expected)
    assert not Bundle(bundle).weight("layers.1.up")._codes.flags.writeable
    with pytest.raises(ktiree.CheckpointError, match="layer 2 has no routed experts; layers 0 to 1"):
        ktiree.MoE.from_checkpoint(bundle, 2)
    with pytest.raises(ktiree.ArgumentError, match="bundled with int8 weights, and cannot become int4"):
        ktiree.load(bundle, weights="int4")

    data = bytearray((bundle / "weights.irpa").read_bytes())
    data[data.index(Bundle(bundle).entries["layers.1.down.codes"].tobytes()) + 7] ^= 1
    (bundle / "weights.irpa").write_bytes(data)
    with pytest.raises(ktiree.CheckpointError, match=r"layers\.1\.down\.codes in .* fails its checksum"):
        ktiree.MoE.from_checkpoint(bundle, 1)


def test_any_flipped_byte_or_missing_file(bundle):
    ktiree.load(bundle)  # Having passed once must not hide the damage.
    for path in sorted(bundle.rglob("*.*")):
        data = path.read_bytes()
        for at in {0, min(100, len(data) - 1), *np.linspace(0, len(data) - 1, 40, dtype=int)}:
            path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
            with pytest.raises(ktiree.CheckpointError, match=path.name):
                Bundle(bundle).check_weights(progress=False)
        path.write_bytes(data[: len(data) // 2])
        refused(bundle, path.name)
        path.unlink()
        refused(bundle, f"{path.name} is missing")
        path.write_bytes(data)
    (path := bundle / "weights.irpa").write_bytes(path.read_bytes()[:-1] + b"\x55")
    refused(bundle, "weights.irpa is damaged")
    assert "weights.irpa is damaged" in mistake("verify", bundle)
    assert "is not a bundle" in mistake("verify", bundle / "modules")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 4}, "has format version 4, and this ktiree reads up to 3"),
        ({"modules": {"avx2": "../x.vmfb"}}, "outside its folder"),
        ({"files": {"/x": ""}}, "outside its folder"),
        ({"files": 1}, "damaged"),
        ({"vectors": {}}, "fails its checksum"),
    ],
)
def test_a_bad_manifest(bundle, changes, message):
    tiny_models.edit_json(bundle / "manifest.json", **changes)
    refused(bundle, message)


def test_links_may_lead_only_to_the_hubs_blobs(bundle, module, tmp_path):
    module.symlink_to(module.rename(tmp_path / "elsewhere"))
    refused(bundle, "a link that leaves its folder")
    module.unlink()
    (tmp_path / "blobs").mkdir()
    module.symlink_to((tmp_path / "elsewhere").rename(tmp_path / "blobs/0123"))
    assert ktiree.load(bundle).logits([1]).shape == (1, 259)


def test_no_module_for_this_cpu(bundle, tmp_path):
    if len(runnable := runnable_targets()) > 1:
        with pytest.raises(ktiree.CheckpointError, match=f"no module for the target {runnable[-1].name}"):
            ktiree.load(bundle, runtime=ktiree.Runtime(target=runnable[-1].name))
    expected = ktiree.load(bundle).logits(TOKENS[:9])
    rewrite_manifest(bundle, modules={OTHER_ARCHITECTURE: f"modules/{OTHER_ARCHITECTURE}.vmfb"})
    advice = mistake("run", bundle, "Hi")
    assert f"no module for this CPU, only for {OTHER_ARCHITECTURE}" in advice
    command = advice.partition("run: ktiree ")[2].replace("NEW_FOLDER", str(tmp_path / "new"))
    assert run(*command.split())[0] == 0
    assert_same_bits(ktiree.load(tmp_path / "new").logits(TOKENS[:9]), expected)


@pytest.mark.parametrize("cause", ["bytecode", "imports", "interface"])
def test_a_module_that_this_version_refuses(bundle, module, cause, tmp_path, monkeypatch):
    expected, data = ktiree.load(bundle).logits(TOKENS[:9]), module.read_bytes()
    # An older runtime's format, or a function that it had.
    old, new = {"bytecode": (b"IREE", b"EERI"), "imports": (b"hal.buffer_view.assert", b"hal.buffer_view.gone__")}.get(
        cause, (b"", b"")
    )
    assert old in data
    module.write_bytes(data.replace(old, new))
    rewrite_manifest(
        bundle,
        built_by={"ktiree": "0.0.1", "iree": "3.11.0"},
        module_interface=0 if cause == "interface" else MODULE_INTERFACE,
    )
    with pytest.warns(UserWarning, match="rebuilt"):
        assert_same_bits(ktiree.load(bundle).logits(TOKENS[:9]), expected)
    monkeypatch.setenv("KTIREE_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(modules, "is_installed", lambda name: False)
    refused(
        bundle, rf"IREE 3\.11\.0, and .* IREE {toolchain.iree_version()} cannot run it; .* ktiree bundle {bundle} -o"
    )
