"""The metrics, against official scores and a plain implementation."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from plain_metrics import plain_macro
from seld_data.errors import SeldError
from seld_data.events import NO_EVENTS, Events
from seld_trainer.scoring.comparison import compare_systems
from seld_trainer.scoring.scores import Scores
from support import invoke_cli


def run_score_command(*arguments):
    return json.loads(invoke_cli("score", *arguments, "--json").stdout)


def assert_golden(actual, golden):
    for group, values in golden.items():
        for name, value in values.items():
            np.testing.assert_allclose(actual[group][name], value, rtol=0, atol=1e-6, err_msg=f"{group} {name}")


def make_random_events(rng, frames, rows):
    angles = rng.uniform(-30, 30, (2, rows))
    return Events.of(
        rng.integers(frames, size=rows), rng.integers(3, size=rows), np.zeros(rows), *angles, rng.uniform(0.5, 3, rows)
    )


@pytest.mark.parametrize("system", ["ngcc_cartesian", "salsa_polar"])
def test_official_2023_scores(reference, system):
    actual = run_score_command("--ref", reference / "data/starss22", "--pred", reference / "data/predictions" / system)
    assert_golden(actual["official"], json.loads((reference / "golden/scores_2023.json").read_text())[system])
    assert actual["whole"]["macro"]["ER"] > actual["official"]["macro"]["ER"]
    assert list(actual["official"]["per_room"]) == ["2", "8", "10", "23", "24"]


def test_official_2024_scores(reference):
    directories = [
        "--ref",
        reference / "golden/labels_with_distance",
        "--pred",
        reference / "data/predictions/ngcc_cartesian",
    ]
    golden = json.loads((reference / "golden/scores_2024.json").read_text())["ngcc_cartesian"]
    assert_golden(run_score_command(*directories, "--metrics", "2024")["official"], golden)


@pytest.mark.parametrize("year", ["2023", "2024"])
@pytest.mark.parametrize("seed", range(12))
def test_overlapping_events_match_plain_implementation(year, seed):
    rng = np.random.default_rng(seed)
    pairs = [
        (make_random_events(rng, 31, rng.choice([0, 5, 150])), make_random_events(rng, 45, rng.choice([0, 8, 200])))
        for _ in range(4)
    ]
    scores = Scores(*(dict(enumerate(side)) for side in zip(*pairs, strict=True)), "abcd", {}, year)
    summary = scores.to_summary()
    for span in ("official", "whole"):
        expected = plain_macro(pairs, 4, year, span == "whole")
        assert {name: summary[span]["macro"][name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_perfect_and_empty_predictions_and_their_comparison():
    rng = np.random.default_rng(0)
    references = {name: make_random_events(rng, 40, 25) for name in "abcde"}
    references = {name: events[events.track == 0] for name, events in references.items()}
    perfect, empty = (Scores(references, p, "abc", {}) for p in (references, dict.fromkeys(references, NO_EVENTS)))
    assert perfect.get_official_metrics("macro") == pytest.approx(
        {"ER": 0, "F": 1, "LE": 0, "LR": 1, "SELD": 0}, abs=1e-5
    )
    assert empty.get_official_metrics("macro") == {"ER": 1, "F": 0, "LE": 180, "LR": 0, "SELD": 1}
    gain = compare_systems([empty], [perfect])["F"]
    none = compare_systems([perfect], [perfect])["F"]
    assert (gain["difference"], gain["p"], none["jackknife_95"], none["p"]) == (1, 0, [0, 0], 1)


def test_missing_prediction_file_is_an_error(corpus, tmp_path):
    shutil.copytree(corpus / "metadata_dev/dev-test-x", tmp_path / "pred")
    assert (
        run_score_command("--ref", corpus, "--pred", tmp_path / "pred", "--metrics", "2024")["official"]["micro"]["F"]
        == 1
    )
    assert "B - A" in invoke_cli("compare", tmp_path / "pred", tmp_path / "pred", "--ref", corpus).stdout
    (tmp_path / "pred/fold4_room8_mix001.csv").unlink()
    with pytest.raises(SeldError, match="no prediction file for fold4_room8_mix001"):
        run_score_command("--ref", corpus, "--pred", tmp_path / "pred")


@pytest.mark.parametrize("year", ["2024", "2025"])
def test_a_missing_predicted_distance_counts_as_zero(year):
    reference = Events(np.array([[frame, frame % 2, 0, 10, 0, 2.0] for frame in range(5)]))
    prediction = Events(reference.table.copy())
    prediction.table[prediction.label == 1, 5] = np.nan
    scores = Scores({"a": reference}, {"a": prediction}, "ab", {}, year)
    metrics = scores.get_official_metrics("macro")
    assert (metrics["F"], metrics["RDE"]) == pytest.approx((1, 0.5))
    assert "missing in 2 predicted rows of a." in " ".join(scores.list_score_caveats())


def test_2024_metrics_require_distances():
    events = make_random_events(np.random.default_rng(0), 10, 5)
    with pytest.raises(SeldError, match="predictions lack them"):
        Scores({"a": events}, {"a": Events(events.table * [1, 1, 1, 1, 1, 0])}, "abc", {}, "2024")


@pytest.mark.slow
def test_scoring_does_not_import_torch(corpus):
    labels = corpus / "metadata_dev/dev-test-x"
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "seld_cli", "score", "--ref", labels, "--pred", labels],
        capture_output=True,
        text=True,
    )
    assert "official, macro" in result.stdout
    assert "torch" not in result.stderr
