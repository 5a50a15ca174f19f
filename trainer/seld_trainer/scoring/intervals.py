"""95% intervals from a jackknife, which recomputes a metric with each recording left out in turn.

Throughout, `overall` is a metric over all recordings, of any shape, and `left_out` has one more leading axis for the
recording that was left out.
"""

import numpy as np
from scipy.special import stdtrit

MIN_RECORDINGS = 3  # required for an interval
TOLERANCE = 1e-9
_MAXIMA = {"F": 1, "LR": 1, "onscreen": 1, "F_onscreen": 1, "LE": 180, "DOAE": 180}  # no metric is below 0


def get_metric_maximum(metric: str) -> float:
    return _MAXIMA.get(metric, np.inf)


def estimate_jackknife_bias_and_variance(overall: np.ndarray, left_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    n = len(left_out)
    return (n - 1) * (left_out.mean(0) - overall), (n - 1) * left_out.var(0)


def compute_jackknife_interval(overall: np.ndarray, left_out: np.ndarray) -> np.ndarray:
    """The (..., 2) interval of the official scorers: corrected for bias, with Student's t. NaN for one recording."""
    bias, variance = estimate_jackknife_bias_and_variance(overall, left_out)
    half_width = stdtrit(len(left_out) - 1, 0.975) * np.sqrt(variance)
    return np.stack([overall - bias - half_width, overall - bias + half_width], -1)


def clip_confidence_interval(
    metric: str, overall: np.ndarray, official: np.ndarray, recording_count: np.ndarray | int
) -> np.ndarray:
    """Clip the `official` interval to the metric's range, or return NaN where it is unreliable.

    It is unreliable if it is based on too few `recording_count`, excludes the estimate, or covers the whole range. That
    happens when one recording contains all matches of a class, so that the metric is discontinuous without it.
    """
    low, high = np.moveaxis(official, -1, 0)
    contains_estimate = (low <= overall + TOLERANCE) & (overall - TOLERANCE <= high)
    is_informative = (low > 0) | (high < get_metric_maximum(metric))
    clipped = np.stack([np.minimum(low, overall), np.maximum(high, overall)], -1).clip(0, get_metric_maximum(metric))
    is_reliable = contains_estimate & is_informative & (np.asarray(recording_count) >= MIN_RECORDINGS)
    return np.where(is_reliable[..., None], clipped, np.nan)
