"""Divides the train split, as `seld_data.corpus` assigned it, into training and validation recordings."""

import logging
import zlib
from collections import defaultdict
from collections.abc import Collection

import numpy as np

from seld_data.cache import Cache
from seld_data.corpus.recordings import get_room_names
from seld_data.errors import SeldError, format_truncated_list
from seld_data.storage.tables import normalize_name
from seld_trainer.recipes.recipe import Recipe
from seld_trainer.runs.leaks import (
    TrainingHistory,
    find_duplicate_recordings,
    list_labeled_recordings,
    reject_audio_shared_by_splits,
)

log = logging.getLogger("seldkit")
_VALIDATION_FRACTION = 0.1  # the minimum, held out in whole rooms
_SYNTHETIC_FOLDS = ("1", "2")
_NO_VALIDATION = "`settings={'validation': 'none'}`"


def choose_train_and_validation(cache: Cache, recipe: Recipe, history: TrainingHistory) -> tuple[list[str], list[str]]:
    """The training and the validation recordings. The choice depends neither on the seed nor on the test split.

    Recordings in `history`, that of the initial weights, are not used for validation.
    """
    training = list_labeled_recordings(cache, "train")
    warn_missing_video(cache, recipe, training, "are left out of training")
    if recipe.inputs.visual and not (training := [name for name in training if cache.source(name, "video")]):
        sources = format_truncated_list(cache.sources)
        raise SeldError(f"{recipe.name} needs video, and no training recording in {sources} has any.")
    reject_audio_shared_by_splits(cache)
    if recipe.validation.mode == "none":
        return training, []
    if recipe.validation.mode == "test":
        return training, list_labeled_recordings(cache, "test")
    if recipe.validation.rooms:
        validation = _select_recordings_in_rooms(cache, training, recipe.validation.rooms)
    elif cache.split("val"):
        validation = list_labeled_recordings(cache, "val")
    else:
        validation = _choose_validation_groups(cache, training, {*history.find_training_recordings(cache, training)})
    if seen := history.find_training_recordings(cache, validation):
        raise SeldError(
            f"The starting weights were trained on {format_truncated_list(seen)}, so those cannot validate this run. "
            f"Hold out other rooms, or use {_NO_VALIDATION}."
        )
    training = sorted({*training} - {*validation})
    if duplicates := find_duplicate_recordings(cache, training, validation):
        log.warning(f"Copies of held-out recordings are not trained on: {format_truncated_list(duplicates)}.")
    if not (training := [recording for recording in training if recording not in duplicates]):
        raise SeldError(f"Validation would take every training recording. Add some, or use {_NO_VALIDATION}.")
    return training, validation


def choose_statistics_recordings(cache: Cache, recipe: Recipe) -> list[str]:
    """The recordings on which to compute input statistics: the train split or, failing that, unlabeled ones."""
    reject_audio_shared_by_splits(cache)
    unlabeled = [
        name for name, entry in cache.entries.items() if not entry.labels and entry.split not in ("test", "val")
    ]
    if not (recordings := cache.split("train") or unlabeled):
        raise SeldError(
            f"The weights have no input statistics, and {format_truncated_list(cache.sources)} has only held-out "
            "recordings to compute them on. Cache some training or unlabelled recordings too."
        )
    if any(cache.entries[name].labels for name in recordings) and not recipe.fine_tuning.estimate_statistics:
        raise SeldError(
            "The weights have no input statistics. With those of another corpus, such as "
            f"{format_truncated_list(cache.sources)}, they can miss most events in any audio that is unlike it. Use a "
            "cache of unlabelled recordings from the recorder and site that you will predict on. To score on this "
            'corpus, or if the weights were trained on it, use `settings={"estimate_statistics": True}`.'
        )
    return recordings


def _select_recordings_in_rooms(cache: Cache, training: list[str], room_names: list[str]) -> list[str]:
    """The recordings in the rooms that `validation_rooms` names. Each name must match exactly one room."""
    entries, validation = [cache.entries[recording] for recording in training], set()
    for name in map(str, room_names):
        room = normalize_name(name)
        matches = [entry for entry in entries if entry.room and room in map(normalize_name, entry.room_spellings)]
        if not matches:
            raise SeldError(f"validation_rooms: no training recording is in room {name}.")
        if len({entry.room_key for entry in matches}) > 1:
            choices = " or ".join(sorted({*get_room_names(matches).values()}))
            raise SeldError(f"validation_rooms: more than one fold or source has a room {name}. Write {choices}.")
        validation |= {entry.id for entry in matches}
    return sorted(validation)


def _select_validation_candidates(cache: Cache, training: list[str]) -> list[str]:
    """The recordings most like the test split: those without a fold if there are enough, else the highest fold."""
    by_fold = defaultdict(list)
    for recording in training:
        by_fold[cache.entries[recording].fold].append(recording)
    without_fold, highest_fold = by_fold[""], max(by_fold, key=lambda fold: (len(fold), fold))
    minimum_count = 2 if highest_fold in _SYNTHETIC_FOLDS else max(2, _VALIDATION_FRACTION * len(by_fold[highest_fold]))
    return without_fold if len(without_fold) >= minimum_count else by_fold[highest_fold]


def _choose_validation_groups(cache: Cache, training: list[str], already_trained: Collection[str]) -> list[str]:
    """Choose whole rooms, or whole sessions if there is one room. Avoid groups with `already_trained` recordings."""
    candidates = [cache.entries[recording] for recording in _select_validation_candidates(cache, training)]
    by_room = len({entry.room_key for entry in candidates if entry.room}) + any(not e.room for e in candidates) > 1
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for entry in candidates:
        groups[entry.room_key if by_room else entry.session_key].append(entry.id)
    unseen = {key: group for key, group in groups.items() if not any(name in already_trained for name in group)}

    def count_class_frames(recordings: list[str]) -> np.ndarray:
        return np.sum([np.bincount(cache.labels(r).label, minlength=len(cache.classes)) for r in recordings], 0)

    class_totals = count_class_frames(training)

    def get_sort_key(key: tuple[str, ...]) -> tuple[bool, bool, int, str]:
        """Large groups, and groups with most of a class's frames, sort last. Other groups sort by hash."""
        is_large = len(groups[key]) > len(candidates) / 3
        dominates_class = bool((2 * count_class_frames(groups[key]) > class_totals).any())
        return is_large, dominates_class, zlib.crc32(key[-1].encode()), groups[key][0]

    validation: list[str] = []
    for key in sorted(unseen or groups, key=get_sort_key):
        if len(validation) < _VALIDATION_FRACTION * len(candidates):
            validation += groups[key]
    return sorted(validation)


def warn_missing_video(cache: Cache, recipe: Recipe, recordings: list[str], consequence: str) -> None:
    """Log the recordings with no video, and those whose video ends over 0.5 s before their audio."""
    if not recipe.inputs.visual:
        return

    def get_duration(recording: str, name: str) -> float:
        return cache.rows(recording, name) / cache.get_variant(name).rate

    visual, audio = recipe.inputs.visual[0], recipe.get_audio_features(cache.format)[0]
    with_video = [name for name in recordings if cache.source(name, "video")]
    if missing := [recording for recording in recordings if not cache.source(recording, "video")]:
        names = format_truncated_list(missing)
        log.warning(f"Recordings that have no video {consequence}: {names}.")
    if short := [name for name in with_video if get_duration(name, visual) < get_duration(name, audio) - 0.5]:
        names = format_truncated_list(short)
        log.warning(f"Videos that end before their audio have their features padded with zeros: {names}.")
