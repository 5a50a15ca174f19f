"""Estimates of the disk space and the time that jobs need."""

import logging
import math
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from seld_data.errors import SeldError, format_count, format_truncated_list
from seld_data.features import FEATURES, Variant
from seld_data.features.video import DETECTION_SIZE
from seld_data.units import SAMPLE_RATE
from seld_pipeline.caching.jobs import Job

log = logging.getLogger("seldkit")
_OVERHEAD_BYTES = 16_384  # per array: metadata and partly filled disk blocks
# CPU seconds, measured on an AMD EPYC core.
_PER_AUDIO_HOUR = 1.5  # for one spectral feature
_PER_DETECTION, _PER_RESNET_VIEW = 0.045, 0.023


def _estimate_output_bytes(jobs: Sequence[Job]) -> float:
    return sum(
        _OVERHEAD_BYTES
        + job.audio.samples / SAMPLE_RATE * variant.rate * math.prod(variant.shape) * np.dtype(variant.dtype).itemsize
        for job in jobs
        for variant, _ in job.outputs
        if job.kind != "labels"
    )


def _estimate_cpu_seconds(variant: Variant) -> float | None:
    """CPU seconds per second of recording, or None for an encoder or a custom feature."""
    if variant.name == "boxes":  # counted in `yolox`, which shares the detector's pass
        return 0
    if variant.name == "yolox":
        return variant.rate * _PER_DETECTION * (variant.settings["size"] / DETECTION_SIZE) ** 2
    if variant.name == "resnet18":
        return variant.rate * _PER_RESNET_VIEW * variant.settings["views"]
    is_spectral = variant.name in FEATURES and variant.source == "audio" and "weights" not in variant.settings
    return _PER_AUDIO_HOUR / 3600 if is_spectral else None


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _format_size(size: float) -> str:
    return f"{math.ceil(size / 1e6)} MB" if size < 1e9 else f"{size / 1e9:.1f} GB"


def require_disk_space(root: Path, jobs: Sequence[Job]) -> None:
    size, free = _estimate_output_bytes(jobs), shutil.disk_usage(root).free
    if size > free:
        raise SeldError(
            f"The features need about {size / 1e6:,.0f} MB, and {root} has {free / 1e6:,.0f} MB free. "
            "Free some space (see `seldkit.prune_cache`), choose another `cache=...`, or request fewer `features=...`."
        )


def log_size_and_time_estimate(jobs: Sequence[Job], worker_count: int) -> None:
    """Log the features, size and time of the audio jobs and of the video jobs."""
    for kind in ("audio", "video"):
        if not (kind_jobs := [job for job in jobs if job.kind == kind and job.outputs]):
            continue
        costs = {variant.name: _estimate_cpu_seconds(variant) for job in kind_jobs for variant, _ in job.outputs}
        durations = [job.audio.samples / SAMPLE_RATE for job in kind_jobs]
        job_costs = [sum(costs[variant.name] or 0 for variant, _ in job.outputs) for job in kind_jobs]
        cpu_seconds, core_count = math.sumprod(durations, job_costs), min(worker_count, len(kind_jobs))
        time = f"roughly {_format_duration(cpu_seconds / core_count)} on {format_count(core_count, 'core')}"
        if unknown := [name for name, cost in costs.items() if cost is None]:
            unknown_time = f"an unknown time for {format_truncated_list(unknown)}"
            time = f"{time}, plus {unknown_time}" if cpu_seconds else unknown_time
        advice = " A GPU is faster, and `without=['video']` omits it." if kind == "video" else ""
        log.info(
            f"{kind.capitalize()}: {', '.join(costs)} of {format_count(len(kind_jobs), 'recording')} "
            f"({_format_duration(sum(durations))}) will take {_format_size(_estimate_output_bytes(kind_jobs))} "
            f"and {time}.{advice}"
        )
