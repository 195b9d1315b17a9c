"""Interrupting runs, and changing or damaging files."""

import json
import os
import signal

import pytest

from tests.support.machines import TORCH

LONGER = {"train__steps": 12, "train__save_every": 2, "train__eval_every": 5, "lora__dropout": 0.1}


def signal_at(step, number=signal.SIGINT):
    """Returns a callback that sends this process the signal once that step is done."""

    def callback(record):
        if record["step"] == step and "loss" in record:
            os.kill(os.getpid(), number)

    return callback


def interrupted(train, run, machine=TORCH, step=7, **changes):
    """Trains into `run` until Ctrl-C stops it after `step`, and returns that folder."""
    with pytest.raises(KeyboardInterrupt):
        train(machine, signal_at(step), output=run, **LONGER | changes)
    return run


def zero_half(path):
    """Zeroes a file's second half, as a power cut does if the size reached the disk before the content."""
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
