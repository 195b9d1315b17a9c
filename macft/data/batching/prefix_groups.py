"""Finds the examples that gain from being in one step, such as the questions about one document.

A group's examples have a long prompt prefix in common. A step takes a group, or a bundle cut from a large one, and
computes that prefix once. The groups depend only on the examples' prefix keys and targets, and on the batch size.

A stored run resumes in the order that this rule gave it, so a change to the rule needs a migration.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from macft.data.batching.bundles import bundle_counts, bundle_size, places_within
from macft.data.batching.prefix_levels import PrefixLevel, prefix_levels
from macft.data.examples import Examples, token_hash

# A group's prefix has at least this many tokens, beyond any that is common, as a system prompt is.
_MIN_PREFIX_TOKENS = 48
# An example joins a group only if that saves this share of its tokens.
_MIN_SAVING_FOR_AN_EXAMPLE = 1 / 8
# Below this share of all tokens, the saving is not worth a departure from plain shuffling.
_MIN_SAVING_FOR_THE_DATA = 1 / 20


@dataclass(frozen=True)
class PrefixGroups:
    """A partition of the examples. One that shares no long prefix is a group by itself."""

    group_of_example: np.ndarray
    """(examples,): the groups are counted from 0, in the order of their first examples."""
    prefix_lengths: np.ndarray
    """(examples,): the tokens that each shares with the rest of its group, beyond any common prefix."""

    @property
    def sizes(self) -> np.ndarray:
        """(groups,): the number of examples in each."""
        return np.bincount(self.group_of_example)


class _ExampleFacts(NamedTuple):
    """Each field is (examples,)."""

    prompt_lengths: np.ndarray
    """The tokens before the first one in the loss mask."""
    copy_numbers: np.ndarray
    """How many earlier examples are the same as this one."""
    originals: np.ndarray
    """The first example that is the same as this one, which may be itself."""
    classes: np.ndarray
    """A number that is equal for examples with the same labels, or without labels the same answer."""


def find_prefix_groups(examples: Examples, batch_size: int) -> PrefixGroups | None:
    """Groups the examples by their prompts' prefixes. Returns None if plain shuffling would be about as fast.

    A prefix that is in the loss forms no group, since a step would learn the same tokens from each of its examples.
    For the same reason, the copies of an example go into different groups.
    """
    if bundle_size(batch_size) < 2 or len(examples) <= batch_size:
        return None
    facts = _facts_of(examples)
    distinct = np.flatnonzero(facts.copy_numbers == 0)
    choice = _choose_nodes(examples, distinct, facts.prompt_lengths, batch_size)

    # A copy has its original's node, and is grouped with the copies of the same number there.
    place_in_choice = np.searchsorted(distinct, facts.originals)
    groups = _number_pairs(choice.nodes[place_in_choice], facts.copy_numbers)
    groups = _break_up_groups_of_one_class(groups, facts.classes)
    group_sizes = np.bincount(groups)[groups]
    prefix_lengths = choice.prefix_lengths[place_in_choice]
    prefix_lengths[group_sizes == 1] = 0

    saved_tokens = _saving_per_example(prefix_lengths, group_sizes, batch_size).sum()
    common_tokens = choice.common_lengths[place_in_choice].sum()
    computed_tokens = len(examples.tokens) - common_tokens
    if saved_tokens < _MIN_SAVING_FOR_THE_DATA * computed_tokens:
        return None
    return PrefixGroups(groups, prefix_lengths)


class _NodeChoice:
    """For each example, the node of the prefix tree at which it saves the most, among the levels seen so far."""

    def __init__(self, token_counts: np.ndarray, batch_size: int) -> None:
        """Begins with a node of its own for each example. `token_counts` is (examples,), as are the attributes."""
        count = len(token_counts)
        self.nodes = np.arange(count)
        """A number that is equal for the examples that have chosen the same node."""
        self.common_lengths = np.zeros(count, np.int64)
        """The tokens in the example's common prefix, which a step shares without any grouping."""
        self.prefix_lengths = np.zeros(count, np.int64)
        """The tokens that lead from the common prefix to the node."""
        self._node_sizes = np.ones(count, np.int64)
        self._first_free_node = count
        self._token_counts = token_counts
        self._batch_size = batch_size
        self._min_common_size = _min_common_size(count, batch_size)

    def add_level(self, level: PrefixLevel) -> None:
        """Moves each example that gains from it down to its node at the next level."""
        members = level.members
        is_common = level.sizes >= self._min_common_size
        self.common_lengths[members[is_common]] = level.length
        lengths = level.length - self.common_lengths[members]
        savings = _saving_per_example(lengths, level.sizes, self._batch_size)
        moves = self._is_worthwhile(level, lengths, savings) & self._is_better(level, savings)

        movers = members[moves]
        self.nodes[movers] = self._first_free_node + level.nodes[moves]
        self.prefix_lengths[movers] = lengths[moves]
        self._node_sizes[movers] = level.sizes[moves]
        self._first_free_node += len(members)

    def _is_worthwhile(self, level: PrefixLevel, lengths: np.ndarray, savings: np.ndarray) -> np.ndarray:
        """Marks the level's members that would save enough there to form a group: (members,)."""
        members = level.members
        computed_tokens = self._token_counts[members] - self.common_lengths[members]
        saves_enough = savings >= _MIN_SAVING_FOR_AN_EXAMPLE * computed_tokens
        is_long = lengths >= _MIN_PREFIX_TOKENS
        is_shared = level.sizes > 1
        return saves_enough & is_long & is_shared

    def _is_better(self, level: PrefixLevel, savings: np.ndarray) -> np.ndarray:
        """Marks the level's members that are better off there than at the node that they have: (members,)."""
        sizes_so_far = self._node_sizes[level.members]
        lengths_so_far = self.prefix_lengths[level.members]
        savings_so_far = _saving_per_example(lengths_so_far, sizes_so_far, self._batch_size)
        has_no_group = savings_so_far == 0
        is_same_group = level.sizes == sizes_so_far
        # Questions that merely begin with the same words must not leave the others about their document.
        saves_much_more = savings >= savings_so_far + _MIN_PREFIX_TOKENS
        return has_no_group | is_same_group | saves_much_more


def _choose_nodes(examples: Examples, indices: np.ndarray, prompt_lengths: np.ndarray, batch_size: int) -> _NodeChoice:
    """Walks the prefix tree of these examples' prompts, and chooses a node for each of `indices`."""
    token_counts = examples.lengths[indices].sum(axis=1)
    starts = examples.offsets[indices * examples.width]
    choice = _NodeChoice(token_counts, batch_size)
    for level in prefix_levels(examples.keys, starts, prompt_lengths[indices]):
        choice.add_level(level)
    return choice


def _min_common_size(example_count: int, batch_size: int) -> int:
    """Returns how many examples must have a prefix for it to count as common.

    They are more than one step holds, and so many that plain shuffling brings over half a bundle of them into a step.
    A prefix that every example has is always common.
    """
    half_a_bundle_in_each_step = example_count * bundle_size(batch_size) // (2 * batch_size)
    size = max(batch_size, half_a_bundle_in_each_step) + 1
    return min(size, example_count)


def _saving_per_example(prefix_lengths: np.ndarray, group_sizes: np.ndarray, batch_size: int) -> np.ndarray:
    """Returns the mean tokens that a group's examples save, if each of its bundles computes the prefix once."""
    examples_spared = group_sizes - bundle_counts(group_sizes, batch_size)
    return prefix_lengths * examples_spared // group_sizes


def _break_up_groups_of_one_class(groups: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Leaves each example alone if its group's prefix all but decides the target. Each array is (examples,).

    Such a group would fill steps with one class. In it, the share of pairs with the same class is over half way from
    that among all examples to 1.
    """
    class_sizes = np.bincount(classes)
    agreement_by_chance = int(np.square(class_sizes).sum()) / len(classes) ** 2
    max_agreement = (1 + agreement_by_chance) / 2

    # A cell holds one group's examples of one class.
    cells = _number_pairs(groups, classes)
    others_in_cell = np.bincount(cells)[cells] - 1
    agreeing_pairs = np.bincount(groups, weights=others_in_cell)
    group_sizes = np.bincount(groups)
    all_pairs = group_sizes * (group_sizes - 1)
    is_one_class = agreeing_pairs > all_pairs * max_agreement

    subgroups = np.where(is_one_class[groups], np.arange(len(groups)), 0)
    return _number_pairs(groups, subgroups)


def _facts_of(examples: Examples) -> _ExampleFacts:
    count = len(examples)
    keys = examples.keys
    edges = examples.offsets[:: examples.width]
    prompt_lengths = np.empty(count, np.int64)
    example_hashes = np.empty(count, np.uint64)
    target_hashes = np.empty(count, np.uint64)
    for index in range(count):
        span = slice(edges[index], edges[index + 1])
        example_keys = keys[span]
        prompt_length = examples.loss_mask[span].argmax()
        target = example_keys[prompt_length:]
        if examples.labels is not None:
            target = _labels_of(examples, index)
        prompt_lengths[index] = prompt_length
        example_hashes[index] = token_hash(example_keys)
        target_hashes[index] = token_hash(target)

    _, first_copies, distinct_of_example = np.unique(example_hashes, return_index=True, return_inverse=True)
    _, classes = np.unique(target_hashes, return_inverse=True)
    return _ExampleFacts(
        prompt_lengths=prompt_lengths,
        copy_numbers=places_within(distinct_of_example),
        originals=first_copies[distinct_of_example],
        classes=classes,
    )


def _labels_of(examples: Examples, index: int) -> np.ndarray:
    """Returns the numbers of an example's labels, sorted. Indexing the sparse matrix would be far slower."""
    labels = examples.labels
    assert labels is not None
    start, stop = labels.indptr[index : index + 2]
    return np.sort(labels.indices[start:stop])


def _number_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Numbers the distinct pairs of two (items,) arrays of counts from 0, in the order in which they first occur."""
    pairs = first * (second.max() + 1) + second
    _, first_places, pair_of_item = np.unique(pairs, return_index=True, return_inverse=True)
    by_first_place = np.argsort(first_places)
    number_of_pair = np.argsort(by_first_place)
    return number_of_pair[pair_of_item]
