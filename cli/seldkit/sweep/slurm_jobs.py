"""A sweep as Slurm jobs: an array of feature shards, then an array of trainings, then the table."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from seld_data.errors import SeldError
from seld_data.provenance import hash_json
from seld_data.storage.files import read_json, write_json
from seld_data.storage.protected_writer import ProtectedWriter
from seld_trainer.migrations.results import rename_legacy_result_file
from seldkit.sweep.launching import NODES
from seldkit.sweep.plan import Sweep
from seldkit.sweep.sbatch_options import get_sbatch_options, get_slurm_array_size_limit, split_into_job_arrays
from seldkit.sweep.steps import find_unfinished_trials


def _build_job_script(sweep: Sweep, snapshot: Path, kind: str) -> str:
    """`exec`, so that Slurm's SIGTERM reaches the trainer, which then saves. $1 is the offset of an array's indices."""
    device = sweep.device if kind != "table" else "auto" if sweep.table["slurm"]["table"] else "cpu"
    command = [sys.executable, "-m", "seld_cli", "sweep", str(snapshot), f"--device={device}"]
    if sweep.force:
        command.append("--force")
    step = "--table" if kind == "table" else f'--step "{kind}:$((${{1:-0}} + SLURM_ARRAY_TASK_ID))"'
    nodes = f'export {NODES}="$SLURM_JOB_NUM_NODES"\n' if kind == "train" else ""
    return f"#!/bin/sh\ncd {shlex.quote(os.getcwd())} || exit 1\n{nodes}exec {shlex.join(command)} {step}\n"


def _run_command(command: list[str], directory: Path) -> str:
    if not shutil.which(command[0]):
        raise SeldError(f"There is no {command[0]} here. Submit from a Slurm login node, or leave out --slurm.")
    result = subprocess.run(command, capture_output=True, text=True, cwd=directory)
    if result.returncode:
        raise SeldError(f"{shlex.join(command)} failed: {result.stderr.strip()}")
    return result.stdout


def submit_sweep_to_slurm(sweep: Sweep, dry_run: bool = False) -> str:
    """Submit the unfinished steps, and return a description of the jobs."""
    directory = (sweep.out / "slurm").absolute()
    record = directory / "submitted.json"
    if record.exists() and not dry_run:
        queued = _run_command(["squeue", "--me", "--noheader", "--format=%F"], directory).split()
        if waiting := [job for job in read_json(record) if job in queued]:
            return f"Jobs {', '.join(waiting)} of this sweep are still queued or running, so nothing was submitted."
    needs_features, pending = find_unfinished_trials(sweep)
    table = ProtectedWriter("table").get_provenance(sweep.out / "table.csv")
    if not pending and table and table.settings == hash_json(sweep.table):
        return f"Nothing is unfinished. The table is {sweep.out / 'table.csv'}; --table rewrites it."
    snapshot, slurm, limit = sweep.write_config_snapshot(), sweep.table["slurm"], get_slurm_array_size_limit()
    arrays = {
        "features": split_into_job_arrays(range(slurm["shards"] if needs_features else 0), limit),
        "train": split_into_job_arrays([index for index in pending if sweep.trials[index].recipe], limit),
        "table": {0: ""},
    }
    writer = ProtectedWriter("job script", sweep.force)
    lines: list[str] = []
    jobs: list[str] = []
    dependencies: list[str] = []  # a job starts even if these failed, and then reports its missing inputs
    for kind in filter(arrays.get, arrays):
        rename_legacy_result_file(directory / f"{kind}.sh", "-m seld_cli sweep")
        writer.write_text(directory / f"{kind}.sh", _build_job_script(sweep, snapshot, kind))
        log = f"{str(directory).replace('%', '%%')}/{kind}-{'%j' if kind == 'table' else '%A_%a'}.log"
        for offset, indices in arrays[kind].items():
            command = ["sbatch", "--parsable", f"--job-name=seld-{kind}", f"--output={log}"]
            if indices:
                command += [f"--array={indices}", "--signal=B:TERM@60"]
            if dependencies:
                command.append(f"--dependency=afterany:{':'.join(dependencies)}")
            command += [*get_sbatch_options(slurm, kind), f"{kind}.sh"]
            if offset:
                command.append(str(offset))
            placeholder = f"{kind.upper()}_JOB_{offset}" if offset else f"{kind.upper()}_JOB"
            jobs.append(placeholder if dry_run else _run_command(command, directory).strip().partition(";")[0])
            lines.append(shlex.join(command) if dry_run else f"Submitted {kind} as job {jobs[-1]}.")
            if not dry_run:
                write_json(record, jobs)
        dependencies = jobs[-len(arrays[kind]) :]
    return "\n".join([*lines, f"Scripts and logs are in {directory}."])
