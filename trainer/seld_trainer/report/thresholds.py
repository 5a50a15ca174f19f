"""F as a function of the detection threshold."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from seld_data.errors import SeldError
from seld_trainer.runs.evaluation import Evaluation
from seld_trainer.runs.trusted_code import require_trusted_code
from seld_trainer.scoring.counts import REFERENCES, compute_metric_counts
from seld_trainer.scoring.metrics import compute_class_metrics

THRESHOLDS = np.arange(1, 10) / 10


@dataclass(frozen=True)
class ThresholdCurve:
    f_scores: np.ndarray  # (threshold, class), for the classes that have reference events
    used_thresholds: Sequence[float]  # the system's distinct thresholds
    data: str  # a description of the recordings


def compute_threshold_curve(evaluation: Evaluation) -> ThresholdCurve:
    """Score each of `THRESHOLDS` with the 2023 F, on the runs' validation recordings or else on the scored split."""
    runs, cache = evaluation.runs, evaluation.cache
    recordings, data = evaluation.recordings, f"the {evaluation.split} split"
    has_validation = all(run.validation == runs[0].validation and run.recipe.validation.mode == "rooms" for run in runs)
    if has_validation and runs[0].validation and runs[0].is_training_corpus(cache):
        recordings, data = runs[0].validation, "the validation recordings"
    elif evaluation.split == "test":
        data += ", so do not choose a threshold from it"
    for run in runs:
        require_trusted_code(run, evaluation.trust_code)
    from seld_trainer.runs.loading import CachePredictor  # imports torch

    predictor = CachePredictor(runs, evaluation.caches, evaluation.settings, evaluation.device)

    def count_recording_errors(recording: str) -> np.ndarray:
        reference, activations = cache.labels(recording), predictor.compute_activations(recording)
        pairs = [(reference, predictor.decode_events(activations, threshold)) for threshold in THRESHOLDS]
        return compute_metric_counts(pairs, len(cache.classes), "2023")[1]

    counts = np.sum(list(map(count_recording_errors, recordings)), 0)  # (threshold, field, class)
    is_present = counts[0, REFERENCES] > 0
    if not is_present.any():
        raise SeldError(f"There are no reference events in {data}.")
    used_thresholds = np.unique(predictor.ensemble.thresholds).tolist()
    return ThresholdCurve(compute_class_metrics(counts, "2023")["F"][:, is_present], used_thresholds, data)
