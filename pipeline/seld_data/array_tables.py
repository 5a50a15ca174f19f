"""Reads and validates the microphone positions that `audio.array` states. See `seld_data.microphones` for the name."""

import re
from pathlib import Path

import numpy as np

from seld_data.errors import SeldError
from seld_data.geometry import to_vectors
from seld_data.microphones import get_capsule_positions
from seld_data.storage.tables import Row, normalize_name, parse_number, read_table

MAX_MICROPHONES = 32
_MAX_SPACING, _MIN_SPACING = 0.45, 0.002  # metres. Sound crosses the first within the 32 lags of `gcc`
_POSITIONS = re.compile(r"\S+ \S+ \S+( / \S+ \S+ \S+)+")
_UNIT_SCALES = {"": 1.0, "m": 1.0, "cm": 0.01, "mm": 0.001, "deg": 1.0, "rad": 180 / np.pi}  # to metres and degrees
_LENGTH_UNIT, _ANGLE_UNIT = "([cm]?m)?", "(?:(deg|rad)(?:rees|ians)?)?"
_COORDINATES = {
    **{axis: axis + _LENGTH_UNIT for axis in "xyz"},
    "radius": "(?:r|radius|distance)" + _LENGTH_UNIT,
    "azimuth": "(?:az|azi|azimuth)" + _ANGLE_UNIT,
    "elevation": "(?:el|ele|elev|elevation)" + _ANGLE_UNIT,
    "colatitude": "(?:colatitude|zenith)" + _ANGLE_UNIT,
}
_COLUMNS_ADVICE = "x, y and z or, with a header, radius, azimuth, and elevation or colatitude"


def parse_array_specification(specification: str, base_directory: Path, origin: object) -> str:
    """The array's name, from the value of `audio.array`: positions, or a table's path relative to `base_directory`."""
    if specification in ("mic", "stereo"):
        return specification
    try:
        points = get_capsule_positions(specification) if _POSITIONS.fullmatch(specification) else None
    except ValueError:
        points = None
    if points is None:
        origin = base_directory / Path(specification).expanduser()
        points = _read_microphone_positions(origin)
    if not 2 <= len(points) <= MAX_MICROPHONES or not np.isfinite(points).all():
        raise SeldError(f"{origin} must give a finite position for each of 2 to {MAX_MICROPHONES} microphones.")
    spacings = np.linalg.norm(points[:, None] - points, axis=2)[np.triu_indices(len(points), 1)]
    if spacings.max() > _MAX_SPACING or spacings.min() < _MIN_SPACING:
        raise SeldError(
            f"In {origin}, the microphones are {spacings.min():g} to {spacings.max():g} m apart, and must be "
            f"{_MIN_SPACING} to {_MAX_SPACING} m. For another unit than metres, use a header such as x_cm or radius_cm."
        )
    if _POSITIONS.fullmatch(specification):
        return specification
    return " / ".join(" ".join(f"{value:g}" for value in point) for point in (points - points.mean(0)).round(5) + 0.0)


def _read_microphone_positions(path: Path) -> np.ndarray:
    """One row for each channel, in order. Without a header, the columns are x, y and z in metres."""
    columns: dict[str, tuple[int, str]] = {}  # the index and the unit of each coordinate
    points: list[list[float]] = []
    for row in read_table(path, 2):
        numbers = [parse_number(cell) for cell in row.cells]
        if header := _parse_coordinate_header(row, path):
            columns = header
        elif points or sum(number is not None for number in numbers) >= 2:  # what comes before is a title
            columns = columns or ({axis: (index, "") for index, axis in enumerate("xyz")} if len(numbers) == 3 else {})
            values = [numbers[index] if index < len(numbers) else None for index, _ in columns.values()]
            if not values or None in values:
                raise SeldError(f"{path}, line {row.line}: expected the numbers {_COLUMNS_ADVICE}.")
            points.append(values)  # type: ignore[arg-type]
    table = np.array(points, float).reshape(len(points), len(columns))
    scaled = {name: table[:, i] * _UNIT_SCALES[unit] for i, (name, (_, unit)) in enumerate(columns.items())}
    if "radius" not in scaled:
        return np.column_stack([scaled.get(axis, np.zeros(len(points))) for axis in "xyz"])
    angles = np.array([scaled[name] for name, (_, unit) in columns.items() if name != "radius" and not unit])
    if angles.any() and np.abs(angles).max() < 6.3:
        raise SeldError(f"The angles in {path} may be radians. Name their unit, as in azimuth_rad or azimuth_deg.")
    elevation = 90 - scaled["colatitude"] if "colatitude" in scaled else scaled.get("elevation", np.zeros(len(points)))
    if (np.abs(elevation) > 90.1).any() or (scaled["radius"] < 0).any():
        raise SeldError(f"{path} needs radii from 0, and elevations from -90 to 90 or colatitudes from 0 to 180.")
    return scaled["radius"][:, None] * to_vectors(scaled["azimuth"], elevation)


def _parse_coordinate_header(row: Row, path: Path) -> dict[str, tuple[int, str]]:
    """Map each coordinate to its index and unit, or return {} if the row is not a header. x, y and z take priority."""
    names = [normalize_name(cell) for cell in row.cells]
    columns = {
        coordinate: (index, match[1] or "")
        for index, name in enumerate(names)
        for coordinate, pattern in _COORDINATES.items()
        if (match := re.fullmatch(pattern, name))
    }
    if len(cartesian := {axis: columns[axis] for axis in "xyz" if axis in columns}) >= 2:
        return cartesian
    has_ambiguous_angle = any(name.startswith(("theta", "phi", "θ", "φ")) for name in names)
    if len(columns) < 2 and not (columns and has_ambiguous_angle):
        return {}
    # Only a table with no other column describes a horizontal array: an unknown one may be the second angle.
    has_elevation = bool(columns.keys() & {"elevation", "colatitude"}) or len(columns) == len(names)
    if not {"radius", "azimuth"} <= columns.keys() or not has_elevation:
        raise SeldError(f"{path}, line {row.line}: expected the columns {_COLUMNS_ADVICE}.")
    return columns
