"""Data stored by each release opens whole and gives the same results. See tests/stored/write_archive.py."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import seldkit
from seld_cli.main import seld
from seld_data.storage.protected_writer import find_prediction_files
from seldkit import SeldError

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
TRAIN_RECORDING, TEST_RECORDING = "fold3_room1_mix001", "fold4_room8_mix001"
SWEEP_RUN = Path("runs/s/small/swift-foa-seed0")
COMMON_RUNS = ["mixer", "seldnet", "conformer", "swift-av", "av-dsc", str(SWEEP_RUN)]

each_release = pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
first_release = pytest.mark.parametrize("release", ["0.1.0"])
second_release = pytest.mark.parametrize("release", ["0.2.0"])


@pytest.fixture(autouse=True)
def extract_project(release, tmp_path, monkeypatch):
    """Extract the release's archive into the working directory, as if it had been written there."""
    with tarfile.open(STORED_DIRECTORY / f"{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for path in tmp_path.rglob("*.json"):
        path.write_text(path.read_text().replace("/tmp/project", str(tmp_path)))
    monkeypatch.chdir(tmp_path)


def run_command(line):
    result = CliRunner().invoke(seld, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def read_json(*parts):
    return json.loads(Path(*parts).read_text())


def read_files(directory, pattern="*"):
    return {path: path.read_bytes() for path in Path(directory).rglob(pattern) if path.is_file()}


def read_predictions(directory):
    return np.loadtxt(Path(directory, f"{TEST_RECORDING}.csv"), delimiter=",")


def read_sweep_table():
    return np.loadtxt("runs/s/table.csv", delimiter=",", skiprows=1, usecols=range(3, 14))


@each_release
def test_manifest_lists_the_same_recordings_as_the_corpus(release):
    assert Path("m.csv").read_text().startswith(f"# seldkit manifest,{release[2]}")
    run_command("manifest m.csv -o from_manifest.csv")
    run_command("manifest corpus -o from_corpus.csv")
    rows = Path("from_manifest.csv").read_text().replace(",m.csv,", ",corpus,")  # format 1 has no source column
    assert rows == Path("from_corpus.csv").read_text()


@pytest.mark.parametrize(
    ("release", "run"),
    [*(("0.1.0", run) for run in [*COMMON_RUNS, "fuma"]), *(("0.2.0", run) for run in [*COMMON_RUNS, "einv2"])],
)
def test_run_gives_the_same_predictions_and_scores(release, run):
    expected_scores, expected_rows = read_json(run, "scores_2023.json"), read_predictions(f"{run}/predictions")
    if release != "0.1.0":  # otherwise the stored predictions would be reused
        shutil.rmtree(f"{run}/predictions")
    scores = seldkit.score(run, report=run == "mixer")
    for average in ("macro", "micro"):
        assert scores["official"][average] == pytest.approx(expected_scores["official"][average], abs=1e-3)
    np.testing.assert_allclose(read_predictions(f"{run}/predictions"), expected_rows, atol=1e-3)
    assert Path(run, "format-1-results/scores_2023.json").is_file() == (release == "0.1.0")


@each_release
def test_run_predicts_the_same_from_audio():
    run_command("predict --run mixer corpus/foa_dev/dev-test-x -o new")
    np.testing.assert_allclose(read_predictions("new"), read_predictions("mixer/predictions"), atol=5e-3)


@pytest.mark.parametrize(
    ("release", "model", "setting"),
    [
        ("0.1.0", "seldnet", "clip=80"),
        ("0.1.0", "swift", "options.width=4"),
        ("0.2.0", "seldnet", "clip=80"),
        ("0.2.0", "swift", "options.width=4"),
    ],
)
@pytest.mark.slow
def test_interrupted_run_resumes(model, setting):
    run = Path(f"interrupted-{model}")
    settings = "--set batch=2 --set validations=1 --set threshold=0.02 --set tune_thresholds=false"
    result = run_command(f"train --model {model} --cache cache --out {run} --steps 3 {settings} --set {setting}")
    assert "1/3" in result.stderr and "0/3" not in result.stderr
    assert (run / "best.pt").is_file() and not (run / "last.pt").exists()


@each_release
def test_cache_is_reused_without_recomputing():
    chunks = read_files("cache/foa", "c.*")
    assert seldkit.open_cache("cache").read(TRAIN_RECORDING, "vqt").shape == (100, 4, 64)
    assert seldkit.cache_features("m.csv", "cache", model="mixer", workers=0).counts["reused"] == 4
    assert chunks and read_files("cache/foa", "c.*") == chunks
    assert seldkit.prune_cache("cache") == {}


@first_release
@pytest.mark.slow
def test_cache_with_two_channel_orders_requires_a_choice():
    with pytest.raises(SeldError, match="order': 'acn'"):
        seldkit.open_cache("both").read(TRAIN_RECORDING, "iv")
    acn, fuma = (
        seldkit.open_cache("both", settings={"audio.order": order}).read(TRAIN_RECORDING, "iv")
        for order in ("acn", "fuma")
    )
    assert not np.allclose(acn, fuma)
    seldkit.prune_cache("both", delete=True)
    run_command("features m.csv --cache both --model swift --set audio.order=acn --workers 1")
    np.testing.assert_array_equal(seldkit.open_cache("both").read(TRAIN_RECORDING, "iv"), acn)


@each_release
@pytest.mark.slow
def test_sweep_gives_the_same_table_without_retraining():
    expected_table, checkpoints = read_sweep_table(), read_files("runs", "best.pt")
    seldkit.run_sweep("s.toml", workers=0)
    np.testing.assert_allclose(read_sweep_table(), expected_table, atol=1e-3)
    assert len(checkpoints) == 2 and read_files("runs", "best.pt") == checkpoints


@first_release
@pytest.mark.slow
def test_sweep_keeps_its_original_defaults_and_detects_changed_settings():
    stored_recipe, sweep = seldkit.open_run(SWEEP_RUN).recipe, 'out = "runs/s"' + Path("s.toml").read_text()
    Path("added.toml").write_text(sweep.replace("[0, 1]", "[0, 2]"))
    seldkit.run_sweep("added.toml", workers=0)
    assert seldkit.open_run("runs/s/small/swift-foa-seed2").recipe == stored_recipe
    assert not read_json("runs/s/small/swift-foa-seed2/run.json")["recipe"]["relative_level"]
    assert "swift-foa-seed0" not in run_command("sweep added.toml --dry-run").output
    Path("changed.toml").write_text(sweep.replace("batch = 2", "batch = 3"))
    assert "swift-foa-seed0" in run_command("sweep changed.toml --dry-run").output


@first_release
@pytest.mark.slow
def test_warm_start_from_revision_1_keeps_its_options():
    seldkit.train("swift", "features_cache/small", out="again", init=SWEEP_RUN, steps=0)
    recipe = read_json("again/run.json")["recipe"]
    assert seldkit.open_run("again").recipe.options == seldkit.open_run(SWEEP_RUN).recipe.options
    assert not recipe["relative_level"] and not recipe["feature_settings"].get("piv.shadow")


@first_release
@pytest.mark.slow
def test_mixer_weights_without_a_bypass_never_run_with_one():
    arguments = {"cache": "cache", "steps": 1, "settings": {"clip": 80, "batch": 2, "validation": "none"}}
    assert not seldkit.train("mixer", out="kept", init="mixer", **arguments).recipe.options.get("mixer_bypass")
    shutil.copy("mixer/best.pt", "alone.pt")
    with pytest.raises(SeldError, match="does not fit"):
        seldkit.train("mixer", out="refused", init="alone.pt", **arguments)
    arguments["settings"]["options.mixer_bypass"] = False
    assert seldkit.train("mixer", out="stated", init="alone.pt", **arguments).best.is_file()


@second_release
@pytest.mark.parametrize(
    ("directory", "command"),
    [
        ("predicted", "predict --run mixer corpus/foa_dev/dev-test-x -o predicted"),
        ("exported", "export mixer/predictions -o exported --form 2023"),
    ],
)
@pytest.mark.slow
def test_ledger_permits_replacing_only_unedited_files(directory, command):
    path = Path(directory, f"{TEST_RECORDING}.csv")
    stored_text, expected_rows = path.read_text(), read_predictions(directory)
    path.write_text(stored_text + "19,0,0,0\n")
    with pytest.raises(SeldError, match=r"force|never replaces"):
        run_command(command)
    path.write_text(stored_text)
    run_command(command)
    [written] = Path(directory).rglob(path.name)
    np.testing.assert_allclose(read_predictions(written.parent), expected_rows, atol=5e-3)


@second_release
def test_labels_that_replace_a_deleted_export_are_labels():
    shutil.rmtree("exported")
    shutil.copytree("corpus/metadata_dev/dev-test-x", "exported")
    assert not find_prediction_files(["exported"])


@first_release
def test_run_without_its_predictions_is_scored():
    shutil.rmtree("seldnet/predictions")
    stored_text = Path("seldnet/scores_2023.json").read_text()
    seldkit.score("seldnet")
    assert Path("seldnet/format-1-results/scores_2023.json").read_text() == stored_text


@second_release
@pytest.mark.slow
def test_corrections_to_located_labels_are_kept():
    path = Path(f"located/estimated-labels/{TEST_RECORDING}.csv")
    path.write_text("0,1,0,12,34\n")
    expected_labels = read_files(path.parent, "*.csv")
    run_command("locate corpus -o located")
    assert read_files(path.parent, "*.csv") == expected_labels
    assert seldkit.cache_features("located/manifest.csv", "new", features=["mel"], workers=0).recordings


@each_release
@pytest.mark.parametrize("keep_original", [True, False])
def test_copied_run_uses_the_copied_cache(tmp_path, tmp_path_factory, monkeypatch, keep_original):
    copy = tmp_path_factory.mktemp("copy")
    for name in ("cache", "mixer"):
        (shutil.copytree if keep_original else shutil.move)(tmp_path / name, copy / name)
    monkeypatch.chdir(copy)
    assert seldkit.open_run("mixer").open_cache().root == copy / "cache"
