import copy
import re

import numpy as np
import pytest
import torch

from model_factory import build_test_model, make_random_labels
from seld_data.cache import open_cache
from seld_data.corpus.classes import STARSS_CLASSES
from seld_pipeline.audio.extract import extract
from seld_trainer.data.cache_source import open_cache_source
from seld_trainer.decoding import decode
from seld_trainer.inference.windows import predict_activations
from seld_trainer.models.fast import optimize_for_cpu
from seld_trainer.models.layers import Separable
from seld_trainer.models.seld_model import build_model
from seld_trainer.models.swapping import ChannelSwapper
from seld_trainer.recipes.recipe import list_recipe_names, load_recipe
from seld_trainer.train.initial_weights import read_initial_weights
from seld_trainer.train.runner import StepRunner
from seld_trainer.train.step import TrainState
from seld_trainer.train.warm_start import load_initial_weights
from support import invoke_cli, make_noise

# A following batch norm or softmax cancels these biases.
CANCELLED = re.compile(r"(blocks\.\d\.conv|conv_module\.2|fine_attention)\.bias")


@pytest.mark.parametrize(("model", "distance", "count"), [("seldnet", False, 604_533), ("seldnet-attn", True, 742_172)])
def test_official_parameter_counts(model, distance, count):
    assert sum(parameter.numel() for parameter in build_model(model, distance=distance).parameters()) == count


@pytest.mark.parametrize(
    ("name", "format"),
    [
        pytest.param(name, format, marks=() if name in ("swift", "seldnet") else pytest.mark.slow)
        for name in list_recipe_names()
        for format in ("foa", "mic")
        if load_recipe(name).get_audio_features(format)
    ]
    + [("seldnet-2025", "stereo")],
)
def test_every_recipe_gives_multi_accdoa_and_trains_all_its_weights(name, format):
    torch.manual_seed(0)
    model = build_test_model(name, format, distance=format == "mic", clip=80, hop=0)
    if name == "mixer":  # its zero-initialized weights block the gradient of earlier layers
        for parameter in model.network.mixer.parameters():
            if not parameter.any():
                torch.nn.init.normal_(parameter, std=0.01)
    optimize_for_cpu(model.network)
    batch = {name: 2 * rows - 1 for name, rows in model.layout.make_example_batch(2).items()}
    if "boxes" in batch:
        batch["boxes"][:] = torch.tensor([10, 20, 60, 90, 0.8])
    prediction = model.run_network(model.prepare_inputs(batch))
    activations = model.output_format.activations(prediction)
    assert activations.shape[2:] == (3, model.shapes.axes, 13)
    assert activations.shape[1] in (80, model.layout.label_frames)
    model.compute_prediction_loss(prediction, make_random_labels(2, model.layout.label_frames, 13)).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if not CANCELLED.search(name)}
    assert [name for name, grad in gradients.items() if grad is None or not 0 < grad.norm() < torch.inf] == []


@pytest.mark.parametrize("bands", [32, 64, 128])
def test_mixer_equals_the_baseline_at_initialization_and_trains(bands):
    torch.manual_seed(0)
    settings = {"foa": ["mel", "iv"], "mel.bands": bands, "iv.bands": bands, "clip": 20}
    mixer, baseline = (build_model(name, settings=settings).eval() for name in ("mixer", "seldnet"))
    assert not mixer.load_state_dict(baseline.state_dict(), strict=False).unexpected_keys
    inputs = {"audio": torch.randn(2, 7, 20, bands)}
    torch.testing.assert_close(mixer(inputs), baseline(inputs))
    before, optimizer = copy.deepcopy(mixer.mixer.state_dict()), torch.optim.Adam(mixer.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        mixer(inputs).sum().backward()
        optimizer.step()
    assert [name for name, weight in mixer.mixer.state_dict().items() if weight.equal(before[name])] == []


def test_a_network_is_built_from_shapes_alone():
    network = build_model("av-dsc-frame", "mic", classes=["a", "b"], distance=True, settings={"clip": 32, "hop": 0})
    assert network.shapes.inputs["audio"] == (7, 32, 257)
    inputs = {name: torch.rand(1, *shape) for name, shape in network.shapes.inputs.items()}
    assert network(inputs).shape == (1, 32, 3, 4, 2)
    assert type(network.encoder[0]) is Separable


def test_swift_look_directions_follow_two_sources_under_every_symmetry():
    sources = np.float32([[1, 1, 0, 0], [1, 0, 0, 1]])  # W Y Z X: left, then front
    samples = np.concatenate([make_noise(1, seed)[:, :1] * source for seed, source in enumerate(sources)])
    batch = {
        name: torch.tensor(rows)[None] for name, rows in extract(samples, ["mel", "iv"], sample_rate=24_000).items()
    }
    model = build_test_model("swift").eval()
    swapper = ChannelSwapper("foa", model.layout.features)
    for index in torch.arange(16)[:, None]:
        looks = model.network.compute_look_features(model.prepare_inputs(swapper(batch, index))["audio"].contiguous())[
            1
        ]
        expected = swapper.select_symmetries(index).matrix[0].T[:2]
        assert (expected @ looks[0, :2].T).amax(1).min() > 0.99


def test_training_leaves_frozen_layers_unchanged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "frozen.py").write_text(
        "from seld_trainer.models.seldnet import SeldNet\n"
        "class Net(SeldNet):\n"
        "    def __init__(self, shapes, **options):\n"
        "        super().__init__(shapes, **options)\n"
        "        self.blocks[0].requires_grad_(False).eval()\n"
    )
    model = build_test_model("seldnet", network="frozen:Net", clip=20)
    state = TrainState(model, load_recipe("seldnet", {"clip": 20, "weight_decay": 0.1, "average": 0.5}))
    before, runner = copy.deepcopy(model.state_dict()), StepRunner(state, 0)
    for step in range(2):
        model.eval()  # as validation leaves it
        runner.run_step(model.layout.make_example_batch(2) | {"target": make_random_labels(2, 4, 13)}, step, 0.0)
    for trained in (model, state.averaged_model):
        unchanged = {
            name for name, values in trained.network.state_dict().items() if values.equal(before[f"network.{name}"])
        }
        assert {f"blocks.0.{name}" for name in model.network.blocks[0].state_dict()} <= unchanged
        assert not {"blocks.1.conv.weight", "blocks.1.bn.running_mean", "head.bias"} & unchanged


@pytest.mark.slow
def test_the_official_2024_weights_give_the_official_output(reference, tmp_path):
    golden = np.load(reference / "golden/dcase2024_forward.npz")
    (tmp_path / "in").mkdir()
    (tmp_path / "in/speech.wav").symlink_to(reference / "data/recordings/starss22_foa_speech.wav")
    invoke_cli("features", tmp_path / "in", "--cache", tmp_path / "cache", "--model", "seldnet-attn")
    model = build_test_model("seldnet-attn", distance=True, classes=STARSS_CLASSES)
    load_initial_weights(
        model,
        load_recipe("seldnet-attn"),
        read_initial_weights(reference / "data/weights/dcase2024_foa_baseline.safetensors"),
    )
    model.mean, model.deviation = torch.tensor(golden["mean"]), torch.tensor(golden["std"])
    output = predict_activations(model, open_cache_source(open_cache(tmp_path / "cache"), "speech", model.layout))
    np.testing.assert_allclose(output, golden["output"], atol=0.01)  # the cache is half precision
    (actual, confidence), (expected, _) = decode(output, 0.3), decode(golden["output"], 0.3)
    np.testing.assert_allclose(actual.table, expected.table, atol=0.2)
    assert actual.label[confidence.argmax()] == 1

    exact = extract(tmp_path / "in/speech.wav", ["mel", "iv"])
    output = model.compute_activations({name: torch.tensor(rows)[None] for name, rows in exact.items()})
    np.testing.assert_allclose(output[0].detach(), golden["output"], atol=1e-4)
