"""Starting a trial under `torchrun`, when the sweep trains in several processes or its Slurm job has several nodes."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

from seld_data.errors import SeldError, StoppedError
from seld_data.machine import get_cpu_count, get_rank_and_world_size, is_cli_process
from seld_pipeline.slurm import LOOPBACK
from seldkit.sweep.plan import Sweep, Trial

NODES = "SELD_SWEEP_NODES"  # set only by the sweep's job script, so other allocations never span nodes


def _get_node_count() -> int:
    return int(os.environ.get(NODES) or 1)


def needs_torchrun_launch(sweep: Sweep) -> bool:
    """Whether training needs several processes, and this process was not started by torchrun."""
    return get_rank_and_world_size()[1] == 1 and sweep.table["processes"] * _get_node_count() > 1


def build_torchrun_command(process_count: int, node_count: int) -> list[str]:
    """The start of a command that runs a module `process_count` times on each node."""
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={process_count}",
        "--rdzv-backend=c10d",
    ]
    if node_count == 1:
        return [*torchrun, f"--rdzv-endpoint={LOOPBACK}:0", f"--local-addr={LOOPBACK}"]
    job = int(os.environ["SLURM_JOB_ID"])  # gives jobs on one node different ports
    endpoint = f"{socket.gethostname()}:{20_000 + job % 10_000}"
    rendezvous = [f"--nnodes={node_count}", f"--rdzv-id={job}", f"--rdzv-endpoint={endpoint}"]
    srun = ["srun", f"--ntasks={node_count}", "--ntasks-per-node=1", f"--cpus-per-task={get_cpu_count()}"]
    return srun + torchrun + rendezvous


def run_trial_under_torchrun(sweep: Sweep, trial: Trial) -> None:
    """Train and score the trial in new processes, and forward SIGTERM and SIGINT to them."""
    processes, nodes, stop_requests = sweep.table["processes"], _get_node_count(), []
    step = f"--step=train:{sweep.trials.index(trial)}"
    arguments = ["sweep", str(sweep.write_config_snapshot()), step, f"--device={sweep.device}"]
    defaults = {"OMP_NUM_THREADS": str(max(1, get_cpu_count() // processes))}
    if nodes == 1:
        defaults["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    command = [*build_torchrun_command(processes, nodes), "-m", "seld_cli", *arguments]
    if sweep.force:
        command.append("--force")
    with ExitStack() as stack:
        child = stack.enter_context(subprocess.Popen(command, env=defaults | dict(os.environ)))

        def forward_signal(*_: object) -> None:
            stop_requests.append(True)
            if nodes == 1:
                child.terminate()
            else:  # srun answers SIGTERM by killing its tasks, before they save a checkpoint
                task = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
                subprocess.run(["scancel", "--signal=TERM", task])

        for signal_number in (signal.SIGTERM, signal.SIGINT) if is_cli_process() else ():
            stack.callback(signal.signal, signal_number, signal.signal(signal_number, forward_signal))
        status = child.wait()
    if stop_requests:
        raise StoppedError(f"Stopped {trial.name}. Repeat the command to resume.")
    if status:
        raise SeldError(f"A process that trained {trial.name} failed. The first error above gives the cause.")
