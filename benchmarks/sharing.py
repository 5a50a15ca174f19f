"""Training under CPU contention, and data-parallel training in two processes."""

import os
import subprocess
import sys

from seld_trainer.runs.record import open_run
from seldkit.sweep.launching import build_torchrun_command
from timing import ONE_CORE, format_row, measure_command


def _measure_training(cache, out, model, steps, *settings, launcher=(sys.executable,), environment=None):
    options = ["--cache", cache, "--out", out, "--model", model, "--steps", steps, "--set=validation=none"]
    options += [f"--set={pair}" for pair in settings]
    return measure_command(*launcher, "-m", "seld_cli", "train", *options, environment=environment)


def measure_on_busy_cores(cache, reset_directory):
    """The whole command with its default threads, against one thread under the same load."""
    busy_processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        ours, single = (
            _measure_training(cache, reset_directory("run"), "swift", 150, environment=threads)
            for threads in ({}, ONE_CORE)
        )
    finally:
        for process in busy_processes:
            process.kill()
            process.wait()
    return format_row("150 steps of `swift` on busy cores, against one thread", ours, single.seconds)


def measure_two_processes(cache, reset_directory):
    """The second half of a run, which excludes start-up, against one process on one core."""

    local = ONE_CORE | {"GLOO_SOCKET_IFNAME": "lo"}

    def measure_second_half(launcher):
        run = reset_directory("run")
        cost = _measure_training(cache, run, "seldnet", 40, "validations=2", launcher=launcher, environment=local)
        middle, end = open_run(run).progress["log"]
        cost.seconds = end["seconds"] - middle["seconds"]
        return cost

    two, one = measure_second_half(build_torchrun_command(2, 1)), measure_second_half([sys.executable])
    return format_row("20 steps of `seldnet` in two processes", two, one.seconds)
