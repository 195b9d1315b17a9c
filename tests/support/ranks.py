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
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    program, flags = {
        "torch": ("torchrun", f"--nproc-per-node={ranks} --master-addr=127.0.0.1 --master-port={port} --no-python"),
        "mlx": ("mlx.launch", f"--backend ring --hosts 127.0.0.1 -n {ranks} --starting-port {port} --"),
    }[backend]
    launcher = [str(Path(sys.executable).with_name(program)), *flags.split(), sys.executable, *python_flags]
    process = runs.start_macft("train", *words, launcher=launcher, stdin=subprocess.DEVNULL)
    if (backend, sys.platform) == ("mlx", "linux"):  # mlx.launch's threads spin, which starves two cores.
        watched = psutil.Process(process.pid)
        while process.poll() is None and len(watched.children()) < ranks:
            time.sleep(0.05)
        for thread in watched.threads():
            os.setpriority(os.PRIO_PROCESS, thread.id, 19)
    return process


def as_words(settings):
    return [f"{key.replace('__', '.')}={value}" for key, value in settings.items()]
