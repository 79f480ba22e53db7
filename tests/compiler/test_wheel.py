"""The wheel works outside the checkout, with nothing but its declared packages."""

import getpass
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from paths import ROOT

from ktiree.tables.layouts import LAYOUTS
from ktiree.tables.targets import host_targets, runnable_targets

pytestmark = pytest.mark.slow

# A name that maps to None cannot be imported. As `sitecustomize`, this holds in child processes too.
WITHOUT = "import sys; sys.modules.update(dict.fromkeys({}))"
COMMAND = "import sys; sys.argv = {}; from ktiree.cli.main import main; main()"
OFFLINE = "import os, sys; sys.addaudithook(lambda event, _: event.startswith('socket.') and os.abort()); "
SHORT_TURNS = "from ktiree.measuring import timings; timings._TURN_SECONDS /= 50; "  # No test reads the figures.
OPERATORS = """
import numpy as np, ktiree
from ktiree.tables.targets import runnable_targets
assert "site" in ktiree.__file__
for target in runnable_targets():
    runtime, ones = ktiree.Runtime(target=target.name), np.ones((1, 1, 32), np.float32)
    weight = ktiree.quantize(np.ones((32, 32)), "int4", runtime=runtime)
    np.testing.assert_allclose(ktiree.Linear(weight, runtime=runtime)(ones[0]), 32, rtol=0.01)
    np.testing.assert_allclose(ktiree.ops.rms_norm(3 * ones[0], ones[0, 0], runtime=runtime), 1, rtol=1e-5)
    cache = ktiree.KVCache(layers=1, kv_heads=1, query_heads=1, head_dim=32, max_tokens=1, runtime=runtime)
    (sequence := cache.sequence()).append(0, ones, 2 * ones)
    np.testing.assert_allclose(sequence.attend(0, ones), 2)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=ROOT, check=True)
    with zipfile.ZipFile(*folder.glob("*.whl")) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def run(site, missing, script):
    environment = os.environ | {"PYTHONPATH": str(site), "PATH": "", "KTIREE_CACHE": str(site.parent / "cache")}
    (site / "sitecustomize.py").write_text(WITHOUT.format(["torch", "transformers", "ziglang", *missing]))
    command = [sys.executable, "-B", "-c", script]
    return subprocess.run(command, cwd=site.parent, env=environment, capture_output=True, text=True, check=False)


def test_it_holds_every_target(site):
    script = """
from ktiree.runtime.modules import installed_modules
from ktiree.tables.targets import host_targets
print(*(target.name for target in host_targets() if len(installed_modules(target)) == 6))
"""
    assert set(run(site, [], script).stdout.split()) == {target.name for target in host_targets()}


def test_operators_need_no_compiler(site):
    result = run(site, ["iree.compiler", "huggingface_hub", "safetensors"], OPERATORS)
    assert result.returncode == 0, result.stderr


def test_a_model_needs_the_compiler_only_once(site, tiny_granite):
    script = f"import ktiree; print(ktiree.load({str(tiny_granite)!r}).logits([1, 2]).shape)"
    assert "pip install iree-base-compiler" in run(site, ["iree.compiler"], script).stderr
    assert run(site, [], script).stdout == "(2, 259)\n"
    assert run(site, ["iree.compiler"], script).stdout == "(2, 259)\n"


@pytest.mark.exhaustive
def test_it_compiles_for_another_architecture(site, tiny_granite, tmp_path):
    other = "i8mm" if host_targets()[0].architecture == "x86_64" else "avx512"
    words = ["ktiree", "bundle", str(tiny_granite), "-o", str(tmp_path), "--target", other]
    result = run(site, [], COMMAND.format(words))
    assert result.returncode == 0, result.stderr
    module = (tmp_path / f"modules/{other}.vmfb").read_bytes()
    assert module[module.index(b"\x7fELF") + 18] == {"i8mm": 183, "avx512": 62}[other]  # ELF's number for the machine.


def report_of(site, path, *options):
    words = ["ktiree", "bench", "--report", str(path), *options]
    result = run(site, ["iree.compiler", "huggingface_hub"], OFFLINE + SHORT_TURNS + COMMAND.format(words))
    assert "Traceback" not in result.stderr
    return result, json.loads(path.read_text())


@pytest.mark.exhaustive
def test_the_report_needs_nothing_else_and_names_nobody(site, tmp_path):
    result, report = report_of(site, tmp_path / "report.json")
    assert (result.returncode, report["failures"]) == (0, []), result.stderr
    assert list(report["checks"]) == [target.name for target in runnable_targets()]
    assert list(report["gops_by_rows_per_expert"]) == list(LAYOUTS)
    assert {"read_gb_per_s", "core_gb_per_s", "run_start_ns", "attention", "scaling"} <= set(report)
    count = len(report["checks"][report["target"]])
    assert f"{report['target']}: {count} of {count} passed" in result.stdout
    words = set(re.findall(r"[\w./-]+", json.dumps(report)))
    assert not words & {platform.node(), getpass.getuser()}
    assert not any(word.startswith("/") for word in words)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (b"\x0f\x0f\x0f\x0f", b"\x0f\x0f\x0f\x07", "FAILED: avx2: experts in int4"),  # The mask of nibbles
        (b"\xc5\xf8\x77", b"\x0f\x0b\x90", "FAILED: avx2: crashed with SIGILL"),  # vzeroupper becomes ud2.
    ],
)
def test_the_report_fails_on_a_broken_kernel(site, tmp_path, before, after, message):
    if "avx2" not in (target.name for target in runnable_targets()):
        pytest.skip("the damage is done to code for AVX2")
    broken = shutil.copytree(site, tmp_path / "site")
    (module,) = broken.glob("ktiree/data/**/avx2/matmul*.vmfb")
    module.write_bytes(module.read_bytes().replace(before, after))
    result, report = report_of(broken, tmp_path / "report.json", "--target", "avx2")
    assert result.returncode != 0
    assert message in result.stderr
    assert report["failures"]
    assert "scaling" not in report
