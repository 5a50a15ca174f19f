"""The CPU count, rank and allocator settings of this process, and whether it is the `seld` command."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # as set by `docker run --cpus`
_is_cli = ContextVar("is_cli", default=False)


def get_cpu_count() -> int:
    """The cores allotted to this job, which on a cluster or in a container are fewer than the node has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    allotted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")
    quota, _, period = _QUOTA.read_text().partition(" ") if _QUOTA.exists() else ("max", "", "")
    return min(cores, int(allotted or cores), cores if quota == "max" else math.ceil(int(quota) / int(period)))


def get_rank_and_world_size() -> tuple[int, int]:
    """As set by `torchrun`, or (0, 1) for a single process."""
    count = int(os.environ.get("WORLD_SIZE") or 1)
    return (int(os.environ.get("RANK") or 0), count) if count > 1 else (0, 1)


@cache
def disable_malloc_trim() -> None:
    """Stop glibc from returning large blocks to the system, only to fault them in again a moment later.

    This cannot be undone, so only the `seld` command and the workers that seldkit starts call it.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextmanager
def mark_process_as_cli() -> Iterator[None]:
    """Only within this block may allocator, thread, cuDNN and signal settings change. Library calls never enter it."""
    token = _is_cli.set(True)
    try:
        yield
    finally:
        _is_cli.reset(token)


def is_cli_process() -> bool:
    return _is_cli.get()
