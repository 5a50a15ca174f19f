"""Infers source metadata from the files: the channel order from headers, and the distance unit from labels."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

from seld_data.corpus.metadata import METADATA_FILE
from seld_data.corpus.recordings import Corpus, Recording
from seld_data.errors import SeldError
from seld_data.events.reading import infer_distance_unit
from seld_data.settings import Settings
from seld_pipeline.audio.files import read_header_channel_order

_SAMPLE_SIZE = 16  # files per source; the others are checked against the result when they are read


def infer_metadata(corpus: Corpus, format: str) -> dict[str, Settings]:
    """For each source, the unstated metadata on which its files agree. Raises SeldError if they disagree."""
    by_source = defaultdict(list)
    for recording in corpus.recordings:
        by_source[recording.source].append(recording)

    def read_channel_order(recording: Recording) -> tuple[str, str]:
        return read_header_channel_order(recording.foa, recording.metadata.channels or "") or "acn", recording.foa

    def read_distance_unit(recording: Recording) -> tuple[str, str]:
        path, columns = recording.labels, recording.metadata.columns or ""
        return infer_distance_unit(path, corpus.classes, columns, recording=recording.table_key), path

    inferred = {}
    for source, recordings in by_source.items():
        audio = [r for r in recordings if r.foa and format == "foa" and not r.metadata.order]
        labeled = [r for r in recordings if r.labels and not r.metadata.distance_unit]
        metadata = {
            "order": _infer_common_value("order", audio, read_channel_order),
            "distance_unit": _infer_common_value("distance_unit", labeled, read_distance_unit),
        }
        inferred[source] = {name: value for name, value in metadata.items() if value not in ("", "acn")}
    return inferred


def _infer_common_value(
    name: str, recordings: Sequence[Recording], read_value: Callable[[Recording], tuple[str, str]]
) -> str:
    """The value in an evenly spaced sample of `recordings`, or "". `read_value` returns a value and its file."""
    paths_by_value: dict[str, str] = {}
    for recording in recordings[:: -(-len(recordings) // _SAMPLE_SIZE) or 1]:
        with suppress(SeldError):  # a bad file is reported by its own job
            paths_by_value.setdefault(*read_value(recording))
    values = [(value, path) for value, path in paths_by_value.items() if value not in ("", "?")]
    if len(values) > 1:
        (first, first_path), (second, second_path) = values[:2]
        raise SeldError(
            f"Within one source, the {name} of {first_path} is {first}, but that of {second_path} is {second}. "
            f'Put files of each kind in a separate directory, with a line such as `{name} = "{first}"` in '
            f"{os.path.join(os.path.dirname(first_path), METADATA_FILE)}."
        )
    return values[0][0] if values else ""
