"""Manifests: a corpus as one editable CSV table."""

import csv
import os
import re
from collections.abc import Sequence
from pathlib import Path

from seld_data.corpus.classes import STARSS_CLASSES, has_class_names, read_directory_classes, validate_class_names
from seld_data.corpus.metadata import METADATA_KEYS, MetadataFileReader, SourceMetadata, merge_metadata
from seld_data.corpus.recordings import Corpus, Recording
from seld_data.errors import SeldError
from seld_data.metadata_settings import SPLIT_NAMES, SPLITS, validate_metadata
from seld_data.storage.files import check_format_version
from seld_data.storage.paths import PathCodec
from seld_data.storage.tables import Row, normalize_name, read_table, unescape_formula
from seld_data.units import FORMATS

VERSION = 2  # the columns from `source` on are optional, so format 1, which lacks them, needs no migration
_PATH_COLUMNS = (*FORMATS, "labels", "video")
_COLUMNS = ("recording", "split", "fold", "room", *_PATH_COLUMNS)
_ALL_COLUMNS = (*_COLUMNS, "source", *METADATA_KEYS)
_ALIASES = {"id": "recording", "name": "recording", "label": "labels", "metadata": "labels"} | {
    normalize_name(key): key for key in METADATA_KEYS
}


def build_manifest_rows(corpus: Corpus, directory: Path) -> list[Sequence[object]]:
    """Return the rows of a manifest in `directory`. Paths within the project are relative to `directory`."""
    codec = PathCodec(directory)

    def build_recording_row(recording: Recording) -> list[object]:
        paths = [codec.encode(getattr(recording, column)) for column in (*_PATH_COLUMNS, "source")]
        metadata = [recording.metadata.known_fields.get(key, "") for key in METADATA_KEYS]
        return [recording.id, recording.split, recording.fold, recording.room, *paths, *metadata]

    class_rows = [("# classes", *corpus.classes)] if has_class_names(corpus) else []
    return [("# seldkit manifest", VERSION), *class_rows, _ALL_COLUMNS, *map(build_recording_row, corpus.recordings)]


def read_manifest(path: Path) -> Corpus:
    """Read a manifest, with the metadata in its columns and in the seldkit.toml files of the listed files."""
    classes: Sequence[str] | None = None
    reader, codec = MetadataFileReader(), PathCodec(path.parent)
    header: list[str] = []
    recordings = []
    for row in read_table(path, 3):
        if len(row.cells) == 1 and row.cells[0].startswith("#"):  # a comment row that kept its commas
            row.cells[:] = [unescape_formula(cell.strip()) for cell in next(csv.reader([row.cells[0].rstrip(", ")]))]
        names = [_ALIASES.get(normalize_name(cell), normalize_name(cell)) for cell in row.cells]
        is_comment = row.cells[0].startswith("#") and not (header and _is_recording_row(row, header))
        if names[0] == "seldkitmanifest" and (is_comment or not header):
            version = _strip_zero_fraction(row.cells[-1])
            check_format_version(path, int(version) if version.isdecimal() else version, VERSION)
        elif names[0] == "classes" and (is_comment or not header):
            classes = validate_class_names(row.cells[1:], f"{path}, line {row.line}")
        elif "recording" in names and {"split", *FORMATS} & {*names} and not _is_recording_row(row, header):
            header = names
            if "split" not in names or not {*FORMATS} & {*names} or any(names.count(c) > 1 for c in _ALL_COLUMNS):
                raise SeldError(
                    f"{path}, line {row.line}: the header needs recording, split, and a column for a format, "
                    "such as foa, once each."
                )
        elif header and not is_comment:
            recordings.append(_parse_manifest_row(path, row, header, reader, codec))
    if not header:
        raise SeldError(f"{path} is not a manifest: no header has {', '.join(_COLUMNS)}. See `seldkit.write_manifest`.")
    classes = classes or read_directory_classes(path.parent)
    return Corpus(tuple(recordings), tuple(classes or STARSS_CLASSES), classes_assumed=not classes)


def _is_recording_row(row: Row, header: list[str]) -> bool:
    """Whether the row lists a recording. A leading # marks a comment, unless it is part of a name such as #1."""
    cells = dict(zip(header, row.cells, strict=False))
    if normalize_name(cells.get("split", "")) not in SPLIT_NAMES:
        return False
    stems = [Path(cells.get(column, "")).stem for column in _PATH_COLUMNS]
    return not row.cells[0].startswith("#") or bool(re.fullmatch(r"#\d+", row.cells[0])) or row.cells[0] in stems


def _strip_zero_fraction(cell: str) -> str:
    """Spreadsheets write 3 as 3.0."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", cell)


def _parse_manifest_row(
    path: Path, row: Row, header: list[str], reader: MetadataFileReader, codec: PathCodec
) -> Recording:
    origin = f"{path}, line {row.line}"
    if len(row.cells) > len(header):
        raise SeldError(f"{origin}: there are more cells than columns. Put quotes around a path that contains a comma.")
    cells = dict.fromkeys(_ALL_COLUMNS, "") | dict(zip(header, row.cells, strict=False))
    name = cells["recording"]
    if not name or name.startswith(".") or re.search(r"[/\0]", name):
        raise SeldError(f"{origin}: {name!r} cannot name a recording, because it must also serve as a file name.")
    if normalize_name(cells["split"]) not in SPLIT_NAMES:
        raise SeldError(f"{origin}: the split {cells['split']!r} is not one of {', '.join(SPLITS)}.")
    paths = {c: codec.decode(os.path.expanduser(cells[c])) for c in (*_PATH_COLUMNS, "source") if cells[c]}
    numbers = {key: cells[key].replace(",", ".") for key in ("frame_ms", "overrun")}
    numbers["class_indices"] = _strip_zero_fraction(cells["class_indices"])
    values = {key: cells[key] for key in METADATA_KEYS} | numbers
    declarations = {origin: validate_metadata(values, origin, path.parent)}
    declarations[origin] |= {"split": SPLIT_NAMES[normalize_name(cells["split"])]}
    if cells["room"]:
        declarations[origin] |= {"room": _strip_zero_fraction(cells["room"])}
    for column in paths.keys() & {*_PATH_COLUMNS}:
        for file, declared in reader.read_declarations(os.path.dirname(paths[column])).items():
            declarations[file] = {key: value for key, value in declared.items() if key not in ("format", "classes")}
    metadata = merge_metadata(declarations)
    return Recording(
        name,
        metadata["split"],
        _strip_zero_fraction(cells["fold"]),
        metadata.get("room", ""),
        **{"source": os.path.abspath(path)} | paths,
        metadata=SourceMetadata.from_mapping(metadata),
    )
