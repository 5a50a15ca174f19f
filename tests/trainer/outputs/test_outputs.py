"""Output formats, and custom networks, outputs and features."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from model_factory import CPU, build_test_model, make_random_labels
from seld_data.cache import open_cache
from seld_data.errors import SeldError
from seld_trainer.data.cache_source import open_cache_source
from seld_trainer.data.clips import ClipReader
from seld_trainer.data.resident import ResidentClips
from seld_trainer.dataset import SeldDataset
from seld_trainer.models.inputs import to_device
from seld_trainer.outputs import Accdoa, MultiAccdoa, TrackWise
from seld_trainer.recipes.recipe import Recipe, load_recipe
from seld_trainer.runs.loading import load_model, predict_cached_recordings
from seld_trainer.runs.record import open_run
from seld_trainer.shapes import Shapes
from seld_trainer.train.dry_run import validate_model
from support import NAMES, TINY, invoke_cli

CUSTOM_CODE = """
import numpy as np, torch
from seld_data.features import Feature
from seld_trainer.outputs import MultiAccdoa, Output

class Net(torch.nn.Linear):
    def __init__(self, shapes, form="tensor"):
        super().__init__(shapes.channels, 9 * shapes.classes)
        self.form = form
    def forward(self, inputs):
        out = super().forward(inputs["audio"].mean(3).mT).unflatten(2, (3, 3, -1))
        return {"tensor": out, "dict": {"a": out}, "tuple": (out.mean(), out), "flat": out.flatten(2)}[self.form]

class Second(MultiAccdoa):
    def activations(self, prediction):
        return prediction[1]

class Unreduced(MultiAccdoa):
    def loss(self, prediction, target):
        return prediction.square()

class Bare(Output):
    def loss(self, prediction, target):
        return prediction.square().mean()
    def decode(self, activations, threshold):
        return MultiAccdoa.decode(self, activations, threshold)

class Energy(Feature):
    shape, hop, dtype = (2,), 2400, "float32"
    def compute(self, data):
        return np.square(data[:, :2]).reshape(-1, 2400, 2).mean(1)

class Three(Net):
    def forward(self, inputs):
        assert inputs["waveform"].shape[1:] == (4, 20 * 2400) and inputs["mine:Energy"].shape[1:] == (20, 2)
        return super().forward(inputs) + inputs["mine:Energy"].mean() + inputs["waveform"].mean()
"""


@pytest.fixture
def write_recipe(tmp_path, monkeypatch):
    """Writes a recipe that uses the classes above."""
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(CUSTOM_CODE)

    def write_file(text="", network="Net"):
        Path("mine.toml").write_text(f'base = "seldnet"\nnetwork = "mine:{network}"\nclip = 100\n{text}')
        return "mine.toml"

    return write_file


def make_shapes(classes=4, axes=3):
    return Shapes(7, 50, 64, 5, classes, axes)


@pytest.mark.parametrize(("coupled", "seed"), list(itertools.product([True, False], range(2))))
def test_track_wise_loss_is_the_minimum_over_all_permutations(coupled, seed):
    torch.manual_seed(seed)
    output, labels = TrackWise(make_shapes(), coupled), make_random_labels(1, 12, 4, seed)
    logits, positions, losses = torch.randn(1, 12, 3, 4), torch.randn(1, 12, 3, 3), []
    for step in range(12):
        sources = [
            (c, labels[0, step, k, :3, c]) for c in range(4) for k in range(3) if labels[0, step, k, :3, c].any()
        ]
        sed, doa, costs = torch.zeros(3, 4), torch.zeros(3, 3), []
        for track, (label, vector) in enumerate(sources[:3]):
            sed[track, label], doa[track] = 1, vector
        for order in map(list, itertools.permutations(range(3))):
            a, b = logits[0, step, order], positions[0, step, order]
            product = F.mse_loss(a.sigmoid()[..., None] * F.normalize(b)[:, None], sed[..., None] * doa[:, None])
            costs.append(product if coupled else (F.binary_cross_entropy_with_logits(a, sed) + F.mse_loss(b, doa)) / 2)
        losses.append(min(costs))
    actual = output.loss({"sed": logits, "doa": positions}, output.targets(labels))
    torch.testing.assert_close(actual, torch.stack(losses).mean())


@pytest.mark.parametrize("output_class", [MultiAccdoa, Accdoa, TrackWise])
def test_minimizing_the_loss_decodes_to_the_labels(output_class):
    torch.manual_seed(0)
    output, labels = output_class(make_shapes(axes=4)), torch.zeros(1, 2, 3, 4, 4)
    labels[0, 0, 0, :, 1], labels[0, 0, 0, :, 3] = torch.tensor([[0, 1, 0, 2], [1, 0, 0, torch.nan]])
    parameters = {
        "sed": torch.zeros(1, 2, 3, 4),
        "doa": torch.randn(1, 2, 3, 4),
        "": torch.zeros(1, 2, output_class.tracks, 4, 4),
    }
    optimizer = torch.optim.Adam([values.requires_grad_() for values in parameters.values()], 0.1)
    prediction = parameters if output_class is TrackWise else parameters[""]
    for _ in range(120):
        optimizer.zero_grad()
        output.loss(prediction, output.targets(labels)).backward()
        optimizer.step()
    events, _ = output.decode(output.activations(prediction)[0].detach().numpy(), 0.5)
    np.testing.assert_allclose(events.table[:, [0, 1, 3, 4]], [[0, 1, 90, 0], [0, 3, 0, 0]], atol=0.9)
    assert events.distance[0] == pytest.approx(2, abs=0.1)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('options.form = "dict"', "returned a dict, but the output MultiAccdoa takes one tensor"),
        ('options.form = "tuple"', "returned a tuple"),
        ('options.form = "flat"', r"the last three are \(3, 3, 13\)"),
        ('output = "seld_trainer.outputs:TrackWise"', "takes a dict whose 'sed'"),
        ('output = "mine:Net"', "not a subclass of Output"),
        ('output = "seld_trainer.outputs:Output"', "does not define loss or decode"),
        ('output = "mine:Unreduced"', "must be one number"),
        ('output = "mine:Bare"\nrotations = 2', "rotate or average, which rotations=2 needs"),
        ('output = "mine:Bare"\nactivity_weight = 1', "does not define activity_loss"),
        ("output_options.gamma = 2", "Cannot build multi-accdoa"),
        ('foa = ["mel", "waveform"]', "never reads waveform"),
        ("mel.bands = 32", "never reads iv"),
        ('foa = ["waveform"]', r"reads inputs\['audio'\], but the recipe's features give only waveform"),
        ('foa = ["mel", "mine:Energy"]\nclip = 101', "not a whole number of the rows of mine:Energy"),
        ('foa = ["mel", "mine:Energy"]\nswap = true\nmix = 0.5', "{'swap': False, 'mix': 0}"),
        ('foa = ["mel", "mine:Energy"]\ngain = 3\nrotations = 2', "{'rotations': 1, 'gain': 0}"),
        ('foa = ["mel", "waveform"]\nfrequency_shift = 1\nequalise = 1', "it has no frequency bins"),
        ('foa = ["iv"]\nmix = 0.5', "no other feature has the levels"),
        ('foa = ["vqt", "iv"]\nmix = 0.5', "no other feature has the levels"),
    ],
)
def test_incompatible_network_output_and_features_are_rejected(write_recipe, text, message):
    path, settings = write_recipe(text.removesuffix("\nclip = 101")), {"clip": 101 if "clip" in text else 100}
    with pytest.raises(SeldError, match=message):
        validate_model(build_test_model(path, **settings), load_recipe(path, settings))


def test_clip_too_short_for_a_built_in_network_is_rejected():
    with pytest.raises(SeldError, match="cannot take inputs of the shapes"):
        validate_model(build_test_model("stft-baseline", clip=10, hop=0), load_recipe("stft-baseline"))


@pytest.mark.slow
def test_custom_outputs_train_and_ensembles_require_compatible_decoders(write_recipe, cache):
    for name, text in {
        "second": 'output = "mine:Second"\noptions.form = "tuple"',
        "bare": 'output = "mine:Bare"',
    }.items():
        invoke_cli("train", "--model", write_recipe(text), "--cache", cache, "--out", name, *TINY)
    invoke_cli("train", "--model", "accdoa", "--cache", cache, "--out", "single", *TINY, "--set", "clip=50")
    second, bare, single = map(open_run, ["second", "bare", "single"])
    opened = second.open_cache()
    for runs, settings in (([second, single], {"rotations": 2}), ([bare], {})):
        [events] = predict_cached_recordings(runs, [opened] * len(runs), NAMES[:1], settings | {"threshold": 0})
        assert events.end == 30
    with pytest.raises(SeldError, match="decode differently"):
        predict_cached_recordings([second, bare], [opened] * 2, NAMES[:1])
    with pytest.raises(SeldError, match="does not define average, which an ensemble needs"):
        predict_cached_recordings([bare, bare], [opened] * 2, NAMES[:1])


@pytest.mark.slow
def test_the_two_branch_example_learns(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in Path(__file__).parents[3].glob("examples/two_branch.*"):
        shutil.copy(file, tmp_path)
    invoke_cli(
        "train", "--model", "two_branch.toml", "--cache", cache, "--out", "run", "--steps", 20, "--set", "batch=4"
    )
    first, last = open_run("run").progress["log"]
    assert last["loss"] < 0.7 * first["loss"]
    assert json.loads(invoke_cli("score", "--run", "run", "--json").stdout)["recordings"] == 2


@pytest.mark.slow
def test_features_of_other_rates_are_separate_aligned_inputs(write_recipe, corpus):
    model, names = (
        write_recipe('foa = ["waveform", "mel", "iv", "mine:Energy"]\nhop = 0.5', "Three"),
        ["waveform", "mine:Energy"],
    )
    invoke_cli("features", corpus, "--cache", "cache", "--model", model)
    invoke_cli("train", "--model", model, "--cache", "cache", "--out", "run", *TINY)
    cache, state = open_cache("cache"), torch.load("run/best.pt")["state_dict"]
    energies = np.concatenate([cache.read(name, "mine:Energy") for name in open_run("run").training])
    np.testing.assert_allclose(state["mean_1"], energies.mean(0), rtol=1e-4)

    layout, crops = load_model("run").layout, [(NAMES[0], 35), (NAMES[1], 0), (NAMES[0], 50)]
    reader = ClipReader(cache, layout, NAMES)
    batch, resident = reader.read_batch(crops), ResidentClips(reader, CPU)
    torch.testing.assert_close(
        resident.gather_batch(resident.read_batch(crops)), to_device(batch, CPU), rtol=0, atol=0, equal_nan=True
    )
    for index, (recording, start) in enumerate(crops):
        window = open_cache_source(cache, recording, layout).read_window(start, layout.clip)
        torch.testing.assert_close(window, {name: batch[name][index] for name in layout.features}, rtol=0, atol=0)
    source = open_cache_source(cache, NAMES[0], layout)
    before, after = source.read_window(-10, layout.clip), source.read_window(145, layout.clip)
    assert not before["waveform"][:10].any() and before["waveform"][10].any() and not after["waveform"][-1].any()
    assert (before["mel"][:10] == before["mel"][10]).all() and after["mel"][-1].equal(after["mel"][-2])
    item = SeldDataset(cache, NAMES, names, seconds=2)[0]
    for waveform, energy in ((batch[names[0]][0], batch[names[1]][0]), (item[names[0]], item[names[1]])):
        torch.testing.assert_close(waveform[:, :2].square().view(20, 5, 2, 480).mean((1, 3)), energy)


def test_a_stored_recipe_loads_without_its_code():
    flat = {"network": "absent:Net", "foa": ["mel", "absent:Feature"], "batch": 3, "validation": "none"}
    recipe = Recipe.from_flat_dict(flat)
    assert (recipe.training.batch, recipe.validation.mode) == (3, "none")
    assert recipe.list_class_references("foa") == ["absent:Net", "multi-accdoa", "absent:Feature"]
    assert Recipe.from_flat_dict(recipe.to_flat_dict()) == recipe
    assert load_recipe("einv2", {"output_options.coupled": "false"}).output_options == {"coupled": False}
