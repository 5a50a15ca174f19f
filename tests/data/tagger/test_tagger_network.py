"""The tagger's weights, and its class table."""

import csv

import pooch
import pytest
import torch
from safetensors.torch import save_file
from torchvision.models.mobilenetv3 import mobilenet_v3_large

from seld_data.errors import SeldError
from seld_data.tagger import network, weights
from seld_data.tagger.classes import find_audioset_class, load_audioset_classes
from seld_data.tagger.network import AudioTagger


@torch.no_grad()
def test_folded_network_equals_torchvision_with_batch_norm(reference, monkeypatch):
    path = reference / "data/weights/mn10_as_mAP_471.pt"
    original = mobilenet_v3_large().features.eval()
    original[0][0] = torch.nn.Conv2d(1, 16, 3, 2, 1, bias=False)
    for module in original.modules():
        if hasattr(module, "scale_activation"):
            module.scale_activation = torch.nn.Sigmoid()
    released = {key.replace("conc_se_layers.0.", ""): value for key, value in torch.load(path).items()}
    state = original.state_dict()
    original.load_state_dict({key: released[f"features.{key}"].view_as(values) for key, values in state.items()})

    monkeypatch.setattr(network, "_PADDING_GAIN", 0)  # zero padding, as in the original
    tagger, power = AudioTagger(), torch.rand(1, 118, 100, generator=torch.Generator().manual_seed(0))
    tagger.load_released_weights(path)
    expected = original(tagger.normalize_power(power)).mean((2, 3))
    torch.testing.assert_close(tagger(1_000 * power), expected, atol=1e-3, rtol=1e-3)


def test_weights_of_another_network_are_refused(tmp_path):
    save_file({"features.0.0.weight": torch.zeros(3)}, tmp_path / "other.safetensors")
    with pytest.raises(SeldError, match=r"other\.safetensors does not hold the weights of EfficientAT's mn10_as"):
        AudioTagger().load_released_weights(tmp_path / "other.safetensors")


def test_failed_download_names_the_file_and_the_parameter(monkeypatch):
    def raise_connection_error(url, sha256, *arguments, **options):
        assert sha256 == weights.TAGGER_SHA256
        raise ConnectionError

    monkeypatch.setattr("pooch.retrieve", raise_connection_error)
    with pytest.raises(SeldError, match=r"releases/download/v0\.0\.1/mn10_as_mAP_471\.pt.*tagger_weights="):
        weights.find_tagger_weights(None)


def test_reference_weights_have_the_pinned_hash(reference):
    assert pooch.file_hash(reference / "data/weights/mn10_as_mAP_471.pt") == weights.TAGGER_SHA256


def test_every_official_title_finds_its_index(reference):
    with (reference / "data/weights/audioset_class_labels.csv").open() as file:
        titles = [row["display_name"] for row in csv.DictReader(file)]
    assert [find_audioset_class(title) for title in titles] == list(range(527))


def test_ancestors_follow_the_indentation():
    classes = load_audioset_classes()
    ancestors = [classes[index].names[0] for index in classes[find_audioset_class("piano")].ancestors]
    assert ancestors == ["Music", "Musical instrument", "Keyboard (musical)"]
    assert len({entry.names[0] for entry in classes}) == 527
