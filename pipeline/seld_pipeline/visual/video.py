"""Samples video by timestamp: row k is the frame displayed k / fps seconds after the start of the file."""

import math
import struct
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from seld_data.errors import SeldError
from seld_data.storage.files import write_atomically
from seld_data.units import FRAME_HEIGHT, FRAME_WIDTH, MAX_HOURS, SAMPLE_RATE
from seld_pipeline.media import TIMESTAMP_TOLERANCE, get_start_time, open_container

_ASPECT_TOLERANCE = 0.04  # of width over height, since encoders round sizes to whole blocks
_POSE_TOLERANCE = 1.0  # degrees
_UNSTITCHED_SUFFIXES = (".insv", ".360")  # Insta360's fisheye images and GoPro's cubemap, which have no metadata
_PROJECTIONS = {1: "a cubemap", 2: "part of a sphere", 3: "a hemisphere"}  # AVSphericalProjection; 0 is equirectangular
_MONOSCOPIC_LAYOUTS = (0, 8)  # AVStereo3DType: 2D and unspecified


def iter_frames(
    path: str, fps: float, width: int = FRAME_WIDTH, height: int = FRAME_HEIGHT
) -> Iterator[tuple[np.ndarray, int]]:
    """Yield (height, width, 3) RGB frames sampled at `fps`, each with the number of consecutive rows that it covers.

    Raises SeldError unless the video is an upright 2:1 panorama.
    """
    rate, row = Fraction(fps).limit_denominator(100_000), 0
    scaler = VideoReformatter()  # reused, because creating one costs more than scaling a frame
    for frame, end_time in _iter_decoded_frames(path):
        if end_time > MAX_HOURS * 3600:
            raise SeldError(f"{path} runs for more than {MAX_HOURS} hours. Are its timestamps broken?")
        count = math.ceil(end_time * rate) - row
        if count > 0:
            yield scaler.reformat(frame, width, height, "rgb24", interpolation="AREA").to_ndarray(), count
            row += count
    if not row:
        raise SeldError(f"{path} contains no video frames. Replace or remove it.")


def read_duration(path: str) -> float | None:
    """The duration in seconds that the header declares, if any."""
    with open_container(path) as container:
        return container.duration and container.duration / av.time_base


def read_video_delay(path: str) -> Fraction:
    """The seconds by which the first frame follows the start of the audio. Raises SeldError as `iter_frames` does."""
    with open_container(path) as container:
        for frame in container.decode(video=0):
            _require_upright_panorama(path, frame, container.streams.video[0].sample_aspect_ratio)
            return _get_first_frame_delay(container, frame)
    return Fraction(0)


def _get_first_frame_delay(container: InputContainer, first_frame: av.VideoFrame) -> Fraction:
    delay = (first_frame.pts or 0) * (first_frame.time_base or 0) - get_start_time(container)
    return delay if container.streams.audio and delay > TIMESTAMP_TOLERANCE else Fraction(0)


def _require_upright_panorama(path: str, frame: av.VideoFrame, pixel_aspect: av.AVRational) -> None:
    """Pixel positions map to directions only in an upright equirectangular image of the whole sphere."""
    problem, display_width = _describe_projection_problem(path, frame), round(frame.width * (pixel_aspect or 1))
    if not problem and abs(display_width / frame.height - 2) > _ASPECT_TOLERANCE:
        problem = f"is shown at {display_width}x{frame.height}"
    if problem:
        raise SeldError(
            f"{path} {problem}, so it is not an upright 360-degree panorama. Export it as a monoscopic equirectangular "
            "video, twice as wide as it is high and with its orientation applied, or use a model without video."
        )


def _describe_projection_problem(path: str, frame: av.VideoFrame) -> str:
    """How the file's metadata differs from that of an upright panorama, or "". Side data are FFmpeg's C structs."""
    side_data = {kind.name: bytes(data) for kind, data in frame.side_data.items()}
    projection, *pose = struct.unpack_from("4i", side_data.get("SPHERICAL", bytes(16)))
    yaw, pitch, roll = (angle / 2**16 for angle in pose)
    a, b, _, c, d = struct.unpack_from("5i", side_data.get("DISPLAYMATRIX", bytes(20)))
    if path.lower().endswith(_UNSTITCHED_SUFFIXES):
        return "is a camera's unstitched file"
    if projection:
        return f"is tagged as {_PROJECTIONS.get(projection, 'another projection than equirectangular')}"
    if struct.unpack_from("i", side_data.get("STEREO3D", bytes(4)))[0] not in _MONOSCOPIC_LAYOUTS:
        return "is tagged as stereoscopic, as VR180 is"
    if max(abs(yaw), abs(pitch), abs(roll)) > _POSE_TOLERANCE:
        return f"is tagged with the pose yaw={yaw:g}, pitch={pitch:g}, roll={roll:g}"
    if a * d < b * c:
        return "is tagged to be shown flipped"
    return f"is tagged to be shown rotated by {frame.rotation} degrees" if frame.rotation else ""


def _iter_decoded_frames(path: str) -> Iterator[tuple[av.VideoFrame, Fraction]]:
    """Yield each frame with the time, in seconds, at which its display ends."""
    with open_container(path) as container:
        stream = container.streams.video[0]
        stream.cctx.thread_count = 1  # parallelism comes from the worker processes
        previous, origin, timestamp = None, Fraction(0), Fraction(0)
        for frame in container.decode(stream):
            if frame.pts is None or not frame.time_base:
                raise SeldError(f"{path} has frames without timestamps. Convert it to MP4.")
            if previous is None:
                _require_upright_panorama(path, frame, stream.sample_aspect_ratio)
                origin = frame.pts * frame.time_base - _get_first_frame_delay(container, frame)
            timestamp = frame.pts * frame.time_base - origin
            if previous is not None:
                yield previous, timestamp
            previous = frame
        if previous is not None:
            yield previous, timestamp + 1 / (stream.guessed_rate or Fraction(30))


def write_video(path: Path, images: Iterable[np.ndarray], fps: int, audio: Iterable[np.ndarray] = ()) -> None:
    """Write RGB `images` as H.264 in MP4, with optional chunks of mono 24 kHz float `audio`."""
    chunks = iter(audio)
    chunk, written_samples = next(chunks, None), 0
    with write_atomically(path) as temporary_path, av.open(str(temporary_path), "w", "mp4") as container:
        video_stream = container.add_stream("libx264", fps, options={"preset": "veryfast"})
        audio_stream = container.add_stream("aac", SAMPLE_RATE, layout="mono") if chunk is not None else None
        for index, image in enumerate(images):
            if not index:
                video_stream.cctx.height, video_stream.cctx.width = image.shape[:2]
            container.mux(video_stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
            while audio_stream and chunk is not None and written_samples * fps <= index * SAMPLE_RATE:
                frame = av.AudioFrame.from_ndarray(chunk[None], "fltp", "mono")
                frame.sample_rate, frame.pts = SAMPLE_RATE, written_samples
                container.mux(audio_stream.encode(frame))
                written_samples += len(chunk)
                chunk = next(chunks, None)
        container.mux(video_stream.encode())
        if audio_stream:
            container.mux(audio_stream.encode())
