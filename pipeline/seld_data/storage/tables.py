"""Tables as editors and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from seld_data.errors import SeldError
from seld_data.storage.files import read_text, write_text

_SEPARATORS = "\t;|, "  # in order of preference: beside a tab or a semicolon, a comma may be a decimal mark
_BLOCK_SIZE = 1 << 20  # characters
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d+(?:\.\d*)?)")
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]


def normalize_name(name: str) -> str:
    """A name without its case, spacing and punctuation, for comparing."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def parse_number(cell: str, clock: bool = False) -> float | None:
    """The number in a cell, with a decimal point or comma, or None. With `clock`, h:mm:ss and m:ss give seconds."""
    text = cell.replace(",", ".").replace("\N{MINUS SIGN}", "-").removesuffix("°")
    if clock and (match := _CLOCK.fullmatch(text)):
        return int(match[1] or 0) * 3600 + int(match[2]) * 60 + float(match[3])
    try:
        return float(text)
    except ValueError:
        return None


def iter_lines(text: str) -> Iterator[str]:
    """The lines of a text. They are split off a block at a time, so that a large file is not copied whole."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + _BLOCK_SIZE) + 1 or len(text)
        yield from io.StringIO(text[start:end])
        start = end


def iter_table_rows(text: str, min_columns: int, path: Path) -> Iterator[Row]:
    """Yield the rows that are not empty, without leading and trailing empty cells.

    `min_columns` is the minimum cell count of a data row, which identifies the separator. `path` is for messages.
    """

    def split_rows(text: str, separator: str) -> Iterator[Row]:
        reader = csv.reader(iter_lines(text), delimiter=separator, skipinitialspace=True)
        return (Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)

    try:
        sample = text[:20_000]
        row_counts = {s: sum(len(row.cells) >= min_columns for row in split_rows(sample, s)) for s in _SEPARATORS}
        separator = next(s for s in _SEPARATORS if 2 * row_counts[s] >= max(row_counts.values()))
        separator = separator if row_counts[separator] else ","
        indents = set()
        for row in split_rows(text, separator):
            if len(row.cells) >= min_columns and any(row.cells):
                indents.add(next(i for i, cell in enumerate(row.cells) if cell))
            if 0 in indents:
                break
        margin = min(indents, default=0)
        for row in split_rows(text, separator):
            if any(row.cells):
                while not row.cells[-1]:
                    row.cells.pop()
                cells = row.cells if any(row.cells[:margin]) else row.cells[margin:]
                yield Row(row.line, [*map(unescape_formula, cells)])
    except csv.Error as error:
        raise SeldError(f"{path} is not a readable table: {error}.") from None


def read_table(path: Path, min_columns: int) -> list[Row]:
    return list(iter_table_rows(read_text(path), min_columns, path))


def unescape_formula(cell: str) -> str:
    """The cell without the leading apostrophe that keeps a spreadsheet from running it as a formula."""
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """The rows as CSV. Text that a spreadsheet would run as a formula gets an apostrophe, which reading removes."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row] for row in rows
    )
    return text.getvalue()


def write_table(path: Path, rows: Iterable[Iterable[object]]) -> None:
    write_text(path, format_csv(rows))
