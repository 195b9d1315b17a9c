"""Holds out validation rows by a stratified group split.

Rows with the same input form a group, which stays on one side. Groups with the same label form a stratum, and each
stratum gives the same share of its groups.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from macft.data.examples import Examples
from macft.errors import MacftError
from macft.notices import notice

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# `data.valid: auto` holds out the usual share, or more where that is too few to tell a gain from noise, or too few
# for each label. The two maximums come before all of those.
_USUAL_SHARE = 0.05
_GROUPS_FOR_A_VERDICT = 100
_GROUPS_PER_LABEL = 5
_MAX_SHARE = 0.2
_MAX_GROUPS = 2000

# With less data than this, `data.valid: auto` holds nothing out.
_MIN_ROWS_TO_SPLIT = 10
_MIN_GROUPS_TO_SPLIT = 5


def hold_out(examples: Examples, share: float | None, seed: int) -> tuple[Examples, Examples | None]:
    """Splits examples into training and validation ones. The groups are `examples.independent_units`.

    With None for `share`, it chooses the size, and holds nothing out of very little data.
    """
    _, first_example_of_group, group_of_example = np.unique(
        examples.independent_units, return_index=True, return_inverse=True
    )
    group_count = len(first_example_of_group)
    _, first_example_of_row = np.unique(examples.rows, return_index=True)
    row_count = len(first_example_of_row)
    if share is None and row_count < _MIN_ROWS_TO_SPLIT:
        notice(f"With fewer than {_MIN_ROWS_TO_SPLIT} rows, none is held out for validation.")
        return examples, None

    if examples.labels is None:
        stratum_of_group = np.zeros(group_count, int)
    else:
        stratum_of_group = _rarest_label(examples.labels[first_example_of_group])
    strata = _shuffled_strata(stratum_of_group, seed)
    spare_groups = group_count - len(strata)  # Every stratum keeps one group to train on.
    if share is None and (group_count < _MIN_GROUPS_TO_SPLIT or spare_groups == 0):
        notice(f"The rows have only {group_count:,} different inputs, so none is held out for validation.")
        return examples, None
    if spare_groups == 0:
        raise MacftError("There are too few different rows to hold any out. Set data.valid=none, or name a file.")

    if share is None:
        wanted_groups = _default_size(group_count, len(strata))
        max_share = _MAX_SHARE
    else:
        wanted_groups = round(share * group_count)
        max_share = max(share, _MAX_SHARE)
    held_out_count = min(max(1, wanted_groups), spare_groups)
    stratum_sizes = np.array([len(stratum) for stratum in strata])
    quotas = _quotas(stratum_sizes, held_out_count, covers_each=share is None)
    held_out_groups = np.concatenate([stratum[:quota] for stratum, quota in zip(strata, quotas)])

    # An input with very many copies must not take them all out of training.
    rows_per_group = np.bincount(group_of_example[first_example_of_row])
    max_rows = max(held_out_count, math.ceil(max_share * row_count))
    held_out_groups = _smallest_groups_within(held_out_groups, rows_per_group, max_rows)

    is_held_out = np.isin(group_of_example, held_out_groups)
    return examples.take(~is_held_out), examples.take(is_held_out)


def _rarest_label(labels: "csr_array") -> np.ndarray:
    """Returns the rank by frequency of each row's rarest label, from 0, or -1 where it has none: (rows,)."""
    rarest_first = np.argsort(labels.sum(axis=0), kind="stable")
    rank_of_label = np.argsort(rarest_first)
    row_starts = labels.indptr[:-1]
    has_label = np.diff(labels.indptr) > 0
    ranks = np.full(labels.shape[0], -1)
    ranks[has_label] = np.minimum.reduceat(rank_of_label[labels.indices], row_starts[has_label])
    return ranks


def _shuffled_strata(stratum_of_group: np.ndarray, seed: int) -> list[np.ndarray]:
    """Returns each stratum's groups, in an order that depends only on the seed."""
    groups = np.random.default_rng([seed, 0]).permutation(len(stratum_of_group))
    groups = groups[np.argsort(stratum_of_group[groups], kind="stable")]
    _, stratum_starts = np.unique(stratum_of_group[groups], return_index=True)
    return np.split(groups, stratum_starts[1:])


def _default_size(group_count: int, stratum_count: int) -> int:
    """Returns how many groups `data.valid: auto` holds out."""
    needed = max(round(_USUAL_SHARE * group_count), _GROUPS_FOR_A_VERDICT, _GROUPS_PER_LABEL * stratum_count)
    return min(needed, _MAX_GROUPS, int(_MAX_SHARE * group_count))


def _quotas(sizes: np.ndarray, total: int, *, covers_each: bool) -> np.ndarray:
    """Shares `total` among strata in proportion to their sizes, leaving each at least one group: (strata,).

    With `covers_each`, every stratum that can spare a group gives one, if `total` is large enough for that.
    """
    exact_quotas = sizes * total / sizes.sum()
    max_quotas = sizes - 1
    quotas = exact_quotas.astype(int)
    if covers_each and np.count_nonzero(max_quotas) <= total:
        quotas = np.maximum(quotas, 1)
    quotas = np.minimum(quotas, max_quotas)

    # Raising small quotas to 1 may have taken too many. Give them back where a quota is highest for its stratum.
    while quotas.sum() > total:
        relative_quotas = np.where(quotas > 1, quotas / exact_quotas, 0)
        quotas[np.argmax(relative_quotas)] -= 1
    # Rounding down may have taken too few. Take them from the strata with the largest remainders.
    while quotas.sum() < total:
        shortfall = total - quotas.sum()
        by_remainder = np.argsort(quotas - exact_quotas, kind="stable")
        has_spare = quotas[by_remainder] < max_quotas[by_remainder]
        quotas[by_remainder[has_spare][:shortfall]] += 1
    return quotas


def _smallest_groups_within(groups: np.ndarray, rows_per_group: np.ndarray, max_rows: int) -> np.ndarray:
    """Drops the largest of these groups until the rest have at most `max_rows` rows. At least one group stays."""
    smallest_first = groups[np.argsort(rows_per_group[groups], kind="stable")]
    total_rows = np.cumsum(rows_per_group[smallest_first])
    fitting_count = np.count_nonzero(total_rows <= max_rows)
    return smallest_first[: max(1, fitting_count)]
