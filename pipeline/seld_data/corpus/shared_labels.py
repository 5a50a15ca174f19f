"""Pairs recordings with a label table that lists several of them in a column of file names."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from seld_data.channel_files import get_audio_stem
from seld_data.corpus.source_files import RAVEN_SUFFIX, DiscoveredFile, RecordingFiles
from seld_data.errors import SeldError
from seld_data.label_tables import FileNameIndex, matches_listed_directory, read_file_name_column
from seld_data.units import FORMATS


def assign_shared_label_tables(groups: list[RecordingFiles]) -> list[RecordingFiles]:
    """Set such a table as the labels of each listed recording in `groups` that has no label file of its own.

    Returns a group for each recording that the table lists but that has no audio, so that it is reported.
    """
    with_audio = [group for group in groups if group.keys() - {"labels"}]
    unlabeled = {id(group) for group in with_audio if "labels" not in group}
    missing: list[RecordingFiles] = []
    for owner in [group for group in groups if unlabeled and "labels" in group]:
        table = owner["labels"]
        # Raven names a table of several files after the first one.
        is_candidate = len(owner) == 1 or RAVEN_SUFFIX.search(Path(table.path).stem)
        if not is_candidate or not (names := read_file_name_column(table.path)):
            continue
        matches = _match_names_to_recordings(table, names, with_audio)
        if not (recipients := [group for found in matches.values() for group in found if id(group) in unlabeled]):
            continue
        for name, found in matches.items():
            if len(found) > 1:
                first, second = (_get_audio_file(group).path for group in found[:2])
                raise SeldError(f"{table.path} lists {name}, which may be {first} or {second}. Add its directory.")
        for group in recipients:
            if (other := group.setdefault("labels", table)) != table:
                audio = _get_audio_file(group).path
                raise SeldError(f"{other.path} and {table.path} both have labels of {audio}. Keep them in one table.")
        missing += (
            {"labels": replace(table, name=PureWindowsPath(name).stem)} for name in names if name not in matches
        )
        if len(owner) == 1:
            groups.remove(owner)
    return missing


def _get_audio_file(group: RecordingFiles) -> DiscoveredFile:
    return next(group[role] for role in (*FORMATS, "video") if role in group)


def _match_names_to_recordings(
    table: DiscoveredFile, names: list[str], groups: list[RecordingFiles]
) -> dict[str, list[RecordingFiles]]:
    """Among recordings of one name, prefer those in the listed directory, and then those below the table's."""
    index, candidates = FileNameIndex(names), defaultdict(list)
    for group in groups:
        audio = _get_audio_file(group)
        for name in index.find_listed_names(os.path.join(audio.directory, get_audio_stem(audio.path))):
            rank = matches_listed_directory(name, audio.directory), audio.path.startswith(table.directory + os.sep)
            candidates[name].append((rank, group))
    best_ranks = {name: max(rank for rank, _ in found) for name, found in candidates.items()}
    return {name: [group for rank, group in found if rank == best_ranks[name]] for name, found in candidates.items()}
