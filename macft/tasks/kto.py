"""Kahneman-Tversky optimization (Ethayarajh et al., 2024), as TRL has it: single answers, each good or bad.

An answer's reward is `beta` times its log-probability ratio to the starting model. A good answer is pushed above a
baseline and a bad one below it. The baseline estimates the KL divergence from the starting model, on mismatched pairs:
each prompt with the answer to the prompt before it. It has no gradient.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import expit

from macft.data.batching.objectives import Array, Framework, TokenLoss, Totals, padded
from macft.data.chat.chat_tokens import encode_chats
from macft.data.examples import ExampleBuilder, Examples, Tokens, sparse_marks
from macft.data.reading.by_file import ByFile
from macft.data.reading.columns import find_column
from macft.data.reading.labels import as_flag
from macft.data.reading.rows import BadRow, Row, SkipRow, is_missing
from macft.data.reading.shapes import columns_of, supervised_shapes
from macft.errors import MacftError, listing
from macft.recipe import Data, Train
from macft.tasks.classifier import class_weights, true_labels
from macft.tasks.dpo import LOG_RATIO_ROUNDING, PreferenceTask
from macft.tasks.measures import Jackknife
from macft.tasks.reading import Reading
from macft.tasks.task import (
    LearningRates,
    ScoringModel,
    StepBatch,
    StepContext,
    as_rows,
    sequence_log_probs,
    sequence_masks,
    target_tokens,
)

_LABELS = ["false", "true"]
_MOST_ANSWERS_IN_A_ROW = 64
_OWN, _MISMATCHED = 0, 1
"""The columns of this task's scores and reference."""


@dataclass(frozen=True)
class KtoLoss(TokenLoss):
    masks: np.ndarray
    """[examples, positions]: 1 on each example's answer."""
    reference_log_probs: np.ndarray
    signs: np.ndarray
    """[examples]: 1 for a good answer, and -1 for a bad one."""
    weights: np.ndarray
    """[examples]: its label's weight, over the number of examples in the step."""
    margin_weights: np.ndarray
    """[examples]: what gives the step's mean reward of good answers, less that of bad ones."""
    kl: float
    beta: float

    def loss(self, framework: Framework, log_probs: Array) -> Totals:
        upload = framework.upload
        log_ratios = (upload(self.masks) * log_probs).sum(1) - upload(self.reference_log_probs)
        values = framework.xp.sigmoid(self.beta * upload(self.signs) * (log_ratios - self.kl))
        return {
            "loss": (upload(self.weights) * (1 - values)).sum(),
            "reward_margin": (upload(self.margin_weights) * self.beta * log_ratios).sum(),
        }


@dataclass(frozen=True)
class Kto(PreferenceTask):
    label_weights: np.ndarray | None = None
    """For bad and for good answers."""
    kl: float = 0.0
    """The baseline of one step."""

    name = "kto"
    description = "learning from good and bad answers (KTO)"
    learning_rates = LearningRates(adapter=(5e-5, 1e-5), full=(2e-6, 5e-7))
    main_measure = "reward_margin"
    has_reference = True
    step_runs_model = True

    @classmethod
    def read_split(cls, reading: Reading, sample: list[Row], rows: Iterable[Row]) -> Examples:
        return _read_labelled_answers(reading, sample, rows)

    @classmethod
    def for_training(cls, settings: Train, labels: list[str] | None, train: Examples) -> Self:
        weights = class_weights(settings.class_weights, _LABELS, train, is_single_label=True)
        return replace(super().for_training(settings, labels, train), label_weights=weights)

    @property
    def used_settings(self) -> set[str]:
        return {"class_weights"}

    @property
    def total_names(self) -> tuple[str, ...]:
        return ("loss", "reward_margin")

    def step_batch(self, context: StepContext, indices: list[int]) -> StepBatch:
        """The baseline is taken over the whole step, so it does not depend on micro-batches or ranks."""
        examples = context.examples
        assert examples.reference is not None
        log_probs = context.model.results(self, _mismatched(examples, indices))[:, 0]
        kl = _baseline(log_probs - examples.reference[indices, _MISMATCHED])
        return StepBatch(replace(self, kl=kl), examples, indices, {"kl": kl})

    def objective(self, examples: Examples, part: Sequence[int], step: Sequence[int], size: int) -> KtoLoss:
        targets = target_tokens(examples, part)
        is_good = _is_good(examples, part)
        good_in_step = int(_is_good(examples, step).sum())
        bad_in_step = len(step) - good_in_step
        bad_weight, good_weight = (1.0, 1.0) if self.label_weights is None else self.label_weights

        def by_label(good: float, bad: float) -> np.ndarray:
            return np.where(is_good, good, bad).astype(np.float32)

        # There is no reference while the reference itself is being scored.
        reference = np.zeros(len(part)) if examples.reference is None else examples.reference[list(part), _OWN]
        return KtoLoss(
            targets=padded(np.concatenate(targets), size),
            masks=sequence_masks(targets, size),
            reference_log_probs=reference.astype(np.float32),
            signs=by_label(1, -1),
            weights=by_label(good_weight / len(step), bad_weight / len(step)),
            margin_weights=by_label(1 / max(1, good_in_step), -1 / max(1, bad_in_step)),
            kl=self.kl,
            beta=self.beta,
        )

    def results(self, examples: Examples, part: Sequence[int], outputs: np.ndarray) -> np.ndarray:
        return sequence_log_probs(examples, part, outputs)

    def score(self, model: ScoringModel, examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
        """[examples, 2]: the log-probability of each prompt's own answer, and of the mismatched one."""
        chosen = list(range(len(examples)) if indices is None else indices)
        scores = np.zeros((len(examples), 2))
        scores[:, _OWN] = model.results(self, examples, chosen)[:, 0]
        scores[chosen, _MISMATCHED] = model.results(self, _mismatched(examples, chosen))[:, 0]
        return scores

    def with_right_answers(self, examples: Examples) -> Examples:
        return examples.take(_is_good(examples))

    def metrics(self, examples: Examples, scores: np.ndarray) -> dict[str, float]:
        columns = self._per_answer(examples, scores)
        is_good = _is_good(examples)
        good, bad = (columns["reward"][side].sum() / max(1, side.sum()) for side in (is_good, ~is_good))
        return {
            "loss": float(columns["loss"].mean()),
            "reward_accuracy": float(columns["reward_accuracy"].mean()),
            "reward_margin": float(good - bad),
        }

    def replicates(self, examples: Examples, scores: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        columns = self._per_answer(examples, scores)
        is_good = _is_good(examples)
        good, bad = (jackknife.means(columns["reward"] * side, side) for side in (is_good, ~is_good))
        return {
            "loss": jackknife.means(columns["loss"]),
            "reward_accuracy": jackknife.means(columns["reward_accuracy"]),
            "reward_margin": good - bad,
        }

    def per_example(self, examples: Examples, scores: np.ndarray) -> list[dict[str, float | str]]:
        return as_rows(self._per_answer(examples, scores))

    def example_note(self, examples: Examples, index: int) -> str:
        return "a good answer" if _is_good(examples, [index])[0] else "a bad answer"

    def _per_answer(self, examples: Examples, scores: np.ndarray) -> dict[str, np.ndarray]:
        """With one baseline for all of them, and no label weights."""
        assert examples.reference is not None
        log_ratios, mismatched_log_ratios = (scores - examples.reference).T
        signs = np.where(_is_good(examples), 1, -1)
        return {
            "loss": 1 - expit(self.beta * signs * (log_ratios - _baseline(mismatched_log_ratios))),
            "reward": self.beta * log_ratios,
            "reward_accuracy": signs * log_ratios > LOG_RATIO_ROUNDING,
        }


def _baseline(mismatched_log_ratios: np.ndarray) -> float:
    return float(np.maximum(mismatched_log_ratios.mean(), 0))


def _is_good(examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
    return true_labels(examples, indices)[:, _LABELS.index("true")]


def _mismatched(examples: Examples, indices: Sequence[int]) -> Examples:
    """Each one's prompt, with the answer to the prompt before it. None is longer than the longest example."""

    def prompt_and_answer(index: int) -> tuple[list[int], list[int]]:
        (span,) = examples.spans(index)
        tokens = examples.tokens[span].tolist()
        start = int(examples.loss_mask[span].argmax())
        return tokens[:start], tokens[start:]

    longest = int(examples.lengths.max())
    builder = ExampleBuilder()
    for index in indices:
        prompt, _ = prompt_and_answer(index)
        # Files often have several answers to one prompt in a row, and those are no mismatch.
        for distance in range(1, _MOST_ANSWERS_IN_A_ROW + 1):
            earlier_prompt, answer = prompt_and_answer((index - distance) % len(examples))
            if earlier_prompt != prompt:
                break
        answer = answer[: longest - len(prompt)]
        builder.add(index, Tokens(prompt + answer, bytearray(len(prompt)) + b"\1" * len(answer)))
    assert examples.labels is not None
    return replace(builder.build(), labels=examples.labels[list(indices)])


def _read_labelled_answers(reading: Reading, sample: list[Row], rows: Iterable[Row]) -> Examples:
    """The label is of a chat's last answer, so only that is trained."""
    shapes_for = ByFile(sample, reading.settings, supervised_shapes)
    label_column_for = ByFile(sample, reading.settings, _label_column)

    def read(row: Row) -> tuple[tuple[Tokens, bool], int]:
        label_column = label_column_for(row)
        is_good = _read_label(row.cell(label_column))
        shape = shapes_for(row)(row)
        chat = shape.read(row)
        if isinstance(chat, str):
            raise BadRow("KTO needs a prompt and an answer, and this is plain text")
        reading.shapes[f"{shape.description}, labelled by {label_column}"] += 1
        last_answer = max((place for place, turn in enumerate(chat.messages) if turn["role"] == "assistant"), default=0)
        chat.context_only |= set(range(last_answer))
        ((*_, tokens),) = encode_chats(reading.model.tokenizer, [reading.turns(chat)])
        return (tokens, is_good), 4 * len(tokens.ids)

    builder = ExampleBuilder()
    labels = []
    for group in reading.in_groups(rows, read):
        for number, (tokens, is_good) in group:
            if reading.has_room(tokens):
                builder.add(number, reading.cut_to_fit(tokens))
                labels.append((not is_good, is_good))
            else:
                reading.skip_too_long(number, len(tokens.ids))
    return replace(builder.build(), labels=sparse_marks(np.reshape(labels, (-1, len(_LABELS)))))


def _label_column(sample: Sequence[Row], settings: Data) -> str:
    columns = columns_of(sample)
    column = find_column(columns, ("label", "labels", "kto_tag"), "label_column", str(settings.label_column))
    if column is None:
        raise MacftError(
            f"KTO needs a column label, with true for a good answer and false for a bad one. These rows have "
            f"{listing(columns)}. Name it with data.label_column."
        )
    return column


def _read_label(value: object) -> bool:
    if is_missing(value):
        raise SkipRow("it has no label")
    is_good = as_flag(value)
    if is_good is None:
        raise BadRow(f"the label {str(value)[:40]!r} is neither true nor false")
    return is_good
