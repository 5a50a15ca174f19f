import os
import time
from functools import partial

import psutil
import pytest

from seld_data.errors import SeldError
from seld_pipeline.executor import Executor


def test_tasks_start_in_the_order_given():
    start_times = Executor(1).run_tasks(dict.fromkeys(range(25), time.monotonic_ns), "test", "task")
    assert sorted(start_times, key=start_times.get) == list(range(25))


def raise_seld_error():
    raise SeldError("bad input")


@pytest.mark.parametrize("worker_count", [0, 2])
def test_seld_error_is_the_result_of_its_task_only(worker_count):
    reported = {}
    tasks = {"failing": raise_seld_error, "working": partial(abs, -2)}
    results = Executor(worker_count).run_tasks(tasks, "test", "task", on_result=reported.__setitem__)
    assert list(results) == list(tasks)
    assert results == reported
    assert isinstance(results["failing"], SeldError)
    assert (str(results["failing"]), results["working"]) == ("bad input", 2)


def list_listening_addresses():
    processes = psutil.Process(), psutil.Process(os.getppid())
    return {socket.laddr for process in processes for socket in process.net_connections() if not socket.raddr}


def test_local_workers_open_no_port():
    addresses_before = {socket.laddr for socket in psutil.Process().net_connections()}
    results = Executor(2).run_tasks(dict.fromkeys(range(2), list_listening_addresses), "test", "task")
    assert results[0] | results[1] <= addresses_before


def test_unexpected_exception_terminates_the_other_workers():
    children_before = {*psutil.Process().children()}
    with pytest.raises(ZeroDivisionError):
        Executor(2).run_tasks({0: partial(time.sleep, 3600), 1: partial(divmod, 1, 0)}, "test", "task")
    assert {*psutil.Process().children()} <= children_before
