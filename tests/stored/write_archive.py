"""Write the archive of stored data for one release. Run it with that release first on PYTHONPATH:

    python tests/stored/write_archive.py ARCHIVE.tar.xz YOLOX_WEIGHTS.safetensors

It works in /tmp/project, which must not exist. The audio and the weights are periodic, so that full-size networks
and their caches compress to a few kilobytes each.
"""

import json
import shlex
import shutil
import signal
import sys
import tarfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import av
import numpy as np
import soundfile
import torch

from seld_cli.main import seld
from seld_data.errors import SeldError

PROJECT = Path("/tmp/project")
RECORDINGS = ["fold3_room1_mix001", "fold3_room2_mix001", "fold3_room3_mix001", "fold4_room8_mix001"]
WEIGHT_PERIOD = 61  # a prime, so that no two adjacent rows of a weight matrix are equal
SMALL = "--steps 2 --set batch=2 --set validations=1 --set threshold=0.02 --set tune_thresholds=false"
SWEEP = """
seeds = [0, 1]
models = ["swift"]
corpora.small = "m.csv"
store = "hdf5"
set = { steps = 2, batch = 2, validations = 1, threshold = 0.02, tune_thresholds = false, options.width = 4 }
systems.turned = { ensemble = ["swift"], set.rotations = 2 }
"""
save_checkpoint, run_backward = torch.save, torch.Tensor.backward


def run_command(line):
    print("seld", line, flush=True)
    assert not seld(shlex.split(line), standalone_mode=False)


def write_recording(name, seed):
    """Two seconds of FOA with two consecutive plane waves, their labels, and a grey video."""
    rng, split = np.random.default_rng(seed), "dev-test-x" if name.startswith("fold4") else "dev-train-x"
    segments, rows = [], []
    for second in range(2):
        class_index, azimuth, elevation = rng.integers(3), rng.integers(-179, 180), rng.integers(-50, 50)
        phi, theta = np.radians([azimuth, elevation])
        gains = [1, np.sin(phi) * np.cos(theta), np.sin(theta), np.cos(phi) * np.cos(theta)]
        segments += [rng.standard_normal((480, 1)) / 20 * gains + rng.standard_normal((480, 4)) / 2000] * 50
        rows += [[10 * second + frame, class_index, 1, azimuth, elevation, 150] for frame in range(10)]
    for kind in ("foa", "metadata", "video"):
        Path(f"corpus/{kind}_dev/{split}").mkdir(parents=True, exist_ok=True)
    soundfile.write(f"corpus/foa_dev/{split}/{name}.wav", np.concatenate(segments), 24_000, "PCM_16")
    np.savetxt(f"corpus/metadata_dev/{split}/{name}.csv", rows, "%d", ",")
    with av.open(f"corpus/video_dev/{split}/{name}.mp4", "w") as container:
        stream = container.add_stream("libx264", 10, width=360, height=180)
        for _ in range(20):
            image = np.full((180, 360, 3), 100 + seed, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())


def make_periodic(value):
    """Repeat the first values of each large floating-point tensor, in place."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            make_periodic(item)
    elif torch.is_tensor(value) and value.is_floating_point() and value.numel() > WEIGHT_PERIOD:
        value.data.copy_(value.detach().flatten()[torch.arange(value.numel()) % WEIGHT_PERIOD].view(value.shape))


def save_periodic(content, file):
    make_periodic(content)
    save_checkpoint(content, file)


def interrupt_backward(*arguments, **options):
    signal.raise_signal(signal.SIGTERM)
    run_backward(*arguments, **options)


def train_and_score(name, model, options, cache="cache"):
    run_command(f"train --model {model} --cache {cache} --out {name} {SMALL} {options}")
    run_command(f"score --run {name}" + (" --report" if name == "mixer" else ""))


def write_project(detector_weights):
    for seed, name in enumerate(RECORDINGS):
        write_recording(name, seed)
    Path("corpus/classes.txt").write_text("bell\nknock\nspeech\n")
    Path("s.toml").write_text(SWEEP)
    run_command("manifest corpus -o m.csv")
    run_command("features m.csv --cache cache --model mixer --workers 1")
    train_and_score("mixer", "mixer", "--set hop=0 --set clip=80")
    train_and_score("seldnet", "seldnet-attn", "--set clip=80")
    train_and_score("conformer", "conformer", "--set clip=80 --set hop=0 --set options.layers=1 --set options.width=32")
    for model, options in (("seldnet", "--set clip=80"), ("swift", "--set options.width=4")):
        with patch("torch.Tensor.backward", interrupt_backward), suppress(SeldError):
            run_command(f"train --model {model} --cache cache --out interrupted-{model} {SMALL} --steps 3 {options}")
        assert Path(f"interrupted-{model}/last.pt").is_file()
    for model, options in (("swift-av", "--set options.width=4"), ("av-dsc", "--set clip=64 --set hop=0")):
        weights = f"--detector-weights {detector_weights} --set video.fps=5"
        run_command(f"features m.csv --cache video --model {model} {weights} --workers 1")
        train_and_score(model, model, options, "video")
    run_command("sweep s.toml")
    if json.loads(Path("mixer/run.json").read_text())["version"] == 1:
        run_command("features m.csv --cache both --model swift --workers 1")
        run_command("features m.csv --cache both --model swift --set audio.order=fuma --workers 1")
        train_and_score("fuma", "swift", "--set hop=0 --set options.width=4", "both")
    else:
        train_and_score("einv2", "einv2", "--set clip=80 --set options.width=8")
        run_command("predict --run mixer corpus/foa_dev/dev-test-x -o predicted")
        run_command("export mixer/predictions -o exported --form 2023")
        run_command("locate corpus -o located")


def anonymize_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    archive_path = Path(sys.argv[1]).resolve()
    PROJECT.mkdir()
    shutil.copy(sys.argv[2], PROJECT / "yolox.safetensors")
    with chdir(PROJECT), patch("torch.save", save_periodic):
        write_project(PROJECT / "yolox.safetensors")
    (PROJECT / "yolox.safetensors").unlink()
    with tarfile.open(archive_path, "w:xz", preset=9) as archive:
        archive.add(PROJECT, ".", filter=anonymize_owner)
    shutil.rmtree(PROJECT)
