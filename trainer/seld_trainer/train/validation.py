"""Scores on the validation recordings, and per-class thresholds tuned on them."""

import threading
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from seld_data.cache import Cache
from seld_data.errors import StoppedError
from seld_trainer.data.cache_source import open_cache_source
from seld_trainer.inference.concurrency import map_concurrently
from seld_trainer.inference.windows import FeatureSource, predict_activations
from seld_trainer.models.seld_model import SeldModel
from seld_trainer.scoring.counts import REFERENCES
from seld_trainer.scoring.metrics import compute_class_metrics
from seld_trainer.scoring.scores import Scores

_THRESHOLD_GRID = np.arange(0.2, 0.75, 0.1)
_PRIOR_SECONDS = 50  # the duration of a class at which its best threshold and the common one have equal weight


class _StoppableSource:
    def __init__(self, source: FeatureSource, stop: threading.Event) -> None:
        self._source, self._stop, self.label_frame_count = source, stop, source.label_frame_count

    def read_window(self, start_frame: int, frame_count: int) -> dict[str, Tensor]:
        if self._stop.is_set():
            raise StoppedError("The validation was stopped.")
        return self._source.read_window(start_frame, frame_count)


class Validation:
    """Computes the activations of the recordings once, so that they can be scored at any threshold.

    The constructor raises StoppedError as soon as `stop` is set, because torchrun kills a worker 30 s after a signal.
    """

    def __init__(self, model: SeldModel, cache: Cache, recordings: Sequence[str], stop: threading.Event) -> None:
        self._classes, self._decode = model.config.classes, model.output_format.decode
        self._references = {recording: cache.labels(recording) for recording in recordings}
        sources = [_StoppableSource(open_cache_source(cache, name, model.layout), stop) for name in recordings]
        predict = partial(predict_activations, model.eval(), rotations=1)
        self._activations = dict(
            zip(recordings, map_concurrently(predict, sources, len(sources), [model]), strict=True)
        )

    def compute_scores(self, threshold: ArrayLike) -> Scores:
        predictions = {name: self._decode(values, threshold)[0] for name, values in self._activations.items()}
        return Scores(self._references, predictions, self._classes, {})

    def find_best_thresholds(self, default: float) -> np.ndarray:
        """Return each class's threshold with the best F, shrunk towards the best common threshold for rare classes."""
        counts = np.array([self.compute_scores(threshold).counts["whole"].sum(0) for threshold in _THRESHOLD_GRID])
        f_scores, seconds = compute_class_metrics(counts, "2023")["F"], counts[0, REFERENCES]
        if not f_scores.any():  # no threshold gives a detection, so none is better than the default
            return np.full(len(seconds), default)
        common = _THRESHOLD_GRID[f_scores[:, seconds > 0].sum(1).argmax()]
        per_class = np.where(f_scores.any(0), _THRESHOLD_GRID[f_scores.argmax(0)], common)
        return common + (per_class - common) * seconds / (seconds + _PRIOR_SECONDS)
