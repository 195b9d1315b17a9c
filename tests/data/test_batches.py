"""Seeded properties of order, splitting, sharing and the layouts of attention."""

from itertools import combinations, pairwise

import numpy as np
import pytest

from macft.adapters.adapter import dropout_feature_keys, dropout_threshold
from macft.data.batching.batches import Batcher, cheapest_cuts
from macft.data.batching.hashing import prefix_hashes
from macft.data.batching.order import DataOrder
from macft.data.batching.padding import COARSE, FINE, USUAL, round_up
from macft.data.batching.ranks import assign_to_ranks
from macft.data.examples import ExampleBuilder, Examples, Tokens
from macft.models.spec import read_spec


def branching_examples(seed):
    """From a vocabulary of three, so that rows share prefixes of every length."""
    random = np.random.default_rng(seed)
    builder = ExampleBuilder()
    trunk = random.integers(0, 3, random.choice([0, 100])).tolist()
    for row in range(random.integers(1, 14)):
        ids = trunk + random.integers(0, 3, random.integers(2, random.choice([6, 200]))).tolist()
        builder.add(row, Tokens(ids, bytearray(b"\0" + b"\1" * (len(ids) - 1))))
    return builder.build()


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("rounding", [FINE, USUAL, COARSE], ids=["fine", "usual", "coarse"])
def test_each_token_attends_to_its_own_prefix_and_nothing_else(rounding, seed, llama):
    examples = branching_examples(seed)
    spec = read_spec(llama)
    blocks, varlen = (
        Batcher(spec, 1, varlen, rounding=rounding).arrange(examples, range(len(examples))) for varlen in (False, True)
    )
    tree = blocks.prefix_tree
    prefixes = {tuple(sequence.tokens[: n + 1]) for sequence in tree.sequences for n in range(len(sequence.tokens))}
    assert tree.token_count == len(prefixes) or not any(tree.shared_lengths)
    expected = {int(place): row[: n + 1].tolist() for row in tree.flat_indices for n, place in enumerate(row)}
    tokens = tree.flatten([sequence.tokens for sequence in tree.sequences], blocks.size)
    assert all((tokens[places] == sequence.tokens).all() for places, sequence in zip(tree.flat_indices, tree.sequences))

    slots = [
        keys[: n + 1].tolist()
        for b in blocks.layout.groups
        for keys in b.keys
        for n in range(len(keys) - b.queries.shape[1], len(keys))
    ]
    assert {place: slots[blocks.layout.token_slots[place]] for place in expected} == expected

    layout = varlen.layout
    seen = {}
    keys = np.arange(varlen.size) if layout.keys is None else layout.keys
    for first, last, start, end in zip(
        layout.cu_seqlens_q, layout.cu_seqlens_q[1:], layout.cu_seqlens_k, layout.cu_seqlens_k[1:]
    ):
        seen |= {place: keys[start : end - (last - place) + 1].tolist() for place in range(first, last)}
        assert end - start <= layout.max_seqlen
    assert len(seen) == varlen.size
    assert {place: seen[place] for place in expected} == expected


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("min_prefix_saving", [0.02, 0.5])
def test_a_split_keeps_every_example_and_respects_the_cap(min_prefix_saving, seed, llama):
    examples = branching_examples(seed)
    cap = 40 * (seed + 1)
    batcher = Batcher(read_spec(llama), 1, min_prefix_saving=min_prefix_saving)
    parts = batcher.split(examples, range(len(examples)), cap)
    assert sorted(index for part in parts for index in part) == list(range(len(examples)))
    assert all(len(part) == 1 or batcher.arrange(examples, part).prefix_tree.token_count <= cap for part in parts)


@pytest.mark.parametrize("seed", range(20))
def test_no_other_cuts_are_cheaper(seed):
    random = np.random.default_rng(seed)
    costs = random.integers(1, 50, count := int(random.integers(1, 9)))
    reach = np.minimum(count, np.arange(count) + random.integers(1, 4, count))
    every = ([0, *cuts, count] for size in range(count) for cuts in combinations(range(1, count), size))
    allowed = [edges for edges in every if all(stop <= reach[start] for start, stop in pairwise(edges))]
    edges = [0, *(span.stop for span in cheapest_cuts(costs, reach.__getitem__))]
    assert edges in allowed
    assert costs[edges[:-1]].sum() == min(costs[other_edges[:-1]].sum() for other_edges in allowed)


def test_rows_with_one_prompt_stay_together_where_they_fit(llama):
    builder = ExampleBuilder()
    for row in range(12):
        builder.add(row, Tokens([3 + row // 4] * 100 + [10 + row] * 21, bytearray(100) + b"\1" * 21))
    parts = Batcher(read_spec(llama), 1).split(builder.build(), range(12), 310)
    assert parts == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


@pytest.mark.parametrize("rounding", [FINE, COARSE])
@pytest.mark.parametrize("seed", range(10))
def test_the_last_block_finishes_each_loss_position_once(seed, rounding, llama):
    examples = branching_examples(seed)
    batcher = Batcher(read_spec(llama), 1, rounding=rounding)
    examples.loss_mask[:] &= np.random.default_rng(seed).random(len(examples.loss_mask)) < 0.02 * seed
    examples.loss_mask[[examples.spans(index)[0].stop - 1 for index in range(len(examples))]] = True
    needed = batcher.last_layer_positions(arranged := batcher.arrange(examples, range(len(examples)))).tolist()
    assert set(arranged.loss_positions.tolist()) <= set(needed)
    assert len(set(needed)) == len(needed) < arranged.size


@pytest.mark.parametrize(("count", "batch_size", "ranks"), [(1, 8, 2), (10, 3, 2), (64, 8, 3), (17, 16, 4)])
def test_each_epoch_uses_every_example_once_over_all_ranks(count, batch_size, ranks):
    order = DataOrder(count, batch_size, seed=count)
    builder = ExampleBuilder()
    for row in range(count):
        builder.add(row, Tokens([row] * (row + 1), bytearray(row + 1)))
    examples = builder.build()
    for epoch in range(3):
        steps = [order.step(epoch * order.steps_per_epoch + step + 1) for step in range(order.steps_per_epoch)]
        shares = [assign_to_ranks(examples, step, ranks, shares_prefixes=True) for step in steps]
        assert sorted(index for parts in shares for part in parts for index in part) == list(range(count))
        assert all(np.ptp([sum(part) + len(part) for part in parts]) <= count for parts in shares)


def test_sizes_are_few_and_waste_little():
    sizes = {count: round_up(count, 16, 16) for count in range(1, 4097)}
    assert len(set(sizes.values())) == 80
    assert all(0 <= size - count < max(16, count / 16) for count, size in sizes.items())


def test_dropout_masks_have_the_right_rate_and_no_pattern():
    tokens = np.full(2000, 7, np.int32)
    features = dropout_feature_keys("layer", 256)
    first, second = (prefix_hashes(tokens, seed)[:, None] * features < dropout_threshold(0.25) for seed in (1, 2))
    assert first.mean() == pytest.approx(0.25, abs=0.003)
    assert (first & second).mean() == pytest.approx(0.0625, abs=0.003)
    assert first.mean(axis=0).std() < 0.012
    assert first.mean(axis=1).std() < 0.035


def examples_with_images(*images):
    """Each row has two tokens of text, three placeholders for its image, and three more tokens. None is plain text."""
    builder = ExampleBuilder()
    for row, image in enumerate(images):
        ids = [1, 2, 9, 9, 9, 3, 4, 5]
        keys = None if image is None else [1, 2, image, image, image, 3, 4, 5]
        builder.add(row, Tokens(ids, bytearray(6) + b"\1\1", keys))
    return builder.build()


def test_the_same_placeholders_are_shared_only_under_the_same_keys(llama):
    batcher = Batcher(read_spec(llama), 1)
    cat, dog = 1 << 40, -(1 << 41)  # Their low 32 bits are the same.
    examples = examples_with_images(None, cat, dog, cat)
    arrangement = batcher.arrange(examples, range(4))
    text, first_cat, first_dog, second_cat = arrangement.prefix_tree.flat_indices
    assert first_cat.tolist() == second_cat.tolist()
    assert set(first_cat) & set(first_dog) == set(first_cat) & set(text) == set(text[:2])
    assert [1, 3] in batcher.split(examples, range(4), max_tokens=7)

    def dropout_hashes(examples, arrangement):
        return batcher.fill(arrangement, lambda ids: (ids, [], ids), None, dropout_seed=1).dropout_keys

    hashes = dropout_hashes(examples, arrangement)
    assert (hashes[first_cat[2:]] != hashes[first_dog[2:]]).all()
    plain = examples_with_images(None)
    assert plain.prefix_keys is None
    assert hashes[text].tolist() == dropout_hashes(plain, batcher.arrange(plain, [0]))[:7].tolist()


def test_prefix_keys_stay_with_their_examples(tmp_path):
    examples = examples_with_images(None, 100, 200)
    examples.take(np.array([False, True, True])).save(tmp_path / "examples.safetensors")
    loaded = Examples.load(tmp_path / "examples.safetensors")
    assert loaded.fingerprint() == examples_with_images(100, 200).fingerprint()
    assert loaded.fingerprint() != examples_with_images(100, 300).fingerprint()
    assert len(set(examples.row_hashes())) == 3
    assert Tokens([1, 9, 9], bytearray(3), [1, 7, 8]).truncated(2) == Tokens([1, 9], bytearray(2), [1, 7])
    with pytest.raises(ValueError, match="3 tokens has 2 prefix keys"):
        ExampleBuilder().add(0, Tokens([1, 9, 9], bytearray(3), [1, 7]))
