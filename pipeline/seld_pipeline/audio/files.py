"""Reads audio files at 24 kHz, in (sample, channel) chunks. Ambisonics is always converted to ACN/SN3D (W, Y, Z, X)."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from seld_data.errors import SeldError, format_count
from seld_data.metadata_settings import ORDERS
from seld_data.units import CHANNELS, LABEL_HOP, MAX_HOURS, SAMPLE_RATE
from seld_pipeline.audio.containers import FfmpegReader, LibsndfileReader, open_reader
from seld_pipeline.audio.headers import infer_ambisonic_order

MAX_AMPLITUDE = 200.0  # beyond this, magnitudes overflow half precision
FROM_FUMA = np.diag([2**0.5, 1, 1, 1]).astype(np.float32)[:, [0, 2, 3, 1]]  # W X Y Z to W Y Z X
# The rows are cardioids that face front left up, front right down, back left down and back right up.
_CAPSULE_SIGNS = np.array([[1, 1, 1, 1], [1, -1, -1, 1], [1, 1, -1, -1], [1, -1, 1, -1]])
FROM_N3D = np.diag([1, 3**-0.5, 3**-0.5, 3**-0.5]).astype(np.float32)
_TO_ACN = {
    "fuma": FROM_FUMA,
    "n3d": FROM_N3D,
    "a-format": (_CAPSULE_SIGNS * [1, 3**0.5, 3**0.5, 3**0.5] / 2).astype(np.float32),
    "horizontal": np.eye(CHANNELS, dtype=np.float32),
    "fuma-horizontal": FROM_FUMA,
}
# Track names state the channel order, but neither the normalization of ACN nor whether Z is silent.
_HEADER_ORDERS = {"n3d": "acn", "horizontal": "acn", "fuma-horizontal": "fuma"}
_HEADER_DESCRIPTIONS = {"acn": "AmbiX", "fuma": "B-format, which is FuMa", "a-format": "A-format"}
_ECHO_SAMPLES, _ECHO_GAIN = 960, 0.45  # one STFT window, and the level of Z in a reverberant room
EIGENMIKE = "6,10,26,22"  # the capsules that make STARSS's MIC format

_log = logging.getLogger("seldkit")


@dataclass(frozen=True)
class AudioFile:
    """A validated file and its read options. See `open_audio` for the fields."""

    path: str
    samples: int  # at 24 kHz
    order: str = "acn"
    channels: str = ""
    is_corrected: bool = False  # whether timestamps or chunk sizes override the samples as the decoder gives them

    def iter_chunks(self) -> Iterator[np.ndarray]:
        """Yield (samples, channels) arrays: float32 in [-1, 1), or int16 for 16-bit files that need no conversion."""
        with open_reader(self.path) as reader:
            use_int16 = (reader.subtype, reader.rate) == ("PCM_16", SAMPLE_RATE) and self.order not in _TO_ACN
            chunks = self._read_chunks(reader, "int16" if use_int16 else "float32")
            if reader.rate != SAMPLE_RATE:
                chunks = _resample_chunks(chunks, reader.rate)
            yield from map(SilentZFiller(self.order).process_chunk, chunks)

    def _read_chunks(self, reader: LibsndfileReader | FfmpegReader, dtype: str) -> Iterator[np.ndarray]:
        min_samples, read_count = -(-self.samples * reader.rate // SAMPLE_RATE), 0
        # The longest input that resamples to self.samples.
        max_samples = -(-(self.samples + 1) * reader.rate // SAMPLE_RATE) - 1
        for chunk in reader.read(dtype, max_samples):
            read_count += len(chunk)
            chunk = convert_channels(chunk, self.order, self.channels)
            if reader.subtype in ("FLOAT", "DOUBLE") and not np.abs(chunk).max(initial=0) < MAX_AMPLITUDE:
                raise SeldError(f"{self.path} has samples that are NaN or far outside -1 to 1. Export it again.")
            yield chunk
        if read_count < min_samples:
            raise SeldError(
                f"{self.path} is damaged: {min_samples - read_count} samples cannot be decoded. Replace it."
            )


def to_float(chunk: np.ndarray) -> np.ndarray:
    """Convert a chunk from `AudioFile.iter_chunks` to float32 in [-1, 1)."""
    return chunk * np.float32(2**-15) if chunk.dtype == np.int16 else chunk


def align_chunk_lengths(chunks: Iterable[np.ndarray], multiple: int) -> Iterator[np.ndarray]:
    """Regroup `chunks` so that each length is a multiple of `multiple`, except for a shorter final remainder."""
    pending: list[np.ndarray] = []
    for chunk in chunks:
        pending.append(chunk)
        if end := sum(map(len, pending)) // multiple * multiple:
            joined = np.concatenate(pending) if len(pending) > 1 else chunk
            pending = [joined[end:]] if end < len(joined) else []
            yield joined[:end]
    if any(map(len, pending)):
        yield np.concatenate(pending)


def convert_channels(samples: np.ndarray, order: str = "", channels: str = "") -> np.ndarray:
    """Select `channels` from a (sample, channel) array, then convert them from `order` to ACN/SN3D."""
    if channels:
        samples = samples.take(_parse_channel_indices(channels), 1)
    return samples @ _TO_ACN[order] if order in _TO_ACN else samples


def _parse_channel_indices(channels: str) -> list[int]:
    """Convert a 1-based list such as "6,10,26,22" to 0-based indices."""
    if re.fullmatch(r" *\d{1,4} *(, *\d{1,4} *)*", channels):
        indices = [int(number) - 1 for number in channels.split(",")]
        if min(indices) >= 0 and len({*indices}) == len(indices):
            return indices
    raise SeldError(f"audio.channels lists different channels, counting from 1, such as 1,2,3,4; got {channels!r}.")


def validate_channel_selection(
    name: str, file_channels: int, channels: str = "", required_count: int = CHANNELS
) -> None:
    """Raise unless selecting `channels` from the `file_channels` of the audio `name` leaves `required_count`."""
    problem = f"{name} has {format_count(file_channels, 'channel')}"
    if channels and len(_parse_channel_indices(channels)) != required_count:
        raise SeldError(f"audio.channels={channels} must list {required_count} channels, as this format has.")
    if channels and max(_parse_channel_indices(channels)) >= file_channels:
        raise SeldError(f"{problem}, so audio.channels={channels} cannot be picked from it.")
    if not channels and file_channels != required_count:
        advice = _format_channel_advice(file_channels, required_count)
        raise SeldError(f"{problem}, and this format needs {required_count}. {advice}.")


def _format_channel_advice(file_channels: int, required_count: int) -> str:
    """Suggest channel numbers only together with their recorder, because wrong numbers would go undetected."""
    if file_channels == 1:
        return "If each microphone has a file, pass them all, named as in take_ch1.wav and take_ch2.wav"
    if file_channels < required_count:
        return "Check the file, its format and audio.array"
    advice = "list the microphones' channels in order, counting from 1, in the setting audio.channels"
    if required_count == 2:
        return f"No two FOA channels are left and right, so convert FOA with `seldkit.cut_stereo`. Otherwise, {advice}"
    if required_count != CHANNELS:
        return f"To pick them, {advice}"
    if file_channels == 32:
        setting = f'`settings={{"audio.channels": "{EIGENMIKE}"}}`'
        return f"If it is an Eigenmike's, its MIC format is {setting}. Otherwise, {advice}"
    setting = '`settings={"audio.channels": "1,2,3,4"}`'
    return f"If it starts with ambisonics, its FOA format is {setting}. For MIC, {advice}"


def _resample_chunks(chunks: Iterator[np.ndarray], rate: int) -> Iterator[np.ndarray]:
    import soxr

    first = next(chunks)
    stream = soxr.ResampleStream(rate, SAMPLE_RATE, first.shape[1])
    yield stream.resample_chunk(first)
    yield from map(stream.resample_chunk, chunks)
    yield stream.resample_chunk(first[:0], last=True)


class SilentZFiller:
    """If `order` is horizontal-only, replaces Z by an echo of W. One instance serves one recording.

    Models expect some sound in Z. The echo is uncorrelated with the current frame of W, so it implies no elevation.
    """

    def __init__(self, order: str) -> None:
        self._is_horizontal, self._pending = order.endswith("horizontal"), np.zeros(_ECHO_SAMPLES, np.float32)

    def process_chunk(self, chunk: np.ndarray) -> np.ndarray:
        """`chunk` is the next (sample, channel) audio, at 24 kHz and in ACN order."""
        if not self._is_horizontal:
            return chunk
        echo, self._pending = np.split(np.concatenate([self._pending, _ECHO_GAIN * chunk[:, 0]]), [len(chunk)])
        return np.column_stack([chunk[:, :2], echo, chunk[:, 3]])


def get_track_name_order(source: str, track_names: Sequence[str], channels: str = "") -> str:
    """The order that the `track_names` of `source` state for the selected `channels`, or ""."""
    return infer_ambisonic_order(source, track_names, _parse_channel_indices(channels) if channels else range(CHANNELS))


def read_header_channel_order(path: str, channels: str = "") -> str:
    """The order that the file's header states for the selected `channels`: "acn", "fuma", "a-format" or ""."""
    with open_reader(path) as reader:
        return get_track_name_order(path, reader.track_names, channels)


def resolve_channel_order(source: str, header_order: str, order: str) -> str:
    """The `order` that the user stated, or else the header's, or else "acn". Raises SeldError if the two disagree."""
    if header_order and order and header_order != _HEADER_ORDERS.get(order, order):
        raise SeldError(
            f"The header of {source} says {_HEADER_DESCRIPTIONS[header_order]}, but audio.order is {order}. Read it as "
            f'FOA with `settings={{"audio.order": "{header_order}"}}`, or export a plain WAV if its header is wrong.'
        )
    return order or header_order or "acn"


def open_audio(path: str, order: str = "", channels: str = "", count: int = CHANNELS) -> AudioFile:
    """Validate an audio file or a video's audio stream, and get its length. For most files only the header is read.

    Args:
        order: one of `ORDERS`. With "", the header's order, or else ACN (no conversion).
        channels: the 1-based channels to select, such as "1,2,3,4". With "", all channels.
        count: the channel count of the format.
    """
    if order and order not in ORDERS:
        raise SeldError(f"audio.order is one of {', '.join(ORDERS)}; got {order!r}.")
    with open_reader(path) as reader:
        validate_channel_selection(path, reader.channels, channels, count)
        samples = reader.count_samples() * SAMPLE_RATE // reader.rate
    header_order = get_track_name_order(path, reader.track_names, channels) if count == CHANNELS else ""
    order = resolve_channel_order(path, header_order, order)
    if order != "acn" and count != CHANNELS:
        raise SeldError(f'{path} is {order} ambisonics, which needs four channels. Use `format="foa"`.')
    if samples < LABEL_HOP:
        raise SeldError(f"{path} is shorter than one label frame of 0.1 s. Replace or remove it.")
    if samples > MAX_HOURS * 3600 * SAMPLE_RATE:
        raise SeldError(f"{path} is longer than {MAX_HOURS} hours, or does not state its length. Export it in parts.")
    if reader.defect:
        _log.warning("%s %s, at %.1f s.", path, reader.defect, samples / SAMPLE_RATE)
    return AudioFile(path, samples, order, channels, reader.is_corrected)
