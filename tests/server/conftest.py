import pytest
import scripted
import servers

import ktiree


@pytest.fixture(scope="module")
def model(tiny_granite, tmp_path_factory):
    with ktiree.load(scripted.with_template(tiny_granite, tmp_path_factory.mktemp("served")), progress=False) as model:
        yield model


@pytest.fixture(scope="module")
def url(model):
    with servers.in_thread(model) as url:
        yield url
