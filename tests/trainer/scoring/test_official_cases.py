"""Scores of small cases against those of the official DCASE 2023, 2024 and 2025 scorers.

official_scores.json holds what those scorers returned for the files that `write_case` writes, with 13 classes.
"""

import json
from math import cos, radians, sin
from pathlib import Path
from typing import NamedTuple

import pytest

import seldkit


class Event(NamedTuple):
    class_index: int = 0
    azimuth: int = 0
    elevation: int = 0
    centimeters: int = 200
    frames: range = range(10)


# Each case is the reference events and the predicted events of one recording.
CASES = {
    "10 degrees off": ([Event()], [Event(azimuth=10)]),
    "30 degrees off": ([Event()], [Event(azimuth=30)]),
    "across the rear seam": ([Event(azimuth=175)], [Event(azimuth=-175)]),
    "near the pole": ([Event(azimuth=90, elevation=85)], [Event(azimuth=-90, elevation=85)]),
    "mirrored front to back": ([Event(azimuth=30)], [Event(azimuth=150)]),
    "wrong class": ([Event(), Event(2, 60)], [Event(1), Event(2, 65)]),
    "half missed": ([Event(frames=range(20))], [Event(azimuth=5)]),
    "false alarm": ([Event()], [Event(azimuth=5), Event(azimuth=80)]),
    "two of a class, swapped": ([Event(azimuth=-40), Event(azimuth=40)], [Event(azimuth=45), Event(azimuth=-15)]),
    "distance 50% off": ([Event()], [Event(azimuth=5, centimeters=300)]),
    "distance 150% off": ([Event()], [Event(azimuth=5, centimeters=500)]),
    "same second, no common frame": (
        [Event(frames=range(3)), Event(1, frames=range(10, 20))],
        [Event(frames=range(5, 8)), Event(1, 5, frames=range(10, 20))],
    ),
    "false alarm after the last label": ([Event()], [Event(azimuth=5, frames=range(18))]),
}


def format_position(event, year, is_reference):
    """The columns after frame, class and source. Predictions of 2023 and 2024 are Cartesian, with meters in 2024."""
    if year == "2025":
        return [event.azimuth, event.centimeters, 0]
    if is_reference:
        return [event.azimuth, event.elevation, *([event.centimeters] if year == "2024" else [])]
    azimuth, elevation = radians(event.azimuth), radians(event.elevation)
    vector = [cos(azimuth) * cos(elevation), sin(azimuth) * cos(elevation), sin(elevation)]
    return [*vector, event.centimeters / 100 if year == "2024" else 0]


def write_rows(path, events, year, is_reference):
    lines = ["frame,class,source,azimuth,distance,onscreen"] if year == "2025" else []
    rows = [(frame, source, event) for source, event in enumerate(events) for frame in event.frames]
    for frame, source, event in sorted(rows, key=lambda row: row[:2]):
        position = format_position(event, year, is_reference)
        lines.append(",".join(map(str, [frame, event.class_index, source, *position])))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")


def write_case(directory, case, year):
    """The case "all" has every other case as one recording."""
    for index, (reference, predicted) in enumerate(CASES.values() if case == "all" else [CASES[case]]):
        name = f"fold4_room1_mix{index:03}.csv"
        write_rows(directory / "labels/dev-test" / name, reference, year, is_reference=True)
        write_rows(directory / "predictions" / name, predicted, year, is_reference=False)


@pytest.mark.parametrize("year", ["2023", "2024", "2025"])
@pytest.mark.parametrize("case", [*CASES, "all"])
def test_scores_equal_the_official_scorer(case, year, tmp_path):
    expected = json.loads(Path(__file__).with_name("official_scores.json").read_text())[f"{year}: {case}"]
    write_case(tmp_path, case, year)
    scores = seldkit.score(ref=tmp_path / "labels", pred=tmp_path / "predictions", metrics=year)["official"]
    for average, metrics in expected.items():
        assert {name: scores[average][name] for name in metrics} == pytest.approx(metrics, abs=1e-6)
