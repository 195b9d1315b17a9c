"""Odds ratio preference optimization (Hong et al., 2024), as `trl.experimental.orpo` has it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from macft.data.batching.objectives import Array, Framework, TokenLoss, Totals, padded
from macft.data.examples import Examples
from macft.data.reading.rows import Row
from macft.tasks.dpo import PreferenceTask, read_pairs
from macft.tasks.measures import Jackknife
from macft.tasks.reading import Reading
from macft.tasks.task import LearningRates, as_rows, sequence_masks, target_tokens

_EPSILON = 1e-30
"""An answer that is certain would have infinite odds."""


@dataclass(frozen=True)
class OrpoLoss(TokenLoss):
    nll_weights: np.ndarray
    """[positions]: what averages the chosen sequences' tokens over the step."""
    chosen_weights: np.ndarray
    """[pairs, positions]: what averages each chosen answer's tokens."""
    rejected_weights: np.ndarray
    beta: float
    pairs_in_step: int

    def loss(self, framework: Framework, log_probs: Array) -> Totals:
        xp = framework.xp

        def log_odds(mean_log_prob: Array) -> Array:
            return mean_log_prob - xp.log(_EPSILON - xp.expm1(mean_log_prob))

        nll = -(framework.upload(self.nll_weights) * log_probs).sum()
        chosen = (framework.upload(self.chosen_weights) * log_probs).sum(1)
        rejected = (framework.upload(self.rejected_weights) * log_probs).sum(1)
        odds_losses = self.beta * framework.softplus(log_odds(rejected) - log_odds(chosen))
        margins = self.beta * (chosen - rejected)
        return {
            "loss": nll + odds_losses.sum() / self.pairs_in_step,
            "reward_margin": margins.sum() / self.pairs_in_step,
            "reward_accuracy": (margins > 0).sum() / self.pairs_in_step,
        }


class Orpo(PreferenceTask):
    name = "orpo"
    description = "preference tuning (ORPO)"
    learning_rates = LearningRates(adapter=(1e-4, 5e-5), full=(2e-5, 8e-6))

    @classmethod
    def read_split(cls, reading: Reading, sample: list[Row], rows: Iterable[Row]) -> Examples:
        pairs = read_pairs(reading, sample, rows)
        # The likelihood term covers all of the chosen sequence after its first token, with the prompt.
        is_chosen = np.repeat(np.arange(2 * len(pairs)) % 2 == 0, pairs.lengths.ravel())
        is_chosen[pairs.offsets[:-1]] = False
        return replace(pairs, loss_mask=pairs.loss_mask | is_chosen, answers=pairs.loss_mask)

    def objective(self, examples: Examples, part: Sequence[int], step: Sequence[int], size: int) -> OrpoLoss:
        chosen_masks, answer_weights = _position_weights(examples, part, size)
        chosen_tokens_in_step = np.float32(_chosen_token_counts(examples, step).sum())
        return OrpoLoss(
            targets=padded(np.concatenate(target_tokens(examples, part)), size),
            nll_weights=chosen_masks.sum(axis=0) / chosen_tokens_in_step,
            chosen_weights=answer_weights[0::2],
            rejected_weights=answer_weights[1::2],
            beta=self.beta,
            pairs_in_step=len(step),
        )

    @property
    def result_width(self) -> int:
        return 3

    def results(self, examples: Examples, part: Sequence[int], outputs: np.ndarray) -> np.ndarray:
        """The whole chosen sequence's log-probability, and the mean one of the chosen and of the rejected answer."""
        chosen_masks, answer_weights = _position_weights(examples, part, len(outputs))
        return np.column_stack([chosen_masks @ outputs, (answer_weights @ outputs).reshape(-1, 2)])

    def metrics(self, examples: Examples, scores: np.ndarray) -> dict[str, float]:
        metrics = {name: float(values.mean()) for name, values in self._without_nll(scores).items()}
        metrics["loss"] -= float(scores[:, 0].sum() / _chosen_token_counts(examples).sum())
        return metrics

    def replicates(self, examples: Examples, scores: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        replicates = {name: jackknife.means(values) for name, values in self._without_nll(scores).items()}
        replicates["loss"] -= jackknife.means(scores[:, 0], _chosen_token_counts(examples))
        return replicates

    def per_example(self, examples: Examples, scores: np.ndarray) -> list[dict[str, float | str]]:
        columns = self._without_nll(scores)
        columns["loss"] -= scores[:, 0] / _chosen_token_counts(examples)
        return as_rows(columns)

    def _without_nll(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """For each pair. The likelihood term is left out, since it is a mean over tokens and not over pairs."""
        mean_log_probs = np.minimum(scores[:, 1:], -_EPSILON)
        log_odds = mean_log_probs - np.log(-np.expm1(mean_log_probs))
        margins = self.beta * (scores[:, 1] - scores[:, 2])
        return {
            "loss": self.beta * np.logaddexp(0, log_odds[:, 1] - log_odds[:, 0]),
            "reward_accuracy": margins > 0,
            "reward_margin": margins,
        }


def _chosen_token_counts(examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
    pairs = np.arange(len(examples)) if indices is None else np.array(indices)
    return examples.offsets[2 * pairs + 1] - examples.offsets[2 * pairs] - 1


def _position_weights(examples: Examples, part: Sequence[int], size: int) -> tuple[np.ndarray, np.ndarray]:
    """What sums each chosen sequence, [pairs, size], and what averages each answer, [2 * pairs, size]."""
    spans = [span for index in part for span in examples.spans(index)]
    is_answer = [examples.in_answer[span][examples.loss_mask[span]] for span in spans]
    masks = sequence_masks(is_answer, size)
    answer_masks = masks * padded(np.concatenate(is_answer), size)
    return masks[0::2], answer_masks / answer_masks.sum(axis=1, keepdims=True)
