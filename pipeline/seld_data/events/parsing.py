"""Parses the text of a label or prediction file into an array of numbers."""

import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path

import numpy as np

from seld_data.corpus.classes import normalize_class_name
from seld_data.errors import SeldError, format_count, format_truncated_list
from seld_data.events.columns import COLUMNS_ADVICE, DISTANCES, parse_header
from seld_data.label_tables import Columns, FileNameIndex, is_label_header
from seld_data.storage.files import read_text
from seld_data.storage.tables import Row, iter_lines, iter_table_rows, normalize_name, parse_number

MAX_ROWS = 5_000_000  # per file, also after an event list is expanded to frames
_ONLY_NUMBERS = re.compile(r"[-+.e0-9,\n]+")
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/A")
_WITHOUT_DIRECTIONS = ("start", "end", "class")  # the columns of Audacity's label export
_PackedRow = tuple[int, str]  # a line number and the joined cells, which take less memory than a `Row`


@dataclass
class ParsedTable:
    """The numbers of one file. Class names are replaced by indices, and empty cells by NaN."""

    path: Path
    values: np.ndarray  # (rows, columns)
    lines: Sequence[int]  # the line number of each row
    columns: Columns | None  # None until a headerless file's columns are inferred
    has_header: bool = False

    def get_column(self, name: str) -> np.ndarray:
        return self.values[:, (self.columns or ()).index(name)]


@dataclass(frozen=True)
class TableParser:
    """Parses files that share a class list and any declared columns. The fields are as in `read_labels`."""

    classes: Sequence[str]
    columns: str
    directions: bool = True

    @cached_property
    def _declared_columns(self) -> Columns | None:
        return parse_header(self.columns.split(","), "The declared columns") if self.columns else None

    @cached_property
    def _class_indices(self) -> dict[str, int]:
        return {normalize_class_name(name): index for index, name in enumerate(self.classes)}

    def parse_file(self, path: Path, recording: str = "") -> ParsedTable:
        text = read_text(path)
        if text.count("\n") > MAX_ROWS + 1:
            raise SeldError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit. Split the recording.")
        return self._parse_numeric_text(path, text) or self._parse_general_table(path, text, recording)

    def _parse_numeric_text(self, path: Path, text: str) -> ParsedTable | None:
        """The fast path, for an optional header followed by only numbers and commas. Return None for other text."""
        first_line = text[: text.find("\n") + 1]
        header = _parse_header_line(first_line) if first_line[:1].isalpha() else None
        columns, start = self._declared_columns or header, len(first_line) if header else 0
        if header and start == len(text):
            return ParsedTable(path, np.empty((0, 0)), (), None)
        if not _ONLY_NUMBERS.fullmatch(text, start) or "\n\n" in text or text[0] == "\n" or "file" in (columns or ()):
            return None
        try:
            values = _parse_csv_numbers(text, start)
        except ValueError:
            return None  # the row-by-row parser reports the line number
        if values.shape[1] != len(columns) if columns else values.shape[1] == len(_WITHOUT_DIRECTIONS):
            return None
        return ParsedTable(path, values, range(1 + bool(header), 1 + bool(header) + len(values)), columns, bool(header))

    def split_header_from_rows(self, path: Path, text: str) -> tuple[Columns | None, bool, Iterator[Row]]:
        """Return the columns if they are known, whether there is a header, and the data rows."""
        text = self._quote_multiword_class_names(text)
        rows: Iterator[Row] = filter(self._is_table_content, iter_table_rows(text, 3, path))
        header, first = None, None
        text_rows: list[Row] = []  # those that precede the data and follow any header
        for row in rows:
            if _is_data_row(row):
                first = row
                break
            if is_label_header(row.cells):
                header, text_rows = row, []
            else:
                text_rows.append(row)
        columns = self._declared_columns
        if header and not columns:
            columns = parse_header(header.cells, f"{path}, line {header.line}")
        if text_rows and not header:
            if first is None:
                raise SeldError(f"{path} has text but no rows of events. Each needs a time, a class and a direction.")
            if columns is None and len(text_rows[-1].cells) == len(first.cells):
                line = text_rows[-1].line
                raise SeldError(f"{path}, line {line}: unrecognized header. Remove it, and {COLUMNS_ADVICE}.")
        if columns is None and first and _is_directionless_row(first, path):
            columns = _WITHOUT_DIRECTIONS
        # After a header, a row of text is a file without events, or is reported as an invalid data row.
        rows = chain(text_rows if header else (), [first] if first else (), rows)
        return columns, header is not None, (row for row in rows if not header or row.cells != header.cells)

    def _quote_multiword_class_names(self, text: str) -> str:
        """Where spaces separate the columns, make one cell of each class name that has several words."""
        phrases = sorted((name.split() for name in self.classes if " " in name), key=len, reverse=True)
        if not phrases or re.search(r"[\t;|,]", text):
            return text
        pattern = "|".join(" +".join(map(re.escape, words)) for words in phrases)
        return re.sub(rf"(?<!\S)({pattern})(?!\S)", r'"\1"', text, flags=re.IGNORECASE)

    def _parse_general_table(self, path: Path, text: str, recording: str) -> ParsedTable:
        """The general path, for files saved by editors and spreadsheets."""
        columns, has_header, rows = self.split_header_from_rows(path, text)
        if (first := next(rows, None)) is None:
            return ParsedTable(path, np.empty((0, 0)), (), None)
        rows = chain([first], rows)
        if columns and "file" in columns:
            rows = _select_recording_rows(self, path, text, recording)
        if columns and "selection" in columns:
            rows = iter(_deduplicate_raven_selections(rows, columns))

        names = columns or ("frame", "class", *["value"] * (len(first.cells) - 2))
        parsers = [self._make_cell_parser(name) for name in names]
        values, lines = array("d"), array("q")
        for row in rows:
            if len(row.cells) > len(names) or (columns is None and len(row.cells) < len(names)):
                found = format_count(len(row.cells), "column")
                raise SeldError(f"{path}, line {row.line}: {found} where {len(names)} are expected.")
            cells = row.cells + [""] * (len(names) - len(row.cells))
            for parse, cell, name in zip(parsers, cells, names, strict=True):
                if (number := parse(cell)) is None:
                    raise SeldError(f"{path}, line {row.line}: {self._describe_invalid_cell(cell, name, columns)}")
                values.append(number)
            lines.append(row.line)
        return ParsedTable(path, np.frombuffer(values).reshape(-1, len(names)), lines, columns, has_header)

    def _is_table_content(self, row: Row) -> bool:
        """False for a comment, and for the line on which Audacity writes a label's frequency range."""
        if row.cells[0][:1] == "#":
            is_class = normalize_class_name(row.cells[0]) in self._class_indices
            is_error_value = bool(_SPREADSHEET_ERROR.fullmatch(row.cells[0]))
            return is_class or is_error_value or is_label_header(row.cells) or _is_data_row(row)
        return row.cells[0] != "\\"

    def _make_cell_parser(self, name: str) -> Callable[[str], float | None]:
        """Return a function that maps a cell of the column `name` to its number, or to None if it is invalid."""
        optional = name in ("source", *DISTANCES) or (not self.directions and name in ("azimuth", "elevation"))

        @lru_cache(4096)
        def parse_cell(cell: str) -> float | None:
            if name in ("", "file", "selection") or (optional and not cell):
                return np.nan
            if name == "class" and not cell.isdecimal() and normalize_class_name(cell) in self._class_indices:
                return self._class_indices[normalize_class_name(cell)]
            if name == "onscreen" and cell.casefold() in ("true", "false"):
                return cell.casefold() == "true"
            return parse_number(cell, clock=name in ("start", "end"))

        return parse_cell

    def _describe_invalid_cell(self, cell: str, name: str, columns: Columns | None) -> str:
        if name == "class":
            listed = format_truncated_list(self.classes, 15)
            return f"{cell!r} is not one of the classes ({listed}). List yours in classes.txt."
        hint = "" if columns else f" For an event list, {COLUMNS_ADVICE}."
        return f"the {name} {cell!r} is not a number.{hint}"


def _parse_csv_numbers(text: str, start: int) -> np.ndarray:
    """Parse `text[start:]`, which contains only comma-separated numbers, into a (rows, columns) array."""
    lines = text[start:].split() if len(text) < 1_000_000 else iter_lines(text[start:])
    is_integer = text.find(".", start) < 0 and text.find("e", start) < 0  # integers parse about twice as fast
    values = np.loadtxt(lines, np.int64 if is_integer else float, comments=None, delimiter=",", ndmin=2)
    return values.astype(float, copy=False)


@lru_cache(16)
def _parse_header_line(line: str) -> Columns | None:
    """Return the columns if `line` is a valid header. Cached, since the files of a corpus share one header."""
    row = Row(1, line.rstrip("\n").split(","))
    try:
        return parse_header(row.cells, "") if is_label_header(row.cells) and '"' not in line else None
    except SeldError:
        return None


def _is_data_row(row: Row) -> bool:
    return sum(parse_number(cell, clock=True) is not None for cell in row.cells) >= 2 and not is_label_header(row.cells)


def _is_directionless_row(row: Row, path: Path) -> bool:
    """Whether a headerless row is start, end and class. Three integers could also be frame, class and azimuth."""
    if len(row.cells) != len(_WITHOUT_DIRECTIONS) or parse_number(row.cells[0], clock=True) is None:
        return False
    return path.suffix.lower() == ".txt" or parse_number(row.cells[2]) is None or not row.cells[1].isdecimal()


@lru_cache(1)
def _group_rows_by_file(
    parser: TableParser, path: Path, text: str
) -> tuple[FileNameIndex, dict[str, list[_PackedRow]]]:
    """Cached, so that a table of many recordings is parsed once and not once for each."""
    columns, _, rows = parser.split_header_from_rows(path, text)
    assert columns
    index = columns.index("file")
    groups: dict[str, list[_PackedRow]] = defaultdict(list)
    for row in rows:
        name = row.cells[index] if index < len(row.cells) else ""
        group = groups[name]
        if "" in groups and len(groups) > 1:
            raise SeldError(f"{path}, line {row.line}: some rows name their file and some do not. Fill in every row.")
        if not name or any(row.cells[:index] + row.cells[index + 1 :]):  # a name alone means that there are no events
            group.append((row.line, "\0".join(row.cells)))
    if len(groups) > 1 and "selection" in columns and "file_offset" not in columns:
        raise SeldError(f"{path} has selections of several files. Add the measurement File Offset (s) in Raven.")
    return FileNameIndex(groups), dict(groups)


def _select_recording_rows(parser: TableParser, path: Path, text: str, recording: str) -> Iterator[Row]:
    """The rows of one recording, from a table with a column of file names.

    If `recording` is empty, a table that names one file is returned whole; otherwise the stem of `path` is matched.
    """
    index, groups = _group_rows_by_file(replace(parser, classes=tuple(parser.classes)), path, text)
    target = Path(recording).name or path.stem
    names = index.find_listed_names(recording or path.stem)
    if "" in groups or (len(groups) == 1 and not recording):
        names = list(groups)
    if len(names) > 1:
        raise SeldError(f"{path} lists both {format_truncated_list(names)} for {target}. Use one label file for each.")
    if not names:
        raise SeldError(
            f"{path} has a column of files ({format_truncated_list(groups)}), and none is {target}. Create a label "
            "file named after each recording (empty if it has no events), or rename the column if it is not file names."
        )
    return (Row(line, cells.split("\0")) for line, cells in groups[names[0]])


def _deduplicate_raven_selections(rows: Iterable[Row], columns: Columns) -> Iterable[Row]:
    """Raven lists a selection once for each view."""
    unique: dict[tuple[str, ...], Row] = {}
    for row in rows:
        key = tuple(normalize_name(cell) for cell, name in zip(row.cells, columns, strict=False) if name)
        unique.setdefault(key, row)
    return unique.values()
