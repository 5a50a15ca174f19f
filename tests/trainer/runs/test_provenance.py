"""Stale results are recomputed or rejected, and untrusted code is not imported."""

import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

import seldkit
from seld_data.cache import open_cache
from seld_data.errors import SeldError, StoppedError
from seld_trainer.runs import trusted_code
from seld_trainer.train.runner import StepRunner
from support import NAMES, build_cache, find_file, invoke_cli, train_tiny_run, write_recording

NETWORK = """
import torch
from custom_constants import SCALE

class Net(torch.nn.Linear):
    def __init__(self, shapes):
        super().__init__(shapes.channels, 9 * shapes.classes)
    def forward(self, inputs):
        return SCALE * super().forward(inputs["audio"].mean(3).mT).unflatten(2, (3, 3, -1))
"""
SWEEP = 'corpora.c = "{}"\nmodels = ["custom.toml"]\nset = {{steps = 1, validation = "none"}}\n'


@pytest.fixture
def custom_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("edited_net.py").write_text(NETWORK)
    Path("custom_constants.py").write_text("SCALE = 0.0\n")
    Path("custom.toml").write_text('base = "seldnet"\nnetwork = "edited_net:Net"\nbatch = 2\nclip = 50\n')
    yield
    for module in ("edited_net", "custom_constants"):
        sys.modules.pop(module, None)


@pytest.mark.slow
def test_edited_code_never_gives_the_old_scores(custom_code, cache):
    run = train_tiny_run(cache, None, "custom.toml")
    assert seldkit.score(run)["official"]["macro"]["ER"] == 1
    Path("edited_net.py").write_text(f"{NETWORK}\n# A comment is no change.\n")
    assert train_tiny_run(cache, None, "custom.toml").path == run.path

    Path("custom_constants.py").write_text("SCALE = 9.0\n")
    for operation in (seldkit.score, seldkit.Predictor, lambda run: seldkit.export(run, "out", 2023)):
        with pytest.raises(SeldError, match="code of edited_net:Net has changed"):
            operation(run)
    with pytest.raises(SeldError, match=r"The code of .* changed after"):
        seldkit.export(run.path / "predictions", "out", 2023)
    with pytest.raises(SeldError, match="the code of edited_net:Net"):
        train_tiny_run(cache, run.path, "custom.toml")
    assert train_tiny_run(cache, None, "custom.toml").path != run.path
    assert seldkit.score(run, trust_code=True)["official"]["macro"]["ER"] > 2


@pytest.mark.slow
def test_sweep_detects_edited_code_and_other_metrics(custom_code, corpus):
    Path("s.toml").write_text(SWEEP.format(corpus))
    seldkit.run_sweep("s.toml", workers=0)
    assert "Nothing is unfinished" in invoke_cli("sweep", "s.toml", "--slurm", "--dry-run").stdout
    Path("s.toml").write_text(SWEEP.format(corpus) + "metrics = 2024\n")
    assert invoke_cli("sweep", "s.toml", "--dry-run").stdout == "c/custom-foa-seed0\n"
    assert "DOAE" in seldkit.run_sweep("s.toml", workers=0)[0]
    Path("custom_constants.py").write_text("SCALE = 9.0\n")
    with pytest.raises(SeldError, match="Unfinished: c/custom-foa-seed0"):
        seldkit.run_sweep("s.toml", workers=0)
    assert "custom" not in Path("runs/s/table.csv").read_text()


def test_untrusted_run_imports_nothing(custom_code, cache, tmp_path, monkeypatch):
    Path("custom_constants.py").write_text("import pathlib\npathlib.Path('imported').touch()\nSCALE = 1.0\n")
    run = train_tiny_run(cache, None, "custom.toml")
    Path("imported").unlink()
    del sys.modules["edited_net"], sys.modules["custom_constants"]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another user"))
    monkeypatch.setattr(trusted_code, "_process_allowlist", set())
    for operation in (seldkit.score, seldkit.Predictor, seldkit.report, lambda run: seldkit.plot(NAMES[0], run)):
        with pytest.raises(SeldError, match=r"would run the code in .*edited_net\.py.*trust_code=True"):
            operation(seldkit.open_run(run))
    assert not Path("imported").exists()
    invoke_cli("score", "--run", run.path, "--trust-code")
    assert Path("imported").exists()
    assert seldkit.Predictor(run).classes == run.classes


@pytest.mark.slow
def test_an_early_checkpoints_predictions_are_not_submitted(cache, tmp_path, monkeypatch):
    def train_run():
        return train_tiny_run(
            cache, tmp_path / "run", steps=6, settings={"validations": 3, "validation": "none", "rate": 0.1}
        )

    with monkeypatch.context() as patch:
        step = StepRunner.run_step

        def run_interrupted_step(self, batch, number, progress):
            if number == 3:
                raise KeyboardInterrupt
            return step(self, batch, number, progress)

        patch.setattr(StepRunner, "run_step", run_interrupted_step)
        with pytest.raises((KeyboardInterrupt, StoppedError)):
            train_run()
    seldkit.export(tmp_path / "run", tmp_path / "out", "baseline-2024")
    early = (tmp_path / f"out/predictions/{NAMES[6]}.csv").read_text()
    seldkit.score(tmp_path / "run")
    train_run()
    assert not (tmp_path / "run/scores_2023.json").exists()
    seldkit.export(tmp_path / "run", tmp_path / "out", "baseline-2024")
    assert (tmp_path / f"out/predictions/{NAMES[6]}.csv").read_text() != early


def test_one_absent_source_does_not_hide_changes_in_another(corpus_copy, tmp_path):
    write_recording(tmp_path / "more", "fold1_room1_mix001", seed=70)
    build_cache([corpus_copy, tmp_path / "more"], tmp_path / "cache")
    shutil.rmtree(tmp_path / "more")
    assert len(open_cache(tmp_path / "cache").labels("fold1_room1_mix001"))
    find_file(corpus_copy, NAMES[0], "metadata").write_text("1,1,1,1,1,100\n")
    with pytest.raises(SeldError, match="the file has changed"):
        open_cache(tmp_path / "cache").labels(NAMES[0])
    (corpus_copy / "metadata_dev/dev-train-x/seldkit.toml").write_text('split = "test"')
    with pytest.raises(SeldError, match="have changed since"):
        open_cache(tmp_path / "cache")


def test_a_recording_that_now_fails_loses_its_old_predictions(run, corpus, tmp_path):
    audio = Path(shutil.copy(find_file(corpus, NAMES[6]), tmp_path / "a.wav"))
    seldkit.predict(run, audio, tmp_path / "out")
    audio.write_text("no longer audio")
    with pytest.raises(SeldError, match="not readable audio"):
        seldkit.predict(run, audio, tmp_path / "out", force=True)
    assert not list((tmp_path / "out").glob("*.csv"))


def flip_bit(path):
    content = bytearray((chunk := next(Path(path).glob("c.*"))).read_bytes())
    content[200] ^= 1
    chunk.write_bytes(content)


def write_nan(path):
    zarr.open(path, mode="r+")[3] = np.nan


def compress_zarr(path):
    old = zarr.open(path, mode="r")
    zarr.create_array(path, data=old[:], attributes=dict(old.attrs), overwrite=True)


def rewrite_hdf5_chunked(path):
    with h5py.File(path, "r+") as file:
        rows, attributes = file["data"][:], dict(file["data"].attrs)
        del file["data"]
        file.create_dataset("data", data=rows, chunks=True).attrs.update(attributes)


@pytest.mark.parametrize(
    ("corrupt", "name"),
    [(flip_bit, "iv"), (flip_bit, "labels"), (write_nan, "mel"), (compress_zarr, "iv"), (rewrite_hdf5_chunked, "iv")],
)
def test_an_altered_array_is_neither_trained_on_nor_scored(run, corpus, tmp_path, corrupt, name):
    cache = build_cache(corpus, tmp_path / "cache", store="hdf5" if corrupt is rewrite_hdf5_chunked else "zarr").cache
    for recording in (NAMES[0], NAMES[6]):
        corrupt(cache.path(recording, name))
    with pytest.raises(SeldError, match=f"{name} of {NAMES[0]} is damaged"):
        train_tiny_run(cache, tmp_path / "new")
    with pytest.raises(SeldError, match=f"{name} of {NAMES[6]} is damaged"):
        seldkit.score(shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("predictions")), cache=cache)


def test_unknown_cached_feature_is_ignored(corpus, tmp_path):
    build_cache(corpus, tmp_path)
    record = '{"variant": {"name": "future", "settings": {}, "version": 1, "store": "zarr"}, "asked": 1}'
    (tmp_path / "foa/variants/future.0.json").write_text(record)
    assert open_cache(tmp_path).rows(NAMES[0], "mel") == 150
    assert "mel" in invoke_cli("cache", "info", tmp_path).stdout
    assert seldkit.prune_cache(tmp_path) == {}
