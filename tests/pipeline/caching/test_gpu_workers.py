import multiprocessing
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from seld_pipeline.caching import jobs
from seld_pipeline.caching.scheduling import configure_local_executor
from seld_pipeline.executor import Executor, get_worker_index


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(Executor, "max_workers", property(lambda executor: executor.workers or 32))


@pytest.mark.parametrize(
    ("kind", "device", "worker_count", "expected"),
    [
        ("video", "auto", None, Executor(4, spawn=True)),
        ("audio", "cuda:1", None, Executor(2, spawn=True)),
        ("video", "auto", 9, Executor(9, spawn=True)),
        ("video", "cpu", None, Executor()),
        ("audio", "auto", None, Executor()),
    ],
)
def test_gpu_workers_are_spawned_two_per_gpu(kind, device, worker_count, expected):
    job = SimpleNamespace(kind=kind, outputs=[])
    assert configure_local_executor([job], device, Executor(worker_count)) == expected


def get_worker_device():
    jobs.barrier.wait(30)  # so that each worker takes one task
    return get_worker_index(), str(jobs._get_device.__wrapped__("auto", True))


@pytest.mark.slow
def test_workers_are_assigned_to_gpus_round_robin(monkeypatch):
    monkeypatch.setattr(jobs, "resolve_device_name", lambda name, _: name)
    monkeypatch.setattr(jobs, "barrier", multiprocessing.get_context("fork").Barrier(4), raising=False)
    results = Executor(4).run_tasks(dict.fromkeys(range(4), get_worker_device), "test", "task")
    assert sorted(results.values()) == [(0, "cuda:0"), (1, "cuda:1"), (2, "cuda:0"), (3, "cuda:1")]


@pytest.mark.slow
def test_spawned_worker_does_not_import_torch():
    task = partial(eval, "'torch' in __import__('sys').modules")
    assert Executor(1, spawn=True).run_tasks({0: task}, "test", "task") == {0: False}
