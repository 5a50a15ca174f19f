"""Derives a stereo corpus from an FOA corpus, by the rules of the DCASE 2025 task.

A clip is five seconds from a random offset, rotated by a random angle and decoded to two opposed cardioids: left = W +
Y and right = W - Y. Its labels are rotated equally, and their azimuths are folded to the front.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import soundfile

from seld_data.corpus.classes import CLASSES_FILE, format_classes_file, has_class_names
from seld_data.corpus.metadata import METADATA_FILE
from seld_data.corpus.recordings import Corpus, Recording
from seld_data.corpus.source_files import parse_number_after
from seld_data.errors import SeldError
from seld_data.events import Events, format_dcase_csv
from seld_data.geometry import to_vectors
from seld_data.provenance import Provenance, hash_json
from seld_data.row_buffer import RowBuffer
from seld_data.settings import Interval, validate_values
from seld_data.storage.protected_writer import ProtectedWriter, read_ledger
from seld_data.units import LABEL_HOP, LABEL_RATE, SAMPLE_RATE
from seld_pipeline.audio.files import AudioFile, to_float
from seld_pipeline.executor import Executor
from seld_pipeline.reading import open_recording_audio, read_recording_labels, reject_label_overrun

MAX_CLIPS = 1_000_000
_CLIP_FRAMES = 5 * LABEL_RATE
_HALF_WIDTH = math.tan(math.radians(50))  # of the 640x360 pinhole view, at a distance of 1
_HALF_HEIGHT = _HALF_WIDTH * 360 / 640
_OUTPUT_KIND = "stereo clips"


@dataclass(frozen=True)
class StereoReport:
    written: int
    skipped: int  # because they would have clipped


def to_stereo(foa: np.ndarray, degrees: float) -> np.ndarray:
    """Convert (sample, WYZX) to (sample, left and right), after rotating the scene left by `degrees`."""
    angle = math.radians(degrees)
    side = foa[:, 3] * np.float32(math.sin(angle)) + foa[:, 1] * np.float32(math.cos(angle))
    return np.column_stack([foa[:, 0] + side, foa[:, 0] - side])


def extract_clip_labels(events: Events, start: int, degrees: int) -> Events:
    """The events of the clip at label frame `start`, rotated by `degrees`, with their onscreen flags."""
    first, last = events.frame.searchsorted([start, start + _CLIP_FRAMES])
    table = events.table[first:last] + [-start, 0, 0, degrees, 0, 0]
    # The official flag is set if the label's pixel in a 360x180 panorama touches the view. That pixel's center is half
    # a degree below the label in both angles, and bilinear interpolation extends it by one degree.
    angles = np.abs((table[:, 3:5].round() + 179.5) % 360 - 180)
    x, y, z = to_vectors(*(angles - 1).clip(0).T).T
    return Events.of(*table.T, onscreen=(np.abs(y) <= x * _HALF_WIDTH) & (np.abs(z) <= x * _HALF_HEIGHT))


def cut_stereo(corpus: Corpus, out: Path, clips: int, seed: int = 0, force: bool = False) -> StereoReport:
    """Write up to `clips` clips, drawn evenly over the labeled FOA audio. Each keeps its split and room."""
    validate_values({"clips": clips}, {"clips": Interval(1, MAX_CLIPS)})
    recordings = [recording for recording in corpus.recordings if recording.foa and recording.labels]
    files = [open_recording_audio(recording, "foa") for recording in recordings]
    start_counts = np.array([max(0, file.samples // LABEL_HOP - _CLIP_FRAMES + 1) for file in files], np.int64)
    if clips > 360 * start_counts.sum():
        raise SeldError(f"There is too little labelled FOA audio for {clips} different clips of five seconds.")
    # Each integer encodes a recording, a start frame and an angle, so that no clip is drawn twice.
    drawn = np.sort(np.random.default_rng(seed).choice(360 * start_counts.sum(), clips, replace=False))
    offsets = 360 * (start_counts.cumsum() - start_counts)
    draws = np.split(drawn, drawn.searchsorted(offsets[1:]))
    names = [recording.id + _format_room_suffix(recording) for recording in recordings]
    provenance = Provenance(settings=hash_json(clips, seed), data=hash_json(names))
    _prepare_output_directory(out, corpus, provenance, force)
    tasks = {
        recording.id: partial(_cut_stereo_clips, recording, file, file_draws - offset, corpus.classes, out, force)
        for recording, file, file_draws, offset in zip(recordings, files, draws, offsets, strict=True)
    }
    written = 0

    def add_written_count(_: str, result: int | SeldError) -> None:
        nonlocal written
        if isinstance(result, SeldError):
            raise result
        written += result

    Executor().run_tasks(tasks, "cutting", "recording", on_result=add_written_count)
    return StereoReport(written, clips - written)


def _format_room_suffix(recording: Recording) -> str:
    """The end of the name of the clips' directory. It is "" unless the room must be stated in a seldkit.toml.

    The room is hashed, because a word in its name, such as "test", could be taken for a split.
    """
    if not recording.room or recording.room == parse_number_after("room", recording.id):
        return ""
    return f"-{hash_json(recording.room)[:8]}"


def _prepare_output_directory(out: Path, corpus: Corpus, provenance: Provenance, force: bool) -> None:
    """`out` must be empty, or contain an earlier attempt with the same `provenance`."""
    writer, ledger_entries = ProtectedWriter(_OUTPUT_KIND, force, out), read_ledger(out).get(METADATA_FILE)
    if any(out.glob("[!.]*")) and not (ledger_entries and ledger_entries[-1].origin == provenance):
        raise SeldError(f"{out} contains other files, or clips cut with different options. Choose another `out=...`.")
    writer.write_text(out / METADATA_FILE, 'format = "stereo"\ndistance_unit = "cm"\n', provenance)
    if has_class_names(corpus):
        writer.write_text(out / CLASSES_FILE, format_classes_file(corpus.classes), provenance)
    for split, room, suffix in {(r.split, r.room, _format_room_suffix(r)) for r in corpus.recordings if r.labels}:
        room_line = f"room = {json.dumps(room, ensure_ascii=False)}\n" if suffix else ""
        writer.write_text(
            out / "stereo_dev" / f"dev-{split}{suffix}" / METADATA_FILE, f'split = "{split}"\n{room_line}'
        )


def _cut_stereo_clips(
    recording: Recording, file: AudioFile, draws: np.ndarray, classes: Sequence[str], out: Path, force: bool
) -> int:
    """Return the number of clips written."""
    writer, written = ProtectedWriter(_OUTPUT_KIND, force, out), 0
    directory = f"dev-{recording.split}{_format_room_suffix(recording)}"
    try:
        events = read_recording_labels(recording, classes)
        reject_label_overrun(recording, events, file.samples)
        for draw, foa in zip(draws.tolist(), _iter_clip_samples(file, draws // 360), strict=True):
            start, degrees = divmod(draw, 360)
            stereo, name = to_stereo(foa, degrees), f"{recording.id}_deg{degrees:03d}_start{start:04d}"
            if np.abs(stereo).max() < 1:
                with writer.write_file(out / "stereo_dev" / directory / f"{name}.wav") as temporary_path:
                    soundfile.write(temporary_path, stereo, SAMPLE_RATE, "PCM_16", format="WAV")
                text = format_dcase_csv(extract_clip_labels(events, start, degrees), "labels-2025")
                writer.write_text(out / "metadata_dev" / directory / f"{name}.csv", text)
                written += 1
    except (SeldError, OSError, soundfile.LibsndfileError) as error:
        raise SeldError(f"Cannot cut {recording.id} into {out}: {error}") from None
    return written


def _iter_clip_samples(file: AudioFile, starts: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the five seconds from each of the ascending label frames `starts`, in one pass over `file`."""
    chunks, buffer = file.iter_chunks(), RowBuffer()
    for start in (starts * LABEL_HOP).tolist():
        while len(buffer) < start + _CLIP_FRAMES * LABEL_HOP:
            buffer.discard_rows_before(start)
            buffer.append_rows(to_float(next(chunks)))
        yield buffer[start : start + _CLIP_FRAMES * LABEL_HOP]
