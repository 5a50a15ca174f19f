"""Process-wide settings. The `seld` command applies them, and library calls do not."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from seld_data.machine import disable_malloc_trim, get_cpu_count


def tune_process_for_torch() -> None:
    """Tune the allocator, torch's thread count and cuDNN for training or prediction, until the process ends."""
    disable_malloc_trim()
    torch.set_num_threads(min(torch.get_num_threads(), get_cpu_count()))
    torch.backends.cudnn.benchmark = True


@contextmanager
def handle_stop_signals() -> Iterator[threading.Event]:
    """Within the block, SIGTERM and Ctrl-C set the yielded event. Pass it to `train_planned_run` as `stop`."""
    stop = threading.Event()
    signals = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, lambda *_: stop.set()) for number in signals}
    try:
        yield stop
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
