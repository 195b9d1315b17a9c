"""The limits that Linux's control groups put on this process, as in a container."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")


class _MemoryFiles(NamedTuple):
    """Where one version of cgroups keeps its memory figures."""

    limit: str
    usage: str
    stat_prefix: str


_MEMORY_V1 = _MemoryFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_MEMORY_V2 = _MemoryFiles("memory.max", "memory.current", "")
# Version 2 has the quota and its period in one file, and version 1 has a file for each.
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def memory_headrooms() -> Iterator[int]:
    """Yields the bytes left under each memory limit. Cached files count as free, since the kernel evicts them."""
    for folder in _folders("memory"):
        for files in (_MEMORY_V1, _MEMORY_V2):
            if not (folder / files.limit).is_file():
                continue
            limit = (folder / files.limit).read_text().strip()
            if not limit.isdecimal():
                continue
            usage = int((folder / files.usage).read_text())
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            page_cache = sum(int(stats.get(files.stat_prefix + name, 0)) for name in ("active_file", "inactive_file"))
            yield int(limit) - usage + page_cache


def cpu_quotas() -> Iterator[float]:
    """Yields each limit on CPU time, in cores, as `docker run --cpus` sets it."""
    for folder in _folders("cpu"):
        for names in _CPU_FILES:
            if not (folder / names[0]).is_file():
                continue
            quota, period = " ".join((folder / name).read_text() for name in names).split()
            if quota.isdecimal():  # No limit is written as `max`, or as -1.
                yield int(quota) / int(period)


def _folders(controller: str) -> Iterator[Path]:
    """Yields the folder of this process's cgroup and those of its parents, all of whose limits apply."""
    if not _OWN_CGROUP.is_file():
        return
    for line in _OWN_CGROUP.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # Version 2 has one hierarchy for all controllers.
            root = _CGROUPS
        elif controller in controllers.split(","):
            root = _CGROUPS / controller
        else:
            continue
        cgroup = Path(name.lstrip("/"))
        for level in (cgroup, *cgroup.parents):
            yield root / level
