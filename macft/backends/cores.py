"""How many of the CPU's cores this process may use, and how many of those other programs leave free."""

import math
import os
import sys
import time
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import psutil

from macft.backends import cgroups


def allowed_cpus() -> list[int]:
    """Returns the numbers of the logical CPUs that this process may run on."""
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


@cache
def quota() -> float:
    """Returns the cores' worth of time that the process's cgroups allow. With no limit, it is infinite."""
    return min(cgroups.cpu_quotas(), default=math.inf)


class CpuUsage(NamedTuple):
    """A reading of the system's clocks. Two of them show what other programs have used in between."""

    taken_at: float
    process_seconds: float
    """The CPU time of this process."""
    seconds_by_cpu: list[float]
    """The CPU time of all processes, on each logical CPU."""

    @classmethod
    def now(cls) -> "CpuUsage":
        seconds_by_cpu = []
        with suppress(OSError):  # A sandbox may hide the system's figures. Then no other program is seen.
            for times in psutil.cpu_times(percpu=True):
                low_priority_seconds = getattr(times, "nice", 0.0)  # Windows has it within `user`.
                seconds_by_cpu.append(times.user + times.system + low_priority_seconds)
        return cls(time.monotonic(), time.process_time(), seconds_by_cpu)

    def free_cores_since(self, earlier: "CpuUsage") -> float:
        """Returns the mean number of cores that this process has used, or could have used beside the others."""
        cpus = allowed_cpus()
        used_by_cpu = [now - before for now, before in zip(self.seconds_by_cpu, earlier.seconds_by_cpu)]
        # The system lists only the CPUs that are online. If it leaves some out, its rows are not the CPUs' numbers.
        if cpus[-1] < len(used_by_cpu):
            used_by_cpu = [used_by_cpu[cpu] for cpu in cpus]
        used_by_others = sum(used_by_cpu) - (self.process_seconds - earlier.process_seconds)
        taken_cores = max(0.0, used_by_others) / (self.taken_at - earlier.taken_at)
        return min(len(cpus) - taken_cores, quota())
