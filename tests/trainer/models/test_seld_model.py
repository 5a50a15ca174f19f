"""`SeldModel` runs from tensors: it round-trips through JSON and pickle, and exports with a dynamic batch."""

import json
import pickle

import pytest
import torch

from model_factory import build_test_model, make_random_labels
from seld_data.errors import SeldError
from seld_trainer.models.config import ModelConfig
from seld_trainer.models.fast import keep_recurrence_in_float32, optimize_for_cpu
from seld_trainer.models.seld_model import SeldModel
from seld_trainer.recipes.recipe import list_recipe_names, load_recipe

RECIPES = [(name, "foa" if load_recipe(name).get_audio_features("foa") else "stereo") for name in list_recipe_names()]
RECIPES += [("swift", "mic"), ("swift", "stereo")]


def mark_slow_except(*names):
    return [pytest.param(*case, marks=() if case[0] in names else pytest.mark.slow) for case in RECIPES]


def build_small_model(name, format):
    options = {"options.layers": 1} if name == "conformer" else {}
    return build_test_model(name, format, distance=True, clip=80, hop=0, **options).eval()


@pytest.mark.parametrize(("name", "format"), mark_slow_except("swift", "seldnet"))
@torch.no_grad()
def test_model_round_trips_through_json_and_pickle(name, format):
    model = build_small_model(name, format)
    features = model.layout.make_example_batch(1)
    expected = model.compute_activations(features)
    config = ModelConfig.from_dict(json.loads(json.dumps(model.config.to_dict())))
    assert config == model.config
    rebuilt = SeldModel(config).eval()
    rebuilt.load_state_dict(model.state_dict())
    keep_recurrence_in_float32(optimize_for_cpu(rebuilt.network))
    for copy in (model, rebuilt):
        torch.testing.assert_close(pickle.loads(pickle.dumps(copy))(features), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "format"), RECIPES)
def test_model_exports_with_a_dynamic_batch(name, format):
    model = build_small_model(name, format)
    example, batch_size = model.layout.make_example_batch(2), torch.export.Dim("batch", max=1024)
    program = torch.export.export(model, (example,), dynamic_shapes=({key: {0: batch_size} for key in example},))
    for clip_count in (1, 3):
        features = model.layout.make_example_batch(clip_count)
        torch.testing.assert_close(program.module()(features), model(features), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("name", "format"), mark_slow_except("swift-av", "seldnet"))
def test_classifier_head_declares_every_tensor_that_depends_on_classes_or_distance(name, format):
    model = build_test_model(name, format, clip=80, hop=0)
    state, resized = model.state_dict(), build_test_model(name, format, True, 5, clip=80, hop=0).state_dict()
    changed = {key for key, values in resized.items() if values.shape != state[key].shape}
    assert changed - {"thresholds"} == model.get_classifier_axes().keys()


def test_compute_loss_adds_the_auxiliary_loss_and_leaves_features_unchanged():
    model = build_small_model("swift", "foa")
    features, labels = model.layout.make_example_batch(2), make_random_labels(2, model.layout.label_frames, 13)
    prediction_loss = model.compute_prediction_loss(model.run_network(model.prepare_inputs(features)), labels)
    assert model.compute_loss(features, labels) > prediction_loss > 0
    torch.testing.assert_close(features, model.layout.make_example_batch(2), atol=0, rtol=0)


def test_replaced_submodules_share_parameters_and_hooks_with_the_originals():
    network, calls = build_small_model("seldnet", "foa").network, []
    block, gru, parameters = network.blocks[0], network.gru, list(network.parameters())
    block.register_forward_hook(lambda *_: calls.append("block"))
    keep_recurrence_in_float32(optimize_for_cpu(network))
    network({"audio": torch.rand(1, 7, 80, 64)})
    assert calls == ["block"]
    assert type(gru) is torch.nn.GRU and network.gru is not gru and network.blocks[0] is not block
    assert all(new is old for new, old in zip(network.parameters(), parameters, strict=True))


def test_released_class_references_resolve_to_registry_names():
    model = build_test_model("seldnet", output="seld_trainer.outputs:Accdoa")
    assert (model.config.network, model.config.output) == ("seldnet", "accdoa")
    with pytest.raises(SeldError, match=r"Choose from .*swift"):
        build_test_model("seldnet", network="swfit")
