"""The feature stage: finds the missing arrays of a corpus and computes them."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from seld_data.cache import Cache
from seld_data.cache.arrays import is_array_complete
from seld_data.cache.digests import DigestStore
from seld_data.cache.index import read_cache_index
from seld_data.corpus.sources import load_corpus
from seld_data.errors import SeldError, format_count
from seld_data.features import Variant, find_feature
from seld_data.metadata_settings import SETTING_NAMES, get_cleared_metadata, split_metadata_settings
from seld_data.microphones import describe_direction_ambiguity
from seld_data.storage.fingerprint_files import add_audio_fingerprints
from seld_pipeline.caching.estimate import log_size_and_time_estimate, require_disk_space
from seld_pipeline.caching.indexing import build_index, write_index
from seld_pipeline.caching.jobs import Job, JobResult, WorkerConfig
from seld_pipeline.caching.request import CacheRequest, list_feature_names, resolve_variants
from seld_pipeline.caching.scheduling import execute_jobs
from seld_pipeline.caching.staging import create_cache_directory, find_stale_staging_paths, remove_array
from seld_pipeline.executor import Executor
from seld_pipeline.reading import open_recording_audio

log = logging.getLogger("seldkit")


@dataclass(repr=False)
class CacheReport:
    """The result of `cache_features`. It can be passed wherever the cache's path is expected.

    `counts` has the numbers of recordings "computed", "reused" and "failed", and as "audio_only" the number in
    which only the video failed, if there are any.
    """

    cache: Cache
    recordings: list[str]
    computed: set[str] = field(default_factory=set)
    failures: dict[str, list[str]] = field(default_factory=dict)  # messages by recording
    variants: list[Variant] = field(default_factory=list)
    unusable: set[str] = field(default_factory=set)  # the recordings whose audio or labels failed

    def __fspath__(self) -> str:
        return str(self.cache.root)

    def __repr__(self) -> str:
        return f"{self.cache.root}: {self.summary}"

    def add_failure(self, recording: str, error: object, kind: str = "audio") -> None:
        self.failures.setdefault(recording, []).append(str(error))
        if kind != "video":
            self.unusable.add(recording)

    @property
    def messages(self) -> list[str]:
        return list(dict.fromkeys(message for messages in self.failures.values() for message in messages))

    @property
    def counts(self) -> dict[str, int]:
        computed, failed = len(self.computed - self.failures.keys()), len(self.failures)
        counts = {"computed": computed, "reused": len(self.recordings) - computed - failed, "failed": failed}
        audio_only = failed - len(self.unusable)
        return counts | {"audio_only": audio_only} if audio_only else counts

    @property
    def summary(self) -> str:
        counts = self.counts
        totals = ", ".join(f"{counts[key]} {key}" for key in ("computed", "reused", "failed"))
        if "audio_only" not in counts:
            return totals
        usable = format_count(len(self.recordings) - len(self.unusable), "recording")
        by_kind = f"audio cached for {usable}, video failed for {counts['audio_only']}"
        return by_kind if counts["audio_only"] == len(self.recordings) else f"{by_kind} (in whole recordings: {totals})"


def cache_features(
    sources: Sequence[Path | str],
    root: Path | str,
    request: CacheRequest | None = None,
    executor: Executor | None = None,
    force: bool = False,
) -> CacheReport:
    """Update the cache. A failed recording is noted in the report and does not affect the others.

    With `force`, the cache may stop listing recordings that it lists now.
    """
    request = request or CacheRequest()
    root, executor, format = Path(root), executor or Executor(), request.format
    corpus = load_corpus(sources, format).filter_by_format(format)
    if not any(recording.get_path("audio", format) for recording in corpus.recordings):
        raise SeldError(f"There is no {format} audio in {', '.join(map(str, sources))}. Check `format=...`.")
    for note in corpus.notes:
        log.warning(f"Skipped: {note}")
    metadata, settings = split_metadata_settings(request.settings)
    if metadata.get("order", "acn") != "acn" and format != "foa":
        raise SeldError(f"audio.order={metadata['order']} describes FOA recordings, and the format is {format}.")
    if metadata.get("array") == format == "stereo":
        del metadata["array"]
    if "array" in metadata and format != "mic":
        raise SeldError(f"audio.array describes the microphones of the format mic, and the format is {format}.")
    kinds = {"audio", "labels", *(find_feature(name, format).source for name in list_feature_names(request, corpus))}
    shard = corpus.recordings[request.shard[0] :: request.shard[1]]
    digests, paths = DigestStore(root / "digests"), [os.path.abspath(source) for source in sources]
    read_errors = digests.refresh_digests({r.get_path(kind, format) for r in shard for kind in kinds} - {""})
    cleared = get_cleared_metadata(request.settings)
    cache = Cache(root, format, build_index(root, format, corpus, paths, metadata | cleared, digests, force), digests)
    if (microphone := cache.microphone) not in ("foa", "mic"):
        settings["audio.array"] = microphone
    if ambiguity := describe_direction_ambiguity(microphone):
        log.info(ambiguity)
    resolved = resolve_variants(replace(request, settings=settings), corpus, cache.list_variants())
    report = CacheReport(cache, [recording.id for recording in shard], variants=resolved.variants)
    for kind, error in resolved.weights_errors.items():
        for recording in report.recordings:
            if cache.source(recording, kind):
                report.add_failure(recording, error, kind)
    for variant in resolved.variants:
        cache.select_variant(variant)
    jobs = list(_plan_jobs(report, read_errors))
    if jobs or not _is_current_and_read_only(cache):
        create_cache_directory(root)
        for path in find_stale_staging_paths(root):
            remove_array(root, path)
        require_disk_space(cache.root, jobs)
        write_index(cache, resolved.variants, resolved.weights)
    if jobs:
        log_size_and_time_estimate(jobs, 1 if executor.workers == 0 else replace(executor, scheduler=None).max_workers)
    config = WorkerConfig(cache.root, format, cache.classes, resolved.weights, request.device, executor.workers != 0)
    # Locally, audio and labels run first: they take a minute where video takes hours, and most recipes need no video.
    # A cluster receives all jobs at once, so that its workers are queued only once.
    video_jobs = [job for job in jobs if job.kind == "video"]
    for phase in ([job for job in jobs if job.kind != "video"], video_jobs) if executor.is_local else [jobs]:
        if phase:
            _run_jobs_and_record_results(phase, config, executor, report)
    _warn_of_stored_settings(report, metadata)
    return report


def _is_current_and_read_only(cache: Cache) -> bool:
    """Whether the stored index cannot be written, and already lists this corpus."""
    directory = cache.root / cache.format
    is_read_only = (directory / "index.json").is_file() and not os.access(directory, os.W_OK)
    return is_read_only and read_cache_index(cache.root, cache.format).corpus == cache.index.corpus


def _warn_of_stored_settings(report: CacheReport, current_metadata: Mapping[str, object]) -> None:
    """A failure may be caused by a setting that the index has stored from an earlier call."""
    for source in sorted({report.cache.entries[recording].source for recording in report.unusable}):
        stored = report.cache.index.explicit_metadata.get(source, {})
        for key, name in SETTING_NAMES.items():
            if name in stored and name not in current_metadata:
                log.warning(
                    f"The cache remembers {key}={stored[name]} for {source}. Clear it with `settings={{{key!r}: ''}}`"
                )


def _plan_jobs(report: CacheReport, read_errors: Mapping[str, SeldError]) -> Iterator[Job]:
    """Yield a job for each source file that lacks an array or, if it is audio, a fingerprint."""
    cache = report.cache
    variants_by_kind: dict[str, list[Variant]] = {"audio": []}
    for variant in report.variants:
        variants_by_kind.setdefault(variant.source, []).append(variant)
    for recording in report.recordings:
        audio_path, entry, audio = cache.source(recording, "audio"), cache.entries[recording], None
        if not audio_path or audio_path in read_errors:
            message = f"{recording} has no {cache.format} audio file. Add it, or use a manifest that omits it."
            report.add_failure(recording, read_errors.get(audio_path, message))
            continue
        for kind, variants in variants_by_kind.items():
            path = cache.source(recording, kind)
            if path in read_errors:
                report.add_failure(recording, read_errors[path], kind)
                continue
            missing = [(v, p) for v in variants if path and not is_array_complete(p := cache.path(recording, v))]
            digest = cache.get_source_digest(recording, kind)
            if missing or (kind == "audio" and digest not in cache.audio_fingerprints):
                try:  # the cache key has the order of the source, so a header with another order is an error
                    audio = audio or open_recording_audio(entry, cache.format, default_order="acn")
                except SeldError as error:
                    report.add_failure(recording, error)
                    break
                yield Job(recording, kind, path, cache.digests.get_hashed_file_stamp(path), audio, entry, missing)


def _run_jobs_and_record_results(
    jobs: Sequence[Job], config: WorkerConfig, executor: Executor, report: CacheReport
) -> None:
    """Run the jobs, add their results to `report`, and save the new fingerprints even if interrupted."""
    cache = report.cache
    fingerprints: dict[str, np.ndarray] = {}

    def record_result(job: Job, result: JobResult) -> None:
        digest = str(cache.get_source_digest(job.recording, "audio"))
        if result.failure:
            report.add_failure(job.recording, result.failure, job.kind)
        elif result.fingerprint is not None and digest not in cache.audio_fingerprints:
            fingerprints[digest] = result.fingerprint
        if job.outputs:
            report.computed.add(job.recording)

    try:
        execute_jobs(jobs, config, executor, record_result)
    finally:
        if fingerprints:
            add_audio_fingerprints(cache.root / "sounds" / cache.format, fingerprints)
            cache.audio_fingerprints |= fingerprints
