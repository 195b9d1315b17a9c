"""Estimates each label's chance of being wrong.

The model of noise: with some probability, a label was drawn at random from the data's labels, whatever its text.
There are two judges of that. The probes never saw the label. The probes together with the tuned model know the task
better, but are blind to a wrong label that the model has memorised. So a label is right, or wrong and memorised, or
wrong and not memorised, and expectation maximisation finds the three shares.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from macft.tasks.audit.probes import normalized

_MAX_CELLS_TO_FIT = 1 << 20  # A few weights need no more.
_MAX_WEIGHT = 100.0
_NOISE_BOUNDS = (1e-3, 0.5)
_INITIAL_NOISE = 0.05
_EM_STEPS = 100
# A judge that knows nothing fits any share of noise. This many more right labels, for each real one, pull it to 0.
_PRIOR_RIGHT_LABELS = 0.05
_MAX_LOG_RATIO = 50.0


class Targets(ABC):
    """The examples' labels, and how scores predict them. A cell is one thing that can be wrong by itself.

    Scores are (examples, outputs), and 0 stands for knowing nothing but the labels' frequencies.
    """

    @abstractmethod
    def probe(self, features: np.ndarray, units: np.ndarray) -> np.ndarray:
        """Returns the scores of a cross-validated probe on (examples, features)."""

    @abstractmethod
    def model_scores(self, outputs: np.ndarray) -> np.ndarray:
        """Turns the tuned model's (examples, outputs) into scores."""

    @abstractmethod
    def log_likelihoods(self, scores: np.ndarray, examples: slice = slice(None)) -> np.ndarray:
        """Returns the log-likelihood of these examples' labels, given their scores: (examples, cells)."""

    @abstractmethod
    def noise_log_likelihoods(self, examples: slice = slice(None)) -> np.ndarray:
        """Returns the log-likelihood of these examples' labels, if they were drawn at random: (examples, cells)."""

    def chance_of_differing(self, scores: np.ndarray) -> np.ndarray:
        """Returns the chance that a label which was drawn at random is not the true one: (examples, cells)."""
        return -np.expm1(self.log_likelihoods(scores))


@dataclass(frozen=True)
class Doubts:
    """What is known of each label."""

    chance_wrong: np.ndarray
    """(examples, cells)"""
    scores: np.ndarray
    """(examples, outputs): those of the judge to believe if the label is wrong, from which to suggest another."""

    @property
    def chance_any_wrong(self) -> np.ndarray:
        """(examples,): the chance that at least one of an example's cells is wrong."""
        return 1 - (1 - self.chance_wrong).prod(axis=1)

    @property
    def cells_to_change(self) -> np.ndarray:
        """bool (examples, cells): each example's most doubtful cell, and any other that is probably wrong."""
        most_doubtful = self.chance_wrong.argmax(axis=1)[:, None] == np.arange(self.chance_wrong.shape[1])
        return most_doubtful | (self.chance_wrong > 0.5)


def find_doubts(targets: Targets, outputs: np.ndarray, features: Sequence[np.ndarray], units: np.ndarray) -> Doubts:
    """Weighs the tuned model's `outputs` and a probe on each of `features`, which must not depend on the labels."""
    probes = _best_blend(targets, [targets.probe(normalized(view), units) for view in features])
    model = _best_blend(targets, [targets.model_scores(outputs)])
    # The two count equally. Fitted weights would favour the model for whatever it has memorised.
    together = _best_blend(targets, [(probes + model) / 2])

    by_chance = targets.noise_log_likelihoods()
    ratios = []
    for scores in (probes, together):
        log_ratio = by_chance - targets.log_likelihoods(scores)
        ratios.append(np.exp(np.minimum(log_ratio, _MAX_LOG_RATIO)))
    memorised, not_memorised = _noise_posteriors(*ratios)

    chance_wrong = memorised * targets.chance_of_differing(probes)
    chance_wrong += not_memorised * targets.chance_of_differing(together)
    believes_probes = memorised.max(axis=1) > not_memorised.max(axis=1)
    return Doubts(np.clip(chance_wrong, 0, 1), np.where(believes_probes[:, None], probes, together))


def _best_blend(targets: Targets, scores: list[np.ndarray]) -> np.ndarray:
    """Returns the weighted sum of scores under which the labels, noise and all, are likeliest."""
    from scipy.optimize import minimize  # Slow to import.

    stride = min(len(scores[0]), -(-scores[0].size // _MAX_CELLS_TO_FIT))
    examples = slice(None, None, stride)
    sample = np.stack([part[examples] for part in scores], axis=-1)
    by_chance = targets.noise_log_likelihoods(examples)

    def loss(parameters: np.ndarray) -> float:
        noise = parameters[-1]
        if_right = targets.log_likelihoods(sample @ parameters[:-1], examples)
        return -float(np.logaddexp(np.log1p(-noise) + if_right, np.log(noise) + by_chance).sum(axis=1).mean())

    start = [1 / len(scores)] * len(scores) + [_INITIAL_NOISE]
    bounds = [(0.0, _MAX_WEIGHT)] * len(scores) + [_NOISE_BOUNDS]
    weights = minimize(loss, start, method="L-BFGS-B", bounds=bounds).x[:-1]
    return np.asarray(sum(weight * part for weight, part in zip(weights, scores)))


def _noise_posteriors(if_memorised: np.ndarray, if_not_memorised: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each cell's probability of being noise of either kind, given its likelihood ratio for each kind."""
    memorised_share = _INITIAL_NOISE / 2
    other_share = _INITIAL_NOISE / 2
    cell_count = (1 + _PRIOR_RIGHT_LABELS) * if_memorised.size + 2
    for _ in range(_EM_STEPS):
        total = (1 - memorised_share - other_share) + memorised_share * if_memorised + other_share * if_not_memorised
        memorised = memorised_share * if_memorised / total
        not_memorised = other_share * if_not_memorised / total
        # Half a cell of each kind is added, so that clean data is still ranked.
        memorised_share = (memorised.sum() + 0.5) / cell_count
        other_share = (not_memorised.sum() + 0.5) / cell_count
    return memorised, not_memorised
