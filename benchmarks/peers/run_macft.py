"""Trains a job with `macft.train`, on the settings that its planner chooses."""

import tempfile
from contextlib import suppress

import macft
from benchmarks.peers.clock import Clock
from macft.data.batching.order import DataOrder
from macft.json_types import JsonObject

LEAN_SETTINGS = {
    "machine.micro_batch_tokens": 1,
    "machine.recompute": True,
    "machine.loss_chunk": 32,
    "machine.offload": True,
}


class Finished(Exception):
    """Ends a run after its last step, since saving and the report are not timed for any trainer."""


def take_only(step_numbers: list[int]) -> None:
    """Makes a run's first steps those with these numbers in its data order."""
    step_in_order = DataOrder.step
    number_by_step = dict(enumerate(step_numbers, 1))

    def step(order: DataOrder, step: int) -> list[int]:
        return step_in_order(order, number_by_step.get(step, step))

    DataOrder.step = step  # type: ignore[method-assign, assignment]


def main() -> None:
    clock = Clock()
    recipe = clock.recipe
    if clock.is_lean:
        recipe = recipe | LEAN_SETTINGS
    take_only(clock.job["step_numbers"])
    peaks = []

    def record(metrics: JsonObject) -> None:
        clock.step_ended()
        clock.losses.append(metrics["loss"])
        peaks.append(metrics["peak_memory_bytes"])
        if metrics["step"] == len(clock.job["steps"]):
            raise Finished

    with tempfile.TemporaryDirectory() as folder, suppress(Finished):
        macft.train(recipe | {"output": folder}, callback=record)

    if recipe["machine.backend"] == "torch" and recipe["machine.device"] == "cpu":
        clock.report(None)  # The peak is the resident size, as for the peers.
    else:
        clock.report(max(peaks))


if __name__ == "__main__":
    main()
