"""Groups jobs into batches, and runs them on an executor that suits their device."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from seld_data.devices import describe_gpu_allocation
from seld_data.errors import SeldError
from seld_data.features import FEATURES
from seld_data.units import SAMPLE_RATE
from seld_pipeline.audio.arrays import get_array_backend
from seld_pipeline.caching.jobs import Job, JobResult, WorkerConfig, run_jobs
from seld_pipeline.executor import Executor

_BATCH_SAMPLE_RANGE = 30 * SAMPLE_RATE, 1_200 * SAMPLE_RATE
_WORKERS_PER_GPU = 2  # one decodes while the other computes; each holds a CUDA context and a copy of the models


def group_jobs_into_batches(jobs: Sequence[Job], worker_count: int) -> list[list[Job]]:
    """Batches of decreasing duration, so that the workers finish together. Each video is a batch, after the rest."""
    batches: list[list[Job]] = []
    ordered = sorted((job for job in jobs if job.kind != "video"), key=lambda job: (-job.audio.samples, job.recording))
    costs = [job.audio.samples if job.kind == "audio" else SAMPLE_RATE for job in ordered]
    remaining_cost, capacity = sum(costs), 0.0
    for job, cost in zip(ordered, costs, strict=True):
        if capacity <= 0 and not (batches and job.kind == "labels" and batches[-1][-1].recording == job.recording):
            batches.append([])
            capacity = float(np.clip(remaining_cost / (3 * worker_count), *_BATCH_SAMPLE_RANGE))
        batches[-1].append(job)
        remaining_cost, capacity = remaining_cost - cost, capacity - cost
    for batch in batches:  # consecutive jobs of one kind reuse the instruction cache
        batch.sort(key=lambda job: job.kind)
    return batches + [[job] for job in sorted(jobs, key=lambda job: -job.audio.samples) if job.kind == "video"]


def configure_local_executor(jobs: Sequence[Job], device: str, executor: Executor) -> Executor:
    """Set the worker count and start method for all-video or non-video jobs, and import libraries before forking."""
    if is_video := jobs[0].kind == "video":
        import seld_pipeline.visual.extractors  # noqa: F401
    elif any(job.kind == "audio" for job in jobs):
        get_array_backend("cpu")
    if "cuda" in device or (is_video and device == "auto"):
        import torch

        if torch.cuda.is_available():
            gpu_count = 1 if ":" in device else torch.cuda.device_count()
            default = min(executor.max_workers, _WORKERS_PER_GPU * gpu_count)
            return replace(executor, workers=default if executor.workers is None else executor.workers, spawn=True)
        if "cuda" in device or describe_gpu_allocation():  # a forked worker cannot diagnose an unusable GPU
            return replace(executor, workers=0 if executor.workers == 0 else 1, spawn=True)
    has_custom_feature = any(variant.name not in FEATURES for job in jobs for variant, _ in job.outputs)
    loaded_torch = sys.modules.get("torch")
    may_use_gpu = has_custom_feature and loaded_torch and loaded_torch.cuda.device_count()
    return replace(executor, spawn=True) if may_use_gpu else executor


def execute_jobs(
    jobs: Sequence[Job], config: WorkerConfig, executor: Executor, on_result: Callable[[Job, JobResult], None]
) -> None:
    """Run the jobs. If a batch kills its worker, its jobs are retried singly, so that only the faulty one fails."""
    if executor.is_local:
        executor = configure_local_executor(jobs, config.device, executor)
    retries: list[list[Job]] = []

    def report_or_retry_batch(batch: list[Job], results: list[JobResult] | SeldError) -> None:
        if not isinstance(results, SeldError):
            for job, result in zip(batch, results, strict=True):
                on_result(job, result)
        elif len(batch) == 1:
            on_result(batch[0], JobResult(str(results)))
        else:
            retries.extend([job] for job in batch)

    def run_batches(batches: list[list[Job]], title: str) -> None:
        by_name = {f"{batch[0].path} ({batch[0].recording})": batch for batch in batches}
        executor.run_tasks(
            {name: partial(run_jobs, batch, config) for name, batch in by_name.items()},
            title,
            "file",
            on_result=lambda name, results: report_or_retry_batch(by_name[name], results),
            unit_counts={name: len(batch) for name, batch in by_name.items()},
        )

    run_batches(group_jobs_into_batches(jobs, executor.max_workers), "video" if jobs[0].kind == "video" else "features")
    run_batches(retries, "retrying")
