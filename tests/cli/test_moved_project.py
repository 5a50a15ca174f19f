"""A project is a directory: a copy gives the same results from its own files."""

import os
import shutil
from pathlib import Path

import pytest

import seldkit
from seld_data.errors import SeldError
from seld_pipeline.locate import corpus as locate_module
from seld_trainer.runs import loading
from seld_trainer.train.runner import StepRunner
from seldkit import training
from support import NAMES, find_file, invoke_cli, train_tiny_run, write_recording

SETTINGS = {"batch": 2, "validations": 1, "tune_thresholds": "false", "threshold": 0.02, "options.width": 4}
SWEEP = 'models = ["swift"]\ncorpora.a = "data"\n[set]\nsteps = 1\n' + "".join(
    f"{k} = {v}\n" for k, v in SETTINGS.items()
)
TRAIN = "train --model swift --steps 1 " + " ".join(f"--set {key}={value}" for key, value in SETTINGS.items())
FEATURES = [
    "features data --model swift --workers 1",
    "locate data -o located",
    "features located/manifest.csv --cache located-cache --features mel --workers 1",
]
COMMANDS = [
    TRAIN,
    "score --json",
    "score --run runs/swift-foa --split val --json",
    "export runs/swift-foa -o submission --form 2023",
    "score --ref data --pred submission --json",
    "export submission -o converted --form baseline-2022",
    "sweep s.toml --workers 1",
    "sweep s.toml --table",
    "compare runs/swift-foa runs/s/a/swift-foa-seed0 --json",
    "report runs/swift-foa submission --ref data -o report.html",
    "manifest data -o manifests/data.csv",
    "cache prune",
]


def run_commands(lines):
    """The output of each command, without the project's path and the padding that depends on it."""
    return [" ".join(invoke_cli(*line.split()).stdout.replace(os.getcwd(), "").split()) for line in lines]


def read_results(project):
    """The content of each visible file, except those that record when or from which inode it was read."""
    paths = [path for path in project.rglob("[!.]*") if path.is_file()]
    records = [path for path in paths if path.parent.name in ("digests", "variants") or path.suffix == ".jsonl"]
    return {path.relative_to(project): path.read_bytes() for path in paths if path not in records}


@pytest.mark.slow
def test_copy_without_hidden_files_repeats_every_command(tmp_path, monkeypatch):
    original, copy = tmp_path / "original", tmp_path / "elsewhere/deeper/copy"
    for seed, name in enumerate([NAMES[0], NAMES[2], NAMES[6], NAMES[7]]):
        write_recording(original / "data", name, 2.0, seed)
    (original / "s.toml").write_text(SWEEP)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(original)
    predict = f"predict {find_file('data', NAMES[6])} -o found"
    run_commands(FEATURES)
    Path(f"located/estimated-labels/{NAMES[0]}.csv").write_text("0,1,0,12,34\n")
    run_commands(FEATURES)
    expected_output, expected_files = run_commands([*COMMANDS, predict]), read_results(original)
    assert not (tmp_path / "home").exists()
    assert not [path for path in original.rglob("*") if path.is_file() and bytes(original) in path.read_bytes()]

    shutil.copytree(original, copy, ignore=shutil.ignore_patterns(".*"), copy_function=shutil.copyfile)
    monkeypatch.chdir(copy)
    shutil.rmtree(original)
    for owner, name in (
        (StepRunner, "run_step"),
        (loading, "predict_cached_recordings"),
        (locate_module, "estimate_event_directions"),
    ):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("A result was recomputed."))
    assert run_commands([*COMMANDS, predict]) == expected_output
    features_output, locate_output, located_features_output = run_commands(FEATURES)
    assert "0 computed" in features_output and "0 computed" in located_features_output
    assert "Kept your corrections" in locate_output
    assert read_results(copy) == expected_files

    find_file("data", NAMES[6], "metadata").write_text("1,1,1,1,1,100\n")
    run_commands(FEATURES[:1])
    assert run_commands(["score --json"]) != expected_output[1:2]

    [corrected_table] = run_commands(["sweep s.toml --table"])
    shutil.rmtree("features_cache")
    assert run_commands(["sweep s.toml --table --workers 1"]) == [corrected_table]
    table = Path("runs/s/table.csv").read_bytes()
    shutil.rmtree("features_cache")
    shutil.rmtree("data")
    with pytest.raises(SeldError, match="There is no directory or manifest data"):
        run_commands(["sweep s.toml --table"])
    assert Path("runs/s/table.csv").read_bytes() == table != expected_files[Path("runs/s/table.csv")]


@pytest.mark.slow
def test_simultaneous_trainings_get_separate_directories(cache, tmp_path, monkeypatch):
    def plan_during_other_training(*arguments):
        run = plan_training(*arguments)
        monkeypatch.setattr(training, "plan_training", plan_training)
        train_tiny_run(cache, None, seed=1)
        return run

    plan_training = training.plan_training
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(training, "plan_training", plan_during_other_training)
    assert os.fspath(train_tiny_run(cache, None, seed=2)) == "runs/swift-foa-2"
    assert [seldkit.open_run(path).seed for path in ("runs/swift-foa", "runs/swift-foa-2")] == [1, 2]
