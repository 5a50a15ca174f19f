"""The `tagger` feature, with the released weights."""

import math

import numpy as np
import pytest
import soundfile

from seld_data.features import FEATURES, check_settings, configure_feature
from seld_data.features.tagger import LOOK_FIELDS
from seld_data.geometry import compute_angle, to_vectors
from seld_data.steering import compute_plane_wave_responses
from seld_data.tagger.classes import find_audioset_class
from seld_data.units import SAMPLE_RATE
from seld_pipeline.audio.arrays import ArrayBackend
from seld_pipeline.audio.extract import iter_audio_feature_rows
from seld_pipeline.extractor import make_extractor, resolve_variant
from seld_trainer.recipes.recipe import load_recipe
from support import make_noise


@pytest.fixture
def compute_rows(reference):
    def compute(samples, block_samples=48_000, name="tagger"):
        settings = check_settings({"audio.array": "stereo"} if samples.shape[1] == 2 else {})
        weights = reference / "data/weights/mn10_as_mAP_471.pt"
        extractor = make_extractor(*resolve_variant(configure_feature(name, settings), settings, given=weights))
        arrays = ArrayBackend()
        arrays.block_samples = block_samples
        return np.concatenate(
            [rows for [rows] in iter_audio_feature_rows([samples], len(samples), [extractor], arrays)]
        )

    return compute


@pytest.fixture
def speech(reference):
    """2.55 s of a man at an azimuth of -2 and an elevation of -1 degrees, in FOA."""
    return soundfile.read(reference / "data/recordings/starss22_foa_speech.wav", 61_200, dtype="float32")[0]


def split_fields(rows):
    parts = np.split(rows.astype(np.float32), np.cumsum([*LOOK_FIELDS.values()])[:-1], 2)
    return dict(zip(LOOK_FIELDS, parts, strict=True))


def test_an_hour_takes_under_400_megabytes():
    feature = FEATURES["tagger"]
    assert math.prod(feature.shape) * np.dtype(feature.dtype).itemsize * 3600 * SAMPLE_RATE / feature.hop < 400e6


@pytest.mark.slow
@pytest.mark.parametrize("format", ["foa", "mic"])
def test_recipe_steers_the_beams_for_the_format(compute_rows, format):
    direction, source = to_vectors(110, 20), make_noise(2)[:, 0]
    responses = compute_plane_wave_responses(format, direction[None], len(source))[..., 0]
    samples = np.fft.irfft(np.fft.rfft(source)[:, None] * responses, axis=0).astype(np.float32)
    [name] = load_recipe("swift-pretrained").get_features(format)
    assert compute_angle(split_fields(compute_rows(samples, name=name))["direction"][10, 0], direction) < 10


@pytest.mark.slow
def test_strongest_look_locates_and_tags_real_speech(compute_rows, speech):
    fields = split_fields(compute_rows(speech)[:20])
    step = fields["strength"][:, 0, 0].argmax()
    assert compute_angle(fields["direction"][step, 0], to_vectors(-2, -1)) < 15
    assert find_audioset_class("Speech") in fields["logits"][step, 0].argsort()[-3:]


@pytest.mark.slow
@pytest.mark.parametrize(("decibels", "block_samples"), [(-30, 48_000), (15, 48_000), (0, 7_000)])
def test_rows_depend_on_neither_level_nor_block_size(compute_rows, speech, decibels, block_samples):
    actual = compute_rows(speech * np.float32(10 ** (decibels / 20)), block_samples)
    assert len(actual) == 25
    np.testing.assert_allclose(actual, compute_rows(speech), atol=0.02)


@pytest.mark.slow
def test_a_dc_offset_does_not_change_the_rows(compute_rows, speech):
    """The offset begins and ends in a step at the recording's edges, so an inner segment is compared."""
    samples = np.tile(speech, (3, 1))
    actual, expected = (compute_rows(samples + np.float32(offset))[20:40] for offset in ([0.01, 0.01, -0.01, 0.005], 0))
    np.testing.assert_allclose(actual, expected, atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("channel_count", [2, 4])
@pytest.mark.parametrize("seconds", [0.1, 2.0, 2.05])
def test_silence_gives_one_row_per_label_frame_with_no_strength(compute_rows, seconds, channel_count):
    rows = compute_rows(0 * make_noise(seconds)[:, :channel_count])
    assert rows.shape == (int(seconds * 10), *FEATURES["tagger"].shape)
    assert not split_fields(rows)["strength"].any()
