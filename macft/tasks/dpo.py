"""Direct Preference Optimization (DPO; Rafailov et al., 2023), with the sigmoid loss."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from macft.data.batching.objectives import Array, Framework, TokenLoss, Totals
from macft.data.batching.padding import padded
from macft.data.examples import Examples
from macft.data.reading.rows import Row
from macft.data.reading.shapes import RowKind
from macft.tasks.common.loss_positions import sequence_log_probs, sequence_masks, target_tokens
from macft.tasks.common.preference import LOG_RATIO_ROUNDING, PreferenceTask, read_pairs
from macft.tasks.common.row_reader import RowReader
from macft.tasks.metrics.confidence_intervals import Jackknife
from macft.tasks.task import ExampleMetrics, LearningRates, ScoringModel, rows_from_columns


@dataclass(frozen=True)
class DpoLoss(TokenLoss):
    """The DPO loss, averaged over a step's pairs.

    log_ratio = log p(chosen) - log p(rejected)
    loss = -log sigmoid(beta * (log_ratio - reference_log_ratio))
    """

    signs: np.ndarray
    """(pairs, loss positions): 1 on a pair's chosen answer, -1 on its rejected answer, and 0 elsewhere."""
    reference_log_ratios: np.ndarray
    """(pairs,): the log ratios under the starting model."""
    beta: float
    pairs_in_step: int

    def loss(self, framework: Framework, log_probs: Array) -> Totals:
        signs = framework.upload(self.signs)
        reference_log_ratios = framework.upload(self.reference_log_ratios)

        log_ratios = (signs * log_probs).sum(1)
        margins = self.beta * (log_ratios - reference_log_ratios)
        losses = framework.softplus(-margins)  # This is -log(sigmoid(margins)).
        prefers_chosen = margins > self.beta * LOG_RATIO_ROUNDING
        return {
            "loss": losses.sum() / self.pairs_in_step,
            "reward_margin": margins.sum() / self.pairs_in_step,
            "reward_accuracy": prefers_chosen.sum() / self.pairs_in_step,
        }


class Dpo(PreferenceTask):
    """Learns from pairs of a chosen and a rejected answer. Its scores are each pair's log ratio: (pairs, 1)."""

    name = "dpo"
    description = "preference tuning (DPO)"
    learning_rates = LearningRates(lora_small=5e-5, lora_large=1e-5, full_small=2e-6, full_large=5e-7)
    inferred_from = RowKind.PAIRS
    # Rounding adds noise to each log ratio. That raises the loss even if no preference is lost, and cancels here.
    export_metric = "reward_margin"
    has_reference = True

    @classmethod
    def read_split(cls, reader: RowReader, sample: list[Row], rows: Iterable[Row]) -> Examples:
        return read_pairs(reader, sample, rows)

    def objective(
        self, examples: Examples, micro_batch: Sequence[int], step: Sequence[int], padded_size: int
    ) -> DpoLoss:
        targets = target_tokens(examples, micro_batch)
        masks = sequence_masks(targets, padded_size)
        chosen_masks = masks[0::2]
        rejected_masks = masks[1::2]
        if examples.reference is None:
            # The starting model is being scored, to make the reference.
            reference_log_ratios = np.zeros(len(micro_batch))
        else:
            reference_log_ratios = examples.reference[list(micro_batch)]
        return DpoLoss(
            targets=padded(np.concatenate(targets), padded_size),
            signs=chosen_masks - rejected_masks,
            reference_log_ratios=reference_log_ratios.astype(np.float32),
            beta=self.beta,
            pairs_in_step=len(step),
        )

    def results(self, examples: Examples, micro_batch: Sequence[int], outputs: np.ndarray) -> np.ndarray:
        """Returns log p(chosen) - log p(rejected) for each pair."""
        log_probs = sequence_log_probs(examples, micro_batch, outputs)
        return log_probs[:, :1] - log_probs[:, 1:]

    def reference(self, model: ScoringModel, examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
        """Returns each pair's log ratio under the starting model: (pairs,)."""
        return self.score(model, examples, indices)[:, 0]

    def metrics(self, examples: Examples, scores: np.ndarray) -> dict[str, float]:
        per_pair = self._metrics_per_pair(examples, scores)
        return {name: float(values.mean()) for name, values in per_pair.items()}

    def replicates(self, examples: Examples, scores: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        per_pair = self._metrics_per_pair(examples, scores)
        return {name: jackknife.means(values) for name, values in per_pair.items()}

    def per_example(self, examples: Examples, scores: np.ndarray) -> list[ExampleMetrics]:
        return rows_from_columns(self._metrics_per_pair(examples, scores))

    def _metrics_per_pair(self, examples: Examples, scores: np.ndarray) -> dict[str, np.ndarray]:
        assert examples.reference is not None
        margins = self.beta * (scores[:, 0] - examples.reference)
        return {
            "loss": np.logaddexp(0, -margins),
            "reward_accuracy": margins > self.beta * LOG_RATIO_ROUNDING,
            "reward_margin": margins,
        }
