"""Running macft as a user does, and reading what it leaves."""

import json
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

import numpy as np
from typer.testing import CliRunner

from macft.cli.app import app
from macft.models.weights.tensor_files import read_tensors
from macft.runs.metrics_log import read_metrics


@dataclass
class Outcome:
    """A command's exit status, and what it printed."""

    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refused(self, *phrases):
        """Asserts that the command ended with a short error message that has all these phrases."""
        assert self.status == 2, self.out + self.err
        message = self.err[self.err.index("Error:") :]
        assert len(message) < 900, message
        assert all(phrase in message for phrase in phrases), message
        return True


def macft_cli(*words, stdin=None):
    result = CliRunner().invoke(app, [str(word) for word in words], input=stdin, catch_exceptions=False)
    return Outcome(result.exit_code, result.stdout, result.stderr)


def start_macft(*words, launcher=(sys.executable,), **options):
    command = [*launcher, "-m", "macft", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def wait_for_step(process, run, step, seconds=120):
    deadline = time.monotonic() + seconds
    while len(steps_of(run)) < step:
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()
        time.sleep(0.01)


def machine_words(machine):
    return [f"machine.{key}={value}" for key, value in machine.items()]


def steps_of(run):
    return [record for record in read_metrics(run) if "loss" in record]


def losses_of(run):
    return np.array([record["loss"] for record in steps_of(run)], float)


def adapter_of(run):
    return read_tensors(run / "adapter" / "adapter_model.safetensors")


def adapter_gap(first, second):
    """Returns the distance between two runs' adapters, relative to the second's norm."""
    reference = _flat_adapter(second)
    return float(np.linalg.norm(_flat_adapter(first) - reference) / np.linalg.norm(reference))


def _flat_adapter(run):
    tensors = adapter_of(run)
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


def essence(summary):
    """Returns the parts of `macft data --json` that decide what is learned."""
    examples = [(entry["tokens"], entry.get("trained"), entry.get("labels")) for entry in summary["examples"]]
    return summary["task"], summary["labels"], examples


def stop_at(step):
    """Returns a callback that presses Ctrl-C once that step is done."""

    def callback(record):
        if record["step"] == step and "loss" in record:
            signal.raise_signal(signal.SIGINT)

    return callback


def contents(folder):
    """Returns the bytes of every file under the folder, by relative path."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_run(first, second, machine):
    """Asserts that two runs are equal: bit for bit on a CPU, and up to rounding elsewhere."""
    if machine["device"] != "cpu":
        assert adapter_gap(first, second) < 1e-3
        return
    first_adapter = adapter_of(first)
    second_adapter = adapter_of(second)
    assert first_adapter.keys() == second_adapter.keys()
    for name, tensor in first_adapter.items():
        assert np.array_equal(tensor, second_adapter[name]), name
    assert np.array_equal(losses_of(first), losses_of(second))
