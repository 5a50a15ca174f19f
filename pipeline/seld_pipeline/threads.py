"""Limits BLAS and OpenCV to one thread, for workers that already occupy every core."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import LibController, ThreadpoolController


@cache
def _get_blas_libraries() -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Use one thread inside the block, and restore the previous numbers afterwards."""
    with ExitStack() as stack:
        for library in _get_blas_libraries():
            # In a forked worker, setting any number starts a spinning thread per core.
            if (thread_count := library.num_threads) != 1:
                stack.callback(library.set_num_threads, thread_count)
                library.set_num_threads(1)
        if (cv2 := sys.modules.get("cv2")) and (thread_count := cv2.getNumThreads()) != 1:
            stack.callback(cv2.setNumThreads, thread_count)
            cv2.setNumThreads(0)  # 1 would wait for its threads to end, which hangs after a fork
        yield
