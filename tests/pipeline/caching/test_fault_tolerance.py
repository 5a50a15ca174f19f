"""Killed processes, full disks and concurrent jobs. The feature stage runs in forked children, which start quickly."""

import multiprocessing
import os
import resource
import signal
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

from seld_pipeline.caching.maintenance import verify_arrays
from seld_pipeline.caching.stage import CacheRequest, cache_features
from seld_pipeline.caching.staging import StagedArray, publish_staged_array
from seld_pipeline.executor import Executor, WorkerKilledError
from support import NAMES, find_file, make_noise, read_cache_contents, write_wav

pytestmark = pytest.mark.parametrize("store", ["zarr", "hdf5"])


def fill_cache(corpus, cache, store, workers=2, shard=(0, 1)):
    return cache_features([corpus], cache, CacheRequest(store=store, shard=shard), Executor(workers))


def start_caching(*arguments, max_file_size=None, **options):
    def run_job():
        os.setsid()
        if max_file_size:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
        os._exit(3 if fill_cache(*arguments, **options).failures else 0)

    process = multiprocessing.get_context("fork").Process(target=run_job)
    process.start()
    return process


def wait_for_exit(process):
    process.join(120)
    return process.exitcode


@pytest.fixture
def expected_contents(corpus, tmp_path, store):
    fill_cache(corpus, tmp_path / "clean", store, workers=1)
    return read_cache_contents(tmp_path / "clean")


def wait_for_arrays(cache, count, process):
    while process.is_alive() and len(list(cache.glob("foa/*/fold*"))) < count:
        time.sleep(0.001)


@pytest.mark.slow
def test_cache_is_consistent_after_random_kills(corpus, tmp_path, store, expected_contents):
    rng, kill_count = np.random.default_rng(0), 0
    for attempt in range(60):
        cache = tmp_path / str(attempt)
        for count in sorted(rng.integers(len(expected_contents), size=4)):
            process = start_caching(corpus, cache, store)
            wait_for_arrays(cache, count, process)
            time.sleep(rng.uniform(0.002, 0.012))
            if process.is_alive() and os.getpgid(process.pid) == process.pid:
                os.killpg(process.pid, signal.SIGKILL)
            kill_count += wait_for_exit(process) == -signal.SIGKILL
            assert read_cache_contents(cache).items() <= expected_contents.items()
        assert not fill_cache(corpus, cache, store).failures
        assert read_cache_contents(cache) == expected_contents
        assert not verify_arrays(cache)[1]
        if kill_count >= 20:
            break
    assert kill_count >= 20


@pytest.mark.slow
def test_killed_workers_are_replaced(corpus, tmp_path, store, expected_contents):
    process, killed = start_caching(corpus, tmp_path / "cache", store), 0
    for count in (2, 20):
        wait_for_arrays(tmp_path / "cache", count, process)
        for worker in psutil.Process(process.pid).children()[:1] if process.is_alive() else ():
            worker.kill()
            killed += 1
    assert (wait_for_exit(process), killed > 0) == (0, True)
    assert read_cache_contents(tmp_path / "cache") == expected_contents


@pytest.mark.parametrize("shards", [[(0, 3), (1, 3), (2, 3)], [(0, 1), (0, 1)]], ids=["shards", "duplicates"])
@pytest.mark.slow
def test_concurrent_jobs_give_the_same_cache(corpus, tmp_path, store, expected_contents, shards):
    processes = [start_caching(corpus, tmp_path / "cache", store, shard=shard) for shard in shards]
    assert {wait_for_exit(process) for process in processes} == {0}
    assert read_cache_contents(tmp_path / "cache") == expected_contents
    assert fill_cache(corpus, tmp_path / "cache", store).counts["reused"] == 8


@pytest.mark.slow
def test_failed_writes_leave_no_partial_arrays(corpus, tmp_path, store, expected_contents):
    assert wait_for_exit(start_caching(corpus, tmp_path / "cache", store, max_file_size=120_000)) == 3
    written = read_cache_contents(tmp_path / "cache")
    assert written and written.items() < expected_contents.items()
    assert not list((tmp_path / "cache/staging").iterdir())
    fill_cache(corpus, tmp_path / "cache", store)
    assert read_cache_contents(tmp_path / "cache") == expected_contents


@pytest.mark.slow
def test_task_that_kills_its_worker_is_isolated(store):
    tasks = {"a": partial(len, store), "b": partial(os._exit, 1), "c": partial(abs, -2)}
    results = Executor(2).run_tasks(tasks, "test", "task")
    assert isinstance(results.pop("b"), WorkerKilledError)
    assert results == {"a": 4, "c": 2}


def test_large_arrays_are_synced_before_renaming(monkeypatch, tmp_path, store):
    for index in range(30):
        write_wav(tmp_path / f"in/{index}.wav", make_noise(0.2, index))
    (tmp_path / "in/7.wav").write_bytes(b"")
    cache, synced, rename = tmp_path / "cache", set(), os.rename

    def rename_if_synced(old, new):
        assert ({*map(str, Path(old).glob("c.*"))} or {old}) <= synced
        rename(old, new)

    monkeypatch.setattr("seld_pipeline.caching.staging.fsync_file", synced.add)
    monkeypatch.setattr("seld_pipeline.caching.writing.MIN_SYNC_BYTES", 1)
    monkeypatch.setattr("os.rename", rename_if_synced)
    report = cache_features([tmp_path / "in"], cache, CacheRequest(features=["mel", "iv"], store=store), Executor(0))
    assert report.counts == {"computed": 29, "reused": 0, "failed": 1}
    assert verify_arrays(cache) == (58, {})


def test_array_is_not_published_if_sync_fails(tmp_path, store):
    (tmp_path / "staged").write_text(store)
    with pytest.raises(FileNotFoundError):
        publish_staged_array(tmp_path, StagedArray(f"{tmp_path}/staged", [f"{tmp_path}/absent"], f"{tmp_path}/final"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("row", ["0,99,0,10,0,150", "0,1,0,10,0,1e9x", "900,1,0,10,0,150"])
def test_invalid_labels_fail_only_their_recording(corpus_copy, tmp_path, store, expected_contents, row):
    labels = find_file(corpus_copy, NAMES[1], "metadata")
    labels.write_text(f"{labels.read_text()}{row}\n")
    report = fill_cache(corpus_copy, tmp_path / "cache", store, workers=0)
    assert list(report.failures) == [NAMES[1]] and str(labels) in report.messages[0]
    missing = expected_contents.items() - read_cache_contents(tmp_path / "cache").items()
    assert [Path(path).name.split(".")[0] for path, _ in missing] == [NAMES[1]]
