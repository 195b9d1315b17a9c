"""How close predicted numbers are to the true ones: Spearman's and Pearson's correlation, RMSE and MAE."""

import math

import numpy as np

REGRESSION_METRICS = ("spearman", "pearson", "rmse", "mae")


def target_metrics(truth: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Returns the `REGRESSION_METRICS` of one target. Both arguments are (examples,), with at least one example."""
    errors = predicted - truth
    return {
        "spearman": _correlation(_ranks(truth), _ranks(predicted)),
        "pearson": _correlation(truth, predicted),
        "rmse": math.sqrt(np.mean(np.square(errors))),
        "mae": float(np.mean(np.abs(errors))),
    }


def metrics_by_target(truth: np.ndarray, predicted: np.ndarray) -> dict[int, dict[str, float]]:
    """Measures each column of (examples, targets) arrays where `truth` is not NaN. One that is all NaN is left out."""
    by_target = {}
    for target, is_known in enumerate(~np.isnan(truth.T)):
        if is_known.any():
            by_target[target] = target_metrics(truth[is_known, target], predicted[is_known, target])
    return by_target


def mean_metrics(truth: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Averages each metric over the targets. With no example, all are zero."""
    by_target = metrics_by_target(truth, predicted).values()
    target_count = max(1, len(by_target))
    return {name: sum(metrics[name] for metrics in by_target) / target_count for name in REGRESSION_METRICS}


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ranks (examples,) values. Equal ones share the mean of their ranks."""
    _, distinct_value, counts = np.unique(values, return_inverse=True, return_counts=True)
    mean_ranks = np.cumsum(counts) - (counts - 1) / 2
    return mean_ranks[distinct_value]


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Returns Pearson's correlation. It is 0 if either side is constant, since that predicts nothing."""
    if np.ptp(first) == 0 or np.ptp(second) == 0:
        return 0.0
    return float(np.corrcoef(first, second)[0, 1])
