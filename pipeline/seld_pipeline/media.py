"""Opens FFmpeg containers, for both the audio and the visual package."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction

import av
from av.container import InputContainer

from seld_data.errors import SeldError

TIMESTAMP_TOLERANCE = 0.05  # seconds: half a label frame. Codec delay and rounding cause smaller offsets


@contextmanager
def open_container(path: str, kind: str = "video") -> Iterator[InputContainer]:
    """Open a container that has a stream of `kind`, "video" or "audio". FFmpeg errors are raised as `SeldError`."""
    try:
        if not os.path.getsize(path):
            raise SeldError(f"{path} is not readable {kind} (the file is empty). Replace or remove it.")
        # Disable all protocols, so that a playlist with a video's extension cannot open other files or URLs.
        with open(path, "rb") as file, av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
            if not getattr(container.streams, kind):
                raise SeldError(f"{path} contains no {kind}. Replace or remove it.")
            yield container
    except (av.FFmpegError, OSError) as error:
        raise SeldError(f"{path} is not readable {kind} ({error.strerror}). Replace or remove it.") from None


def get_start_time(container: InputContainer) -> Fraction:
    """The timestamp, in seconds, of the recording's time 0: the start of its earliest audio or video stream."""
    starts = [
        stream.start_time * stream.time_base
        for stream in (*container.streams.audio, *container.streams.video[:1])
        if stream.start_time is not None and stream.time_base
    ]
    return min(starts, default=Fraction(0))
