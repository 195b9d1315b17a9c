"""Dealing the calibration examples into the steps that tune the scales."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, cycle

from macft.convert.calibration.examples import CalibrationData
from macft.data.examples import ExampleBuilder, Examples, Tokens

TUNING_STEPS = 16
# These steps' examples are never tuned on. They tell whether tuning is needed, and whether it has helped.
_HELD_OUT_STEPS = 2
_TRAINING_TOKENS_PER_STEP = 256
_GENERAL_TOKENS_PER_STEP = 96
_HESSIAN_TOKENS = 4096


@dataclass(frozen=True)
class Steps:
    """The calibration examples, and which of them serve for what."""

    examples: Examples
    tuning: list[list[int]]
    """Each step's examples."""
    held_out: list[int]
    for_hessians: list[int]
    """The examples on which the matrices' inputs are measured."""


def deal_steps(calibration: CalibrationData) -> Steps:
    """Gives each step some training rows and some general text. Examples are used again if there are too few."""
    general_tokens = _GENERAL_TOKENS_PER_STEP
    sources = []
    if calibration.training:
        sources.append((_sequences(calibration.training), _TRAINING_TOKENS_PER_STEP))
    else:
        general_tokens += _TRAINING_TOKENS_PER_STEP
    sources.append((_sequences(calibration.general, general_tokens), general_tokens))

    builder = ExampleBuilder()
    numbers = count()
    steps = []
    for _ in range(_HELD_OUT_STEPS + TUNING_STEPS):
        step = []
        for sequences, wanted_tokens in sources:
            for sequence in _about(wanted_tokens, sequences):
                step.append(next(numbers))
                builder.add(step[-1], sequence)
        steps.append(step)
    examples = builder.build()

    tuning = steps[_HELD_OUT_STEPS:]
    for_hessians: list[int] = []
    # Those of the last steps, so that tuning begins on examples that the rounding was not fitted to.
    for step in reversed(tuning):
        if sum(examples.token_counts(for_hessians)) < _HESSIAN_TOKENS:
            for_hessians += step
    held_out = [index for step in steps[:_HELD_OUT_STEPS] for index in step]
    return Steps(examples, tuning, held_out, for_hessians)


def _sequences(examples: Examples, max_target_span: int | None = None) -> Iterator[Tokens]:
    """Yields the examples over and over. Each is cut `max_target_span` tokens after its first target."""
    for index in cycle(range(len(examples))):
        (span,) = examples.spans(index)
        sequence = examples.tokens_in(span)
        if max_target_span:
            sequence = sequence.truncated(sequence.loss_mask.index(1) + max_target_span)
        yield sequence


def _about(wanted_tokens: int, sequences: Iterator[Tokens]) -> Iterator[Tokens]:
    """Takes at least one sequence, and stops where another like the last would lead further from the wanted tokens."""
    for sequence in sequences:
        yield sequence
        wanted_tokens -= len(sequence.ids)
        if 2 * wanted_tokens < len(sequence.ids):
            return
