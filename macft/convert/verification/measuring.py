"""Runs the base, the tuned model and a quantized export on the check's rows, one model and one block at a time."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from macft.adapters.adapter import Adapter
from macft.adapters.source import Source
from macft.adapters.starting_model import starting_model
from macft.backends.devices import Device
from macft.convert.calibration.examples import CalibrationData
from macft.convert.streamed_engine import streamed_engine
from macft.convert.verification.contents import CheckFailed
from macft.convert.verification.predictions import HiddenStates, PredictionChanges, compare_predictions
from macft.data.examples import Examples
from macft.models.weights.store import Weights
from macft.notices import tracked
from macft.runtime.engine import Engine
from macft.tasks.common.loss_positions import target_counts
from macft.tasks.datasets.calibration_sample import random_sample
from macft.tasks.metrics.confidence_intervals import Measures
from macft.tasks.task import Task, with_intervals

# The metrics are measured on a sample of a larger validation set. Long rows may exceed this, since the paired test
# needs a number of them.
_MAX_SCORED_TOKENS = 24_576
_MIN_SCORED_EXAMPLES = 24
# Whole distributions are compared on the host, so on fewer tokens still.
_MAX_COMPARED_TOKENS = 4096
_MIN_COMPARED_EXAMPLES = 8
_MAX_COMPARED_POSITIONS = 1024

# The micro-batches that share one read of each block hold this many hidden values between blocks: 64 MiB.
_VALUES_IN_A_GROUP = 1 << 24


class Model(NamedTuple):
    """What the check runs."""

    weights: Weights
    adapter: Adapter


@dataclass(frozen=True)
class Measurements:
    """What the three models gave on the same rows."""

    measures: dict[str, Measures]
    """The task's metrics, for `base`, `run` and `export`. It is empty without a task, and may lack the base."""
    predictions: PredictionChanges
    """Without a base, the tuned model stands in for it."""
    row_of_position: np.ndarray
    """(positions,): which row each entry of `predictions` is from."""
    rows: int


def base_model(source: Source, task: Task | None) -> Model | None:
    """Returns the model whose distance from the source is the tuning, or None for a source that has no tuning apart.

    It raises `MacftError` if a fully tuned model's base cannot be opened.
    """
    if not source.is_tuned and not source.origin:
        return None
    start = starting_model(source)
    adapter = start.adapter
    # What the run took over from `lora.init` is in the export too, and as easily lost. But a margin is measured from
    # the run's own reference model.
    if task is None or not task.has_reference:
        adapter = adapter.without_block_changes()
    return Model(start.model.weights(start.bits), adapter)


def measure(models: dict[str, Model], calibration: CalibrationData, device: Device) -> Measurements:
    """Runs each model on the check's rows. Any `base` comes before `run` and `export`, since it is the reference."""
    task = calibration.check_task
    scored = _sample_to_score(calibration.check)
    compared = _sample_to_compare(scored)

    measures = {}
    hidden_states = {}
    for name, model in tracked(models.items(), len(models), f"Measuring on {calibration.checked_on}"):
        group_tokens = _VALUES_IN_A_GROUP // model.weights.spec.hidden_size
        with closing(streamed_engine(model.weights, model.adapter, device, group_tokens)) as engine:
            hidden_states[name] = HiddenStates(model.weights, _hidden_states(engine, compared))
            if task is None:
                continue
            if task.has_reference and name == "base":
                scored = replace(scored, reference=task.reference(engine, scored))
            scores = task.score(engine, scored)
        if not np.isfinite(scores).all():
            raise CheckFailed(f"the {name}'s outputs are not finite")
        measures[name] = with_intervals(task, scored, scores, task.metrics(scored, scores))

    tuned = hidden_states["run"]
    predictions = compare_predictions(tuned, hidden_states["export"], hidden_states.get("base", tuned))
    row_of_position = np.repeat(compared.rows, target_counts(compared))
    row_count = len(np.unique(scored.rows if task else compared.rows))
    return Measurements(measures, predictions, row_of_position, row_count)


def _sample_to_score(examples: Examples) -> Examples:
    """Returns all the examples, or a random sample if they are many. A file's first rows may all be of one kind."""
    order = np.random.default_rng(0).permutation(len(examples))
    total_tokens = np.cumsum(examples.token_counts(order.tolist()))
    count = max(_MIN_SCORED_EXAMPLES, int(np.count_nonzero(total_tokens <= _MAX_SCORED_TOKENS)))
    return examples.take(np.isin(np.arange(len(examples)), order[:count]))


def _sample_to_compare(examples: Examples) -> Examples:
    """Returns a few sequences, with a mask on positions that predict a target. Each has at least one."""
    sample = random_sample(examples, None, seed=0)
    sample = sample.first(max(_MIN_COMPARED_EXAMPLES, len(sample.within(_MAX_COMPARED_TOKENS))))

    # No sequence's first token is a target, so the shift stays within each sequence.
    positions = np.flatnonzero(sample.loss_mask) - 1
    first_positions = positions[np.searchsorted(positions, sample.offsets[:-1])]
    mask = np.zeros(len(sample.tokens), bool)
    mask[first_positions] = True
    mask[np.random.default_rng(0).permutation(positions)[:_MAX_COMPARED_POSITIONS]] = True
    return replace(sample, loss_mask=mask)


def _hidden_states(engine: Engine, examples: Examples) -> np.ndarray:
    """Returns the last hidden states of the masked tokens, in the examples' order: (positions, hidden_size)."""
    counts = target_counts(examples)

    def in_order() -> np.ndarray:
        by_example: dict[int, np.ndarray] = {}
        for indices, hidden in engine.hidden_states(examples, range(len(examples))):
            by_example |= dict(zip(indices, np.split(hidden, np.cumsum(counts[indices])[:-1])))
        return np.concatenate([by_example[index] for index in range(len(examples))])

    return engine.retry_on_oom(in_order)
