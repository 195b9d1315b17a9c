"""Odds Ratio Preference Optimization (ORPO; Hong et al., 2024), as `trl.experimental.orpo` implements it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from macft.data.batching.objectives import Array, Framework, TokenLoss, Totals
from macft.data.batching.padding import padded
from macft.data.examples import Examples
from macft.data.images.record import is_image_key
from macft.data.reading.rows import Row
from macft.tasks.common.loss_positions import sequence_masks, sequence_spans, target_counts, target_tokens
from macft.tasks.common.preference import PreferenceTask, read_pairs
from macft.tasks.common.row_reader import RowReader
from macft.tasks.metrics.confidence_intervals import Jackknife
from macft.tasks.task import ExampleMetrics, LearningRates, rows_from_columns

# Keeps the odds finite for an answer whose probability is 1.
_EPSILON = 1e-30

# The columns of this task's scores.
_CHOSEN_SEQUENCE = 0  # The summed log-probability of the prompt and the chosen answer.
_CHOSEN_ANSWER = 1  # The mean log-probability of the chosen answer's tokens.
_REJECTED_ANSWER = 2  # The mean log-probability of the rejected answer's tokens.


@dataclass(frozen=True)
class OrpoLoss(TokenLoss):
    """The ORPO loss, where p(answer) is the geometric mean of its tokens' probabilities.

        odds(answer) = p(answer) / (1 - p(answer))
        loss = nll(chosen) - beta * log sigmoid(log odds(chosen) - log odds(rejected))

    The first term is averaged over the step's chosen tokens, and the second over its pairs.
    """

    nll_weights: np.ndarray
    """(loss positions,): the weights that average over all chosen sequences' tokens in the step."""
    chosen_weights: np.ndarray
    """(pairs, loss positions): the weights that average over each chosen answer's tokens."""
    rejected_weights: np.ndarray
    """(pairs, loss positions): the same for each rejected answer."""
    beta: float
    pairs_in_step: int

    def loss(self, framework: Framework, log_probs: Array) -> Totals:
        xp = framework.xp
        nll_weights = framework.upload(self.nll_weights)
        chosen_weights = framework.upload(self.chosen_weights)
        rejected_weights = framework.upload(self.rejected_weights)

        def log_odds(log_prob: Array) -> Array:
            return log_prob - xp.log(_EPSILON - xp.expm1(log_prob))

        nll = -(nll_weights * log_probs).sum()
        chosen_log_probs = (chosen_weights * log_probs).sum(1)
        rejected_log_probs = (rejected_weights * log_probs).sum(1)
        # softplus(b - a) is -log(sigmoid(a - b)).
        odds_ratio_losses = self.beta * framework.softplus(log_odds(rejected_log_probs) - log_odds(chosen_log_probs))
        margins = self.beta * (chosen_log_probs - rejected_log_probs)
        return {
            "loss": nll + odds_ratio_losses.sum() / self.pairs_in_step,
            "reward_margin": margins.sum() / self.pairs_in_step,
            "reward_accuracy": (margins > 0).sum() / self.pairs_in_step,
        }


class Orpo(PreferenceTask):
    """Learns from preference pairs with no reference model. Its scores are (pairs, 3)."""

    name = "orpo"
    description = "preference tuning (ORPO)"
    learning_rates = LearningRates(lora_small=1e-4, lora_large=5e-5, full_small=2e-5, full_large=8e-6)

    @classmethod
    def read_split(cls, reader: RowReader, sample: list[Row], rows: Iterable[Row]) -> Examples:
        pairs = read_pairs(reader, sample, rows)
        # The likelihood term covers the chosen sequence's prompt too: every token but its first, and its images'.
        is_chosen_sequence = np.arange(2 * len(pairs)) % 2 == 0
        has_nll = np.repeat(is_chosen_sequence, pairs.lengths.ravel())
        has_nll[pairs.offsets[:-1]] = False
        has_nll[is_image_key(pairs.keys)] = False
        return replace(pairs, loss_mask=pairs.loss_mask | has_nll, answers=pairs.loss_mask)

    def objective(
        self, examples: Examples, micro_batch: Sequence[int], step: Sequence[int], padded_size: int
    ) -> OrpoLoss:
        targets = np.concatenate(target_tokens(examples, micro_batch))
        chosen_masks, answer_weights = _position_weights(examples, micro_batch, padded_size)
        chosen_tokens_in_step = np.float32(_chosen_token_counts(examples, step).sum())
        return OrpoLoss(
            targets=padded(targets, padded_size),
            nll_weights=chosen_masks.sum(axis=0) / chosen_tokens_in_step,
            chosen_weights=answer_weights[0::2],
            rejected_weights=answer_weights[1::2],
            beta=self.beta,
            pairs_in_step=len(step),
        )

    @property
    def result_width(self) -> int:
        return 3

    def results(self, examples: Examples, micro_batch: Sequence[int], outputs: np.ndarray) -> np.ndarray:
        """Returns the chosen sequence's summed log-probability, and the mean one of each of the two answers."""
        chosen_masks, answer_weights = _position_weights(examples, micro_batch, len(outputs))
        chosen_sequence_log_probs = chosen_masks @ outputs
        answer_log_probs = (answer_weights @ outputs).reshape(-1, 2)
        return np.column_stack([chosen_sequence_log_probs, answer_log_probs])

    def metrics(self, examples: Examples, scores: np.ndarray) -> dict[str, float]:
        per_pair = self._metrics_without_nll(scores)
        metrics = {name: float(values.mean()) for name, values in per_pair.items()}
        metrics["loss"] -= float(scores[:, _CHOSEN_SEQUENCE].sum() / _chosen_token_counts(examples).sum())
        return metrics

    def replicates(self, examples: Examples, scores: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        per_pair = self._metrics_without_nll(scores)
        replicates = {name: jackknife.means(values) for name, values in per_pair.items()}
        replicates["loss"] -= jackknife.means(scores[:, _CHOSEN_SEQUENCE], _chosen_token_counts(examples))
        return replicates

    def per_example(self, examples: Examples, scores: np.ndarray) -> list[ExampleMetrics]:
        per_pair = self._metrics_without_nll(scores)
        per_pair["loss"] -= scores[:, _CHOSEN_SEQUENCE] / _chosen_token_counts(examples)
        return rows_from_columns(per_pair)

    def _metrics_without_nll(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """Returns each pair's metrics. The likelihood term is left out, since it is a mean over tokens, not pairs."""
        chosen_log_probs = scores[:, _CHOSEN_ANSWER]
        rejected_log_probs = scores[:, _REJECTED_ANSWER]
        margins = self.beta * (chosen_log_probs - rejected_log_probs)
        return {
            "loss": self.beta * np.logaddexp(0, _log_odds(rejected_log_probs) - _log_odds(chosen_log_probs)),
            "reward_accuracy": margins > 0,
            "reward_margin": margins,
        }


def _log_odds(log_probs: np.ndarray) -> np.ndarray:
    log_probs = np.minimum(log_probs, -_EPSILON)
    return log_probs - np.log(-np.expm1(log_probs))


def _chosen_token_counts(examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
    """Returns how many tokens of each pair the likelihood term covers: (pairs,)."""
    if indices is None:
        return target_counts(examples)[0::2]
    chosen_spans = sequence_spans(examples, indices)[0::2]
    return np.array([np.count_nonzero(examples.loss_mask[span]) for span in chosen_spans])


def _position_weights(examples: Examples, indices: Sequence[int], padded_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns two matrices to multiply the log-probabilities by.

    The first, (pairs, padded_size), sums each chosen sequence. The second, (2 * pairs, padded_size), averages each
    answer, with the chosen and the rejected ones taking turns.
    """
    spans = sequence_spans(examples, indices)
    is_in_answer = [examples.in_answer[span][examples.loss_mask[span]] for span in spans]
    masks = sequence_masks(is_in_answer, padded_size)
    chosen_masks = masks[0::2]
    answer_masks = masks * padded(np.concatenate(is_in_answer), padded_size)
    answer_weights = answer_masks / answer_masks.sum(axis=1, keepdims=True)
    return chosen_masks, answer_weights
