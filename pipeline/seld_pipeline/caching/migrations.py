"""The part of migrating a cache of format 1 or 2 that reads media, which `seld_data.migrations` cannot do."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from seld_data.cache import Cache
from seld_data.cache.arrays import CorruptArrayError, open_array
from seld_data.cache.digests import DigestStore
from seld_data.corpus.recordings import Corpus, Recording
from seld_data.errors import SeldError
from seld_data.storage.fingerprint_files import add_audio_fingerprints
from seld_pipeline.caching.jobs import compute_audio_fingerprint
from seld_pipeline.caching.metadata_inference import infer_metadata
from seld_pipeline.executor import Executor
from seld_pipeline.reading import open_recording_audio


def add_missing_fingerprints(cache: Cache, recordings: Sequence[str]) -> None:
    """Add the fingerprints of `recordings`. Raises SeldError if a format-1 cache read its files incorrectly."""
    if not cache.index.inference_hash:
        for source, metadata in infer_metadata(cache.index.corpus, cache.format).items():
            if mismatches := {name: value for name, value in metadata.items() if value != "cm"}:
                names = [name for name in cache.selected_variants if name != "labels"]
                raise SeldError(
                    f"The files of {source} show {mismatches}, which was not known when {cache.root} was filled. "
                    f"Run: {cache.format_caching_command(*names)}"
                )
    tasks = {r: partial(compute_audio_fingerprint, cache.entries[r], cache.format) for r in recordings}
    fingerprints = {}
    for recording, result in Executor().run_tasks(tasks, "fingerprinting", "file").items():
        if isinstance(result, SeldError):
            raise result
        fingerprints[str(cache.get_source_digest(recording, "audio"))] = result
    cache.audio_fingerprints |= fingerprints
    with suppress(OSError):  # a read-only cache is fingerprinted on every call
        add_audio_fingerprints(cache.root / "sounds" / cache.format, fingerprints)


def find_misread_digests(root: Path, corpus: Corpus, format: str, digests: DigestStore) -> list[str]:
    """The digests of the files whose arrays of format 1 or 2 may be wrong. "DIGEST FEATURE" names only one feature.

    Those formats ignored timestamps and some headers, and did not check the audio for FuMa, N3D or another array.
    """
    misread, bfloat16_ids = set(), _find_bfloat16_recordings(root / "video/resnet18", corpus)
    for recording in corpus.recordings:
        for kind in ("audio", "video"):
            path = recording.get_path(kind, format)
            if not (digest := digests.get_latest_digest(path)) or not os.path.isfile(path):
                continue
            if _was_misread_by_old_release(recording, kind, format):
                misread.add(digest)
            elif kind == "video" and recording.id in bfloat16_ids:
                misread.add(f"{digest} resnet18")
    return sorted(misread)


def _was_misread_by_old_release(recording: Recording, kind: str, format: str) -> bool:
    try:
        if kind == "audio":
            compute_audio_fingerprint(recording, format)  # checks the format
            return open_recording_audio(recording, format, default_order="acn").is_corrected
        from seld_pipeline.visual.video import read_video_delay

        return read_video_delay(recording.video) > 0
    except SeldError:
        return True  # so that its job runs, and reports the error


def _find_bfloat16_recordings(directory: Path, corpus: Corpus) -> set[str]:
    """The ids of the recordings with such an array, named ID.KEY.SUFFIX. Each subdirectory is listed only once."""
    ids = {recording.id for recording in corpus.recordings}
    paths = [path for parent in {os.path.dirname(id) for id in ids} for path in (directory / parent).glob("*")]
    path_ids = {path: path.relative_to(directory).as_posix().rsplit(".", 2)[0] for path in paths}
    return {id for path, id in path_ids.items() if id in ids and _was_computed_in_bfloat16(path)}


def _was_computed_in_bfloat16(path: Path) -> bool:
    """Such values, stored in float16 and not subnormal, have zeros in the last three bits of the mantissa."""
    try:
        layout = open_array(str(path))
        return layout.shape[0] > 0 and (layout.read(0, 1).view(np.uint16) & 0b111 == 0).mean() > 0.9
    except CorruptArrayError:
        return False
