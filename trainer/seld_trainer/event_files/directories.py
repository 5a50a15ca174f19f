"""Scores a directory of DCASE prediction files against a directory of labels or a manifest."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from seld_data.corpus.classes import (
    CLASSES_FILE,
    STARSS_CLASSES,
    find_class_lists,
    find_parent_class_lists,
    map_class_indices,
    match_predicted_classes,
    read_predicted_classes,
    resolve_consistent_classes,
)
from seld_data.corpus.recordings import strip_clip_suffix
from seld_data.corpus.source_files import DiscoveredFile
from seld_data.errors import SeldError, format_truncated_list
from seld_data.events import Events
from seld_data.events.reading import read_predictions
from seld_trainer.event_files.files import find_event_files, read_event_files, read_provenances, resolve_reader_metadata
from seld_trainer.event_files.frame_lengths import validate_frame_length
from seld_trainer.event_files.references import LabelReader, ReferenceSet, is_auxiliary_table, list_references
from seld_trainer.scoring.scores import Scores, has_distances

Subset = tuple[frozenset[str], str]  # see `Reference.subset`


def score_directories(
    references: Path | str,
    predictions: Path | str,
    year: str = "",
    classes: Sequence[str] | None = None,
    ref_columns: str = "",
    pred_columns: str = "",
    *,
    ref_frame_ms: float | None = None,
    pred_frame_ms: float | None = None,
    count_label_frames: Callable[[str], int] | None = None,
    only_recording: str = "",
    split: str = "test",
) -> Scores:
    """Score every recording of the folds that have predictions. Each needs a label file and a prediction file.

    `count_label_frames` takes an audio path. `only_recording` is scored without the rest of its fold. `year` is
    `metrics` of `seldkit.score`, which documents the other arguments.
    """
    references, predictions = Path(references), Path(predictions)
    predicted = find_event_files(predictions)
    reference_set = list_references(references, predicted)
    labeled_keys = {key for key, reference in reference_set.recordings.items() if reference.labels}
    if not labeled_keys:
        raise SeldError(f"There are no label files in {references} to score {predictions} against.")
    if only_recording and only_recording.casefold() not in labeled_keys & predicted.keys():
        raise SeldError(f"{only_recording} needs a label file in {references} and a prediction file in {predictions}.")
    if only_recording:
        keys, notes = [only_recording.casefold()], list[str]()
    else:
        keys, notes = _select_recordings_to_score(reference_set, predicted, predictions, split)
    recordings, paths = [reference_set.recordings[key] for key in keys], [predicted[key].path for key in keys]

    predicted_classes: Sequence[str] = read_predicted_classes(predictions) or ()
    declared_classes = classes or _find_reference_classes(reference_set, predicted_classes)
    classes = declared_classes or STARSS_CLASSES
    predicted_classes = predicted_classes or classes
    indices, class_notes = match_predicted_classes(predicted_classes, classes, predictions, references)
    reader = LabelReader(recordings, reference_set.path, classes, {"columns": ref_columns, "frame_ms": ref_frame_ms})
    arguments = {"columns": pred_columns, "frame_ms": pred_frame_ms}
    pred_metadata = resolve_reader_metadata(paths, arguments, [recording.labels for recording in recordings])
    stereo = year == "2025" if year else reader.is_stereo()
    read = partial(read_predictions, classes=predicted_classes, stereo=stereo)
    system = read_event_files(zip(paths, pred_metadata, strict=True), read)
    if predicted_classes != classes:
        system = [events.map_classes(indices) for events in system]
    labels = reader.read_events(stereo)
    year = year or (_infer_stereo_metrics_year(labels, system, references) if stereo else "2023")

    names, lengths = [recording.name for recording in recordings], {}
    for recording, reference, prediction in zip(recordings, labels, system, strict=True):
        if count_label_frames and recording.audio and prediction.end > reference.end:
            with suppress(SeldError):  # scoring does not need the audio, so a corrupt file only has no length
                lengths[recording.name] = count_label_frames(recording.audio)
    fits_audio = bool(lengths) and all(e.end <= lengths.get(n, e.end) + 1 for n, e in zip(names, system, strict=True))
    if not fits_audio and not any("frame_ms" in metadata for metadata in pred_metadata):
        validate_frame_length(system, labels, len(classes), predictions, "pred_frame_ms")
    if not any("frame_ms" in metadata for metadata in reader.metadata):
        validate_frame_length(labels, system, len(classes), references, "ref_frame_ms")
    return Scores(
        dict(zip(names, labels, strict=True)),
        dict(zip(names, system, strict=True)),
        classes,
        {recording.name: recording.room for recording in recordings},
        year,
        lengths,
        chosen_on_test=any(origin.chosen_on_test for origin in read_provenances(paths).values()),
        groups={name: strip_clip_suffix(name) for name in names},
        classes_assumed=not declared_classes,
        notes=notes + class_notes,
    )


def _find_reference_classes(references: ReferenceSet, predicted_classes: Sequence[str]) -> Sequence[str]:
    """Return the labels' class list, or else `predicted_classes`, unless those conflict with STARSS's indices."""
    lists = references.class_lists
    if lists is None:
        lists = find_class_lists(references.path) or find_parent_class_lists(references.path)
    if declared_classes := resolve_consistent_classes(lists):
        return declared_classes
    # With a shorter list, STARSS's labels are rejected as out of range.
    if len(predicted_classes) >= len(STARSS_CLASSES):
        for starss_index, index in enumerate(map_class_indices(STARSS_CLASSES, predicted_classes)):
            if index not in (-1, starss_index):
                raise SeldError(
                    f"{references.path} has no class list, and {STARSS_CLASSES[starss_index]} is class {index} in the "
                    f"predictions but {starss_index} in STARSS. Give the labels' classes in a {CLASSES_FILE} beside "
                    "them, or with `classes=...`."
                )
    return predicted_classes


def _infer_stereo_metrics_year(labels: Sequence[Events], system: Sequence[Events], references: Path) -> str:
    """The default metrics for labels without elevation: 2025 if both sides have distances, and otherwise 2023."""
    truth, predicted = (Events(np.concatenate([events.table for events in side])) for side in (labels, system))
    has_2025_header = any(events.onscreen is not None for events in labels)
    if truth.elevation.any() or (predicted.elevation.any() and not has_2025_header):
        raise SeldError(
            f"Labels in {references} lack elevation, but other files that are being scored have it. "
            "Rename or add the column or, to score only azimuths as for stereo, use `metrics=2025`."
        )
    lacks_distances = not has_distances(labels) or (len(predicted) and not np.nan_to_num(predicted.distance).any())
    return "2023" if lacks_distances else "2025"


def _select_subsets_of_split(subsets: set[Subset], split: str, predictions: Path) -> tuple[set[Subset], list[str]]:
    """Return the subsets to score, and any note. Of several splits, only `split` is scored."""
    is_starss = {fold for _, fold in subsets} <= {"", "1", "2", "3", "4"}
    splits = {subset: subset[0] or {"test" if is_starss and subset[1] == "4" else "train"} for subset in subsets}
    if split == "test" and set.intersection(*map(set, splits.values())):
        return subsets, []
    names = " and ".join(sorted(set().union(*splits.values())))
    if not (selected := {subset for subset in subsets if split in splits[subset]}):
        raise SeldError(
            f"{predictions} has {names} recordings, and none of the {split} split. Choose one with `split=...`."
        )
    note = f"{predictions} has {names} recordings; only the {split} split is scored."
    return selected, [note] if selected != subsets else []


def _select_recordings_to_score(
    references: ReferenceSet, predicted: Mapping[str, DiscoveredFile], predictions: Path, split: str
) -> tuple[list[str], list[str]]:
    """Return the keys of the recordings in the folds that have predictions, and a note on unscored predictions."""
    recordings = references.recordings
    unlabeled = {key: file for key, file in predicted.items() if key not in recordings or not recordings[key].labels}
    subsets = {recordings[key].subset for key in predicted if key not in unlabeled}
    if not subsets:
        raise SeldError(
            f"{references.path} has no labels for any file in {predictions}, such as "
            f"{format_truncated_list(unlabeled, 1)}. Files are paired by name."
        )
    subsets, notes = _select_subsets_of_split(subsets, split, predictions)
    selected = {key: reference for key, reference in recordings.items() if reference.subset in subsets}
    keys = sorted(key for key, reference in selected.items() if reference.labels)
    keys = [key for key in keys if key in predicted or not is_auxiliary_table(Path(selected[key].labels))]
    if missing := [selected[key].name for key in keys if key not in predicted]:
        raise SeldError(
            f"{predictions} has no prediction file for {format_truncated_list(missing)}, of the fold being scored. "
            "Add them; an empty file means that nothing was detected."
        )
    folds = {fold for _, fold in subsets}
    missing = [reference.name for reference in selected.values() if reference.audio and not reference.labels]
    extra = [f.name for key, f in unlabeled.items() if key not in recordings and f.parse_number_after("fold") in folds]
    # Labels for only a minority of the predictions indicate a deliberate selection, not missing files.
    if missing := missing or (extra if len(extra) <= len(keys) else []):
        raise SeldError(
            f"{references.path} has no label file for {format_truncated_list(missing)}, of the fold being scored. "
            "Restore them (an empty file means no events), or remove these recordings and their predictions."
        )
    note = (
        f"{len(unlabeled)} of {len(predicted)} prediction files have no labels in {references.path} and are not "
        f"scored: {format_truncated_list((file.name for file in unlabeled.values()), 3)}."
    )
    return keys, [*notes, note] if unlabeled else notes
