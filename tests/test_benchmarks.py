"""How the benchmarks time trainers, and the one command that a user is asked to run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import turns
from tests.support import runs


@pytest.mark.slow
def test_the_report_on_this_machine_needs_no_data(llama, machine):
    command = [sys.executable, "-m", "benchmarks.this_machine", *runs.machine_words(machine), "--quick"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    ended = subprocess.run([*command, "--model", llama], capture_output=True, text=True, env=environment)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    peer = "mlx-lm" if machine["backend"] == "mlx" else "TRL + PEFT"
    assert "| block | passed |" in ended.stdout and f"| short-chats | {peer} |" in ended.stdout
    assert "failed" not in ended.stdout.lower()


@pytest.mark.slow
def test_trainers_that_take_turns_are_not_charged_for_each_others_steps(tmp_path, monkeypatch):
    script = (
        "import sys, time; from benchmarks.peers.clock import Clock; name = sys.argv.pop(1); clock = Clock()\n"
        "for _ in range(3):\n"
        "    time.sleep(0.5 * (name == 'slow')); assert name != 'broken', 'no such luck'\n"
        "    clock.losses.append(time.time()); clock.step_ended()\n"
        "clock.report(1)"
    )
    monkeypatch.setattr(turns, "command", lambda name: [sys.executable, "-c", script, name])
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    (job := tmp_path / "job.json").write_text('{"recipe": {}}')
    found = turns.run(["quick", "broken", "slow"], job, lean=False)
    assert "no such luck" in found.pop("broken")["error"]
    in_order = sorted((moment, name) for name, own in found.items() for moment in own["losses"])
    assert [name for _, name in in_order] == ["quick", "slow"] * 3
    quick, slow = (found[name]["ends"][-1] - found[name]["ends"][0] for name in ("quick", "slow"))
    assert quick < 0.5 and slow >= 1
