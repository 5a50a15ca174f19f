"""A checkpoint keeps its own lineage when it is copied into the directory of another run."""

import shutil

import pytest
import torch

import seldkit
from seld_data.errors import SeldError
from seld_trainer.train.initial_weights import read_initial_weights
from support import NAMES, build_cache, train_tiny_run, write_recording

SMALL = {"options.width": 4}


@pytest.fixture(scope="module")
def mixed_run(cache, tmp_path_factory):
    """A run on `cache`, whose best.pt is replaced by one that was trained on a test recording of `cache`."""
    root = tmp_path_factory.mktemp("lineage")
    write_recording(root / "data", "fold3_room5_mix001", 3 + 0.37 * 7, seed=7)
    settings = SMALL | {"validation": "none"}
    leaked = train_tiny_run(build_cache(root / "data", root / "cache"), root / "leaked", settings=settings)
    run = train_tiny_run(cache, root / "clean", settings=SMALL)
    shutil.copy(leaked.best, run.best)
    shutil.copy(leaked.best, run.path / "copy.pt")
    return run


@pytest.mark.parametrize("name", [".", "best.pt", "copy.pt"])
def test_init_uses_the_lineage_of_the_checkpoint(mixed_run, cache, tmp_path, name):
    with pytest.raises(SeldError, match=f"trained or validated on {NAMES[7]}"):
        train_tiny_run(cache, tmp_path / "child", init=mixed_run.path / name, settings=SMALL)


@pytest.mark.parametrize("function", [seldkit.score, seldkit.load_model])
def test_a_run_rejects_the_checkpoint_of_another(mixed_run, function):
    with pytest.raises(SeldError, match="was not written by the run"):
        function(mixed_run)


def test_weights_without_a_record_take_none_from_their_directory(mixed_run, tmp_path):
    directory = shutil.copytree(mixed_run.path, tmp_path / "run")
    torch.save({"version": 1, "state_dict": torch.load(mixed_run.best)["state_dict"]}, directory / "best.pt")
    assert read_initial_weights(directory).record == {}
