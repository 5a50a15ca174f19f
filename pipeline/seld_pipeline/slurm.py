"""Dask workers as Slurm jobs, and the diagnosis of workers that do not connect."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seld_data.errors import SeldError

LOOPBACK = "127.0.0.1"
_MEMORY_VARIABLES = ("SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU", "SBATCH_MEM_PER_NODE")
_DASK_TIME_LIMIT = "-t 00:30:00"  # too short for one long video; without it, the partition's default applies
_CONNECT_TIMEOUT = 60  # seconds after which a worker that cannot reach the scheduler exits
_RESUBMIT_TIMEOUT = 60  # seconds within which Dask resubmits the job of a lost worker


def run_slurm_command(*command: str) -> str:
    """The standard output of a Slurm command, or "" if it is not installed or fails."""
    if not shutil.which(command[0]):
        return ""
    return subprocess.run(command, capture_output=True, text=True).stdout


class SlurmWorkers:
    """Up to `max_jobs` one-core jobs with these sbatch `options`, which reach this machine at `host`."""

    def __init__(self, max_jobs: int, options: Sequence[str], host: str) -> None:
        self.max_jobs, self.options, self.host = max_jobs, options, host
        self.job_ids: list[str] = []
        self.sbatch_error = ""  # the standard error of the last rejected submission
        self._last_queued_time = time.monotonic()

    def start_cluster(self) -> Any:
        """The Dask cluster. It is adaptive, so that workers are replaced at their wall time."""
        import dask
        from dask_jobqueue import SLURMCluster

        if not shutil.which("sbatch"):
            raise SeldError("There is no sbatch here. Start from a Slurm login node, or use local workers.")
        # Slurm rejects --mem together with --mem-per-cpu, so a memory option replaces the default.
        has_memory_option = any(re.match(r"--mem(-per-[cg]pu)?([= ]|$)", option) for option in self.options)
        has_memory_option = has_memory_option or any(name in os.environ for name in _MEMORY_VARIABLES)
        host_arguments = ["--host", self.host] if self.host == LOOPBACK else []
        worker_arguments = ["--memory-limit", "0", "--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
        cluster = SLURMCluster(
            job_cls=self._make_error_capturing_job_class(),
            cores=1,
            memory=dask.config.get("jobqueue.slurm.memory", None) or "4GB",
            python=shlex.quote(sys.executable),
            job_extra_directives=[shlex.quote(option) for option in self.options],
            job_directives_skip=[_DASK_TIME_LIMIT, "--mem="] if has_memory_option else [_DASK_TIME_LIMIT],
            nanny=False,
            death_timeout=_CONNECT_TIMEOUT,
            # Slurm enforces the memory. A Dask worker with a memory limit would pause indefinitely at 80% of it.
            worker_extra_args=[*worker_arguments, *host_arguments],
            scheduler_options={"host": self.host, "dashboard": False, "dashboard_address": f"{LOOPBACK}:0"},
        )
        cluster.adapt(minimum_jobs=1, maximum_jobs=self.max_jobs)
        return cluster

    def _make_error_capturing_job_class(self) -> type:
        """Dask submits in the background and discards errors, so this subclass records the result of sbatch."""
        from dask_jobqueue.slurm import SLURMJob
        from distributed.core import Status

        workers = self

        class ErrorCapturingJob(SLURMJob):
            async def start(self) -> None:
                try:
                    await super().start()
                except RuntimeError as error:
                    workers.sbatch_error = str(error).rpartition("stderr:")[2].strip()
                    self.status = Status.running  # Dask asserts this; it also keeps the job from being tried again
                else:
                    workers.job_ids.append(self.job_id)
                    workers.sbatch_error = ""

        return ErrorCapturingJob

    def describe_job_queue(self, had_worker: bool) -> str:
        """The state of the jobs while no worker is connected. Raises SeldError if no worker can connect."""
        jobs = list(self.job_ids)
        listing = run_slurm_command("squeue", "--me", "--noheader", "--format=%i %T %r") if jobs else ""
        queued = [line.split(maxsplit=2) for line in listing.splitlines() if line.partition(" ")[0] in jobs]
        if queued:
            self._last_queued_time = time.monotonic()
            job, state, reason = queued[0]
            return f"Slurm job {job} is {state.lower()}" + ("" if reason == "None" else f" (reason: {reason})")
        if self.sbatch_error:
            raise SeldError(
                f"sbatch refused the workers' job. Change `sbatch=['OPTION']`. Its error: {self.sbatch_error}"
            )
        if jobs and (not had_worker or time.monotonic() - self._last_queued_time > _RESUBMIT_TIMEOUT):
            self._raise_if_job_ended(jobs[-1])
        return "no Slurm job is queued"

    def _raise_if_job_ended(self, job: str) -> None:
        record = run_slurm_command("scontrol", "show", "job", job)
        metadata = dict(re.findall(r"\b(JobState|StdErr)=(.*)", record))
        state, log = metadata.get("JobState", "").partition(" ")[0], Path(metadata.get("StdErr", ""))
        if state in ("", "PENDING", "RUNNING", "CONFIGURING"):  # squeue failed; the timeout still applies
            return
        lines = log.read_text(errors="replace").strip().splitlines() if log.is_file() else []
        raise SeldError(
            f"No worker is connected, and Slurm job {job} has ended ({state}). The nodes need this Python, and must "
            f"reach this machine at {self.host}: give an address that they can reach with `listen='HOST'`. "
            + (f"The end of {log}:\n" + "\n".join(lines[-5:]) if lines else f"Its log, {log}, is empty or not here.")
        )
