"""Slurm's options and errors, with stubs of its commands, and behaviour on a shared machine."""

import json
import os
import runpy
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import seldkit
from seld_cli import thread_spinning
from seld_data.errors import SeldError
from seld_data.progress import create_progress_bar
from seld_pipeline.executor import Executor
from seld_pipeline.slurm import SlurmWorkers
from seldkit.sweep.sbatch_options import get_sbatch_options, split_into_job_arrays
from support import invoke_cli


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Returns a function that installs stubs of Slurm's commands, given their shell code."""

    def install_stubs(**commands):
        for name in ("sbatch", "squeue", "scontrol", "scancel"):
            (tmp_path / name).write_text(f"#!/bin/sh\n{commands.get(name, '')}\n")
            (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    return install_stubs


@pytest.mark.parametrize(
    ("commands", "message"),
    [
        ({"sbatch": "echo 'error: invalid partition' >&2; exit 1"}, "sbatch refused.*invalid partition"),
        ({"squeue": "echo 7 PENDING PartitionTimeLimit"}, r"no worker for 0.03 minutes.*7 is pending.*TimeLimit"),
        ({"scontrol": "echo 'JobState=FAILED Reason=x'; echo StdErr=job.log"}, r"(?s)FAILED.*listen=.*Timed out"),
    ],
)
@pytest.mark.slow
def test_workers_that_fail_to_start_are_reported(slurm, tmp_path, caplog, commands, message):
    slurm(**{"sbatch": "echo Submitted batch job 7"} | commands)
    (tmp_path / "job.log").write_text("Timed out trying to connect\n")
    with pytest.raises(SeldError, match=message):
        Executor(1, slurm=[], wait=0.03 if "squeue" in commands else 1).run_tasks({0: int}, "test", "task")
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize("option", ["--mem=9G", "--mem-per-cpu=9G", "--mem-bind=local"])
@pytest.mark.slow
def test_the_users_memory_replaces_the_default(slurm, option):
    slurm(sbatch="echo 7")
    with SlurmWorkers(1, [option], "127.0.0.1").start_cluster() as cluster:
        script = cluster.job_script()
    assert f"#SBATCH {option}\n" in script
    assert ("--mem=4G" in script) == ("bind" in option)
    assert "#SBATCH -t" not in script  # the partition's time limit applies
    assert script.rpartition("--memory-limit ")[2].startswith("0 ")


@given(st.sets(st.integers(0, 60)), st.integers(1, 25))
def test_split_arrays_cover_each_step_once(steps, limit):
    covered = []
    for offset, text in split_into_job_arrays(sorted(steps), limit).items():
        for first, _, last in (part.partition("-") for part in text.split(",")):
            assert int(last or first) < limit
            covered += range(offset + int(first), offset + int(last or first) + 1)
    assert covered == sorted(steps)


@pytest.mark.parametrize(
    "gpus", ["--gres=gpu:1", "--gres gpu:a100:2", "-G 1", "-G1 -N 2", "--gpus-per-node=4 --mem-per-gpu=9G --nodes=2"]
)
def test_table_job_requests_no_gpu(gpus):
    slurm = {"all": ["-A", "me"], "features": [], "train": [*gpus.split(), "--time=9", "-p", "gpu"], "table": []}
    assert get_sbatch_options(slurm, "table") == ["-A", "me", "--time=9", "-p", "gpu"]
    slurm |= {"all": gpus.split(), "features": ["--partition=cpu", "--time=1"]}
    assert get_sbatch_options(slurm, "table") == ["--time=9", "--partition=cpu"]
    assert get_sbatch_options(slurm | {"table": ["--mem=1G"]}, "table") == ["--mem=1G"]


def test_a_sweep_is_split_at_the_sites_limit(slurm, corpus, tmp_path):
    slurm(scontrol="echo 'MaxArraySize            = 2'", sbatch='echo "$@" >>../../../calls; wc -l <../../../calls')
    sweep = f'seeds = [0, 1, 2]\nmodels = ["swift"]\ncorpora.a = {json.dumps(str(corpus))}\nslurm.shards = 3\n'
    (tmp_path / "s.toml").write_text(sweep + 'device = "cuda"')
    invoke_cli("sweep", "s.toml", "--slurm")
    calls = [line.split()[3:] for line in (tmp_path / "calls").read_text().splitlines()]
    assert [" ".join(word for word in call if "signal" not in word) for call in calls] == [
        "--array=0-1 features.sh",
        "--array=0 features.sh 2",
        "--array=0-1 --dependency=afterany:1:2 train.sh",
        "--array=0 --dependency=afterany:1:2 train.sh 2",
        "--dependency=afterany:3:4 table.sh",
    ]
    scripts = {kind: (tmp_path / f"runs/s/slurm/{kind}.sh").read_text() for kind in ("train", "table")}
    echo_command = ["sh", "-c", scripts["train"].replace("exec ", "echo "), "train.sh", "2"]
    assert subprocess.check_output(echo_command, env={"SLURM_ARRAY_TASK_ID": "1"}).endswith(
        b"--device=cuda --step train:3\n"
    )
    assert "--device=cpu" in scripts["table"]


@pytest.mark.parametrize("total", [3, None])
def test_a_log_gets_plain_lines(capsys, total):
    with create_progress_bar("training", "step", total) as bar:
        bar.update(2)
        bar.write("loss 1", bar.fp)
        bar.update()
    text = capsys.readouterr().err
    assert "\r" not in text
    assert all(line.isprintable() and line.isascii() for line in text.splitlines())
    assert "\nloss 1\n" in text
    assert text.splitlines()[-1].startswith("training: 3")


def test_threads_spin_less_on_a_busy_machine_unless_configured(monkeypatch):
    def apply_limit(environment, busy):
        monkeypatch.setattr(os, "environ", dict(environment))
        monkeypatch.setattr(thread_spinning, "_is_machine_busy", lambda: busy)
        thread_spinning.limit_thread_spinning()
        return os.environ

    busy, idle = apply_limit({}, True), apply_limit({}, False)
    assert 0 == int(busy["GOMP_SPINCOUNT"]) < int(idle["GOMP_SPINCOUNT"]) < 300_000
    assert apply_limit(busy, False) == idle  # as in a job submitted from a busy login node
    for user_environment in ({"OMP_WAIT_POLICY": "active"}, {"GOMP_SPINCOUNT": "5"}, idle | {"GOMP_SPINCOUNT": "5"}):
        assert apply_limit(user_environment, True) == user_environment


@pytest.mark.slow
def test_cli_import_loads_no_thread_pool():
    code = "import sys, seld_cli.main; sys.exit('numpy' in sys.modules or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_import_fails_on_windows(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ImportError, match="Use WSL"):
        patch.setattr(sys, "platform", "win32")
        runpy.run_path(seldkit.__file__)
