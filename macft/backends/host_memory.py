"""This process's memory, and how much more it may take."""

import ctypes
import gc
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def resident() -> int:
    return int(psutil.Process().memory_info().rss)


def available() -> int:
    return min([int(psutil.virtual_memory().available), *_cgroup_room()])


def trim() -> None:
    """Has glibc give freed memory back to the system, which it otherwise keeps for reuse."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def reuse_freed(wanted: bool) -> None:
    """glibc gives large arrays back as soon as they are freed, so each step would fault their pages in anew."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0 if wanted else 65536)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1 if wanted else 64 << 20)


@contextmanager
def fewer_collections() -> Iterator[None]:
    """While the libraries are imported. They make a million lasting objects, which Python would search many times."""
    before = gc.get_threshold()
    gc.set_threshold(max(before[0], 50_000) if before[0] else 0)
    try:
        yield
    finally:
        gc.set_threshold(*before)


class ResidentPeak:
    """The system keeps only the peak of the process's whole life, so between records it is sampled."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._record, self._sampled = self._lifetime_peak(), 0

    def sample(self) -> int:
        now = int(self._process.memory_info().rss)
        self._sampled = max(self._sampled, now)
        return now

    def take(self) -> int:
        self.sample()
        record = self._lifetime_peak()
        peak = max(self._sampled, record if record > self._record else 0)
        self._record, self._sampled = record, 0
        return peak

    def _lifetime_peak(self) -> int:
        if sys.platform == "win32":
            return int(self._process.memory_info().peak_wset)
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _cgroup_room() -> list[int]:
    """What each limit above this process leaves. Cached files count as free, since the kernel evicts them."""
    rooms = []
    for line in _OWN_CGROUP.read_text().splitlines() if _OWN_CGROUP.is_file() else []:
        _, controllers, name = line.split(":", 2)
        if controllers == "":
            root, limit_file, usage_file, prefix = _CGROUPS, "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            root, limit_file, usage_file, prefix = (
                _CGROUPS / "memory",
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                "total_",
            )
        else:
            continue
        own = Path(name.lstrip("/"))
        for folder in (root / level for level in (own, *own.parents)):
            if (folder / limit_file).is_file() and (limit := (folder / limit_file).read_text().strip()).isdecimal():
                stats = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                cached = sum(int(stats.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                rooms.append(int(limit) - int((folder / usage_file).read_text()) + cached)
    return rooms
