"""The training step, on a CPU and on fake CUDA tensors."""

import copy

import pytest
import torch

from fake_gpu import GPU, move_module, use_fake_gpu
from model_factory import build_test_model, make_random_labels
from seld_trainer.devices import get_compute_dtype
from seld_trainer.inference.windows import iter_rotated_activations
from seld_trainer.recipes.recipe import list_recipe_names, load_recipe
from seld_trainer.train.runner import StepRunner
from seld_trainer.train.step import StepInputs, TrainState, optimize_for_training, run_train_step


def make_batch(model, factor=1):
    features = {name: rows * factor for name, rows in model.layout.make_example_batch(2).items()}
    return features | {"target": make_random_labels(2, model.layout.label_frames, 13)}


def build_small_state(**settings):
    settings |= {"clip": 20, "hop": 0, "average": 0.1, "options.width": 4}
    return TrainState(optimize_for_training(build_test_model("swift", **settings)), load_recipe("swift", settings))


def test_step_uses_the_rate_and_the_averaging_weight_of_its_inputs():
    state = build_small_state(weight_decay=0)
    initial = copy.deepcopy(state.model.network.head.bias.detach())
    run_train_step(state, StepInputs(make_batch(state.model), *torch.tensor([0.01, 0, 0.25])))
    change = state.model.network.head.bias - initial
    assert change.abs().max().item() == pytest.approx(0.01, rel=1e-3)  # Adam's first step is the rate times a sign
    torch.testing.assert_close(state.averaged_model.network.head.bias, initial + 0.25 * change)


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="simulates a GPU")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "seldnet" else pytest.mark.slow) for name in list_recipe_names()]
)
def test_every_recipe_steps_and_predicts_on_a_fake_gpu(name):
    """Recipes alternate between a GPU with bfloat16 and one with float16."""
    has_bfloat16, settings = list_recipe_names().index(name) % 2, {"clip": 80, "hop": 0}
    recipe = load_recipe(name, settings | {"average": 0})
    format = "foa" if recipe.get_audio_features("foa") else "stereo"
    model = optimize_for_training(build_test_model(name, format, distance=True, **settings))
    cpu_batch, dtypes = make_batch(model), set()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))

    def set_last_gradient(loss):
        assert loss.requires_grad
        last = [*model.parameters()][-1]
        last.grad = torch.zeros_like(last)

    with use_fake_gpu((8, 0) if has_bfloat16 else (7, 0)) as patch:
        patch.setattr(torch.Tensor, "backward", set_last_gradient)
        state = TrainState(move_module(model), recipe)
        batch = {key: torch.empty_like(values, device=GPU) for key, values in cpu_batch.items()}
        loss = run_train_step(state, StepInputs(batch, *(torch.ones((), device=GPU) for _ in range(3))))
        with torch.no_grad():
            views = [*iter_rotated_activations(model.eval(), batch, 2 if recipe.augmentation.swap else 1)]
    assert {(values.device, values.dtype) for values in (loss, *views)} == {(GPU, torch.float32)}
    assert (torch.bfloat16 if has_bfloat16 else torch.float16) in dtypes
    assert (state.scaler is None) == has_bfloat16


def test_overflowing_float16_step_changes_no_state(monkeypatch):
    monkeypatch.setattr("seld_trainer.train.step.get_compute_dtype", lambda *_: torch.float16)
    monkeypatch.setattr("seld_trainer.train.step.use_autocast", lambda *_: torch.autocast("cpu", enabled=False))
    state = build_small_state()
    state.scaler.grad_scaler = torch.amp.GradScaler("cpu", init_scale=1)
    runner = StepRunner(state, 0)

    def run_step(step, factor):
        return runner.run_step(make_batch(state.model, factor), step, 0.5)

    def copy_weights():
        return {key: values.clone() for key, values in state.model.state_dict().items() if values.is_floating_point()}

    first_loss, before = run_step(0, 1), copy_weights()
    assert run_step(1, torch.inf) == first_loss
    torch.testing.assert_close(copy_weights(), before, rtol=0, atol=0)
    assert all(values.isfinite().all() for values in state.averaged_model.state_dict().values())
    assert run_step(2, 1) != first_loss
    assert not all(map(torch.equal, copy_weights().values(), before.values()))
    assert not [run_step(step, torch.inf) for step in range(3, 15)][-1].isfinite()  # persistent overflow ends the run


@pytest.mark.parametrize(("name", "expected"), [("seldnet", torch.bfloat16), ("swift-pretrained", torch.float32)])
def test_a_cpu_uses_bfloat16_only_for_a_network_that_declares_it(monkeypatch, name, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    model = build_test_model(name)
    assert get_compute_dtype(model.device, model.network, mixed_precision=True) == expected
    assert get_compute_dtype(model.device, model.network, mixed_precision=False) == torch.float32
