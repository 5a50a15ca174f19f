"""The training loop as a library call: learning, validation, resuming and side effects."""

import errno
import json
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import seldkit
from seld_data.errors import SeldError, StoppedError
from seld_data.geometry import to_vectors
from seld_trainer.models.seld_model import build_model
from seld_trainer.recipes.recipe import load_recipe
from seld_trainer.runs.record import open_run
from seld_trainer.train.fit import train_planned_run
from seld_trainer.train.planning import open_cache_for_recipe, plan_run
from seld_trainer.train.runner import StepRunner
from seld_trainer.train.validation import Validation
from support import NAMES, invoke_cli, make_noise, write_wav


def plan_tiny_run(cache, out, **settings):
    small = {"steps": 4, "batch": 2, "validations": 2, "options.width": 4}
    recipe = load_recipe("swift", small | {"threshold": 0.4, "tune_thresholds": True} | settings)
    opened = open_cache_for_recipe(recipe, cache, "foa")
    return plan_run(recipe, opened, out, 0), opened


def load_best_weights(run):
    return torch.load(run.best)["state_dict"]


@pytest.mark.slow
def test_a_model_learns_and_absent_classes_do_not_count_in_validation(tmp_path):
    """Two of the 13 classes occur: a low and a high band of noise, each from a random direction."""
    for seed, name in enumerate(NAMES):
        rng, audio, rows = np.random.default_rng(seed), make_noise(8, seed) / 30, []
        for second in range(0, 8, 2):
            label, azimuth = second // 2 % 2, rng.integers(-179, 180)
            spectrum = np.fft.rfft(rng.standard_normal(24_000))
            spectrum[slice(4000) if label else slice(1000, None)] = 0
            x, y, z = to_vectors(azimuth, 0)
            first = 10 * second + rng.integers(10)
            audio[2400 * first : 2400 * (first + 10)] += np.fft.irfft(spectrum)[:, None] / 10 * [1, y, z, x]
            rows += [[frame, label, 0, azimuth, 0] for frame in range(first, first + 10)]
        write_wav(tmp_path / f"corpus/foa_dev/{name}.wav", audio)
        (tmp_path / "corpus/metadata_dev").mkdir(exist_ok=True)
        np.savetxt(tmp_path / f"corpus/metadata_dev/{name}.csv", rows, "%d", ",")
    invoke_cli("features", tmp_path / "corpus", "--cache", tmp_path / "cache", "--model", "swift")
    run = train_planned_run(
        *plan_tiny_run(tmp_path / "cache", tmp_path / "run", steps=60, batch=4, rate=0.02, validations=1)
    )
    [scores] = run.progress["log"]
    assert scores["F"] > 0.8  # which would be at most 2 / 13 over all the classes
    assert scores["LE"] < 10


@pytest.mark.parametrize(("validation", "threshold"), [("rooms", 0.25), ("test", 0.4)])
def test_thresholds_are_never_tuned_on_the_test_fold(cache, tmp_path, monkeypatch, validation, threshold):
    monkeypatch.setattr(Validation, "find_best_thresholds", lambda *_: np.full(13, 0.25))
    run = train_planned_run(*plan_tiny_run(cache, tmp_path / "run", validation=validation))
    np.testing.assert_allclose(load_best_weights(run)["thresholds"], threshold)


@pytest.mark.slow
def test_library_call_changes_no_process_state(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(signal, "signal", lambda *_: pytest.fail("a signal handler was set"))
    monkeypatch.setattr(torch, "set_num_threads", lambda _: pytest.fail("the threads were set"))
    rng_state = torch.get_rng_state()
    train_planned_run(*plan_tiny_run(cache, tmp_path / "run"))
    assert torch.equal(rng_state, torch.get_rng_state())
    assert not torch.backends.cudnn.benchmark


def fail_once(monkeypatch, owner, name, error, condition):
    original, failed = getattr(owner, name), []

    def call_or_fail(*arguments):
        if not failed and condition(*arguments):
            failed.append(True)
            raise error
        return original(*arguments)

    monkeypatch.setattr(owner, name, call_or_fail)


@pytest.mark.parametrize(
    ("owner", "name", "error", "condition", "message"),
    [
        (StepRunner, "run_step", KeyboardInterrupt(), lambda _, __, step, ___: step == 3, None),
        (Validation, "find_best_thresholds", KeyboardInterrupt(), lambda *_: True, None),
        (StepRunner, "run_step", MemoryError(), lambda _, __, step, ___: step == 3, "out of memory at batch=2"),
        (StepRunner, "run_step", RuntimeError("can't allocate memory"), lambda *_: True, "out of memory"),
        (Path, "write_bytes", OSError(errno.ENOSPC, "No space"), lambda *_: True, r"best\.pt: No space.*resume"),
    ],
)
@pytest.mark.slow
def test_an_interrupted_training_resumes(cache, tmp_path, monkeypatch, owner, name, error, condition, message):
    uninterrupted, (run, opened) = (
        train_planned_run(*plan_tiny_run(cache, tmp_path / "a")),
        plan_tiny_run(cache, tmp_path / "b"),
    )
    fail_once(monkeypatch, owner, name, error, condition)
    with pytest.raises(SeldError if message else KeyboardInterrupt, match=message):
        train_planned_run(run, opened)
    assert message or run.last.is_file()
    assert [row["step"] for row in train_planned_run(run, opened).progress["log"]] == [2, 4]
    if not torch.cuda.is_available():  # only the CPU is bit-exact
        torch.testing.assert_close(load_best_weights(run), load_best_weights(uninterrupted), rtol=0, atol=0)


@pytest.mark.parametrize(("validation_index", "step"), [(0, 2), (1, 4), (2, 4)])
@pytest.mark.slow
def test_a_stop_interrupts_a_validation_which_resuming_repeats(cache, tmp_path, monkeypatch, validation_index, step):
    """The third validation tunes the thresholds."""
    uninterrupted, (run, opened) = (
        train_planned_run(*plan_tiny_run(cache, tmp_path / "a")),
        plan_tiny_run(cache, tmp_path / "b"),
    )
    stop, started = threading.Event(), []

    def start_validation(*arguments):
        if len(started) == validation_index:
            stop.set()
        started.append(True)
        return Validation(*arguments)

    monkeypatch.setattr("seld_trainer.train.loop.Validation", start_validation)
    with pytest.raises(StoppedError, match=f"Stopped at step {step}"):
        train_planned_run(run, opened, stop=stop)
    assert len(run.progress["log"]) == validation_index
    assert [row["step"] for row in train_planned_run(run, opened).progress["log"]] == [2, 4]
    if not torch.cuda.is_available():
        assert run.progress["losses"] == uninterrupted.progress["losses"]
        torch.testing.assert_close(load_best_weights(run), load_best_weights(uninterrupted), rtol=0, atol=0)


def test_loss_is_logged_between_validations(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(StepRunner, "run_step", lambda _, __, step, ___: torch.tensor(float(step)))
    run = train_planned_run(*plan_tiny_run(cache, tmp_path / "run", steps=50, tune_thresholds=False))
    assert run.progress["losses"] == [[10, 4.5], [20, 14.5], [25, 22], [35, 29.5], [45, 39.5], [50, 47]]
    assert [row["loss"] for row in run.progress["log"]] == [12, 37]
    assert (run.path / "loss.csv").read_text().splitlines()[:2] == ["step,loss", "10,4.5"]


@pytest.mark.parametrize(
    ("model", "option", "value"), [("swift", "width", -1), ("conformer", "layers", -2), ("conformer", "width", 0)]
)
def test_invalid_network_size_is_a_user_error(model, option, value):
    with pytest.raises(SeldError, match=option):
        build_model(model, settings={f"options.{option}": value})


@pytest.mark.parametrize("model", ["swift", "swift-av"])
def test_advice_has_only_settings_of_the_missing_features(corpus, tmp_path, model):
    seldkit.cache_features(corpus, tmp_path, features=["mel"], workers=0)
    with pytest.raises(SeldError, match=r"needs iv.*cache_features") as raised:
        seldkit.train(model, tmp_path, settings={"vqt.hop": 512})
    assert "piv" not in str(raised.value) and "vqt" not in str(raised.value)


@pytest.mark.slow
def test_imported_run_keeps_its_statistics_and_thresholds(run, cache, tmp_path):
    arguments = "train", "--model", "swift", "--cache", cache, "--out", tmp_path / "copy", "--set", "threshold=0.1"
    with pytest.raises(SeldError, match="--init"):
        invoke_cli(*arguments, "--steps", 0)
    with pytest.raises(SeldError, match="does not fit swift"):
        invoke_cli(*arguments, "--steps", 0, "--init", run, "--set", "distance=off")
    invoke_cli(*arguments, "--steps", 0, "--init", run)
    copy = open_run(tmp_path / "copy")
    torch.testing.assert_close(load_best_weights(copy), load_best_weights(open_run(run)), rtol=0, atol=0)
    assert copy.lineage.audio == open_run(run).lineage.audio
    assert json.loads(invoke_cli("score", "--run", copy.path, "--json").stdout)["recordings"] == 2


@pytest.mark.slow
def test_official_weights_take_statistics_from_training_or_unlabelled_audio(cache, tmp_path, caplog):
    official = {"blocks.0": "conv_block_list.0", "blocks.1": "conv_block_list.3", "blocks.2": "conv_block_list.6"}
    state = build_model("seldnet", distance=True).state_dict()
    for name_prefix, official_prefix in (official | {"hidden": "fnn_list.0", "head": "fnn_list.1"}).items():
        state = {name.replace(name_prefix, official_prefix): values for name, values in state.items()}
    torch.save(state, tmp_path / "official.pth")

    def import_official_weights(cache, out, *settings):
        options = "--init", tmp_path / "official.pth", "--steps", 0, "--set", "distance=auto", *settings
        invoke_cli("train", "--model", "seldnet", "--cache", cache, "--out", tmp_path / out, *options)
        return open_run(tmp_path / out)

    with pytest.raises(SeldError, match=r"no input statistics.*--set estimate_statistics="):
        import_official_weights(cache, "a")
    run = import_official_weights(cache, "a", "--set", "estimate_statistics=true")
    assert run.distance and run.training == NAMES[:6] and "6 training recordings" in run.progress["statistics"]
    assert torch.equal(load_best_weights(run)["network.head.weight"], state["fnn_list.1.weight"])

    recording = write_wav(tmp_path / "field/take.wav", make_noise(2, 77))
    invoke_cli("features", recording.parent, "--cache", tmp_path / "cache", "--model", "seldnet")
    run = import_official_weights(tmp_path / "cache", "b")
    assert "1 unlabelled" in run.progress["statistics"]
    np.testing.assert_allclose(
        load_best_weights(run)["mean"][:4], run.open_cache().read("take", "mel").mean(0), rtol=1e-4
    )

    (recording.parent / "classes.txt").write_text("dog\ncat\n")
    invoke_cli("features", recording.parent, "--cache", tmp_path / "other", "--model", "seldnet")
    assert import_official_weights(tmp_path / "other", "c").classes == run.classes
    seldkit.load_model(run)
    assert "valid only for similar audio" in caplog.text
