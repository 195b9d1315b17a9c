"""Keeps torch's CPU threads efficient beside other programs.

A step is thousands of short operations, and in each the threads wait for each other. They wait by spinning, which is
fastest while each has a core. Once one has lost its core, the others spin through the time that it needs to finish.
So while cores are short, waiting threads sleep.

The number of threads does not follow the load. It decides the order of sums, and so the last bits of every result.
"""

import ctypes
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import psutil
import torch

from macft.backends import cores
from macft.backends.torch import openmp

# The system counts CPU time in ticks of 10 to 16 ms, so a shorter interval would give noisy readings.
_SECONDS_BETWEEN_READINGS = 0.2
# Sleeping is a third slower on an idle CPU, and pays from about this shortage. It must be under half a core, which is
# all that a busy program gets when it shares one with a spinning thread.
_MAX_MISSING_CORES = 0.35
# One reading can be another program's brief burst, or span a time in which this process was suspended. Either is over
# by the time that it is seen.
_READINGS_BEFORE_SLEEPING = 2
# Whoever sets one of these has decided how the threads wait, or where they run.
_WAITING_VARIABLES = (
    "OMP_WAIT_POLICY",
    "GOMP_SPINCOUNT",
    "KMP_BLOCKTIME",
    "KMP_LIBRARY",
    "OMP_PROC_BIND",
    "OMP_PLACES",
    "GOMP_CPU_AFFINITY",
    "KMP_AFFINITY",
)
_THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Within the block, torch's threads keep to a container's CPU quota, and do not spin while cores are short."""
    library = openmp.runtime()
    num_threads = torch.get_num_threads()
    with ExitStack() as stack:
        if library and num_threads >= cores.quota() + 1 and _is_default(num_threads):
            num_threads = math.ceil(cores.quota())
            stack.enter_context(openmp.thread_limit(library, num_threads))
        if library and num_threads > 1 and not _is_any_set(_WAITING_VARIABLES):
            monitor = _monitor(library)
            stack.enter_context(monitor.watching(num_threads))
            if monitor.cores_are_short and openmp.has_blocktime(library):
                stack.enter_context(openmp.no_blocktime(library))
        yield


def _is_default(num_threads: int) -> bool:
    """Tells whether torch chose this number itself, from the machine's cores and without regard to a quota."""
    if _is_any_set(_THREAD_COUNT_VARIABLES):
        return False
    return num_threads in (_physical_cores(), len(cores.allowed_cpus()))


@cache
def _physical_cores() -> int | None:
    return psutil.cpu_count(logical=False)


def _is_any_set(variables: tuple[str, ...]) -> bool:
    return any(os.environ.get(name) for name in variables)


class _LoadMonitor:
    """A thread that follows other programs' load while macft computes, since it may change in the middle of a pass.

    The thread ends after one interval in which nothing was computed, and leaves the runtime as it was.
    """

    def __init__(self, library: ctypes.CDLL) -> None:
        self._short_readings = 0
        """How many in a row found cores short. It is kept while the thread is gone, as a guess for the next call."""
        self._library = library
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._num_threads = 1
        self._active_calls = 0
        self._was_called = False

    @property
    def cores_are_short(self) -> bool:
        return self._short_readings >= _READINGS_BEFORE_SLEEPING

    def record(self, free_cores: float) -> None:
        """Takes in a reading of the cores that other programs have left free."""
        if self._num_threads - free_cores > _MAX_MISSING_CORES:
            self._short_readings += 1
        else:
            self._short_readings = 0

    @contextmanager
    def watching(self, num_threads: int) -> Iterator[None]:
        """Marks a block that computes with this many threads."""
        with self._lock:
            if self._thread is None or not self._thread.is_alive():  # A forked process has lost its threads.
                self._thread = threading.Thread(target=self._watch, name="macft-load-monitor", daemon=True)
                self._thread.start()
            self._num_threads = num_threads
            self._was_called = True
            self._active_calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._active_calls -= 1

    def _watch(self) -> None:
        idle_team = None
        usage = cores.CpuUsage.now()
        while self._is_still_needed():
            needs_idle_team = self.cores_are_short and not openmp.has_blocktime(self._library)
            # Between calls, Python may be exiting, and then it refuses to start a thread.
            if needs_idle_team and idle_team is None and self._active_calls:
                idle_team = openmp.IdleTeam(self._library)
            elif idle_team and not needs_idle_team:
                idle_team.close()
                idle_team = None

            time.sleep(_SECONDS_BETWEEN_READINGS)
            earlier_usage = usage
            usage = cores.CpuUsage.now()
            self.record(usage.free_cores_since(earlier_usage))
        if idle_team:
            idle_team.close()

    def _is_still_needed(self) -> bool:
        """Tells whether anything has been computed since it was last asked. If not, the thread must end."""
        with self._lock:
            is_needed = self._was_called or self._active_calls > 0
            self._was_called = False
            if not is_needed:
                self._thread = None
            return is_needed


@cache
def _monitor(library: ctypes.CDLL) -> _LoadMonitor:
    return _LoadMonitor(library)
