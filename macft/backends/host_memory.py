"""This process's memory: how much it holds, how much more it may take, and how glibc's heap treats freed memory."""

import atexit
import ctypes
import gc
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from macft.backends import cgroups

# The parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
# Where glibc's own, growing thresholds end up. Any call of mallopt stops them from growing.
_MMAP_THRESHOLD = 32 << 20
_TRIM_THRESHOLD = 64 << 20
_DEFAULT_MMAP_MAX = 65536

_GC_THRESHOLD_DURING_IMPORTS = 50_000
_may_freeze_imports = False


def resident() -> int:
    """Returns the process's resident size in bytes."""
    return int(psutil.Process().memory_info().rss)


def available() -> int:
    """Returns how many more bytes the process may take: the least that the system and each cgroup above it allow."""
    return min([int(psutil.virtual_memory().available), *cgroups.memory_headrooms()])


def trim() -> None:
    """Calls `malloc_trim`, which gives back to the system the freed memory that glibc keeps for reuse."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def reuse_freed(wanted: bool) -> None:
    """Has glibc keep large arrays' memory when they are freed. Otherwise each step faults their pages in anew."""
    if not _has_glibc():
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD)
    if wanted:
        mallopt(_M_MMAP_MAX, 0)  # Every array comes from the heap,
        mallopt(_M_TRIM_THRESHOLD, -1)  # and the heap never shrinks by itself.
    else:
        mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Collects garbage less often. The libraries' imports make a million objects, which each collection scans."""
    thresholds = gc.get_threshold()
    if thresholds[0]:  # Zero turns collection off, and then it stays off.
        gc.set_threshold(max(thresholds[0], _GC_THRESHOLD_DURING_IMPORTS))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def allow_freezing_imports() -> None:
    """Lets `freeze_imports` act, once. It is for a process that is macft's own, since it affects every object."""
    global _may_freeze_imports
    _may_freeze_imports = True


def freeze_imports() -> None:
    """Hides the objects that exist now from later collections, each of which would take a quarter of a second.

    No cycle among them is freed before exit, so this comes after a framework's import and before a model's load.
    """
    global _may_freeze_imports
    if _may_freeze_imports:
        gc.freeze()
        atexit.register(gc.unfreeze)  # Python's teardown must free them, or Triton reports that they have leaked.
        _may_freeze_imports = False


class ResidentPeak:
    """The peak resident size since it was last taken.

    The system keeps only the peak of the process's whole life. That is exact when it has risen since the last call.
    Otherwise the largest sample must do.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._last_lifetime_peak = self._lifetime_peak()
        self._largest_sample = 0

    def sample(self) -> int:
        """Notes the present resident size, and returns it."""
        size = int(self._process.memory_info().rss)
        self._largest_sample = max(self._largest_sample, size)
        return size

    def take(self) -> int:
        """Returns the peak, and starts again."""
        self.sample()
        peak = self._largest_sample
        lifetime_peak = self._lifetime_peak()
        if lifetime_peak > self._last_lifetime_peak:
            peak = max(peak, lifetime_peak)
        self._last_lifetime_peak = lifetime_peak
        self._largest_sample = 0
        return peak

    def _lifetime_peak(self) -> int:
        if sys.platform == "win32":
            return int(self._process.memory_info().peak_wset)
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024  # macOS counts bytes, and Linux kibibytes.
