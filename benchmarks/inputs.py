"""The corpora that the benchmarks run on, all derived from one of two hours."""

import itertools
import os
from pathlib import Path

import soundfile

from seld_data.corpus.sources import load_corpus
from seld_pipeline.executor import Executor
from seld_pipeline.synth.corpus import SynthesisConfig, synthesize_corpus
from seld_pipeline.synth.demo import write_demo_sounds


def generate_corpus(out: Path) -> Path:
    """90 minutes to train on and 30 to test."""
    (out.parent / "sounds").mkdir()
    for fold, split, scenes in ((3, "train", 90), (4, "test", 30)):
        synthesize_corpus(
            write_demo_sounds(out.parent / "sounds", fold),
            out,
            SynthesisConfig(scenes, rooms=8, fold=fold, split=split),
            Executor(),
        )
    return out


def link_recordings(corpus: Path, out: Path, copies: int = 1, limit: int | None = None) -> Path:
    """The first recordings, or all of them several times under new names."""
    for recording, copy in itertools.product(load_corpus([corpus]).recordings[:limit], range(copies)):
        for kind in ("foa", "mic", "labels"):
            (out / kind).mkdir(parents=True, exist_ok=True)
            source = Path(getattr(recording, kind))
            os.symlink(source, out / kind / f"{recording.id}_{copy}{source.suffix}")
    return out


def write_long_file(corpus: Path, out: Path) -> Path:
    out.mkdir()
    with soundfile.SoundFile(out / "long.wav", "w", 24_000, 4, "PCM_16") as file:
        for recording in load_corpus([corpus]).recordings:
            file.write(soundfile.read(recording.foa, dtype="int16")[0])
    return out


def write_short_clip(corpus: Path, path: Path) -> Path:
    soundfile.write(path, *soundfile.read(load_corpus([corpus]).recordings[0].foa, 15 * 24_000))
    return path


def warm_page_cache(corpus: Path) -> Path:
    """Read the audio into the page cache, so that disk time affects no measurement."""
    for path in {path.resolve() for path in corpus.rglob("*.wav")}:
        path.read_bytes()
    return corpus
