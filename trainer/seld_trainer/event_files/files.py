"""Finds the label or prediction files in a directory, and reads them with the directory's metadata."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from seld_data.corpus.metadata import MetadataFileReader, merge_metadata
from seld_data.corpus.source_files import DiscoveredFile, find_files, group_by_recording
from seld_data.errors import SeldError
from seld_data.events import Events
from seld_data.provenance import Provenance
from seld_data.settings import Settings
from seld_data.storage.protected_writer import read_ledger

READER_KEYS = ("columns", "distance_unit", "frame_ms")  # the metadata that the event readers accept


def index_tables_by_name(tables: Iterable[DiscoveredFile]) -> dict[str, DiscoveredFile]:
    """Index tables by case-folded recording name, without the NAME.events.csv lists of `seldkit.predict`."""
    groups = group_by_recording((file for file in tables if not file.name.endswith(".events")), lambda _: "labels")
    return {key: group["labels"] for key, group in groups.items()}


def find_event_files(directory: Path) -> dict[str, DiscoveredFile]:
    if not (files := index_tables_by_name(find_files(directory, "labels"))):
        raise SeldError(f"There are no .csv files in {directory}.")
    return files


def resolve_reader_metadata(
    paths: Sequence[str], arguments: Settings, label_paths: Iterable[str] = ()
) -> list[Settings]:
    """Return the `READER_KEYS` of each path, from the caller's `arguments` and any seldkit.toml, which must agree.

    A seldkit.toml that covers one of `label_paths` describes the labels, not predictions in other directories.
    """
    reader, metadata = MetadataFileReader(), {}
    directories, label_directories = [*map(os.path.dirname, paths)], {*map(os.path.dirname, label_paths)}
    excluded = {file for directory in label_directories for file in reader.read_declarations(directory)}
    for directory in {*directories}:
        declarations = {
            file: declared
            for file, declared in reader.read_declarations(directory).items()
            if file not in excluded or directory in label_directories
        }
        declarations["the command"] = {key: value for key, value in arguments.items() if value}
        merged = merge_metadata(declarations)
        metadata[directory] = {key: merged[key] for key in READER_KEYS if key in merged}
    return [metadata[directory] for directory in directories]


def read_event_files(files: Iterable[tuple[str, Settings]], read: Callable[..., list[Events]]) -> list[Events]:
    """Return the events of each (path, metadata). `read` is called once for all paths with equal metadata."""
    batches: dict[tuple, dict[int, Path]] = defaultdict(dict)
    for index, (path, metadata) in enumerate(files):
        batches[tuple(metadata.items())][index] = Path(path)
    events: dict[int, Events] = {}
    for items, batch in batches.items():
        events.update(zip(batch, read([*batch.values()], **dict(items)), strict=True))
    return [events[index] for index in range(len(events))]


def read_provenances(paths: Sequence[str]) -> dict[str, Provenance]:
    """The provenance of each of `paths` that is in a ledger. Raises SeldError if they are from different runs."""
    ledgers = {directory: read_ledger(Path(directory)) for directory in {*map(os.path.dirname, paths)}}
    histories = {path: ledgers[os.path.dirname(path)].get(os.path.basename(path)) for path in paths}
    provenances = {path: entries[-1].origin for path, entries in histories.items() if entries}
    paths_by_weights = {origin.weights: path for path, origin in provenances.items() if origin.weights}
    if len(paths_by_weights) > 1:
        first, second, *_ = sorted(paths_by_weights.values())
        raise SeldError(
            f"{first} and {second} were predicted by different runs or checkpoints, so they are not the output of "
            "one system. Predict all the recordings with one run, into a new directory."
        )
    return provenances
