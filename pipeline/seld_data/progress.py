"""Progress, on standard error: a bar in a terminal, and plain lines in a log file."""

import sys
import threading
from typing import Any

from tqdm import tqdm

from seld_data.machine import get_rank_and_world_size

_LOG_INTERVAL = 20  # seconds


class _LineStream:
    """A stream that prints each redraw of a progress bar as one line, without carriage returns."""

    def __init__(self) -> None:
        self._last_line = ""

    def write(self, text: str) -> None:
        if (line := text.strip()) and line != self._last_line:
            print(line, file=sys.stderr, flush=True)
            self._last_line = line

    def flush(self) -> None:
        """`write` flushes each line."""


class _ProgressBar(tqdm):
    """Has a lock between threads only. tqdm's default, between processes, starts a resource tracker process."""

    _lock = threading.RLock()


def create_progress_bar(title: str, unit: str, total: int | None, **options: Any) -> tqdm:
    """A tqdm bar. Under `torchrun`, only the first process shows it."""
    if sys.stderr.isatty():
        options |= {"mininterval": 0.3}
    else:
        count = "{n_fmt}/{total_fmt} [{elapsed}<{remaining}" if total else "{n_fmt} [{elapsed}"
        line = "{desc}: " + count + ", {rate_fmt}{postfix}]"
        options |= {
            "file": _LineStream(),
            "bar_format": line,
            "position": 0,
            "mininterval": _LOG_INTERVAL,
            "miniters": 1,
        }
    is_hidden = total == 0 or get_rank_and_world_size()[0] > 0
    return _ProgressBar(desc=title, unit=unit, total=total, disable=is_hidden, **options)
