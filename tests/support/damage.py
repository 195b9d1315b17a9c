"""Interrupting runs, and changing or damaging files."""

import json
import os
import signal

import pytest

from tests.support.machines import TORCH

LONGER = {"train__steps": 12, "train__save_every": 2, "train__eval_every": 5, "lora__dropout": 0.1}


def signal_at(step, number=signal.SIGINT):
    return lambda record: os.kill(os.getpid(), number) if record["step"] == step and "loss" in record else None


def interrupted(train, run, machine=TORCH, step=7, **changes):
    with pytest.raises(KeyboardInterrupt):
        train(machine, signal_at(step), output=run, **LONGER | changes)
    return run


def zero_half(path):
    """As a power cut leaves a file whose size reached the disk before its content did."""
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
