"""Linear probes that predict each example's target from the other examples alone, by cross-validation.

A tuned model may have memorised a wrong label. A probe that was fitted without that row cannot have. Each is solved
in closed form from sums over the rows, so the time is linear in their number.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from macft.data.examples import Examples

# Features are narrowed to hold about this many values in all, within these bounds on their width.
_MAX_VALUES = 1 << 27
_MIN_WIDTH = 128
_MAX_WIDTH = 1024
_FOLDS = 10
_SHRINKAGE = 0.5  # The weight of the identity in a covariance. Results hardly change between 0.3 and 0.8.
_TINY = 1e-9


@dataclass(frozen=True)
class _Fold:
    """Some examples to predict, with sums over all the others."""

    is_held_out: np.ndarray
    """bool (examples,)"""
    count: int
    gram: np.ndarray
    """(features, features): the sum of the features' outer products."""
    feature_sum: np.ndarray
    """(features,)"""
    target_sum: np.ndarray
    """(outputs,)"""
    cross_sum: np.ndarray
    """(outputs, features): the sum of each target times the features."""


def feature_width(count: int) -> int:
    """Returns the most features that each of this many examples may have, which bounds a probe's time and memory."""
    return int(np.clip(_MAX_VALUES // count, _MIN_WIDTH, _MAX_WIDTH))


def normalized(features: np.ndarray) -> np.ndarray:
    """Centres (examples, features), and scales each example to unit length."""
    centred = features - features.mean(axis=0)
    centred /= np.maximum(_TINY, np.linalg.norm(centred, axis=1, keepdims=True))
    return centred


def token_features(examples: Examples) -> np.ndarray:
    """Returns each example's TF-IDF vector: (examples, at most `feature_width`).

    The commonest tokens have a column each. Rarer ones share those, with a random sign, as in feature hashing.
    """
    from scipy.sparse import csr_array  # Slow to import.

    example_of_token = np.repeat(np.arange(len(examples)), examples.lengths.sum(axis=1))
    counts = csr_array((np.ones(len(examples.tokens), np.float32), (example_of_token, examples.tokens)))
    counts.data = 1 + np.log(counts.data)
    example_counts = np.bincount(counts.indices)
    commonest_first = np.argsort(-example_counts, kind="stable")
    # A token that only one example has says nothing of any other.
    kept = commonest_first[: max(1, np.count_nonzero(example_counts > 1))]

    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(kept))
    weights = signs * np.log(len(examples) / example_counts[kept])
    width = min(len(kept), feature_width(len(examples)))
    columns = np.arange(len(kept)) % width
    projection = csr_array((weights.astype(np.float32), (kept, columns)), (len(example_counts), width))
    return np.asarray((counts @ projection).toarray())


def discriminant_scores(features: np.ndarray, truth: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Returns each class's log-likelihood, up to a constant, by linear discriminant analysis: (examples, labels).

    `truth` is bool (examples, labels), with one label for each. Examples with the same unit are held out together.
    """
    scores = np.zeros(truth.shape)
    for fold in _folds(features, truth, units):
        class_counts = fold.target_sum[:, None]
        between_classes = fold.cross_sum.T @ (fold.cross_sum / np.maximum(1, class_counts))
        covariance = (fold.gram - between_classes) / fold.count
        # One more example at the overall mean, which is 0, steadies the mean of a rare class.
        means = fold.cross_sum / (class_counts + 1)
        directions = np.linalg.solve(_shrunk(covariance), means.T)
        offsets = (means * directions.T).sum(axis=1) / 2
        scores[fold.is_held_out] = features[fold.is_held_out] @ directions - offsets
    return scores


def ridge_predictions(features: np.ndarray, targets: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Returns how far ridge regression puts each of (examples, outputs) from its mean. `units` is as above."""
    predictions = np.zeros(targets.shape)
    for fold in _folds(features, targets, units):
        mean = fold.feature_sum / fold.count
        covariance = fold.gram / fold.count - np.outer(mean, mean)
        cross_covariance = (fold.cross_sum - np.outer(fold.target_sum, mean)) / fold.count
        weights = np.linalg.solve(_shrunk(covariance), cross_covariance.T)
        predictions[fold.is_held_out] = (features[fold.is_held_out] - mean) @ weights
    return predictions


def _folds(features: np.ndarray, targets: np.ndarray, units: np.ndarray) -> Iterator[_Fold]:
    """Yields the folds. Examples that are all one unit have none, and so keep predictions of 0."""
    distinct_units, unit_of_example = np.unique(units, return_inverse=True)
    if len(distinct_units) < 2:
        return
    fold_of_example = (np.random.default_rng(0).permutation(len(distinct_units)) % _FOLDS)[unit_of_example]

    def sums_over(mask: np.ndarray) -> list[np.ndarray]:
        inputs = features[mask].astype(np.float64)
        outputs = targets[mask].astype(np.float64)
        return [inputs.T @ inputs, inputs.sum(axis=0), outputs.sum(axis=0), outputs.T @ inputs]

    masks = [fold_of_example == fold for fold in np.unique(fold_of_example)]
    sums_by_fold = [sums_over(mask) for mask in masks]
    totals = [sum(parts) for parts in zip(*sums_by_fold)]
    for mask, sums in zip(masks, sums_by_fold):
        other_sums = [total - part for total, part in zip(totals, sums)]
        yield _Fold(mask, int(np.count_nonzero(~mask)), *other_sums)


def _shrunk(covariance: np.ndarray) -> np.ndarray:
    width = len(covariance)
    # Unit-length features have a variance of up to 1 / width. The floor is for classes that have no spread at all.
    mean_variance = max(np.trace(covariance), 1e-3) / width
    return (1 - _SHRINKAGE) * covariance + _SHRINKAGE * mean_variance * np.eye(width)
