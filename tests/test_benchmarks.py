"""The one command that a user is asked to run, and to paste the output of."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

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
