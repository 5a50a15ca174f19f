"""Computes a corpus's statistics and finds its faults."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from seld_data.corpus.audio_fingerprints import find_duplicate_audio
from seld_data.corpus.recordings import Corpus, Recording, apply_metadata, get_common_microphone, get_room_names
from seld_data.corpus.sources import load_corpus
from seld_data.errors import SeldError, format_truncated_list
from seld_data.features import check_settings
from seld_data.metadata_settings import SPLITS, split_metadata_settings
from seld_data.microphones import describe_direction_ambiguity
from seld_data.settings import Settings
from seld_data.units import FORMATS, LABEL_RATE
from seld_pipeline.audio.arrays import get_array_backend
from seld_pipeline.check.directions import MIN_FRAMES, diagnose_direction_error
from seld_pipeline.check.recording import RecordingReport, inspect_recording
from seld_pipeline.executor import Executor
from seld_pipeline.locate.steering import Microphone

_MIN_SUBSET_FRAMES = 100  # of isolated events, to diagnose a single room or recording


@dataclass
class CheckReport:
    """The statistics of each split, errors (`faults`) and informational messages (`notes`)."""

    splits: dict[str, dict[str, Any]] = field(default_factory=dict)
    direction_error: float | None = None  # median degrees from labels to isolated events, in FOA if there is any
    notes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def check_corpus(sources: Sequence[Path], format: str = "foa", settings: Settings | None = None) -> CheckReport:
    """Read every file of `sources`, in every format. See `seldkit.check`."""
    corpus, (metadata, _) = load_corpus(sources, format), split_metadata_settings(check_settings(settings or {}))
    corpus = apply_metadata(corpus, {recording.source: metadata for recording in corpus.recordings})
    microphones = {name: Microphone(get_common_microphone(corpus.recordings, name)) for name in FORMATS}
    get_array_backend("cpu")  # import OpenCV once, before the workers fork
    tasks = {r.id: partial(inspect_recording, r, corpus.classes, microphones, format) for r in corpus.recordings}
    reports = Executor().run_tasks(tasks, "checking", "recording").values()
    results = {
        recording: RecordingReport(faults=[str(result)]) if isinstance(result, SeldError) else result
        for recording, result in zip(corpus.recordings, reports, strict=True)
    }
    report = CheckReport(notes=[f"Skipped: {note}" for note in corpus.notes])
    for split in SPLITS:
        if members := {recording: result for recording, result in results.items() if recording.split == split}:
            report.splits[split] = _compute_split_statistics(members, corpus.classes)
    _report_unpaired_files(corpus, report)
    for result in results.values():
        report.faults += result.faults
        report.notes += result.notes
    _report_silent_z_channels(results, report)
    _report_duplicates_and_shared_rooms(results, report)
    for microphone in microphones.values():
        if any(recording.get_path("audio", microphone.format) for recording in results):
            report.notes += filter(None, [describe_direction_ambiguity(microphone.name)])
            _report_label_direction_errors(results, microphone, report)
    return report


def _compute_split_statistics(results: dict[Recording, RecordingReport], classes: Sequence[str]) -> dict[str, Any]:
    columns = itertools.zip_longest([0], *(result.overlap_frames for result in results.values()), fillvalue=0)
    overlap = np.array([sum(column) for column in columns])
    frames = sum((f.class_frames for f in results.values() if len(f.class_frames)), np.zeros(len(classes), int))
    return {
        "recordings": len(results),
        "hours": round(sum(result.seconds for result in results.values()) / 3600, 3),
        "rooms": len({recording.room_key for recording in results if recording.room}),
        "classes": int((frames > 0).sum()),
        "overlapping share": round(float(overlap[2:].sum() / max(1, overlap[1:].sum())), 3),
        "most at once": len(overlap) - 1,
        "rows beyond 3 per class": sum(result.dropped_rows for result in results.values()),
        "class seconds": dict(zip(classes, (frames / LABEL_RATE).tolist(), strict=True)),
    }


def _report_unpaired_files(corpus: Corpus, report: CheckReport) -> None:
    def find_recordings_without(*columns: str) -> list[Recording]:
        return [r for r in corpus.recordings if not any(getattr(r, column) for column in columns)]

    for recording in find_recordings_without(*FORMATS):
        report.faults.append(f"{recording.labels or recording.id} is unpaired: it has no audio file.")
    for column in (*FORMATS, "labels", "video"):
        missing = [r for r in find_recordings_without(column) if (r.foa or r.mic or r.stereo) and r.split != "eval"]
        if missing and (column == "labels" or any(getattr(r, column) for r in corpus.recordings if r.split != "eval")):
            message = f"The {column} file is missing for {format_truncated_list(r.id for r in missing)}."
            (report.notes if column == "video" else report.faults).append(message)
    if unlabeled := [recording.id for recording in find_recordings_without("labels") if recording.split == "eval"]:
        report.notes.append(f"Unlabelled, and so neither trained on nor scored: {format_truncated_list(unlabeled)}.")


def _report_silent_z_channels(results: dict[Recording, RecordingReport], report: CheckReport) -> None:
    """A recorder that is horizontal-only leaves Z silent in all the files of a directory."""
    full_directories = {Path(r.foa).parent for r, result in results.items() if r.foa and not result.silent_z_path}
    horizontal = []
    for path in filter(None, (result.silent_z_path for result in results.values())):
        if Path(path).parent in full_directories:
            report.faults.append(f"{path} has a dead channel: 3, counting from 1.")
        else:
            horizontal.append(path)
    if horizontal:
        report.notes.append(
            f"Z is silent in {format_truncated_list(horizontal, 2)}, so only azimuths are checked. For horizontal-only "
            'ambisonics, put `order = "horizontal"` in seldkit.toml, or "fuma-horizontal" for FuMa.'
        )


def _report_duplicates_and_shared_rooms(results: dict[Recording, RecordingReport], report: CheckReport) -> None:
    recordings = list(results)
    fingerprints = {(i, format): s for i, r in enumerate(recordings) for format, s in results[r].fingerprints.items()}
    duplicates = defaultdict(set)
    for (i, _), (j, _) in find_duplicate_audio(fingerprints, fingerprints):
        first, second = recordings[min(i, j)], recordings[max(i, j)]
        if (first.session_key, first.split) != (second.session_key, second.split):  # clips of one recording may overlap
            duplicates[first, first.split == second.split].add(f"{second.id} ({second.split})")
    for (first, same_split), others in duplicates.items():
        names = format_truncated_list([f"{first.id} ({first.split})", *sorted(others)])
        if same_split:
            report.notes.append(f"The same audio is listed more than once: {names}.")
        else:
            report.faults.append(f"The same audio is in two splits: {names}. Keep it in one.")
    # Rooms are compared across folds here, since STARSS numbers them through its training and test folds.
    train, test = ({(r.source, r.room) for r in results if r.split == split and r.room} for split in ("train", "test"))
    if shared := sorted(room for _, room in train & test):
        report.notes.append(f"Training and test recordings share room {format_truncated_list(shared)}.")


def _report_label_direction_errors(
    results: dict[Recording, RecordingReport], microphone: Microphone, report: CheckReport
) -> None:
    """Check the corpus, then each room and recording, because a single session may be misconfigured."""
    format = microphone.format.upper()
    if microphone.format == "stereo":
        _report_swapped_stereo_channels(results, report)
        return
    undiagnosed = {r: f.directions[microphone.format] for r, f in results.items() if microphone.format in f.directions}

    def diagnose_subset_directions(name: str, recordings: Sequence[Recording], is_corpus: bool = False) -> float | None:
        pairs = np.concatenate([np.zeros((2, 0, 3)), *(undiagnosed[r] for r in recordings if r in undiagnosed)], 1)
        if pairs.shape[1] < (MIN_FRAMES if is_corpus else _MIN_SUBSET_FRAMES):
            return None
        diagnosis = diagnose_direction_error(pairs[0], pairs[1], microphone)
        if cause := diagnosis.cause:
            message = f"In {name}, labels and {format} directions are {diagnosis.error:.0f} degrees apart: {cause}"
            (report.faults if is_corpus or diagnosis.is_swap else report.notes).append(message)
            for recording in recordings:
                undiagnosed.pop(recording, None)
        return diagnosis.error

    rooms, names = defaultdict(list), get_room_names(undiagnosed)
    for recording in undiagnosed:
        rooms[names[recording.id]].append(recording)
    error = diagnose_subset_directions("the corpus", list(undiagnosed), is_corpus=True)
    if error is None:
        report.notes.append(f"{format} directions were not checked: that needs 2 s of isolated events in all channels.")
    elif undiagnosed:
        report.notes.append(f"Isolated {format} events lie a median of {error:.1f} degrees from their labels.")
    if report.direction_error is None:
        report.direction_error = error
    for room in sorted(rooms.keys() - {""}):
        diagnose_subset_directions(f"room {room}", rooms[room])
    for recording in list(undiagnosed):
        diagnose_subset_directions(recording.id, [recording])


def _report_swapped_stereo_channels(results: dict[Recording, RecordingReport], report: CheckReport) -> None:
    """Stereo recorders vary too much for direction estimation, so check only that the labeled side is louder."""
    agreeing, opposed = sum((result.side_counts for result in results.values()), np.zeros(2, int))
    if agreeing + opposed >= MIN_FRAMES and opposed > 2 * agreeing:
        report.faults.append(
            f"In {opposed} of {agreeing + opposed} frames, the louder channel is on the other side from the label. "
            "The azimuth should grow to the left, and the first channel should be the left one."
        )
