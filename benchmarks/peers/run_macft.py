"""macft, through `macft.train`, with the settings that its planner chooses."""

import tempfile
from contextlib import suppress
from typing import Any

import macft
from benchmarks.peers.clock import Clock

LEANEST = {
    "machine.micro_batch_tokens": 1,
    "machine.recompute": True,
    "machine.loss_chunk": 32,
    "machine.offload": True,
}


class Enough(Exception):
    """Saving and the report are not timed for any trainer."""


def main() -> None:
    clock, peaks = Clock(), []

    def record(line: dict[str, Any]) -> None:
        clock.step_ended()
        clock.losses.append(line["loss"])
        peaks.append(line["peak_memory_bytes"])
        if line["step"] == len(clock.job["steps"]):
            raise Enough

    with tempfile.TemporaryDirectory() as folder, suppress(Enough):
        macft.train(clock.recipe | (LEANEST if clock.is_lean else {}) | {"output": folder}, callback=record)
    is_resident = (clock.recipe["machine.backend"], clock.recipe["machine.device"]) == ("torch", "cpu")
    clock.report(None if is_resident else max(peaks))


if __name__ == "__main__":
    main()
