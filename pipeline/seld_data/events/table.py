"""Sound events: one row per active source per 100 ms frame.

Angles are in degrees, with the azimuth growing to the left and the elevation upwards. Distances are in metres.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from seld_data.display import Table, TableDisplayMixin
from seld_data.errors import SeldError
from seld_data.geometry import to_vectors
from seld_data.settings import validate_values
from seld_data.storage.files import write_text

# The columns that each year's tools read. Bare years are the submission formats.
_SUBMISSION = ("frame", "class", "azimuth", "elevation")
_BASELINE = ("frame", "class", "source", "x", "y", "z")
_LABELS = ("frame", "class", "source", "azimuth", "elevation")
_STEREO = ("frame", "class", "source", "azimuth", "distance_cm", "onscreen")
FORMS = {
    **dict.fromkeys(("2020", "2021", "2022", "2023"), _SUBMISSION),
    "2024": (*_SUBMISSION, "distance_cm"),
    "2025": _STEREO,
    "baseline-2022": _BASELINE,
    "baseline-2024": (*_BASELINE, "distance_m"),
    "labels-2022": _LABELS,
    "labels-2024": (*_LABELS, "distance_cm"),
    "labels-2025": _STEREO,
}
_STEREO_HEADER = "frame,class,source,azimuth,distance,onscreen\n"  # only the 2025 forms have a header
_MAX_DISPLAY_ROWS = 20


def fold_azimuth_to_front(azimuth: np.ndarray) -> np.ndarray:
    """Mirror azimuths into -90 to 90 degrees, since stereo cannot distinguish front from back."""
    azimuth = (azimuth + 180) % 360 - 180
    return np.where(np.abs(azimuth) > 90, np.copysign(180, azimuth) - azimuth, azimuth)


@dataclass(frozen=True, repr=False)
class Events(TableDisplayMixin):
    """The labels or predictions of one recording.

    Attributes:
        table: (rows, 6), with the columns frame, class, source, azimuth, elevation and distance. An unknown
            distance is NaN. Stereo labels, which have no elevation, have 0 in its place.
        onscreen: (rows,), 1 where the source is in the camera's view and otherwise 0. None if that is not known.
    """

    table: np.ndarray
    onscreen: np.ndarray | None = None

    @staticmethod
    def of(*columns: np.ndarray, onscreen: np.ndarray | None = None) -> "Events":
        """Create events from the six `columns` of `table` and, optionally, the `onscreen` flags, each (rows,).

        Rows are sorted by frame, then class. Otherwise they keep their order, on which the metrics depend.
        """
        table = np.column_stack(columns).astype(np.float64, copy=False)
        key = table[:, 0] * (table[:, 1].max(initial=0) + 1) + table[:, 1]
        return Events(table, onscreen)[np.argsort(key, kind="stable")]

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: np.ndarray | slice) -> "Events":
        return Events(self.table[rows], None if self.onscreen is None else self.onscreen[rows])

    def map_classes(self, indices: Sequence[int]) -> "Events":
        """Return the events with class `i` replaced by `indices[i]`, without the classes that are mapped to -1."""
        labels = np.asarray(indices)[self.label]
        kept = self[labels >= 0]
        return Events.of(kept.frame, labels[labels >= 0], *kept.table[:, 2:].T, onscreen=kept.onscreen)

    def to_tables(self) -> list[Table]:
        header, values = [*_LABELS, "distance_m"], self.table[:_MAX_DISPLAY_ROWS]
        if self.onscreen is not None:
            header, values = [*header, "onscreen"], np.column_stack([values, self.onscreen[:_MAX_DISPLAY_ROWS]])
        rows = [[f"{value:.10g}".replace("nan", "-") for value in row] for row in values.round(2)]
        notes = [f"The first {len(rows)} of {len(self)} rows."] if len(self) > len(rows) else []
        return [Table([header, *rows], notes)]

    @property
    def frame(self) -> np.ndarray:
        return self.table[:, 0].astype(np.int64)

    @property
    def label(self) -> np.ndarray:
        return self.table[:, 1].astype(np.int64)

    @property
    def azimuth(self) -> np.ndarray:
        return self.table[:, 3]

    @property
    def elevation(self) -> np.ndarray:
        return self.table[:, 4]

    @property
    def distance(self) -> np.ndarray:
        return self.table[:, 5]

    @property
    def vectors(self) -> np.ndarray:
        return to_vectors(self.azimuth, self.elevation)

    @property
    def end(self) -> int:
        """One past the last frame."""
        return int(self.table[-1, 0]) + 1 if len(self.table) else 0

    @property
    def track(self) -> np.ndarray:
        """Each row's index, from 0, among the rows that have the same frame and class."""
        rows = np.arange(len(self))
        first = (np.diff(self.table[:, 0], prepend=-1) != 0) | (np.diff(self.table[:, 1], prepend=-1) != 0)
        return rows - np.maximum.accumulate(np.where(first, rows, 0))

    def group_rows_by_event(self) -> list[np.ndarray]:
        """The row indices of each run of consecutive frames with one class and source, in order of their starts."""
        frame, source = self.frame, self.table[:, 2]
        # Rows of one frame and class may share a source, as STARSS's source 0 does. Their order tells them apart.
        by_source = np.lexsort((source, self.label, frame))
        is_new = np.diff(self.table[by_source, :3], axis=0, prepend=-1).any(1)
        rank = np.empty(len(frame), int)
        rank[by_source] = np.arange(len(frame)) - np.flatnonzero(is_new)[is_new.cumsum() - 1]
        order = np.lexsort((frame, rank, source, self.label))
        keys = np.column_stack([self.label, source, rank])[order]
        is_start = np.diff(keys, axis=0, prepend=-1).any(1) | (np.diff(frame[order], prepend=0) != 1)
        return sorted(np.split(order, np.flatnonzero(is_start))[1:], key=lambda rows: rows[0])


NO_EVENTS = Events(np.empty((0, 6)))


def format_dcase_csv(events: Events, form: str = "baseline-2024") -> str:
    """Return the text of a DCASE file in one of the `FORMS`.

    Submission and label forms have integer degrees and centimetres, and the 2025 forms fold the azimuth to the front.
    An unknown distance or on-screen flag is written as 0.
    """
    validate_values({"form": form}, {"form": FORMS})
    if np.isnan(events.table[:, 3:5]).any():
        raise SeldError("Events without directions have no DCASE form. Estimate them with `seldkit.locate`.")
    names, distance = FORMS[form], np.nan_to_num(events.distance)
    integers = dict(zip(_LABELS, events.table.T, strict=False)) | {"distance_cm": distance * 100}
    if names is _STEREO:
        integers["azimuth"] = fold_azimuth_to_front(events.azimuth)
        integers["onscreen"] = np.zeros(len(events)) if events.onscreen is None else events.onscreen.astype(float)
    floats = dict(zip("xyz", events.vectors.T, strict=True)) | {"distance_m": distance}
    columns = [(floats[name] if name in floats else integers[name].round()).tolist() for name in names]
    line = ",".join("%.5f" if name in floats else "%d" for name in names) + "\n"
    return (_STEREO_HEADER if names is _STEREO else "") + "".join(line % row for row in zip(*columns, strict=True))


def write_events(path: Path | str, events: Events, form: str = "baseline-2024") -> None:
    """Write a DCASE file.

    Args:
        path: The output file, which is replaced if it exists.
        events: The rows to write.
        form: One of `FORMS`. Only the baseline forms keep fractions of a degree and of a centimetre.
    """
    write_text(Path(path), format_dcase_csv(events, form))
