"""Two processes that train one run, on gloo over loopback. A fork server starts them faster than torchrun."""

import multiprocessing
import os
import sys
import threading
import time
from pathlib import Path

import cloudpickle
import pytest
import torch
import torch.distributed as dist

from seld_data.errors import SeldError, StoppedError
from seld_trainer.recipes.recipe import load_recipe
from seld_trainer.runs.record import open_run
from seld_trainer.train import fit, loop, validation
from seld_trainer.train.planning import open_cache_for_recipe, plan_run
from seld_trainer.train.runner import StepRunner

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loopback interface")
SWIFT = {"options.width": 4, "steps": 4, "batch": 4, "validations": 2, "clip": 50, "tune_thresholds": False}


class Linear(torch.nn.Module):
    """It has no batch norm and no dropout, so halves of a batch give exactly the gradient of the whole."""

    def __init__(self, shapes, **options):
        super().__init__()
        self.shapes, self.unused = shapes, torch.nn.Linear(1, 1)
        self.layer = torch.nn.Linear(shapes.channels * shapes.bins, 3 * shapes.axes * shapes.classes)

    def forward(self, inputs):
        rows = inputs["audio"][:, :, :: self.shapes.rows_per_label].transpose(1, 2).flatten(2)
        return self.layer(rows).tanh().unflatten(2, (3, self.shapes.axes, self.shapes.classes))


def train_run(cache, out, model="swift", settings=SWIFT, seed=0, **options):
    recipe = load_recipe(model, settings)
    opened = open_cache_for_recipe(recipe, cache, "foa")
    return fit.train_planned_run(plan_run(recipe, opened, out, seed), opened, device="cpu", **options)


def run_rank(rank, store, function):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(store), 2), rank=rank, world_size=2)
    if rank:
        fit.lock_run_directory = loop.save_checkpoint = loop.save_progress = None  # so that a write would fail
    Path(f"{store}.{rank}").write_text(str(cloudpickle.loads(function)(rank)))
    dist.barrier()


def run_on_two_ranks(directory, function):
    """Return `str(function(rank))` from each rank."""
    context, store = multiprocessing.get_context("forkserver"), directory / "store"
    context.set_forkserver_preload(["seld_trainer.train.fit", "torch._dynamo", "pytest"])
    processes = [context.Process(target=run_rank, args=[rank, store, cloudpickle.dumps(function)]) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(90)
        process.kill()
    return [Path(f"{store}.{rank}").read_text() for rank in range(2)]


def load_best_weights(path):
    return torch.load(open_run(path).best)["state_dict"]


@pytest.mark.slow
def test_two_ranks_learn_as_one_process_does(cache, tmp_path):
    settings = {"network": "test_ranks:Linear", "steps": 6, "batch": 4, "validations": 3, "clip": 50}
    settings["bfloat16"] = False  # whose rounding depends on how the batch is divided
    single = train_run(cache, tmp_path / "one", "seldnet", settings)
    run_on_two_ranks(tmp_path, lambda _: train_run(cache, tmp_path / "two", "seldnet", settings))
    losses = [[row["loss"] for row in run.progress["log"]] for run in (single, open_run(tmp_path / "two"))]
    assert len(losses[0]) == 3
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    torch.testing.assert_close(load_best_weights(tmp_path / "two"), load_best_weights(single), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_stop_on_one_rank_stops_both_and_they_resume_exactly(cache, tmp_path):
    def run_scenario(rank):
        train_run(cache, tmp_path / "uninterrupted")
        stop = threading.Event()
        if rank:
            stop.set()
        with pytest.raises(SeldError, match="Stopped at step 1"):
            train_run(cache, tmp_path / "stopped", stop=stop)
        return train_run(cache, tmp_path / "stopped").progress["finished"]

    assert run_on_two_ranks(tmp_path, run_scenario) == ["True"] * 2
    torch.testing.assert_close(
        load_best_weights(tmp_path / "stopped"), load_best_weights(tmp_path / "uninterrupted"), rtol=0, atol=0
    )


@pytest.mark.slow
def test_a_stop_interrupts_a_validation_on_both_ranks(cache, tmp_path):
    def run_scenario(_):
        stop, open_source = threading.Event(), validation.open_cache_source
        validation.open_cache_source = lambda *arguments: stop.set() or open_source(*arguments)
        with pytest.raises(StoppedError, match="Stopped at step 2"):
            train_run(cache, tmp_path / "run", stop=stop)
        return len(open_run(tmp_path / "run").progress["log"])

    assert run_on_two_ranks(tmp_path, run_scenario) == ["0", "0"]


@pytest.mark.slow
def test_ranks_agree_on_the_minutes_and_on_errors(cache, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").touch()

    def run_scenario(rank):
        for out, options, message in (
            ("a", {"settings": SWIFT | {"batch": 3}}, '"batch": 4'),
            ("b", {"seed": rank}, "differ in their settings"),
            ("notes", {}, "holds files"),
        ):
            with pytest.raises(SeldError, match=message):
                train_run(cache, tmp_path / out, **options)
        steps, step = [], StepRunner.run_step
        StepRunner.run_step = lambda *arguments: steps.append(1) or step(*arguments)
        hour = {key: value for key, value in SWIFT.items() if key != "steps"} | {"minutes": 60}
        train_run(cache, tmp_path / "timed", settings=hour, start_time=time.monotonic() - 3600 * rank)
        return len(steps)

    assert run_on_two_ranks(tmp_path, run_scenario) == ["1", "1"]
