"""Finds the examples that gain from being in one step, such as the questions about one document.

A group's examples have a long prompt prefix in common. A step takes a group, or a bundle cut from a large one, and
computes that prefix once. The groups depend only on the examples' prefix keys and targets, and on the batch size.

A stored run resumes in the order that this rule gave it, so a change to the rule needs a migration.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from macft.data.batching.prefix_levels import prefix_levels
from macft.data.examples import Examples, token_hash

# A group's prefix has at least this many tokens, beyond any that is common, as a system prompt is.
_MIN_PREFIX_TOKENS = 48
# An example joins a group only if that saves this share of its tokens.
_MIN_SAVING_FOR_AN_EXAMPLE = 1 / 8
# Below this share of all tokens, the saving is not worth a departure from plain shuffling.
_MIN_SAVING_FOR_THE_DATA = 1 / 20
# A larger bundle would save little more, and leave a step with fewer different documents.
_MAX_BUNDLE_SIZE = 8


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


def bundle_size(batch_size: int) -> int:
    """Returns the size of the bundles that a large group is cut into. No bundle fills a step by itself."""
    return min(batch_size // 2, _MAX_BUNDLE_SIZE)


def bundle_counts(group_sizes: np.ndarray, batch_size: int) -> np.ndarray:
    """Returns how many bundles each group gives. Its last bundle takes in a remainder of up to half a bundle."""
    size = bundle_size(batch_size)
    return np.maximum(1, (group_sizes + (size - 1) // 2) // size)


def find_prefix_groups(examples: Examples, batch_size: int) -> PrefixGroups | None:
    """Groups the examples by their prompts' prefixes. Returns None if plain shuffling would be about as fast.

    A prefix that is in the loss forms no group, since a step would learn the same tokens from each of its examples.
    For the same reason, the copies of an example go into different groups.
    """
    if bundle_size(batch_size) < 2 or len(examples) <= batch_size:
        return None
    facts = _facts_of(examples)
    distinct = np.flatnonzero(facts.copy_numbers == 0)
    nodes, prefix_lengths, common_lengths = _choose_nodes(examples, distinct, facts.prompt_lengths, batch_size)

    original = np.searchsorted(distinct, facts.originals)
    groups = _number_pairs(nodes[original], facts.copy_numbers)
    stays_alone = _is_mostly_one_class(groups, facts.classes)[groups]
    groups = _number_pairs(groups, stays_alone * np.arange(len(examples)))
    sizes = np.bincount(groups)[groups]
    prefix_lengths = prefix_lengths[original] * (sizes > 1)

    saved_tokens = int(_saving_per_example(prefix_lengths, sizes, batch_size).sum())
    computed_tokens = len(examples.tokens) - int(common_lengths[original].sum())
    if saved_tokens < _MIN_SAVING_FOR_THE_DATA * computed_tokens:
        return None
    return PrefixGroups(groups, prefix_lengths)


def _choose_nodes(
    examples: Examples, indices: np.ndarray, prompt_lengths: np.ndarray, batch_size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Chooses, for each of these examples, the node on its path through the prefix tree at which it saves the most.

    Returns three (indices,) arrays: a number for that node, the tokens that lead to it from the example's common
    prefix, and the length of that common prefix.
    """
    count = len(indices)
    # A prefix is common if plain shuffling already brings over half a bundle of its examples into a step.
    min_common_size = max(batch_size, count * bundle_size(batch_size) // (2 * batch_size)) + 1
    min_common_size = min(min_common_size, count)
    token_counts = examples.lengths[indices].sum(axis=1)

    common_lengths = np.zeros(count, np.int64)
    nodes = np.arange(count)
    node_sizes = np.ones(count, np.int64)
    prefix_lengths = np.zeros(count, np.int64)
    first_free_node = count
    starts = examples.offsets[indices * examples.width]
    for level in prefix_levels(examples.keys, starts, prompt_lengths[indices]):
        members = level.members
        common_lengths[members[level.sizes >= min_common_size]] = level.length
        lengths = level.length - common_lengths[members]
        savings = _saving_per_example(lengths, level.sizes, batch_size)
        is_worthwhile = savings >= _MIN_SAVING_FOR_AN_EXAMPLE * (token_counts[members] - common_lengths[members])
        is_worthwhile &= (lengths >= _MIN_PREFIX_TOKENS) & (level.sizes > 1)

        # Questions that merely begin with the same words must not leave the others about their document.
        savings_so_far = _saving_per_example(prefix_lengths[members], node_sizes[members], batch_size)
        is_clearly_better = savings >= savings_so_far + _MIN_PREFIX_TOKENS
        is_same_group = level.sizes == node_sizes[members]
        moves = is_worthwhile & ((savings_so_far == 0) | is_same_group | is_clearly_better)

        movers = members[moves]
        nodes[movers] = first_free_node + level.nodes[moves]
        node_sizes[movers] = level.sizes[moves]
        prefix_lengths[movers] = lengths[moves]
        first_free_node += len(members)
    return nodes, prefix_lengths, common_lengths


def _saving_per_example(prefix_lengths: np.ndarray, group_sizes: np.ndarray, batch_size: int) -> np.ndarray:
    """Returns the mean tokens that a group's examples save, if each of its bundles computes the prefix once."""
    return prefix_lengths * (group_sizes - bundle_counts(group_sizes, batch_size)) // group_sizes


def _is_mostly_one_class(groups: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Marks the groups whose prefix all but decides the target, and would fill steps with one class: (groups,).

    In those, the share of pairs with the same class is over half way from that among all examples to 1.
    """
    class_sizes = np.bincount(classes)
    agreement_by_chance = int((class_sizes**2).sum()) / len(classes) ** 2
    cells = _number_pairs(groups, classes)
    agreeing_pairs = np.bincount(groups, np.bincount(cells)[cells] - 1)
    sizes = np.bincount(groups)
    return agreeing_pairs > sizes * (sizes - 1) * ((1 + agreement_by_chance) / 2)


def _facts_of(examples: Examples) -> _ExampleFacts:
    keys = examples.keys
    labels = examples.labels
    edges = examples.offsets[:: examples.width]
    prompt_lengths = np.empty(len(examples), np.int64)
    example_hashes = np.empty(len(examples), np.uint64)
    target_hashes = np.empty(len(examples), np.uint64)
    for index in range(len(examples)):
        span = slice(edges[index], edges[index + 1])
        prompt_length = examples.loss_mask[span].argmax()
        prompt_lengths[index] = prompt_length
        example_hashes[index] = token_hash(keys[span])
        if labels is None:
            target = keys[span][prompt_length:]
        else:
            target = np.sort(labels.indices[labels.indptr[index] : labels.indptr[index + 1]])
        target_hashes[index] = token_hash(target)

    _, first_copies, distinct_of_example = np.unique(example_hashes, return_index=True, return_inverse=True)
    _, classes = np.unique(target_hashes, return_inverse=True)
    return _ExampleFacts(prompt_lengths, places_within(distinct_of_example), first_copies[distinct_of_example], classes)


def places_within(groups: np.ndarray) -> np.ndarray:
    """Returns, for each of `groups: (items,)`, how many earlier items are in the same group."""
    by_group = np.argsort(groups, kind="stable")
    sorted_groups = groups[by_group]
    places = np.empty(len(groups), np.int64)
    places[by_group] = np.arange(len(groups)) - np.searchsorted(sorted_groups, sorted_groups)
    return places


def _number_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Numbers the distinct pairs of two (items,) arrays of counts from 0, in the order in which they first occur."""
    pairs = first * (second.max() + 1) + second
    _, first_places, pair_of_item = np.unique(pairs, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_places))[pair_of_item]
