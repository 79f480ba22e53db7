import pytest
import tiny_models
from prompt_caches import ask

import ktiree


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("prompt-cache")
    return lambda family: folder if (folder := root / family).exists() else tiny_models.save(family, folder)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "prompts"


@pytest.fixture
def load(saved, cache):
    return lambda family, **options: ktiree.load(saved(family), prompt_cache=cache, **options)


@pytest.fixture(scope="module")
def expected(saved):
    """The text that a model with an empty cache gives."""

    def text(family, prompt, **settings):
        with ktiree.load(saved(family)) as model:
            return ask(model, prompt, **settings)[0]

    return text
