"""Small corpora and command helpers for the tests."""

import os
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import soundfile
from click.testing import CliRunner

import seldkit
from seld_cli.main import seld as group
from seld_data.cache.arrays import open_array
from seld_data.geometry import to_vectors
from seld_pipeline.caching.maintenance import list_arrays

SELD = [sys.executable, "-m", "seld_cli"]
TINY = ["--steps", 2, "--set", "batch=2", "--set", "validations=1"]


def invoke_cli(*arguments, status=0):
    """Run `seld` in this process and assert its exit status. A SeldError propagates."""
    result = CliRunner().invoke(group, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def run_command(*arguments, **options):
    """Run `seld` in a subprocess."""
    return subprocess.run([*SELD, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options)


def make_noise(seconds, seed=0):
    return np.random.default_rng(seed).standard_normal((round(seconds * 24_000), 4)).astype(np.float32) / 20


def write_wav(path, samples, rate=24_000, subtype="PCM_16", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, subtype, **options)
    return path


def write_recording(root, name, seconds=3.0, seed=0, split=None, distance=True):
    """Write two consecutive plane waves of noise as FOA, their labels, and unrelated noise as MIC."""
    rng = np.random.default_rng(seed)
    directory = f"dev-{split or ('test' if name.startswith('fold4') else 'train')}-x"
    audio, rows, frames = make_noise(seconds, seed) / 100, [], int(seconds * 10)
    for first, last in ((0, frames // 2), (frames // 2, frames - 2)):
        label, azimuth, elevation = rng.integers(3), rng.integers(-179, 180), rng.integers(-50, 50)
        x, y, z = to_vectors(azimuth, elevation)
        audio[first * 2400 : last * 2400] += rng.standard_normal(((last - first) * 2400, 1)) / 20 * [1, y, z, x]
        position = [azimuth, elevation, 150] if distance else [azimuth, elevation]
        rows += [[frame, label, 1, *position] for frame in range(first, last)]
    write_wav(root / "foa_dev" / directory / f"{name}.wav", audio)
    write_wav(root / "mic_dev" / directory / f"{name}.wav", make_noise(seconds, seed + 10_000))
    (root / "metadata_dev" / directory).mkdir(parents=True, exist_ok=True)
    np.savetxt(root / "metadata_dev" / directory / f"{name}.csv", rows, "%d", ",")


NAMES = [f"fold3_room{room}_mix00{mix}" for room in (1, 2, 3) for mix in (1, 2)] + [
    "fold4_room8_mix001",
    "fold4_room9_mix001",
]


def write_corpus(root, seconds=3.0):
    for seed, name in enumerate(NAMES):
        write_recording(root, name, seconds + 0.37 * seed, seed)
    return root


def find_file(root, name, kind="foa"):
    return next(Path(root, f"{kind}_dev").rglob(f"{name}.*"))


def write_video_file(path, images, codec="libx264", rate=Fraction(30000, 1001)):
    import av  # slow to import, and needed by few tests

    path.parent.mkdir(parents=True, exist_ok=True)
    codec_options = (
        {"preset": "ultrafast", "bf": "2"} if codec == "libx264" else {"deadline": "realtime", "cpu-used": "8"}
    )
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, options=codec_options)
        for index, image in enumerate(images):
            if not index:
                stream.cctx.height, stream.cctx.width = image.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
    return path


def read_cache_contents(cache):
    """Map each array's relative path to its bytes."""
    layouts = {os.path.relpath(path, cache): open_array(path) for path in list_arrays(Path(cache))}
    return {name: layout.read(0, layout.shape[0]).tobytes() for name, layout in layouts.items()}


def create_empty_files(root, *files):
    """Create empty files for listing tests. `a/b` creates both a/b.wav and a/b.csv."""
    for file in files:
        for name in [file] if "." in Path(file).name else [f"{file}.wav", f"{file}.csv"]:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).touch()
    return root


def build_cache(sources, cache, **options):
    """Cache the features of the swift model in this process."""
    return seldkit.cache_features(sources, cache, **{"model": "swift", "workers": 0} | options)


def train_tiny_run(cache, out, model="swift", steps=1, settings=None, **options):
    """Train the smallest run that can be scored."""
    defaults = {"batch": 2, "validations": 1, "tune_thresholds": False, "threshold": 0.02}
    if model == "swift":
        defaults["options.width"] = 4
    return seldkit.train(model, cache, out=out, steps=steps, settings=defaults | (settings or {}), **options)


def format_array_name(positions):
    return " / ".join(" ".join(map(str, point)) for point in positions)
