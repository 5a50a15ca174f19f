"""Timing a command in a separate process, and formatting its table row."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ONE_CORE = {"OMP_NUM_THREADS": "1"}
HEADER = "| Job | Seconds | Peak MB | Baseline | Speed-up |\n" + "| --- " * 5 + "|"


@dataclass
class Cost:
    seconds: float
    megabytes: float  # the peak of the largest process


def measure_command(*command, environment=None, self_timed=False):
    os.sync()
    process = subprocess.run(
        [sys.executable, "-S", HERE / "stopwatch.py", *map(str, command)],
        env=os.environ | (environment or {}),
        capture_output=True,
        text=True,
    )
    if process.returncode:
        sys.exit(process.stderr)
    *printed, seconds, megabytes = process.stdout.split()
    return Cost(float(printed[-1] if self_timed else seconds), float(megabytes))


def measure_seld(*arguments):
    return measure_command(Path(sys.executable).with_name("seld"), *arguments)


def measure_training(cache, model, out, *settings):
    return measure_seld(
        "train", "--model", model, "--cache", cache, "--out", out, *(f"--set={pair}" for pair in settings)
    )


def measure_inner(*arguments, environment=ONE_CORE):
    return measure_command(sys.executable, HERE / "inner.py", *arguments, environment=environment, self_timed=True)


def format_row(name, ours, baseline=None):
    """`baseline` is in seconds."""
    comparison = f"{baseline:.3g} | {baseline / ours.seconds:.2f}x" if baseline else " |"
    return f"| {name} | {ours.seconds:.3g} | {ours.megabytes:.0f} | {comparison} |"
