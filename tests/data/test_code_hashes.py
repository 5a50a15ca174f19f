"""A custom class's hash covers the code that it uses, and no other code."""

import json
import shutil
from pathlib import Path

import pytest

import seldkit
from seld_data.errors import SeldError
from seld_data.plugins import hash_class_code, hash_code_files
from seld_trainer.runs import trusted_code
from support import build_cache, find_file, train_tiny_run, write_recording

MODULE = '''"""Module text."""
import numpy as np
from torch import nn

import seldkit
import shared_code
from shared_code import rescale as scale

WIDTH, DEPTH = 1, 2
OFFSET = 0.5
LAYERS = 3
TABLE = {}
TABLE["gain"] = 10


@shared_code.register
def soften(rows):
    return rows / 3


class Loudness(seldkit.Feature):
    """Class text."""

    hop, shape = 480, (4, 64)

    def compute(self, data):
        rows = np.abs(data[: len(data) // 480 * 480]).reshape(-1, 480, 4, 1).mean(1) * np.ones(64)
        return shared_code.REGISTRY[0](scale(rows)) * TABLE["gain"] + OFFSET


class Network(nn.Module):
    def __init__(self, shapes):
        self.layers = [shared_code.make_layer(96) for _ in range(LAYERS)]


if __name__ == "__main__":
    print(Network)
'''
SHARED = """REGISTRY = []
def register(function):
    REGISTRY.append(function)
def rescale(rows):
    return rows * 7
def make_layer(width):
    return width + 11
"""
NAME = "custom_code:Loudness"


@pytest.fixture(autouse=True)
def write_modules(write_file):
    write_file("custom_code.py", MODULE)
    write_file("shared_code.py", SHARED)


def edit_code(old, new):
    (path,) = [path for path in Path().glob("*.py") if old in path.read_text()]
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "is_used"),
    [
        ("Module text", "Other text", False),
        ('"""Class text."""', "", False),
        ("data):\n", 'data):\n        """New text."""\n', False),
        ("(96)", "(128)", False),
        ("LAYERS = 3", "LAYERS = 4", False),
        ("width + 11", "width + 12", False),
        ("import nn", "import nn, optim", False),
        ("print(Network)", "print(1)", False),
        ("mean(1)", "max(1)", True),
        ("OFFSET = 0.5", "OFFSET = 0.6", True),
        ('"] = 10', '"] = 20', True),
        ("rows * 7", "rows * 8", True),
        ("rows / 3", "rows / 4", True),
        ("rescale as", "make_layer as", True),
        ("import numpy as", "import cupy as", True),
        ("LAYERS = 3", "LAYERS = np.seterr(all='raise')", True),
    ],
)
def test_only_used_code_changes_the_hash(old, new, is_used):
    digest = hash_class_code(NAME)
    edit_code(old, new)
    assert (hash_class_code(NAME) != digest) == is_used


@pytest.mark.parametrize("expression", ["Network", "globals()['Net' + 'work']", "getattr(shared_code, self.name)"])
def test_a_network_counts_once_the_feature_can_reach_it(expression):
    edit_code("+ OFFSET", f"+ {expression}")
    digest = hash_class_code(NAME)
    edit_code("width + 11", "width + 12")
    assert hash_class_code(NAME) != digest


@pytest.mark.slow
@pytest.mark.parametrize("is_release_2", [False, True])
def test_stored_results_stay_valid(tmp_path, monkeypatch, is_release_2):
    def cache_feature():
        return build_cache("in", "cache", features=["mel", NAME], model=None)

    for seed, name in enumerate(["fold3_room1_mix001", "fold4_room2_mix001"]):
        write_recording(tmp_path / "in", name, 1, seed)
    edit_code("from torch import nn", "from torch import nn\nfrom seldkit import MultiAccdoa")
    edit_code("class Network", 'class Loss(MultiAccdoa):\n    """Loss text."""\n\n\nclass Network')
    settings = {"foa": ["mel", NAME], "output": "custom_code:Loss", "validation": "none", "swap": False}
    with monkeypatch.context() as patch:
        if is_release_2:
            for module in ("seld_data.features.variant", "seld_trainer.runs.trusted_code"):
                patch.setattr(f"{module}.hash_class_code", hash_code_files)
        cache_feature()
        run = train_tiny_run("cache", "run", "seldnet", settings=settings)
    if is_release_2:
        Path("run/run.json").write_text(json.dumps(json.loads(Path("run/run.json").read_text()) | {"version": 2}))
    else:
        edit_code("Loss text", "Other text")
        edit_code("(96)", "(128)")
    monkeypatch.setattr(trusted_code, "_process_allowlist", set())
    assert not cache_feature().computed
    assert train_tiny_run("cache", "run", "seldnet", settings=settings).variants == run.variants
    assert seldkit.score("run")["recordings"] == 1
    assert seldkit.predict("run", find_file(tmp_path / "in", "fold4_room2_mix001"), "out")
    edit_code("rows * 7", "rows * 8")
    assert len(cache_feature().computed) == 2
    with pytest.raises(SeldError, match="has changed since"):
        seldkit.score("run")


def test_unused_code_from_elsewhere_is_not_trusted(tmp_path, monkeypatch):
    trusted_code.add_trusted_code([NAME])
    edit_code("(96)", "(128)")
    assert trusted_code.is_code_trusted(NAME)
    monkeypatch.chdir(shutil.copytree(tmp_path, tmp_path / "other"))
    assert not trusted_code.is_code_trusted(NAME)
    edit_code("(128)", "(96)")
    assert trusted_code.is_code_trusted(NAME)
