"""Warm starts from checkpoints whose classes, outputs or layer names differ from the new run's."""

from pathlib import Path

import pytest
import torch

from model_factory import build_test_model
from seld_data.errors import SeldError
from seld_trainer.migrations.checkpoints import migrate_state_dict
from seld_trainer.recipes.recipe import load_recipe
from seld_trainer.train.initial_weights import read_initial_weights
from seld_trainer.train.warm_start import load_initial_weights

CLASSES = ["dog", "cat", "owl"]
CUSTOM_NETWORK = """
import torch
class Net(torch.nn.Module):
    def __init__(self, shapes, order):
        super().__init__()
        self.trunk, self.last = torch.nn.Linear(shapes.channels, 8), torch.nn.Linear(8, 9 * shapes.classes)
        self.order = order
        axes = {"last": ("track", "axis", "class"), "first": ("class", "track", "axis")}
        axes["middle"] = "track", "class", "axis"
        if order in axes:
            self.classifier_head = {"last": axes[order]}
    def forward(self, inputs):
        rows = self.last(self.trunk(inputs["audio"].mean(3).mT))
        if self.order == "last":
            return rows.unflatten(2, (3, 3, -1))
        if self.order == "first":
            return rows.unflatten(2, (-1, 3, 3)).movedim(2, 4)
        return rows.unflatten(2, (3, -1, 3)).transpose(3, 4)
"""
SMALL = {"einv2": {"options.width": 2}, "conformer": {"options.width": 16, "options.layers": 1}}


@pytest.fixture(autouse=True)
def write_custom_networks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("orders.py").write_text(CUSTOM_NETWORK)
    for order in ("last", "first", "middle", "undeclared"):
        Path(f"{order}.toml").write_text(f'base = "seldnet"\nnetwork = "orders:Net"\noptions.order = "{order}"')


def build_small_model(model, classes, **settings):
    return build_test_model(model, classes=classes, clip=20, hop=0, **SMALL.get(model, {}), **settings).eval()


def save_random_model(model, record=None, **settings):
    """Save a model to old.pt, with every parameter changed from its initial value."""
    torch.manual_seed(0)
    old = build_small_model(model, CLASSES, **settings)
    for parameter in old.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    torch.save({"state_dict": old.state_dict(), "run": {"classes": CLASSES}} | (record or {}), "old.pt")
    return old


def warm_start_model(model, classes, **settings):
    """Return a model initialized from old.pt, and the names of the parameters that were not loaded."""
    new = build_small_model(model, classes, **settings)
    initial = {name: values.clone() for name, values in new.named_parameters()}
    load_initial_weights(new, load_recipe(model), read_initial_weights(Path("old.pt")))
    return new, {name for name, values in new.named_parameters() if torch.equal(values, initial[name])}


@torch.no_grad()
def compute_activations(model):
    return model(model.layout.make_example_batch(1))


@pytest.mark.parametrize(
    "model",
    ["seldnet", "accdoa", "swift-av", "einv2", "conformer", "stft-baseline", "last.toml", "first.toml", "middle.toml"],
)
def test_classes_in_another_order_are_matched_by_name(model):
    old, (new, _) = save_random_model(model), warm_start_model(model, ["Owl", "dog", "cat"])
    torch.testing.assert_close(compute_activations(new), compute_activations(old)[..., [2, 0, 1]])


@pytest.mark.parametrize("model", ["seldnet", "accdoa", "einv2"])
def test_shared_classes_are_copied_when_classes_and_distance_are_added(model):
    old, (new, _) = save_random_model(model), warm_start_model(model, ["bee", "owl", "ant", "dog"], distance=True)
    if model == "einv2":
        for actual, expected in zip(new.network.tracks, old.network.tracks, strict=True):
            assert torch.equal(actual.sed_head.weight[[1, 3]], expected.sed_head.weight[[2, 0]])
            assert torch.equal(actual.doa_head.weight[:3], expected.doa_head.weight)
    else:
        actual, expected = (head.bias.view(head.output_shape) for head in (new.network.head, old.network.head))
        assert torch.equal(actual[:, :3, [1, 3]], expected[..., [2, 0]])


@pytest.mark.parametrize(
    ("model", "classes", "record", "layer"),
    [
        ("seldnet", ["a", "b", "c"], None, "head"),
        ("swift", ["a", "b", "c"], None, "head"),
        ("last.toml", ["a", "b"], None, "last"),
        ("seldnet", CLASSES, {"run": {}}, "head"),  # bare weights, whose classes are unknown
        ("undeclared.toml", CLASSES[::-1], None, "last"),
        ("undeclared.toml", ["dog"], None, "last"),
    ],
)
def test_only_the_head_is_reinitialized_without_matching_classes(model, classes, record, layer):
    save_random_model(model, record)
    assert warm_start_model(model, classes)[1] == {f"network.{layer}.weight", f"network.{layer}.bias"}


def test_incompatible_checkpoint_is_rejected():
    save_random_model("swift")
    with pytest.raises(SeldError, match="does not fit"):
        warm_start_model("swift", CLASSES[::-1], **{"options.width": 8})
    save_random_model("seldnet", {"run": {"classes": CLASSES, "format": "foa", "recipe": {"foa": ["iv", "mel"]}}})
    with pytest.raises(SeldError, match=r"another order\. Use `settings=.'foa': 'iv,mel'"):
        warm_start_model("seldnet", CLASSES)


@pytest.mark.parametrize(
    ("model", "names"),
    [("swift-av", {"cross_look": "confer", "person_attention": "eyes"}), ("av-baseline", {"embeddings": "sights"})],
)
def test_checkpoints_with_former_layer_names_load(model, names):
    old = save_random_model(model)
    state = old.state_dict()
    for current, former in names.items():
        assert any(current in name for name in state)
        state = {name.replace(current, former): values for name, values in state.items()}
    save_random_model(model, {"state_dict": state})
    loaded = build_small_model(model, CLASSES)
    loaded.load_state_dict(migrate_state_dict(state, loaded.network))
    for new in (loaded, warm_start_model(model, CLASSES)[0]):
        assert torch.equal(compute_activations(new), compute_activations(old))
