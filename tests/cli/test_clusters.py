"""Real executors on loopback. `.ci/slurm` starts the one-node Slurm that the last tests need."""

import csv
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from seld_data.errors import SeldError
from seld_data.machine import get_cpu_count
from seldkit.sweep import read_sweep
from support import invoke_cli, read_cache_contents, run_command

# Only the test cluster: never a real one that is reachable from this machine.
needs_slurm = pytest.mark.skipif("SELD_TEST_SLURM" not in os.environ, reason="there is no test Slurm here")


def wait_until(condition, timeout=200):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.3)


def run_features_command(corpus, cache, *arguments, **options):
    result = run_command("features", corpus, "--cache", cache, "--features", "mel,iv", *arguments, **options)
    assert result.returncode == 0, result.stderr
    return read_cache_contents(cache)


@pytest.mark.slow
def test_features_use_a_running_dask_cluster(corpus, cache, tmp_path):
    dask, file = [sys.executable, "-m", "dask"], tmp_path / "scheduler.json"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file]
    roles = (["scheduler", "--port", "0"], ["worker", "--nthreads", "2"])
    processes = [subprocess.Popen([*dask, *role, *local], cwd=tmp_path) for role in roles]
    try:
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        contents = run_features_command(
            corpus, tmp_path / "cache", "--scheduler", json.loads(file.read_text())["address"]
        )
    finally:
        for process in reversed(processes):
            process.terminate()
            process.wait()
    assert len(contents) == 24
    assert contents.items() <= read_cache_contents(cache).items()


def test_workers_respect_the_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert get_cpu_count() == 1


def write_sweep(directory, corpus):
    directory.mkdir()
    source = Path(shutil.copytree(corpus, directory / "my corpus"))
    (directory / "a sweep.toml").write_text(
        f"""
        out = {json.dumps(str(directory / "out"))}
        cache = {json.dumps(str(directory / "cache"))}
        seeds = [0, 1]
        models = ["swift"]
        corpora.small = {json.dumps(str(source))}
        set = {{ steps = 2, batch = 2, validations = 1, threshold = 0.02, tune_thresholds = false }}
        systems.rotated = {{ ensemble = ["swift"], set.rotations = 2 }}
        slurm.shards = 2
        """
    )
    return directory / "a sweep.toml"


def assert_table(directory):
    rows = list(csv.DictReader((directory / "out/table.csv").read_text().splitlines()))
    assert [(row["system"], row["seeds"]) for row in rows] == [("swift", "2"), ("rotated", "2")]
    files = sorted(directory.glob("out/small/swift-*/scores_2023.json"))
    seeds = [json.loads(file.read_text())["official"]["macro"]["SELD"] for file in files]
    assert seeds[0] != seeds[1]
    assert float(rows[0]["SELD"]) == pytest.approx(sum(seeds) / 2)
    assert float(rows[0]["SELD_deviation"]) == pytest.approx(abs(seeds[0] - seeds[1]) / 2**0.5)


@pytest.mark.slow
def test_local_sweep_runs_only_unfinished_trials(corpus, tmp_path):
    file = write_sweep(tmp_path / "here", corpus)
    invoke_cli("sweep", file)
    assert_table(file.parent)
    assert "Nothing" in invoke_cli("sweep", file, "--dry-run").stdout
    shutil.rmtree(file.parent / "out/small/swift-foa-seed1")
    assert invoke_cli("sweep", file, "--dry-run").stdout.split() == ["small/swift-foa-seed1", "small/rotated-foa-seed1"]
    jobs = invoke_cli("sweep", file, "--slurm", "--dry-run").stdout
    assert "--array=1 " in jobs
    assert "seld-features" not in jobs
    file.write_text(file.read_text().replace("batch = 2", "batch = 3"))
    assert "Unfinished: small/swift-foa-seed0" in invoke_cli("sweep", file, status=1).stderr


def test_shipped_sweeps_are_valid(monkeypatch):
    files = sorted((Path(__file__).parents[2] / "manifests").glob("*.toml"))
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(SeldError, match="set the environment variable STARSS22"):
        read_sweep(next(file for file in files if "mixer" in file.name))
    for name in ("STARSS22", "STARSS23", "SYNTHETIC", "CORPUS", "DETECTOR"):
        monkeypatch.setenv(name, "somewhere")
    assert all(read_sweep(file).trials for file in files)


@needs_slurm
@pytest.mark.slow
def test_sweep_runs_through_slurm(corpus, tmp_path):
    file = write_sweep(tmp_path / 'it\'s "odd" $(id) %j', corpus)
    file.write_text(file.read_text() + "processes = 2")  # torchrun opens a port, which only loopback reaches here
    submitted = run_command("sweep", file, "--slurm", cwd=file.parent)
    assert submitted.stdout.count("Submitted") == 3, submitted.stderr
    assert "still queued" in run_command("sweep", file, "--slurm", cwd=file.parent).stdout
    wait_until(
        lambda: not subprocess.check_output(["squeue", "--me", "-h", "-n", "seld-features,seld-train,seld-table"])
    )
    assert_table(file.parent)
    log = next(file.parent.glob("out/slurm/train-*.log")).read_bytes()
    assert (log.count(b"in 2 processes"), b"\r" in log) == (1, False)
    assert "Nothing is unfinished" in run_command("sweep", file, "--slurm", cwd=file.parent).stdout


@needs_slurm
@pytest.mark.slow
def test_workers_start_through_slurm(corpus, cache, tmp_path):
    contents = run_features_command(
        corpus, tmp_path / "a cache", "--slurm", "--workers", 2, "--sbatch=--mem-per-cpu=1G", cwd=tmp_path
    )
    assert len(contents) == 24
    assert contents.items() <= read_cache_contents(cache).items()


@needs_slurm
@pytest.mark.slow
def test_rejected_sbatch_option_is_reported(corpus, tmp_path):
    result = run_command("features", corpus, "--slurm", "--sbatch=--partition=absent", cwd=tmp_path)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "invalid partition" in result.stderr
