"""Inspects the audio, labels and video of one recording."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from seld_data.corpus.recordings import Recording
from seld_data.errors import SeldError
from seld_data.events import NO_EVENTS, Events
from seld_data.geometry import compute_angle
from seld_data.units import LABEL_HOP, LABEL_RATE, SAMPLE_RATE, TRACKS
from seld_pipeline.audio.arrays import get_array_backend
from seld_pipeline.audio.files import AudioFile, align_chunk_lengths, to_float
from seld_pipeline.audio.fingerprinting import AudioFingerprinter
from seld_pipeline.audio.format_check import DEAD_POWER_RATIO
from seld_pipeline.locate.steering import Microphone, compute_direction_votes, find_peak_directions
from seld_pipeline.reading import is_format_stated, open_recording_audio, read_recording_labels, reject_label_overrun

_MAX_CLIPPED_FRACTION = 0.1  # of label frames; brief clipping gets only a note
_MIN_POOLING_COSINE = np.cos(np.radians(10))  # between the labels of frames whose votes are pooled
_EXCERPT_FRAMES = 4  # consecutive frames of isolated events
_INITIAL_EXCERPTS, _MAX_EXCERPTS = 5, 150  # the maximum is used if the initial ones disagree with the labels
_AGREEMENT_DEGREES = 15  # the median error below which the initial excerpts suffice
_ONES = np.ones(LABEL_HOP, np.float32)


@dataclass
class RecordingReport:
    seconds: float = 0.0
    class_frames: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    overlap_frames: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # with 0, 1, 2... sources
    dropped_rows: int = 0  # rows beyond the three tracks of a class
    fingerprints: dict[str, np.ndarray] = field(default_factory=dict)  # by format
    directions: dict[str, np.ndarray] = field(default_factory=dict)  # by format: (measured or labeled, frame, xyz)
    side_counts: np.ndarray = field(default_factory=lambda: np.zeros(2, int))  # stereo frames: agreeing, opposed
    silent_z_path: str = ""  # the FOA file, if its Z channel is silent and it is not stated as horizontal
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def inspect_recording(
    recording: Recording, classes: Sequence[str], microphones: Mapping[str, Microphone], listed_as: str
) -> RecordingReport:
    """Read all of a recording's files, its audio in the format of each of the `microphones`."""
    report, events = RecordingReport(), NO_EVENTS
    try:
        if recording.labels:
            events = read_recording_labels(recording, classes, stereo=bool(recording.stereo))
    except SeldError as error:
        report.faults.append(str(error))
    lengths = {}
    for format, microphone in microphones.items():
        try:
            if path := recording.get_path("audio", format):
                file = open_recording_audio(recording, format, listed_as)
                _add_audio_findings(file, microphone, events, report, is_format_stated(format, recording.metadata))
                lengths[path] = report.seconds = file.samples / SAMPLE_RATE
                if len(lengths) == 1:
                    reject_label_overrun(recording, events, file.samples)
        except SeldError as error:
            report.faults.append(str(error))
    if lengths and max(lengths.values()) - min(lengths.values()) > 0.5:
        report.faults.append(" but ".join(f"{path} lasts {seconds:.1f} s" for path, seconds in lengths.items()) + ".")
    if recording.video and (recording.foa or recording.mic):
        _add_video_findings(recording.video, report)
    report.class_frames = np.bincount(events.label[events.track == 0], minlength=len(classes))
    report.overlap_frames = np.bincount(np.bincount(events.frame))
    report.dropped_rows = int((events.track >= TRACKS).sum())
    return report


def _add_audio_findings(
    file: AudioFile, microphone: Microphone, events: Events, report: RecordingReport, is_stated: bool
) -> None:
    fingerprinter = AudioFingerprinter(microphone.format)
    isolated = events[(np.bincount(events.frame)[events.frame] == 1) & (events.frame < file.samples // LABEL_HOP)]
    sampled = _sample_excerpts(isolated, _INITIAL_EXCERPTS)
    selected, powers, clipped, start = [], [], 0, 0
    for frames in _iter_frame_batches(fingerprinter.process_chunks(file.iter_chunks())):
        scale = 2**15 if frames.dtype == np.int16 else 1
        values = frames.astype(np.float32, copy=False)
        powers.append((np.vecdot(values, values) - (values @ _ONES) ** 2 / LABEL_HOP) / scale**2)
        # Unclipped floats may exceed 1, so a plateau is required.
        if max(frames.max(), -float(frames.min())) >= 0.999 * scale:
            clipped += int(((np.abs(values[..., 1:]) >= 0.999 * scale) & (np.diff(values) == 0)).any((0, 2)).sum())
        selected.append(_select_label_frames(frames, start, sampled.frame))
        start += frames.shape[1]
    report.fingerprints[microphone.format], power = fingerprinter.get_fingerprint(), np.concatenate(powers, 1).clip(0)
    dead = np.flatnonzero(power.sum(1) <= DEAD_POWER_RATIO * power.sum(1).max())
    has_silent_z = microphone.format == "foa" and dead.tolist() == [2]
    is_horizontal = has_silent_z or file.order.endswith("horizontal")
    if has_silent_z:
        report.silent_z_path = file.path
    if len(dead) and not has_silent_z:
        report.faults.append(f"{file.path} has a dead channel: {', '.join(map(str, dead + 1))}, counting from 1.")
    elif not is_stated and (mismatch := fingerprinter.describe_format_mismatch(allow_horizontal=True)):
        report.faults.append(f"{file.path} {mismatch}")
    elif len(isolated) and (
        microphone.format == "foa" or (microphone.format == "mic" and _has_correlated_envelopes(power))
    ):
        pairs = _measure_directions(np.concatenate(selected, 1), microphone, sampled, is_horizontal)
        if len(sampled) < len(isolated) and not _are_directions_consistent(pairs, microphone):
            sampled = _sample_excerpts(isolated, _MAX_EXCERPTS)
            pairs = _measure_directions(_read_frames(file, sampled.frame), microphone, sampled, is_horizontal)
        report.directions[microphone.format] = pairs
    if microphone.format == "stereo":
        lateral = isolated[np.abs(isolated.vectors[:, 1]) > 0.5]
        level_ratio = np.log((power[0] + 1e-20) / (power[1] + 1e-20))[lateral.frame] * np.sign(lateral.vectors[:, 1])
        report.side_counts = np.array([(level_ratio > 0.5).sum(), (level_ratio < -0.5).sum()])
    if clipped:
        is_fault = clipped > max(LABEL_RATE, _MAX_CLIPPED_FRACTION * start)
        (report.faults if is_fault else report.notes).append(f"{file.path} is clipping in {clipped} of {start} frames.")


def _has_correlated_envelopes(power: np.ndarray) -> bool:
    """Whether the (channel, frame) `power` comes from one scene, rather than independent noise in each channel."""
    changes = power - power.mean(1, keepdims=True)
    first, others = changes[0], changes[1:].sum(0)
    return bool(first @ others > 0.6 * np.linalg.norm(first) * np.linalg.norm(others))


def _iter_frame_batches(chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Regroup (sample, channel) chunks into (channel, frame, sample) batches of whole label frames."""
    arrays = get_array_backend("cpu")
    for chunk in align_chunk_lengths(chunks, LABEL_HOP):
        if len(chunk) >= LABEL_HOP:
            yield arrays.make_contiguous(arrays.transpose_chunk(chunk)).reshape(chunk.shape[1], -1, LABEL_HOP)


def _sample_excerpts(isolated: Events, excerpt_count: int) -> Events:
    """`excerpt_count` evenly spaced excerpts of consecutive rows, or all rows if there are too few."""
    if len(isolated) <= excerpt_count * _EXCERPT_FRAMES:
        return isolated
    starts = np.linspace(0, len(isolated) - _EXCERPT_FRAMES, excerpt_count).astype(int)
    return isolated[(starts[:, None] + np.arange(_EXCERPT_FRAMES)).ravel()]


def _select_label_frames(frames: np.ndarray, start: int, indices: np.ndarray) -> np.ndarray:
    """The float32 frames at `indices` within a (channel, frame, sample) batch that begins at frame `start`."""
    return to_float(frames[:, indices[(indices >= start) & (indices < start + frames.shape[1])] - start])


def _read_frames(file: AudioFile, indices: np.ndarray) -> np.ndarray:
    """The label frames at the ascending `indices`, as float32 (channel, frame, sample)."""
    selected, start = [], 0
    for frames in _iter_frame_batches(file.iter_chunks()):
        selected.append(_select_label_frames(frames, start, indices))
        start += frames.shape[1]
    return np.concatenate(selected, 1)


def _measure_directions(frames: np.ndarray, microphone: Microphone, labels: Events, is_horizontal: bool) -> np.ndarray:
    """(measured or labeled, frame, xyz) directions for the (channel, frame, sample) audio of the rows of `labels`.

    Votes are pooled over frames within half a second that have similar labels. With `is_horizontal`, both
    directions are reduced to their azimuths.
    """
    times, labeled = labels.frame, labels.vectors
    pooled = (np.abs(times[:, None] - times) <= LABEL_RATE // 2) & (labeled @ labeled.T > _MIN_POOLING_COSINE)
    weights = compute_direction_votes(frames.reshape(len(frames), -1).T, microphone)
    measured = find_peak_directions(pooled.astype(np.float32) @ weights)
    pairs = np.stack([measured, labeled]) * [1, 1, 0 if is_horizontal else 1]
    lengths = np.linalg.norm(pairs, axis=2, keepdims=True)
    return (pairs / lengths.clip(1e-20))[:, lengths.all((0, 2))]


def _are_directions_consistent(pairs: np.ndarray, microphone: Microphone) -> bool:
    return bool(
        pairs.size and np.median(compute_angle(*microphone.fold_ambiguous_directions(pairs))) < _AGREEMENT_DEGREES
    )


def _add_video_findings(path: str, report: RecordingReport) -> None:
    from seld_pipeline.visual.video import iter_frames, read_duration

    try:
        seconds = read_duration(path)
        next(iter_frames(path, LABEL_RATE))  # raises unless the video is a panorama
    except SeldError as error:
        report.faults.append(str(error))
    else:
        if seconds is not None and seconds < report.seconds - 0.5:
            report.notes.append(f"{path} ends at {seconds:.1f} s, before its audio at {report.seconds:.1f} s.")
