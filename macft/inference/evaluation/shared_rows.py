"""Measures several models on the same rows, so that the differences between them can be tested in pairs.

A model may skip a row that another keeps, for its length, say. Only the rows that all of them keep are measured.
One model is in memory at a time.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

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
class _Items(ABC):
    """What one model can be measured on."""

    keys: list[str]
    """For each item, a checksum of its row."""
    units: list[int]
    """For each item, a number that those with the same input share."""

    @abstractmethod
    def measure(self, session: InferenceSession, unit_by_key: dict[str, int]) -> Measures:
        """Measures the model on those items whose rows are in `unit_by_key`, with the units that it gives them."""

    def target_checksum(self, unit_by_key: dict[str, int]) -> str | None:
        """Returns a checksum of the tokens that a language model's loss is over, if it is measured by one."""
        return None


@dataclass(frozen=True)
class _Questions(_Items):
    """Prompts, whose completions a scorer judges."""

    questions: list[Question]
    scorer: Scorer
    max_tokens: int

    def measure(self, session: InferenceSession, unit_by_key: dict[str, int]) -> Measures:
        shared_questions = []
        for key, question in zip(self.keys, self.questions):
            if key in unit_by_key:
                shared_questions.append(replace(question, group=unit_by_key[key]))
        score = mean_score(session, shared_questions, self.scorer, self.max_tokens, None, "Scoring answers")
        return {"score": score}


@dataclass(frozen=True)
class _TaskExamples(_Items):
    """Examples, which the model's task measures by its own metrics."""

    examples: Examples
    has_lm_head: bool

    def measure(self, session: InferenceSession, unit_by_key: dict[str, int]) -> Measures:
        examples = self._shared_examples(unit_by_key)
        units = [unit_by_key[key] for key in self.keys if key in unit_by_key]
        scores = session.results(examples)
        metrics = session.task.metrics(examples, scores)
        replicates = session.task.replicates(examples, scores, Jackknife(np.array(units)))
        row_count = len(np.unique(examples.rows))
        return finite_measures(metrics, replicates, row_count)

    def target_checksum(self, unit_by_key: dict[str, int]) -> str | None:
        if not self.has_lm_head:
            return None
        examples = self._shared_examples(unit_by_key)
        targets = examples.tokens[examples.loss_mask]
        return checksum(targets.data)

    def _shared_examples(self, unit_by_key: dict[str, int]) -> Examples:
        is_shared = np.array([key in unit_by_key for key in self.keys])
        return self.examples.take(is_shared)


def measure_on_shared_rows(
    sessions: Sequence[tuple[str, InferenceSession]], data: object, scorer: Scorer | None, max_tokens: int
) -> SharedMeasures:
    """Measures each named session by its task's metrics or, with a scorer, by the `score` of its completions."""
    items_by_model = []
    with said_once():
        for name, session in sessions:
            with _in_turn(name, session):
                items_by_model.append(_read_items(session, data, scorer, max_tokens))
    unit_by_key = _shared_units(items_by_model)

    measures_by_model = []
    for (name, session), items in zip(sessions, items_by_model):
        say(f"Scoring {name}.")
        with _in_turn(name, session):
            measures_by_model.append(items.measure(session, unit_by_key))

    row_counts = [measure.rows for measures in measures_by_model for measure in measures.values()]
    target_checksums = {items.target_checksum(unit_by_key) for items in items_by_model}
    return SharedMeasures(
        by_model=measures_by_model,
        rows=min(row_counts, default=0),
        have_same_targets=len(target_checksums) == 1,
    )


@contextmanager
def _in_turn(name: str, session: InferenceSession) -> Iterator[None]:
    """Frees the model after the block, and puts its name before any error."""
    with closing(session):
        try:
            yield
        except MacftError as error:
            raise MacftError(f"{name}: {error}") from None


def _read_items(session: InferenceSession, data: object, scorer: Scorer | None, max_tokens: int) -> _Items:
    examples, rows, questions = read_inputs(session, data, scorer, needs_rows=True)
    if scorer:
        keys = [_row_key(question.row) for question in questions]
        return _Questions(keys, _units_of(questions), questions, scorer, max_tokens)
    if not examples:
        raise MacftError("These prompts have no answers, and a stored run's code is never run. Use --score.")

    # A row may have many examples, so its key is made once.
    numbers = examples.rows.tolist()
    key_by_number = {number: _row_key(rows.get(number)) for number in set(numbers)}
    keys = [key_by_number[number] for number in numbers]
    units = examples.independent_units.tolist()
    return _TaskExamples(keys, units, examples, session.source.has_lm_head)


def _units_of(questions: list[Question]) -> list[int]:
    """Returns each question's group. One that has none is a unit by itself."""
    units = []
    for index, question in enumerate(questions):
        if question.group is None:
            units.append(index)
        else:
            units.append(question.group)
    return units


def _row_key(row: Row | None) -> str:
    """A row is known by its content, since a run numbers its own validation rows after its training rows."""
    if row is None:
        raise MacftError("This is the run's validation data, and the rows that it stored of that are gone.")
    content = json.dumps(row.fields, sort_keys=True, default=str)
    return checksum(content.encode())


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
