"""Starting ranks on loopback, under each backend's real launcher."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support import runs
from tests.support.machines import needs_mlx

BACKENDS = ["torch", pytest.param("mlx", marks=[needs_mlx, pytest.mark.slow])]


def launch(backend, words, ranks=2, python_flags=()):
    """Starts `macft train` with these words on several ranks, and returns the launcher's process."""
    port = free_port()
    if backend == "torch":
        program = "torchrun"
        flags = f"--nproc-per-node={ranks} --master-addr=127.0.0.1 --master-port={port} --no-python"
    else:
        program = "mlx.launch"
        flags = f"--backend ring --hosts 127.0.0.1 -n {ranks} --starting-port {port} --"
    launcher = [str(Path(sys.executable).with_name(program)), *flags.split(), sys.executable, *python_flags]
    process = runs.start_macft("train", *words, launcher=launcher, stdin=subprocess.DEVNULL)
    if backend == "mlx" and sys.platform == "linux":
        _lower_launchers_priority(process, ranks)
    return process


def as_words(settings):
    """Turns settings with `__` for the dot into the command line's `key=value` words."""
    return [f"{key.replace('__', '.')}={value}" for key, value in settings.items()]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _lower_launchers_priority(process, ranks):
    """mlx.launch's threads spin, which starves two cores. The ranks must start first, or they would inherit this."""
    launcher = psutil.Process(process.pid)
    while process.poll() is None and len(launcher.children()) < ranks:
        time.sleep(0.05)
    for thread in launcher.threads():
        os.setpriority(os.PRIO_PROCESS, thread.id, 19)
