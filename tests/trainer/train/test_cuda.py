"""Tests that need a CUDA GPU. `make gpu-check` runs them."""

import numpy as np
import pytest
import torch

import seldkit
from model_factory import build_test_model, make_random_labels
from seld_pipeline.audio.extract import extract
from seld_trainer.models.inputs import to_device
from seld_trainer.recipes.recipe import list_recipe_names, load_recipe
from seld_trainer.train.runner import StepRunner
from seld_trainer.train.step import TrainState, optimize_for_training
from support import NAMES, find_file, make_noise, train_tiny_run

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a CUDA GPU")
GPU = torch.device("cuda:0")
AUGMENTATIONS = {"swap": True, "mix": 0.5, "mixup": 0.3, "gain": 3, "equalise": 3, "frequency_shift": 2}
AUGMENTATIONS |= {"time_mask": 0.1, "frequency_mask": 0.1}


def build_runner(name, **settings):
    torch.manual_seed(0)
    settings |= {"clip": 80, "hop": 0}
    format = "foa" if load_recipe(name).get_audio_features("foa") else "stereo"
    model = optimize_for_training(build_test_model(name, format, distance=True, **settings)).to(GPU)
    return StepRunner(TrainState(model, load_recipe(name, settings)), seed=0)


def make_batch(model, seed):
    features = {name: rows * (1 + seed % 3) for name, rows in model.layout.make_example_batch(4).items()}
    return to_device(features | {"target": make_random_labels(4, model.layout.label_frames, 13, seed)}, GPU)


@pytest.mark.parametrize("name", ["seldnet-attn", "swift"])
@pytest.mark.parametrize("min_bfloat16_capability", [8, 99], ids=["default", "float16"])
def test_augmented_steps_do_not_synchronize(monkeypatch, name, min_bfloat16_capability):
    monkeypatch.setattr("seld_trainer.devices._MIN_BFLOAT16_CAPABILITY", min_bfloat16_capability)
    runner = build_runner(name, **AUGMENTATIONS)
    runner.run_step(make_batch(runner.state.model, 0), 0, 0.5)  # creates the lookup tables
    batch = make_batch(runner.state.model, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = runner.run_step(batch, 1, 0.5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("name", list_recipe_names())
def test_gpu_activations_match_the_cpu(name):
    model = build_runner(name).state.model.eval()
    batch = make_batch(model, 0)
    with torch.no_grad():
        actual, expected = model(batch).cpu(), model.cpu()(to_device(batch, torch.device("cpu")))
    assert ((actual - expected).abs() < 0.01 * expected.abs().max()).float().mean() > 0.98  # an argmax may differ


@pytest.mark.parametrize("names", [["mel", "iv", "vqt"], ["gcc"], ["magnitude"]])
def test_gpu_features_match_the_cpu(names):
    actual, expected = (extract(make_noise(2), names, sample_rate=24_000, device=name) for name in ("cuda", "cpu"))
    for name in names:
        np.testing.assert_allclose(actual[name], expected[name], rtol=2e-3, atol=1e-2)


def test_streamed_training_matches_resident_training(cache, tmp_path, monkeypatch):
    resident = train_tiny_run(cache, tmp_path / "resident", steps=12, settings={"validations": 2})
    monkeypatch.setattr("seld_trainer.train.loop.fits_on_gpu", lambda *_: False)
    streamed = train_tiny_run(cache, tmp_path / "streamed", steps=12, settings={"validations": 2})
    actual, expected = ([row["loss"] for row in run.progress["log"]] for run in (streamed, resident))
    assert actual == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")])
def test_run_resumes_and_predicts_on_another_device(cache, corpus, tmp_path, monkeypatch, devices):
    run_step = StepRunner.run_step

    def interrupt_at_step_6(runner, clips, step, progress):
        if step == 6:
            raise KeyboardInterrupt
        return run_step(runner, clips, step, progress)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StepRunner, "run_step", interrupt_at_step_6)
        train_tiny_run(cache, tmp_path / "run", steps=12, device=devices[0])
    run = train_tiny_run(cache, tmp_path / "run", steps=12, device=devices[1])
    assert run.progress["log"][-1]["step"] == 12
    assert len(seldkit.Predictor(run, device=devices[0])(find_file(corpus, NAMES[-1])).spans)
