"""The demo corpus: four classes of generated sound in small rooms, with optional video."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
from scipy import signal

from seld_data.events import Events
from seld_data.events.reading import read_labels
from seld_data.geometry import to_panorama_position
from seld_data.storage.protected_writer import ProtectedWriter
from seld_data.units import FRAME_HEIGHT, FRAME_WIDTH, LABEL_RATE, SAMPLE_RATE
from seld_pipeline.executor import Executor
from seld_pipeline.synth.config import SynthesisConfig
from seld_pipeline.synth.corpus import OUTPUT_KIND, get_scene_path, synthesize_corpus
from seld_pipeline.synth.sounds import SoundBank

CLASSES = ("voice", "bell", "hiss", "knocking")
_SCENE_SECONDS = 20
_CLIPS_PER_CLASS = 8  # in each split


def _generate_sound(class_name: str, rng: np.random.Generator) -> np.ndarray:
    time = np.arange(int(rng.uniform(1, 2.5) * SAMPLE_RATE)) / SAMPLE_RATE
    if class_name == "voice":
        pitch = rng.uniform(110, 240) * (1 + 0.06 * np.sin(2 * np.pi * rng.uniform(2, 5) * time))
        return signal.lfilter([0.2], [1, -0.8], signal.sawtooth(2 * np.pi * pitch.cumsum() / SAMPLE_RATE))
    if class_name == "bell":
        partials = rng.uniform(700, 1100) * np.array([[1], [2.02], [2.76], [4.1], [5.4]])
        return np.sin(2 * np.pi * partials * time).mean(0) * np.exp(-3 * (time % rng.uniform(0.5, 0.8)))
    noise = rng.standard_normal(len(time)) / 5
    if class_name == "hiss":
        return signal.sosfilt(signal.butter(4, rng.uniform(1500, 3000), "high", fs=SAMPLE_RATE, output="sos"), noise)
    filtered = signal.sosfilt(signal.butter(2, rng.uniform(600, 1200), fs=SAMPLE_RATE, output="sos"), noise)
    return filtered * np.exp(-40 * (time % rng.uniform(0.15, 0.25)))


def write_demo_sounds(directory: Path, seed: int) -> SoundBank:
    rng = np.random.default_rng(seed)
    files = {
        label: [f"{directory}/{seed}-{label}-{clip}.wav" for clip in range(_CLIPS_PER_CLASS)]
        for label in range(len(CLASSES))
    }
    for label, paths in files.items():
        for path in paths:
            soundfile.write(path, _generate_sound(CLASSES[label], rng) / 2, SAMPLE_RATE, "PCM_16")
    return SoundBank(CLASSES, files)


def _render_frames(voices: Events) -> Iterator[np.ndarray]:
    """One image per label frame. The person is matplotlib's sample photograph, which is in the public domain."""
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    person = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((52, 60))
    for frame in range(_SCENE_SECONDS * LABEL_RATE):
        image = Image.new("RGB", (FRAME_WIDTH, FRAME_HEIGHT), (70, 80, 150))
        for azimuth, elevation in voices.table[voices.frame == frame, 3:5]:
            column, row = to_panorama_position(azimuth, elevation)
            for wrap in (-1, 0, 1):
                image.paste(person, (round((column + wrap) * FRAME_WIDTH) - 26, round(row * FRAME_HEIGHT) - 30))
        yield np.asarray(image)


def write_demo(out: Path, video: bool = False, force: bool = False) -> int:
    """Write the missing files of the demo corpus, and return the count of new scenes. Splits share no room or sound."""
    scene_count, writer = 0, ProtectedWriter(OUTPUT_KIND, force, out)
    for fold, split, scenes, rooms in ((3, "train", 36, 6), (4, "test", 8, 2)):
        config = SynthesisConfig(
            scenes, _SCENE_SECONDS, rooms, overlap=2, moving=0.15, fold=fold, split=split, longest_decay=0.35, vary=0
        )
        with tempfile.TemporaryDirectory() as directory:
            scene_count += synthesize_corpus(write_demo_sounds(Path(directory), fold), out, config, Executor(), force)
        for labels in get_scene_path(out, config, "metadata", "any").parent.glob("*.csv") if video else ():
            from seld_pipeline.visual.video import write_video

            if not (path := get_scene_path(out, config, "video", labels.stem)).exists():
                events = read_labels(labels, CLASSES)
                with writer.write_file(path) as temporary_path:
                    write_video(
                        temporary_path, _render_frames(events[events.label == CLASSES.index("voice")]), LABEL_RATE
                    )
    return scene_count
