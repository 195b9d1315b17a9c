"""Comparing the next-token distributions of an export, its tuned model and its base, without holding their logits."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from macft.convert.verification.outputs import logit_chunks
from macft.models.weights.store import Weights


class HiddenStates(NamedTuple):
    """A model's last hidden states, with the weights whose head turns them into logits."""

    weights: Weights
    values: np.ndarray
    """(positions, hidden_size)"""


@dataclass(frozen=True)
class PredictionChanges:
    """How an export's and the base's distributions differ from the tuned model's. Each array is (positions,).

    The tuning moved the logits by `tuned - base`, and the export has them moved by `export - base`. Both moves are
    weighted by the tuned model's probabilities, so that the many tokens which it would never write do not count.
    """

    export_kl: np.ndarray
    """KL(tuned || export), in nats."""
    base_kl: np.ndarray
    """KL(tuned || base)."""
    covariance: np.ndarray
    """Of the two moves. Over `variance`, it is how far the export has gone in the direction of the tuning."""
    variance: np.ndarray
    """Of the tuning's move."""


def compare_predictions(tuned: HiddenStates, export: HiddenStates, base: HiddenStates) -> PredictionChanges:
    """Compares three models at the same positions, in one sweep over the vocabulary."""
    from scipy.special import logsumexp, softmax  # Slow to import.

    log_sums_by_chunk = []
    means_by_chunk = []
    chunks = [logit_chunks(model.weights, model.values) for model in (tuned, export, base)]
    for tuned_logits, export_logits, base_logits in zip(*chunks, strict=True):
        log_sums = [logsumexp(logits, axis=1) for logits in (tuned_logits, export_logits, base_logits)]
        log_sums_by_chunk.append(log_sums)

        probabilities = np.exp(tuned_logits - log_sums[0][:, None])
        tuning_move = tuned_logits - base_logits
        export_move = export_logits - base_logits
        terms = (tuning_move, export_move, tuning_move * export_move, np.square(tuning_move))
        means_by_chunk.append([np.einsum("pv,pv->p", probabilities, term) for term in terms])

    # A mean over the vocabulary is that of the chunks' means, each weighted by its chunk's probability.
    log_sums_array = np.array(log_sums_by_chunk, np.float64)  # (chunks, models, positions)
    chunk_probabilities = softmax(log_sums_array[:, :1], axis=0)
    tuning_mean, export_mean, product_mean, square_mean = (chunk_probabilities * means_by_chunk).sum(axis=0)
    tuned_log_sum, export_log_sum, base_log_sum = logsumexp(log_sums_array, axis=0)
    return PredictionChanges(
        export_kl=np.maximum(0, tuning_mean - export_mean - tuned_log_sum + export_log_sum),
        base_kl=np.maximum(0, tuning_mean - tuned_log_sum + base_log_sum),
        covariance=product_mean - tuning_mean * export_mean,
        variance=square_mean - np.square(tuning_mean),
    )
