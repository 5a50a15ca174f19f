"""How long torch's and NumPy's idle threads spin before they sleep. It must be set before either is imported.

A thread that has finished its part of an operation spins until the others have. By default it does so for
milliseconds, and if other work shares the cores, it takes CPU time from the thread that it waits for.
"""

import os
from pathlib import Path

_MARKER_VARIABLE = "SELD_THREAD_WAITING"  # set with the values, so that a child job recomputes them
_USER_VARIABLES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME")
_IDLE_SPIN_COUNT = 10_000  # bridges the gap between two operations of a step; GNU's default is 300,000


def _is_machine_busy() -> bool:
    """Whether other processes leave too few cores for this one's threads. Always False outside Linux."""
    load = Path("/proc/loadavg")
    if not load.exists():
        return False
    other_thread_count = int(load.read_text().split()[3].partition("/")[0]) - 1  # runnable threads
    return other_thread_count + len(os.sched_getaffinity(0)) > (os.cpu_count() or 1)


def limit_thread_spinning() -> None:
    """Disable spinning on a busy machine, and shorten it on an idle one. User-set variables are kept."""
    inherited = _MARKER_VARIABLE in os.environ and os.environ[_MARKER_VARIABLE] == os.environ.get("GOMP_SPINCOUNT")
    if not inherited and any(name in os.environ for name in _USER_VARIABLES):
        return
    busy = _is_machine_busy()
    os.environ["GOMP_SPINCOUNT"] = os.environ[_MARKER_VARIABLE] = "0" if busy else str(_IDLE_SPIN_COUNT)
    os.environ["KMP_BLOCKTIME"] = "0" if busy else "1"  # milliseconds, for the OpenMP of macOS and of conda
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")  # 2**20 cycles
