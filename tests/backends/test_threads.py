"""How torch's CPU threads share the cores with other programs, and keep to a container's quota."""

import ctypes.util
import json
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.busy_cpu import busy_programs
from macft.backends import cgroups, cores
from tests.support import runs

torch = pytest.importorskip("torch")

from macft.backends.torch import openmp, threads  # noqa: E402
from macft.backends.torch.device import MemoryTracker  # noqa: E402

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(cores.allowed_cpus()) < 2, reason="needs Linux and two cores"
)

# It prints, for an idle CPU, a busy one, an idle one again, and after macft's work, whether torch's threads sleep.
# A thread that sleeps gives up its core in each pause between two operations, and one that spins never does.
WAITING = """
import json, resource, time
import torch
from macft.backends import cores
from macft.backends.torch import threads
from macft.backends.torch.device import on_device

torch.set_num_threads(2)
values = torch.ones(1 << 17)
threads._SECONDS_BETWEEN_READINGS = 0.05

def sleeps():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(100):
        values.neg_()
        sum(range(10_000))
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before > 60

findings = []
for free_cores in (2, 1, 2, 1):
    cores.CpuUsage.free_cores_since = lambda *_: free_cores
    with on_device(torch.device("cpu")):
        time.sleep(0.4)
    with on_device(torch.device("cpu")):
        findings.append(sleeps())
time.sleep(0.5)
findings.append(sleeps())
print(json.dumps(findings))
"""


def llvm_runtime():
    """conda-forge's llama.cpp brings LLVM's runtime, which is the one in torch for a Mac."""
    program = shutil.which("llama-server")
    beside_llama_cpp = program and Path(program).resolve().parents[1] / "lib" / "libomp.so"
    if beside_llama_cpp and beside_llama_cpp.is_file():
        return str(beside_llama_cpp)
    return ctypes.util.find_library("omp") or pytest.skip("needs LLVM's OpenMP runtime")


@pytest.fixture
def two_threads(monkeypatch):
    for name in (*threads._THREAD_COUNT_VARIABLES, *threads._WAITING_VARIABLES):
        monkeypatch.delenv(name, raising=False)
    threads._monitor.cache_clear()  # It remembers the last load that it saw.
    former = torch.get_num_threads()
    with openmp.thread_limit(openmp.runtime(), 2):
        yield
    assert torch.get_num_threads() == former


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["torch's", "LLVM's"])
def test_threads_sleep_only_while_cores_are_short_and_macft_computes(runtime):
    environment = {name: value for name, value in os.environ.items() if name not in threads._WAITING_VARIABLES}
    if runtime == "LLVM's":
        environment["LD_PRELOAD"] = llvm_runtime()
    environment["PYTHONPATH"] = str(Path(__file__).parents[2])
    output = subprocess.check_output([sys.executable, "-c", WAITING], env=environment)
    assert json.loads(output) == [False, True, False, True, False]


@pytest.mark.parametrize("variable", ["OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME", "OMP_PROC_BIND", None])
def test_a_users_own_way_of_waiting_is_kept(variable, two_threads, monkeypatch):
    watched = []
    monitor = threads._monitor
    monkeypatch.setattr(threads, "_monitor", lambda library: watched.append(library) or monitor(library))
    if variable:
        monkeypatch.setenv(variable, "1")
    with threads.sharing_cores():
        assert bool(watched) == (variable is None)


@pytest.mark.slow
def test_a_run_that_sleeps_and_spins_by_turns_has_the_same_bits(train, tiny_model, two_threads, monkeypatch):
    wide = tiny_model(hidden_size=256, intermediate_size=1024)  # Smaller operations would use only one thread.
    teams = []
    idle_team = openmp.IdleTeam
    monkeypatch.setattr(openmp, "IdleTeam", lambda library: teams.append(library) or idle_team(library))
    monkeypatch.setattr(threads, "_SECONDS_BETWEEN_READINGS", 0.005)

    # Few shapes show another number of threads in their bits, so that number is watched as well.
    thread_counts = set()
    sample = MemoryTracker.sample
    monkeypatch.setattr(
        MemoryTracker, "sample", lambda self: thread_counts.add(torch.get_num_threads()) or sample(self)
    )

    monkeypatch.setattr(cores.CpuUsage, "free_cores_since", lambda *_: 2)
    alone = train(model=wide, train__steps=2)
    assert not teams
    monkeypatch.setattr(cores.CpuUsage, "free_cores_since", lambda *_: 2 if time.monotonic() % 0.1 < 0.02 else 1)
    beside_others = train(model=wide, train__steps=2)
    assert teams or openmp.has_blocktime(openmp.runtime())

    adapters = [(run / "adapter" / "adapter_model.safetensors").read_bytes() for run in (alone, beside_others)]
    assert runs.losses_of(alone).tolist() == runs.losses_of(beside_others).tolist()
    assert adapters[0] == adapters[1]
    assert thread_counts == {2}


def test_threads_sleep_through_a_lasting_shortage_and_not_after_a_burst():
    monitor = threads._LoadMonitor(openmp.runtime())
    findings = []
    for free_cores in (1, 0, 1, 0, 0, 0, 1):
        monitor.record(free_cores)
        findings.append(monitor.cores_are_short)
    assert findings == [False, False, False, False, True, True, False]


def test_other_programs_are_seen():
    num_cpus = len(cores.allowed_cpus())
    with busy_programs(1):
        before = cores.CpuUsage.now()
        time.sleep(0.3)
        assert cores.CpuUsage.now().free_cores_since(before) < num_cpus - 0.5


@pytest.mark.parametrize(
    ("own_seconds", "seconds_by_cpu", "quota", "expected"),
    [
        (4, [2, 2, 0], math.inf, 2),  # Its own work takes nothing from it.
        (4, [2, 2, 2], math.inf, 2),  # Nor does work on a CPU that it may not use.
        (3, [2, 2, 0], math.inf, 1.5),
        (0, [2, 0, 0], math.inf, 1),
        (1, [1, 0, 0], 0.5, 0.5),
        (4, [], math.inf, 2),  # The system hides its figures.
    ],
)
def test_the_free_cores_are_those_that_others_leave(own_seconds, seconds_by_cpu, quota, expected, monkeypatch):
    monkeypatch.setattr(cores, "allowed_cpus", lambda: [0, 1])
    monkeypatch.setattr(cores, "quota", lambda: quota)
    before = cores.CpuUsage(10, 0, [0] * len(seconds_by_cpu))
    assert cores.CpuUsage(12, own_seconds, seconds_by_cpu).free_cores_since(before) == expected


def test_a_system_that_hides_its_load_is_taken_to_be_idle(monkeypatch):
    def refuse(percpu):
        raise PermissionError

    monkeypatch.setattr(psutil, "cpu_times", refuse)
    assert cores.CpuUsage.now().seconds_by_cpu == []
    on_windows = SimpleNamespace(user=2.0, system=1.0)
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [on_windows])
    assert cores.CpuUsage.now().seconds_by_cpu == [3]


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/outer/inner", {"outer/cpu.max": "150000 100000", "outer/inner/cpu.max": "max 100000"}, [1.5]),
        ("4:cpu,cpuacct:/docker/id", {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "50000"}, [2]),
        ("4:cpu:/\n3:cpuset:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_a_cpu_quota_is_read_from_either_version_of_cgroups(membership, files, expected, tmp_path, monkeypatch):
    for name, text in (files | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cgroups, "_OWN_CGROUP", tmp_path / "own")
    assert list(cgroups.cpu_quotas()) == expected


@pytest.mark.parametrize(
    ("quota", "chosen_by", "expected"),
    [(1, "torch", 1), (0.5, "torch", 1), (1.5, "torch", 2), (1, "variable", 2), (1, "set_num_threads", 2)],
)
def test_only_torchs_default_thread_count_is_cut_to_a_quota(quota, chosen_by, expected, two_threads, monkeypatch):
    num_cores = 16 if chosen_by == "set_num_threads" else 2
    monkeypatch.setattr(threads, "_physical_cores", lambda: num_cores)
    monkeypatch.setattr(cores, "allowed_cpus", lambda: list(range(num_cores)))
    monkeypatch.setattr(cores, "quota", lambda: quota)
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    if chosen_by == "variable":
        monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with threads.sharing_cores():
        assert torch.get_num_threads() == expected
    assert torch.get_num_threads() == 2
