"""Listing, checking and making corpora."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from seld_data.corpus.manifest import build_manifest_rows
from seld_data.corpus.recordings import Corpus, apply_metadata
from seld_data.corpus.sources import load_corpus
from seld_data.display import Table
from seld_data.errors import SeldError, format_count
from seld_data.metadata_settings import get_cleared_metadata, split_metadata_settings
from seld_data.microphones import get_channel_count
from seld_data.settings import Settings, validate_choice
from seld_data.storage.protected_writer import ProtectedWriter
from seld_data.storage.tables import format_csv
from seld_data.units import FORMATS
from seld_pipeline.synth.config import SynthesisConfig
from seldkit.arguments import Classes, StrPath, StrPaths, parse_class_list, to_optional_path, to_paths

if TYPE_CHECKING:
    from seld_pipeline.check.corpus import CheckReport
    from seld_pipeline.locate.corpus import LocalizationReport
    from seld_pipeline.synth.stereo import StereoReport


def _load_corpus_with_metadata(
    sources: StrPaths,
    format: str,
    settings: Settings | None,
    classes: Classes = None,
    folds: Mapping[str, str] | None = None,
) -> Corpus:
    """Load a corpus, and apply the source metadata in `settings` to all of its sources."""
    metadata, others = split_metadata_settings(settings or {})
    if others:
        raise SeldError(f"{', '.join(others)} is not source metadata, such as audio.order or labels.frame_ms.")
    format = validate_choice("format", format, FORMATS)
    corpus = load_corpus(to_paths(sources), format, classes=parse_class_list(classes), folds=folds)
    return apply_metadata(corpus, {recording.source: metadata for recording in corpus.recordings})


def write_manifest(
    sources: StrPaths,
    out: StrPath,
    *,
    format: str = "foa",
    classes: Classes = None,
    folds: Mapping[int, str] | Mapping[str, str] | None = None,
    settings: Settings | None = None,
    force: bool = False,
) -> Table:
    """List a corpus as a CSV table that can be edited and then used as a source.

    Args:
        sources: Corpus directories or manifests.
        out: The file to write.
        format: The format of audio whose path and metadata do not state one.
        classes: The class list, instead of the sources' lists.
        folds: The split of each fold, such as {1: "test", 2: "val"}, for corpora that are not split as STARSS is.
        settings: Metadata for all the sources, such as {"audio.order": "fuma"}.
        force: Replace an edited file.

    Returns:
        A table of each source's metadata.
    """
    from seld_pipeline.caching.metadata_inference import infer_metadata

    splits = {
        str(fold): validate_choice("A fold's split", to, ("train", "val", "test")) for fold, to in (folds or {}).items()
    }
    corpus = _load_corpus_with_metadata(sources, format, settings, classes, splits)
    if unknown := splits.keys() - {recording.fold for recording in corpus.recordings}:
        raise SeldError(f"No recording is in fold {', '.join(sorted(unknown))}.")
    inferred = infer_metadata(corpus, "foa")
    recordings = tuple(replace(r, metadata=r.metadata.fill_missing(inferred[r.source])) for r in corpus.recordings)
    corpus = replace(corpus, recordings=recordings)
    ProtectedWriter("manifest", force).write_text(Path(out), format_csv(build_manifest_rows(corpus, Path(out).parent)))
    return _build_metadata_table(corpus)


def _build_metadata_table(corpus: Corpus) -> Table:
    by_source = defaultdict(list)
    for recording in corpus.recordings:
        by_source[recording.source].append(recording)
    rows = [["source", "recordings", "formats", "FOA order", "array", "distance unit", "label frame"]]
    for source, recordings in by_source.items():
        columns = (
            [f"{count} {split}" for split, count in Counter(recording.split for recording in recordings).items()],
            [format for format in FORMATS if any(recording.get_path("audio", format) for recording in recordings)],
            [recording.metadata.order or "acn" for recording in recordings if recording.foa],
            [
                f"{get_channel_count(r.metadata.array)} microphones" if r.metadata.array else "STARSS's"
                for r in recordings
                if r.mic
            ],
            [recording.metadata.distance_unit for recording in recordings if recording.metadata.distance_unit],
            [f"{recording.metadata.frame_ms or 100:g} ms" for recording in recordings if recording.labels],
        )
        rows.append([source, *(", ".join(dict.fromkeys(values)) or "-" for values in columns)])
    origin = "STARSS's, assumed because no list was found" if corpus.classes_assumed else ", ".join(corpus.classes[:20])
    skipped = [f"Skipped: {note}" for note in corpus.notes]
    return Table(rows, [f"{format_count(len(corpus.classes), 'class')}: {origin}.", *skipped])


def check(sources: StrPaths, *, format: str = "foa", settings: Settings | None = None) -> "CheckReport":
    """Describe a corpus and look for faults, such as labels that disagree with the measured directions.

    Args:
        sources: Corpus directories or manifests. Every format in them is checked.
        format: The format of audio whose path and metadata do not state one.
        settings: Metadata for all the sources, such as {"audio.order": "fuma"}.

    Returns:
        An object with a description of the `splits`, and lists of `faults` and `notes`.
    """
    from seld_pipeline.check.corpus import check_corpus

    return check_corpus(to_paths(sources), validate_choice("format", format, FORMATS), settings)


def locate(
    sources: StrPaths, out: StrPath, *, format: str = "foa", settings: Settings | None = None, force: bool = False
) -> "LocalizationReport":
    """Measure the direction of events whose labels give only start, end and class, and write full labels.

    Args:
        sources: Corpus directories or manifests.
        out: The directory to write the labels to, with a manifest.csv that joins them to the audio.
        format: The format whose audio is measured.
        settings: Metadata for all the sources, such as {"audio.order": "fuma"}. `out` remembers it for this audio.
        force: Measure every event again. Corrected files are then kept as NAME.bak, and no longer used.

    Returns:
        The numbers of `files` and `events`, the `doubtful` events, and the `corrected` files that were kept.
    """
    from seld_pipeline.locate.corpus import locate_corpus

    stated = split_metadata_settings(settings or {})[0] | get_cleared_metadata(settings or {})
    return locate_corpus(_load_corpus_with_metadata(sources, format, settings), Path(out), format, force, stated=stated)


def cut_stereo(
    sources: StrPaths, out: StrPath, *, clips: int, seed: int = 0, settings: Settings | None = None, force: bool = False
) -> "StereoReport":
    """Cut a stereo corpus from an FOA one, as the DCASE 2025 task does: five-second clips at random rotations.

    Args:
        sources: Corpus directories or manifests with labelled FOA audio.
        out: The corpus directory to write.
        clips: The number of clips to draw.
        seed: The seed of the clips' start times and rotations.
        settings: Metadata for all the sources, such as {"audio.order": "fuma"}.
        force: Replace edited clips.

    Returns:
        The numbers `written`, and `skipped` because they would have clipped.
    """
    from seld_pipeline.synth import stereo

    return stereo.cut_stereo(_load_corpus_with_metadata(sources, "foa", settings), Path(out), clips, seed, force)


def synthesise(
    sounds: StrPath,
    out: StrPath,
    *,
    scenes: int = SynthesisConfig.scenes,
    seconds: float = SynthesisConfig.seconds,
    rooms: int = SynthesisConfig.rooms,
    overlap: int = SynthesisConfig.overlap,
    moving: float = SynthesisConfig.moving,
    snr: tuple[float, float] = SynthesisConfig.snr,
    vary: float | None = None,
    format: str | None = None,
    fold: int = SynthesisConfig.fold,
    split: str = SynthesisConfig.split,
    responses: StrPath | None = None,
    classes: Classes = None,
    seed: int = 0,
    workers: int | None = None,
    scheduler: str | None = None,
    force: bool = False,
) -> int:
    """Make labelled FOA and MIC scenes, and return the number of new scenes.

    Args:
        sounds: A directory with a subdirectory of dry sounds for each class.
        out: The corpus directory to write.
        scenes: The number of recordings.
        seconds: The duration of each recording.
        rooms: The number of simulated rooms.
        overlap: The maximum number of simultaneous sources.
        moving: The fraction of sources that move.
        snr: The range of signal-to-noise ratios, in dB.
        vary: The maximum change in a sound's pitch and speed, in semitones. With 0, sounds play singly and unchanged.
            The default is 5, or the value of the fold's existing scenes.
        format: "foa" or "mic", to write only that format.
        fold: The fold number in the file names.
        split: "train", "val" or "test". Folds of different splits in one directory may not share a sound.
        responses: A table or SOFA file of measured responses, instead of simulated rooms.
        classes: The class list, instead of the subdirectory names.
        seed: The seed of all random choices.
        workers: The number of local processes.
        scheduler: The address of a running Dask cluster.
        force: Replace edited files.
    """
    from seld_pipeline.executor import Executor
    from seld_pipeline.synth import corpus
    from seld_pipeline.synth.sounds import find_sounds

    plan = SynthesisConfig(
        scenes,
        seconds,
        rooms,
        overlap,
        moving,
        snr,
        fold,
        seed,
        to_optional_path(responses),
        split,
        vary=vary,
        format=format,
    )
    bank = find_sounds(Path(sounds), parse_class_list(classes))
    return corpus.synthesize_corpus(bank, Path(out), plan, Executor(workers, scheduler), force)


def demo(out: StrPath = "data/demo", *, video: bool = False, force: bool = False) -> int:
    """Generate the small demo corpus, and return the number of new scenes.

    Args:
        out: The corpus directory to write.
        video: Also write 360-degree video.
        force: Replace edited files.
    """
    from seld_pipeline.synth.demo import write_demo

    return write_demo(Path(out), video, force)
