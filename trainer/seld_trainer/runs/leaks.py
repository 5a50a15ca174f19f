"""The checks that keep held-out data out of a model.

Recordings are compared by audio fingerprint, so a copy at another sample rate, level or file type counts as the same
recording. A run records the audio that its weights were trained on, and `init` inherits that lineage.
"""

import io
import logging
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from seld_data.cache import Cache
from seld_data.corpus.audio_fingerprints import find_duplicate_audio
from seld_data.corpus.dry_sounds import find_shared_sounds
from seld_data.errors import SeldError, format_count, format_truncated_list
from seld_data.provenance import hash_json
from seld_data.storage.files import read_json
from seld_data.storage.fingerprint_files import read_fingerprint_file
from seld_trainer.runs.record import Lineage, Run

log = logging.getLogger("seldkit")
_match_cache: dict[str, dict[str, str]] = {}  # a sweep repeats the same comparison for every trial


def _find_duplicate_digests(
    queries: set[str], targets: set[str], fingerprints: Mapping[str, np.ndarray]
) -> dict[str, str]:
    """Map each audio digest in `queries` that has a copy in `targets` to the digest of that copy. Silence has none."""
    sides = [{key: fingerprints[key] for key in sorted(side & fingerprints.keys())} for side in (queries, targets)]
    if (cache_key := hash_json(*map(list, sides))) not in _match_cache:
        _match_cache[cache_key] = dict(find_duplicate_audio(*sides)) if all(sides) else {}
    silent = {digest for digest, fingerprint in sides[0].items() if not len(fingerprint)}
    return _match_cache[cache_key] | {digest: digest for digest in (queries & targets) - silent}


def _get_audio_digests(cache: Cache, recordings: Iterable[str]) -> dict[str, str]:
    return {recording: digest for recording in recordings if (digest := cache.get_source_digest(recording, "audio"))}


def find_duplicate_recordings(cache: Cache, queries: Sequence[str], targets: Sequence[str]) -> dict[str, str]:
    """Map each recording in `queries` to a recording in `targets` with the same audio or session, if any."""
    digests = _get_audio_digests(cache, queries)
    by_digest = {digest: name for name, digest in _get_audio_digests(cache, targets).items()}
    matches = _find_duplicate_digests(set(digests.values()), set(by_digest), cache.audio_fingerprints)
    by_session = {cache.entries[name].session_key: name for name in targets}
    duplicates = {name: match for name in queries if (match := by_session.get(cache.entries[name].session_key))}
    return duplicates | {name: by_digest[matches[digest]] for name, digest in digests.items() if digest in matches}


def _read_dry_sound_ids(cache: Cache, recordings: Iterable[str]) -> dict[str, Path]:
    """Map the id of each dry sound of the synthetic `recordings` to the record of their fold, which lists it."""
    label_directories = {(os.path.dirname(cache.entries[r].labels), cache.entries[r].fold) for r in recordings}
    records = [Path(d).parents[1] / f"synth-fold{fold}.json" for d, fold in label_directories if d.endswith("-synth")]
    return {sound: path for path in sorted(records) if path.is_file() for sound in read_json(path).get("sounds", ())}


def _reject_dry_sound_leak(
    cache: Cache, test_recordings: Sequence[str], used_ids: Collection[str], used_by: object
) -> None:
    """Raise SeldError if the test recordings were synthesized from a sound, or a copy of one, in `used_ids`."""
    sounds = _read_dry_sound_ids(cache, test_recordings)
    if shared := find_shared_sounds(sounds, used_ids):
        raise SeldError(
            f"The test scenes of {sounds[shared[0]]} use the same sounds as {used_by} ({len(shared)} of {len(sounds)} "
            "files). Synthesize the test split from sounds that are not used for training or validation."
        )


def reject_audio_shared_by_splits(cache: Cache) -> None:
    """Raise SeldError if test audio or its dry sounds are also in train or val, or val audio is also in train."""
    for split in ("train", "val"):
        _reject_dry_sound_leak(
            cache, cache.split("test"), _read_dry_sound_ids(cache, cache.split(split)), f"the {split} split"
        )
    for split, targets in (("test", cache.split("train") + cache.split("val")), ("val", cache.split("train"))):
        for recording, original in find_duplicate_recordings(cache, cache.split(split), targets).items():
            raise SeldError(
                f"The {split} recording {recording} has the same audio as {original}, in whole or in part, which "
                f"is in the {cache.entries[original].split} split. Remove one of them."
            )


@dataclass(frozen=True)
class TrainingHistory:
    """The audio that a checkpoint was trained or validated on. Empty for untrained weights."""

    lineage: Lineage = field(default_factory=Lineage)
    fingerprints: Mapping[str, np.ndarray] = field(default_factory=dict)  # of the lineage's audio, by digest
    validation: frozenset[str] = frozenset()  # recordings used only to select the last checkpoint

    @staticmethod
    def from_run(run: Run) -> "TrainingHistory":
        content = run.read_fingerprint_bytes()
        fingerprints = read_fingerprint_file(io.BytesIO(content)) if content else {}
        return TrainingHistory(run.lineage, fingerprints, frozenset(run.validation))

    def find_overlapping_recordings(self, cache: Cache, recordings: Sequence[str]) -> list[str]:
        """The `recordings` that the weights were trained or validated on, in any format."""
        digests = _get_audio_digests(cache, recordings)
        fingerprints = {**self.fingerprints, **cache.audio_fingerprints}
        matches = _find_duplicate_digests(set(digests.values()), set(self.lineage.audio), fingerprints)
        # Fingerprints of one scene can differ between formats, so other formats are matched by name.
        names = {name for format, listed in self.lineage.names.items() if format != cache.format for name in listed}
        return [recording for recording in recordings if digests.get(recording) in matches or recording in names]

    def find_training_recordings(self, cache: Cache, recordings: Sequence[str]) -> list[str]:
        """The overlapping recordings, except those used only for validation, which may be used for it again."""
        return [name for name in self.find_overlapping_recordings(cache, recordings) if name not in self.validation]

    def collect_fingerprints(self, lineage: Lineage, cache: Cache) -> dict[str, np.ndarray]:
        """The available fingerprints of the audio in `lineage`, by digest."""
        available = {**self.fingerprints, **cache.audio_fingerprints}
        return {digest: available[digest] for digest in lineage.audio if digest in available}

    def extend_lineage(self, cache: Cache, recordings: Sequence[str], chosen_on_test: bool) -> Lineage:
        """The lineage after also training on `recordings`."""
        digests = {*_get_audio_digests(cache, recordings).values(), *_read_dry_sound_ids(cache, recordings)}
        audio = sorted({*self.lineage.audio, *digests})
        names = self.lineage.names | {cache.format: sorted({*self.lineage.names.get(cache.format, ()), *recordings})}
        return Lineage(audio, names, self.lineage.chosen_on_test or chosen_on_test)


def reject_weights_trained_on_test(history: TrainingHistory, cache: Cache, weights_path: object) -> None:
    """Raise SeldError if the initial weights were trained or validated on the test split."""
    _reject_dry_sound_leak(cache, cache.split("test"), history.lineage.audio, weights_path)
    if leaked := history.find_overlapping_recordings(cache, cache.split("test")):
        raise SeldError(
            f"{weights_path} was trained or validated on {format_truncated_list(leaked)}, which are test recordings "
            "here. Start from other weights, or take those recordings out of the test split. Across formats, equal "
            "names count as one scene, so rename any that only share a name."
        )


def require_held_out_recordings(run: Run, cache: Cache, recordings: Sequence[str], split: str) -> None:
    """Raise SeldError if `recordings` were not held out from the run. The train split is exempt."""
    if split == "train":
        return
    history = TrainingHistory.from_run(run)
    if split == "val":
        if leaked := history.find_training_recordings(cache, recordings):
            raise SeldError(
                f"{run.path} was trained on {format_truncated_list(leaked)}, so they cannot validate it. "
                "The members of an ensemble must hold out the same rooms; see the setting validation_rooms."
            )
    elif leaked := history.find_overlapping_recordings(cache, recordings):
        raise SeldError(
            f"{run.path} was trained or validated on {format_truncated_list(leaked)}, so they cannot be its test set."
        )
    else:
        _reject_dry_sound_leak(cache, recordings, run.lineage.audio, run.path)


def list_labeled_recordings(cache: Cache, split: str) -> list[str]:
    """The labeled recordings of a split. Only the train split may also have unlabeled ones."""
    recordings = cache.split(split)
    unlabeled = [recording for recording in recordings if not cache.source(recording, "labels")]
    if len(unlabeled) == len(recordings):
        raise SeldError(
            f"The {split} split of {format_truncated_list(cache.sources)} is empty: it has no labelled recordings. "
            f'Put `split = "{split}"` in a seldkit.toml in their directory, or write a manifest with '
            "`seldkit.write_manifest` and set its split column. Then repeat `seldkit.cache_features`."
        )
    names = format_truncated_list(unlabeled)
    if unlabeled and split != "train":
        raise SeldError(
            f"The {split} split has no label file for {names}. Restore the labels, or use a manifest that omits "
            "those recordings. An empty label file means that a recording has no events."
        )
    if unlabeled:
        log.warning(f"Skipped {format_count(len(unlabeled), 'training recording')} with no label file: {names}.")
    return [recording for recording in recordings if cache.source(recording, "labels")]
