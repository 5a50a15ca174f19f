import pytest


@pytest.fixture
def root(tmp_path_factory):
    """A temporary directory whose name, unlike that of tmp_path, does not contain "test"."""
    return tmp_path_factory.mktemp("data")
