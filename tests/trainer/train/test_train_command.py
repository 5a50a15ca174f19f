import json
import os
import shlex
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

from seld_data.cache import open_cache
from seld_data.errors import SeldError, StoppedError
from seld_trainer.runs.record import open_run
from seld_trainer.train.runner import StepRunner
from support import NAMES, TINY, find_file, invoke_cli, make_noise, run_command, write_recording, write_wav

ALL_AUGMENTATIONS = "swap=true mix=0.5 mixup=0.3 gain=3 equalise=3 frequency_shift=2 time_mask=0.1 frequency_mask=0.1"


def format_set_options(text):
    return [word for pair in text.split() for word in ("--set", pair)]


def train_model(cache, out, *options, model="seldnet"):
    invoke_cli(
        "train", "--model", model, "--cache", cache, "--out", out, *TINY, "--set", "clip=80", "--set", "hop=0", *options
    )
    return torch.load(out / "best.pt")["state_dict"]


def are_equal(a, b):
    return all(torch.equal(a[name], b[name]) for name in a)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the CPU is bit-exact")
@pytest.mark.slow
def test_seed_determines_weights_and_resuming_is_exact(cache, tmp_path, monkeypatch):
    options = ["--steps", 6, *format_set_options(f"{ALL_AUGMENTATIONS} validations=2 average=0.2 schedule=cosine")]
    uninterrupted = train_model(cache, tmp_path / "a", *options)
    assert are_equal(uninterrupted, train_model(cache, tmp_path / "b", *options))
    assert not are_equal(uninterrupted, train_model(cache, tmp_path / "c", *options, "--seed", 1))

    step = StepRunner.run_step

    def step_then_terminate(self, batch, step_index, progress):
        if step_index in (1, 3):
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self, batch, step_index, progress)

    monkeypatch.setattr(StepRunner, "run_step", step_then_terminate)
    for stop_step in (2, 4):
        with pytest.raises(StoppedError, match=f"Stopped at step {stop_step}"):
            train_model(cache, tmp_path / "d", *options)
    assert are_equal(uninterrupted, train_model(cache, tmp_path / "d", *options))
    assert [row["loss"] for row in open_run(tmp_path / "d").progress["log"]] == [
        row["loss"] for row in open_run(tmp_path / "a").progress["log"]
    ]


@pytest.mark.slow
def test_test_recordings_never_reach_training(corpus_copy, tmp_path):
    cache = tmp_path / "cache"
    invoke_cli("features", corpus_copy, "--cache", cache, "--model", "seldnet")
    before, run = train_model(cache, tmp_path / "a"), open_run(tmp_path / "a")
    rooms = [{name.split("_")[1] for name in names} for names in (run.training, run.validation)]
    assert sorted(run.training + run.validation) == NAMES[:6]
    assert rooms[1] and not rooms[0] & rooms[1]
    rows = np.concatenate([open_cache(cache).read(name, "mel") for name in run.training])
    np.testing.assert_allclose(before["mean"][:4], rows.mean(0), rtol=1e-4)
    np.testing.assert_allclose(before["deviation"][:4], rows.std(0), rtol=1e-3)

    write_wav(find_file(corpus_copy, NAMES[-1]), make_noise(6) * 5)
    invoke_cli("features", corpus_copy, "--cache", cache, "--model", "seldnet")
    after = train_model(cache, tmp_path / "b")
    assert all(torch.equal(before[name], after[name]) for name in ("mean", "deviation"))


@pytest.mark.slow
def test_runs_are_recorded_and_never_overwritten(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_model(cache, tmp_path / "a", "--set", "validation=test")
    record = json.loads((tmp_path / "a/run.json").read_text())
    assert (record["recipe"]["validation"], record["validation"], record["version"]) == ("test", NAMES[6:], 3)
    assert record["data"] and record["software"]["torch"] and record["variants"]["mel"]["settings"]["bands"] == 64
    with pytest.raises(SeldError, match=r"other settings \(validation test -> rooms"):
        train_model(cache, tmp_path / "a")
    outputs = [
        invoke_cli("train", "--model", "swift", "--cache", cache, *TINY, "--seed", seed).stdout for seed in (0, 1, 0)
    ]
    assert outputs == ["runs/swift-foa\n", "runs/swift-foa-2\n", "runs/swift-foa\n"]
    invoke_cli("score")
    assert (tmp_path / "runs/swift-foa/predictions").is_dir()


@pytest.mark.slow
def test_missing_features_name_the_command_that_caches_them(corpus, tmp_path):
    invoke_cli("features", corpus, "--cache", tmp_path / "my cache", "--features", "mel")
    result = run_command("train", "--model", "mixer", "--cache", tmp_path / "my cache")
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    invoke_cli(*shlex.split(result.stderr.partition("Run: seld")[2]))
    assert train_model(tmp_path / "my cache", tmp_path / "run", model="mixer")["mean"].shape == (11, 64)


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.slow
def test_an_empty_split(tmp_path, split):
    for seed in (1, 2):
        write_recording(tmp_path / "in", f"take{seed}", seed=seed, split="test" if split == "train" else "train")
    invoke_cli("features", tmp_path / "in", "--cache", tmp_path / "cache", "--model", "seldnet")
    last_command = partial(train_model, tmp_path / "cache", tmp_path / "run", "--set", "validation=none")
    if split == "test":
        last_command()
        last_command = partial(invoke_cli, "score", "--run", tmp_path / "run")
    with pytest.raises(SeldError, match=f"The {split} split of .*in is empty"):
        last_command()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("bacth=3", "Did you mean batch"),
        ("batch=x", "whole number"),
        ("mix=2", "0 to 1"),
        ("rate=0", "rate must be above 0"),
        ("validations=0", "above 0"),
        ("foa=mel,mel", "twice"),
        ("batch=10000000", "GB of memory"),
        ("foa=gcc", "feature of mic and stereo audio"),
    ],
)
def test_bad_settings(cache, tmp_path, setting, message):
    with pytest.raises(SeldError, match=message):
        train_model(cache, tmp_path / "run", "--set", setting)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("model", "features"), [("seldnet", "salsa_lite"), ("dsc", "magnitude,ipd"), ("swift", "mel,piv")]
)
@pytest.mark.slow
def test_any_recipe_takes_any_augmentation(cache, tmp_path, model, features):
    options = format_set_options(f"{ALL_AUGMENTATIONS} mic={features} tune_thresholds=true rotations=2 batch=3")
    weights = train_model(cache, tmp_path / "run", "--format", "mic", *options, model=model)
    assert all(values.isfinite().all() for values in weights.values())
    assert json.loads(invoke_cli("score", "--run", tmp_path / "run", "--json").stdout)["recordings"] == 2


@pytest.mark.slow
def test_distance_in_only_some_folds(corpus_copy, tmp_path):
    write_recording(corpus_copy, "fold1_room1_mix001", seed=50, distance=False)
    invoke_cli("features", corpus_copy, "--cache", tmp_path / "cache", "--model", "seldnet")
    weights = train_model(
        tmp_path / "cache", tmp_path / "run", "--set", "batch=16", "--set", "threshold=0", model="seldnet-attn"
    )
    assert len(weights["network.head.bias"]) == 3 * 4 * 13
    scores = json.loads(invoke_cli("score", "--run", tmp_path / "run", "--metrics", "2024", "--json").stdout)
    assert scores["official"]["macro"]["RDE"] > 0


class PickledCode:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.mark.slow
def test_swift_keeps_its_classifier_when_distance_is_removed(cache, run, tmp_path):
    tuned = train_model(
        cache, tmp_path / "b", "--init", run, *format_set_options("rate=1e-9 distance=off"), model="swift"
    )
    first = torch.load(run / "best.pt")["state_dict"]
    torch.testing.assert_close(tuned["network.head.weight"], first["network.head.weight"][:26])


@pytest.mark.slow
def test_a_run_is_not_scored_on_another_corpus_by_accident(corpus, tmp_path):
    cache, other = tmp_path / "cache", tmp_path / "other"
    invoke_cli("features", corpus, "--cache", cache, "--model", "seldnet")
    train_model(cache, tmp_path / "a")
    for seed, name in enumerate(NAMES):
        write_recording(other, name, seed=100 + seed)
    invoke_cli("features", other, "--cache", cache, "--model", "seldnet", "--force")
    with pytest.raises(SeldError, match="no longer lists"):
        invoke_cli("score", "--run", tmp_path / "a")
    invoke_cli("score", "--run", tmp_path / "a", "--cache", cache)
    assert [path.parent.name[:7] for path in tmp_path.glob("a/**/scores_2023.json")] == ["corpus-"]


def test_validation_prefers_real_to_synthetic_recordings(tmp_path):
    for seed, name in enumerate(["fold1_room1_mix1", "fold1_room2_mix1", "kitchen", "hall", "study"]):
        write_recording(tmp_path / "corpus", name, seed=seed, split="train")
    invoke_cli("features", tmp_path / "corpus", "--cache", tmp_path / "cache", "--model", "seldnet")
    train_model(tmp_path / "cache", tmp_path / "a")
    assert {*open_run(tmp_path / "a").validation} < {"kitchen", "hall", "study"}


@pytest.mark.parametrize(
    ("model", "setting", "message"),
    [("seldnet", "options.dropout=10", "Cannot build"), ("swift", "standardise=true", "standardise=false")],
)
def test_settings_that_the_network_cannot_take(cache, tmp_path, model, setting, message):
    with pytest.raises(SeldError, match=message):
        train_model(cache, tmp_path / "a", "--set", setting, model=model)


def test_initial_weights(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = train_model(cache, tmp_path / "a")
    tuned = train_model(
        cache, tmp_path / "b", "--init", tmp_path / "a", "--seed", 5, *format_set_options("rate=1e-9 distance=on")
    )
    torch.testing.assert_close(tuned["network.gru.weight_hh_l0"], first["network.gru.weight_hh_l0"])
    torch.testing.assert_close(tuned["network.head.bias"].view(3, 4, 13)[:, :3].flatten(), first["network.head.bias"])
    with pytest.raises(SeldError, match="does not fit mixer"):
        train_model(cache, tmp_path / "c", "--init", tmp_path / "a", model="mixer")
    torch.save({"state_dict": PickledCode()}, "pickled.pth")
    with pytest.raises(SeldError, match="never run"):
        train_model(cache, tmp_path / "c", "--init", "pickled.pth")
    assert not (tmp_path / "executed").exists()


@pytest.mark.slow
def test_custom_network_within_a_time_budget(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "custom_net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, shapes, scale):\n"
        "        super().__init__(shapes.channels, 9 * shapes.classes)\n"
        "    def forward(self, inputs):\n"
        "        return super().forward(inputs['audio'].mean(3).mT).unflatten(2, (3, 3, -1))\n"
    )
    (tmp_path / "custom.toml").write_text(
        'base = "seldnet"\nnetwork = "custom_net:Net"\noptions.scale = 2\nbatch = 2\n'
    )
    invoke_cli("train", "--model", "custom.toml", "--cache", cache, "--minutes", 0.02, "--set", "validations=2")
    assert open_run("runs/custom-foa").progress["finished"]
    assert "official, macro" in invoke_cli("score", "--model", "custom").stdout


@pytest.mark.slow
def test_tensorboard_curves(cache, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train_model(cache, tmp_path / "run", "--set", "tensorboard=true")
    [point] = events.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("loss")
    assert point.value == pytest.approx(open_run(tmp_path / "run").progress["log"][0]["loss"])


@pytest.mark.slow
def test_training_imports_no_feature_libraries(cache, tmp_path):
    absent = "dask distributed librosa av zarr soundfile safetensors matplotlib jinja2 torchvision seld_pipeline"
    program = f"import sys; sys.modules.update(dict.fromkeys({absent.split()})); from seld_cli.main import main; main()"
    for arguments in (["train", "--model", "swift", "--cache", cache, *TINY], ["score"]):
        subprocess.run([sys.executable, "-c", program, *map(str, arguments)], cwd=tmp_path, check=True)
    assert (tmp_path / "runs/swift-foa/scores_2023.json").exists()
