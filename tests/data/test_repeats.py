"""The order of a mix whose sources are repeated."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from macft.data.batching.order import DataOrder, order_of
from macft.data.batching.prefix_groups import PrefixGroups
from macft.data.examples import Examples
from macft.errors import MacftError
from macft.planning.workload import heaviest_steps


def mix_of(sizes, repeats, lengths=2):
    """Returns examples of sources with these sizes and repeats."""
    count = sum(sizes)
    offsets = np.append(0, np.cumsum(np.broadcast_to(lengths, count)))
    tokens = np.zeros(offsets[-1], np.int32)
    sources = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    examples = Examples(tokens, np.ones(len(tokens), bool), offsets, np.arange(count))
    return replace(examples, sources=sources, repeats=np.array(repeats, float)[sources])


def groups_of(count, size):
    return PrefixGroups(np.arange(count) // size, np.full(count, 100))


def steps_of(order, epoch):
    first_step = epoch * order.steps_per_epoch + 1
    return [order.step(step) for step in range(first_step, first_step + order.steps_per_epoch)]


@pytest.mark.parametrize("group_size", [None, 1, 5])
def test_each_source_has_its_repeat_in_every_epoch_and_fractions_take_turns(group_size):
    examples = mix_of([40, 11, 100, 9, 100], [1, 3, 0.2, 2.5, 0.07])
    groups = groups_of(len(examples), group_size) if group_size else None
    order = order_of(examples, 8, seed=3, groups=groups)
    totals = np.zeros(len(examples), int)
    for epoch in range(15):
        indices = np.concatenate(steps_of(order, epoch))
        assert np.bincount(examples.sources[indices]).tolist() == [40, 33, 20, 23, 7]
        totals += np.bincount(indices, minlength=len(examples))
        assert all(np.ptp(totals[examples.sources == source]) <= 1 for source in range(5))
        if epoch == 4:
            assert (totals[examples.sources == 2] == 1).all()
    assert order.epochs_to_reach_all == 15 and totals.min() == 1
    # A resumed run asks for a late step first.
    assert order_of(examples, 8, seed=3, groups=groups).step(100) == order.step(100)


@pytest.mark.parametrize("group_size", [None, 1, 4])
@pytest.mark.parametrize(("sizes", "repeats"), [([200, 20], [1, 5]), ([50], [3]), ([300, 3], [1, 20]), ([12], [4])])
def test_an_example_and_its_copies_are_in_different_steps(sizes, repeats, group_size):
    examples = mix_of(sizes, repeats)
    groups = groups_of(len(examples), group_size) if group_size else None
    order = order_of(examples, 8, seed=0, groups=groups)
    steps = [step for epoch in range(10) for step in steps_of(order, epoch)]
    crowded_count = sum(len(set(step)) < len(step) for step in steps)
    # Bundles fill steps greedily, which may leave an epoch's last step no choice.
    assert crowded_count <= (10 if group_size else 0)


def test_every_step_has_each_sources_share_and_a_second_pass_has_other_neighbours():
    examples = mix_of([600, 100], [1, 2])
    steps = steps_of(order_of(examples, 8, seed=0), 0)
    assert {np.count_nonzero(examples.sources[step]) for step in steps} <= {1, 2, 3}
    repeated = [index for step in steps for index in step if index >= 600]
    assert sorted(repeated[:100]) == sorted(repeated[100:]) and repeated[:100] != repeated[100:]


def test_a_fraction_takes_whole_groups_so_that_they_still_share_their_prefix():
    examples = mix_of([400], [0.25])
    order = order_of(examples, 8, seed=0, groups=groups_of(400, 4))
    for epoch in range(4):
        assert set(Counter(order.epoch(epoch) // 4).values()) == {4}
        assert order.saved_tokens(epoch).sum() == 75 * 100


@pytest.mark.parametrize("by_row", [False, True])
def test_the_examples_that_a_run_reaches_are_those_of_its_steps(by_row):
    examples = mix_of([30, 60], [2, 0.1])
    if by_row:
        examples = replace(examples, rows=np.arange(90) // 3)
    order = order_of(examples, 4, seed=1, by_row=by_row)
    first_step_by_example = {}
    for step in range(1, 12 * order.steps_per_epoch):
        indices = order.step(step)
        assert not by_row or len(indices) % 3 == 0
        for index in indices:
            first_step_by_example.setdefault(index, step)
        if step % 7 == 1:
            reached = order.reached(step)
            assert list(zip(reached.indices, reached.steps)) == list(first_step_by_example.items())
    assert len(first_step_by_example) == 90
    assert order.mean_counts.tolist() == [2] * 30 + [0.1] * 60


def test_the_plan_finds_a_long_example_whose_turn_comes_late():
    examples = mix_of([8, 100], [1, 0.01])
    order = order_of(examples, 4, seed=0)
    last_to_come = int(order.reached(100 * order.steps_per_epoch).indices[-1])
    examples = mix_of([8, 100], [1, 0.01], lengths=np.where(np.arange(108) == last_to_come, 500, 2))
    assert any(last_to_come in step for step in heaviest_steps(examples, order, 100 * order.steps_per_epoch))
    assert not any(last_to_come in step for step in heaviest_steps(examples, order, 50 * order.steps_per_epoch))


def test_sources_with_no_repeat_are_shuffled_as_one_file_is():
    examples = replace(mix_of([30, 20], [1, 1]), repeats=None, sources=None)
    assert order_of(examples, 8, seed=5).epoch(2).tolist() == DataOrder(50, 8, seed=5).epoch(2).tolist()


def test_an_epoch_too_large_to_shuffle_is_refused():
    with pytest.raises(MacftError, match=r"30,000,000 examples in an epoch.*train\.epochs"):
        order_of(mix_of([3000], [10_000]), 8, seed=0)
