"""Tests whether two systems differ by more than the sampling of test recordings and training seeds explains.

The statistic is the difference of the two means over seeds. Its variance has up to three terms: a jackknife that omits
the same recording from every run, and each system's variance of the mean over seeds. Their sum is conservative, since
both include the interaction of seed and recording. The interval and p use Student's t, with the
Welch-Satterthwaite degrees of freedom.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import stdtr, stdtrit

from seld_data.display import Table, TableDisplayMixin
from seld_data.errors import SeldError
from seld_trainer.scoring.intervals import (
    MIN_RECORDINGS,
    TOLERANCE,
    estimate_jackknife_bias_and_variance,
    get_metric_maximum,
)
from seld_trainer.scoring.metrics import to_json_values
from seld_trainer.scoring.scores import Scores
from seld_trainer.scoring.tables import format_metric


class Comparison(TableDisplayMixin, dict[str, dict[str, Any]]):
    """For each metric: `a`, `b`, `difference` (b - a), its interval `jackknife_95`, and the two-sided `p`.

    Each also has `seeds`, the seed count of each system, and `chosen_on_test`, the systems selected on the test fold.
    The interval and p are None where the jackknife is unreliable.
    """

    average = "macro"

    def to_tables(self) -> list[Table]:
        rows = [
            [
                name,
                *(format_metric(name, row[side]) for side in "ab"),
                format_metric(name, row["difference"], row["jackknife_95"]),
                format_metric("p", row["p"]),
            ]
            for name, row in self.items()
        ]
        seeds, marked = self["F"]["seeds"], self["F"]["chosen_on_test"]
        notes = [f"† {side.upper()} was chosen on the test fold, so its scores are optimistic." for side in marked]
        if max(seeds) > 1:
            notes.append(f"Means over {seeds[0]} and {seeds[1]} seeds.")
        if single := [side for side, number in zip("AB", seeds, strict=True) if number == 1]:
            notes.append(f"The variation between seeds is not covered for {' and '.join(single)}. Pass several runs.")
        if any(row["p"] is None for row in self.values()):
            notes.append(
                f"An interval and p need at least {MIN_RECORDINGS} recordings, none of which dominates the metric."
            )
        titles = [f"{side.upper()} †" if side in marked else side.upper() for side in "ab"]
        header = [self.average, *titles, "B - A [95%]", "p"]
        return [Table([header, *rows], notes)]


def compare_systems(a: Sequence[Scores], b: Sequence[Scores], average: str = "macro") -> Comparison:
    """Compare system B with system A over the official span. `a` and `b` have one element per seed."""
    _require_same_test_set(a, b)
    estimates = [[scores.compute_jackknife_estimates(average) for scores in side] for side in (a, b)]
    shared_fields = {
        "seeds": [len(a), len(b)],
        "chosen_on_test": [name for name, side in (("a", a), ("b", b)) if any(s.chosen_on_test for s in side)],
    }
    result = Comparison()
    result.average = average
    for name in estimates[0][0][0]:
        if all(name in overall for side in estimates for overall, _ in side):
            by_seed = [np.array([overall[name] for overall, _ in side]) for side in estimates]
            left_out = [np.mean([subsets[name] for _, subsets in side], 0) for side in estimates]
            result[name] = to_json_values(_compute_t_test(name, by_seed, left_out[1] - left_out[0])) | shared_fields
    return result


def _require_same_test_set(a: Sequence[Scores], b: Sequence[Scores]) -> None:
    if not a or not b:
        raise SeldError("A comparison needs at least one run or directory of predictions on each side.")
    first = a[0]
    for other in (*a[1:], *b):
        if first.references.keys() != other.references.keys() or len(first.classes) != len(other.classes):
            raise SeldError("The two systems were scored on different recordings or classes, so they cannot be paired.")
        if first.year != other.year:
            raise SeldError(f"One system has the {first.year} metrics and another {other.year}'s. Use one year.")
        for name, reference in first.references.items():
            if not np.array_equal(reference.table[:, [0, 1, 3, 4]], other.references[name].table[:, [0, 1, 3, 4]]):
                raise SeldError(f"The systems were scored against different labels of {name}. Use the same labels.")


def _compute_t_test(metric: str, by_seed: list[np.ndarray], left_out: np.ndarray) -> dict[str, Any]:
    """`by_seed` has each system's (seed,) values; `left_out` is the (recording,) leave-one-out difference."""
    a, b = (values.mean() for values in by_seed)
    row = {"a": a, "b": b, "difference": b - a, "jackknife_95": [np.nan, np.nan], "p": np.nan}
    bias, jackknife_variance = estimate_jackknife_bias_and_variance(b - a, left_out)
    if len(left_out) < MIN_RECORDINGS or np.isnan(bias):
        return row
    terms = [(jackknife_variance, len(left_out) - 1)]  # each a variance and its degrees of freedom
    terms += [(values.var(ddof=1) / len(values), len(values) - 1) for values in by_seed if len(values) > 1]
    error = np.sqrt(sum(variance for variance, _ in terms))
    if error > TOLERANCE:
        freedom = error**4 / sum(variance**2 / degrees for variance, degrees in terms)
        half_width, p = stdtrit(freedom, 0.975) * error, 2 * stdtr(freedom, -abs(b - a) / error)
    else:
        half_width, p = 0.0, float(abs(b - a) <= TOLERANCE)
    if abs(bias) > half_width + TOLERANCE:  # the metric is too far from smooth for a jackknife
        return row
    limit = get_metric_maximum(metric)
    return row | {"jackknife_95": np.clip([b - a - half_width, b - a + half_width], -limit, limit), "p": p}
