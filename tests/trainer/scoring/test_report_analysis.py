"""The report's breakdown by overlap, movement and event length, and its curve of F against the threshold."""

import numpy as np
import pytest

import seldkit
from seld_data.events import Events
from seld_data.events.table import NO_EVENTS
from seld_trainer.report.breakdown import build_error_breakdown_table, measure_overlap_movement_duration
from seld_trainer.report.thresholds import THRESHOLDS, compute_threshold_curve
from seld_trainer.runs.evaluation import Evaluation
from seld_trainer.scoring.scores import Scores


def make_events(*spans):
    """Each span is (first frame, end frame, class, source, first azimuth, degrees per frame)."""
    rows = [
        [frame, label, source, azimuth + speed * (frame - first), 0, np.nan]
        for first, end, label, source, azimuth, speed in spans
        for frame in range(first, end)
    ]
    return Events.of(*np.array(rows).T)


def test_outcomes_are_grouped_by_overlap_movement_and_length():
    reference = make_events((0, 20, 0, 0, 0, 1), (15, 20, 1, 0, 90, 0), (40, 45, 1, 0, -90, 0))
    prediction = make_events((0, 20, 0, 0, 4, 1), (15, 20, 1, 0, 120, 0), (60, 70, 1, 0, 0, 0))
    scores = Scores({"a": reference, "b": NO_EVENTS}, {"a": prediction, "b": prediction}, ["x", "y"], {})
    assert [row[1:] for row in build_error_breakdown_table(scores)[1:]] == [
        ["1 source", "2.0", "75%", "0%", "25%", "4.0°"],
        ["2 sources", "1.0", "50%", "50%", "0%", "17.0°"],
        ["static", "1.0", "0%", "50%", "50%", "30.0°"],
        ["moving", "2.0", "100%", "0%", "0%", "4.0°"],
        ["under 1 s", "1.0", "0%", "50%", "50%", "30.0°"],
        ["1 to 3 s", "2.0", "100%", "0%", "0%", "4.0°"],
    ]


@pytest.mark.parametrize("second_source", [0, 1])
def test_overlapping_sources_of_one_class_are_separate_events(second_source):
    conditions = measure_overlap_movement_duration(make_events((0, 10, 0, 0, 0, 0), (0, 10, 0, second_source, 90, 0)))
    np.testing.assert_allclose(conditions, [[2, 0, 1]] * 20, atol=1e-6)


@pytest.mark.slow
def test_threshold_curve_equals_the_validation_scores(run, tmp_path):
    curve = compute_threshold_curve(Evaluation([seldkit.open_run(run)]))
    assert curve.data == "the validation recordings" and curve.used_thresholds == pytest.approx([0.1])
    for index in (0, 2):
        summary = seldkit.score(run, split="val", settings={"threshold": float(THRESHOLDS[index])})
        assert curve.f_scores[index].mean() == pytest.approx(summary["whole"]["over_present_classes"]["F"])
    page = seldkit.report(run, tmp_path / "report.html").read_text()
    assert "F against the threshold" in page and "<dt>LE</dt>" in page and "<dt>RDE</dt>" not in page
