"""Stream timestamps and spherical metadata of videos."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from seld_data.errors import SeldError
from seld_pipeline.visual.video import iter_frames, read_video_delay


def write_clip(path, video_start=0, audio_spans=(), **flips):
    """One second of 10 frames, of which the sixth is white. Audio is 0.25 in each (start, end) span, in tenths."""
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", 10, width=64, height=32, options={"bf": "0"})
        video.set_display_rotation(0, **flips)
        audio = container.add_stream("pcm_s16le", 24_000, layout="4.0") if audio_spans else None
        for tenth in (tenth for span in audio_spans for tenth in range(*span)):
            frame = av.AudioFrame.from_ndarray(np.full((1, 9_600), 2**13, np.int16), "s16", "4.0")
            frame.sample_rate, frame.pts, frame.time_base = 24_000, 2_400 * tenth, Fraction(1, 24_000)
            container.mux(audio.encode(frame))
        for index in range(10):
            frame = av.VideoFrame.from_ndarray(np.full((32, 64, 3), 255 * (index == 5), np.uint8), "rgb24")
            frame.pts, frame.time_base = video_start + index, Fraction(1, 10)
            container.mux(video.encode(frame))
        container.mux(video.encode())
    return str(path)


def make_box(name, *parts):
    return struct.pack(">I4s", 8 + sum(map(len, parts)), name) + b"".join(parts)


def make_spherical_box(projection=b"equi", fields=(0, 0, 0, 0), pose=(0, 0, 0)):
    """Spherical Video V2 metadata. Each box starts with four bytes of version and flags."""
    header = make_box(b"prhd", struct.pack(">4i", 0, *(angle << 16 for angle in pose)))
    mapping = make_box(projection, struct.pack(f">{len(fields) + 1}I", 0, *fields))
    return make_box(b"sv3d", make_box(b"svhd", bytes(5)), make_box(b"proj", header, mapping))


def write_tagged_clip(path, box):
    """Append `box` to the video's sample entry, and grow the boxes that contain it."""
    write_clip(path)
    content = bytearray(path.read_bytes())
    start = content.rindex(b"moov")
    for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        start = content.index(name, start) - 4
        [size] = struct.unpack_from(">I", content, start)
        struct.pack_into(">I", content, start, size + len(box))
    path.write_bytes(content[: start + size] + box + content[start + size :])
    return str(path)


@pytest.mark.parametrize("suffix", [".mkv", ".mov"])
@pytest.mark.parametrize(
    ("video_start", "audio_spans", "expected_row"),
    [(6, [(0, 16)], 11), (0, [(6, 10)], 5), (26, [(20, 30)], 11), (6, [], 5)],
    ids=["late video", "late audio", "both offset", "no audio"],
)
def test_frames_follow_their_timestamps(tmp_path, suffix, video_start, audio_spans, expected_row):
    path = write_clip(tmp_path / f"a{suffix}", video_start, audio_spans)
    rows = [image.mean() for image, count in iter_frames(path, 10) for _ in range(count)]
    assert np.flatnonzero(np.array(rows) > 128).tolist() == [expected_row]
    assert read_video_delay(path) == Fraction(expected_row - 5, 10)


@pytest.mark.parametrize(
    ("box", "cause"),
    [
        (make_spherical_box(b"cbmp", (0, 0)), "a cubemap"),
        (make_spherical_box(fields=(0, 0, 2**30, 2**30)), "part of a sphere"),
        (make_box(b"st3d", bytes(4), b"\x02") + make_spherical_box(), "stereoscopic"),
        (make_spherical_box(pose=(90, 0, 0)), "yaw=90"),
        (make_spherical_box(pose=(0, 0, -15)), "roll=-15"),
    ],
    ids=["cubemap", "hemisphere", "side by side", "yaw", "roll"],
)
def test_other_projections_raise(tmp_path, box, cause):
    with pytest.raises(SeldError, match=f"{cause}.*Export it"):
        next(iter_frames(write_tagged_clip(tmp_path / "a.mp4", box), 10))


def test_tagged_upright_panorama_is_read_unless_it_is_unstitched(tmp_path):
    path = write_tagged_clip(tmp_path / "a.mp4", make_box(b"st3d", bytes(5)) + make_spherical_box())
    assert sum(count for _, count in iter_frames(path, 10)) == 10
    with pytest.raises(SeldError, match="unstitched"):
        next(iter_frames(str((tmp_path / "a.mp4").rename(tmp_path / "a.INSV")), 10))


@pytest.mark.parametrize("flip", ["hflip", "vflip"])
def test_flipped_video_raises(tmp_path, flip):
    with pytest.raises(SeldError, match="flipped"):
        next(iter_frames(write_clip(tmp_path / "a.mp4", **{flip: True}), 10))
