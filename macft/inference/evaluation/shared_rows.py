"""Measures several models on the same rows, so that the differences between them can be tested in pairs.

A model may skip a row that another keeps, for its length, say. Only the rows that all of them keep are measured.
One model is in memory at a time.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from macft.checksums import checksum
from macft.data.examples import Examples
from macft.data.reading.rows import Row
from macft.errors import MacftError, counted
from macft.inference.evaluation.evaluate import mean_score, read_inputs
from macft.inference.session import InferenceSession
from macft.notices import notice, said_once, say
from macft.tasks.metrics.confidence_intervals import Jackknife, Measures, finite_measures
from macft.tasks.scoring.generation_prompts import Question
from macft.tasks.scoring.scorers import Scorer


@dataclass(frozen=True)
class SharedMeasures:
    """Each model's measures, whose jackknife replicates leave out the same rows."""

    by_model: list[Measures]
    rows: int
    have_same_targets: bool
    """Whether the models' losses are over the same target tokens. It is true of any model with no language head."""


@dataclass(frozen=True)
class _Items:
    """What one model can be measured on: its examples or, for a scorer, its questions."""

    examples: Examples | None
    questions: list[Question]
    keys: list[str]
    """For each item, a checksum of its row."""
    units: list[int]
    """For each item, a number that those with the same input share."""


def measure_on_shared_rows(
    sessions: Sequence[tuple[str, InferenceSession]], data: object, scorer: Scorer | None, max_tokens: int
) -> SharedMeasures:
    """Measures each named session by its task's metrics or, with a scorer, by the `score` of its completions."""
    items_by_model = []
    with said_once():
        for name, session in sessions:
            with _in_turn(name, session):
                items_by_model.append(_read_items(session, data, scorer))
    unit_by_key = _shared_units(items_by_model)

    measures_by_model = []
    targets = set()
    for (name, session), items in zip(sessions, items_by_model):
        say(f"Scoring {name}.")
        is_shared = np.array([key in unit_by_key for key in items.keys])
        units = [unit_by_key[key] for key in compress(items.keys, is_shared)]
        with _in_turn(name, session):
            if scorer:
                questions = [
                    replace(question, group=unit) for question, unit in zip(compress(items.questions, is_shared), units)
                ]
                measures = {"score": mean_score(session, questions, scorer, max_tokens, None, "Scoring answers")}
            else:
                assert items.examples is not None
                examples = items.examples.take(is_shared)
                measures = _task_measures(session, examples, np.array(units))
                if session.source.has_lm_head:
                    targets.add(checksum(examples.tokens[examples.loss_mask].data))
        measures_by_model.append(measures)
    rows = min(measure.rows for measures in measures_by_model for measure in measures.values())
    return SharedMeasures(measures_by_model, rows, have_same_targets=len(targets) <= 1)


@contextmanager
def _in_turn(name: str, session: InferenceSession) -> Iterator[None]:
    """Frees the model after the block, and puts its name before any error."""
    with closing(session):
        try:
            yield
        except MacftError as error:
            raise MacftError(f"{name}: {error}") from None


def _read_items(session: InferenceSession, data: object, scorer: Scorer | None) -> _Items:
    examples, rows, questions = read_inputs(session, data, scorer, needs_rows=True)
    if scorer:
        keys = [_row_key(question.row) for question in questions]
        units = [index if question.group is None else question.group for index, question in enumerate(questions)]
        return _Items(None, questions, keys, units)
    if not examples:
        raise MacftError("These prompts have no answers, and a stored run's code is never run. Use --score.")
    key_by_number: Mapping[int, str] = {number: _row_key(row) for number, row in rows.items()}
    keys = [key_by_number.get(number) or _row_key(None) for number in examples.rows.tolist()]
    return _Items(examples, [], keys, examples.independent_units.tolist())


def _row_key(row: Row | None) -> str:
    """A row is known by its content, since a run numbers its own validation rows after its training rows."""
    if row is None:
        raise MacftError("This is the run's validation data, and the rows that it stored of that are gone.")
    return checksum(json.dumps(row.fields, sort_keys=True, default=str).encode())


def _shared_units(items_by_model: list[_Items]) -> dict[str, int]:
    """Returns one jackknife unit for each row that every model has, by the row's key."""
    keys_by_model = [set(items.keys) for items in items_by_model]
    shared_keys = set.intersection(*keys_by_model)
    if not shared_keys:
        raise MacftError("There is no row that all of these runs can be scored on.")
    left_out = len(set.union(*keys_by_model)) - len(shared_keys)
    if left_out:
        notice(f"Left out for all the runs: {counted(left_out, 'row')} that some of them cannot be scored on.")

    # Tokenizers differ in which inputs are the same, as an uncased one shows. The coarsest grouping is the safest.
    coarsest = min(items_by_model, key=lambda items: len(set(items.units)))
    return {key: unit for key, unit in zip(coarsest.keys, coarsest.units) if key in shared_keys}


def _task_measures(session: InferenceSession, examples: Examples, units: np.ndarray) -> Measures:
    task = session.task
    scores = session.results(examples)
    replicates = task.replicates(examples, scores, Jackknife(units))
    return finite_measures(task.metrics(examples, scores), replicates, len(np.unique(examples.rows)))
