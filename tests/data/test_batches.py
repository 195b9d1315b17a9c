"""Seeded properties of order, splitting, sharing and the layouts of attention."""

from itertools import combinations, pairwise

import numpy as np
import pytest

from macft.adapters.adapter import dropout_keys, dropout_threshold
from macft.data.batching.batches import Batcher, _prefix_keys
from macft.data.batching.order import Order, cheapest_cuts, share_out
from macft.data.batching.packing import COARSE, FINE, USUAL, round_up
from macft.data.examples import ExampleBuilder, Tokens
from macft.models.architecture import read_architecture


def branching_examples(seed):
    """From a vocabulary of three, so that rows share prefixes of every length."""
    random, builder = np.random.default_rng(seed), ExampleBuilder()
    trunk = random.integers(0, 3, random.choice([0, 100])).tolist()
    for row in range(random.integers(1, 14)):
        ids = trunk + random.integers(0, 3, random.integers(2, random.choice([6, 200]))).tolist()
        builder.add(row, Tokens(ids, bytearray(b"\0" + b"\1" * (len(ids) - 1))))
    return builder.build()


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("rounding", [FINE, USUAL, COARSE], ids=["fine", "usual", "coarse"])
def test_each_token_attends_to_its_own_prefix_and_nothing_else(rounding, seed, llama):
    examples, architecture = branching_examples(seed), read_architecture(llama)
    blocks, varlen = (
        Batcher(architecture, 1, varlen, rounding=rounding).arrange(examples, range(len(examples)))
        for varlen in (False, True)
    )
    packed = blocks.packed
    prefixes = {tuple(sequence.tokens[: n + 1]) for sequence in packed.sequences for n in range(len(sequence.tokens))}
    assert packed.count == len(prefixes) or not any(packed.shared)
    expected = {int(place): row[: n + 1].tolist() for row in packed.places for n, place in enumerate(row)}
    tokens = packed.flatten([sequence.tokens for sequence in packed.sequences], blocks.size)
    assert all((tokens[places] == sequence.tokens).all() for places, sequence in zip(packed.places, packed.sequences))

    slots = [
        keys[: n + 1].tolist()
        for b in blocks.layout.groups
        for keys in b.keys
        for n in range(len(keys) - b.queries.shape[1], len(keys))
    ]
    assert {place: slots[blocks.layout.back[place]] for place in expected} == expected

    layout, seen = varlen.layout, {}
    keys = np.arange(varlen.size) if layout.keys is None else layout.keys
    for first, last, start, end in zip(
        layout.query_starts, layout.query_starts[1:], layout.key_starts, layout.key_starts[1:]
    ):
        seen |= {place: keys[start : end - (last - place) + 1].tolist() for place in range(first, last)}
        assert end - start <= layout.longest
    assert len(seen) == varlen.size and {place: seen[place] for place in expected} == expected


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("least_share", [0.02, 0.5])
def test_a_split_keeps_every_example_and_respects_the_cap(least_share, seed, llama):
    examples, cap = branching_examples(seed), 40 * (seed + 1)
    batcher = Batcher(read_architecture(llama), 1, least_share=least_share)
    parts = batcher.split(examples, range(len(examples)), cap)
    assert sorted(index for part in parts for index in part) == list(range(len(examples)))
    assert all(len(part) == 1 or batcher.arrange(examples, part).packed.count <= cap for part in parts)


@pytest.mark.parametrize("seed", range(20))
def test_no_other_cuts_are_cheaper(seed):
    random = np.random.default_rng(seed)
    costs = random.integers(1, 50, count := int(random.integers(1, 9)))
    reach = np.minimum(count, np.arange(count) + random.integers(1, 4, count))
    every = ([0, *cuts, count] for size in range(count) for cuts in combinations(range(1, count), size))
    allowed = [edges for edges in every if all(stop <= reach[start] for start, stop in pairwise(edges))]
    edges = [0, *(span.stop for span in cheapest_cuts(costs, reach.__getitem__))]
    assert edges in allowed and costs[edges[:-1]].sum() == min(costs[own[:-1]].sum() for own in allowed)


def test_rows_with_one_prompt_stay_together_where_they_fit(llama):
    builder = ExampleBuilder()
    for row in range(12):
        builder.add(row, Tokens([3 + row // 4] * 100 + [10 + row] * 21, bytearray(100) + b"\1" * 21))
    parts = Batcher(read_architecture(llama), 1).split(builder.build(), range(12), 310)
    assert parts == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


@pytest.mark.parametrize("rounding", [FINE, COARSE])
@pytest.mark.parametrize("seed", range(10))
def test_the_last_block_finishes_each_picked_token_once(seed, rounding, llama):
    examples, batcher = branching_examples(seed), Batcher(read_architecture(llama), 1, rounding=rounding)
    examples.loss_mask[:] &= np.random.default_rng(seed).random(len(examples.loss_mask)) < 0.02 * seed
    examples.loss_mask[[examples.spans(index)[0].stop - 1 for index in range(len(examples))]] = True
    needed = batcher.needed(arranged := batcher.arrange(examples, range(len(examples)))).tolist()
    assert set(arranged.loss_positions.tolist()) <= set(needed) and len(set(needed)) == len(needed) < arranged.size


@pytest.mark.parametrize(("count", "batch_size", "ranks"), [(1, 8, 2), (10, 3, 2), (64, 8, 3), (17, 16, 4)])
def test_each_epoch_uses_every_example_once_over_all_ranks(count, batch_size, ranks):
    order = Order(count, batch_size, seed=count)
    for epoch in range(3):
        steps = [order.step(epoch * order.steps_per_epoch + step + 1) for step in range(order.steps_per_epoch)]
        shares = [share_out(step, [index + 1 for index in step], ranks) for step in steps]
        assert sorted(index for parts in shares for part in parts for index in part) == list(range(count))
        assert all(np.ptp([sum(part) + len(part) for part in parts]) <= count for parts in shares)


def test_sizes_are_few_and_waste_little():
    sizes = {count: round_up(count, 16, 16) for count in range(1, 4097)}
    assert len(set(sizes.values())) == 80 and all(
        0 <= size - count < max(16, count / 16) for count, size in sizes.items()
    )


def test_dropout_masks_have_the_right_rate_and_no_pattern():
    tokens, features = np.full(2000, 7, np.int32), dropout_keys("layer", 256)
    first, second = (_prefix_keys(tokens, seed)[:, None] * features < dropout_threshold(0.25) for seed in (1, 2))
    assert first.mean() == pytest.approx(0.25, abs=0.003) and (first & second).mean() == pytest.approx(
        0.0625, abs=0.003
    )
    assert first.mean(axis=0).std() < 0.012 and first.mean(axis=1).std() < 0.035
