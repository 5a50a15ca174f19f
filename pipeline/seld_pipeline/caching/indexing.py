"""Builds and writes a cache's index."""

import functools
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from seld_data.cache import Cache
from seld_data.cache.digests import DigestStore
from seld_data.cache.index import CacheIndex, read_cache_index
from seld_data.corpus.recordings import Corpus
from seld_data.errors import SeldError, format_truncated_list
from seld_data.features import Variant
from seld_data.metadata_settings import require_restated_settings
from seld_data.migrations.cache_index import require_unique_metadata
from seld_data.provenance import hash_json
from seld_data.settings import Settings
from seld_data.storage.files import read_text, write_json, write_text
from seld_data.storage.paths import PathCodec
from seld_pipeline.caching.metadata_inference import infer_metadata
from seld_pipeline.caching.migrations import find_misread_digests


def build_index(
    root: Path,
    format: str,
    corpus: Corpus,
    sources: Sequence[str],
    metadata: Settings,
    digests: DigestStore,
    force: bool,
) -> CacheIndex:
    """The index of `corpus`, with `metadata` merged into the stored metadata, and the rest inferred from the files.

    A value of "" clears a stored one. Without `force`, it is an error if recordings would no longer be listed.
    """
    has_index = (root / format / "index.json").is_file()
    previous = read_cache_index(root, format) if has_index else CacheIndex(list(sources), corpus)
    explicit = dict(previous.explicit_metadata)
    if {*previous.sources} - {*sources}:
        explicit = _match_moved_sources(root, format, previous, corpus, digests, force) | explicit
    for source in sorted({recording.source for recording in corpus.recordings}) if metadata else ():
        explicit[source] = {name: value for name, value in (explicit.get(source, {}) | metadata).items() if value != ""}
    # A value that the source now states replaces the stored one.
    stated = {(r.source, name) for r in corpus.recordings for name in r.metadata.known_fields if name not in metadata}
    for source, values in explicit.items():
        explicit[source] = {name: value for name, value in values.items() if (source, name) not in stated}
    index = CacheIndex(list(sources), corpus, explicit)
    _reject_settings_stated_for_other_audio(index, previous, format, metadata, digests)
    merged = index.corpus
    unknown = {
        n for n in previous.ambiguous_metadata if any(n not in r.metadata.known_fields for r in merged.recordings)
    }
    require_unique_metadata(root, previous.ambiguous_metadata, unknown)
    # A file that has not been hashed, such as one in another shard, is identified by its path.
    inputs, encode = [], functools.cache(PathCodec(root).encode)
    for recording in merged.recordings:
        files = [
            digests.get_latest_digest(p) or encode(p) for p in (recording.get_path("audio", format), recording.labels)
        ]
        inputs.append([encode(recording.source), recording.metadata.known_fields, *files])
    inference_hash = hash_json(inputs, corpus.classes)
    is_inferred = inference_hash == previous.inference_hash and previous.misread_digests is not None
    inferred = previous.inferred_metadata if is_inferred else infer_metadata(merged, format)
    index = replace(index, inferred_metadata=inferred, inference_hash=inference_hash)
    if (misread := previous.misread_digests) is None:
        misread = find_misread_digests(root, index.corpus, format, digests)
    return replace(index, misread_digests=misread)


def _reject_settings_stated_for_other_audio(
    index: CacheIndex, previous: CacheIndex, format: str, metadata: Settings, digests: DigestStore
) -> None:
    """A stored audio setting applies only to the audio that was listed when it was stated."""
    stated_for = {
        digests.get_saved_digest(recording.get_path("audio", format))
        for recording in previous.listed.recordings
        if previous.explicit_metadata.get(recording.source)
    }
    for recording in index.listed.recordings:
        path, remembered = recording.get_path("audio", format), index.explicit_metadata.get(recording.source)
        if remembered and (digest := digests.get_latest_digest(path)) and digest not in stated_for:
            require_restated_settings(remembered, metadata, path)


def _match_moved_sources(
    root: Path, format: str, previous: CacheIndex, corpus: Corpus, digests: DigestStore, force: bool
) -> dict[str, Settings]:
    """Match the previous recordings to `corpus` by digest. Returns their explicit metadata, by new source."""
    sources = {path: r.source for r in corpus.recordings if (path := r.get_path("audio", format))}
    digests.refresh_digests(sources)
    by_content = {digests.get_latest_digest(path): source for path, source in sources.items()}
    moved, dropped = {}, []
    for recording in previous.listed.recordings:
        path = recording.get_path("audio", format)
        if digest := digests.get_saved_digest(path):
            if (source := sources.get(path) or by_content.get(digest)) is None:
                dropped.append(recording.id)
            elif recording.source in previous.explicit_metadata:
                moved[source] = previous.explicit_metadata[recording.source]
    if dropped and not force:
        raise SeldError(
            f"{root} holds the {format} features of {format_truncated_list(previous.sources)}, and would stop listing "
            f"{len(dropped)} of those recordings ({format_truncated_list(dropped, 2)}). Pass all the sources together, "
            "choose another `cache=...`, or replace the corpus with `force=True`."
        )
    return moved


def write_index(cache: Cache, variants: Sequence[Variant], weights: Mapping[str, str]) -> None:
    """Write the index, the variant records and the digests. The arrays need not exist yet."""
    for variant in variants:
        weights_path = PathCodec(cache.root).encode(weights.get(variant.name, ""))
        record = {"variant": variant.to_record(), "asked": time.time_ns(), "weights": weights_path}
        write_json(cache.root / cache.format / "variants" / f"{variant.directory}.{variant.key}.json", record)
    path, text = cache.root / cache.format / "index.json", json.dumps(cache.index.to_record(cache.root))
    has_changed = not path.is_file() or read_text(path) != text
    cache.digests.save_digests(force=has_changed)
    if has_changed:
        write_text(path, text)
