"""Detection with the pretrained tagger, which needs no corpus and no training."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from seld_data.corpus.classes import normalize_class_name, validate_class_names
from seld_data.corpus.metadata import read_directory_metadata
from seld_data.corpus.prediction_inputs import find_format_evidence
from seld_data.corpus.source_files import find_files
from seld_data.errors import SeldError
from seld_data.metadata_settings import split_metadata_settings
from seld_data.microphones import describe_direction_ambiguity
from seld_data.settings import Settings, validate_choice
from seld_data.spectrograms import TimeRange
from seld_data.tagger.weights import find_tagger_weights
from seld_data.units import FORMATS, SAMPLE_RATE
from seld_pipeline.audio.containers import open_reader
from seld_pipeline.audio.extract import extract
from seld_pipeline.synth.sounds import find_sounds, load_sound
from seld_trainer.runs.results import build_model_provenance
from seldkit.arguments import StrPath, StrPaths, to_optional_path, to_paths
from seldkit.batch_prediction import PredictionWriter
from seldkit.class_selection import ClassSelection, resolve_tagger_classes
from seldkit.saving import write_saved_model

if TYPE_CHECKING:
    from seld_trainer.models.seld_model import SeldModel

log = logging.getLogger("seldkit")
_MAX_EXAMPLE_CLIPS = 1_000  # fitting takes cubic time in their number


def load_pretrained_model(
    classes: ClassSelection | None = None,
    examples: StrPath | None = None,
    *,
    format: str | None = None,
    array: StrPath | None = None,
    tagger_weights: StrPath | None = None,
) -> "SeldModel":
    """Return the model of `detect`, which names and locates sounds without training. Use it with `Predictor`.

    Args:
        classes: "audioset", "starss", AudioSet names (a list, separated by commas, or a file with one on each line),
            or a dict or .toml file that maps each custom class to AudioSet names. The default is "audioset", or with
            `examples`, only their classes.
        examples: A directory with one subdirectory of audio clips for each further class.
        format: "foa", "mic" or "stereo". The default is "foa", or "mic" with `array`.
        array: A table of microphone positions, as for the setting `audio.array`. Without it, "mic" is STARSS's array.
        tagger_weights: The file mn10_as_mAP_471.pt. By default it is downloaded once.
    """
    microphone = validate_choice("format", format or ("mic" if array else "foa"), FORMATS)
    if array:
        if microphone != "mic":
            raise SeldError(f"An array describes the microphones of mic audio, and the format is {microphone}.")
        microphone = split_metadata_settings({"audio.array": os.fspath(array)})[0]["array"]
    if classes is None and examples is None:
        classes = "audioset"
    tagger_classes = {} if classes is None else resolve_tagger_classes(classes)
    example_files = {} if examples is None else _find_example_files(Path(examples))
    if tagger_classes:  # `find_sounds` completes a subset of STARSS's classes with empty ones
        example_files = {name: paths for name, paths in example_files.items() if paths}
    # An example class that has the name of a selected class adds to that class.
    keys = list(dict.fromkeys(map(normalize_class_name, [*tagger_classes, *example_files])))
    names = {normalize_class_name(name): name for name in [*example_files, *tagger_classes]}
    class_names = list(validate_class_names([names[key] for key in keys], examples))
    clips = (
        (keys.index(normalize_class_name(name)), _compute_example_spectrogram(path))
        for name, paths in example_files.items()
        for path in paths
    )
    weights = find_tagger_weights(to_optional_path(tagger_weights))
    from seld_trainer.models.pretrained import build_pretrained_model  # imports torch, so mistakes are reported first

    return build_pretrained_model(weights, microphone, class_names, list(tagger_classes.values()), clips)


def detect(
    audio: StrPaths,
    out: StrPath,
    *,
    classes: ClassSelection | None = None,
    examples: StrPath | None = None,
    format: str | None = None,
    video: StrPath | None = None,
    picture: bool = False,
    picture_range: TimeRange | None = None,
    overlay: bool = False,
    settings: Settings | None = None,
    tagger_weights: StrPath | None = None,
    save: StrPath | None = None,
    force: bool = False,
    device: str = "auto",
) -> list[Path]:
    """Name and locate the events in audio files without training, and write the same files as `predict`.

    Args:
        audio: Files, or directories of them.
        out: The output directory.
        classes: As for `load_pretrained_model`.
        examples: As for `load_pretrained_model`.
        format: "foa", "mic" or "stereo". The default is what the files' metadata or names state, or else "stereo" for
            two channels and "foa" for more.
        video: The 360-degree video of one recording, or a directory of videos, for `overlay`.
        picture: Also plot each recording's spectrogram and events, as NAME.png.
        picture_range: As for `predict`.
        overlay: Also draw the events over each video, as NAME.overlay.mp4.
        settings: The threshold, as in {"threshold": 0.6}, and input metadata such as {"audio.order": "fuma"}.
        tagger_weights: The file mn10_as_mAP_471.pt. By default it is downloaded once.
        save: Also write the model to this directory, as `seldkit.save` does for a run.
        force: As for `predict`.
        device: As for `Predictor`.

    Returns:
        The files written.
    """
    metadata, _ = split_metadata_settings(settings or {})
    format, array = _infer_microphone(_list_audio_files(to_paths(audio)), format, metadata)
    model = load_pretrained_model(classes, examples, format=format, array=array, tagger_weights=tagger_weights)
    from seldkit.prediction import Predictor

    if ambiguity := describe_direction_ambiguity(model.config.microphone):
        log.info(ambiguity)
    predictor = Predictor(model, settings=settings, device=device)
    if save:  # the predictor's copy has the threshold of `settings`
        write_saved_model(predictor.ensemble.models[0], None, Path(save), onnx=False, force=force)
    predictor.format_advice = '`format="{}"`'
    provenance = build_model_provenance(model, predictor.settings)
    writer = PredictionWriter(predictor, Path(out), provenance, picture, picture_range, overlay, force)
    return writer.write_predictions(audio, video, "the detector")


def _list_audio_files(paths: Sequence[Path]) -> list[Path]:
    files = []
    for path in paths:
        if not path.exists():
            raise SeldError(f"There is no file or directory {path}.")
        files += [Path(file.path) for file in find_files(path, "audio")] if path.is_dir() else [path]
    if not files:
        raise SeldError(f"There is no audio in {', '.join(map(str, paths))}.")
    return files


def _infer_microphone(files: Sequence[Path], format: str | None, metadata: Settings) -> tuple[str, str | None]:
    """Return the format, and the array's positions if they are stated. Of several formats, FOA has priority."""
    by_format: dict[str, Settings] = {}
    for file in files:
        declared = read_directory_metadata(file.parent) | metadata
        file_format = format or _infer_file_format(file, declared)
        by_format.setdefault(validate_choice("format", file_format, FORMATS), declared)
    format = next(name for name in FORMATS if name in by_format)
    array = by_format[format].get("array") if format == "mic" else None
    return format, None if array in FORMATS else array


def _infer_file_format(file: Path, declared: Settings) -> str:
    """`Predictor` refuses audio whose channels contradict the default of FOA."""
    if array := declared.get("array"):
        return array if array in FORMATS else "mic"
    try:
        with open_reader(os.path.abspath(file)) as reader:
            channel_count = len(declared["channels"].split(",")) if "channels" in declared else reader.channels
    except SeldError:  # prediction reports it, after it has written the results of the other files
        return FORMATS[-1]
    return "stereo" if channel_count == 2 else next(iter(find_format_evidence(file)), "foa")


def _find_example_files(directory: Path) -> dict[str, list[str]]:
    bank = find_sounds(directory)
    if (clip_count := sum(map(len, bank.files.values()))) > _MAX_EXAMPLE_CLIPS:
        raise SeldError(
            f"{directory} has {clip_count:,} clips, and the limit is {_MAX_EXAMPLE_CLIPS:,}. Keep a few of each class, "
            "or make scenes of them with `seldkit.synthesise` and train on those."
        )
    return {name: bank.files.get(index, []) for index, name in enumerate(bank.classes)}


def _compute_example_spectrogram(path: str) -> np.ndarray:
    """Return the (frame, band) power of a clip: the first covariance channel of it and a silent right channel."""
    samples = np.pad(load_sound(path), ((0, SAMPLE_RATE // 10), (0, 1)))
    return extract(samples, ["covariance"], sample_rate=SAMPLE_RATE, format="stereo")["covariance"][:, 0]
