"""Averages, intervals, comparisons and remarks."""

import json

import numpy as np
import pytest
from scipy import stats

from seld_data.events import Events
from seld_trainer.scoring.comparison import compare_systems
from seld_trainer.scoring.intervals import get_metric_maximum
from seld_trainer.scoring.scores import Scores
from seld_trainer.scoring.tables import format_summary


def make_events(frames, label=0, azimuth=40, elevation=0):
    return Events.of(*np.broadcast_arrays(np.array(frames), label, 0, azimuth, elevation, 1))


def score_noisy_predictions(references, seed, degrees):
    rng = np.random.default_rng(seed)
    predictions = {
        name: Events(reference_events.table + np.outer(rng.normal(0, degrees, len(reference_events)), np.eye(6)[3]))[
            rng.random(len(reference_events)) < 0.9
        ]
        for name, reference_events in references.items()
    }
    return Scores(references, predictions, "abc", {}, "2024")


def test_rooms_and_validation_average_over_present_classes():
    references = {"x": make_events(range(20), 0), "y": make_events(range(20), 1)}
    scores = Scores(references, references, "abc", {"x": "1", "y": "2"})
    summary = scores.to_summary()
    assert scores.get_official_metrics("macro")["F"] == pytest.approx(2 / 3)
    assert scores.average_over_present_classes()["F"] == summary["official"]["per_room"]["2"]["macro"]["F"] == 1
    assert "1 of 3 classes have no reference events (c)" in format_summary(summary)
    assert "<th>class</th>" in summary._repr_html_() and json.loads(json.dumps(summary)) == summary


@pytest.mark.parametrize("recordings", [1, 2, 3, 5, 12])
def test_intervals_contain_estimate_or_are_omitted(recordings):
    references = {index: make_events(range(30), min(index, 2)) for index in range(recordings)}
    for seed in range(4):
        a, b = score_noisy_predictions(references, seed, 5 * seed), score_noisy_predictions(references, seed + 10, 15)
        official = a.to_summary()["official"]
        for name, estimate in official["macro"].items():
            low, high = official["macro_interval_95"][name]
            assert low is None or (recordings > 2 and 0 <= low <= estimate <= high <= get_metric_maximum(name))
        assert official["micro_interval_95"]["LR"][0] is not None or recordings < 5
        for row in compare_systems([a], [b]).values():
            low, high = row["jackknife_95"]
            assert (low is None) == (row["p"] is None)
            assert low is None or (low <= row["difference"] <= high and (row["p"] < 0.05) == (low > 0 or high < 0))


def test_seed_variance_alone_gives_welch_test():
    references = dict.fromkeys("wxyz", make_events(range(41)))
    a, b = (
        [Scores(references, dict.fromkeys("wxyz", make_events(range(n))), "a", {}, "2024") for n in side]
        for side in ((10, 20, 25), (22, 30, 36, 40))
    )
    b[0].chosen_on_test = True
    result = compare_systems(a, b)
    welch = stats.ttest_ind(*([s.get_official_metrics("macro")["F"] for s in side] for side in (b, a)), equal_var=False)
    assert result["F"]["p"] == pytest.approx(welch.pvalue)
    assert result["F"]["jackknife_95"] == pytest.approx(list(welch.confidence_interval()))
    assert result["F"]["chosen_on_test"] == ["b"] and "B †" in repr(result)


@pytest.mark.parametrize(
    ("wrong", "remark"),
    [
        (lambda a, e: (-a, e), "Mirroring the azimuth"),
        (lambda a, e: (a, -e), "Mirroring the elevation"),
        (lambda a, e: (a - 90, e), "Adding 90 degrees"),
        (lambda a, e: (a[::-1], e[::-1]), "no better than chance"),
        (lambda a, e: (a + 10, e), ""),
    ],
)
def test_wrong_direction_conventions_get_remarks(wrong, remark):
    angles = np.random.default_rng(0).uniform((-180, -60), (180, 60), (200, 2)).T
    remarks = Scores(
        {"x": make_events(range(200), 0, *angles)}, {"x": make_events(range(200), 0, *wrong(*angles))}, "a", {}
    )
    assert [remark in text for text in remarks.list_score_caveats()] == ([True] if remark else [])
