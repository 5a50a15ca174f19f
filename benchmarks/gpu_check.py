"""Check seldkit on this machine's GPU, with no data and no network, and print one Markdown table.

It runs the tests that use the device, the demo's main job, and each recipe's training step beside plain eager torch.
Without a CUDA GPU it runs a short form of each on the CPU. The exit status is 1 if any row fails.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from seld_data.units import TRACKS
from seld_trainer.devices import select_device
from seld_trainer.models.config import ModelConfig
from seld_trainer.models.seld_model import SeldModel
from seld_trainer.recipes.recipe import list_recipe_names, load_recipe
from seld_trainer.train.runner import StepRunner
from seld_trainer.train.step import TrainState, optimize_for_training

ROOT = Path(__file__).resolve().parent.parent
HEADER = "| Check | Result | Time | Plain eager | Speed-up | GPU busy |\n" + "| --- " * 6 + "|"
GPU_TESTS = ["tests/trainer/data/test_clips.py", "tests/trainer/train", "tests/pipeline/visual"]
GPU_TESTS += ["--ignore=tests/trainer/train/test_ranks.py"]  # these always use the CPU
CPU_TESTS = ["tests/trainer/train/test_step.py", "-m", "not slow"]
CLASS_COUNT = 13


def format_row(name, result="ok", duration="", baseline="", speedup="", busy=""):
    return f"| {name} | {result} | {duration} | {baseline} | {speedup} | {busy} |"


def check_command(name, arguments, directory):
    """Run Python with these arguments. Its output goes to standard error."""
    start = time.perf_counter()
    status = subprocess.call([sys.executable, *arguments], cwd=directory, stdout=sys.stderr)
    return format_row(name, "FAILED" if status else "ok", f"{time.perf_counter() - start:.1f} s")


def check_demo(on_gpu):
    commands = [
        "demo demo",
        "features demo --model swift",
        "train --model swift --steps " + ("400" if on_gpu else "4 --set validations=1"),
        "score --model swift",
    ]
    with tempfile.TemporaryDirectory() as directory:
        return [check_command(f"`seld {line}`", ["-m", "seld_cli", *line.split()], directory) for line in commands]


def measure_step_seconds(run_step, device, step_count):
    """Return the mean over `step_count` steps, after as many again for warm-up."""
    for _ in range(2):
        start = time.perf_counter()
        losses = [run_step() for _ in range(step_count)]
        torch.get_device_module(device).synchronize()
        seconds = time.perf_counter() - start
    if not torch.stack(losses).isfinite().all():
        raise ArithmeticError(f"The losses are not finite: {losses}")
    return seconds / step_count


def measure_kernel_seconds(run_step, step_count=3):
    """Return the time per step during which at least one kernel or copy runs on the GPU."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(step_count):
            run_step()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    microseconds = covered_until = 0
    for start, end in sorted((event.time_range.start, event.time_range.end) for event in events):
        microseconds += max(0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return microseconds / 1e6 / step_count


def make_random_batch(model, batch_size):
    """Every label frame has one source, one meter away."""
    batch = model.layout.make_example_batch(1, model.device)
    batch = {name: torch.rand(batch_size, *rows.shape[1:], device=model.device) for name, rows in batch.items()}
    labels = torch.zeros(batch_size, model.layout.label_frames, TRACKS, 4, CLASS_COUNT, device=model.device)
    labels[:, :, 0, (0, 3), 0] = 1
    return batch | {"target": labels}


def check_recipe(name, device):
    """Our step includes the recipe's augmentation. The plain one is float32, with default Adam and no augmentation."""
    on_gpu = device.type == "cuda"
    recipe = load_recipe(name, {} if on_gpu else {"batch": 2})
    format = "foa" if recipe.get_audio_features("foa") else "stereo"
    config = ModelConfig.from_recipe(recipe, format, [str(index) for index in range(CLASS_COUNT)])
    plain_model = SeldModel(config).to(device)
    batch, optimizer = make_random_batch(plain_model, recipe.training.batch), torch.optim.Adam(plain_model.parameters())
    runner = StepRunner(TrainState(optimize_for_training(SeldModel(config)).to(device), recipe), seed=0)

    def run_plain_step():
        optimizer.zero_grad()
        loss = plain_model.compute_loss(batch, batch["target"])
        loss.backward()
        optimizer.step()
        return loss.detach()

    def run_step():
        return runner.run_step({key: values.clone() for key, values in batch.items()}, step=1, progress=0.5)

    torch.backends.cudnn.benchmark = False
    plain_seconds = measure_step_seconds(run_plain_step, device, 10 if on_gpu else 1)
    torch.backends.cudnn.benchmark = True  # as the `seld` command sets it
    seconds = measure_step_seconds(run_step, device, 20 if on_gpu else 1)
    return format_row(
        f"`{name}` step, batch {recipe.training.batch}",
        duration=f"{seconds * 1e3:.1f} ms",
        baseline=f"{plain_seconds * 1e3:.1f} ms",
        speedup=f"{plain_seconds / seconds:.1f}x",
        busy=f"{min(1, measure_kernel_seconds(run_step) / seconds):.0%}" if on_gpu else "",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="also write the table to this file")
    parser.add_argument("--only", nargs="+", choices=["tests", "demo", "steps"], default=["tests", "demo", "steps"])
    arguments, device, rows = parser.parse_args(), select_device(), []
    on_gpu = device.type == "cuda"
    if "tests" in arguments.only:
        rows.append(check_command("Device tests", ["-m", "pytest", *(GPU_TESTS if on_gpu else CPU_TESTS)], ROOT))
    if "demo" in arguments.only:
        rows += check_demo(on_gpu)
    if "steps" in arguments.only:
        for name in list_recipe_names() if on_gpu else ["mixer", "swift"]:
            try:
                rows.append(check_recipe(name, device))
            except Exception:
                traceback.print_exc()
                rows.append(format_row(f"`{name}` step", "FAILED"))
            print(rows[-1], file=sys.stderr)
    hardware = torch.cuda.get_device_name(device) if on_gpu else "No CUDA GPU (short form)"
    machine = f"{hardware}, {os.cpu_count()} CPU cores, Python {platform.python_version()}, torch {torch.__version__}"
    table = "\n".join([machine, "", HEADER, *rows, ""])
    print(table, end="")
    if arguments.output:
        arguments.output.write_text(table)
    return 1 if "FAILED" in table else 0


if __name__ == "__main__":
    sys.exit(main())
