import pytest
import specs

import nextok


@pytest.fixture(scope="session")
def lstm(tmp_path_factory):
    """Its tokens are characters, and it has no end token."""
    specs.save(folder := tmp_path_factory.mktemp("lstm"), specs.recurrent())
    return nextok.load(folder)
