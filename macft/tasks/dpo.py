"""Direct preference optimization (Rafailov et al., 2023), with the sigmoid loss."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import Self

import numpy as np

from macft.adapters.source import AdapterMetadata
from macft.data.batching.objectives import Array, Framework, TokenLoss, Totals, padded
from macft.data.chat.chat_tokens import encode_chats
from macft.data.examples import ExampleBuilder, Examples, Tokens
from macft.data.reading.by_file import ByFile
from macft.data.reading.rows import Row
from macft.data.reading.shapes import pair_shape
from macft.errors import MacftError
from macft.models.tokenization.tokenizer import Tokenizer
from macft.recipe import Train
from macft.tasks.measures import Jackknife
from macft.tasks.reading import Reading
from macft.tasks.sft import whole_text
from macft.tasks.task import (
    LearningRates,
    ScoringModel,
    Task,
    as_rows,
    sequence_log_probs,
    sequence_masks,
    target_tokens,
)

_DEFAULT_BETA = 0.1
LOG_RATIO_ROUNDING = 1e-4
"""Two passes of one model may differ by this much in a log ratio, which must not count as a preference."""


@dataclass(frozen=True)
class DpoLoss(TokenLoss):
    signs: np.ndarray
    """[pairs, positions]: 1 on a pair's chosen answer, and -1 on its rejected one."""
    reference_log_ratios: np.ndarray
    """[pairs]."""
    beta: float
    pairs_in_step: int

    def loss(self, framework: Framework, log_probs: Array) -> Totals:
        log_ratios = (framework.upload(self.signs) * log_probs).sum(1)
        margins = self.beta * (log_ratios - framework.upload(self.reference_log_ratios))
        losses = framework.softplus(-margins)
        return {
            "loss": losses.sum() / self.pairs_in_step,
            "reward_margin": margins.sum() / self.pairs_in_step,
            "reward_accuracy": (margins > self.beta * LOG_RATIO_ROUNDING).sum() / self.pairs_in_step,
        }


@dataclass(frozen=True)
class PreferenceTask(Task):
    """A task with an implicit reward for each answer, which `beta` scales."""

    beta: float

    measure_names = ("loss", "reward_accuracy", "reward_margin")
    main_measure = "reward_accuracy"

    @classmethod
    def for_training(cls, settings: Train, labels: list[str] | None, train: Examples) -> Self:
        return cls._with_beta(settings.beta)

    @classmethod
    def for_scoring(cls, metadata: AdapterMetadata) -> Self:
        return cls._with_beta(metadata.recipe.get("train.beta", "auto"))

    @classmethod
    def _with_beta(cls, setting: float | str) -> Self:
        if setting == 0:
            raise MacftError(f"train.beta must be above 0 for {cls.name}.")
        return cls(_DEFAULT_BETA if isinstance(setting, str) else setting)

    @property
    def total_names(self) -> tuple[str, ...]:
        return ("loss", "reward_margin", "reward_accuracy")


class Dpo(PreferenceTask):
    name = "dpo"
    description = "preference tuning (DPO)"
    learning_rates = LearningRates(adapter=(5e-5, 1e-5), full=(2e-6, 5e-7))
    has_reference = True

    @classmethod
    def read_split(cls, reading: Reading, sample: list[Row], rows: Iterable[Row]) -> Examples:
        return read_pairs(reading, sample, rows)

    def objective(self, examples: Examples, part: Sequence[int], step: Sequence[int], size: int) -> DpoLoss:
        targets = target_tokens(examples, part)
        masks = sequence_masks(targets, size)
        # There is no reference while the reference itself is being scored.
        reference = np.zeros(len(part)) if examples.reference is None else examples.reference[list(part)]
        return DpoLoss(
            targets=padded(np.concatenate(targets), size),
            signs=masks[0::2] - masks[1::2],
            reference_log_ratios=reference.astype(np.float32),
            beta=self.beta,
            pairs_in_step=len(step),
        )

    def results(self, examples: Examples, part: Sequence[int], outputs: np.ndarray) -> np.ndarray:
        """The log of the chosen answer's probability over the rejected one's."""
        log_probs = sequence_log_probs(examples, part, outputs)
        return log_probs[:, :1] - log_probs[:, 1:]

    def reference(self, model: ScoringModel, examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
        return self.score(model, examples, indices)[:, 0]

    def metrics(self, examples: Examples, scores: np.ndarray) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self._per_pair(examples, scores).items()}

    def replicates(self, examples: Examples, scores: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        return {name: jackknife.means(values) for name, values in self._per_pair(examples, scores).items()}

    def per_example(self, examples: Examples, scores: np.ndarray) -> list[dict[str, float | str]]:
        return as_rows(self._per_pair(examples, scores))

    def _per_pair(self, examples: Examples, scores: np.ndarray) -> dict[str, np.ndarray]:
        assert examples.reference is not None
        margins = self.beta * (scores[:, 0] - examples.reference)
        return {
            "loss": np.logaddexp(0, -margins),
            "reward_accuracy": margins > self.beta * LOG_RATIO_ROUNDING,
            "reward_margin": margins,
        }


def read_pairs(reading: Reading, sample: list[Row], rows: Iterable[Row]) -> Examples:
    """Each example has two sequences: the prompt with the chosen answer, and with the rejected one."""
    tokenizer, builder = reading.model.tokenizer, ExampleBuilder()
    shape_of = ByFile(sample, reading.settings, pair_shape)

    def read(row: Row) -> tuple[list[list[Tokens]], int]:
        shape = shape_of(row)
        sides = shape.read(row)
        reading.shapes[shape.description] += 1
        if isinstance(sides[0], str):
            pair = _plain_pair(tokenizer, sides)
        else:
            pair = encode_chats(tokenizer, [reading.turns(side) for side in sides])
        return pair, 4 * len(pair[0][0].ids)

    for group in reading.in_groups(rows, read):
        for number, (chosen, rejected) in group:
            sides = [*chosen, *rejected]
            if len(sides) > 2:
                reading.skip(
                    number, "an answer has several turns, which this chat template cannot keep in one sequence"
                )
            elif not any(sides[0].loss_mask) or not any(sides[1].loss_mask) or sides[0].ids == sides[1].ids:
                reading.skip(number, "its two answers are the same")
            elif not all(map(reading.has_room, sides)) or len({tuple(s.ids[: reading.max_length]) for s in sides}) == 1:
                reading.skip_too_long(number, max(len(side.ids) for side in sides))
            else:
                builder.add(number, *map(reading.cut_to_fit, sides))
    return builder.build()


def _plain_pair(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[Tokens]]:
    """Two whole texts: the tokens that they start with are the prompt."""
    sides = [whole_text(tokenizer, ids) for ids in tokenizer.encode(texts)]
    shared = max(1, sum(1 for _ in takewhile(bool, map(eq, *sides))))
    return [[Tokens(ids, bytearray(shared) + b"\1" * (len(ids) - shared))] for ids in sides]
