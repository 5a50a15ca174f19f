"""Finds, loads and varies the dry sounds of scenes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import soxr

from seld_data.corpus.classes import STARSS_CLASSES, normalize_class_name, read_directory_classes, validate_class_names
from seld_data.corpus.dry_sounds import SKETCH_SECONDS
from seld_data.corpus.source_files import AUDIO_SUFFIXES
from seld_data.errors import SeldError, format_count, format_truncated_list
from seld_data.storage.files import get_file_stamp
from seld_data.units import SAMPLE_RATE
from seld_pipeline.audio.containers import open_reader

_MAX_SECONDS = 30  # read from each file
_LOSSY_SUBTYPES = ("VORBIS", "OPUS", "MPEG_LAYER_III")
_CACHED_SOUND_COUNT = 256  # in each process; a sound takes at most 2.9 MB
_FULL_VARIATION_FILES = 20  # a class with more files gets less pitch variation
_SEQUENCE_PROBABILITY = 0.5  # that a varied event is a sequence of sounds
_SEQUENCE_SECONDS = 1, 5


@dataclass(frozen=True)
class SoundBank:
    classes: tuple[str, ...]
    files: dict[int, list[str]]  # by class index


def load_sound(path: str, channels: int = 1) -> np.ndarray:
    """(sample, channel) at 24 kHz. With `channels` of 1, the file's channels are averaged."""
    with open_reader(path) as reader:
        rate, empty = reader.rate, np.zeros((0, reader.channels), np.float32)
        samples = np.concatenate([empty, *reader.read("float32", _MAX_SECONDS * rate)])
    if channels > 1 and samples.shape[1] != channels:
        raise SeldError(f"{path} has {format_count(samples.shape[1], 'channel')}, and a response needs {channels}.")
    samples = samples if samples.shape[1] == channels else samples.mean(1, keepdims=True)
    if not samples.any() or not np.isfinite(samples).all():
        raise SeldError(f"{path} is silent or contains NaN. Remove it.")
    return samples if rate == SAMPLE_RATE else soxr.resample(samples, rate, SAMPLE_RATE)


def read_sound_start(path: str) -> np.ndarray:
    """The first `SKETCH_SECONDS`, as 1-D samples at 24 kHz. Raises SeldError if `load_sound` would.

    Lossy audio is slow to decode and has no NaN, so the rest is read only if the start is silent.
    """
    with open_reader(path) as reader:
        if reader.subtype in _LOSSY_SUBTYPES:
            chunks = reader.read("float32", round(SKETCH_SECONDS * reader.rate))
            if (start := np.concatenate([np.zeros(0, np.float32), *(chunk.mean(1) for chunk in chunks)])).any():
                return start if reader.rate == SAMPLE_RATE else soxr.resample(start, reader.rate, SAMPLE_RATE)
    return load_sound(path)[: round(SKETCH_SECONDS * SAMPLE_RATE), 0]


@lru_cache(_CACHED_SOUND_COUNT)
def _load_cached_sound(path: str, _stamp: tuple[int, ...]) -> np.ndarray:
    return load_sound(path)[:, 0]


def sample_dry_sound(rng: np.random.Generator, files: Sequence[str], max_semitones: float) -> np.ndarray:
    """Draw the dry samples of one event from the `files` of its class.

    With `max_semitones` above 0, the sound is resampled to shift its pitch, and some events are sequences of sounds,
    as footsteps and knocks usually are.
    """

    def load_random_sound() -> np.ndarray:
        path = files[int(rng.integers(len(files)))]
        return _load_cached_sound(path, tuple(get_file_stamp(path)))

    dry = load_random_sound()
    if not max_semitones:
        return dry
    if rng.random() < _SEQUENCE_PROBABILITY:
        parts, target_samples = [_trim_and_normalize(dry)], rng.uniform(*_SEQUENCE_SECONDS) * SAMPLE_RATE
        while sum(map(len, parts)) < target_samples:
            parts += [
                np.zeros(int(rng.exponential(0.05) * SAMPLE_RATE), np.float32),
                _trim_and_normalize(load_random_sound()),
            ]
        dry = np.concatenate(parts)
    semitones = rng.uniform(-max_semitones, max_semitones) * min(1, _FULL_VARIATION_FILES / len(files)) ** 0.5
    rate = round(SAMPLE_RATE * 2 ** (semitones / 12), -2)  # in steps of about 7 cents, soxr is twice as fast
    return soxr.resample(np.pad(dry, (0, 2)), rate, SAMPLE_RATE, "MQ")


def _trim_and_normalize(dry: np.ndarray) -> np.ndarray:
    """Remove leading and trailing silence, and scale to unit power."""
    audible = np.flatnonzero(np.abs(dry) > 0.03 * np.abs(dry).max())
    dry = dry[audible[0] : audible[-1] + 1]
    return dry / np.sqrt(np.square(dry).mean())


def find_sounds(directory: Path, classes: Sequence[str] | None = None) -> SoundBank:
    """`directory` has one subdirectory per class, named as the class with an optional index: `door` or `07_door`."""
    if not directory.is_dir():
        raise SeldError(f"There is no directory {directory}.")
    files = {
        child.name: sorted(str(f.absolute()) for f in child.rglob("[!.]*") if f.suffix.lower() in AUDIO_SUFFIXES)
        for child in sorted(directory.glob("[!._]*"))
    }
    files = {name: paths for name, paths in files.items() if paths}
    if not files:
        raise SeldError(f"{directory} has no sounds in subdirectories. Put each class in a directory of its name.")
    parts = {name: re.fullmatch(r"(?:(\d+)(?:[-_ ]+|$))?(.*)", name, re.DOTALL).groups() for name in files}  # type: ignore[union-attr]
    titles = {name: title.replace("_", " ") or f"class {number}" for name, (number, title) in parts.items()}
    numbers = {name: int(number) for name, (number, _) in parts.items() if number}
    classes = classes or read_directory_classes(directory)
    if classes is None:
        starss_count = sum(normalize_class_name(title) in STARSS_CLASSES for title in titles.values())
        is_starss_numbering = sorted(numbers.values()) == list(range(len(files))) == list(range(len(STARSS_CLASSES)))
        custom_classes = [titles[name] for name in sorted(files, key=lambda name: numbers.get(name, 0))]
        classes = (
            STARSS_CLASSES
            if starss_count == len(files) or (is_starss_numbering and starss_count)
            else validate_class_names(custom_classes, directory)
        )
    class_indices = {normalize_class_name(name): index for index, name in enumerate(classes)}
    by_class: dict[int, list[str]] = {}
    for name, paths in files.items():
        index = class_indices.get(normalize_class_name(titles[name]), numbers.get(name, len(classes)))
        if index >= len(classes):
            expected = format_truncated_list(classes, 15)
            raise SeldError(f"{directory / name} is not named after one of the classes ({expected}). Rename it.")
        by_class.setdefault(index, []).extend(paths)
    return SoundBank(tuple(classes), by_class)
