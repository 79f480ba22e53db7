import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pytest
from emulation import ALL_TARGETS, STAND_INS, make_runtime
from hypothesis import settings
from paths import ROOT

from ktiree.runtime.topology import detect_topology
from ktiree.runtime.tuning import NO_TILES, TileRows, Tuning, store_tuning
from ktiree.tables.targets import host_targets, runnable_targets

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--emulate-all", action="store_true", help="run every operator test on the emulated targets too")
    parser.addoption("--exhaustive", action="store_true", help="add the costly variations of other tests")
    parser.addoption("--only-exhaustive", action="store_true", help="run just those, as CI does after the others")


def pytest_xdist_auto_num_workers():
    """One more than the CPUs, since tests also wait for the disk, for downloads and for timeouts."""
    return len(os.sched_getaffinity(0)) + 1


def kept_modules():
    """Compiled modules outlast a run by two days. Each is named by a hash of all its sources."""
    (folder := ROOT / "build/test-modules").mkdir(parents=True, exist_ok=True)
    for module in folder.glob("*/"):
        if module.stat().st_mtime < time.time() - 2 * 24 * 3600:
            shutil.rmtree(module, ignore_errors=True)
    return folder


def pytest_configure(config):
    os.fsync = os.fstat  # No test outlasts a power cut, so none needs to wait for the disk.
    if not hasattr(config, "workerinput"):  # The workers inherit it, and so pack and compile each model once.
        os.environ["KTIREE_CACHE"] = cache = tempfile.mkdtemp(prefix="ktiree-test-cache-")
        config.add_cleanup(lambda: shutil.rmtree(cache))
        Path(cache, "modules").symlink_to(kept_modules())
        os.environ["OMP_NUM_THREADS"] = "1"  # The references' threads would spin, waiting for the other worker's core.
        if (best := runnable_targets()[0]).loads_tiles:
            # Tests on the default runtime compare bits across batches, which only one of AMX's paths keeps.
            store_tuning(Tuning(TileRows(*[NO_TILES] * 4)), best, detect_topology())


def pytest_collection_modifyitems(config, items):
    def is_exhaustive(item):
        """Always, or where the marker's `when` holds for the test's parameters."""
        conditions = [marker.kwargs.get("when") for marker in item.iter_markers("exhaustive")]
        return any(when is None or when(**item.callspec.params) for when in conditions)

    if not config.getoption("--exhaustive"):
        wanted = config.getoption("--only-exhaustive")
        config.hook.pytest_deselected(items=[item for item in items if is_exhaustive(item) != wanted])
        items[:] = [item for item in items if is_exhaustive(item) == wanted]
    # A slow file that started last would leave the other worker idle.
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_generate_tests(metafunc):
    # Each stand-in costs a minute of compiling, so only that of the newest target is not a variation.
    stand_ins = [
        pytest.param(
            target, marks=[pytest.mark.exhaustive] * (original in runnable_targets() or not original.multiplies_bf16)
        )
        for target, original in STAND_INS.items()
    ]
    fixtures = {
        "runtime": ALL_TARGETS if metafunc.config.getoption("--emulate-all") else host_targets(),
        "any_runtime": [*ALL_TARGETS, *stand_ins],
        "amx_runtime": [target for target in ALL_TARGETS if target.loads_tiles],
    }
    for name in fixtures.keys() & metafunc.fixturenames:
        metafunc.parametrize(name, fixtures[name], indirect=True, ids=lambda target: target.name, scope="session")


@pytest.fixture(autouse=True)
def seeded_torch():
    """A test draws the same numbers whichever tests its worker ran before."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


def _each_runtime(request):
    with make_runtime(request.param) as runtime:
        yield runtime


# A runtime for each target of this architecture, for those of others too, or for each that uses AMX.
runtime, any_runtime, amx_runtime = (
    pytest.fixture(_each_runtime, scope="session", name=name) for name in ("runtime", "any_runtime", "amx_runtime")
)


@pytest.fixture(scope="session")
def tiny_granite(tmp_path_factory):
    """A folder that tests only read."""
    import tiny_models  # Only the tests of models wait for transformers to load.

    return tiny_models.save("granitemoe", tmp_path_factory.mktemp("tiny-granite"))


@pytest.fixture
def folder(tiny_granite, tmp_path):
    """A copy of that model to change."""
    return shutil.copytree(tiny_granite, tmp_path / "model")
