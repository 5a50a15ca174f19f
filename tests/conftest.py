import contextlib
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from support import TINY, invoke_cli, write_corpus

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolate_user_directory(tmp_path_factory):
    """Redirect the user's cache directory, except for Hugging Face's and matplotlib's files."""
    with pytest.MonkeyPatch.context() as patch:
        user_cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(user_cache / "huggingface")))
        patch.setenv("MPLCONFIGDIR", os.environ.get("MPLCONFIGDIR", str(user_cache / "matplotlib")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session", autouse=True)
def isolate_working_directory(tmp_path_factory):
    """Training writes runs/last-run.txt in the working directory, which must not be the checkout."""
    with contextlib.chdir(tmp_path_factory.mktemp("working_directory")):
        yield


@pytest.fixture(scope="session")
def reference(pytestconfig):
    if "SELD_REFERENCE_DATA" not in os.environ:
        pytest.skip("SELD_REFERENCE_DATA is not set")
    return (pytestconfig.invocation_params.dir / os.environ["SELD_REFERENCE_DATA"]).resolve()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Shared by all tests, so read-only. Modify `corpus_copy` instead."""
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture
def corpus_copy(corpus, tmp_path):
    return Path(shutil.copytree(corpus, tmp_path / "corpus"))


@pytest.fixture(scope="session")
def cache(corpus, tmp_path_factory):
    path = tmp_path_factory.mktemp("cache")
    invoke_cli("features", corpus, "--cache", path)
    names = "mel,gcc,piv,vqt,magnitude,ipd,salsa_lite"
    invoke_cli("features", corpus, "--cache", path, "--format", "mic", "--features", names, "--set", "piv.shadow=true")
    return path


@pytest.fixture(scope="session")
def run(cache, tmp_path_factory):
    """A run trained for enough steps to predict some events."""
    path = tmp_path_factory.mktemp("runs") / "swift"
    invoke_cli(
        "train", "--model", "swift", "--cache", cache, "--out", path, *TINY[2:], "--steps", 30, "--set", "threshold=0.1"
    )
    return path


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    """Writes text, without newline translation, to a path relative to tmp_path, which becomes the working directory."""
    monkeypatch.chdir(tmp_path)

    def write_text(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write_text
