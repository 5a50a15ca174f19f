"""The network of `seld detect`, with random tagger weights."""

import json
import pickle

import numpy as np
import pytest
import torch

from seld_data.tagger.classes import find_audioset_class, list_default_classes
from seld_trainer.models.config import ModelConfig
from seld_trainer.models.detector_head import DetectorHead
from seld_trainer.models.pretrained import make_detector_config
from seld_trainer.models.seld_model import SeldModel


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    model = SeldModel(make_detector_config("foa", ["a", "b"], 4)).requires_grad_(False).eval()
    model.network.head.set_tagger_classes(list_default_classes()[:1])
    model.network.head.fit_examples(torch.randn(4, 960), torch.rand(4, 527), torch.tensor([0, 1, 1, 1]))
    return model


def make_features(window_count):
    """Covariances of plane waves whose directions vary between segments and bands."""
    generator = torch.Generator().manual_seed(window_count)
    directions = torch.nn.functional.normalize(torch.randn(window_count * 3, 1, 3, 6, generator=generator), dim=2)
    responses = torch.cat([torch.ones_like(directions[:, :, :1]), directions], 2).repeat_interleave(20, 3)[..., :118]
    power = torch.rand(window_count * 3, 200, 1, 118, generator=generator)
    products = (responses[:, :, :, None] * responses[:, :, None]).flatten(2, 3)
    return {"covariance": (power * products).reshape(window_count, 600, 16, 118)}


def test_detector_round_trips_through_json_and_pickle(model):
    rebuilt = SeldModel(ModelConfig.from_dict(json.loads(json.dumps(model.config.to_dict())))).eval()
    rebuilt.load_state_dict(model.state_dict())
    expected = model(make_features(1))
    assert expected.shape == (1, 60, 3, 5) and expected[..., 3].max() > 0.5
    torch.testing.assert_close(pickle.loads(pickle.dumps(rebuilt))(make_features(1)), expected)


@pytest.mark.slow
def test_detector_exports_with_a_dynamic_batch(model):
    batch_size = torch.export.Dim("batch", max=1024)
    program = torch.export.export(model, (make_features(2),), dynamic_shapes=({"covariance": {0: batch_size}},))
    for window_count in (1, 3):
        features = make_features(window_count)
        torch.testing.assert_close(program.module()(features), model(features), atol=1e-4, rtol=1e-4)


def test_decoding_applies_each_threshold_and_keeps_confidences_aligned(model):
    activations = np.array([[[0, 1, 0, 0.9, 1], [1, 0, 0, 0.6, 0], [0, 0, 1, 0.65, 1]]], np.float32)
    events, confidence = model.output_format.decode(activations, [0.5, 0.7])
    assert events.label.tolist() == [0, 1] and events.azimuth.tolist() == [0, 90]
    assert confidence == pytest.approx([0.6, 0.9])


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"Music": 0.9, "Musical instrument": 0.8, "Keyboard (musical)": 0.7, "Piano": 0.6}, "Piano"),
        ({"Music": 0.9, "Musical instrument": 0.8, "Piano": 0.7, "Acoustic guitar": 0.4}, "Piano"),
        ({"Music": 0.9, "Piano": 0.05}, "Music"),
        ({"Animal": 0.8, "Dog": 0.7, "Bark": 0.5, "Door": 0.6}, "Bark"),
        ({"Speech": 0.85, "Clicking": 0.7}, "Speech"),
        ({"Speech": 0.4, "Laughter": 0.2}, "Laughter"),
        ({"Speech": 0.9, "Narration": 0.8, "Small room": 0.9}, "Speech"),
    ],
)
def test_most_specific_probable_class_is_selected(tags, expected):
    head, probabilities = DetectorHead(527, 0), torch.zeros(527)
    head.set_tagger_classes(list_default_classes())
    probabilities[[*map(find_audioset_class, tags)]] = torch.tensor([*tags.values()])
    index, score = head(torch.zeros(960), probabilities)
    assert index == find_audioset_class(expected) and score > 0.3
