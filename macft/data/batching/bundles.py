"""Cuts groups of examples into bundles, and fills an epoch's steps with those.

A stored run resumes in the order that this rule gave it, so a change to the rule needs a migration.
"""

from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

# A larger bundle would save little more, and leave a step with fewer different documents.
_MAX_BUNDLE_SIZE = 8
# How many of the waiting bundles are searched for one that fills a step exactly.
_LOOKAHEAD = 32


class _Bundle(NamedTuple):
    """Some examples of one group, which go into one step if it has room for them."""

    group: int
    indices: list[int]


def bundle_size(batch_size: int) -> int:
    """Returns the size of the bundles that a large group is cut into. No bundle fills a step by itself."""
    return min(batch_size // 2, _MAX_BUNDLE_SIZE)


def bundle_counts(group_sizes: np.ndarray, batch_size: int) -> np.ndarray:
    """Returns how many bundles each group gives. Its last bundle takes in a remainder of up to half a bundle."""
    size = bundle_size(batch_size)
    rounded_counts = (group_sizes + (size - 1) // 2) // size
    return np.maximum(1, rounded_counts)


def in_bundles(
    shuffled: np.ndarray,
    group_of_example: np.ndarray,
    occurrences: np.ndarray,
    batch_size: int,
    generator: np.random.Generator,
) -> np.ndarray:
    """Reorders shuffled examples so that each step is made of a few bundles. All the arrays are (examples,).

    Each example is in the result as often as `occurrences` says.
    """
    shuffled = shuffled[occurrences[shuffled] > 0]
    bundles = _shuffled_bundles(shuffled, group_of_example, occurrences, batch_size, generator)
    order = np.empty(occurrences.sum(), np.int64)
    waiting: list[_Bundle] = []
    groups_in_step: set[int] = set()
    filled = 0
    while filled < len(order):
        room = batch_size - filled % batch_size
        if room == batch_size:
            groups_in_step.clear()

        waiting += islice(bundles, _LOOKAHEAD - len(waiting))
        place = _next_bundle(waiting, room, groups_in_step)
        group, indices = waiting.pop(place)
        if len(indices) > room:
            # What the step has no room for waits again, as a smaller bundle.
            waiting.append(_Bundle(group, indices[room:]))
            indices = indices[:room]

        order[filled : filled + len(indices)] = indices
        filled += len(indices)
        groups_in_step.add(group)
    return order


def _shuffled_bundles(
    shuffled: np.ndarray,
    group_of_example: np.ndarray,
    occurrences: np.ndarray,
    batch_size: int,
    generator: np.random.Generator,
) -> Iterator[_Bundle]:
    """Cuts each group into bundles, and yields them in a random order in which a group's are evenly spaced."""
    groups = group_of_example[shuffled]
    group_sizes = np.bincount(groups)
    counts = bundle_counts(group_sizes, batch_size)[groups]
    bundle_numbers = places_within(groups) // bundle_size(batch_size)
    bundle_numbers = np.minimum(bundle_numbers, counts - 1)  # The remainder joins the last bundle.

    # A group's first bundle comes at a random point in its share of the epoch, and the others at equal intervals.
    phases = generator.random(len(group_sizes))
    share_of_pass = (bundle_numbers + phases[groups]) / counts
    # A bundle that is repeated comes at the same point of each of its passes.
    owners, passes = copies_of(occurrences[shuffled])
    indices = shuffled[owners]
    share_of_epoch = (passes + share_of_pass[owners]) / occurrences[indices]
    by_bundle = np.lexsort((group_of_example[indices], share_of_epoch))
    indices = indices[by_bundle]
    groups = group_of_example[indices]

    is_new_group = np.diff(groups, prepend=-1) != 0
    is_later = np.diff(share_of_epoch[by_bundle], prepend=-1) != 0
    starts = np.flatnonzero(is_new_group | is_later)
    edges = np.append(starts, len(indices))
    for start, stop in pairwise(edges):
        yield _Bundle(int(groups[start]), indices[start:stop].tolist())


def _next_bundle(waiting: list[_Bundle], room: int, groups_in_step: set[int]) -> int:
    """Returns the place of the first bundle that fills the step exactly, or else of the first one.

    A group that the step already has is passed over, unless no other is waiting.
    """
    for place, bundle in enumerate(waiting):
        if len(bundle.indices) == room and bundle.group not in groups_in_step:
            return place
    for place, bundle in enumerate(waiting):
        if bundle.group not in groups_in_step:
            return place
    return 0


def copies_of(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lists `counts: (items,)` copies of each item. Returns each copy's item, and its number among that item's."""
    owners = np.repeat(np.arange(len(counts)), counts)
    first_copies = np.cumsum(counts) - counts
    return owners, np.arange(len(owners)) - first_copies[owners]


def places_within(groups: np.ndarray) -> np.ndarray:
    """Returns, for each of `groups: (items,)`, how many earlier items are in the same group."""
    by_group = np.argsort(groups, kind="stable")
    sorted_groups = groups[by_group]
    group_starts = np.searchsorted(sorted_groups, sorted_groups)
    places = np.empty(len(groups), np.int64)
    places[by_group] = np.arange(len(groups)) - group_starts
    return places
