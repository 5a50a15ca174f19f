"""Opening a cache, and checking that its sources are unchanged."""

import os
from pathlib import Path

from seld_data.cache.index import list_cached_formats, read_cache_index
from seld_data.cache.reader import Cache
from seld_data.corpus.recordings import Corpus, Recording
from seld_data.errors import SeldError, format_api_call, format_truncated_list
from seld_data.features import check_settings
from seld_data.metadata_settings import split_metadata_settings
from seld_data.settings import Settings


def open_cache(
    path: Path | str, format: str = "foa", settings: Settings | None = None, check_sources: bool = True
) -> Cache:
    """Open a feature cache for reading. Nothing is written.

    Args:
        path: The cache directory.
        format: The audio format to read: "foa", "mic" or "stereo".
        settings: Such as {"vqt.hop": 512}. They are needed where the cache holds several variants of a feature.
        check_sources: Whether to raise SeldError if the sources have changed. Absent sources are never checked.
    """
    root = Path(os.path.abspath(path))
    if format not in list_cached_formats(Path(path)):
        command = format_api_call("cache_features", "SOURCE", cache=str(path), format=format)
        raise SeldError(f"{path} holds no {format} features. Run: `{command}`")
    cache = Cache(root, format, read_cache_index(root, format))
    metadata, feature_settings = split_metadata_settings(settings or {})
    cache.settings = check_settings(feature_settings)
    if metadata:
        cache.override_source_metadata(metadata)
    if check_sources:
        _require_unchanged_corpus(cache)
        _rehash_modified_source_files(cache)
    return cache


def has_same_recordings(first: Corpus, second: Corpus) -> bool:
    """Whether two corpora have the same classes and recordings, ignoring unlabeled "eval" recordings."""

    def list_non_eval_or_labeled(corpus: Corpus) -> list[Recording]:
        return [recording for recording in corpus.recordings if recording.split != "eval" or recording.labels]

    return list_non_eval_or_labeled(first) == list_non_eval_or_labeled(second) and first.classes == second.classes


def _require_unchanged_corpus(cache: Cache) -> None:
    from seld_data.corpus.sources import load_corpus

    present = [source for source in cache.sources if os.path.exists(source)]
    listed = cache.index.listed
    if not present:
        return
    if present == cache.sources:
        changed = not has_same_recordings(load_corpus(present, cache.format).filter_by_format(cache.format), listed)
    else:  # names and pairs may depend on the absent sources, so only the remaining files are compared

        def map_labeled_audio(corpus: Corpus) -> dict[str, tuple[str, str]]:
            return {r.get_path("audio", cache.format): (r.split, r.labels) for r in corpus.recordings if r.labels}

        before, now = map_labeled_audio(listed), map_labeled_audio(load_corpus(present, cache.format))
        changed = any(before.get(audio) != usage for audio, usage in now.items() if audio)
    if changed:
        names = dict.fromkeys(variant.name for variant in cache.list_variants() if variant.source != "video")
        raise SeldError(
            f"The recordings, splits, metadata or classes in {format_truncated_list(present)} have changed since "
            f"{cache.root} was filled. Run: {cache.format_caching_command(*names)}"
        )


def _rehash_modified_source_files(cache: Cache) -> None:
    """Rehash the modified files, so that the arrays of their previous content are not found."""
    kinds = {variant.source for variant in cache.list_variants()}
    paths = {cache.source(recording, kind) for recording in cache.recordings for kind in kinds} - {""}
    errors = cache.digests.refresh_digests(paths)
    absent_prefixes = tuple(f"{source}/" for source in cache.sources if not os.path.exists(source))
    absent_prefixes += tuple(f"{r.source}/" for r in cache.entries.values() if errors and not os.path.exists(r.source))
    lost_files = [
        error
        for path, error in errors.items()
        if cache.digests.get_latest_digest(path) and not path.startswith(absent_prefixes)
    ]
    if lost_files and len(errors) < len(paths) and any(map(os.path.exists, cache.sources)):
        raise SeldError(f"{lost_files[0]} Restore the file, or remove its recording from the manifest.")
