"""Chooses the examples that a quantized export is calibrated on, and those that it is checked on. No row is in both."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from macft.adapters.source import Source
from macft.backends.decoding.sampling import Sampling
from macft.convert.calibration import run_rows
from macft.convert.calibration.general import general_examples
from macft.data.batching.image_inputs import SequenceImages
from macft.data.examples import ExampleBuilder, Examples
from macft.data.reading.sources import choose_split, find_splits
from macft.errors import MacftError
from macft.inference.session import InferenceSession
from macft.inference.teacher.of_run import with_runs_teacher
from macft.json_types import JsonObject
from macft.notices import messages_only_on_success, notice, tracked
from macft.recipe import Machine, Train
from macft.tasks.datasets.calibration_sample import random_sample, sequence_hash, sequence_hashes
from macft.tasks.datasets.dataset import read_splits
from macft.tasks.datasets.duplicates import without_validation_inputs
from macft.tasks.registry import stored_task
from macft.tasks.scoring.generation_prompts import Question
from macft.tasks.sft import Supervised
from macft.tasks.task import Task

CheckedOn = Literal["validation rows", "rows left out of calibration", "general text"]

# With no validation rows, one row in five is left out of calibration. Too few could not tell a gain from noise.
_ROWS_FOR_EACH_LEFT_OUT = 5
_MIN_LEFT_OUT = 6
_MAX_LEFT_OUT = 48
# The most prompts that the tuned model completes, for a task that trained on its own completions.
_MAX_CALIBRATION_PROMPTS = 96
_MAX_CHECKED_PROMPTS = 48


@dataclass(frozen=True)
class CalibrationData:
    """The examples for one export.

    In `training` and `general`, an example is one sequence whose loss mask marks the tokens to predict. Their order is
    random, so `Examples.within` gives a fair sample.
    """

    training: Examples | None
    """Rows of the kind that the model was tuned on, or None if there are none."""
    general: Examples
    """General text, which keeps the rest of the model."""
    check: Examples
    """The examples for the check. They must never be calibrated on."""
    checked_on: CheckedOn
    check_task: Task | None
    """The task that scores `check`, or None if its loss there says nothing about the tuning."""


class _Sample(NamedTuple):
    examples: Examples | None
    task_type: type[Task]
    """The task whose rows they are."""
    needs_completions: bool
    """Whether only their prompts count, and the tuned model is to answer them."""


def calibration_data(source: Source, machine: Machine, data: object, data_settings: JsonObject) -> CalibrationData:
    """Returns the examples for a quantized export. `data`, if it is not None, takes the place of the run's rows."""
    with closing(InferenceSession(source, machine, data_settings)) as session:
        run_type = stored_task(source.metadata.task)
        valid = run_rows.validation_examples(source)
        if data is None:
            sample = _Sample(run_rows.training_examples(source, valid), run_type, run_type.samples_completions)
        else:
            sample = _sample_of_data(session, data, valid)
        if sample.examples is None and (source.is_tuned or source.metadata.recipe):
            notice(
                "Calibrating on general text alone. To keep more of the tuning, name training rows with --data FILE."
            )
        if valid and run_type.has_teacher:
            valid = with_runs_teacher(source, valid, session.stop_tokens, machine, session.close)

        chosen = _set_aside_check(sample, general_examples(source), valid, session.task)
        if chosen.training and sample.needs_completions:
            prompts = chosen.training.first(_MAX_CALIBRATION_PROMPTS)
            chosen = replace(chosen, training=_with_own_completions(session, prompts, "calibration"))

        checks_prompts = {
            "validation rows": run_type.samples_completions,
            "rows left out of calibration": sample.needs_completions,
            "general text": False,
        }
        if checks_prompts[chosen.checked_on]:
            prompts = random_sample(chosen.check, None, seed=0).first(_MAX_CHECKED_PROMPTS)
            chosen = replace(chosen, check=_with_own_completions(session, prompts, "the check"), check_task=None)
        return chosen


def _sample_of_data(session: InferenceSession, data: object, valid: Examples | None) -> _Sample:
    """Samples the rows that `--data` names. They may be of the source's own task, or else chats or texts."""
    split = choose_split(find_splits(data, session.data.settings()), "train")
    errors = []
    for task_name in dict.fromkeys([session.source.metadata.task, Supervised.name]):
        try:
            with messages_only_on_success():
                reader, task_data = read_splits(session.data.reader_as_in_training(), [split], task_name)
                reader.announce()
        except MacftError as error:
            errors.append(error)
            continue
        (examples,) = task_data.splits
        if valid:  # A validation row may be here with another answer, or with none.
            examples = without_validation_inputs(examples, valid, by_prompt=True)
        sample = random_sample(examples, valid, seed=0)
        if not sample:
            raise MacftError("--data has only the run's validation rows, which the check needs. Name training rows.")
        task_type = task_data.task_type
        return _Sample(sample, task_type, task_type.samples_completions or examples.has_unanswered)
    raise errors[0]


def _set_aside_check(sample: _Sample, general: Examples, valid: Examples | None, run_task: Task) -> CalibrationData:
    """Takes the check's examples from the first of these that has enough: validation rows, training rows, the rest."""
    training = sample.examples
    if valid and training:
        valid = _without_copies(valid, training)
    if valid:
        return CalibrationData(training, general, valid, "validation rows", run_task)

    if training and len(np.unique(training.rows)) >= _ROWS_FOR_EACH_LEFT_OUT * _MIN_LEFT_OUT:
        is_left_out = _last_rows(training)
        # A sample has no pairs and no labels, so only a loss of imitation can be measured on it.
        check_task = Supervised() if run_task.export_metric == sample.task_type.export_metric == "loss" else None
        check = training.take(is_left_out)
        return CalibrationData(training.take(~is_left_out), general, check, "rows left out of calibration", check_task)

    is_left_out = _last_rows(general)
    return CalibrationData(training, general.take(~is_left_out), general.take(is_left_out), "general text", None)


def _without_copies(examples: Examples, others: Examples) -> Examples:
    other_hashes = sequence_hashes(others)
    is_new = []
    for index in range(len(examples)):
        is_new.append(other_hashes.isdisjoint(sequence_hash(examples.keys[span]) for span in examples.spans(index)))
    return examples.take(np.array(is_new))


def _last_rows(sample: Examples) -> np.ndarray:
    """Marks the examples of the rows at the end of a sample: bool (examples,)."""
    rows = list(dict.fromkeys(sample.rows.tolist()))
    count = min(len(rows) // _ROWS_FOR_EACH_LEFT_OUT, _MAX_LEFT_OUT)
    return np.isin(sample.rows, rows[len(rows) - count :])


def _with_own_completions(session: InferenceSession, examples: Examples, purpose: str) -> Examples:
    """Replaces each example's answer with a completion that the tuned model samples, as it did in training.

    A reward run never trained on the rows' answers, and its rows need have none.
    """
    recipe = session.source.metadata.recipe
    defaults = Train()
    max_tokens = recipe.get("train.max_new_tokens", defaults.max_new_tokens)
    sampling = Sampling(max_tokens, recipe.get("train.temperature", defaults.temperature), seed=0)
    questions = []
    for index in range(len(examples)):
        (span,) = examples.spans(index)
        prompt = slice(span.start, span.start + int(examples.loss_mask[span].argmax()))
        questions.append(Question(examples.tokens[prompt].tolist(), images=SequenceImages.within(examples, prompt)))

    completions = tracked(session.answer(questions, sampling), len(questions), f"Sampling completions for {purpose}")
    builder = ExampleBuilder()
    for question, completion, row in zip(questions, completions, examples.rows.tolist(), strict=True):
        token_ids = list(completion.tokens[completion.prompt_length :])
        if completion.stop_token is not None:
            token_ids.append(completion.stop_token)
        builder.add(row, question.followed_by(token_ids))
    return builder.build()
