"""The kinds of label that can be audited: one class of several, a set of labels, and numbers."""

import numpy as np

from macft.tasks.audit.noise import ALL_EXAMPLES, Targets, log_mixture
from macft.tasks.audit.probes import discriminant_scores, ridge_predictions

_TINY = 1e-9
# A target's mean and deviation are taken with its numbers clipped to these quantiles.
_USUAL_QUANTILES = (0.05, 0.95)
_WILD_SHARE = 0.02  # The share of wrong numbers that lie far outside the usual range.
_PSEUDO_COUNT = 0.5  # It is added to a label's count, so that one which never occurs has a logarithm.
# These two are in standard deviations of a target.
_MAX_DEVIATIONS = 4.0
_MIN_ERROR_SCALE = 0.01


class Classes(Targets):
    """Each example has one class, which is its only cell. Scores are added to the classes' log-frequencies."""

    def __init__(self, truth: np.ndarray) -> None:
        """truth: bool (examples, labels)."""
        self._truth = truth
        class_counts = truth.sum(axis=0)
        self._log_prior = np.log(class_counts + _PSEUDO_COUNT)
        """(labels,). It is not normalised, since a softmax always follows."""

    def probe(self, features: np.ndarray, units: np.ndarray) -> np.ndarray:
        """Scores each class by linear discriminant analysis."""
        return discriminant_scores(features, self._truth, units)

    def model_scores(self, outputs: np.ndarray) -> np.ndarray:
        """Takes the model's own mean prediction off, which also undoes the lean that class weights give it."""
        probabilities = np.exp(_log_softmax(outputs))
        smoothing = _PSEUDO_COUNT / len(outputs)
        frequencies = probabilities.mean(axis=0) + smoothing
        return outputs - np.log(frequencies)

    def log_likelihoods(self, scores: np.ndarray, examples: slice = ALL_EXAMPLES) -> np.ndarray:
        """Returns the log-probability of each example's own class: (examples, 1)."""
        log_probs = _log_softmax(scores + self._log_prior)
        is_label = self._truth[examples]
        return log_probs[is_label].reshape(-1, 1)

    def noise_log_likelihoods(self, examples: slice = ALL_EXAMPLES) -> np.ndarray:
        """A wrong class is drawn as often as the data has it."""
        no_knowledge = np.zeros(self._truth[examples].shape)
        return self.log_likelihoods(no_knowledge, examples)

    def likeliest_other(self, scores: np.ndarray) -> np.ndarray:
        """Returns the index of each example's likeliest class, of those that it does not have: (examples,)."""
        logits = scores + self._log_prior
        logits[self._truth] = -np.inf
        return logits.argmax(axis=1)


class LabelSets(Targets):
    """Each label of each example is a cell. Scores are added to the labels' log-odds."""

    def __init__(self, truth: np.ndarray) -> None:
        """truth: bool (examples, labels)."""
        self._truth = truth
        self._prior_log_odds = _log_odds(truth)
        """(labels,)"""

    def probe(self, features: np.ndarray, units: np.ndarray) -> np.ndarray:
        """Turns ridge regression's predictions into log-likelihood ratios, by a discriminant for each label."""
        predictions = ridge_predictions(features, self._truth, units)
        return _log_likelihood_ratios(predictions, self._truth)

    def model_scores(self, outputs: np.ndarray) -> np.ndarray:
        """Takes the log-odds of the model's own mean prediction off its logits."""
        probabilities = np.exp(_log_sigmoid(outputs))
        return outputs - _log_odds(probabilities)

    def log_likelihoods(self, scores: np.ndarray, examples: slice = ALL_EXAMPLES) -> np.ndarray:
        """Returns the log-probability that each label is set, or that it is not, as the data has it."""
        logits = scores + self._prior_log_odds
        is_set = self._truth[examples]
        # The sigmoid of the negated logit is the chance that the label is not set.
        logits_for_truth = np.where(is_set, logits, -logits)
        return _log_sigmoid(logits_for_truth)

    def noise_log_likelihoods(self, examples: slice = ALL_EXAMPLES) -> np.ndarray:
        """A wrong cell is set as often as the data has its label."""
        no_knowledge = np.zeros(self._truth[examples].shape)
        return self.log_likelihoods(no_knowledge, examples)


class Numbers(Targets):
    """Each number is a cell. Scores are predictions, in standard deviations from the target's mean.

    Whatever is fitted sees the numbers clipped, so that one wild slip cannot pull it. The likelihoods see them as they
    are, so that the slip still stands out.
    """

    def __init__(self, values: np.ndarray) -> None:
        """values: (examples, targets), with NaN where an example has no number."""
        self._is_known = ~np.isnan(values)
        """bool (examples, targets)"""
        self._mean, self._std = _robust_mean_and_std(values)
        self._standardized = np.nan_to_num(self.model_scores(values))
        """(examples, targets). A missing number stands at the mean."""
        self._clipped = np.clip(self._standardized, -_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        """The same, for whatever is fitted to them."""

    def probe(self, features: np.ndarray, units: np.ndarray) -> np.ndarray:
        """Predicts each target by ridge regression."""
        return ridge_predictions(features, self._clipped, units)

    def model_scores(self, outputs: np.ndarray) -> np.ndarray:
        """Standardizes numbers that are in the targets' own units."""
        return (outputs - self._mean) / self._std

    def in_own_units(self, scores: np.ndarray) -> np.ndarray:
        """Undoes `model_scores`."""
        return scores * self._std + self._mean

    def log_likelihoods(self, scores: np.ndarray, examples: slice = ALL_EXAMPLES) -> np.ndarray:
        """Takes the errors to follow Laplace's distribution, whose tails suit ratings better than the normal's."""
        is_known = self._is_known[examples]
        # Laplace's scale is the mean error. It is taken with clipped numbers, so that a wild one cannot widen it.
        clipped_errors = np.abs(self._clipped[examples] - scores)
        mean_error = _masked_mean(clipped_errors, is_known)
        scale = np.maximum(_MIN_ERROR_SCALE, mean_error)

        errors = np.abs(self._standardized[examples] - scores)
        log_normalizer = np.log(2 * scale)
        log_densities = -errors / scale - log_normalizer
        # A missing number is evidence of nothing.
        return is_known * log_densities

    def noise_log_likelihoods(self, examples: slice = ALL_EXAMPLES) -> np.ndarray:
        """A few wrong numbers lie far outside the usual range. They follow Student's t with 2 degrees of freedom."""
        standardized = self._standardized[examples]
        no_knowledge = np.zeros(standardized.shape)
        if_usual = self.log_likelihoods(no_knowledge, examples)
        # The density of that distribution is (2 + x²)^(-3/2), with no further constant.
        if_wild = -1.5 * np.log(2 + np.square(standardized))
        log_densities = log_mixture(if_usual, if_wild, _WILD_SHARE)
        return self._is_known[examples] * log_densities

    def chance_of_differing(self, scores: np.ndarray) -> np.ndarray:
        """A number that was drawn at random is never the true one."""
        return self._is_known


def _log_likelihood_ratios(predictions: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Returns how much likelier each of (examples, labels) predictions is with its label set than without.

    Each label's predictions are taken to follow two normal distributions of one variance. The log-ratio is then a line
    through the midpoint of their means.
    """
    positive_mean = _masked_mean(predictions, truth)
    negative_mean = _masked_mean(predictions, ~truth)
    residuals = predictions - np.where(truth, positive_mean, negative_mean)
    variance = residuals.var(axis=0) + _TINY

    # A probe that points the wrong way knows nothing.
    separation = np.maximum(0, positive_mean - negative_mean)
    slope = separation / variance
    midpoint = (positive_mean + negative_mean) / 2
    return slope * (predictions - midpoint)


def _robust_mean_and_std(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each target's winsorized mean and standard deviation, for (examples, targets) that may hold NaN.

    A slip such as 45 for 4.5 must not set the scale, nor pull the probes to itself.
    """
    # NumPy warns of a target that has no number at all.
    is_empty = np.isnan(values).all(axis=0)
    values = np.where(is_empty, 0, values)
    low, high = np.nanquantile(values, _USUAL_QUANTILES, axis=0)
    winsorized = np.clip(values, low, high)

    std = np.nanstd(winsorized, axis=0)
    # Where nearly all the numbers are equal, the few others give the scale. Where all are, any scale serves.
    std = np.where(std > 0, std, np.nanstd(values, axis=0))
    std = np.where(std > 0, std, 1)
    mean = np.nanmean(winsorized, axis=0)
    return mean, std


def _masked_mean(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Averages each column of (examples, outputs) where `mask` is set. A column with no such cell gives 0."""
    sums = (values * mask).sum(axis=0)
    counts = mask.sum(axis=0)
    return sums / np.maximum(1, counts)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    """Normalises each row of (examples, labels). Its largest logit is taken off first, so that none overflows."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    totals = np.exp(shifted).sum(axis=1, keepdims=True)
    return shifted - np.log(totals)


def _log_sigmoid(logits: np.ndarray) -> np.ndarray:
    """Returns the logarithm of each logit's probability, which stays finite however small that is."""
    return -np.logaddexp(0, -logits)


def _log_odds(probabilities: np.ndarray) -> np.ndarray:
    """Returns the smoothed log-odds of the mean of (examples, labels)."""
    positives = probabilities.sum(axis=0)
    negatives = len(probabilities) - positives
    odds = (positives + _PSEUDO_COUNT) / (negatives + _PSEUDO_COUNT)
    return np.log(odds)
