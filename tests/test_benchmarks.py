"""Tests how the benchmarks time trainers, and the one command that a user is asked to run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import turns
from tests.support import runs

# The first argument makes this trainer quick, slow or broken. It reports the time of each step as its loss.
FAKE_TRAINER = """
import sys, time
from benchmarks.peers.clock import Clock

name = sys.argv.pop(1)
clock = Clock()
for _ in range(3):
    if name == "slow":
        time.sleep(0.5)
    assert name != "broken", "no such luck"
    clock.losses.append(time.time())
    clock.step_ended()
clock.report(1)
"""


@pytest.mark.slow
def test_the_report_on_this_machine_needs_no_data(llama, machine):
    command = [sys.executable, "-m", "benchmarks.this_machine", *runs.machine_words(machine), "--quick"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    process = subprocess.run([*command, "--model", llama], capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stdout + process.stderr
    peer = "mlx-lm" if machine["backend"] == "mlx" else "TRL + PEFT"
    assert "| block | passed |" in process.stdout
    assert f"| short-chats | {peer} |" in process.stdout
    assert "failed" not in process.stdout.lower()


@pytest.mark.slow
def test_trainers_that_take_turns_are_not_charged_for_each_others_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "command", lambda name: [sys.executable, "-c", FAKE_TRAINER, name])
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    job = tmp_path / "job.json"
    job.write_text('{"recipe": {}}')

    results = turns.run(["quick", "broken", "slow"], job, lean=False)
    assert "no such luck" in results.pop("broken")["error"]

    steps = []
    for name, result in results.items():
        steps += [(moment, name) for moment in result["losses"]]
    assert [name for _, name in sorted(steps)] == ["quick", "slow"] * 3

    seconds = {name: result["ends"][-1] - result["ends"][0] for name, result in results.items()}
    assert seconds["quick"] < 0.5
    assert seconds["slow"] >= 1
