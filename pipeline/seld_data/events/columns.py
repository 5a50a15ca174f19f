"""Identifies the columns of a label or prediction file, from a header or from their values."""

from collections.abc import Sequence

import numpy as np

from seld_data.errors import SeldError
from seld_data.events.distances import require_distance_unit
from seld_data.events.table import FORMS
from seld_data.label_tables import Columns, has_time_columns, parse_column_names
from seld_data.storage.tables import normalize_name

DISTANCES = ("distance", "distance_m", "distance_cm")
MAX_ELEVATION = 110  # some systems predict a little past the pole
COLUMNS_ADVICE = """name the columns in a header row, or with `columns = "NAMES"` in the directory's seldkit.toml"""
_MAX_VECTOR_COMPONENT = 10
_LABELS_WITH_DISTANCE = (*FORMS["labels-2022"], "distance")  # STARSS23 has centimetres there, SpatialScaper metres
_PREDICTION_FORMS = {
    4: [FORMS["2023"]],
    5: [FORMS["2024"], FORMS["labels-2022"]],
    6: [FORMS["baseline-2022"], _LABELS_WITH_DISTANCE],
    7: [FORMS["baseline-2024"]],
}


def parse_header(header: Sequence[str], origin: object) -> Columns:
    """Parse a header that must include the time and the class. `origin` prefixes error messages."""
    columns = parse_column_names(header)
    has_time = has_time_columns(columns)
    if not has_time or "class" not in columns:
        missing = "class" if has_time else "frame, or start and end"
        raise SeldError(f"{origin}: the columns {', '.join(header)} lack {missing}. Rename or add the column.")
    for cell, name in zip(header, columns, strict=True):
        if name and columns.count(name) > 1:
            raise SeldError(f"{origin}: more than one column holds the {name}. Keep one.")
        if not name and normalize_name(cell).startswith("dist"):
            raise SeldError(f"{origin}: the unit of {cell!r} is unknown. Use distance_m or distance_cm.")
    if "onscreen" in columns:  # the 2025 task's header, whose distances are in centimetres
        return rename_column(columns, "distance", "distance_cm")
    return columns


def rename_column(columns: Columns, old: str, new: str) -> Columns:
    return tuple(new if name == old else name for name in columns)


def validate_direction_columns(columns: Columns, origin: object, stereo: bool) -> None:
    """Raise SeldError if the columns define no direction. Stereo and the 2025 form need only the azimuth."""
    names = {*columns}
    angles = {"azimuth"} if stereo or "onscreen" in names else {"azimuth", "elevation"}
    if angles <= names or {*"xyz"} <= names:
        return
    if not names & {"azimuth", "elevation", *"xyz"}:
        raise SeldError(
            f"{origin} has times and classes, but no directions. Add azimuth and elevation, or estimate them "
            'from the audio with `seldkit.locate("SOURCE", out="DIR")`.'
        )
    missing = sorted((angles if names & angles else {*"xyz"} if names & {*"xyz"} else angles) - names)
    raise SeldError(
        f"{origin}: the columns {', '.join(filter(None, columns))} lack {' and '.join(missing)}. "
        "Rename or add the column."
    )


def infer_distance_column_unit(columns: Columns, values: np.ndarray, origin: object) -> Columns:
    """Append the unit, inferred from the (rows, columns) `values`, to the name of a "distance" column."""
    if "distance" not in columns:
        return columns
    unit = require_distance_unit(values[:, columns.index("distance")], origin)
    return rename_column(columns, "distance", f"distance_{unit}")


def _validate_column_count(values: np.ndarray, origin: object) -> None:
    if values.shape[1] not in _PREDICTION_FORMS:
        raise SeldError(f"{origin} has {values.shape[1]} columns; DCASE files have 4 to 7, so {COLUMNS_ADVICE}.")


def infer_label_columns(values: np.ndarray, origin: object) -> Columns:
    """Infer the columns of a headerless label file from its (rows, columns) values."""
    _validate_column_count(values, origin)
    column_count = values.shape[1]
    if column_count == 7 or (column_count == 6 and _has_unit_vectors(values[:, 3:])):
        raise SeldError(
            f"{origin} has the columns of a system's output (frame, class, track, x, y, z), so it is not read as "
            f"labels. Move it or, if it does contain labels, {COLUMNS_ADVICE}."
        )
    form = {4: FORMS["2023"], 5: FORMS["labels-2022"], 6: _LABELS_WITH_DISTANCE}[column_count]
    if reason := _describe_column_mismatch(form, values):
        raise SeldError(
            f"{origin} is in no known form: as {','.join(form)}, {reason}. Correct it, or {COLUMNS_ADVICE}."
        )
    return form


def _has_unit_vectors(values: np.ndarray) -> bool:
    """Whether (rows, 3) values are x, y and z of about unit length, and not azimuth, elevation and distance."""
    max_magnitude, angles = np.abs(values).max(), values[:, :2]
    return bool(max_magnitude <= 2 and angles.any() and (max_magnitude <= 1 or (angles % 1).any()))


def _describe_column_mismatch(columns: Columns, values: np.ndarray) -> str:
    """Return the reason why `values` cannot be these columns, or "" if they can."""
    column = dict(zip(columns, values.T, strict=True))
    distance = column.get("distance", column.get("distance_cm"))
    if "source" in column and ((column["source"] % 1 != 0) | (column["source"] < -1)).any():
        return "the source ids would not be integers of at least -1"
    # A single wrong elevation is more likely a mistake than a sign of another form.
    if "elevation" in column and (np.abs(column["elevation"]) > MAX_ELEVATION).sum() >= min(2, len(values)):
        return "the elevations would be outside -90 to 90"
    if "x" in column and np.abs(values[:, 3:6]).max() >= _MAX_VECTOR_COMPONENT:
        return "the vectors would be far from unit length"
    if distance is not None and distance.min() < 0:
        return "a distance would be negative"
    if "distance_cm" in column and 0 < column["distance_cm"].max() < 10:
        return "the distances look like metres, not centimetres"
    return ""


def infer_prediction_columns(values: np.ndarray, origin: object) -> Columns:
    """Infer the only DCASE form that fits the (rows, columns) values of headerless predictions."""
    _validate_column_count(values, origin)
    mismatches = {form: _describe_column_mismatch(form, values) for form in _PREDICTION_FORMS[values.shape[1]]}
    possible = [form for form, reason in mismatches.items() if not reason]
    if len(possible) == 2 and values.shape[1] == 6 and values[:, 5].any():
        return FORMS["baseline-2022"]  # angles would not all be under 10 degrees
    if len(possible) == 2 and values.shape[1] == 5 and np.abs(values[:, 4]).max() <= 90:
        fourth = np.abs(values[:, 3])
        if fourth.max() > MAX_ELEVATION or (fourth > 90).sum() >= min(2, len(values)):
            return FORMS["labels-2022"]  # the fourth column is an azimuth
    if len(possible) == 1:
        return possible[0]
    if possible:
        choices = " or ".join(f'`pred_columns="{",".join(form)}"`' for form in possible)
        raise SeldError(f"{origin}: the {values.shape[1]} columns can be read in two ways. Pass {choices}.")
    reasons = "; ".join(f"as {','.join(form)}, {reason}" for form, reason in mismatches.items())
    raise SeldError(f'{origin} is in no known form: {reasons}. Correct it, or pass `pred_columns="NAMES"`.')
