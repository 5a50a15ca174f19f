"""Prediction on several recordings, or several batches of windows, at once.

A small network's operations are too short to split over cores, and feature extraction and tracking use one core. Giving
each thread a whole item therefore scales much better than torch's own threads do.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

import torch

from seld_trainer.models.seld_model import SeldModel

_MAX_WORKERS = 8  # bounds the memory; further cores run torch's threads within each worker
_MIN_ITEMS_PER_WORKER = 2  # with fewer, one long item would leave most cores idle
_worker_state = threading.local()  # in a worker, `is_canceled` is the event of its pool


def map_concurrently[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], item_count: int, models: Sequence[SeldModel]
) -> Generator[Result, None, None]:
    """Like `map`, with torch's thread count divided among workers. `items` is iterated in the caller's thread.

    `models` are those that `function` runs. It is serial unless all are on the CPU and built in, since a custom class
    may keep state between calls.
    """
    items, thread_count = iter_until_canceled(items), torch.get_num_threads()
    worker_count = min(thread_count, _MAX_WORKERS, item_count // _MIN_ITEMS_PER_WORKER)
    is_supported = all(model.device.type == "cpu" and model.config.has_only_built_in_classes for model in models)
    if worker_count < 2 or not is_supported:
        yield from map(function, items)
        return
    is_canceled = threading.Event()
    pool = ThreadPoolExecutor(
        worker_count, initializer=_initialize_worker, initargs=(thread_count // worker_count, is_canceled)
    )
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 3 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        is_canceled.set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)  # a worker's setting also becomes the default of later threads


def iter_until_canceled[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Yield `items`. In a worker, raise CancelledError once its caller has stopped, as after Ctrl-C."""
    is_canceled = getattr(_worker_state, "is_canceled", None)
    for item in items:
        if is_canceled and is_canceled.is_set():
            raise CancelledError
        yield item


def _initialize_worker(thread_count: int, is_canceled: threading.Event) -> None:
    _worker_state.is_canceled = is_canceled
    torch.get_num_threads()  # initializes this thread's count now; a later lazy initialization would overwrite it
    torch.set_num_threads(thread_count)
