"""Task execution: in local processes under Dask's local scheduler, or on a dask.distributed cluster."""

import logging
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from seld_data.errors import SeldError
from seld_data.machine import disable_malloc_trim, get_cpu_count
from seld_data.progress import create_progress_bar
from seld_pipeline.slurm import LOOPBACK, SlurmWorkers
from seld_pipeline.threads import limit_to_one_thread

log = logging.getLogger("seldkit")
WAIT_MINUTES = 30.0
_MAX_ATTEMPTS = 3
_ASSUMED_CLUSTER_WORKERS = 256  # the actual count changes while a cluster runs
_Task = Callable[[], Any]
_Callback = Callable[[Any, Any], None]  # receives a task's key and its result
_worker_index = 0


class WorkerKilledError(SeldError):
    """A task terminated its worker process on every attempt."""

    @classmethod
    def from_key(cls, key: object) -> "WorkerKilledError":
        return cls(f"Workers kept dying on {key}. They may be out of memory, or the file may be corrupt.")


@dataclass(frozen=True)
class Executor:
    """Runs tasks in parallel. The default is one local process per core."""

    workers: int | None = None  # the number of local processes or Slurm jobs; 0 runs the tasks in this process
    scheduler: str | None = None  # the address of a running Dask cluster
    slurm: Sequence[str] | None = None  # sbatch options for each worker's job
    listen: str = LOOPBACK  # the address at which Slurm workers connect to this machine
    wait: float = WAIT_MINUTES  # the timeout, in minutes, for a cluster with no worker
    spawn: bool = False  # for tasks that may use CUDA, which fails in a fork after torch.cuda.is_available()

    @property
    def is_local(self) -> bool:
        return self.scheduler is None and self.slurm is None

    @property
    def max_workers(self) -> int:
        from dask.system import CPU_COUNT

        return _ASSUMED_CLUSTER_WORKERS if self.scheduler else self.workers or min(get_cpu_count(), CPU_COUNT)

    def run_tasks[Key, Result](
        self,
        tasks: Mapping[Key, Callable[[], Result]],
        title: str,
        unit: str,
        *,
        on_result: Callable[[Key, Result | SeldError], None] | None = None,
        unit_counts: Mapping[Key, int] | None = None,
    ) -> dict[Key, Result | SeldError]:
        """Start idempotent tasks in the order given, with a progress bar, and return their results in that order.

        The result of a failed task is the SeldError that it raised, or a WorkerKilledError that names its key.
        Any other exception terminates all workers and propagates.

        Args:
            tasks: Picklable functions by key, such as a recording's name.
            title: The label of the progress bar.
            unit: What the progress bar counts.
            on_result: Called in this process as each task finishes, so that an interrupt loses no finished work.
            unit_counts: The number of units in each task. The default is 1.
        """
        results: dict[Key, Result | SeldError] = {}
        counts = unit_counts or dict.fromkeys(tasks, 1)
        with create_progress_bar(title, unit, sum(counts.values())) as progress:

            def record_result(key: Key, result: Result | SeldError) -> None:
                results[key] = result
                if on_result:
                    on_result(key, result)
                progress.update(counts[key])

            if self.workers == 0 or not tasks:
                for key, task in tasks.items():
                    record_result(key, _call_task(task))
            elif self.is_local:
                _run_locally(dict(tasks), record_result, self.max_workers, self.spawn)
            else:
                slurm = None if self.scheduler else SlurmWorkers(self.workers or 1, self.slurm or (), self.listen)
                with self._connect_client(slurm) as client:
                    _run_on_cluster(client, tasks, record_result, self.wait, slurm)
        return {key: results[key] for key in tasks}

    @contextmanager
    def _connect_client(self, slurm: SlurmWorkers | None) -> Iterator[Any]:
        from distributed import Client

        with ExitStack() as stack:
            try:
                target = stack.enter_context(slurm.start_cluster()) if slurm else self.scheduler
                client = stack.enter_context(Client(target, timeout=20, set_as_default=False))
            except (OSError, ValueError, RuntimeError) as error:
                raise SeldError(f"Cannot reach the Dask cluster {self.scheduler or 'on Slurm'}: {error}") from None
            yield client


def get_worker_index() -> int:
    """The zero-based index of this local worker process, or 0 in any other process."""
    return _worker_index


def _call_task(task: _Task, tune_allocator: bool = False) -> Any:
    """`tune_allocator` is irreversible, so it is set only in workers that seldkit started."""
    if tune_allocator:
        disable_malloc_trim()
    try:
        return task()
    except SeldError as error:
        return error


def _initialize_worker(stop_reader: Connection, worker_counter: Any) -> None:
    """Use one thread and ignore SIGINT. Exit when the parent dies or `stop_reader` becomes readable."""
    global _worker_index
    with worker_counter.get_lock():
        _worker_index = worker_counter.value
        worker_counter.value += 1
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["OMP_NUM_THREADS"] = "1"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)

    def exit_with_parent() -> None:
        wait([stop_reader, multiprocessing.parent_process().sentinel])  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _run_in_pool(pending: dict[Any, _Task], callback: _Callback, worker_count: int, spawn: bool) -> set[Any]:
    """Remove finished tasks from `pending`. Returns the keys of the tasks that were running when a worker died."""
    import dask
    from dask.callbacks import Callback

    torch = sys.modules.get("torch")  # a fork inherits imported modules, but cannot inherit a CUDA context
    can_fork = sys.platform == "linux" and not spawn and not (torch and torch.cuda.is_initialized())
    running = set()

    # Dask starts independent tasks in reverse alphabetical order of their names.
    keys = {f"seldkit-{10**9 - 1 - index}": key for index, key in enumerate(pending)}
    delayed = [dask.delayed(_call_task)(pending[key], True, dask_key_name=name) for name, key in keys.items()]

    def on_start(name: str, *_: object) -> None:
        running.add(keys[name])

    def on_finish(name: str, result: Any, *_: object) -> None:
        running.remove(keys[name])
        del pending[keys[name]]
        callback(keys[name], result)

    context = multiprocessing.get_context("fork" if can_fork else "spawn")
    stop_reader, stop_writer = context.Pipe(duplex=False)
    worker_arguments = stop_reader, context.Value("i", 0)
    pool = ProcessPoolExecutor(min(worker_count, len(pending)), context, _initialize_worker, worker_arguments)
    with stop_reader, stop_writer, limit_to_one_thread(), pool, Callback(pretask=on_start, posttask=on_finish):
        try:
            dask.compute(*delayed, scheduler=pool, chunksize=1, optimize_graph=False)
        except BrokenProcessPool:
            return running
        except BaseException:
            stop_writer.send(True)
            raise
    return set()


def _run_locally(pending: dict[Any, _Task], callback: _Callback, worker_count: int, spawn: bool) -> None:
    while pending:
        for key in _run_in_pool(pending, callback, worker_count, spawn):
            isolated = {key: pending.pop(key)}  # retried alone, so that only the task that kills its worker fails
            if all(_run_in_pool(isolated, callback, 1, spawn) for _ in range(_MAX_ATTEMPTS)):
                callback(key, WorkerKilledError.from_key(key))


def _run_on_cluster(
    client: Any, tasks: Mapping[Any, _Task], callback: _Callback, timeout_minutes: float, slurm: SlurmWorkers | None
) -> None:
    """Raises SeldError after `timeout_minutes` without a worker, or as soon as Slurm cannot provide one."""
    from distributed import KilledWorker

    futures = client.map(_call_task, list(tasks.values()), tune_allocator=bool(slurm), pure=False)
    pending = dict(zip(futures, tasks, strict=True))
    finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for future in pending:
        future.add_done_callback(finished.put)
    last_worker_time, had_worker, logged_status = time.monotonic(), False, ""
    while pending:
        idle_seconds = time.monotonic() - last_worker_time
        try:  # back off, to limit the calls to squeue
            future = finished.get(timeout=min(1 + idle_seconds / 4, 30, max(0.1, timeout_minutes * 60 - idle_seconds)))
        except queue.Empty:
            if not client.nthreads():
                status = slurm.describe_job_queue(had_worker) if slurm else "none has joined the scheduler"
                if time.monotonic() - last_worker_time > timeout_minutes * 60:
                    raise SeldError(
                        f"There has been no worker for {timeout_minutes:g} minutes: {status}. Finished work is kept. "
                        "Repeat the command with other worker options, or with a larger `wait=MINUTES`."
                    ) from None
                if idle_seconds > 10 and status != logged_status:
                    log.info(f"Waiting up to {timeout_minutes:g} minutes for a worker: {status}.")
                    logged_status = status
                continue
        else:
            key = pending.pop(future)
            try:
                result = future.result()
            except KilledWorker:
                result = WorkerKilledError.from_key(key)
            callback(key, result)
        last_worker_time, had_worker = time.monotonic(), True
