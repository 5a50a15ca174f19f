"""Infers whether a column of distances is in metres ("m") or centimetres ("cm").

A unit is excluded if it would put the median source nearer than 10 cm, or at 30 m or more.
"""

import numpy as np

from seld_data.errors import SeldError

UNITS = {"m": "metres", "cm": "centimetres"}
AMBIGUOUS_UNIT = "?"
_MIN_MEDIAN_CM = 10
_MAX_MEDIAN_M = 30
_MAX_HEADER_M = 15  # a column named "distance" in a header is in metres if no value exceeds this


def _list_plausible_distance_units(ascending: np.ndarray) -> list[str]:
    median = (ascending[len(ascending) // 2] + ascending[(len(ascending) - 1) // 2]) / 2
    is_plausible = {"m": median < _MAX_MEDIAN_M, "cm": median >= _MIN_MEDIAN_CM or ascending[-1] >= 100}
    return [unit for unit in UNITS if is_plausible[unit]]


def infer_m_or_cm(distances: np.ndarray, has_header: bool = True) -> str:
    """Return the only plausible unit, `AMBIGUOUS_UNIT` if both are plausible, or "" if no distance is positive."""
    positive = np.sort(distances[distances > 0])
    if not len(positive):
        return ""
    units = ["m"] if has_header and positive[-1] <= _MAX_HEADER_M else _list_plausible_distance_units(positive)
    return units[0] if len(units) == 1 else AMBIGUOUS_UNIT


def require_distance_unit(distances: np.ndarray, origin: object, has_header: bool = True) -> str:
    """Like `infer_m_or_cm`, but raise SeldError if the unit is ambiguous."""
    unit = infer_m_or_cm(distances, has_header) or "m"
    if unit == AMBIGUOUS_UNIT:
        raise SeldError(
            f"{origin}: the distances could be metres or centimetres. Name the column distance_m or distance_cm, or "
            """put the line `distance_unit = "m"` or `distance_unit = "cm"` in the directory's seldkit.toml."""
        )
    return unit


def validate_distance_unit(distances: np.ndarray, unit: str, origin: object) -> None:
    """Raise SeldError if the distances are implausible in `unit`."""
    positive = np.sort(distances[distances > 0])
    if len(positive) and unit not in (plausible := _list_plausible_distance_units(positive)):
        raise SeldError(
            f"{origin}: a median distance of {np.median(positive):g} {unit} is implausible; the distances look like "
            f'{UNITS[plausible[0]]}. Name the column `distance`, and put `distance_unit = "{plausible[0]}"` in the '
            f"seldkit.toml of this source. If they are {UNITS[unit]}, add a header with distance_{unit}, and also "
            f'put `distance_unit = "{unit}"` in that seldkit.toml.'
        )
