"""Holds out validation rows by a stratified group split.

Rows with the same input form a group, which stays on one side. Groups with the same label form a stratum, and each
stratum gives the same share of its groups. In a mix, a source that this leaves with too few then gives more.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from macft.data.examples import Examples
from macft.data.mix import Mix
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

# Each source of a mix gives at least this many groups, or else half of the share that the whole could give.
_GROUPS_PER_SOURCE = 20


class _Groups(NamedTuple):
    """The examples' `independent_units`, numbered from 0."""

    of_example: np.ndarray
    """(examples,)"""
    row_counts: np.ndarray
    """(groups,)"""
    strata: np.ndarray
    """(groups,): a number that is equal for groups with the same rarest label."""


class _SourceGroups(NamedTuple):
    """The groups that one source of a mix has rows in."""

    groups: np.ndarray
    row_counts: np.ndarray
    """How many of its rows are in each of `groups`."""

    @property
    def is_large(self) -> bool:
        """Whether it has enough rows to hold some out."""
        return bool(self.row_counts.sum() >= _MIN_ROWS_TO_SPLIT)


def hold_out(examples: Examples, share: float | None, seed: int) -> tuple[Examples, Examples | None]:
    """Splits examples into training and validation ones. The groups are `examples.independent_units`.

    With None for `share`, it chooses the size, and holds nothing out of very little data.
    """
    groups = _groups_of(examples)
    return _split(examples, groups, _held_out_groups(groups, share, seed))


def hold_out_by_source(
    examples: Examples, mix: Mix, share: float | None, seed: int
) -> tuple[Examples, Examples | None]:
    """Does what `hold_out` does, and sees to it that each source that is large enough has validation rows.

    A very small source keeps all its rows. If some sources have a validation split, only the others give any.
    The sources' repeats play no part, so runs that differ in those alone are validated on the same rows.
    """
    if not mix.is_mixed:
        return hold_out(examples, share, seed)
    groups = _groups_of(examples)
    sources = _groups_by_source(examples, mix, groups)
    has_splits = any(source.valid_rows for source in mix.sources)
    drawn_from_all = np.empty(0, int)
    if not has_splits:
        drawn_from_all = _held_out_groups(groups, share, seed)
        if len(drawn_from_all) == 0:
            return examples, None
    is_kept = _groups_to_keep(sources, len(groups.strata))
    is_held_out = np.isin(np.arange(len(is_kept)), drawn_from_all) & ~is_kept

    # A group that two sources share is not drawn for either, since it would take rows from the other.
    is_shared = np.bincount(np.concatenate([source.groups for source in sources])) > 1
    givers = [source for source, mixed in zip(sources, mix.sources) if source.is_large and not mixed.valid_rows]
    for source in givers:
        members = source.groups
        if has_splits:
            wanted_count = _default_size(len(members), len(np.unique(groups.strata[members])))
        else:
            wanted_count = min(_GROUPS_PER_SOURCE, int((share or _MAX_SHARE) / 2 * len(members)))
        wanted_count = max(1, min(wanted_count, _MAX_GROUPS // len(givers)))
        missing_count = wanted_count - int(is_held_out[members].sum())
        if missing_count > 0 and len(members) >= _MIN_GROUPS_TO_SPLIT:
            candidates = members[~(is_shared[members] | is_kept[members] | is_held_out[members])]
            drawn = _draw(groups, candidates, missing_count, seed)
            max_rows = max(missing_count, math.ceil(_MAX_SHARE * source.row_counts.sum()))
            is_held_out[_smallest_groups_within(drawn, groups.row_counts, max_rows)] = True
    return _split(examples, groups, np.flatnonzero(is_held_out) if is_held_out.any() else drawn_from_all)


def _groups_by_source(examples: Examples, mix: Mix, groups: _Groups) -> list[_SourceGroups]:
    row_numbers, first_example_of_row = np.unique(examples.rows, return_index=True)
    source_and_group = np.column_stack([mix.source_of(row_numbers), groups.of_example[first_example_of_row]])
    pairs, row_counts = np.unique(source_and_group, axis=0, return_counts=True)
    starts = np.searchsorted(pairs[:, 0], np.arange(1, len(mix.sources)))
    return list(map(_SourceGroups, np.split(pairs[:, 1], starts), np.split(row_counts, starts)))


def _groups_to_keep(sources: list[_SourceGroups], group_count: int) -> np.ndarray:
    """Marks the groups that a source cannot spare: all of a small one's, and any that is most of one. (groups,)"""
    row_count = sum(source.row_counts.sum() for source in sources)
    rows_in_large_sources = sum(source.row_counts.sum() for source in sources if source.is_large)
    is_kept = np.zeros(group_count, bool)
    for source in sources:
        if source.is_large:
            is_kept[source.groups[2 * source.row_counts > source.row_counts.sum()]] = True
        elif 2 * rows_in_large_sources >= row_count:  # Where most rows are in small sources, those have to give some.
            is_kept[source.groups] = True
    return is_kept


def _groups_of(examples: Examples) -> _Groups:
    _, first_example_of_group, group_of_example = np.unique(
        examples.independent_units, return_index=True, return_inverse=True
    )
    _, first_example_of_row = np.unique(examples.rows, return_index=True)
    if examples.labels is None:
        strata = np.zeros(len(first_example_of_group), int)
    else:
        strata = _rarest_label(examples.labels[first_example_of_group])
    return _Groups(group_of_example, np.bincount(group_of_example[first_example_of_row]), strata)


def _split(examples: Examples, groups: _Groups, held_out_groups: np.ndarray) -> tuple[Examples, Examples | None]:
    if len(held_out_groups) == 0:
        return examples, None
    is_held_out = np.isin(groups.of_example, held_out_groups)
    return examples.take(~is_held_out), examples.take(is_held_out)


def _held_out_groups(groups: _Groups, share: float | None, seed: int) -> np.ndarray:
    """Returns the groups to hold out of all the data, which may be none if `share` is None."""
    group_count = len(groups.strata)
    row_count = int(groups.row_counts.sum())
    if share is None and row_count < _MIN_ROWS_TO_SPLIT:
        notice(f"With fewer than {_MIN_ROWS_TO_SPLIT} rows, none is held out for validation.")
        return np.empty(0, int)

    stratum_count = len(np.unique(groups.strata))
    spare_groups = group_count - stratum_count  # Every stratum keeps one group to train on.
    if share is None and (group_count < _MIN_GROUPS_TO_SPLIT or spare_groups == 0):
        notice(f"The rows have only {group_count:,} different inputs, so none is held out for validation.")
        return np.empty(0, int)
    if spare_groups == 0:
        raise MacftError("There are too few different rows to hold any out. Set data.valid=none, or name a file.")

    if share is None:
        wanted_groups = _default_size(group_count, stratum_count)
        max_share = _MAX_SHARE
    else:
        wanted_groups = round(share * group_count)
        max_share = max(share, _MAX_SHARE)
    held_out_groups = _draw(groups, np.arange(group_count), max(1, wanted_groups), seed, covers_each=share is None)

    # An input with very many copies must not take them all out of training.
    max_rows = max(len(held_out_groups), math.ceil(max_share * row_count))
    return _smallest_groups_within(held_out_groups, groups.row_counts, max_rows)


def _draw(groups: _Groups, candidates: np.ndarray, count: int, seed: int, *, covers_each: bool = False) -> np.ndarray:
    """Draws up to `count` of the candidate groups, from each stratum in proportion. Each stratum keeps one."""
    if len(candidates) == 0:
        return candidates
    strata = _shuffled_strata(groups.strata[candidates], seed)
    stratum_sizes = np.array([len(stratum) for stratum in strata])
    quotas = _quotas(stratum_sizes, min(count, len(candidates) - len(strata)), covers_each=covers_each)
    return candidates[np.concatenate([stratum[:quota] for stratum, quota in zip(strata, quotas)])]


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
