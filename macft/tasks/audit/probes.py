"""Linear probes that predict each example's target from the other examples alone, by cross-validation.

A tuned model may have memorised a wrong label. A probe that was fitted without that row cannot have. Each is solved
in closed form from sums over the rows, so the time is linear in their number.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import TYPE_CHECKING

import numpy as np

from macft.data.examples import Examples

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Features are narrowed to hold about this many values in all, within these bounds on their width.
_MAX_VALUES = 1 << 27
_MIN_WIDTH = 128
_MAX_WIDTH = 1024
_FOLDS = 10
_SHRINKAGE = 0.5  # The weight of the identity in a covariance. Results hardly change between 0.3 and 0.8.
_TINY = 1e-9


@dataclass(frozen=True)
class _Sums:
    """All that a probe needs to know of the examples that it is fitted to."""

    count: int
    gram: np.ndarray
    """(features, features): the sum of the features' outer products."""
    feature_sum: np.ndarray
    """(features,)"""
    target_sum: np.ndarray
    """(outputs,)"""
    cross_sum: np.ndarray
    """(outputs, features): the sum of each target times the features."""

    @staticmethod
    def of(features: np.ndarray, targets: np.ndarray) -> "_Sums":
        """Sums over (examples, features) and (examples, outputs)."""
        features = features.astype(np.float64)
        targets = targets.astype(np.float64)
        return _Sums(
            count=len(features),
            gram=features.T @ features,
            feature_sum=features.sum(axis=0),
            target_sum=targets.sum(axis=0),
            cross_sum=targets.T @ features,
        )

    def __add__(self, other: "_Sums") -> "_Sums":
        """Returns the sums over the examples of both."""
        return _Sums(
            count=self.count + other.count,
            gram=self.gram + other.gram,
            feature_sum=self.feature_sum + other.feature_sum,
            target_sum=self.target_sum + other.target_sum,
            cross_sum=self.cross_sum + other.cross_sum,
        )


def feature_width(count: int) -> int:
    """Returns the most features that each of this many examples may have, which bounds a probe's time and memory."""
    width = _MAX_VALUES // count
    return int(np.clip(width, _MIN_WIDTH, _MAX_WIDTH))


def normalized(features: np.ndarray) -> np.ndarray:
    """Centres (examples, features), and scales each example to unit length."""
    centred = features - features.mean(axis=0)
    lengths = np.linalg.norm(centred, axis=1, keepdims=True)
    centred /= np.maximum(_TINY, lengths)
    return centred


def token_features(examples: Examples) -> np.ndarray:
    """Returns each example's TF-IDF vector: (examples, at most `feature_width`).

    The commonest tokens have a column each. Rarer ones share those, with a random sign, as in feature hashing.
    """
    from scipy.sparse import csr_array  # Slow to import.

    lengths = examples.lengths.sum(axis=1)
    example_of_token = np.repeat(np.arange(len(examples)), lengths)
    ones = np.ones(len(examples.tokens), np.float32)
    term_frequencies = csr_array((ones, (example_of_token, examples.tokens)))
    # Sublinear scaling keeps a repeated token from outweighing the others.
    term_frequencies.data = 1 + np.log(term_frequencies.data)

    document_frequencies = np.bincount(term_frequencies.indices)
    projection = _hashed_idf(document_frequencies, len(examples))
    features = term_frequencies @ projection
    return np.asarray(features.toarray())


def _hashed_idf(document_frequencies: np.ndarray, example_count: int) -> "csr_array":
    """Returns (tokens, features), with each token's signed inverse document frequency in its column.

    `document_frequencies` is (tokens,): in how many of the examples each token occurs.
    """
    from scipy.sparse import csr_array  # Slow to import.

    # A token that only one example has says nothing of any other.
    kept_count = max(1, int(np.count_nonzero(document_frequencies > 1)))
    commonest_first = np.argsort(-document_frequencies, kind="stable")
    tokens = commonest_first[:kept_count]

    idf = np.log(example_count / document_frequencies[tokens])
    signs = np.random.default_rng(0).choice([-1.0, 1.0], kept_count)
    weights = (signs * idf).astype(np.float32)

    width = min(kept_count, feature_width(example_count))
    columns = np.arange(kept_count) % width
    shape = (len(document_frequencies), width)
    return csr_array((weights, (tokens, columns)), shape)


def discriminant_scores(features: np.ndarray, truth: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Returns each class's log-likelihood, up to a constant, by linear discriminant analysis: (examples, labels).

    `truth` is bool (examples, labels), with one label for each. Examples with the same unit are held out together.
    """
    scores = np.zeros(truth.shape)
    for is_held_out, others in _folds(features, truth, units):
        class_counts = others.target_sum[:, None]
        class_sums = others.cross_sum
        class_means = class_sums / np.maximum(1, class_counts)
        scatter_within_classes = others.gram - class_sums.T @ class_means
        covariance = _shrunk(scatter_within_classes / others.count)

        # One more example at the overall mean, which is 0, steadies the mean of a rare class.
        steadied_means = class_sums / (class_counts + 1)
        # With one covariance for all classes, each one's log-likelihood is linear in the features.
        directions = np.linalg.solve(covariance, steadied_means.T)
        offsets = (steadied_means * directions.T).sum(axis=1) / 2
        scores[is_held_out] = features[is_held_out] @ directions - offsets
    return scores


def ridge_predictions(features: np.ndarray, targets: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Returns how far ridge regression puts each of (examples, outputs) from its mean. `units` is as above."""
    predictions = np.zeros(targets.shape)
    for is_held_out, others in _folds(features, targets, units):
        # Centring the sums stands in for an intercept, and shrinking the covariance for the ridge penalty.
        mean = others.feature_sum / others.count
        covariance = others.gram / others.count - np.outer(mean, mean)
        centred_cross_sum = others.cross_sum - np.outer(others.target_sum, mean)
        cross_covariance = centred_cross_sum / others.count
        weights = np.linalg.solve(_shrunk(covariance), cross_covariance.T)
        predictions[is_held_out] = (features[is_held_out] - mean) @ weights
    return predictions


def _folds(features: np.ndarray, targets: np.ndarray, units: np.ndarray) -> Iterator[tuple[np.ndarray, _Sums]]:
    """Yields for each fold a bool (examples,) mask of the examples to predict, and the sums over all the others.

    Examples that are all one unit have no folds, and so keep predictions of 0.
    """
    masks = _fold_masks(units)
    if len(masks) < 2:
        return
    sums_by_fold = [_Sums.of(features[mask], targets[mask]) for mask in masks]
    for fold, mask in enumerate(masks):
        other_folds = sums_by_fold[:fold] + sums_by_fold[fold + 1 :]
        yield mask, reduce(add, other_folds)


def _fold_masks(units: np.ndarray) -> list[np.ndarray]:
    """Deals the units into folds at random, and returns a bool (examples,) mask for each fold that gets any."""
    distinct_units, unit_of_example = np.unique(units, return_inverse=True)
    shuffled = np.random.default_rng(0).permutation(len(distinct_units))
    fold_of_example = shuffled[unit_of_example] % _FOLDS
    return [fold_of_example == fold for fold in np.unique(fold_of_example)]


def _shrunk(covariance: np.ndarray) -> np.ndarray:
    """Moves a (features, features) covariance towards a multiple of the identity, so that it can be inverted."""
    width = len(covariance)
    # Unit-length features have a variance of up to 1 / width. The floor is for classes that have no spread at all.
    mean_variance = max(np.trace(covariance), 1e-3) / width
    spherical = mean_variance * np.eye(width)
    return (1 - _SHRINKAGE) * covariance + _SHRINKAGE * spherical
