"""Frozen modules, scaled learning rates, partial loading, and validation of the initial weights."""

import logging

import pytest
import torch

from model_factory import build_test_model, make_random_labels
from seld_data.errors import SeldError
from seld_trainer.recipes.recipe import load_recipe
from seld_trainer.runs.record import open_run
from seld_trainer.train.freezing import freeze_class_rows, freeze_modules
from seld_trainer.train.initial_weights import InitialWeights
from seld_trainer.train.runner import StepRunner
from seld_trainer.train.step import TrainState, optimize_for_training
from seld_trainer.train.warm_start import load_initial_weights
from support import train_tiny_run

CLASSES = ["dog", "cat", "owl"]
SMALL = {"swift": {"options.width": 4}, "einv2": {"options.width": 2}}


def build_small_model(name, classes=CLASSES, **settings):
    """Return a model and its recipe."""
    settings = {"clip": 20, "hop": 0, "bfloat16": False, **SMALL.get(name, {})} | settings
    return optimize_for_training(build_test_model(name, classes=classes, **settings)), load_recipe(name, settings)


def run_one_step(name, frozen_classes=(), **settings):
    """Return the model, and the change in each tensor of its network."""
    torch.manual_seed(0)
    model, recipe = build_small_model(name, **settings)
    initial = {key: values.clone() for key, values in model.network.state_dict().items()}
    freeze_modules(model, recipe.fine_tuning, frozen_classes)
    state = TrainState(model, recipe)
    if frozen_classes:
        freeze_class_rows(model, state.optimizer, frozen_classes)
    batch = model.layout.make_example_batch(2) | {"target": make_random_labels(2, model.layout.label_frames, 3)}
    StepRunner(state, 0).run_step(batch, 0, 0.5)
    return state.averaged_model, {key: values - initial[key] for key, values in model.network.state_dict().items()}


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("seldnet", {"freeze": "blocks"}, {"gru", "hidden", "head"}),
        ("seldnet", {"freeze": "blocks.[012],h*"}, {"gru"}),
        ("swift", {"freeze": "*", "rate_scale.head": 1, "rate_scale.gru": 0.5}, {"gru", "head"}),
    ],
)
def test_frozen_modules_keep_their_weights_and_statistics(name, settings, expected):
    _, changes = run_one_step(name, **settings)
    assert {key.partition(".")[0] for key, change in changes.items() if change.any()} == expected


def test_rate_scale_multiplies_the_update_and_the_longest_pattern_applies():
    _, plain = run_one_step("swift")
    _, scaled = run_one_step("swift", rate_scale={"*": 0.5, "gru": 0.1, "head.bias": 2})
    for key, scale in {"gru.weight_ih_l0": 0.1, "head.bias": 2, "head.weight": 0.5}.items():
        assert plain[key].any()
        torch.testing.assert_close(scaled[key], scale * plain[key], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"freeze": "block"}, "freeze: 'block' matches no module. The network has blocks, gru"),
        ({"rate_scale.rnn": 1}, "rate_scale: 'rnn' matches no module"),
        ({"rate_scale.gru": -1}, "rate_scale.gru must be at least 0"),
        ({"rate_scale.gru": "low"}, "rate_scale.gru must be a number"),
    ],
)
def test_invalid_patterns_and_scales_are_rejected(settings, message):
    with pytest.raises(SeldError, match=message):
        run_one_step("seldnet", **settings)


@pytest.mark.parametrize("name", ["swift", "seldnet", "accdoa"])
def test_frozen_classes_keep_their_activations(name):
    trained, _ = run_one_step(name, ["dog", "owl"], weight_decay=0.1)
    torch.manual_seed(0)
    initial, _ = build_small_model(name)
    batch = initial.layout.make_example_batch(1)
    with torch.no_grad():
        actual, expected = trained.eval()(batch), initial.eval()(batch)
    assert torch.equal(actual[..., [0, 2]], expected[..., [0, 2]])
    assert not torch.equal(actual[..., 1], expected[..., 1])


def test_frozen_classes_need_a_declared_head():
    model, recipe = build_small_model("seldnet")
    model.network.classifier_head = {}
    with pytest.raises(SeldError, match=r"No training recording has dog.*classifier_head.*keep_classes"):
        freeze_modules(model, recipe.fine_tuning, ["dog"])


def test_part_of_a_checkpoint_is_loaded_and_reported(tmp_path, caplog):
    caplog.set_level(logging.INFO, "seldkit")
    source, _ = build_small_model("seldnet-attn")
    weights = InitialWeights(tmp_path, source.state_dict(), {"classes": CLASSES})
    with pytest.raises(SeldError, match=r"does not fit.*init_modules"):
        load_initial_weights(*build_small_model("seldnet"), weights)
    model, recipe = build_small_model("seldnet", ["cat"], init_modules="blocks.[01],h*")
    load_initial_weights(model, recipe, weights)
    for index, expected in enumerate([True, True, False]):
        assert torch.equal(*(next(m.network.blocks[index].parameters()) for m in (model, source))) == expected
    assert torch.equal(model.network.head.bias, source.network.head.bias[1::3])
    assert caplog.messages[-4:] == [
        "  Loaded: blocks.0, blocks.1, hidden",
        "  Loaded by class name: head",
        "  Not selected: blocks.2, gru",
        "  Only in the checkpoint: attention",
    ]
    with pytest.raises(SeldError, match="No tensor"):
        load_initial_weights(*build_small_model("swift", init_modules="gru"), weights)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"validations": 3}, {"tune_thresholds": True}])
def test_a_run_keeps_initial_weights_that_it_does_not_improve_on(run, cache, tmp_path, monkeypatch, caplog, settings):
    def silence_model(runner, *_):
        runner.state.averaged_model.network.head.bias.data.fill_(-100)
        return torch.tensor(1.0)

    monkeypatch.setattr(StepRunner, "run_step", silence_model)
    settings = {"threshold": 0.1, "options": open_run(run).recipe.options} | settings
    tuned = train_tiny_run(cache, tmp_path / "tuned", steps=3, init=run, settings=settings)
    first, *later = tuned.progress["log"]
    assert (first["step"], first["loss"]) == (0, None) and all(row["SELD"] > first["SELD"] for row in later)
    kept, initial = (torch.load(path)["state_dict"] for path in (tuned.best, run / "best.pt"))
    assert torch.equal(kept["network.head.bias"], initial["network.head.bias"])
    assert "keeps them" in caplog.text
