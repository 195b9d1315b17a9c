"""The OpenMP runtime that torch's CPU operations run on, and how to have its waiting threads sleep.

torch's wheels bring GNU's runtime on Linux, LLVM's on macOS and Intel's on Windows. Each reads OMP_WAIT_POLICY only as
it loads, which may have been before macft was imported. So the waiting is changed by other means.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from macft.backends import cores


@cache
def runtime() -> ctypes.CDLL | None:
    """Returns a library through which the runtime's functions can be called, or None if torch has no OpenMP."""
    if not torch.backends.openmp.is_available():
        return None
    # A function is also looked up in a library's dependencies, wherever the runtime is installed.
    paths: list[str | None] = [torch._C.__file__]
    if sys.platform == "linux":
        paths.insert(0, None)  # A runtime in LD_PRELOAD takes the place of torch's own.
    elif sys.platform == "win32":
        paths = [str(path) for path in Path(torch.__file__).parent.glob("lib/libiomp5md.dll")]
    for path in paths:
        library = ctypes.CDLL(path)
        if hasattr(library, "omp_set_num_threads"):
            return library
    return None


def has_blocktime(library: ctypes.CDLL) -> bool:
    """Tells whether the runtime is LLVM's or Intel's, in which a thread spins for its blocktime and then sleeps."""
    return hasattr(library, "kmp_set_blocktime")


@contextmanager
def no_blocktime(library: ctypes.CDLL) -> Iterator[None]:
    """Within the block, the threads that work for the calling thread sleep as soon as they have to wait."""
    former_blocktime = library.kmp_get_blocktime()
    library.kmp_set_blocktime(0)
    try:
        yield
    finally:
        library.kmp_set_blocktime(former_blocktime)


@contextmanager
def thread_limit(library: ctypes.CDLL, num_threads: int) -> Iterator[None]:
    """Within the block, the calling thread's operations use this many threads.

    `torch.set_num_threads` would set it for the whole process, and would empty oneDNN's cache at each call.
    """
    former_num_threads = torch.get_num_threads()
    library.omp_set_num_threads(num_threads)
    try:
        yield
    finally:
        library.omp_set_num_threads(former_num_threads)


class IdleTeam:
    """Threads that do nothing. For as long as they exist, the waiting threads of GNU's runtime sleep.

    That runtime has no function for this. But as its manual says of GOMP_SPINCOUNT, a thread spins 100 times, and not
    300,000, while the process has more OpenMP threads than CPUs. A team lasts as long as the thread that started it.
    """

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._start_team_and_wait, name="macft-idle-team", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closed.set()
        self._thread.join()

    def _start_team_and_wait(self) -> None:
        # The runtime counted the CPUs as it loaded, and the process may have been confined to fewer since.
        # That count is a new thread's default team size.
        num_cpus = max(len(cores.allowed_cpus()), self._library.omp_get_max_threads())
        team_size = min(num_cpus, os.cpu_count() or num_cpus) + 1
        harmless_work = self._library.omp_get_thread_num
        self._library.GOMP_parallel(harmless_work, None, team_size, 0)
        self._is_closed.wait()
