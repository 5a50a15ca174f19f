"""Adds estimated directions to labels that have only times and classes."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seld_data.corpus.classes import CLASSES_FILE, format_classes_file, has_class_names
from seld_data.corpus.manifest import build_manifest_rows
from seld_data.corpus.recordings import Corpus, Recording, get_common_microphone
from seld_data.errors import SeldError, format_count
from seld_data.events import Events, format_dcase_csv
from seld_data.geometry import to_angles
from seld_data.settings import Settings
from seld_data.storage.protected_writer import ESTIMATED_DIRECTORY, ProtectedWriter
from seld_data.storage.tables import format_csv
from seld_data.units import LABEL_HOP, LABEL_RATE
from seld_pipeline.audio.fingerprinting import AudioFingerprinter
from seld_pipeline.executor import Executor
from seld_pipeline.locate.jobs import LocalizationJob, plan_jobs
from seld_pipeline.locate.steering import Microphone, compute_direction_votes, iter_whole_frame_segments
from seld_pipeline.locate.tracking import track_directions
from seld_pipeline.reading import is_format_stated, open_recording_audio, read_recording_labels, reject_label_overrun

log = logging.getLogger("seldkit")

_OUTPUT_KIND = "estimated labels"
_SEGMENTS_PER_BATCH = 20  # of 30 s each; tracking restarts with each batch


class LowConfidenceEvent(NamedTuple):
    """An event whose direction may be wrong. Times are in seconds."""

    recording: str
    label: str
    start: float
    end: float
    azimuth: int
    elevation: int
    reason: str


@dataclass(frozen=True)
class LocalizationReport:
    """The contents of `locate`'s output directory, including reused files."""

    files: int
    events: int
    doubtful: list[LowConfidenceEvent]
    table: Path  # lists the events in `doubtful`
    manifest: Path  # pairs the audio with the new labels
    corrected: list[Path]  # label files that were kept with the user's edits


def _iter_direction_vote_batches(chunks: Iterator[np.ndarray], microphone: Microphone) -> Iterator[np.ndarray]:
    """Yield (frame, point) votes for each ten minutes. Frames outside events are included as background."""
    votes = (compute_direction_votes(segment, microphone) for segment in iter_whole_frame_segments(chunks))
    while batch := list(islice(votes, _SEGMENTS_PER_BATCH)):
        yield np.concatenate(batch)


def estimate_event_directions(
    recording: Recording, classes: Sequence[str], microphone: Microphone
) -> tuple[Events, int, list[LowConfidenceEvent]]:
    """Return the labels within the audio, with directions, then the event count and the low-confidence events."""
    file = open_recording_audio(recording, microphone.format)
    events = read_recording_labels(recording, classes, directions=False)
    reject_label_overrun(recording, events, file.samples)
    events = events[events.frame < file.samples // LABEL_HOP]
    table, fingerprinter = events.table.copy(), AudioFingerprinter(microphone.format)
    low_confidence, count, start = [], 0, 0
    for weights in _iter_direction_vote_batches(fingerprinter.process_chunks(file.iter_chunks()), microphone):
        first, last = events.frame.searchsorted([start, start + len(weights)])
        rows = [first + run for run in events[first:last].group_rows_by_event()]
        spans = [slice(int(table[run[0], 0]) - start, int(table[run[-1], 0]) - start + 1) for run in rows]
        for run, span, track in zip(rows, spans, track_directions(weights, spans), strict=True):
            directions = track.directions / np.linalg.norm(track.directions, axis=1, keepdims=True)
            table[run, 3], table[run, 4] = to_angles(microphone.fold_ambiguous_directions(directions))
            if track.warning:
                _, label, _, azimuth, elevation = table[run[len(run) // 2], :5].round().astype(int).tolist()
                times = (start + span.start) / LABEL_RATE, (start + span.stop) / LABEL_RATE
                event = LowConfidenceEvent(recording.id, classes[label], *times, azimuth, elevation, track.warning)
                low_confidence.append(event)
        count, start = count + len(rows), start + len(weights)
    is_stated = is_format_stated(microphone.format, recording.metadata)
    if not is_stated and (mismatch := fingerprinter.describe_format_mismatch(allow_horizontal=True)):
        raise SeldError(f"{file.path} {mismatch}")
    return Events(table), count, low_confidence


def locate_corpus(
    corpus: Corpus,
    out: Path,
    format: str = "foa",
    force: bool = False,
    executor: Executor | None = None,
    stated: Settings | None = None,
) -> LocalizationReport:
    """Write `estimated-labels/`, `doubtful.csv` and `manifest.csv` to `out`. See `seldkit.locate`.

    `stated` is the metadata of `corpus` that came from settings. It is remembered, and "" clears a remembered value.
    """
    out, writer = Path(os.path.abspath(out)), ProtectedWriter(_OUTPUT_KIND, force)
    for note in corpus.notes:
        log.warning(f"Skipped: {note}")
    _validate_locate_arguments([recording for recording in corpus.recordings if recording.labels], out, format)
    directory, table, manifest = out / ESTIMATED_DIRECTORY, out / "doubtful.csv", out / "manifest.csv"
    if not (jobs := plan_jobs(corpus, directory, format, stated or {}, writer)):
        raise SeldError("No recording has a label file. Name each like its audio file, with .txt or .csv.")
    if table.is_file() and not force and writer.get_provenance(table) is None:
        raise SeldError(
            f"{table} has been edited, so it is kept, but nothing reads it. Make corrections in the files in "
            f"{directory}. Then move it away and run `seldkit.locate` again."
        )
    pending = {job.recording.id: job for job in jobs if not job.kept}
    writer.require_overwritable([*(job.path for job in pending.values()), table, manifest, directory / CLASSES_FILE])
    microphone = Microphone(get_common_microphone([job.recording for job in jobs], format))
    _run_jobs(pending, corpus.classes, microphone, writer, executor or Executor())
    low_confidence, rows = [], []
    for job in jobs:
        if job.kept:
            writer.update_ledger_entry(job.path, job.origin, **job.details)  # its input files may have moved
        job_events = [LowConfidenceEvent(job.recording.id, *fields) for fields in job.details["doubts"]]
        for event in sorted(job_events, key=lambda event: event.start):
            frames = round(event.start * LABEL_RATE), round(event.end * LABEL_RATE) - 1
            low_confidence.append(event)
            rows.append((*event, job.path.relative_to(out), *frames, corpus.classes.index(event.label)))
    header = "recording", "class", *LowConfidenceEvent._fields[2:], "file", "first_frame", "last_frame", "class_index"
    updated = {job.recording.id: _replace_label_file(job.recording, job.path) for job in jobs}
    if is_named := has_class_names(corpus):
        writer.write_text(directory / CLASSES_FILE, format_classes_file(corpus.classes))
    remembered = {job.recording.source: job.details["stated"] for job in jobs}
    recordings = tuple(
        updated.get(r.id) or replace(r, metadata=r.metadata.fill_missing(remembered.get(r.source, {})))
        for r in corpus.recordings
    )
    corpus = replace(corpus, recordings=recordings, classes_assumed=not is_named)
    writer.write_text(table, format_csv([header, *rows]))
    writer.write_text(manifest, format_csv(build_manifest_rows(corpus, out)))
    events = sum(job.details["events"] for job in jobs)
    corrected = [job.path for job in jobs if job.corrected]
    return LocalizationReport(len(jobs), events, low_confidence, table, manifest, corrected)


def _run_jobs(
    jobs: Mapping[str, LocalizationJob],
    classes: Sequence[str],
    microphone: Microphone,
    writer: ProtectedWriter,
    executor: Executor,
) -> None:
    """Write each job's label file, and add its event count and low-confidence events to its `details`."""

    def write_result(name: str, result: tuple[Events, int, list[LowConfidenceEvent]] | SeldError) -> None:
        if not isinstance(result, SeldError):
            job, (events, event_count, low_confidence) = jobs[name], result
            layout = "labels-2024" if np.isfinite(events.distance).any() else "labels-2022"
            job.details.update(events=event_count, doubts=[event[1:] for event in low_confidence])
            writer.write_text(job.path, format_dcase_csv(events, layout), job.origin, **job.details)

    tasks = {name: partial(estimate_event_directions, job.recording, classes, microphone) for name, job in jobs.items()}
    results = executor.run_tasks(tasks, "locating", "recording", on_result=write_result)
    if failures := [str(result) for result in results.values() if isinstance(result, SeldError)]:
        title = f"{format_count(len(failures), 'recording')} could not be located:"
        raise SeldError("\n".join([title, *sorted(failures)[:5]]))


def _validate_locate_arguments(labeled: Sequence[Recording], out: Path, format: str) -> None:
    if format not in ("foa", "mic"):
        raise SeldError(f'Directions cannot be measured in {format} audio. Use `format="foa"` or `format="mic"`.')
    for recording in labeled:
        if not recording.get_path("audio", format):
            raise SeldError(f"{recording.labels} has no {format} audio of the same name. Check `format=...`.")
        if Path(recording.labels).parent.resolve() == (out / ESTIMATED_DIRECTORY).resolve():
            raise SeldError(f"{recording.labels} is an output of this command. Use your annotations as the source.")
        if out.resolve().is_relative_to(Path(recording.source).resolve()):
            raise SeldError(
                f"{out} is inside the source {recording.source}, whose recordings would then have two label files. "
                "Choose an `out=...` outside it."
            )


def _replace_label_file(recording: Recording, labels: Path) -> Recording:
    """Replace the label file, and clear the metadata that described the old one."""
    metadata = replace(
        recording.metadata, columns=None, distance_unit=None, frame_ms=None, overrun=None, class_indices=None
    )
    return replace(recording, labels=str(labels), metadata=metadata)
