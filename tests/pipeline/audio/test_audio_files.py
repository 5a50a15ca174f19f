"""Reading audio and video files, including truncated ones and unusual containers."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seld_data.errors import SeldError
from seld_data.geometry import get_capsule_axes, to_vectors
from seld_pipeline.audio.files import (
    align_chunk_lengths,
    open_audio,
    read_header_channel_order,
    to_float,
    validate_channel_selection,
)
from seld_pipeline.visual.video import iter_frames
from support import make_noise, write_wav

SAMPLES = (make_noise(1) * 2**15).round() / 2**15
B_FORMAT = bytes.fromhex("010000002107d3118644c8c1ca000000")


def read_samples(path, *options):
    file = open_audio(str(path), *options)
    samples = np.concatenate([to_float(chunk) for chunk in file.iter_chunks()])
    assert abs(len(samples) - file.samples) <= 1
    return samples


def write_clip(path, size=(64, 32), pixel=Fraction(1), rotation=0, sound=None):
    with av.open(str(path), "w") as container:
        video_stream = container.add_stream("libx264", 10)
        (video_stream.cctx.width, video_stream.cctx.height), video_stream.cctx.sample_aspect_ratio = size, pixel
        video_stream.set_display_rotation(rotation)
        if sound is not None:
            track = container.add_stream("pcm_s16le", 24_000, layout="4.0")
            frame = av.AudioFrame.from_ndarray(np.int16(sound * 2**15).reshape(1, -1), "s16", "4.0")
            frame.sample_rate, frame.pts = 24_000, 0
            container.mux(track.encode(frame))
        container.mux(video_stream.encode(av.VideoFrame.from_ndarray(np.zeros((*size[::-1], 3), np.uint8), "rgb24")))
        container.mux(video_stream.encode())
    return str(path)


@pytest.mark.parametrize("container", ["WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "FLAC"])
def test_truncated_file_is_read_to_its_end(tmp_path, container, caplog):
    path = write_wav(tmp_path / "a.snd", SAMPLES, format=container)
    np.testing.assert_array_equal(read_samples(path), SAMPLES)
    assert not caplog.text
    path.write_bytes(path.read_bytes()[:-20_001])
    samples = read_samples(path)
    assert 16_000 < len(samples) < 22_000 and "a.snd is truncated" in caplog.text
    assert {record.name for record in caplog.records} == {"seldkit"}
    np.testing.assert_array_equal(samples, SAMPLES[: len(samples)])


@given(st.lists(st.integers(0, 40), max_size=8), st.integers(1, 15))
def test_aligned_chunks_preserve_samples(lengths, multiple):
    samples = np.arange(sum(lengths))
    chunks = list(align_chunk_lengths(np.split(samples, np.cumsum(lengths, dtype=int)), multiple))
    assert [value for chunk in chunks for value in chunk] == samples.tolist()
    assert all(len(chunk) % multiple == 0 for chunk in chunks[:-1])
    assert all(0 < len(chunk) < multiple or len(chunk) % multiple == 0 for chunk in chunks[-1:])


def test_corrupt_file_raises(tmp_path):
    content = (path := write_wav(tmp_path / "a.flac", make_noise(3))).read_bytes()
    path.write_bytes(content[:100_000] + bytes(5_000) + content[105_000:])
    with pytest.raises(SeldError, match=r"a\.flac is (damaged|not readable)"):
        read_samples(path)


@pytest.mark.parametrize(("declared_size", "subtype"), [(0, "PCM_16"), (48_000, "PCM_24"), (4_800, "FLOAT")])
def test_unfinalized_header_is_ignored(tmp_path, declared_size, subtype):
    content = bytearray((path := write_wav(tmp_path / "a.wav", SAMPLES, subtype=subtype)).read_bytes())
    offset = content.index(b"data") + 4
    content[4:8], content[offset : offset + 4] = (
        struct.pack("<I", offset - 4 + declared_size),
        struct.pack("<I", declared_size),
    )
    path.write_bytes(content)
    np.testing.assert_array_equal(read_samples(path), SAMPLES)


@pytest.mark.parametrize("tail", [b"iXML" + struct.pack("<I", 4_000), b"ID3\x04"])
def test_trailing_metadata_is_not_decoded(tmp_path, tail):
    path = write_wav(tmp_path / "a.wav", SAMPLES)
    path.write_bytes(path.read_bytes() + tail + b"x" * 4_000)
    np.testing.assert_array_equal(read_samples(path), SAMPLES)


def test_b_format_header_selects_fuma(tmp_path):
    path = write_wav(tmp_path / "a.amb", SAMPLES[:, [0, 3, 1, 2]] * [2**-0.5, 1, 1, 1], format="WAVEX")
    assert read_header_channel_order(str(path)) == ""
    content = path.read_bytes()
    path.write_bytes(content[:44] + B_FORMAT + content[60:])
    assert read_header_channel_order(str(path)) == "fuma"
    np.testing.assert_allclose(read_samples(path), SAMPLES, atol=1e-4)
    with pytest.raises(SeldError, match="says B-format"):
        read_samples(path, "acn")


def test_a_format_is_converted(tmp_path):
    x, y, z = direction = to_vectors(-70, 25)
    path = write_wav(tmp_path / "a.wav", SAMPLES[:, :1] * (1 + get_capsule_axes() @ direction) / 2)
    np.testing.assert_allclose(read_samples(path, "a-format"), SAMPLES[:, :1] * [1, y, z, x], atol=2e-3)


def test_channels_are_selected(tmp_path):
    path = write_wav(tmp_path / "a.caf", np.hstack([SAMPLES / 2, SAMPLES]))
    np.testing.assert_array_equal(read_samples(path, "", "8,5,6,7"), SAMPLES[:, [3, 0, 1, 2]])
    assert read_samples(path, "", "5,6", 2).shape == (24_000, 2)
    errors = {
        "": '"audio.channels": "1,2,3,4"',
        "0,1,2,3": "from 1",
        "1,1,2,3": "different",
        "1,2,3,9": "8 ch",
        "1": "4",
    }
    for channels, cause in errors.items():
        with pytest.raises(SeldError, match=cause):
            read_samples(path, "", channels)


def test_audio_stream_of_video_is_read(tmp_path):
    np.testing.assert_array_equal(read_samples(write_clip(tmp_path / "a.mkv", sound=SAMPLES)), SAMPLES)
    with pytest.raises(SeldError, match=r"b\.mp4 contains no audio"):
        read_samples(write_clip(tmp_path / "b.mp4"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"size": (64, 36)}, "shown at 64x36"),
        ({"size": (32, 64)}, "shown at 32x64"),
        ({"pixel": Fraction(1, 2)}, "shown at 32x32"),
        ({"rotation": 90}, "rotated"),
        ({"rotation": 180}, "rotated"),
    ],
)
def test_non_panoramic_video_raises(tmp_path, options, cause):
    with pytest.raises(SeldError, match=cause):
        next(iter_frames(write_clip(tmp_path / "a.mp4", **options), 10))


def test_pixel_aspect_is_applied_and_empty_video_raises(tmp_path):
    assert next(iter_frames(write_clip(tmp_path / "a.mp4", (48, 32), Fraction(4, 3)), 10))[0].shape == (180, 360, 3)
    (tmp_path / "b.mp4").touch()
    with pytest.raises(SeldError, match=r"b\.mp4 .* empty"):
        next(iter_frames(str(tmp_path / "b.mp4"), 10))


@pytest.mark.parametrize(
    ("file_channels", "count", "advice"), [(32, 4, "6,10,26,22"), (4, 2, "seldkit.cut_stereo"), (8, 6, "in order")]
)
def test_channel_advice_depends_on_channel_count(file_channels, count, advice):
    with pytest.raises(SeldError, match=advice) as error:
        validate_channel_selection("a.wav", file_channels, required_count=count)
    assert "1,2" not in str(error.value)
