"""Kahneman-Tversky Optimization (KTO; Ethayarajh et al., 2024), as TRL implements it.

It learns from single answers that are each marked good or bad. An answer's reward is `beta` times its log-probability
ratio to the starting model. A good answer's is pushed above a baseline, and a bad answer's below it.

The baseline estimates the KL divergence from the starting model, and has no gradient. It is computed on mismatched
examples, in which each prompt has the answer to the prompt before it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from macft.data.batching.objectives import Array, Framework, TokenLoss, Totals
from macft.data.batching.padding import padded
from macft.data.chat.conversations import Conversation
from macft.data.chat.tokenization import encode_chats
from macft.data.examples import ExampleBuilder, Examples, Tokens, sparse_labels
from macft.data.reading.by_file import ByFile
from macft.data.reading.columns import find_column
from macft.data.reading.labels import as_flag
from macft.data.reading.rows import BadRow, Row, SkipRow, columns_of, is_missing
from macft.data.reading.shapes import supervised_shapes
from macft.errors import MacftError, listing
from macft.recipe import Data, Train
from macft.tasks.common.classifier import class_weights, true_labels
from macft.tasks.common.loss_positions import sequence_log_probs, sequence_masks, target_tokens
from macft.tasks.common.preference import LOG_RATIO_ROUNDING, PreferenceTask
from macft.tasks.common.row_reader import CHARACTERS_PER_TOKEN, RowReader
from macft.tasks.metrics.confidence_intervals import Jackknife
from macft.tasks.task import ExampleMetrics, LearningRates, ScoringModel, StepBatch, StepContext, rows_from_columns

# The columns of `Examples.labels`, under the names that `train.class_weights` gives them.
_LABELS = ["false", "true"]
_LABEL_COLUMN_NAMES = ("label", "labels", "kto_tag")

# The columns of this task's scores and of its reference.
_MATCHED = 0
_MISMATCHED = 1

# The search for an earlier example with another prompt gives up after this many.
_MAX_LOOKBACK = 64


@dataclass(frozen=True)
class KtoLoss(TokenLoss):
    """The KTO loss, averaged over a step's examples.

    log_ratio = log p(answer) - log p_reference(answer)
    value = sigmoid(beta * (log_ratio - kl))   for a good answer
    value = sigmoid(beta * (kl - log_ratio))   for a bad answer
    loss = label_weight * (1 - value)
    """

    answer_masks: np.ndarray
    """(examples, loss positions): 1 on each example's answer."""
    reference_log_probs: np.ndarray
    """(examples,): each answer's log-probability under the starting model."""
    signs: np.ndarray
    """(examples,): 1 for a good answer, and -1 for a bad one."""
    weights: np.ndarray
    """(examples,): the label's weight, divided by the number of examples in the step."""
    margin_weights: np.ndarray
    """(examples,): the weights that give the step's mean reward of good answers, minus that of bad ones."""
    kl: float
    beta: float

    def loss(self, framework: Framework, log_probs: Array) -> Totals:
        answer_masks = framework.upload(self.answer_masks)
        reference_log_probs = framework.upload(self.reference_log_probs)
        signs = framework.upload(self.signs)
        weights = framework.upload(self.weights)
        margin_weights = framework.upload(self.margin_weights)

        log_ratios = (answer_masks * log_probs).sum(1) - reference_log_probs
        values = framework.xp.sigmoid(self.beta * signs * (log_ratios - self.kl))
        return {
            "loss": (weights * (1 - values)).sum(),
            "reward_margin": (margin_weights * self.beta * log_ratios).sum(),
        }


@dataclass(frozen=True)
class Kto(PreferenceTask):
    """Learns from answers that are marked good or bad. Its scores are (examples, 2)."""

    label_weights: np.ndarray | None = None
    """(2,): the weight of bad answers, and that of good ones."""
    kl: float = 0.0
    """The baseline of the current step."""

    name = "kto"
    description = "learning from good and bad answers (KTO)"
    learning_rates = LearningRates(lora_small=5e-5, lora_large=1e-5, full_small=2e-6, full_large=5e-7)
    main_metric = "reward_margin"
    export_metric = "reward_margin"  # As for DPO.
    has_reference = True
    step_runs_model = True

    @classmethod
    def read_split(cls, reader: RowReader, sample: list[Row], rows: Iterable[Row]) -> Examples:
        return _read_labelled_answers(reader, sample, rows)

    @classmethod
    def for_training(cls, settings: Train, labels: list[str] | None, train: Examples) -> Self:
        label_weights = class_weights(settings.class_weights, _LABELS, train, is_single_label=True)
        task = super().for_training(settings, labels, train)
        return replace(task, label_weights=label_weights)

    @property
    def used_settings(self) -> set[str]:
        return {"class_weights"}

    @property
    def total_names(self) -> tuple[str, ...]:
        return ("loss", "reward_margin")

    def step_batch(self, context: StepContext, indices: list[int]) -> StepBatch:
        """Estimates the baseline over the whole step, so that it does not depend on micro-batches or ranks."""
        examples = context.examples
        assert examples.reference is not None
        mismatched = _mismatched_examples(examples, indices)
        log_probs = context.model.results(self, mismatched)[:, 0]
        kl = _estimate_kl(log_probs - examples.reference[indices, _MISMATCHED])
        return StepBatch(replace(self, kl=kl), examples, indices, metrics={"kl": kl})

    def objective(
        self, examples: Examples, micro_batch: Sequence[int], step: Sequence[int], padded_size: int
    ) -> KtoLoss:
        targets = target_tokens(examples, micro_batch)
        is_good = _is_good(examples, micro_batch)
        good_in_step = int(_is_good(examples, step).sum())
        bad_in_step = len(step) - good_in_step
        bad_weight, good_weight = (1.0, 1.0) if self.label_weights is None else self.label_weights

        def by_label(good: float, bad: float) -> np.ndarray:
            return np.where(is_good, good, bad).astype(np.float32)

        if examples.reference is None:
            # The starting model is being scored, to make the reference.
            reference_log_probs = np.zeros(len(micro_batch))
        else:
            reference_log_probs = examples.reference[list(micro_batch), _MATCHED]
        return KtoLoss(
            targets=padded(np.concatenate(targets), padded_size),
            answer_masks=sequence_masks(targets, padded_size),
            reference_log_probs=reference_log_probs.astype(np.float32),
            signs=by_label(good=1, bad=-1),
            weights=by_label(good=good_weight / len(step), bad=bad_weight / len(step)),
            margin_weights=by_label(good=1 / max(1, good_in_step), bad=-1 / max(1, bad_in_step)),
            kl=self.kl,
            beta=self.beta,
        )

    def results(self, examples: Examples, micro_batch: Sequence[int], outputs: np.ndarray) -> np.ndarray:
        """Returns each answer's log-probability."""
        return sequence_log_probs(examples, micro_batch, outputs)

    def score(self, model: ScoringModel, examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
        """Returns the log-probability of each prompt's own answer and of its mismatched one: (examples, 2)."""
        if indices is None:
            indices = range(len(examples))
        indices = list(indices)
        scores = np.zeros((len(examples), 2))
        scores[:, _MATCHED] = model.results(self, examples, indices)[:, 0]
        mismatched = _mismatched_examples(examples, indices)
        scores[indices, _MISMATCHED] = model.results(self, mismatched)[:, 0]
        return scores

    def with_right_answers(self, examples: Examples) -> Examples:
        return examples.take(_is_good(examples))

    def metrics(self, examples: Examples, scores: np.ndarray) -> dict[str, float]:
        per_answer = self._metrics_per_answer(examples, scores)
        is_good = _is_good(examples)
        is_bad = ~is_good
        good_reward = per_answer["reward"][is_good].sum() / max(1, is_good.sum())
        bad_reward = per_answer["reward"][is_bad].sum() / max(1, is_bad.sum())
        return {
            "loss": float(per_answer["loss"].mean()),
            "reward_accuracy": float(per_answer["reward_accuracy"].mean()),
            "reward_margin": float(good_reward - bad_reward),
        }

    def replicates(self, examples: Examples, scores: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        per_answer = self._metrics_per_answer(examples, scores)
        is_good = _is_good(examples)
        is_bad = ~is_good
        good_rewards = jackknife.means(per_answer["reward"] * is_good, counts=is_good)
        bad_rewards = jackknife.means(per_answer["reward"] * is_bad, counts=is_bad)
        return {
            "loss": jackknife.means(per_answer["loss"]),
            "reward_accuracy": jackknife.means(per_answer["reward_accuracy"]),
            "reward_margin": good_rewards - bad_rewards,
        }

    def per_example(self, examples: Examples, scores: np.ndarray) -> list[ExampleMetrics]:
        return rows_from_columns(self._metrics_per_answer(examples, scores))

    def example_note(self, examples: Examples, index: int) -> str:
        (is_good,) = _is_good(examples, [index])
        return "a good answer" if is_good else "a bad answer"

    def _metrics_per_answer(self, examples: Examples, scores: np.ndarray) -> dict[str, np.ndarray]:
        """Returns each answer's metrics, with one baseline for all the examples and no label weights."""
        from scipy.special import expit  # Slow to import.

        assert examples.reference is not None
        all_log_ratios = scores - examples.reference
        log_ratios = all_log_ratios[:, _MATCHED]
        kl = _estimate_kl(all_log_ratios[:, _MISMATCHED])
        signs = np.where(_is_good(examples), 1, -1)
        return {
            "loss": 1 - expit(self.beta * signs * (log_ratios - kl)),
            "reward": self.beta * log_ratios,
            "reward_accuracy": signs * log_ratios > LOG_RATIO_ROUNDING,
        }


def _estimate_kl(mismatched_log_ratios: np.ndarray) -> float:
    """Returns the mean log ratio, clamped at 0 since a KL divergence is never negative."""
    return float(np.maximum(mismatched_log_ratios.mean(), 0))


def _is_good(examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
    return true_labels(examples, indices)[:, _LABELS.index("true")]


def _mismatched_examples(examples: Examples, indices: Sequence[int]) -> Examples:
    """Pairs each of these examples' prompts with the answer to the prompt before it."""
    # Memory was planned for the longest example, so no new one may be longer.
    max_length = int(examples.lengths.max())
    builder = ExampleBuilder()
    for index in indices:
        prompt, _ = _prompt_and_answer(examples, index)
        # Files often have several answers to one prompt in a row, and those are no mismatch.
        for distance in range(1, _MAX_LOOKBACK + 1):
            earlier_index = (index - distance) % len(examples)
            earlier_prompt, earlier_answer = _prompt_and_answer(examples, earlier_index)
            if earlier_prompt != prompt:
                break
        answer = earlier_answer[: max_length - len(prompt.ids)]
        builder.add(index, prompt.followed_by(answer))
    assert examples.labels is not None
    return replace(builder.build(), labels=examples.labels[list(indices)])


def _prompt_and_answer(examples: Examples, index: int) -> tuple[Tokens, list[int]]:
    (span,) = examples.spans(index)
    answer_start = span.start + int(examples.loss_mask[span].argmax())
    return examples.tokens_in(slice(span.start, answer_start)), examples.tokens[answer_start : span.stop].tolist()


def _read_labelled_answers(reader: RowReader, sample: list[Row], rows: Iterable[Row]) -> Examples:
    """Tokenizes chats that have a true or false label. It applies to the last answer, so only that is trained."""
    shape_finder_for = ByFile(sample, reader.settings, supervised_shapes)
    label_column_for = ByFile(sample, reader.settings, _find_label_column)

    def encode_row(row: Row) -> tuple[tuple[Tokens, bool], int]:
        label_column = label_column_for(row)
        is_good = _parse_label(row.cell(label_column))
        find_shape = shape_finder_for(row)
        shape = find_shape(row)
        chat = shape.read(row)
        if isinstance(chat, str):
            raise BadRow("KTO needs a prompt and an answer, and this is plain text")
        reader.shapes[f"{shape.description}, labelled by {label_column}"] += 1
        chat.context_only |= set(range(_last_answer_index(chat)))
        (sequences,) = encode_chats(reader.model.tokenizer, [reader.turns(chat)])
        tokens = sequences[-1]
        return (tokens, is_good), CHARACTERS_PER_TOKEN * len(tokens.ids)

    builder = ExampleBuilder()
    one_hot_labels = []
    for group in reader.in_groups(rows, encode_row):
        for row_number, (tokens, is_good) in group:
            if reader.answer_starts_in_limit(tokens):
                builder.add(row_number, reader.truncate(tokens))
                one_hot_labels.append((not is_good, is_good))
            else:
                reader.skip_too_long(row_number, len(tokens.ids))
    labels = np.reshape(one_hot_labels, (-1, len(_LABELS)))
    return replace(builder.build(), labels=sparse_labels(labels))


def _last_answer_index(chat: Conversation) -> int:
    answer_indices = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
    return max(answer_indices, default=0)


def _find_label_column(sample: Sequence[Row], settings: Data) -> str:
    columns = columns_of(sample)
    column = find_column(columns, _LABEL_COLUMN_NAMES, "label_column", str(settings.label_column))
    if column is None:
        raise MacftError(
            f"KTO needs a label column, with true for a good answer and false for a bad one. These rows have "
            f"{listing(columns)}. Name it with data.label_column."
        )
    return column


def _parse_label(cell: object) -> bool:
    """Tells whether a label marks its answer as good."""
    if is_missing(cell):
        raise SkipRow("it has no label")
    is_good = as_flag(cell)
    if is_good is None:
        raise BadRow(f"the label {str(cell)[:40]!r} is neither true nor false")
    return is_good
