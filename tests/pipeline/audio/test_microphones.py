"""Stereo and custom microphone arrays."""

import json

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import seldkit
from seld_data.array_tables import parse_array_specification
from seld_data.cache import open_cache
from seld_data.corpus.sources import load_corpus
from seld_data.errors import SeldError
from seld_data.events import Events
from seld_data.events.reading import read_labels
from seld_data.features import FEATURES, configure_feature
from seld_data.geometry import compute_angle, get_symmetries, to_vectors
from seld_data.microphones import describe_direction_ambiguity
from seld_pipeline.synth.stereo import extract_clip_labels
from seld_trainer.models.swapping import ChannelSwapper
from support import (
    NAMES,
    build_cache,
    find_file,
    format_array_name,
    invoke_cli,
    make_noise,
    train_tiny_run,
    write_corpus,
    write_wav,
)

PAIR = [(0, 0.04, 0), (0, -0.04, 0)]
SQUARE = [(0.03, 0.03, 0), (-0.03, 0.03, 0), (-0.03, -0.03, 0), (0.03, -0.03, 0)]
ASYMMETRIC = [(0, 0, 0), (0.05, 0, 0), (0, 0.04, 0), (0, 0.01, 0.03), (0.02, 0.02, 0.05)]


def simulate_plane_wave(dry, direction, points):
    leads = np.outer(np.fft.rfftfreq(len(dry), 1 / 24_000), np.array(points) @ direction) / 343
    return np.fft.irfft(np.fft.rfft(dry)[:, None] * np.exp(2j * np.pi * leads), axis=0).astype(np.float32)


@pytest.fixture(scope="module")
def clips(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("clips")
    invoke_cli("stereo", corpus, "-o", out, "--clips", 6)  # only the two test recordings last five seconds
    return out


def test_mel_matches_the_2025_baseline(reference):
    expected = np.load(reference / "golden/stereo/speech_deg040.npz")["mel"]
    actual = seldkit.extract(reference / "golden/stereo/speech_deg040.wav", ["mel"], format="stereo")["mel"]
    assert np.abs(actual - expected[:-1]).max() < 0.05


def test_stereo_channels_share_the_mel_floor():
    mel = seldkit.extract(make_noise(1)[:, :2] * [1, 1e-6], ["mel"], sample_rate=24_000, format="stereo")["mel"]
    np.testing.assert_allclose(mel[:, 1], mel.max() - 80, atol=1e-4)


def test_the_2025_baseline_has_its_published_size():
    network = seldkit.build_model("seldnet-2025", "stereo", distance=True)
    assert sum(parameter.numel() for parameter in network.parameters()) == 734_261
    output = network({"audio": torch.randn(2, 2, 250, 64)})
    assert output.shape == (2, 50, 3, 4, 13) and not output[:, :, :, 2].any() and output[:, :, :, 3].min() >= 0


@pytest.mark.parametrize(
    ("inside", "outside"),
    [((51, 0), (52, 0)), ((-50, 0), (-51, 0)), ((0, 35), (0, 36)), ((0, -34), (0, -35)), ((41, 28), (41, 29))],
)
def test_onscreen_flag_has_the_official_limits(inside, outside):
    events = Events(np.array([[0, 0, 0, azimuth - 300, elevation, 1.0] for azimuth, elevation in (inside, outside)]))
    assert extract_clip_labels(events, 0, 300).onscreen.tolist() == [True, False]


def test_clips_are_cut_by_the_2025_rules(corpus, clips):
    recordings = load_corpus([clips], "stereo").recordings
    assert len(recordings) == 6 and {recording.split for recording in recordings} == {"test"}
    for recording in recordings:
        name, degrees, start = recording.id.replace("_start", "_deg").split("_deg")
        whole, events = read_labels(find_file(corpus, name, "metadata")), read_labels(recording.labels)
        original = whole[(whole.frame >= int(start)) & (whole.frame < int(start) + 50)]
        x, y, _ = to_vectors(original.azimuth + int(degrees), original.elevation).T
        np.testing.assert_allclose(np.radians(events.azimuth), np.arctan2(y, abs(x)), atol=1e-6)
        assert events.onscreen.tolist() == extract_clip_labels(whole, int(start), int(degrees)).onscreen.tolist()
        left, right = soundfile.read(recording.stereo)[0].reshape(50, 2400, 2)[events.frame].T
        np.testing.assert_allclose(((left**2 - right**2) / ((left + right) ** 2).mean(0)).mean(0), y, atol=0.01)
    invoke_cli("check", clips)
    with pytest.raises(SeldError, match="cut with different options"):
        seldkit.cut_stereo(corpus, clips, clips=7)


@pytest.mark.slow
def test_stereo_from_features_to_a_submission(tmp_path):
    seldkit.cut_stereo(write_corpus(tmp_path / "foa", seconds=5.5), tmp_path / "clips", clips=40)
    assert {path.suffix for path in (tmp_path / "clips").glob("metadata_dev/*/*")} == {".csv"}  # as DCASE's code needs
    cache = build_cache(tmp_path / "clips", tmp_path / "cache", format="stereo")
    # After a single step, the distances of the labeled classes are still 0, and the 2025 metrics need some.
    run = train_tiny_run(cache, tmp_path / "run", steps=20, format="stereo", settings={"swap": True, "rotations": 2})
    assert not {name[:11] for name in run.training} & {name[:11] for name in run.validation}
    scores = seldkit.score(run, report=True)
    assert scores["metrics"] == "2025" and scores["official"]["macro"]["DOAE"] <= 180
    [rows, *_] = seldkit.predict(run, cache.cache.source(cache.cache.split("test")[0], "audio"), tmp_path / "out")
    assert rows.read_text() == (run.path / "predictions" / rows.name).read_text() != ""
    seldkit.export(run, tmp_path / "submission", 2025)
    submitted = seldkit.score(ref=tmp_path / "clips", pred=tmp_path / "submission", metrics=2025)
    assert submitted["official"]["micro"]["DOAE"] == pytest.approx(scores["official"]["micro"]["DOAE"], abs=1)

    for file in tmp_path.glob("clips/stereo_dev/*/*.wav"):
        write_wav(file, soundfile.read(file)[0][:, ::-1])
    assert "other side" in json.loads(invoke_cli("check", tmp_path / "clips", "--json", status=1).stdout)["faults"][0]


@pytest.mark.parametrize(
    ("microphone", "count", "words"),
    [
        ("stereo", 2, "front from back"),
        (format_array_name(PAIR), 2, "a line"),
        (format_array_name(SQUARE), 8, "up from down"),
        (format_array_name(ASYMMETRIC), 1, ""),
    ],
)
def test_the_valid_swaps_follow_from_the_microphone(microphone, count, words):
    assert len(get_symmetries(microphone)) == count and words in describe_direction_ambiguity(microphone)
    format, overrides = "stereo" if microphone == "stereo" else "mic", {"audio.array": microphone}
    names = [n for n in ("mel", "piv", "stereo_cues", "gcc", "vqt", "waveform") if format in FEATURES[n].formats]
    features = {name: configure_feature(name, overrides) for name in names}
    channels = features["mel"].channels
    samples = np.hstack([make_noise(0.3, 1), make_noise(0.3, 2)])[:, :channels] + make_noise(0.3)[:, :1]

    def extract_batch(audio):
        rows = seldkit.extract(audio.astype(np.float32), names, overrides, sample_rate=24_000, format=format)
        return {name: torch.tensor(values)[None] for name, values in rows.items()}

    for index, move in enumerate(get_symmetries(microphone)):
        actual = ChannelSwapper(format, features)(extract_batch(samples), torch.tensor([index]))
        for name, expected in extract_batch(samples @ move.get_channel_matrix(microphone).T).items():
            assert (actual[name] - expected)[..., name == "gcc" :].abs().quantile(0.99) < 1e-3, (name, move)


@settings(max_examples=10)
@given(azimuth=st.floats(-180, 180), elevation=st.floats(-60, 60))
def test_the_cues_of_any_array_point_at_the_source(azimuth, elevation):
    direction = to_vectors(azimuth, elevation)
    x, y, _ = direction
    for points, expected in ((ASYMMETRIC, direction), (SQUARE, [x, y, 0]), (PAIR, [(1 - y * y) ** 0.5, y, 0])):
        samples = simulate_plane_wave(make_noise(0.5)[:, 0], direction, points)
        cues = seldkit.extract(samples, ["piv"], {"audio.array": format_array_name(points)}, sample_rate=24_000)["piv"]
        assert compute_angle(np.roll(cues[2:-2, :, 8:].sum((0, 2)), 1), np.array(expected)) < 6


@pytest.mark.parametrize(
    "text",
    [
        "0,0.04,0\n0,-0.04,0",
        "My bar\nmic;X (cm);Y (cm);Z (cm)\nleft;0;4,0;0\n\nright;0;-4;0",
        "y_mm\tx_mm\n40\t0\n-40\t0",
        "1 1.04 1.5\n1 0.96 1.5",
    ],
)
def test_position_table_variants_are_parsed(tmp_path, text):
    (tmp_path / "array.csv").write_text(text)
    assert parse_array_specification("array.csv", tmp_path, "") == format_array_name(PAIR)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0,4,0\n0,-4,0", "unit than metres"),
        ("0,0,0", "2 to 32"),
        ("1,0,0.1,0\n2,0,0,0", "with a header"),
        ("0,0,0\n0,0,0", "apart"),
    ],
)
def test_ambiguous_positions_raise(tmp_path, text, cause):
    (tmp_path / "array.csv").write_text(text)
    with pytest.raises(SeldError, match=cause):
        parse_array_specification("array.csv", tmp_path, "")


@pytest.mark.slow
def test_array_geometry_is_stored_in_cache_and_run(corpus_copy, tmp_path):
    for seed, name in enumerate(NAMES):
        dry = make_noise(soundfile.info(find_file(corpus_copy, name)).duration, 50 + seed)[:, 0]
        write_wav(find_file(corpus_copy, name, "mic"), simulate_plane_wave(dry, to_vectors(40 * seed, 0), ASYMMETRIC))
    with pytest.raises(SeldError, match="has 5 channels"):
        build_cache(corpus_copy, tmp_path / "cache", format="mic")
    (tmp_path / "array.csv").write_text("\n".join(",".join(map(str, point)) for point in ASYMMETRIC))
    build_cache(corpus_copy, tmp_path / "cache", format="mic", settings={"audio.array": str(tmp_path / "array.csv")})
    (tmp_path / "array.csv").unlink()
    build_cache(corpus_copy, tmp_path / "cache", format="mic", model="seldnet")
    assert open_cache(tmp_path / "cache", "mic").read(NAMES[0], "gcc").shape == (150, 10, 64)

    run = train_tiny_run(tmp_path / "cache", tmp_path / "run", format="mic")
    assert len(seldkit.Predictor(run)(find_file(corpus_copy, NAMES[6], "mic")).events)
    (corpus_copy / "mic_dev/seldkit.toml").write_text(f'array = "{format_array_name(SQUARE)}"')
    with pytest.raises(SeldError, match="array"):
        seldkit.Predictor(run)(find_file(corpus_copy, NAMES[6], "mic"))
    with pytest.raises(SeldError, match="have changed"):
        seldkit.score(run)
