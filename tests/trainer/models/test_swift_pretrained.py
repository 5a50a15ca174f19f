"""The network and the output of swift-pretrained, and the recipe through the commands."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import seldkit
from model_factory import build_test_model
from seld_data.corpus.classes import STARSS_CLASSES
from seld_data.errors import SeldError
from seld_data.features.tagger import LOOK_FIELDS
from seld_data.geometry import to_vectors
from seld_data.tagger.classes import find_audioset_class, list_starss_classes, match_class_name
from seld_trainer.inference.windows import ArraySource
from seld_trainer.recipes.sections import FineTuningSettings
from seld_trainer.train.freezing import freeze_modules
from support import TINY, find_file, invoke_cli, write_corpus

STEPS = 10


def build_network_model(classes=4, distance=False):
    torch.manual_seed(0)
    return build_test_model("swift-pretrained", classes=classes, distance=distance, clip=STEPS, hop=0).eval()


def build_prediction(azimuths, logits):
    positions = torch.tensor(np.array([to_vectors(azimuth, 0) for azimuth in azimuths]), dtype=torch.float32)
    return {"logits": logits[None, None], "positions": positions[None, None]}


def test_class_names_match_starss_then_audioset():
    assert [match_class_name(name.title().replace(" ", "_")) for name in STARSS_CLASSES] == list_starss_classes()
    assert match_class_name("dog").members == (find_audioset_class("Dog"),)
    assert match_class_name("pump 7") is None


@torch.no_grad()
def test_untrained_model_follows_the_tagger_for_matched_names():
    model = build_network_model(["pump 7", "Dog", "knock"])
    rows = torch.zeros(1, STEPS, 3, sum(LOOK_FIELDS.values()))
    rows[..., :3] = torch.eye(3)
    logits = rows[..., -LOOK_FIELDS["logits"] :].fill_(-10)
    for look, name in enumerate(("Knock", "Engine", "Dog")):
        logits[:, :, look, find_audioset_class(name)] = 0
    assert model({"tagger": rows}).norm(dim=3).argmax(3).tolist() == [[[2, 0, 1]] * STEPS]


@torch.no_grad()
def test_prediction_follows_a_rotation_and_a_reordering_of_looks():
    model = build_network_model(distance=True)
    for parameter in model.parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))
    rows = model.layout.make_example_batch(1)["tagger"]
    rows[..., :3] = F.normalize(rows[..., :3] - 0.3, dim=3)
    rotation, order = torch.linalg.qr(torch.randn(3, 3)).Q, torch.rand(1, STEPS, 3, 1).argsort(2)
    moved = torch.cat([rows[..., :3] @ rotation.T, rows[..., 3:]], 3).take_along_dim(order, 2)
    expected = model.output_format.rotate(model({"tagger": rows}), rotation[None]).take_along_dim(order[..., None], 2)
    torch.testing.assert_close(model({"tagger": moved}), expected, atol=1e-4, rtol=1e-3)


def test_loss_assigns_a_source_to_its_nearest_look_unless_that_is_far():
    labels, logits = torch.zeros(1, 1, 3, 4, 4), torch.zeros(3, 4, requires_grad=True)
    for class_index, azimuth in ((0, 12), (1, 5), (2, 100), (3, -120)):
        labels[0, 0, 0, :3, class_index] = torch.tensor(to_vectors(azimuth, 0))
    build_network_model().output_format.loss(build_prediction([0, 30, 90], logits), labels).backward()
    assert (logits.grad < 0).nonzero().tolist() == [[0, 0], [0, 1], [2, 2]]


@pytest.mark.parametrize(
    ("azimuths", "probability", "expected"),
    [([0, 3, 6], 0.25, [0.75]), ([0, 3, 90], 0.3, [0.6]), ([0, 40, 90], 0.3, []), ([0, 3, 90], 0.9, [1.0, 0.9])],
)
def test_looks_at_one_source_add_their_probabilities(azimuths, probability, expected):
    output = build_network_model().output_format
    logits = torch.tensor([[probability, 0, 0, 0]] * 3).logit(1e-6)
    _, confidence = output.decode(output.activations(build_prediction(azimuths, logits))[0].numpy(), 0.5)
    assert confidence.tolist() == pytest.approx(expected, abs=0.01)


@torch.no_grad()
def test_padding_has_no_activity_and_does_not_affect_the_recording():
    model = build_network_model()
    rows = model.layout.make_example_batch(1)["tagger"][0, :4].numpy()
    source = ArraySource(model.layout, {"tagger": rows})
    window = source.read_window(-3, STEPS)["tagger"][None]
    activations = model({"tagger": window})[0]
    assert activations[[0, 1, 2, 7, 8, 9]].abs().max() < 1e-6 < activations[3:7].norm(dim=2).min()
    window[:, 7:, :, 3:] = 1  # all but the direction
    torch.testing.assert_close(model({"tagger": window})[0, 3:7], activations[3:7], atol=1e-4, rtol=0)


def test_output_names_the_prediction_that_it_needs():
    with pytest.raises(SeldError, match="'logits' and 'positions'"):
        build_network_model().output_format.activations(torch.zeros(1, STEPS, 3, 3, 4))


def test_classes_without_examples_cannot_be_kept_by_freezing():
    with pytest.raises(SeldError, match=r"would forget\. Add recordings of them, or give"):
        freeze_modules(build_network_model(), FineTuningSettings(), ["class 0"])


@pytest.mark.slow
def test_recipe_caches_trains_and_predicts_with_given_weights(reference, tmp_path):
    weights, corpus = reference / "data/weights/mn10_as_mAP_471.pt", write_corpus(tmp_path / "corpus", 1.0)
    options = ["--model", "swift-pretrained", "--cache", tmp_path / "cache", "--tagger-weights", weights]
    seldkit.cache_features(corpus, tmp_path / "cache", model="swift-pretrained", tagger_weights=weights, workers=0)
    assert "8 reused" in invoke_cli("features", corpus, *options).output
    invoke_cli("train", *options, *TINY, "--set", "threshold=0.02", "--out", tmp_path / "run")
    audio = find_file(corpus, "fold4_room8_mix001")
    invoke_cli("predict", audio, "--run", tmp_path / "run", "-o", tmp_path / "out", "--tagger-weights", weights)
    events = seldkit.Predictor(tmp_path / "run", tagger_weights=weights)(audio).events
    assert len(events) == len((tmp_path / "out/fold4_room8_mix001.csv").read_text().splitlines()) > 0

    saved = seldkit.save(tmp_path / "run", tmp_path / "saved")
    assert "--tagger-weights" in (saved / "README.md").read_text()
    np.testing.assert_array_equal(seldkit.Predictor(saved, tagger_weights=weights)(audio).events.table, events.table)

    other_weights = reference / "data/weights/dcase2024_foa_baseline.safetensors"
    with pytest.raises(SeldError, match="other tagger weights"):
        seldkit.Predictor(tmp_path / "run", tagger_weights=other_weights)(audio)
