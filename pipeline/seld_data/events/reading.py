"""Reads label and prediction files, which list either frames or events with a start and an end.

`parsing` turns text into numbers, this module resolves the columns and the distance unit, and `conversion` validates
the rows and builds `Events`.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from seld_data.corpus.classes import STARSS_CLASSES
from seld_data.events.columns import (
    DISTANCES,
    infer_label_columns,
    infer_prediction_columns,
    rename_column,
    validate_direction_columns,
)
from seld_data.events.conversion import convert_tables
from seld_data.events.distances import (
    AMBIGUOUS_UNIT,
    UNITS,
    infer_m_or_cm,
    require_distance_unit,
    validate_distance_unit,
)
from seld_data.events.parsing import ParsedTable, TableParser
from seld_data.events.table import Events
from seld_data.settings import validate_values


def read_labels(
    path: Path | str,
    classes: Sequence[str] = STARSS_CLASSES,
    columns: str = "",
    option: str = "",
    *,
    distance_unit: str = "",
    frame_ms: float = 100.0,
    recording: str = "",
    stereo: bool = False,
    directions: bool = True,
) -> Events:
    """Read the reference labels of one recording.

    Args:
        path: A DCASE label file, or a table with a header.
        classes: The names of the classes, in the order of their indices.
        columns: The names of the file's columns, separated by commas, overriding its header or the default form.
        option: Ignored.
        distance_unit: "m" or "cm", for distances whose column names no unit. If it is empty, the values must allow
            only one unit. If it is given, x, y and z that are not unit vectors are read as positions in that unit.
        frame_ms: The length of the file's frames in milliseconds.
        recording: The recording whose rows to read, if the file has a column of file names. Defaults to its stem.
        stereo: Whether the elevation may be omitted. It is then 0.
        directions: If False, rows need no direction, as in Audacity's labels. Missing angles are then NaN, and in
            a list with no source column, each event's source is its index in the file, from 0.

    Returns:
        One row per source and 100 ms frame, in degrees and metres. An unknown distance is NaN.
    """
    parser = TableParser(classes, columns, directions)
    return read_label_batch(parser, [(Path(path), recording)], distance_unit, frame_ms, stereo)[0]


def read_label_batch(
    parser: TableParser, files: Iterable[tuple[Path, str]], distance_unit: str, frame_ms: float, stereo: bool
) -> list[Events]:
    """`read_labels` for each (path, recording) of `files`. Short files are converted faster together."""
    tables = [_parse_label_file(parser, path, recording, stereo) for path, recording in files]
    for table in tables:
        _resolve_distance_unit(table, distance_unit)
    return convert_tables(tables, len(parser.classes), frame_ms, are_labels=True, directions=parser.directions)


def infer_distance_unit(
    path: Path | str, classes: Sequence[str] = STARSS_CLASSES, columns: str = "", *, recording: str = ""
) -> str:
    """Infer the distance unit of a label file, as in `infer_m_or_cm`. It is "" if the column's name has the unit."""
    return _infer_table_unit(_parse_label_file(TableParser(classes, columns, False), Path(path), recording, True))


def read_label_files(
    paths: Sequence[Path],
    classes: Sequence[str],
    columns: str = "",
    *,
    distance_unit: str = "",
    frame_ms: float = 100.0,
    stereo: bool = False,
) -> list[Events]:
    """`read_labels` for many files, each named after its recording.

    A file whose distance unit is ambiguous takes the unit on which the other files in its directory agree.
    """
    parser = TableParser(classes, columns)
    tables = [_parse_label_file(parser, path, path.stem, stereo) for path in paths]
    units = [_infer_table_unit(table) for table in tables]
    units_by_directory = defaultdict(set)
    for table, unit in zip(tables, units, strict=True):
        if unit in UNITS:
            units_by_directory[table.path.parent].add(unit)
    for table, unit in zip(tables, units, strict=True):
        sibling_units = units_by_directory[table.path.parent] if unit == AMBIGUOUS_UNIT else set()
        _resolve_distance_unit(table, distance_unit or (min(sibling_units) if len(sibling_units) == 1 else ""))
    return convert_tables(tables, len(classes), frame_ms, are_labels=True)


def read_predictions(
    paths: Sequence[Path | str],
    classes: Sequence[str] = STARSS_CLASSES,
    columns: str = "",
    *,
    distance_unit: str = "",
    frame_ms: float = 100.0,
    stereo: bool = False,
) -> list[Events]:
    """Read one system's prediction files, each named after its recording. The arguments are as in `read_labels`.

    The form and the unit are inferred from all files together. An elevation slightly past 90 degrees is reflected
    over the pole.
    """
    parser = TableParser(classes, columns)
    tables = [parser.parse_file(path, path.stem) for path in map(Path, paths)]
    tables_by_layout = defaultdict(list)
    for table in tables:
        if len(table.values):
            tables_by_layout[table.columns, table.values.shape[1]].append(table)
    while tables_by_layout:
        _resolve_prediction_columns(tables_by_layout.popitem()[1], distance_unit, stereo)
    return convert_tables(tables, len(classes), frame_ms, are_labels=False)


def _parse_label_file(parser: TableParser, path: Path, recording: str, stereo: bool) -> ParsedTable:
    table = parser.parse_file(path, recording)
    if table.columns is None and len(table.values):
        table.columns = infer_label_columns(table.values, path)
    if table.columns and parser.directions:
        validate_direction_columns(table.columns, path, stereo)
    return table


def _infer_table_unit(table: ParsedTable) -> str:
    return infer_m_or_cm(table.get_column("distance"), table.has_header) if "distance" in (table.columns or ()) else ""


def _compute_position_norms(table: ParsedTable) -> np.ndarray | None:
    """Return the norms of (x, y, z) if there is no distance column and they are not unit vectors."""
    names = {*(table.columns or ())}
    if not {*"xyz"} <= names or names.intersection(DISTANCES):
        return None
    lengths = np.linalg.norm([table.get_column(axis) for axis in "xyz"], axis=0)
    return None if np.allclose(lengths, 1, atol=0.02) else lengths


def _resolve_distance_unit(table: ParsedTable, declared_unit: str, validate: bool = True) -> None:
    """Append the unit to the name of the table's distance column. With `validate`, reject an implausible unit."""
    if declared_unit:
        validate_values({"distance_unit": declared_unit}, {"distance_unit": UNITS})
    columns = table.columns or ()
    if declared_unit and (lengths := _compute_position_norms(table)) is not None:
        table.values, table.columns = np.column_stack([table.values, lengths]), (columns := (*columns, "distance"))
    if name := next((name for name in reversed(DISTANCES) if name in columns), ""):
        column_unit = name.partition("_")[2]
        if declared_unit and "onscreen" in columns:  # the 2025 header means centimetres only by convention
            column_unit = ""
        distances = table.get_column(name)
        unit = column_unit or declared_unit or require_distance_unit(distances, table.path, table.has_header)
        is_declared_twice = table.has_header and column_unit and column_unit == declared_unit
        if validate and not is_declared_twice:
            validate_distance_unit(distances, unit, table.path)
        table.columns = rename_column(columns, name, f"distance_{unit}")


def _resolve_prediction_columns(tables: list[ParsedTable], declared_unit: str, stereo: bool) -> None:
    """Resolve the columns and the unit of files with the same header or column count, from all their rows."""
    first = tables[0]
    origin = first.path if len(tables) == 1 else Path(f"The set of {first.path} and {len(tables) - 1} more")
    values = np.concatenate([table.values for table in tables])
    combined = ParsedTable(origin, values, (), first.columns, first.has_header)
    if first.columns is None:
        combined.columns = infer_prediction_columns(combined.values, origin)
        if "x" in combined.columns:  # the norm of a baseline's vector is its activity, not a distance
            declared_unit = ""
    elif (lengths := _compute_position_norms(combined)) is not None and not declared_unit and np.median(lengths) > 2:
        declared_unit = infer_m_or_cm(lengths).strip(AMBIGUOUS_UNIT)  # too large for activities, so they are positions
    columns = combined.columns or ()
    validate_direction_columns(columns, origin, stereo)
    # The baselines' forms fix the unit, and an inaccurate system may predict any distance in it.
    is_2025 = {"onscreen", "distance_cm"} <= {*columns} and not (combined.get_column("distance_cm") % 1).any()
    _resolve_distance_unit(combined, declared_unit, validate=not (is_2025 or {"x", "distance_m"} <= {*columns}))
    start = 0
    for table in tables:
        table.values, table.columns = combined.values[start : start + len(table.values)], combined.columns
        start += len(table.values)
