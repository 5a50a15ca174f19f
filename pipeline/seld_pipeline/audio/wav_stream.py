"""Reads a WAV stream from a pipe. libsndfile cannot, because it stops at the header's size, which is at most 4 GB."""

import io
import logging
import math
import queue
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

import numpy as np
import soundfile

from seld_data.errors import SeldError
from seld_pipeline.audio.containers import PLACEHOLDER_SIZES, SAMPLE_BYTES
from seld_pipeline.audio.headers import read_track_names

_MAX_HEADER_BYTES = 16 << 20
_READ_BYTES, _MAX_QUEUED_READS = 1 << 16, 256
_STOP_POLL_SECONDS = 0.1
_CONVERSION_ADVICE = "Convert it with: ffmpeg -i INPUT -c:a pcm_f32le -f wav -"

_log = logging.getLogger("seldkit")


class WavStream:
    """Parses the header of `file`, which must be unbuffered, and then reads ahead in a thread.

    Reading ahead keeps a recorder from overrunning while a model loads or a window is computed.

    Attributes:
        sample_rate: In Hz.
        track_names: As `read_track_names` returns them.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        header, block_bytes = self._read_header()
        try:
            with soundfile.SoundFile(io.BytesIO(header)) as parsed:
                self.sample_rate = parsed.samplerate
                self._channel_count, self._subtype = parsed.channels, parsed.subtype
        except soundfile.LibsndfileError:
            raise SeldError(f"The stream's WAV header is invalid. {_CONVERSION_ADVICE}") from None
        self.track_names = read_track_names(io.BytesIO(header))
        if block_bytes != self._channel_count * SAMPLE_BYTES.get(self._subtype, 0):
            raise SeldError(
                "The stream's samples are compressed, or padded as in arecord's S24_LE. Record S16_LE, S24_3LE or "
                f"S32_LE. {_CONVERSION_ADVICE}"
            )
        self._block_bytes, declared_bytes = block_bytes, int.from_bytes(header[-4:], "little")
        self._remaining_bytes = declared_bytes if 0 < declared_bytes < PLACEHOLDER_SIZES.start else math.inf
        self._reads: queue.Queue[bytes] = queue.Queue(_MAX_QUEUED_READS)
        threading.Thread(target=self._read_into_queue, daemon=True).start()

    def iter_chunks(self, stop: threading.Event) -> Iterator[np.ndarray]:
        """Yield float32 (sample, channel) chunks as they arrive, until the stream ends or `stop` is set."""
        pending = b""
        while not stop.is_set():
            try:
                content = self._reads.get(timeout=_STOP_POLL_SECONDS)
            except queue.Empty:
                continue
            if not content:
                has_partial_sample = len(pending) > 1  # one byte may be padding
                has_known_length = self._remaining_bytes < math.inf
                if self._block_bytes <= self._remaining_bytes and (has_known_length or has_partial_sample):
                    _log.warning("The stream is truncated, and was read to its end.")
                return
            pending += content
            byte_count = int(min(len(pending), self._remaining_bytes)) // self._block_bytes * self._block_bytes
            self._remaining_bytes -= byte_count
            if byte_count:
                yield self._decode_samples(pending[:byte_count])
            pending = pending[byte_count:]
            if len(trailer := pending[int(min(len(pending), self._remaining_bytes)) :]) >= 8:
                self._reject_trailing_audio(trailer)
                return

    def _decode_samples(self, content: bytes) -> np.ndarray:
        options = self.sample_rate, self._channel_count, self._subtype, "LITTLE", "RAW"
        with soundfile.SoundFile(io.BytesIO(content), "r", *options) as raw:
            return raw.read(dtype="float32", always_2d=True)

    def _reject_trailing_audio(self, trailer: bytes) -> None:
        """Only metadata chunks may follow the samples."""
        if not re.match(rb"\0?(?!RIFF)([\w ]{4}|ID3)", trailer):
            raise SeldError(
                "The stream continues past the length in its header. Send one WAV stream, not several files. "
                "For a file with an unfinished header, use `seldkit.predict`."
            )

    def _read_into_queue(self) -> None:
        with suppress(OSError, ValueError):  # a failed or closed input ends the stream
            while content := self._file.read(_READ_BYTES):
                self._reads.put(content)
        self._reads.put(b"")

    def _read_header(self) -> tuple[bytes, int]:
        """Return the bytes before the first sample, and the size of one sample of all channels."""
        header, block_bytes = self._read_exactly(12), 0
        if header[:4] not in (b"RIFF", b"RF64") or header[8:] != b"WAVE":
            raise SeldError(f"The stream is not WAV. {_CONVERSION_ADVICE}")
        while (chunk_header := self._read_exactly(8))[:4] != b"data":
            size = int.from_bytes(chunk_header[4:], "little")
            if len(header) + size > _MAX_HEADER_BYTES:
                raise SeldError(f"The stream has no samples in its first 16 MB. {_CONVERSION_ADVICE}")
            content = self._read_exactly(size + size % 2)
            if chunk_header[:4] == b"fmt ":
                block_bytes = int.from_bytes(content[12:14], "little")
            header += chunk_header + content
        return bytes(header + chunk_header), block_bytes

    def _read_exactly(self, byte_count: int) -> bytearray:
        content = bytearray()
        while len(content) < byte_count:
            if not (part := self._file.read(byte_count - len(content))):
                raise SeldError("The stream ended before its WAV header did. Check the program that writes it.")
            content += part
        return content
