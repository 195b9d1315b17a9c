"""Holding rows out for validation."""

import math
from typing import TYPE_CHECKING

import numpy as np

from macft.data.examples import Examples
from macft.errors import MacftError
from macft.notices import notice

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_USUAL_SHARE, _LARGEST_SHARE = 0.05, 0.2
_ROWS_FOR_A_VERDICT, _ROWS_FOR_A_LABEL = 100, 5
_MOST_BY_DEFAULT = 2000
_FEWEST_ROWS_TO_SPLIT, _FEWEST_INPUTS_TO_SPLIT = 10, 5


def hold_out(examples: Examples, share: float | None, seed: int) -> tuple[Examples, Examples | None]:
    """Keeps each of `examples.independent_units` on one side, and each label's share alike on both."""
    units, first_examples, unit_of_example = np.unique(
        examples.independent_units, return_index=True, return_inverse=True
    )
    rows_in_unit = np.bincount(unit_of_example[np.unique(examples.rows, return_index=True)[1]])
    if share is None and rows_in_unit.sum() < _FEWEST_ROWS_TO_SPLIT:
        notice(f"With fewer than {_FEWEST_ROWS_TO_SPLIT} rows, none is held out for validation.")
        return examples, None

    strata = np.zeros(len(units), int) if examples.labels is None else _rarest_label(examples.labels[first_examples])
    shuffled = np.random.default_rng([seed, 0]).permutation(len(units))
    shuffled = shuffled[np.argsort(strata[shuffled], kind="stable")]
    _, starts, sizes = np.unique(strata[shuffled], return_index=True, return_counts=True)
    spare = int((sizes - 1).sum())  # Every stratum keeps an input to train on.
    if share is None and (len(units) < _FEWEST_INPUTS_TO_SPLIT or not spare):
        notice(f"The rows have only {len(units):,} different inputs, so none is held out for validation.")
        return examples, None
    if not spare:
        raise MacftError("There are too few different rows to hold any out. Set data.valid=none, or name a file.")

    wanted = _default_size(len(units), len(sizes)) if share is None else round(share * len(units))
    count = min(max(1, wanted), spare)
    quotas = _quotas(sizes, count, covers_each=share is None)
    chosen = np.concatenate([shuffled[start : start + quota] for start, quota in zip(starts, quotas)])
    # An input with very many copies must not take them all out of training.
    most_rows = max(count, math.ceil(max(share or 0, _LARGEST_SHARE) * rows_in_unit.sum()))
    chosen = chosen[np.argsort(rows_in_unit[chosen], kind="stable")]
    fitting = np.count_nonzero(np.cumsum(rows_in_unit[chosen]) <= most_rows)
    is_held = np.isin(unit_of_example, chosen[: max(1, fitting)])
    return examples.take(~is_held), examples.take(is_held)


def share_of_format_1(examples: Examples) -> float | None:
    """The default of the runs that have no `split` in their run.json. They resume on the rows that they held out."""
    rows = len(np.unique(examples.rows))
    return min(_USUAL_SHARE, _MOST_BY_DEFAULT / rows) if rows >= _FEWEST_ROWS_TO_SPLIT else None


def _default_size(inputs: int, strata: int) -> int:
    needed = max(round(_USUAL_SHARE * inputs), _ROWS_FOR_A_VERDICT, _ROWS_FOR_A_LABEL * strata)
    return min(needed, _MOST_BY_DEFAULT, int(_LARGEST_SHARE * inputs))


def _quotas(sizes: np.ndarray, count: int, *, covers_each: bool) -> np.ndarray:
    """How many to take from each stratum: in proportion, and with `covers_each` at least one if there is room."""
    exact = sizes * count / sizes.sum()
    least = int(covers_each and np.count_nonzero(sizes > 1) <= count)
    quotas = np.minimum(np.maximum(exact.astype(int), least), sizes - 1)
    while quotas.sum() > count:
        quotas[np.argmax(np.where(quotas > 1, quotas / exact, 0))] -= 1
    while quotas.sum() < count:
        owed = np.argsort(quotas - exact, kind="stable")
        quotas[owed[quotas[owed] < sizes[owed] - 1][: count - quotas.sum()]] += 1
    return quotas


def _rarest_label(labels: "csr_array") -> np.ndarray:
    ranks = np.argsort(np.argsort(labels.sum(axis=0), kind="stable"))
    rarest, has_any = np.full(labels.shape[0], -1), np.diff(labels.indptr) > 0
    rarest[has_any] = np.minimum.reduceat(ranks[labels.indices], labels.indptr[:-1][has_any])
    return rarest
