"""Two ranks on loopback, under each backend's real launcher."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from macft.training.run_folder import read_metrics
from tests.support import runs
from tests.support.machines import needs_mlx


def launch(backend, words):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    program, flags = {
        "torch": ("torchrun", f"--nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port} --no-python"),
        "mlx": ("mlx.launch", f"--backend ring --hosts 127.0.0.1 -n 2 --starting-port {port} --"),
    }[backend]
    launcher = [str(Path(sys.executable).with_name(program)), *flags.split(), sys.executable]
    process = runs.start_macft("train", *words, launcher=launcher, stdin=subprocess.DEVNULL)
    if (backend, sys.platform) == ("mlx", "linux"):  # mlx.launch's threads spin, which starves two cores.
        watched = psutil.Process(process.pid)
        while process.poll() is None and len(watched.children()) < 2:
            time.sleep(0.05)
        for thread in watched.threads():
            os.setpriority(os.PRIO_PROCESS, thread.id, 19)
    return process


@pytest.mark.parametrize("backend", ["torch", pytest.param("mlx", marks=[needs_mlx, pytest.mark.slow])])
def test_ranks_give_one_ranks_run_through_kills_and_resumes(backend, train, llama, chats, tmp_path):
    """One rank, then two until one is killed, then one, then two to the end. Each epoch ends on a single row."""
    machine, run = {"backend": backend, "device": "cpu"}, tmp_path / "run"
    settings = {"train__steps": 36, "train__batch_size": 3, "train__save_every": 2, "lora__dropout": 0.1, "quantize": 4}
    settings |= {"train__learning_rate": 1e-3, "train__eval_every": 20}
    words = [f"{key.replace('__', '.')}={value}" for key, value in settings.items()]
    words += [
        f"model={llama}",
        f"data.train={chats}",
        "data.valid=0.2",
        "lora.rank=4",
        f"output={run}",
        "machine.device=cpu",
        "--json",
    ]

    def one_rank(more_steps):
        last = len(runs.steps_of(run)) + more_steps
        with pytest.raises(KeyboardInterrupt):
            train(
                machine,
                lambda record: record["step"] == last and signal.raise_signal(signal.SIGINT),
                output=run,
                **settings,
            )

    one_rank(3)
    process = launch(backend, words)
    runs.wait_for_step(process, run, 12)
    family = psutil.Process(process.pid).children(recursive=True)
    ranks = [child for child in family if "macft" in child.cmdline() and not child.children()]
    next(child for child in ranks if "1" in (child.environ().get("RANK"), child.environ().get("MLX_RANK"))).kill()
    out, err = process.communicate(timeout=60)
    assert not psutil.wait_procs(ranks, timeout=20)[1] and not (run / "adapter").exists()
    assert "Another rank has stopped" in out + err

    one_rank(3)
    process = launch(backend, words)
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0 and json.loads(out)["steps"] == 36 and err.count("Training with") == 1, err

    alone = train(machine, **settings)
    np.testing.assert_allclose(runs.losses_of(run), runs.losses_of(alone), atol=1e-4)
    evaluations = (
        [record["valid_loss"] for record in read_metrics(path) if "valid_loss" in record] for path in (run, alone)
    )
    np.testing.assert_allclose(*evaluations, atol=1e-4)
    shared = [record for record in runs.steps_of(run) if "rank_tokens" in record]
    assert all(sum(record["rank_tokens"]) == record["tokens"] for record in shared)
    assert {all(record["rank_tokens"]) for record in shared} == {True, False}
