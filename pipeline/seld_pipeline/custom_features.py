"""Calls a custom `Feature.compute`, and validates its result before it is cached."""

import inspect
import traceback

import numpy as np

from seld_data.errors import SeldError
from seld_data.features import Feature


def run_custom_compute(feature: Feature, data: np.ndarray, shape: tuple[int, ...], spare_rows: int = 0) -> np.ndarray:
    """`feature.compute(data)`, which must have this shape. Up to `spare_rows` further rows are dropped."""
    try:
        rows = np.asarray(feature.compute(data))
    except SeldError as error:
        raise SeldError(f"The feature {feature.name} failed: {error}") from error
    except Exception as error:  # the user's code may raise anything
        frames, file = traceback.extract_tb(error.__traceback__), inspect.getsourcefile(type(feature))
        user_frame = next((frame for frame in reversed(frames) if frame.filename == file), None)
        location = f" in {user_frame.filename}, line {user_frame.lineno}" if user_frame else ""
        raise SeldError(f"The feature {feature.name} raised {type(error).__name__}{location}: {error}") from error
    if rows.dtype.kind not in "fiub":
        raise SeldError(f"{feature.name}.compute must return an array of real numbers, and returned {rows.dtype}.")
    if rows.ndim != len(shape) or rows.shape[1:] != shape[1:] or not 0 <= len(rows) - shape[0] <= spare_rows:
        raise SeldError(
            f"{feature.name}.compute returned the shape {rows.shape} for an input of {data.shape}, and {shape} is "
            f"needed: one row for each {'hop' if feature.source == 'audio' else 'picture'}, then the class's `shape`."
        )
    return rows[: shape[0]]


def cast_finite_rows(name: str, rows: np.ndarray, dtype: str) -> np.ndarray:
    """A copy of `rows` as `dtype`. Raises SeldError for a value that is not finite, before or after the cast."""
    if not np.isfinite(rows).all():
        raise SeldError(
            f"The feature {name} gave NaN or infinity. Guard logarithms and divisions against silence, which also "
            "pads the ends of every recording."
        )
    with np.errstate(over="ignore"):
        stored = rows.astype(dtype, order="C")
    if not np.isfinite(stored).all():
        advice = 'Scale the values down, or set dtype = "float32".' if dtype == "float16" else "Scale the values down."
        raise SeldError(f"The feature {name} gave {np.abs(rows).max():.3g}, which overflows {dtype}. {advice}")
    return stored
