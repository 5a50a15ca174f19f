"""The worker side of the feature stage: computes the missing arrays of one source file."""

import errno
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from seld_data.cache.arrays import SUFFIXES
from seld_data.corpus.metadata import SourceMetadata
from seld_data.corpus.recordings import Recording
from seld_data.devices import resolve_device_name
from seld_data.errors import SeldError
from seld_data.events.table import Events, fold_azimuth_to_front
from seld_data.features import Variant
from seld_data.storage.files import get_file_stamp
from seld_data.units import SAMPLE_RATE
from seld_pipeline.audio.arrays import get_array_backend
from seld_pipeline.audio.extract import iter_audio_feature_rows
from seld_pipeline.audio.files import AudioFile
from seld_pipeline.audio.fingerprinting import AudioFingerprinter
from seld_pipeline.caching.staging import StagedArray, delete_path, make_staging_path, publish_staged_array
from seld_pipeline.caching.writing import write_array
from seld_pipeline.executor import get_worker_index
from seld_pipeline.extractor import Extractor, make_extractor
from seld_pipeline.reading import (
    is_format_stated,
    iter_recording_labels,
    open_recording_audio,
    read_recording_labels,
    reject_label_overrun,
)
from seld_pipeline.spooling import MAX_MEMORY_BYTES, RowSpool

_MAX_CLIP_SAMPLES = 30 * SAMPLE_RATE


@dataclass(frozen=True)
class Job:
    """One source file and the arrays to compute from it. An audio job without outputs only computes a fingerprint."""

    recording: str
    kind: str  # "audio", "video" or "labels"
    path: str
    stamp: list[int]  # of the file when it was hashed
    audio: AudioFile  # the recording's audio, for every kind of job
    entry: Recording
    outputs: list[tuple[Variant, str]]  # each with its final path


@dataclass
class JobResult:
    failure: str = ""  # the error message, or ""
    fingerprint: np.ndarray | None = None  # of an audio job's file


@dataclass(frozen=True)
class WorkerConfig:
    root: Path
    format: str
    classes: Sequence[str]
    weights: dict[str, str]
    device: str = "auto"
    in_worker: bool = True  # False in the caller's process, whose torch settings must not change


def reject_format_mismatch(fingerprinter: AudioFingerprinter, path: str, metadata: SourceMetadata) -> None:
    """Raise SeldError if the signal does not match its format, unless the user has stated its array or ACN order."""
    if not is_format_stated(fingerprinter.format, metadata) and (mismatch := fingerprinter.describe_format_mismatch()):
        raise SeldError(f"{path} {mismatch}")


def compute_audio_fingerprint(recording: Recording, format: str) -> np.ndarray:
    fingerprinter, audio = AudioFingerprinter(format), open_recording_audio(recording, format, default_order="acn")
    deque(fingerprinter.process_chunks(audio.iter_chunks()), maxlen=0)
    reject_format_mismatch(fingerprinter, audio.path, recording.metadata)
    return fingerprinter.get_fingerprint()


def run_jobs(jobs: Sequence[Job], config: WorkerConfig) -> list[JobResult]:
    """Run the jobs in order. Large arrays are synced in a thread while the next one is computed."""
    results, labels = [JobResult() for _ in jobs], _read_short_labels(jobs, config)

    @contextmanager
    def record_job_failure(index: int) -> Iterator[None]:
        try:
            yield
        except SeldError as error:
            results[index].failure = str(error)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            results[index].failure = "The GPU ran out of memory. Each worker loads the models, so lower `workers=...`."
        except OSError as error:
            is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            advice = " Free some space and repeat the command; finished recordings are kept." if is_disk_full else ""
            results[index].failure = f"Cannot cache {jobs[index].path} in {config.root}: {error}.{advice}"

    def publish_output(index: int, array: StagedArray) -> None:
        with record_job_failure(index):
            publish_staged_array(config.root, array)

    with ThreadPoolExecutor(1) as sync_pool:
        futures = []
        for index, job in enumerate(jobs):
            with record_job_failure(index):
                for array in _write_staged_arrays(job, config, labels, results[index]):
                    if array.files:
                        futures.append(sync_pool.submit(publish_output, index, array))
                    else:
                        publish_output(index, array)
        for future in futures:
            future.result()
    return results


@cache
def _get_device(name: str, in_worker: bool) -> Any:
    """The torch device. Unless `name` has an index, workers are assigned to the GPUs round-robin."""
    import torch

    if in_worker:
        torch.set_num_threads(1)
        torch.backends.cudnn.allow_tf32 = False  # features must not depend on the device
    if in_worker and name in ("auto", "cuda") and torch.cuda.is_available():
        name = f"cuda:{get_worker_index() % torch.cuda.device_count()}"
    return torch.device(resolve_device_name(name, torch))


def _iter_output_rows(
    job: Job, extractors: list[Extractor], config: WorkerConfig, labels: dict[str, Events], result: JobResult
) -> Iterator[list[np.ndarray]]:
    """Yield consecutive blocks of rows, as a list with one block per output."""
    if job.kind == "labels":
        yield [_make_label_table(job, config, labels.get(job.recording))]
    elif job.kind == "video":
        from seld_pipeline.visual.extractors import iter_video_rows

        yield from iter_video_rows(job.path, extractors, _get_device(config.device, config.in_worker))
    else:
        # One core extracts faster than a GPU context starts, so audio uses a GPU only on request.
        arrays = get_array_backend(_get_device(config.device, config.in_worker) if "cuda" in config.device else "cpu")
        fingerprinter = AudioFingerprinter(config.format)
        chunks = fingerprinter.process_chunks(job.audio.iter_chunks())
        yield from iter_audio_feature_rows(chunks, job.audio.samples, extractors, arrays, "float16")
        deque(chunks, maxlen=0)  # the fingerprinter needs the remaining chunks
        reject_format_mismatch(fingerprinter, job.path, job.entry.metadata)
        result.fingerprint = fingerprinter.get_fingerprint()


def _read_short_labels(jobs: Sequence[Job], config: WorkerConfig) -> dict[str, Events]:
    """The labels of short clips by recording, which are faster to read together. Empty if a file is invalid."""
    entries = {j.recording: j.entry for j in jobs if j.kind == "labels" and j.audio.samples <= _MAX_CLIP_SAMPLES}
    try:
        labels = iter_recording_labels(entries.values(), config.classes, stereo=config.format == "stereo")
        return dict(zip(entries, labels, strict=True))
    except SeldError:
        return {}  # each job then reads its own file, so that only the faulty one fails


def _make_label_table(job: Job, config: WorkerConfig, events: Events | None) -> np.ndarray:
    """The table of `events`, or else of the job's file. For stereo, azimuths are folded and elevations are 0."""
    if events is None:
        events = read_recording_labels(job.entry, config.classes, stereo=config.format == "stereo")
    reject_label_overrun(job.entry, events, job.audio.samples)
    if config.format == "stereo":
        events.azimuth[:], events.elevation[:] = fold_azimuth_to_front(events.azimuth), 0
    return events.table


def _require_unchanged_source(job: Job) -> None:
    if get_file_stamp(job.path) != job.stamp:
        raise SeldError(f"{job.path} changed while features were being cached. Repeat the command.")


def _write_staged_arrays(
    job: Job, config: WorkerConfig, labels: dict[str, Events], result: JobResult
) -> Iterator[StagedArray]:
    """Compute the job's arrays, and write each to the staging directory."""
    _require_unchanged_source(job)
    extractors = [make_extractor(variant, config.weights.get(variant.name, "")) for variant, _ in job.outputs]
    with ExitStack() as stack:
        staging = f"{config.root}/staging"
        spools = [stack.enter_context(closing(RowSpool(e, MAX_MEMORY_BYTES, staging))) for e in extractors]
        for blocks in _iter_output_rows(job, extractors, config, labels, result):
            for spool, rows in zip(spools, blocks, strict=True):
                spool.append_rows(rows)
        _require_unchanged_source(job)
        for (variant, final_path), spool in zip(job.outputs, spools, strict=True):
            temporary_path = make_staging_path(config.root, SUFFIXES[variant.store])
            try:
                files = write_array(temporary_path, spool, variant, job.recording)
            except BaseException:
                delete_path(temporary_path)
                raise
            yield StagedArray(temporary_path, files, final_path)
