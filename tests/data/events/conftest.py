import pytest


@pytest.fixture
def write_csv(tmp_path):
    def write_text(text, name="a.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write_text
