"""Measurements within one process. Each runs in a separate process, so that no tuning affects a baseline.

`inner.py NAME ARGUMENTS...` prints the seconds that `measure_NAME` returns.
"""

import math
import sys
import threading
import time
from pathlib import Path

import librosa
import numpy as np
import torch

import plain_training
import seldkit
from seld_pipeline.audio.extract import extract
from seld_trainer.data.augment import Augmenter
from seld_trainer.data.clips import ClipReader, CropSampler
from seld_trainer.data.resident import ResidentClips, iter_device_batches
from seld_trainer.inference.windows import plan_sliding_windows
from seld_trainer.models.fast import optimize_for_cpu
from seld_trainer.models.inputs import InputLayout, to_device
from seld_trainer.models.layers import ConvPool, Separable
from seld_trainer.models.seld_model import SeldModel
from seld_trainer.process import tune_process_for_torch
from seld_trainer.recipes.recipe import load_recipe
from seld_trainer.runs.loading import get_model_config, load_run_model
from seld_trainer.runs.record import open_run
from seld_trainer.train.planning import open_cache_for_recipe, plan_run
from seld_trainer.train.runner import StepRunner
from seld_trainer.train.step import TrainState, optimize_for_training
from seld_trainer.train.validation import Validation

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
AUGMENTATION = {"swap": True, "mix": 0.5, "gain": 6.0, "equalise": 6.0, "frequency_shift": 3, "frequency_mask": 0.15}
BATCH_SIZES = {"av-baseline": 16, "av-dsc-frame": 16, "conformer": 4, "einv2": 4, "swift": 16}
BLOCKS = {  # as in seldnet and av-dsc: the block, its input's shape, and whether the input needs a gradient
    "first": (lambda: ConvPool(7, 64, (5, 4)), (32, 7, 250, 64), False),
    "separable": (lambda: Separable(64, 64), (16, 64, 32, 65), True),
}


def measure_median_seconds(function, repeats=5):
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        function()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:]))


def make_two_minute_noise():
    return np.random.default_rng(0).standard_normal((120 * 24_000, 4), np.float32) / 10


def measure_extractor():
    samples = make_two_minute_noise()
    return measure_median_seconds(lambda: extract(samples, ["mel", "iv"], sample_rate=24_000, device=DEVICE.type))


def measure_plain_extractor():
    chunks = torch.from_numpy(make_two_minute_noise().T.copy()).split(240_000, 1)
    filters = torch.from_numpy(librosa.filters.mel(sr=24_000, n_fft=1024, n_mels=64)).to(DEVICE)
    window = torch.hann_window(960, device=DEVICE)

    def extract_chunk(chunk):
        spectra = torch.stft(chunk.to(DEVICE), 1024, 480, 960, window, pad_mode="constant", return_complex=True)
        power = spectra.abs() ** 2
        intensity = (spectra[0].conj() * spectra[1:]).real / (1e-8 + power[0] + power[1:].mean(0))
        return torch.cat([10 * (filters @ power).clamp(min=1e-10).log10(), filters @ intensity]).cpu()

    return measure_median_seconds(lambda: [extract_chunk(chunk) for chunk in chunks])


def prepare_device():
    """Configure the process as the `seld` command does, and return the device."""
    tune_process_for_torch()
    return DEVICE


def open_training_data(cache, recipe_name, **settings):
    recipe = load_recipe(recipe_name, settings | {"batch": BATCH_SIZES.get(recipe_name, 32), "distance": "off"})
    opened = open_cache_for_recipe(recipe, cache, "foa")
    run = plan_run(recipe, opened, Path("unused"), 0)
    reader = ClipReader(opened, InputLayout(get_model_config(run)), run.training)
    return run, reader, CropSampler(reader, run.training, 0).iter_batches(recipe.training.batch)


def read_first_batch(reader, crops):
    return to_device(reader.read_batch(next(crops)), DEVICE)


def measure_step(cache, recipe_name):
    """With loading, and mixup where the recipe has it."""
    run, reader, crops = open_training_data(cache, recipe_name)
    model, gather_batch = optimize_for_training(SeldModel(get_model_config(run))).to(prepare_device()), dict
    if DEVICE.type == "cuda":
        reader = ResidentClips(reader, DEVICE)
        gather_batch = reader.gather_batch
    runner = StepRunner(TrainState(model, run.recipe, gather_batch=gather_batch), 0)
    batches = iter_device_batches(reader.read_batch, crops, DEVICE)
    return measure_median_seconds(
        lambda: runner.run_step(next(batches), 0, 0.0), 3 if recipe_name == "conformer" else 9
    )


def measure_plain_step(cache, recipe_name):
    """The same network with plain layers, on a batch that is already loaded."""
    run, reader, crops = open_training_data(cache, recipe_name)
    (model, optimizer), batch = plain_training.build_model(run, DEVICE), read_first_batch(reader, crops)
    inputs = {name: values.contiguous() for name, values in model.prepare_inputs(batch).items()}
    return measure_median_seconds(lambda: plain_training.run_step(model, optimizer, inputs, batch["target"]), 3)


def measure_block(name, form):
    """One of BLOCKS, in its "fast" or "textbook" form, both channels-last. Those named *-eval have no backward pass."""
    make, shape, needs_gradient = BLOCKS[name.removesuffix("-eval")]
    module = make().to(prepare_device(), memory_format=torch.channels_last).train(not name.endswith("-eval"))
    if form == "fast":
        module = optimize_for_cpu(torch.nn.Sequential(module))
    x = torch.randn(shape, device=DEVICE).contiguous(memory_format=torch.channels_last).requires_grad_(needs_gradient)
    with torch.set_grad_enabled(module.training):
        gradient = torch.randn_like(module(x))
        return measure_median_seconds(lambda: module(x).backward(gradient) if module.training else module(x))


def measure_augmentation(cache):
    run, reader, crops = open_training_data(cache, "seldnet", **AUGMENTATION)
    augmenter = Augmenter(run.recipe.augmentation, "foa", reader.layout.features, prepare_device())
    batch = read_first_batch(reader, crops)
    audio = torch.cat([batch["mel"], batch["iv"]], 2)
    return measure_median_seconds(
        lambda: (augmenter.augment_scenes(batch), augmenter.apply_time_frequency_masks(audio)), 9
    )


def measure_loader(cache):
    """A thousand clips, as float32 with their targets."""
    run, reader, crops = open_training_data(cache, "seldnet")
    batches = iter_device_batches(reader.read_batch, crops, prepare_device())
    return measure_median_seconds(lambda: next(batches), 100) * 1000 / run.recipe.training.batch


def open_run_and_cache(directory):
    run = open_run(directory)
    return run, run.open_cache()


def measure_save_arrays(run_directory, arrays):
    (run, cache), start = open_run_and_cache(run_directory), time.perf_counter()
    plain_training.save_arrays(cache, run.training + run.validation, Path(arrays))
    return time.perf_counter() - start


def measure_plain_loader(run_directory, arrays):
    def count_epoch_clips():
        return sum(
            len(audio) for audio, _ in plain_training.iter_batches(Path(arrays), open_run(run_directory).training, 32)
        )

    return measure_median_seconds(count_epoch_clips) * 1000 / count_epoch_clips()


def measure_validation(run_directory):
    run, cache = open_run_and_cache(run_directory)
    model = optimize_for_training(load_run_model(run)).to(prepare_device())
    return measure_median_seconds(
        lambda: (
            Validation(model, cache, run.validation, threading.Event())
            .compute_scores(0.5)
            .average_over_present_classes()
        ),
        1,
    )


def measure_plain_validation(run_directory, arrays):
    run, cache = open_run_and_cache(run_directory)
    model = plain_training.build_model(run, DEVICE)[0]
    model.load_state_dict(torch.load(run.best, DEVICE)["state_dict"])
    return measure_median_seconds(lambda: plain_training.run_validation(model, cache, run.validation, Path(arrays)), 1)


def measure_plain_epoch(run_directory, arrays):
    """With validation."""
    run, cache = open_run_and_cache(run_directory)
    (model, optimizer), start = plain_training.build_model(run, DEVICE), time.perf_counter()
    for audio, target in plain_training.iter_batches(Path(arrays), run.training, run.recipe.training.batch):
        plain_training.run_step(model, optimizer, {"audio": audio.to(DEVICE)}, target.to(DEVICE))
    plain_training.run_validation(model, cache, run.validation, Path(arrays))
    return time.perf_counter() - start


def measure_predictor(run_directory, part="whole"):
    """A `Predictor` on 2 s or, with `part="core"`, only the features and the network on the windows that cover them."""
    predictor, samples = seldkit.Predictor(run_directory), make_two_minute_noise()[:48_000] * [2, 1, 1, 1]
    [model], samples = predictor.ensemble.models, samples.astype(np.float32)
    window_count = math.ceil(20 / plan_sliding_windows(model).hop)

    @torch.inference_mode()
    def compute_activations():
        rows = extract(samples, model.config.features, sample_rate=24_000)
        model({name: torch.from_numpy(np.stack([x] * window_count)).to(model.device) for name, x in rows.items()})

    function = compute_activations if part == "core" else lambda: predictor(samples, sample_rate=24_000)
    return measure_median_seconds(function, 200)


if __name__ == "__main__":
    print(globals()[f"measure_{sys.argv[1]}"](*sys.argv[2:]))
