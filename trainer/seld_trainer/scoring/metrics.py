"""The metrics, computed from counts. Leading axes are preserved, so one call covers every subset of a jackknife."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from seld_trainer.scoring.counts import (
    ANGLE,
    DISTANCE,
    ERRORS,
    FAR,
    HITS,
    MISSED,
    ONSCREEN,
    ONSCREEN_HITS,
    REFERENCES,
    RELATIVE,
    SURPLUS,
    WITH_DISTANCE,
)

Metrics = dict[str, np.ndarray]


def _divide_or_default(numerator: np.ndarray, denominator: np.ndarray, default: float) -> np.ndarray:
    # Counts are multiples of 0.5, so 0.25 separates them from rounding error.
    return np.divide(numerator, denominator, out=np.full(np.shape(denominator), default), where=denominator > 0.25)


def _average_ignoring_nan(values: np.ndarray, axis: int) -> np.ndarray:
    return _divide_or_default(np.nansum(values, axis), (~np.isnan(values)).sum(axis), np.nan)


def compute_class_metrics(counts: np.ndarray, year: str) -> Metrics:
    """From (..., field, class) counts to (..., class) metrics. ER is pooled over classes, as in the official scorer."""
    fields = np.moveaxis(counts, -2, 0)
    matched = fields[HITS] + fields[FAR]
    errors, references = (fields[field].sum(-1, keepdims=True) for field in (ERRORS, REFERENCES))
    er = np.broadcast_to(errors / np.maximum(references, 1), matched.shape)
    f_denominator = matched + (fields[SURPLUS] + fields[MISSED]) / 2
    f = _divide_or_default(fields[HITS], f_denominator, 0.0)
    lr = _divide_or_default(matched, matched + fields[MISSED], 0.0)
    if year == "2023":
        le = _divide_or_default(fields[ANGLE], matched, 180.0)
        return {"ER": er, "F": f, "LE": le, "LR": lr, "SELD": (er + 1 - f + le / 180 + 1 - lr) / 4}
    doae = _divide_or_default(fields[ANGLE], matched, np.nan)
    error_m, rde = (_divide_or_default(fields[field], fields[WITH_DISTANCE], np.nan) for field in (DISTANCE, RELATIVE))
    seld = _average_ignoring_nan(np.stack([1 - f, doae / 180, rde]), 0)
    metrics = {"ER": er, "F": f, "DOAE": doae, "distance_error_m": error_m, "RDE": rde, "LR": lr, "SELD": seld}
    if len(fields) > ONSCREEN:
        metrics["onscreen"] = _divide_or_default(fields[ONSCREEN], matched, np.nan)
        metrics["F_onscreen"] = _divide_or_default(fields[ONSCREEN_HITS], f_denominator, 0.0)
    return metrics


def compute_average_metrics(counts: np.ndarray, year: str, average: str = "macro") -> Metrics:
    """From (..., field, class) counts to metrics of shape (...).

    "macro" is the mean over all classes, and "micro" pools their counts. "present" is the mean over the classes that
    have reference events; false positives of the others then count only in ER. "per_class" keeps the class axis.
    """
    metrics = compute_class_metrics(counts.sum(-1, keepdims=True) if average == "micro" else counts, year)
    if average == "per_class":
        return metrics
    if average == "present":
        absent = (counts[..., REFERENCES, :] == 0) & counts[..., REFERENCES, :].any(-1, keepdims=True)
        metrics = {name: np.where(absent, np.nan, values) for name, values in metrics.items()}
    return {name: _average_ignoring_nan(values, -1) for name, values in metrics.items()}


def to_json_values(metrics: Mapping[str, ArrayLike]) -> dict[str, Any]:
    """The metrics as numbers and lists, with None for a value that is undefined."""
    return {name: np.where(np.isnan(value), None, value).tolist() for name, value in metrics.items()}  # type: ignore[call-overload]
