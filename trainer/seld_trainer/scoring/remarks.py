"""Remarks on scores that are correct by the official rules but could mislead."""

from collections.abc import Mapping, Sequence

import numpy as np

from seld_data.errors import format_count, format_truncated_list
from seld_data.events import Events
from seld_data.geometry import to_angles
from seld_data.units import LABEL_RATE
from seld_trainer.scoring.counts import ANGLE, FAR, HITS, REFERENCES, concatenate_events
from seld_trainer.scoring.matching import ANGLES, match_events

CHOSEN_ON_TEST = "A checkpoint or threshold was chosen on the test fold, so these scores are optimistic."

# Wrong coordinate conventions, each with the matrix that corrects a predicted (x, y, z).
_CORRECTIONS = {
    "Mirroring the azimuth (it must grow to the left)": np.diag([1, -1, 1]),
    "Mirroring the elevation (it must grow upwards)": np.diag([1, 1, -1]),
    "Mirroring front and back": np.diag([-1, 1, 1]),
    "Mirroring both the azimuth and the elevation": np.diag([1, -1, -1]),
    "Turning the azimuth by 180 degrees": np.diag([-1, -1, 1]),
    "Adding 90 degrees to the azimuth": np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]]),
    "Subtracting 90 degrees from the azimuth": np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]]),
    "Swapping x and y": np.eye(3)[[1, 0, 2]],
    "Reading the vectors as y, z, x (the order of FOA channels)": np.eye(3)[[2, 0, 1]],
}
_SAMPLED_RECORDINGS, _SAMPLED_ROWS, _MIN_MATCHES = 100, 3_000, 10
_SUSPECT_DEGREES = 25


def describe_absent_classes(counts: np.ndarray, classes: Sequence[str], year: str, classes_assumed: bool) -> list[str]:
    """A remark on classes that lower the macro average merely by not occurring. `counts` is (field, class)."""
    absent = [name for name, references in zip(classes, counts[REFERENCES], strict=True) if not references]
    if not absent:
        return []
    remark = (
        f"{len(absent)} of {len(classes)} classes have no reference events ({format_truncated_list(absent)}). "
        f"The official macro average counts each as F 0{', LE 180' if year == '2023' else ''}."
    )
    if classes_assumed:
        remark += """ No class list was found, so STARSS's was assumed. Add classes.txt, or pass `classes="FILE"`."""
    return [remark]


def describe_unknown_distances(references: Mapping[str, Events]) -> list[str]:
    """A remark on the labels without a distance, for metrics that use distances."""
    counts = {name: count for name, events in references.items() if (count := int(np.isnan(events.distance).sum()))}
    if not counts:
        return []
    return [
        f"The distance is 0 or missing in {format_count(sum(counts.values()), 'label row')} of "
        f"{format_truncated_list(counts, 3)}. Such rows are judged by angle alone and omitted from the distance "
        "errors, whereas the official scorer divides by their distance."
    ]


def describe_missing_predicted_distances(predictions: Mapping[str, Events]) -> list[str]:
    """A remark on the predictions without a distance, such as those of a class that was trained without any."""
    is_missing = {name: np.nan_to_num(events.distance) == 0 for name, events in predictions.items()}
    counts = {name: int(mask.sum()) for name, mask in is_missing.items() if mask.any()}
    if not counts:
        return []
    return [
        f"The distance is 0 or missing in {format_count(sum(counts.values()), 'predicted row')} of "
        f"{format_truncated_list(counts, 3)}. Such a row has a relative distance error of 1 if it is matched."
    ]


def describe_late_predictions(
    references: Mapping[str, Events], predictions: Mapping[str, Events], lengths: Mapping[str, int]
) -> list[str]:
    """Remarks on predictions that pass the end of the audio or, where that is unknown, go far past the labels."""
    past_audio, past_labels = [], []
    for name, reference in references.items():
        if name in lengths and predictions[name].end > max(lengths[name] + 1, reference.end):
            past_audio.append(name)
        elif name not in lengths and predictions[name].end > 2 * reference.end + 5 * LABEL_RATE:
            past_labels.append(name)
    remarks = {
        "past the end of the audio in {}. 'whole' does not count those rows.": past_audio,
        "far past the last label in {}. The audio's length is unknown, so 'whole' counts any padding as false "
        "positives. If the frames are not 100 ms long, set frame_ms.": past_labels,
    }
    return ["Predictions run " + text.format(format_truncated_list(ids, 3)) for text, ids in remarks.items() if ids]


def describe_poor_localization(counts: np.ndarray, pairs: Sequence[tuple[Events, Events]], year: str) -> list[str]:
    """A remark if the directions are no better than chance, or if a wrong convention explains their error.

    `counts` is (field, class) over all the `pairs` of reference and prediction, of which a sample is examined.
    """
    matches = (counts[HITS] + counts[FAR]).sum()
    if not matches or counts[ANGLE].sum() / matches < _SUSPECT_DEGREES:
        return []
    pairs = pairs[:: -(-len(pairs) // _SAMPLED_RECORDINGS)]
    step = sum(len(reference) for reference, _ in pairs) // _SAMPLED_ROWS + 1
    frames = max(events.end for pair in pairs for events in pair)
    reference, prediction = (
        concatenate_events([events[events.frame % step == 0] for events in side], frames)
        for side in zip(*pairs, strict=True)
    )
    angle = ANGLES[year]
    reference_rows, predicted_rows, errors = match_events(reference, prediction, counts.shape[-1], angle)
    if len(errors) < _MIN_MATCHES:
        return []
    true_angles, vectors = reference.table[reference_rows, 3:5], prediction[predicted_rows].vectors

    def compute_mean_error(vectors: np.ndarray) -> float:
        return float(angle(true_angles, np.stack(to_angles(vectors), -1)).mean())

    error, chance_error = errors.mean(), compute_mean_error(np.random.default_rng(0).permutation(vectors))
    corrected = {name: round(compute_mean_error(vectors @ matrix.T), 6) for name, matrix in _CORRECTIONS.items()}
    best = min(corrected, key=corrected.__getitem__)
    sentences = []
    if error > 0.85 * chance_error:
        sentences.append(
            f"Localization is no better than chance: matches are about {error:.0f} degrees off, and "
            f"{chance_error:.0f} with the predicted directions shuffled."
        )
    if corrected[best] < error / 2:
        sentences.append(f"{best} would bring the error from about {error:.0f} to {corrected[best]:.0f} degrees.")
    return [" ".join(sentences)] if sentences else []
