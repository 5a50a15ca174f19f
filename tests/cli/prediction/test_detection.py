"""`seld detect` with the released tagger, on recorded sounds."""

import csv
import shutil

import numpy as np
import pytest
import soundfile

import seldkit
from seld_data.geometry import compute_angle, to_vectors
from seld_pipeline.synth.encoding import encode_impulse_response
from support import invoke_cli, make_noise, write_wav

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def weights(reference):
    return reference / "data/weights/mn10_as_mAP_471.pt"


@pytest.fixture(scope="module")
def sounds(reference):
    """Six clips of each of three classes."""
    patterns = {"speech": "01_male_speech/librispeech*", "ring": "03_telephone/dcase*", "water": "10_water_tap/*"}
    return {name: sorted((reference / "data/sounds/train").glob(pattern))[1:7] for name, pattern in patterns.items()}


def render_scene(*sources, format="foa"):
    """Five seconds with each (path, azimuth) source, over faint noise."""
    samples = make_noise(5) / 100
    for path, azimuth in sources:
        dry = np.resize(soundfile.read(path)[0], len(samples))
        response = encode_impulse_response(np.zeros(1, int), np.ones(1), to_vectors(azimuth, 0)[None], (format,))
        samples += np.column_stack([np.convolve(dry / dry.std() / 50, taps, "same") for taps in response])
    return samples


def get_longest_span(model, samples):
    return max(seldkit.Predictor(model)(samples, sample_rate=24_000).spans, key=lambda span: span.end - span.start)


def read_best_event(path):
    with path.open() as file:
        return max(csv.DictReader(file), key=lambda row: float(row["confidence"]))


@pytest.mark.parametrize("format", ["foa", "mic"])
def test_overlapping_sounds_are_named_and_located_at_any_level(weights, sounds, format):
    predictor = seldkit.Predictor(seldkit.load_pretrained_model("starss", format=format, tagger_weights=weights))
    samples = render_scene((sounds["speech"][0], 60), (sounds["ring"][0], -70), format=format)
    events = predictor(samples, sample_rate=24_000).events
    for label, azimuth in ((1, 60), (3, -70)):
        errors = compute_angle(events[events.label == label].vectors, to_vectors(azimuth, 0))
        assert len(errors) > 20 and np.median(errors) < 10
    for decibels in (-30, 15):
        scaled = predictor(samples * 10 ** (decibels / 20), sample_rate=24_000).events
        np.testing.assert_allclose(scaled.table, events.table, atol=0.1)


def test_two_simultaneous_talkers_are_both_reported(weights, sounds):
    samples = render_scene((sounds["speech"][0], 60), (sounds["speech"][1], -60))
    predictor = seldkit.Predictor(seldkit.load_pretrained_model("Speech", tagger_weights=weights))
    events = predictor(samples, sample_rate=24_000).events
    left, right = ({*events.frame[np.abs(events.azimuth - azimuth) < 20]} for azimuth in (60, -60))
    assert len(left & right) > 20


@pytest.mark.parametrize(("format", "channel_count"), [("foa", 4), ("mic", 4), ("stereo", 2)])
def test_silence_and_noise_give_no_events(weights, format, channel_count):
    predictor = seldkit.Predictor(seldkit.load_pretrained_model(format=format, tagger_weights=weights))
    for samples in (np.zeros((100_000, 4), np.float32), make_noise(11.3)):
        assert not len(predictor(samples[:, :channel_count], sample_rate=24_000).events)


def test_unselected_sound_is_not_reported(weights, sounds):
    predictor = seldkit.Predictor(seldkit.load_pretrained_model("Dog,Piano", tagger_weights=weights))
    assert not len(predictor(render_scene((sounds["speech"][0], 0)), sample_rate=24_000).events)


def test_examples_define_classes_with_or_without_audioset(weights, sounds, tmp_path):
    for directory, name in (("my phone", "ring"), ("kitchen sink", "water")):
        (tmp_path / directory).mkdir()
        for path in sounds[name][:5]:
            shutil.copy(path, tmp_path / directory)
    scenes = {name: render_scene((paths[5], 30)) for name, paths in sounds.items()}

    model = seldkit.load_pretrained_model(examples=tmp_path, tagger_weights=weights)
    assert model.config.classes == ["kitchen sink", "my phone"]
    assert [get_longest_span(model, scenes[name]).label for name in ("ring", "water")] == ["my phone", "kitchen sink"]
    assert not len(seldkit.Predictor(model)(scenes["speech"], sample_rate=24_000).events)

    model = seldkit.load_pretrained_model("audioset", tmp_path, tagger_weights=weights)
    assert get_longest_span(model, scenes["ring"]).label == "my phone"
    assert get_longest_span(model, scenes["speech"]).label in ("Speech", "Male speech")


def test_command_infers_the_microphone_and_writes_the_files_of_predict(weights, sounds, tmp_path):
    foa = render_scene((sounds["speech"][0], 40))
    inputs = {
        "ambisonic.wav": foa,
        "phone.wav": foa[:, :2] @ [[1, 1], [1, -1]],
        "take_mic.wav": render_scene((sounds["speech"][0], 40), format="mic"),
    }
    for name, samples in inputs.items():
        path = write_wav(tmp_path / name, samples)
        result = invoke_cli("detect", path, "-o", tmp_path / "out", "--picture", "--tagger-weights", weights)
        assert f"{path.stem}.png" in result.stdout
        event = read_best_event(tmp_path / "out" / f"{path.stem}.events.csv")
        assert event["class"] in ("Speech", "Male speech") and abs(float(event["azimuth"]) - 40) < 10


def test_stated_array_is_used(weights, sounds, write_file):
    dry = soundfile.read(sounds["speech"][0])[0]
    path = write_wav(
        write_file("array.csv", "x,y,z\n0,0.05,0\n0,-0.05,0\n").with_name("pair.wav"), np.c_[dry[4:], dry[:-4]]
    )
    invoke_cli("detect", path, "-o", "out", "--set", "audio.array=array.csv", "--tagger-weights", weights)
    expected = np.degrees(np.arcsin(4 / 24_000 * 343 / 0.1))
    assert abs(float(read_best_event(path.parent / "out/pair.events.csv")["azimuth"]) - expected) < 8


def test_unstated_capsules_are_refused_with_the_format_flag(weights, sounds, tmp_path):
    path = write_wav(tmp_path / "take.wav", render_scene((sounds["speech"][0], 40), format="mic"))
    arguments = "detect", path, "-o", tmp_path / "out", "--tagger-weights", weights
    assert "--format mic" in invoke_cli(*arguments, status=1).stderr
    assert not (tmp_path / "out/take.csv").exists()
    invoke_cli(*arguments, "--format", "mic")
