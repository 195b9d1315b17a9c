"""Estimates each label's chance of being wrong.

The model of noise: with some probability, a label was drawn at random from the data's labels, whatever its text.
There are two judges of that. The probes never saw the label. The probes together with the tuned model know the task
better, but are blind to a wrong label that the model has memorised. So a label is right, or wrong and memorised, or
wrong and not memorised, and expectation maximisation finds the three shares.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from macft.tasks.audit.probes import normalized

ALL_EXAMPLES = slice(None)

_MAX_CELLS_TO_FIT = 1 << 20  # A few weights need no more.
_WEIGHT_BOUNDS = (0.0, 100.0)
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
    def log_likelihoods(self, scores: np.ndarray, examples: slice = ALL_EXAMPLES) -> np.ndarray:
        """Returns the log-likelihood of these examples' labels, given their scores: (examples, cells)."""

    @abstractmethod
    def noise_log_likelihoods(self, examples: slice = ALL_EXAMPLES) -> np.ndarray:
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
        chance_right = 1 - self.chance_wrong
        return 1 - chance_right.prod(axis=1)

    @property
    def cells_to_change(self) -> np.ndarray:
        """bool (examples, cells): each example's most doubtful cell, and any other that is probably wrong."""
        is_changed = self.chance_wrong > 0.5
        most_doubtful = self.chance_wrong.argmax(axis=1, keepdims=True)
        np.put_along_axis(is_changed, most_doubtful, True, axis=1)
        return is_changed


def find_doubts(targets: Targets, outputs: np.ndarray, features: Sequence[np.ndarray], units: np.ndarray) -> Doubts:
    """Weighs the tuned model's `outputs` and a probe on each of `features`, which must not depend on the labels."""
    scores_by_probe = [targets.probe(normalized(view), units) for view in features]
    probes = _best_blend(targets, scores_by_probe)
    model = _best_blend(targets, [targets.model_scores(outputs)])
    # The two count equally. Fitted weights would favour the model for whatever it has memorised.
    together = _best_blend(targets, [(probes + model) / 2])

    memorised, not_memorised = _noise_posteriors(
        if_memorised=_likelihood_ratios(targets, probes),
        if_not_memorised=_likelihood_ratios(targets, together),
    )
    # A label that was drawn at random may still be the true one.
    chance_wrong = memorised * targets.chance_of_differing(probes)
    chance_wrong += not_memorised * targets.chance_of_differing(together)

    believes_probes = memorised.max(axis=1) > not_memorised.max(axis=1)
    scores = np.where(believes_probes[:, None], probes, together)
    return Doubts(np.clip(chance_wrong, 0, 1), scores)


def _likelihood_ratios(targets: Targets, scores: np.ndarray) -> np.ndarray:
    """Returns how many times likelier each label is as noise than by these scores: (examples, cells)."""
    log_ratios = targets.noise_log_likelihoods() - targets.log_likelihoods(scores)
    return np.exp(np.minimum(log_ratios, _MAX_LOG_RATIO))


def _best_blend(targets: Targets, scores: list[np.ndarray]) -> np.ndarray:
    """Returns the weighted sum of scores under which the labels, noise and all, are likeliest."""
    from scipy.optimize import minimize  # Slow to import.

    examples = _sample_to_fit(scores[0])
    sample = np.stack([part[examples] for part in scores], axis=-1)
    if_noise = targets.noise_log_likelihoods(examples)

    def loss(parameters: np.ndarray) -> float:
        """Takes a weight for each of the scores, and then the share of noise."""
        weights = parameters[:-1]
        noise_share = parameters[-1]
        if_right = targets.log_likelihoods(sample @ weights, examples)
        log_likelihoods = log_mixture(if_right, if_noise, noise_share)
        return -float(log_likelihoods.sum(axis=1).mean())

    count = len(scores)
    start = [1 / count] * count + [_INITIAL_NOISE]
    bounds = [_WEIGHT_BOUNDS] * count + [_NOISE_BOUNDS]
    best = minimize(loss, start, method="L-BFGS-B", bounds=bounds)

    blend = np.zeros(scores[0].shape)
    for weight, part in zip(best.x, scores):
        blend += weight * part
    return blend


def _sample_to_fit(scores: np.ndarray) -> slice:
    """Returns evenly spaced examples, which have about `_MAX_CELLS_TO_FIT` of these scores at most."""
    stride = math.ceil(scores.size / _MAX_CELLS_TO_FIT)
    return slice(None, None, min(len(scores), stride))


def log_mixture(usual: np.ndarray, rare: np.ndarray, rare_share: float) -> np.ndarray:
    """Returns the log-likelihoods under a mixture of two distributions, given those under each."""
    return np.logaddexp(np.log1p(-rare_share) + usual, np.log(rare_share) + rare)


def _noise_posteriors(if_memorised: np.ndarray, if_not_memorised: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each cell's probability of being noise of either kind, given its likelihood ratio for each kind."""
    memorised_share = _INITIAL_NOISE / 2
    not_memorised_share = _INITIAL_NOISE / 2
    cell_count = (1 + _PRIOR_RIGHT_LABELS) * if_memorised.size + 2
    for _ in range(_EM_STEPS):
        # The E step is Bayes' rule. A right label has a likelihood ratio of 1.
        right = 1 - memorised_share - not_memorised_share
        memorised = memorised_share * if_memorised
        not_memorised = not_memorised_share * if_not_memorised
        total = right + memorised + not_memorised
        memorised /= total
        not_memorised /= total

        # The M step adds half a cell of each kind, so that clean data is still ranked.
        memorised_share = (memorised.sum() + 0.5) / cell_count
        not_memorised_share = (not_memorised.sum() + 0.5) / cell_count
    return memorised, not_memorised
