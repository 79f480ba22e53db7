import shutil

import pytest
from hypothesis import settings

import ktiree
from ktiree.targets import host_targets, runnable_targets

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session", params=host_targets(), ids=lambda target: target.name)
def runtime(request):
    """A runtime for each target in turn."""
    if request.param not in runnable_targets():
        pytest.skip(f"this CPU cannot run {request.param.name}")
    with ktiree.Runtime(target=request.param.name) as runtime:
        yield runtime


@pytest.fixture(scope="session", autouse=True)
def private_model_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KTIREE_CACHE", str(cache := tmp_path_factory.mktemp("model-cache")))
        yield
    shutil.rmtree(cache)  # The real models leave 5 GB.


@pytest.fixture(scope="session")
def tiny_granite(tmp_path_factory):
    """A folder that tests only read."""
    import tiny_models  # Only the tests of models wait for transformers to load.

    return tiny_models.save("granitemoe", tmp_path_factory.mktemp("tiny-granite"))


@pytest.fixture
def folder(tiny_granite, tmp_path):
    """A copy of that model to change."""
    return shutil.copytree(tiny_granite, tmp_path / "model")
