"""Decides how often each example of a mix occurs in an epoch, and spreads its copies over the epoch.

A stored run resumes in the order that these rules gave it, so a change to them needs a migration.
"""

import math
from functools import cached_property

import numpy as np

from macft.data.batching.bundles import copies_of, places_within
from macft.errors import MacftError

# An epoch's order is held in memory, at some tens of bytes for each place in it.
_MAX_EPOCH_SIZE = 20_000_000
# The passes over a source are shuffled anew only if each lasts this many steps, so that copies stay two steps apart.
_MIN_STEPS_IN_A_RESHUFFLED_PASS = 4


class Repeats:
    """The number of times that each item occurs in each epoch. An item is an example, or a whole row.

    Every epoch has the same size. The fraction in a source's repeat goes to each of its items in turn, so that no two
    of them have ever occurred more than once apart.
    """

    def __init__(
        self, repeats: np.ndarray, sources: np.ndarray, seed: int, group_of_item: np.ndarray | None = None
    ) -> None:
        """Each array is (items,). The items of a group have their turn together, since they share a prefix."""
        _, first_items, self._sources = np.unique(sources, return_index=True, return_inverse=True)
        self._seed = seed
        self._group_of_item = group_of_item
        self._sizes = np.bincount(self._sources)
        # Rounding up lets five epochs at 0.2 reach every item. In floating point, 0.07 * 100 is a little over 7.
        self._totals = np.ceil(self._sizes * repeats[first_items] * (1 - 1e-12)).astype(np.int64)
        self.epoch_size = int(self._totals.sum())
        if self.epoch_size > max(_MAX_EPOCH_SIZE, len(sources)):
            raise MacftError(
                f"With its repeats, data.train has {self.epoch_size:,} examples in an epoch, and the limit is "
                f"{_MAX_EPOCH_SIZE:,}. Divide all the repeats by one number, and multiply train.epochs by it."
            )

    @property
    def epochs_to_reach_all(self) -> int:
        return math.ceil((self._sizes / self._totals).max())

    @property
    def mean_counts(self) -> np.ndarray:
        """(items,): how often each occurs in an epoch, on average."""
        return (self._totals / self._sizes)[self._sources]

    def counts(self, epoch: int) -> np.ndarray:
        """Returns how often each item occurs in this epoch: (items,)."""
        whole_counts, extras = np.divmod(self._totals, self._sizes)
        first_in_turn = epoch * extras % self._sizes
        places_after_first = (self._places_in_turn - first_in_turn[self._sources]) % self._sizes[self._sources]
        has_turn = places_after_first < extras[self._sources]
        return whole_counts[self._sources] + has_turn

    def shuffled(self, epoch: int, batch_size: int, generator: np.random.Generator) -> np.ndarray:
        """Returns the epoch's items in an order in which each source, and each item's copies, are evenly spread.

        The items of a source that occur k times are gone through in k passes, each of which takes 1/k of the epoch.
        """
        all_counts = self.counts(epoch)
        items = generator.permutation(np.flatnonzero(all_counts))
        counts = all_counts[items]
        # A source's items have at most two different counts, of which one is odd.
        strata = 2 * self._sources[items] + counts % 2
        stratum_sizes = np.bincount(strata)[strata]
        ranks = places_within(strata)
        phases = generator.random(len(items))

        owners, passes = copies_of(counts)
        # An item stays in its half of each pass. Otherwise it could end one pass, and begin the next.
        is_in_late_half = 2 * ranks >= stratum_sizes
        reshuffled_keys = is_in_late_half[owners] + generator.random(len(owners))
        has_long_passes = self.epoch_size >= _MIN_STEPS_IN_A_RESHUFFLED_PASS * batch_size * counts
        by_key = np.argsort(np.where(has_long_passes[owners], reshuffled_keys, ranks[owners]), kind="stable")
        owners = owners[by_key]
        passes = passes[by_key]

        ranks_in_pass = places_within(strata[owners] * counts.max() + passes)
        share_of_pass = (ranks_in_pass + phases[owners]) / stratum_sizes[owners]
        share_of_epoch = (passes + share_of_pass) / counts[owners]
        return items[owners[np.argsort(share_of_epoch, kind="stable")]]

    @cached_property
    def _places_in_turn(self) -> np.ndarray:
        """(items,): each one's place in a shuffle of its source that is the same in every epoch."""
        generator = np.random.default_rng([self._seed, 2])
        shuffled = generator.permutation(len(self._sources))
        if self._group_of_item is not None:
            rank_of_group = generator.permutation(self._group_of_item.max() + 1)
            shuffled = shuffled[np.argsort(rank_of_group[self._group_of_item[shuffled]], kind="stable")]
        places = np.empty(len(shuffled), np.int64)
        places[shuffled] = places_within(self._sources[shuffled])
        return places
