import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from seld_data.features import FEATURES, make_variant
from seld_data.geometry import get_symmetries, to_angles, to_panorama_position, to_vectors
from seld_pipeline.audio.extract import extract
from seld_pipeline.synth.encoding import encode_impulse_response
from seld_pipeline.visual.extractors import transform_panorama
from seld_trainer.data.augment import Augmenter
from seld_trainer.models.swapping import ChannelSwapper
from seld_trainer.recipes.sections import AugmentationSettings
from support import make_noise

CPU = torch.device("cpu")
FORMATS = pytest.mark.parametrize("format", ["foa", "mic"])


def list_audio_features(format):
    """The features that declare channel kinds, which excludes encoder embeddings."""
    return [name for name, feature in FEATURES.items() if feature.kinds and format in feature.formats]


def make_features(names):
    return {name: make_variant(name, {"resnet18.views": 16}).feature for name in names}


def make_augmenter(names, format="foa", **settings):
    return Augmenter(AugmentationSettings(**settings), format, make_features(names), CPU)


def extract_batch(samples, names):
    extracted = extract(samples, names, {"piv.shadow": True}, sample_rate=24_000)
    return {name: torch.tensor(rows)[None] for name, rows in extracted.items()}


@FORMATS
@settings(max_examples=3)
@given(seed=st.integers(0, 1000))
def test_swapping_features_equals_extracting_from_swapped_audio(format, seed):
    # SALSA's noise floor follows capsule 0, so for MIC its swap is approximate.
    names = [name for name in list_audio_features(format) if name != "salsa_mic"]
    samples = make_noise(0.3, seed) @ np.random.default_rng(seed).random((4, 4), np.float32)
    batch, swapper = extract_batch(samples, names), ChannelSwapper(format, make_features(names))
    assert len(get_symmetries(format)) == {"foa": 16, "mic": 8}[format]
    for index, move in enumerate(get_symmetries(format)):
        actual = swapper(batch, torch.tensor([index]))
        for name, expected in extract_batch(
            samples @ move.get_channel_matrix(format).T.astype(np.float32), names
        ).items():
            error = actual[name] - expected
            if "phase" in FEATURES[name].kinds:  # a phase at the boundary of its range may wrap
                period = torch.tensor(FEATURES[name].get_channel_swap_rule(np.eye(4)).period)
                assert (error.abs() > 1e-2).float().mean() < 0.01
                error[:, :, -3:] -= (error[:, :, -3:] / period).round() * period
            assert error[..., name == "gcc" :].abs().max() < 5e-3, (name, move)


@FORMATS
@settings(max_examples=5)
@given(azimuth=st.floats(-179, 179), elevation=st.floats(-60, 60))
def test_swapping_transforms_labels_boxes_and_images_consistently(format, azimuth, elevation):
    def encode_direction(vector):
        return encode_impulse_response(np.array([0]), np.ones(1), vector[None])[
            slice(4) if format == "foa" else slice(4, 8)
        ]

    def make_boxes(vector):
        center = np.multiply(to_panorama_position(*to_angles(vector)), (360, 180))
        return torch.tensor([[[[*center - (9, 20), *center + (9, 20), 0.9], [0] * 5]]], dtype=torch.float32)

    vector = to_vectors(azimuth, elevation)
    batch = {"target": torch.tensor([*vector, torch.nan]).float().view(1, 1, 1, 4, 1), "boxes": make_boxes(vector)}
    batch["resnet18"] = torch.arange(16.0).view(1, 1, 16, 1)
    image = torch.zeros(1, 1, 180, 360)
    image[0, 0, int(90 - elevation), int(180 - azimuth)] = 1
    for index, move in enumerate(get_symmetries(format)):
        moved = ChannelSwapper(format, make_features(["boxes", "resnet18"]))(batch, torch.tensor([index]))
        after = moved["target"].flatten()[:3].double().numpy()
        np.testing.assert_allclose(
            encode_direction(after), move.get_channel_matrix(format) @ encode_direction(vector), atol=1e-4
        )
        assert ((moved["boxes"] - make_boxes(after) + 180) % 360 - 180).abs().max() < 1e-2
        assert get_symmetries("foa")[int(moved["resnet18"])] == move
        row, column = divmod(int(transform_panorama(image, move).argmax()), 360)
        assert to_vectors(179.5 - column, 89.5 - row) @ after > 0.999


def make_target(*sources):
    target = torch.zeros(1, 1, 3, 4, 1)
    target[0, 0, : len(sources), :3, 0] = torch.tensor(sources).view(-1, 3)
    return target


@pytest.mark.parametrize("names", [*itertools.permutations(["mel", "iv", "vqt"]), ("iv", "waveform", "mel")])
def test_mixing_approaches_the_features_of_the_sum_in_any_order_and_merges_labels(names):
    a, b = make_noise(1, 1)[:, :1] * np.float32([1, 1, 0, 0]), make_noise(1, 2)[:, :1] * np.float32([2, 0, 0, 2])
    a, b = a + make_noise(1, 3) / 20, b + make_noise(1, 4) / 20
    parts, summed = [extract_batch(a, names), extract_batch(b, names)], extract_batch(a + b, names)
    batch = {name: torch.cat([part[name] for part in parts]) for name in names}
    batch["target"] = torch.cat([make_target([0.0, 1, 0]), make_target([1.0, 0, 0])])
    reference, mixed = (
        make_augmenter(order, mix=0.5).augment_scenes(clone_batch(batch)) for order in (["mel", "iv"], names)
    )
    assert torch.equal(mixed["target"][:1], make_target([0.0, 1, 0], [1.0, 0, 0]))
    assert torch.equal(mixed["iv"], reference["iv"])
    assert (mixed["mel"][0, :, 0] - summed["mel"][0, :, 0]).mean().abs() < 0.5
    assert torch.cosine_similarity(mixed["iv"][0].mean((0, 2)), summed["iv"][0].mean((0, 2)), 0) > 0.98
    if "waveform" in names:
        torch.testing.assert_close(mixed["waveform"][:1], summed["waveform"])


def test_mixup_blends_spectrograms_and_keeps_box_positions():
    people, boxes = torch.tensor([[10, 20, 30, 90, 0.9], [200, 20, 230, 90, 0.8]]), torch.zeros(2, 1, 6, 5)
    boxes[:, 0, 0] = people
    batch = {"mel": torch.tensor([0.0, 10]).view(2, 1, 1, 1), "boxes": boxes}
    make_augmenter(["mel", "boxes"]).apply_mixup(batch, torch.tensor(0.3))
    torch.testing.assert_close(batch["mel"].flatten(), torch.tensor([3.0, 7]))
    assert torch.equal(boxes[:, 0, :2], people.expand(2, 2, 5))
    assert not boxes[:, 0, 2:].any()


@FORMATS
def test_gain_equals_louder_audio(format):
    names, samples = list_audio_features(format), make_noise(0.5)
    batch = extract_batch(samples, names) | {"target": make_target()}
    louder = make_augmenter(names, format, gain=10).augment_scenes(clone_batch(batch))
    gain = 10 ** ((louder["mel"] - batch["mel"]).mean().item() / 20)
    for name, expected in extract_batch(samples * gain, names).items():
        assert (louder[name] - expected).abs().quantile(0.99) < 1e-2


def clone_batch(batch):
    return {name: values.clone() for name, values in batch.items()}


def test_shifts_skip_lags_and_masks_respect_their_max_width():
    torch.manual_seed(0)
    batch = {"mel": torch.randn(8, 50, 4, 64), "gcc": torch.randn(8, 50, 6, 64), "target": torch.zeros(8)}
    augmenter = make_augmenter(["mel", "gcc"], "mic", frequency_shift=3, frequency_mask=0.25)
    shifted = augmenter.augment_scenes(clone_batch(batch))
    assert torch.equal(shifted["gcc"], batch["gcc"])
    shifts = [
        next(s for s in range(-3, 4) if torch.equal(a[..., 10], b[..., 10 + s]))
        for a, b in zip(shifted["mel"], batch["mel"], strict=True)
    ]
    assert len(set(shifts)) > 1
    augmenter.apply_time_frequency_masks(shifted["gcc"])
    assert 0 < (shifted["gcc"] != batch["gcc"]).float().mean((1, 2, 3)).max() <= 0.27
