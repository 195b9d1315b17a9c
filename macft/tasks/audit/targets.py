"""The kinds of label that can be audited: one class of several, a set of labels, and numbers."""

import numpy as np

from macft.tasks.audit.noise import Targets
from macft.tasks.audit.probes import discriminant_scores, ridge_predictions

_TINY = 1e-9
_USUAL_QUANTILES = (0.05, 0.95)
_WILD_SHARE = 0.02
# These two are in standard deviations of a target.
_MAX_DEVIATIONS = 4.0
_MIN_ERROR_SCALE = 0.01


class Classes(Targets):
    """Each example has one class, which is its only cell. Scores are added to the classes' log-frequencies."""

    def __init__(self, truth: np.ndarray) -> None:
        """truth: bool (examples, labels)."""
        self._truth = truth
        self._log_prior = np.log(truth.sum(axis=0) + 0.5)

    def probe(self, features: np.ndarray, units: np.ndarray) -> np.ndarray:
        return discriminant_scores(features, self._truth, units)

    def model_scores(self, outputs: np.ndarray) -> np.ndarray:
        # The model's own mean prediction is taken off, which also undoes the lean that class weights give it.
        mean_probabilities = np.exp(_log_softmax(outputs)).mean(axis=0)
        return outputs - np.log(mean_probabilities + 0.5 / len(outputs))

    def log_likelihoods(self, scores: np.ndarray, examples: slice = slice(None)) -> np.ndarray:
        return _log_softmax(scores + self._log_prior)[self._truth[examples]][:, None]

    def noise_log_likelihoods(self, examples: slice = slice(None)) -> np.ndarray:
        return self.log_likelihoods(np.zeros(self._truth[examples].shape), examples)

    def likeliest_other(self, scores: np.ndarray) -> np.ndarray:
        """Returns the index of each example's likeliest class, of those that it does not have: (examples,)."""
        return np.where(self._truth, -np.inf, scores + self._log_prior).argmax(axis=1)


class LabelSets(Targets):
    """Each label of each example is a cell. Scores are added to the labels' log-odds."""

    def __init__(self, truth: np.ndarray) -> None:
        """truth: bool (examples, labels)."""
        self._truth = truth
        self._prior_log_odds = _log_odds(truth)

    def probe(self, features: np.ndarray, units: np.ndarray) -> np.ndarray:
        """Turns ridge regression's predictions into log-likelihood ratios, by a discriminant for each label."""
        truth = self._truth
        predictions = ridge_predictions(features, truth, units)
        positive_mean = (predictions * truth).sum(axis=0) / np.maximum(1, truth.sum(axis=0))
        negative_mean = (predictions * ~truth).sum(axis=0) / np.maximum(1, (~truth).sum(axis=0))
        variance = (predictions - np.where(truth, positive_mean, negative_mean)).var(axis=0)
        slope = np.maximum(0, positive_mean - negative_mean) / (variance + _TINY)
        return slope * (predictions - (positive_mean + negative_mean) / 2)

    def model_scores(self, outputs: np.ndarray) -> np.ndarray:
        probabilities = np.exp(-np.logaddexp(0, -outputs))
        return outputs - _log_odds(probabilities)

    def log_likelihoods(self, scores: np.ndarray, examples: slice = slice(None)) -> np.ndarray:
        logits = scores + self._prior_log_odds
        return -np.logaddexp(0, np.where(self._truth[examples], -logits, logits))

    def noise_log_likelihoods(self, examples: slice = slice(None)) -> np.ndarray:
        return self.log_likelihoods(np.zeros(self._truth[examples].shape), examples)


class Numbers(Targets):
    """Each number is a cell. Scores are predictions, in standard deviations from the target's mean."""

    def __init__(self, values: np.ndarray) -> None:
        """values: (examples, targets), with NaN where an example has no number."""
        self._is_known = ~np.isnan(values)
        # A slip such as 45 for 4.5 must not set the scale, nor pull the probes to itself.
        known_values = np.where(self._is_known.any(axis=0), values, 0)
        usual_values = np.clip(known_values, *np.nanquantile(known_values, _USUAL_QUANTILES, axis=0))
        spread = np.nanstd(usual_values, axis=0)
        spread = np.where(spread > 0, spread, np.nanstd(known_values, axis=0))
        self._mean = np.nanmean(usual_values, axis=0)
        self._std = np.where(spread > 0, spread, 1)
        self._standardized = np.nan_to_num(self.model_scores(values))
        self._clipped = np.clip(self._standardized, -_MAX_DEVIATIONS, _MAX_DEVIATIONS)

    def probe(self, features: np.ndarray, units: np.ndarray) -> np.ndarray:
        return ridge_predictions(features, self._clipped, units)

    def model_scores(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs - self._mean) / self._std

    def in_own_units(self, scores: np.ndarray) -> np.ndarray:
        """Undoes `model_scores`."""
        return scores * self._std + self._mean

    def log_likelihoods(self, scores: np.ndarray, examples: slice = slice(None)) -> np.ndarray:
        """Takes the errors to follow Laplace's distribution, whose tails suit ratings better than the normal's."""
        is_known = self._is_known[examples]
        error_sums = (np.abs(self._clipped[examples] - scores) * is_known).sum(axis=0)
        scale = np.maximum(_MIN_ERROR_SCALE, error_sums / np.maximum(1, is_known.sum(axis=0)))
        return is_known * (-np.abs(self._standardized[examples] - scores) / scale - np.log(2 * scale))

    def noise_log_likelihoods(self, examples: slice = slice(None)) -> np.ndarray:
        """A few wrong numbers lie far outside the usual range. They follow Student's t with 2 degrees of freedom."""
        standardized = self._standardized[examples]
        if_usual = self.log_likelihoods(np.zeros(standardized.shape), examples)
        if_wild = -1.5 * np.log(2 + np.square(standardized))
        return self._is_known[examples] * np.logaddexp(np.log1p(-_WILD_SHARE) + if_usual, np.log(_WILD_SHARE) + if_wild)

    def chance_of_differing(self, scores: np.ndarray) -> np.ndarray:
        return self._is_known


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def _log_odds(probabilities: np.ndarray) -> np.ndarray:
    """Returns the smoothed log-odds of the mean of (examples, labels)."""
    positives = probabilities.sum(axis=0)
    return np.log((positives + 0.5) / (len(probabilities) - positives + 0.5))
