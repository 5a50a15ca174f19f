"""Argument types, defaults and conversions that the API's functions share."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

StrPath = str | os.PathLike[str]  # a `Run` and a `Cache` are path-like too
StrPaths = StrPath | Sequence[StrPath]
Classes = str | int | Sequence[str] | None  # a count, names in a list or separated by commas, or a file of names

DEFAULT_CACHE = "features_cache"
STORES = ("zarr", "hdf5")
METRICS_YEARS = ("2023", "2024", "2025")
AVERAGES = ("macro", "micro")


class TableOptions(TypedDict, total=False):
    """How to read label and prediction files. `score` documents each key."""

    classes: Classes
    ref_columns: str
    pred_columns: str
    ref_frame_ms: float | None
    pred_frame_ms: float | None


def to_paths(paths: StrPaths) -> list[Path]:
    """One path or several, as a list."""
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]


def to_optional_path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path)


def parse_class_list(classes: Classes) -> tuple[str, ...] | None:
    from seld_data.corpus.classes import parse_classes, validate_class_names

    if classes is None:
        return None
    return parse_classes(str(classes)) if isinstance(classes, str | int) else validate_class_names(classes, "classes")


def to_name_list(names: Sequence[str]) -> list[str]:
    """One name or several, as a list."""
    return [names] if isinstance(names, str) else list(names)
