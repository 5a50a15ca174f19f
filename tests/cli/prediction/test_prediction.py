import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

from seld_data.errors import SeldError
from seld_data.events import Events
from seld_pipeline import spooling
from seld_trainer.report.analysis import compute_confusion_matrix
from seld_trainer.runs.loading import predict_cached_recordings
from seld_trainer.runs.record import open_run
from seld_trainer.scoring.scores import Scores
from seldkit import Predictor, load_model
from support import NAMES, TINY, find_file, invoke_cli, make_noise, write_wav


@pytest.mark.slow
def test_predict_gives_the_rows_that_score_wrote(run, corpus, tmp_path):
    by_run = json.loads(invoke_cli("score", "--run", run, "--json").stdout)
    invoke_cli("predict", "--run", run, corpus / "foa_dev/dev-test-x", "-o", tmp_path, "--picture")
    for name in NAMES[6:]:
        assert (tmp_path / f"{name}.csv").read_text() == (run / f"predictions/{name}.csv").read_text() != ""
        assert (tmp_path / f"{name}.events.csv").read_text().startswith("class,start,end,azimuth")
        assert (tmp_path / f"{name}.png").stat().st_size > 10_000
    assert (
        json.loads(invoke_cli("score", "--ref", corpus, "--pred", tmp_path, "--json").stdout)["whole"]
        == by_run["whole"]
    )


@pytest.mark.slow
def test_ensemble_of_identical_runs_equals_the_single_run(run):
    single, doubled = (
        json.loads(invoke_cli("score", *["--run", run] * n, "--json").stdout)["whole"]["micro"] for n in (1, 2)
    )
    assert doubled == pytest.approx(single, abs=0.02)


def test_predictor_accepts_short_and_resampled_files(run, corpus, tmp_path):
    predictor, original = Predictor(run, settings={"threshold": 0}), find_file(corpus, NAMES[6])
    assert predictor(write_wav(tmp_path / "short.wav", make_noise(0.3))).events.end == 3
    flac = write_wav(tmp_path / "a.flac", soxr.resample(soundfile.read(original)[0], 24_000, 48_000), 48_000, "PCM_24")
    resampled, plain = predictor(flac), predictor(original)
    assert resampled.events.end == plain.events.end == 52
    assert resampled.confidence.mean() == pytest.approx(plain.confidence.mean(), rel=0.1)
    with pytest.raises(SeldError, match=r"pair\.wav has 2 channels"):
        predictor(write_wav(tmp_path / "pair.wav", make_noise(1)[:, :2]))


def test_predict_never_overwrites_labels(run, corpus_copy):
    labels = find_file(corpus_copy, NAMES[6], "metadata")
    with pytest.raises(SeldError, match="is not seldkit's predictions"):
        invoke_cli("predict", "--run", run, find_file(corpus_copy, NAMES[6]), "-o", labels.parent)


@pytest.mark.slow
def test_the_report_is_self_contained_and_keeps_text_as_text(corpus_copy, tmp_path):
    (corpus_copy / "classes.txt").write_text("<b>x</b>\n$\\nonsense{$\n=1+1\n")
    invoke_cli("features", corpus_copy, "--cache", tmp_path / "cache", "--model", "swift")
    invoke_cli("train", "--model", "swift", "--cache", tmp_path / "cache", "--out", tmp_path / "run", *TINY)
    invoke_cli("report", tmp_path / "run", "-o", tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text()
    assert "&lt;b&gt;x&lt;/b&gt;" in page and "<b>" not in page
    assert {*re.findall(r'(?:src|href)="(.{5})', page)} == {"data:"}
    invoke_cli("plot", NAMES[0], "--run", tmp_path / "run", "-o", tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_compute_confusions():
    reference = Events.of(*np.array([[0, 0, 0, 0, 0, 1], [1, 0, 0, 0, 0, 1], [2, 1, 0, 0, 0, 1]]).T)
    prediction = Events.of(*np.array([[0, 0, 0, 90, 0, 1], [1, 1, 0, 5, 0, 1], [2, 0, 0, 90, 0, 1]]).T)
    assert compute_confusion_matrix(Scores({"a": reference}, {"a": prediction}, "ab", {})).tolist() == [
        [1, 1, 0],
        [0, 0, 1],
        [1, 0, 0],
    ]


def test_make_passes_paths_as_they_are():
    directory = '/my  data/it\'s "$(id)" `id`'
    options = ["-n", "-o", ".venv/.installed", "--no-print-directory", "features", f"DATA={directory}"]
    line = subprocess.check_output(["make", *options], cwd=Path(__file__).parents[3], text=True)
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {line.strip()}"], text=True).splitlines()
    assert words[1:3] == ["features", directory]


def test_predictor_requires_channels_if_training_selected_channels(run, corpus, tmp_path):
    samples = soundfile.read(find_file(corpus, NAMES[6]), 24_000)[0]
    four, many = (
        write_wav(tmp_path / "a.wav", samples[:, [0, 2, 3, 1]]),
        write_wav(tmp_path / "b.wav", np.tile(samples, 8)),
    )

    def make_predictor(channels, **settings):
        model = load_model(run)
        model.config = replace(model.config, readings=[{"order": "acn", "channels": channels}])
        return Predictor(model, settings={"threshold": 0} | settings)

    with pytest.raises(SeldError, match=r'"audio.channels": "1,4,2,3"}` if .* or .*"audio.channels": "1,2,3,4"}` if'):
        make_predictor("1,4,2,3")(four)
    with pytest.raises(SeldError, match=r'"audio.channels": "6,10,26,22"}` if it was recorded like those\.$'):
        make_predictor("6,10,26,22")(many)
    declared = make_predictor("1,4,2,3", **{"audio.channels": "1,4,2,3"})(four)
    np.testing.assert_allclose(
        declared.events.table, make_predictor("1,2,3,4")(samples, sample_rate=24_000).events.table, atol=0.1
    )


def test_format_mismatch_advises_another_run(run):
    with pytest.raises(SeldError, match=r"For MIC, use a run trained on mic\."):
        Predictor(run)(np.tile(make_noise(3)[:, :1], 4), sample_rate=24_000)


def test_predicting_on_an_array_writes_no_file_and_prints_nothing(run, monkeypatch, capfd):
    monkeypatch.setattr(spooling, "MAX_MEMORY_BYTES", 1)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    writes, recording = [], [True]

    def record_write(event, arguments):
        if recording and (event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))):
            writes.append(arguments[0])

    sys.addaudithook(record_write)  # an audit hook cannot be removed
    try:
        prediction = Predictor(run, settings={"threshold": 0})(make_noise(2), sample_rate=24_000)
    finally:
        recording.clear()
    assert prediction.events.end == 20
    assert writes == []
    assert capfd.readouterr() == ("", "")


def test_array_spilled_file_and_cache_give_equal_events(run, corpus, monkeypatch):
    monkeypatch.setattr(spooling, "MAX_MEMORY_BYTES", 1)
    settings, path, record = {"threshold": 0}, find_file(corpus, NAMES[6]), open_run(run)
    [expected] = predict_cached_recordings([record], [record.open_cache()], [NAMES[6]], settings)
    predictor = Predictor(run, settings=settings)
    np.testing.assert_array_equal(predictor(path).events.table, expected.table)
    for dtype in ("int16", "int32", "float64"):
        samples, sample_rate = soundfile.read(path, dtype=dtype)
        np.testing.assert_array_equal(predictor(samples, sample_rate=sample_rate).events.table, expected.table)


def test_predictor_does_not_modify_the_given_model(run):
    model = load_model(run)
    config, thresholds, modules = model.config, model.thresholds.clone(), list(model.modules())
    Predictor(model, settings={"threshold": 0, "hop": 0.5})
    assert model.config == config and model.thresholds.equal(thresholds) and list(model.modules()) == modules


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.zeros((4, 24_000)), "Transpose"),
        (np.zeros((24_000, 2)), "The array has 2 channels"),
        (np.zeros((100, 4)), "0.1 s"),
        (np.zeros((24_000, 4), np.uint8), "not uint8"),
        (np.full((24_000, 4), np.nan), "NaN"),
        (np.full((24_000, 4), 30_000.0), "far outside"),
    ],
)
def test_predictor_rejects_invalid_arrays(run, samples, message):
    with pytest.raises(SeldError, match=message):
        Predictor(run)(samples, sample_rate=24_000)
