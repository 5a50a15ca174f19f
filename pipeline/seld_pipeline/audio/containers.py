"""Sample readers: libsndfile for audio files, and FFmpeg for the audio stream of a video."""

import io
import itertools
import os
import re
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import soundfile

from seld_data.channel_files import list_channel_files
from seld_data.errors import SeldError
from seld_pipeline.audio.headers import HeaderChunk, iter_header_chunks, read_track_names

if TYPE_CHECKING:
    from av import AudioFrame

CHUNK_SAMPLES = 120_000
_UNKNOWN_FORMAT = 1  # libsndfile's error code
# libsndfile opens a truncated file without an error, and reports the size mismatch only in its log.
_SIZE_MISMATCH = re.compile(r"(?:^data|Data [Ss]ize|^riff|Riff size|SSND) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_OGG_TRUNCATED = re.compile(r"Last page lacks an end-of-stream bit|Junk after the last page")
PLACEHOLDER_SIZES = range(0x7FFF_0000, 2**32)  # declared by programs that write to a pipe
_MAX_OVERLAP_SECONDS = 1.0  # a larger backward step in timestamps is a reset, as in concatenated files
_TRUNCATED = "is truncated, and is read to its end"
SAMPLE_BYTES = {"PCM_U8": 1, "PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}


class _OffsetFile(io.FileIO):
    """A view of a file in which byte `start` has offset 0."""

    def __init__(self, path: str, start: int) -> None:
        super().__init__(path)
        self._start = start
        self.seek(0)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return super().seek(offset + self._start if whence == os.SEEK_SET else offset, whence) - self._start

    def tell(self) -> int:
        return super().tell() - self._start


def _list_header_chunks(path: str) -> list[HeaderChunk]:
    with open(path, "rb") as header:
        return list(iter_header_chunks(header))


def _find_unfinalized_data_offset(path: str, file: soundfile.SoundFile) -> int:
    """The byte offset of the samples, if they extend past the size in the WAV header; otherwise 0."""
    if file.format not in ("WAV", "WAVEX", "RF64") or file.subtype not in SAMPLE_BYTES:
        return 0
    declared, size = file.frames * file.channels * SAMPLE_BYTES[file.subtype], os.path.getsize(path)
    if size - declared < 1_024:
        return 0
    if not (start := next((chunk.start for chunk in _list_header_chunks(path) if chunk.name == b"data"), 0)):
        return 0
    with open(path, "rb") as raw:
        end = raw.seek(start + declared + declared % 2)
        next_header = raw.read(8)
    if size - end < 1_024 or next_header.startswith(b"ID3"):
        return 0
    is_chunk = re.fullmatch(rb"[\w ]{4}", next_header[:4]) and end + struct.unpack("<I", next_header[4:])[0] <= size
    return 0 if is_chunk else start


class LibsndfileReader:
    """Reads any format that libsndfile supports. `stack` closes the file."""

    def __init__(self, path: str, stack: ExitStack) -> None:
        self._path, self._file = path, stack.enter_context(soundfile.SoundFile(path))
        self.rate, self.channels, self.subtype = self._file.samplerate, self._file.channels, self._file.subtype
        log = self._file.extra_info
        sizes = [(int(declared), int(actual)) for declared, actual in _SIZE_MISMATCH.findall(log)]
        self.defect = ""  # how the file differs from its header
        if _OGG_TRUNCATED.search(log) or any(
            declared > actual + 8 and declared not in PLACEHOLDER_SIZES for declared, actual in sizes
        ):
            self.defect = _TRUNCATED
        elif start := _find_unfinalized_data_offset(path, self._file):
            data_file = stack.enter_context(_OffsetFile(path, start))
            raw = soundfile.SoundFile(data_file, "r", self.rate, self.channels, self.subtype, "LITTLE", "RAW")
            self._file = stack.enter_context(raw)
            self.defect = "has a header that was never finalised, and is read to its end"
        self._frame_count = self._file.frames
        if self._file.format == "W64" and self.subtype in SAMPLE_BYTES:  # libsndfile reads later chunks as samples
            for chunk, following in itertools.pairwise(_list_header_chunks(path)):
                if chunk.name == b"data" and following.is_complete:
                    self._frame_count = chunk.size // (self.channels * SAMPLE_BYTES[self.subtype])
        self.is_corrected = self._frame_count != self._file.frames  # whether it differs from the library's reading

    @cached_property
    def track_names(self) -> list[str]:
        with open(self._path, "rb") as header:
            return read_track_names(header)

    def count_samples(self) -> int:
        """A compressed file whose declared last sample is missing is decoded to count its samples."""
        file = self._file
        if file.format not in ("FLAC", "OGG", "MP3") or not file.frames:
            return self._frame_count
        with suppress(soundfile.LibsndfileError):
            file.seek(file.frames - 1)
            if len(file.read(1)):
                return file.frames
        self.defect, count = _TRUNCATED, 0
        with soundfile.SoundFile(self._path) as decoder, suppress(soundfile.LibsndfileError):
            while len(chunk := decoder.read(1_024, "float32")):
                count += len(chunk)
        return count

    def read(self, dtype: str, length: int) -> Iterator[np.ndarray]:
        """Yield at most `length` samples, in (sample, channel) chunks."""
        length = min(length, self._frame_count)
        while length and len(chunk := self._file.read(min(length, CHUNK_SAMPLES), dtype, always_2d=True)):
            length -= len(chunk)
            yield chunk


class FfmpegReader:
    """Reads the audio stream with the most channels from a container that only FFmpeg supports."""

    subtype, defect, is_corrected = "FLOAT", "", False

    def __init__(self, path: str, stack: ExitStack) -> None:
        from seld_pipeline.media import open_container

        self._path, self._container = path, stack.enter_context(open_container(path, "audio"))
        self._stream = max(self._container.streams.audio, key=lambda stream: stream.cctx.channels)
        self.rate, self.channels = self._stream.cctx.rate, self._stream.cctx.channels
        if self._stream.cctx.name == "alac":  # it has no padding, but FFmpeg would trim its last packet in a CAF file
            self._stream.cctx.options = {"flags2": "+skip_manual"}
        self.track_names: list[str] = []
        if not all(chunk.is_complete for chunk in _list_header_chunks(path)):
            self.defect = _TRUNCATED

    def _iter_frames(self) -> Iterator[tuple[int, "AudioFrame"]]:
        """Yield each frame after the samples of silence that its timestamp requires, or minus those that overlap."""
        from seld_pipeline.media import TIMESTAMP_TOLERANCE, get_start_time

        start_time, position, overlaps = float(get_start_time(self._container)), 0, False
        for frame in self._container.decode(self._stream):
            gap = 0 if frame.time is None else round((frame.time - start_time) * self.rate) - position
            if gap < -_MAX_OVERLAP_SECONDS * self.rate:
                raise SeldError(
                    f"The audio timestamps of {self._path} go back by {-gap / self.rate:.1f} s at "
                    f"{position / self.rate:.1f} s. Export its audio as WAV."
                )
            if abs(gap) <= TIMESTAMP_TOLERANCE * self.rate and not overlaps:
                gap = 0
            overlaps, gap = gap < -frame.samples, max(gap, -frame.samples)
            self.is_corrected |= gap != 0
            position += gap + frame.samples
            yield gap, frame

    def count_samples(self) -> int:
        """Decodes the stream, because a container's declared duration is approximate."""
        return sum(gap + frame.samples for gap, frame in self._iter_frames())

    def read(self, dtype: str, length: int) -> Iterator[np.ndarray]:
        """As `LibsndfileReader.read`, but always float32."""
        import av

        converter = av.AudioResampler("flt")
        for gap, decoded in self._iter_frames():
            sizes = (min(CHUNK_SAMPLES, gap - start) for start in range(0, gap, CHUNK_SAMPLES))
            silence = (np.zeros((size, self.channels), np.float32) for size in sizes)
            samples = [frame.to_ndarray().reshape(-1, self.channels) for frame in converter.resample(decoded)]
            for chunk in itertools.chain(silence, (part[max(0, -gap) :] for part in samples)):
                yield chunk[:length]
                if (length := length - len(chunk)) <= 0:
                    return


class ChannelFilesReader(LibsndfileReader):
    """Reads one mono file per channel as one recording. See `seld_data.channel_files`."""

    def __init__(self, paths: list[str], stack: ExitStack) -> None:
        super().__init__(paths[0], stack)
        self._readers = [LibsndfileReader(path, stack) for path in paths]
        self._paths, self.channels, self.track_names = paths, len(paths), []
        for path, reader in zip(paths, self._readers, strict=True):
            if (reader.channels, reader.rate, reader.subtype) != (1, self.rate, self.subtype):
                raise SeldError(
                    f"{path} must be mono, with the sample rate and sample type of the other channel files of its "
                    "recording. Export them together."
                )

    def count_samples(self) -> int:
        counts = [reader.count_samples() for reader in self._readers]
        if min(counts) != max(counts):
            raise SeldError(
                f"{self._paths[counts.index(min(counts))]} is shorter than {self._paths[counts.index(max(counts))]}, "
                "so the channels may not be synchronized. Export them together."
            )
        return counts[0]

    def read(self, dtype: str, length: int) -> Iterator[np.ndarray]:
        length = min(length, *(reader._frame_count for reader in self._readers))
        return map(np.hstack, zip(*(reader.read(dtype, length) for reader in self._readers), strict=False))


def _is_caf_or_ogg(path: str) -> bool:
    """libsndfile recognizes these containers, but rejects ALAC and FLAC in them, and a CAF of unknown size."""
    with suppress(OSError), open(path, "rb") as file:
        return file.read(4) in (b"caff", b"OggS")
    return False


@contextmanager
def open_reader(path: str) -> Iterator[LibsndfileReader | FfmpegReader]:
    """Open `path` with the reader for its format. Decoding errors are raised as `SeldError`."""
    members = list_channel_files(path)
    for member in members:
        if not os.path.isfile(member):
            raise SeldError(f"There is no audio file {member}.")
    if path.lower().endswith(".raw"):
        raise SeldError(f"{path} has no header with a sample rate and channel count. Export it as WAV.")
    with ExitStack() as stack:
        try:
            try:
                reader: LibsndfileReader | FfmpegReader
                reader = ChannelFilesReader(members, stack) if len(members) > 1 else LibsndfileReader(path, stack)
            except soundfile.LibsndfileError as error:
                if len(members) > 1 or (error.code != _UNKNOWN_FORMAT and not _is_caf_or_ogg(path)):
                    raise
                reader = FfmpegReader(path, stack)
            yield reader
        except soundfile.LibsndfileError as error:
            raise SeldError(f"{path} is not readable audio ({error.error_string.rstrip('.')}). Replace it.") from None
