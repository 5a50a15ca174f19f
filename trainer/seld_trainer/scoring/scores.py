"""The scores of one system over a set of recordings."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from seld_data.errors import SeldError
from seld_data.events import Events
from seld_data.settings import validate_values
from seld_trainer.scoring import remarks
from seld_trainer.scoring.counts import REFERENCES, compute_metric_counts
from seld_trainer.scoring.intervals import clip_confidence_interval, compute_jackknife_interval
from seld_trainer.scoring.matching import ANGLES
from seld_trainer.scoring.metrics import Metrics, compute_average_metrics, to_json_values
from seld_trainer.scoring.tables import SPANS, Summary


def has_distances(references: Iterable[Events]) -> bool:
    """Whether more than half of the label rows have a distance, or there are no rows."""
    is_known = ~np.isnan(np.concatenate([events.distance for events in references]))
    return bool(is_known.all() or is_known.mean() > 0.5)


@dataclass(repr=False)
class Scores:
    """Predictions scored against references. Mappings are keyed by recording name.

    Attributes:
        year: The DCASE year of the metrics: "2023", "2024" or "2025".
        lengths: The length of the audio in label frames, where it is known. The span "whole" stops there.
        chosen_on_test: Whether a checkpoint or threshold of the system was chosen on the test fold.
        groups: Recordings of one group are not independent, so the jackknife leaves them out together.
        classes_assumed: Whether the class list is only a default.
        notes: Further remarks for the summary.
        predicts_distance: Whether the system is known to have a distance output, even if that is always 0.
    """

    references: Mapping[str, Events]
    predictions: Mapping[str, Events]
    classes: Sequence[str]
    rooms: Mapping[str, str]
    year: str = "2023"
    lengths: Mapping[str, int] = field(default_factory=dict)
    chosen_on_test: bool = False
    groups: Mapping[str, str] = field(default_factory=dict)
    classes_assumed: bool = False
    notes: Sequence[str] = ()
    predicts_distance: bool = False

    def __post_init__(self) -> None:
        validate_values({"year": self.year}, {"year": ANGLES})
        if not self.references:
            raise SeldError("There are no recordings to score.")
        if self.year == "2023":
            return
        if not has_distances(self.references.values()):
            name = next(name for name, reference in self.references.items() if np.isnan(reference.distance).any())
            raise SeldError(
                f"The {self.year} metrics need distances, and labels of {name} lack them. Use `metrics=2023`."
            )
        distances = np.concatenate([events.distance for events in self.predictions.values()])
        if len(distances) and not self.predicts_distance and not np.nan_to_num(distances).any():
            raise SeldError(
                f"The {self.year} metrics need distances, and the predictions lack them: all are 0 or missing. "
                "Use `metrics=2023`, or a model that has learnt distances from its labels."
            )

    @cached_property
    def _pairs(self) -> list[tuple[Events, Events]]:
        return [(reference, self.predictions[name]) for name, reference in self.references.items()]

    @cached_property
    def counts(self) -> dict[str, np.ndarray]:
        """For each span, the (recording, field, class) counts from which all metrics follow."""
        flags = self.year == "2025" and all(e.onscreen is not None for pair in self._pairs for e in pair if len(e))
        official, whole = compute_metric_counts(self._pairs, len(self.classes), self.year, flags)
        truncated = {}
        for index, (name, (reference, prediction)) in enumerate(zip(self.references, self._pairs, strict=True)):
            if name in self.lengths and prediction.end > (end := max(self.lengths[name], reference.end)):
                truncated[index] = reference, prediction[prediction.frame < end]
        if truncated:
            _, recounted = compute_metric_counts(list(truncated.values()), len(self.classes), self.year, flags)
            whole[list(truncated)] = recounted
        return dict(zip(SPANS, (official, whole), strict=True))

    def get_official_metrics(self, average: str) -> dict[str, float]:
        """The "macro" or "micro" metrics over the official span."""
        return to_json_values(compute_average_metrics(self.counts["official"].sum(0), self.year, average))

    def average_over_present_classes(self, span: str = "official") -> dict[str, float]:
        """The macro average over the classes that have reference events."""
        return to_json_values(compute_average_metrics(self.counts[span].sum(0), self.year, "present"))

    @cached_property
    def _counts_by_group(self) -> dict[str, np.ndarray]:
        members = defaultdict(list)
        for index, name in enumerate(self.references):
            members[self.groups.get(name, name)].append(index)
        return {
            span: np.array([counts[members[group]].sum(0) for group in sorted(members)])
            for span, counts in self.counts.items()
        }

    def compute_jackknife_estimates(self, average: str, span: str = "official") -> tuple[Metrics, Metrics]:
        """The "macro", "micro" or "per_class" metrics over all recordings, and with each group left out in turn."""
        total = self.counts[span].sum(0)
        left_out = total - self._counts_by_group[span]
        return compute_average_metrics(total, self.year, average), compute_average_metrics(left_out, self.year, average)

    def list_score_caveats(self) -> list[str]:
        official, whole = (self.counts[span].sum(0) for span in SPANS)
        is_stereo = any(reference.onscreen is not None for reference in self.references.values())
        notes = [remarks.CHOSEN_ON_TEST, *self.notes] if self.chosen_on_test else [*self.notes]
        if is_stereo and self.year != "2025":
            notes.append("The labels are those of the stereo task, whose official scores need `metrics=2025`.")
        if self.year != "2023":
            notes += remarks.describe_unknown_distances(self.references)
            notes += remarks.describe_missing_predicted_distances(self.predictions)
        return [
            *notes,
            *remarks.describe_absent_classes(official, self.classes, self.year, self.classes_assumed),
            *remarks.describe_late_predictions(self.references, self.predictions, self.lengths),
            *remarks.describe_poor_localization(whole, self._pairs, self.year),
        ]

    def to_summary(self) -> Summary:
        """Return all metrics, intervals and remarks as a JSON-serializable dictionary."""
        return Summary(
            metrics=self.year,
            classes=list(self.classes),
            recordings=len(self.references),
            chosen_on_test=self.chosen_on_test,
            remarks=self.list_score_caveats(),
            **{span: self._summarize_span_metrics(span) for span in SPANS},
        )

    def _summarize_span_metrics(self, span: str) -> dict[str, Any]:
        result: dict[str, Any] = {}
        by_group = self._counts_by_group[span]
        for average in ("macro", "micro", "per_class"):
            overall, left_out = self.compute_jackknife_estimates(average, span)
            official = {name: compute_jackknife_interval(overall[name], left_out[name]) for name in overall}
            support = (by_group[:, REFERENCES] > 0).sum(0) if average == "per_class" else len(by_group)
            result[average] = to_json_values(overall)
            result[f"{average}_jackknife_95"] = to_json_values(official)
            result[f"{average}_interval_95"] = to_json_values(
                {name: clip_confidence_interval(name, overall[name], official[name], support) for name in overall}
            )
        result["over_present_classes"] = self.average_over_present_classes(span)
        rooms = np.array([self.rooms.get(name, "") for name in self.references])
        result["per_room"] = {}
        for room in sorted(set(rooms.tolist()) - {""}, key=lambda room: (len(room), room)):
            counts = self.counts[span][rooms == room].sum(0)
            result["per_room"][room] = {
                "macro": to_json_values(compute_average_metrics(counts, self.year, "present")),
                "micro": to_json_values(compute_average_metrics(counts, self.year, "micro")),
            }
        return result
