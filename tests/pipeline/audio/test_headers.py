"""Track names, trailing chunks, audio timestamps, and containers that only FFmpeg reads."""

import json
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seldkit
from model_factory import build_test_model
from seld_data.errors import SeldError
from seld_data.events.reading import read_labels
from seld_data.geometry import compute_angle, get_capsule_axes, to_vectors
from seld_pipeline.audio import containers
from seld_pipeline.audio.files import open_audio, read_header_channel_order, to_float
from seld_pipeline.caching import jobs
from support import build_cache, make_noise, write_video_file, write_wav

SAMPLES = (make_noise(1) * 2**15).round() / 2**15
DIRECTION = to_vectors(-70, 25)
PLANE_WAVE = SAMPLES[:, :1] * [1, *DIRECTION[[1, 2, 0]]]
FUMA = PLANE_WAVE[:, [0, 3, 1, 2]] * [2**-0.5, 1, 1, 1]
A_FORMAT = SAMPLES[:, :1] * (1 + get_capsule_axes() @ DIRECTION) / 2


def read_samples(path, *options):
    file = open_audio(str(path), *options)
    samples = np.concatenate([to_float(chunk) for chunk in file.iter_chunks()])
    assert len(samples) == file.samples
    return samples


def write_tagged_wav(path, samples, names, chunk=b"bext"):
    """bext precedes the samples, and iXML follows them with its tracks in reverse order."""
    tracks = list(enumerate(names.split(), 1))
    if chunk == b"bext":
        text = "".join(f"zTRK{number}={name}\r\n" for number, name in tracks).ljust(602, "\0")
    else:
        template = "<TRACK>\n<NAME>{1}</NAME>\n<INTERLEAVE_INDEX>{0}</INTERLEAVE_INDEX>\n</TRACK>"
        text = "".join(template.format(*track) for track in reversed(tracks)).ljust(2_000)
    tag, body = chunk + struct.pack("<I", len(text)) + text.encode(), write_wav(path, samples).read_bytes()[12:]
    body = tag + body if chunk == b"bext" else body + tag
    path.write_bytes(b"RIFF" + struct.pack("<I", len(body) + 4) + b"WAVE" + body)
    return path


def write_with_ffmpeg(path, codec, frame_starts=range(10), video_start=None):
    """Write tenths of `SAMPLES` at `frame_starts`, in tenths of a second."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 24_000, layout="4.0")
        if video_start is not None:
            video = container.add_stream("libx264", 10, width=64, height=32)
            picture = av.VideoFrame.from_ndarray(np.zeros((32, 64, 3), np.uint8), "rgb24")
            for index in range(10):
                picture.pts, picture.time_base = video_start + index, Fraction(1, 10)
                container.mux(video.encode(picture))
            container.mux(video.encode())
        for start, part in zip(frame_starts, np.int16(SAMPLES * 2**15).reshape(10, 1, -1), strict=True):
            frame = av.AudioFrame.from_ndarray(part, "s16", "4.0")
            frame.sample_rate, frame.pts, frame.time_base = 24_000, round(2_400 * start), Fraction(1, 24_000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("chunk", [b"bext", b"iXML"])
@pytest.mark.parametrize(
    ("names", "samples", "order"),
    [
        ("W Y Z X", PLANE_WAVE, "acn"),
        ("W X Y Z", FUMA, "fuma"),
        ("FLU FRD BLD BRU", A_FORMAT, "a-format"),
        ("lfu rfd lbd rbu", A_FORMAT, "a-format"),
        ("Tr1 Tr2 Tr3 Tr4", PLANE_WAVE, ""),
    ],
)
def test_track_names_select_the_order(tmp_path, chunk, names, samples, order):
    path = write_tagged_wav(tmp_path / "a.wav", samples, names, chunk)
    assert read_header_channel_order(str(path)) == order
    np.testing.assert_allclose(read_samples(path), PLANE_WAVE, atol=2e-3)


def test_track_names_apply_to_the_selected_channels(tmp_path):
    path = write_tagged_wav(tmp_path / "a.wav", np.hstack([SAMPLES[:, :2], FUMA]), "L R W X Y Z")
    np.testing.assert_allclose(read_samples(path, "", "3,4,5,6"), PLANE_WAVE, atol=1e-4)
    assert read_samples(path, "", "1,2", 2).shape == (24_000, 2)
    path = write_tagged_wav(tmp_path / "b.wav", A_FORMAT[:, [0, 2, 3, 1]], "FLU BLD BRU FRD")
    with pytest.raises(SeldError, match=r'"audio.channels": "1,4,2,3"'):
        read_samples(path)
    np.testing.assert_allclose(read_samples(path, "", "1,4,2,3"), PLANE_WAVE, atol=2e-3)


def test_stated_order_must_agree_with_the_track_names(tmp_path):
    path = write_tagged_wav(tmp_path / "a.wav", PLANE_WAVE * [1, *[3**0.5] * 3], "W Y Z X")
    np.testing.assert_allclose(read_samples(path, "n3d"), PLANE_WAVE, atol=1e-4)
    with pytest.raises(SeldError, match=r'says AmbiX.*"audio.order": "acn"'):
        read_samples(path, "fuma")


@given(st.binary(max_size=80))
@pytest.mark.slow
def test_arbitrary_tags_are_ignored(tmp_path_factory, content):
    path = write_wav(tmp_path_factory.getbasetemp() / "tags.wav", SAMPLES[:2_400])
    path.write_bytes(path.read_bytes() + b"bext" + content)
    np.testing.assert_array_equal(read_samples(path), SAMPLES[:2_400])


@pytest.mark.parametrize(
    ("container", "subtype", "header"),
    [
        ("W64", "PCM_16", b"junk" + bytes(12) + struct.pack("<Q", 4_024)),
        ("W64", "FLOAT", b"bext" + bytes(12) + struct.pack("<Q", 4_024)),
        ("RF64", "PCM_24", b"LIST" + struct.pack("<I", 4_000)),
        ("CAF", "PCM_16", b"free" + struct.pack(">q", 4_000)),
    ],
)
def test_chunk_after_the_samples_is_not_decoded(tmp_path, container, subtype, header):
    path = write_wav(tmp_path / "a.snd", SAMPLES, subtype=subtype, format=container)
    path.write_bytes(path.read_bytes() + header + b"x" * 4_000)
    np.testing.assert_array_equal(read_samples(path), SAMPLES)


@pytest.mark.parametrize(("name", "codec"), [("a.caf", "alac"), ("a.oga", "flac"), ("a.m4a", "alac")])
def test_lossless_codecs_are_read(tmp_path, caplog, name, codec):
    np.testing.assert_array_equal(read_samples(write_with_ffmpeg(tmp_path / name, codec)), SAMPLES)
    assert not caplog.text


def test_caf_of_unknown_size_and_truncated_caf_are_read(tmp_path, caplog):
    content = (path := write_wav(tmp_path / "a.caf", SAMPLES)).read_bytes()
    offset = content.index(b"data") + 4
    path.write_bytes(content[:offset] + struct.pack(">q", -1) + content[offset + 8 :])
    np.testing.assert_array_equal(read_samples(path), SAMPLES)
    assert not caplog.text
    path.write_bytes(content[:-8_000])
    np.testing.assert_array_equal(read_samples(path), SAMPLES[:-1_000])
    assert "a.caf is truncated" in caplog.text


@pytest.mark.parametrize(
    ("frame_starts", "video_start", "expected_starts"),
    [
        (range(6, 16), 0, range(6, 16)),
        ([0, 1, 2, 9, 10, 11, 12, 13, 73, 74], 0, [0, 1, 2, 9, 10, 11, 12, 13, 73, 74]),
        (range(20, 30), 26, range(10)),
        (range(6, 16), None, range(10)),
        (np.arange(10) + 0.3, 0, range(10)),
        ([0, 1, 2, 2.25, 3.25, 4.25, 5.25, 6.25, 7.25, 8.25], 0, [0, 1, 2, 2.25, 3.25, 4.25, 5.25, 6.25, 7.25, 8.25]),
    ],
    ids=["late audio", "gaps", "late video", "no video", "codec delay", "overlap"],
)
def test_audio_follows_its_timestamps(tmp_path, frame_starts, video_start, expected_starts):
    expected = np.zeros((round(2_400 * expected_starts[-1]) + 2_400, 4))
    for start, part in reversed(list(zip(expected_starts, SAMPLES.reshape(10, -1, 4), strict=True))):
        expected[round(2_400 * start) :][:2_400] = part
    path = write_with_ffmpeg(tmp_path / "a.mkv", "pcm_s16le", frame_starts, video_start)
    np.testing.assert_array_equal(read_samples(path), expected)


def downgrade_cache_index(cache, format="foa"):
    index = json.loads((path := cache / format / "index.json").read_text())
    del index["misread"]
    path.write_text(json.dumps(index | {"version": 2}))


@pytest.mark.parametrize(("order", "gains"), [("fuma", [2**-0.5, 1, 1, 1]), ("n3d", [1, *[3**0.5] * 3])])
def test_audio_of_an_older_cache_is_checked(tmp_path, monkeypatch, order, gains):
    write_wav(tmp_path / "data/eval/a.wav", make_noise(3)[:, :1] * [1, *DIRECTION[[1, 2, 0]]] * gains)
    arguments = tmp_path / "data", tmp_path / "cache"
    with monkeypatch.context() as patch:
        patch.setattr(jobs, "reject_format_mismatch", lambda *arguments: None)
        build_cache(*arguments)
    downgrade_cache_index(tmp_path / "cache")
    for _ in range(2):
        with pytest.raises(SeldError, match=f'"audio.order": "{order}"'):
            build_cache(*arguments)
    assert build_cache(*arguments, settings={"audio.order": order}).computed == {"a"}


@pytest.mark.slow
@pytest.mark.parametrize("store", ["zarr", "hdf5"])
def test_only_bfloat16_arrays_of_an_older_cache_are_recomputed(tmp_path, monkeypatch, store):
    import torch
    import torchvision

    from seld_pipeline.visual.extractors import ResNet

    def cache_recordings(name):
        write_wav(tmp_path / f"data/eval/{name}.wav", PLANE_WAVE)
        write_video_file(tmp_path / f"data/eval/{name}.mp4", [np.full((18, 36, 3), ord(name), np.uint8)] * 3)
        return build_cache(tmp_path / "data", tmp_path / "cache", **options)

    torch.save(torchvision.models.resnet18().state_dict(), weights := tmp_path / "resnet.pth")
    options = {"model": None, "features": ["resnet18"], "resnet_weights": weights, "store": store}
    with monkeypatch.context() as patch:
        compute_rows = ResNet.__call__
        patch.setattr(ResNet, "__call__", lambda *arguments: compute_rows(*arguments).bfloat16().float())
        rounded = cache_recordings("a").cache.read("a", "resnet18")
    assert cache_recordings("b").computed == {"b"}
    downgrade_cache_index(tmp_path / "cache")
    report = build_cache(tmp_path / "data", tmp_path / "cache", **options)
    assert report.computed == {"a"} and not np.array_equal(report.cache.read("a", "resnet18"), rounded)


def test_arrays_of_misread_files_in_an_older_cache_are_recomputed(tmp_path, monkeypatch):
    for name in ("plain", "tagged", "w64"):
        (tmp_path / name / "eval").mkdir(parents=True)
    write_wav(tmp_path / "plain/eval/a.wav", PLANE_WAVE)
    write_tagged_wav(tmp_path / "tagged/eval/b.wav", FUMA, "W X Y Z")
    path = write_wav(tmp_path / "w64/eval/c.w64", PLANE_WAVE / 2)
    path.write_bytes(path.read_bytes() + b"junk" + bytes(12) + struct.pack("<Q", 4_024) + b"x" * 4_000)
    arguments = [tmp_path / name for name in ("plain", "tagged", "w64")], tmp_path / "cache"
    with monkeypatch.context() as patch:  # read as format 2 did
        patch.setattr(containers, "iter_header_chunks", lambda file: [])
        patch.setattr(jobs, "reject_format_mismatch", lambda *arguments: None)
        patch.setattr(containers, "read_track_names", lambda file: [])
        assert build_cache(*arguments).cache.rows("c", "mel") == 51
    downgrade_cache_index(tmp_path / "cache")
    report = build_cache(*arguments)
    assert report.computed == {"b", "c"} and report.cache.rows("c", "mel") == 50
    assert not build_cache(*arguments).computed


def test_locate_and_predict_follow_the_track_names(tmp_path):
    (tmp_path / "data/train").mkdir(parents=True)
    path = write_tagged_wav(tmp_path / "data/train/a.wav", A_FORMAT, "FLU FRD BLD BRU")
    path.with_suffix(".txt").write_text("0\t1\tdoor\n")
    seldkit.locate(tmp_path / "data", tmp_path / "located")
    assert compute_angle(read_labels(tmp_path / "located/estimated-labels/a.csv").vectors, DIRECTION).max() < 6
    predictor = seldkit.Predictor(build_test_model("swift", **{"options.width": 4}), settings={"threshold": 0.001})
    expected = predictor(PLANE_WAVE, sample_rate=24_000)
    np.testing.assert_allclose(np.median(predictor(path).confidence), np.median(expected.confidence), rtol=0.05)
