"""What both listing and parsing need to know of a label table: its column names, and the recordings that it lists."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import dropwhile
from pathlib import Path, PureWindowsPath

from seld_data.storage.files import read_text
from seld_data.storage.tables import iter_table_rows, normalize_name
from seld_data.units import FORMATS

Columns = tuple[str, ...]

_ALIASES = {
    "frame": "frame frames framenumber frameindex frameidx frameno frameid",
    "class": "class classindex classidx classid classname activeclassindex label event eventlabel eventclass "
    "soundevent soundeventrecording soundclass category",
    "source": "source sourceid sourceindex sourceidx sourcenumber sourcenumberindex track trackid trackindex "
    "tracknumber tracknumberindex",
    "azimuth": "azimuth azi az azim azimuthdeg azimuthdegrees azideg",
    "elevation": "elevation ele el elev elevationdeg elevationdegrees eledeg",
    "x": "x",
    "y": "y",
    "z": "z",
    "distance": "distance dist",
    "distance_cm": "distancecm distcm",
    "distance_m": "distancem distm distancemetres distancemeters",
    "onscreen": "onscreen isonscreen",
    "file": "file filename fname filepath path recording recordingid recordingname audio audiofile audiofilename "
    "audiopath wav wavfile soundfile clip clipid clipname",
    "start": "start starttime onset begin starts startsec startseconds starttimes begintimes onsets onsettime",
    "end": "end endtime offset stop ends endsec endseconds endtimes offsets offsettime",
}
_STANDARD_NAMES = {alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()}
# These apply only to Raven's selection tables. A fallback applies if no other column has its role.
_RAVEN_NAMES = {"selection": "selection", "beginfile": "file", "fileoffsets": "file_offset"}
_RAVEN_FALLBACKS = {"annotation": "class", "species": "class", "commonname": "class", "beginpath": "file"}
_FORMAT_SUFFIX = re.compile(rf"[-_.]({'|'.join(FORMATS)})$")
# A start and an end, then a tab or a class name.
_EVENT_LINE = re.compile(r'\s*"?[\d.,:]+"?(\t"?[\d.,:]+"?\t|[\s,;]+"?[\d.,:]+"?[\s,;]+"?[^\W\d])')
_PREVIEW_BYTES, _PREVIEW_LINES = 4_000, 5


def parse_column_names(header: Sequence[str]) -> Columns:
    """Return the standard name of each column, or "" for an ignored column."""
    names = [normalize_name(cell) for cell in header]
    columns = [_STANDARD_NAMES.get(name, "") for name in names]
    for extra_names in (_RAVEN_NAMES, _RAVEN_FALLBACKS) if "begintimes" in names else ():
        missing = {name: column for name, column in extra_names.items() if column not in columns}
        columns = [missing.get(name, column) for name, column in zip(names, columns, strict=True)]
    return tuple(columns)


def has_time_columns(columns: Columns) -> bool:
    return "frame" in columns or {"start", "end"} <= {*columns}


def is_label_header(cells: Sequence[str]) -> bool:
    return sum(map(bool, parse_column_names(cells))) >= 3


def _read_first_lines(path: str) -> list[str]:
    """The first lines that are not blank. An unreadable file has none; it is reported if it is used."""
    try:
        with open(path, "rb") as file:
            lines = file.read(_PREVIEW_BYTES).decode("utf-8-sig", "replace").splitlines()
    except OSError:
        return []
    return [line for line in lines if line.strip(" \t,;")][:_PREVIEW_LINES]


def _find_header_columns(lines: Iterable[str]) -> Columns:
    for line in lines:
        has_separator = re.search(r"[\t;|,]", line)
        cells = re.split(r"[\t;|,]", line) if has_separator else line.split()
        columns = parse_column_names(cells)
        is_sentence = not has_separator and 2 * columns.count("") > len(columns)
        if is_label_header(cells) and has_time_columns(columns) and not is_sentence:
            return columns
    return ()


def is_event_list_file(path: str) -> bool:
    """Whether a text file starts with a header of label columns, or with events as Audacity exports them."""
    lines = _read_first_lines(path)
    return any(map(_EVENT_LINE.match, lines)) or bool(_find_header_columns(lines))


def read_file_name_column(path: str) -> list[str]:
    """The distinct names in the file column of a label table. Any other file lists none."""
    columns = _find_header_columns(_read_first_lines(path))
    if columns.count("file") != 1 or "class" not in columns:
        return []
    rows = dropwhile(lambda row: not is_label_header(row.cells), iter_table_rows(read_text(Path(path)), 3, Path(path)))
    header = next(rows).cells
    index = parse_column_names(header).index("file")
    names = dict.fromkeys(row.cells[index] for row in rows if index < len(row.cells))
    return [name for name in names if name not in ("", header[index]) and not name.startswith("# ")]


def _normalize_listed_path(name: str) -> PureWindowsPath:
    """A Windows path splits at both kinds of slash."""
    return PureWindowsPath(unicodedata.normalize("NFC", name).casefold())


def matches_listed_directory(name: str, directory: str) -> bool:
    """Whether the listed file `name` has directories, and the path `directory` ends with them."""
    parts = tuple(part for part in _normalize_listed_path(name).parent.parts if part != "..")
    return bool(parts) and _normalize_listed_path(directory).parts[-len(parts) :] == parts


class FileNameIndex:
    """Matches recordings to the names in a file column, which may have a suffix, a format and directories."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names_by_stem = defaultdict(list)
        for name in names:
            path = _normalize_listed_path(name)
            for stem in {path.name, path.stem, _FORMAT_SUFFIX.sub("", path.stem)}:
                self._names_by_stem[stem].append(name)

    def find_listed_names(self, recording: str) -> list[str]:
        """The names of `recording`, which is the stem of its audio file, optionally with the directory."""
        path = _normalize_listed_path(recording)
        names = self._names_by_stem.get(path.name) or self._names_by_stem.get(_FORMAT_SUFFIX.sub("", path.name), [])
        return [name for name in names if matches_listed_directory(name, str(path.parent))] or names
