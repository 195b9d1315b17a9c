"""Examples with a long common prefix meet in a step, and other data keeps its plain shuffle."""

import time
import tracemalloc
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from macft.data.batching.batches import Batcher
from macft.data.batching.order import DataOrder
from macft.data.batching.padding import COARSE, FINE, USUAL
from macft.data.batching.prefix_groups import find_prefix_groups
from macft.data.batching.prefix_levels import sorted_by_prefix
from macft.data.batching.ranks import assign_to_ranks
from macft.data.examples import ExampleBuilder, Examples, Tokens, sparse_labels
from macft.models.spec import read_spec

SYSTEM_PROMPT = list(range(1000, 1203))


def text(name, length):
    """Returns tokens that those of no other name have."""
    return list(range(10_000 * (name + 1), 10_000 * (name + 1) + length))


def chats(prefixes, question=12, answers=None, loss_on_all=False):
    """Returns an example for each prefix, which goes on with a question and an answer of its own."""
    builder = ExampleBuilder()
    for row, prefix in enumerate(prefixes):
        ids = [*prefix, *[-1 - row] * question, 7, row if answers is None else answers[row]]
        prompt_length = 1 if loss_on_all else len(ids) - 2
        builder.add(row, Tokens(ids, bytearray(prompt_length) + b"\1" * (len(ids) - prompt_length)))
    return builder.build()


def about_documents(sizes, length=150, system_prompt=(), **options):
    """Returns questions about documents, in a shuffled order, and each one's document."""
    documents = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    prefixes = [[*system_prompt, *text(document, length + document % 16)] for document in documents]
    return chats(prefixes, **options), documents


def order_of(examples, batch_size=8, seed=0):
    return DataOrder(len(examples), batch_size, seed, find_prefix_groups(examples, batch_size))


def steps_of(order, epoch=0):
    return [order.step(epoch * order.steps_per_epoch + step + 1) for step in range(order.steps_per_epoch)]


def same_partition(first, second):
    return len(set(zip(first, second))) == len(set(first)) == len(set(second))


# The groups.


@pytest.mark.parametrize("system_prompt", [[], SYSTEM_PROMPT], ids=["alone", "after a system prompt"])
def test_the_questions_about_a_document_are_a_group(system_prompt):
    examples, documents = about_documents([5, 1, 2, 9, 4, 1, 3, 5, 6, 4], system_prompt=system_prompt)
    groups = find_prefix_groups(examples, 8)
    assert same_partition(groups.group_of_example, documents)
    is_alone = np.isin(documents, [1, 5])
    assert not groups.prefix_lengths[is_alone].any()
    assert (np.abs(groups.prefix_lengths - 150 - documents)[~is_alone] < 16).all()


def test_questions_that_begin_alike_stay_with_the_others():
    prefixes = [text(row // 5, 70) + (text(99, 16) if row % 5 else []) for row in range(40)]
    assert same_partition(find_prefix_groups(chats(prefixes), 8).group_of_example, np.arange(40) // 5)


def test_documents_under_one_of_many_system_prompts_are_groups_and_so_are_the_other_rows():
    documents = [row // 4 if row % 16 < 8 else -1 - row // 16 for row in range(160)]
    prefixes = [
        text(100 + row // 16, 100) + text(max(0, name), 200 * (name >= 0)) for row, name in enumerate(documents)
    ]
    assert same_partition(find_prefix_groups(chats(prefixes), 8).group_of_example, documents)


def test_images_with_the_same_placeholders_are_grouped_by_their_keys():
    builder = ExampleBuilder()
    images = np.arange(32) % 8
    for row, image in enumerate(images.tolist()):
        ids = [1, 2, 3, *[9] * 64, 20 + row, 60 + row]
        keys = [1, 2, 3, *[(image - 4) << 40] * 64, 20 + row, 60 + row]
        builder.add(row, Tokens(ids, bytearray(68) + b"\1", keys))
    examples = builder.build()
    assert same_partition(find_prefix_groups(examples, 8).group_of_example, images)
    assert find_prefix_groups(replace(examples, prefix_keys=None), 8) is None


def test_preference_pairs_are_grouped_by_their_prompts():
    builder = ExampleBuilder()
    for row in range(32):
        prompt = [*text(row % 8, 100), row]
        builder.add(row, *(Tokens([*prompt, answer], bytearray(101) + b"\1") for answer in (row, 99)))
    assert same_partition(find_prefix_groups(builder.build(), 8).group_of_example, np.arange(32) % 8)


def test_the_copies_of_an_example_go_into_different_groups():
    once, documents = about_documents([4] * 8)
    thrice = Examples(
        np.tile(once.tokens, 3),
        np.tile(once.loss_mask, 3),
        np.cumsum([0, *np.tile(once.lengths[:, 0], 3)]),
        np.arange(96),
    )
    expected = np.tile(documents, 3) + 8 * (np.arange(96) // 32)
    assert same_partition(find_prefix_groups(thrice, 8).group_of_example, expected)


@pytest.mark.parametrize("kind", ["labels", "answers"])
def test_a_prefix_that_decides_the_class_forms_no_group(kind):
    documents = np.arange(96) // 8
    classes = np.where(documents < 6, documents, np.arange(96)) % 2
    examples = chats([text(document, 100) for document in documents], answers=classes if kind == "answers" else None)
    if kind == "labels":
        examples = replace(examples, labels=sparse_labels(np.eye(2)[classes]))
    expected = np.where(documents < 6, 100 + np.arange(96), documents)
    assert same_partition(find_prefix_groups(examples, 8).group_of_example, expected)


WITHOUT_GROUPS = {
    "nothing shared": lambda: about_documents([1] * 40)[0],
    "one system prompt": lambda: about_documents([1] * 40, system_prompt=SYSTEM_PROMPT)[0],
    "a system prompt in most rows": lambda: about_documents([30] + [1] * 10)[0],
    "three system prompts": lambda: about_documents([20, 20, 20])[0],
    "short prefixes": lambda: about_documents([4] * 10, length=30)[0],
    "a small part of long rows": lambda: about_documents([4] * 10, question=2000)[0],
    "one pair among many": lambda: about_documents([2] + [1] * 60)[0],
    "prefixes in the loss": lambda: about_documents([4] * 10, loss_on_all=True)[0],
    "only copies": lambda: chats([text(row % 10, 100) for row in range(40)], 0, np.arange(40) % 10),
    "one row in many copies": lambda: chats([text(0, 100)] * 40, 0, [1] * 40),
    "a single step": lambda: about_documents([4, 4])[0],
}


@pytest.mark.parametrize("name", WITHOUT_GROUPS)
def test_data_without_groups_keeps_the_plain_shuffle(name):
    examples = WITHOUT_GROUPS[name]()
    order = order_of(examples, seed=5)
    assert order.groups is None
    assert order.epoch(2).tolist() == np.random.default_rng([5, 1, 2]).permutation(len(examples)).tolist()


# The order.


@pytest.mark.parametrize("batch_size", [1, 2, 3, 4, 5, 8, 13, 32, 100])
def test_each_epoch_has_every_example_once_in_an_order_of_its_own(batch_size):
    examples, _ = about_documents(np.random.default_rng(batch_size).integers(1, 12, 40))
    order = order_of(examples, batch_size)
    assert (order.groups is not None) == (batch_size >= 4)
    epochs = [steps_of(order, epoch) for epoch in range(3)]
    for steps in epochs:
        assert sorted(index for step in steps for index in step) == list(range(len(examples)))
        assert {len(step) for step in steps[:-1]} == {batch_size}
    assert epochs[0] != epochs[1] != steps_of(order_of(examples, batch_size, seed=1), 1)
    # A resumed run asks for a late epoch first.
    assert steps_of(order_of(examples, batch_size), 2) == epochs[2]


@pytest.mark.parametrize(("sizes", "most_documents"), [([4], 2.0), ([5], 2.5), ([3, 4, 4, 4, 4], 2.5), ([20], 2.0)])
def test_a_step_has_few_documents(sizes, most_documents):
    examples, documents = about_documents(sizes * (100 // len(sizes)))
    assert np.mean([len(set(documents[step])) for step in steps_of(order_of(examples))]) <= most_documents


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("batch_size", [4, 8, 32])
def test_a_huge_group_fills_no_step_and_is_spread_over_the_epoch(batch_size, seed):
    examples, documents = about_documents([90, 60] + [5] * 70 + [1] * 300, length=100)
    order = order_of(examples, batch_size, seed)
    assert order.groups.sizes.max() == 90
    for step in steps_of(order):
        assert np.bincount(documents[step]).max() <= 0.75 * batch_size
    rows_by_quarter = (documents[order.epoch(0)] == 0).reshape(4, -1).sum(axis=1)
    assert np.abs(rows_by_quarter - 90 / 4).max() < 90 / 8


def test_no_kind_of_example_comes_early_or_late():
    examples, documents = about_documents([5] * 60 + [3] * 60 + [1] * 240)
    order = order_of(examples)
    places = np.mean([np.argsort(order.epoch(epoch)) for epoch in range(20)], axis=0) / len(examples)
    for size in (1, 3, 5):
        assert places[np.bincount(documents)[documents] == size].mean() == pytest.approx(0.5, abs=0.05)


def test_the_order_is_the_one_that_stored_runs_have():
    documents = [0, 1, 2, 3, 4, 0, 1, 2, 5, 0, 1, 2, 6, 0, 1, 3, 7, 0, 4, 8, 4, 0, 9, 0, 10, 3, 11, 12]
    order = order_of(chats([text(document, 100) for document in documents]), seed=3)
    assert steps_of(order, 1) == [
        [26, 11, 2, 7, 17, 13, 0, 5],
        [16, 22, 3, 25, 15, 4, 20, 18],
        [6, 1, 10, 14, 8, 23, 21, 9],
        [19, 27, 12, 24],
    ]


@pytest.mark.slow
def test_half_a_million_examples_take_seconds_and_less_memory_than_their_tokens():
    count = 500_000
    random = np.random.default_rng(0)
    tokens = np.ones((count, 128), np.int32)
    tokens[:, 20:] = (random.permutation(count) // 5)[:, None]
    tokens[:, 120:] = np.arange(count)[:, None]
    loss_mask = np.tile(np.arange(128) >= 124, count)
    examples = Examples(tokens.ravel(), loss_mask, np.arange(count + 1) * 128, np.arange(count))

    started = time.process_time()
    order = order_of(examples)
    order.epoch(0)
    assert time.process_time() - started < 20
    assert set(order.groups.sizes) == {5}

    tenth = examples.take(tokens[:, 20] < count // 50)
    tracemalloc.start()
    order_of(tenth).epoch(0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < tenth.tokens.nbytes * 0.6


# What a step, a rank and an evaluation make of several prefixes.


@pytest.mark.parametrize("rounding", [FINE, USUAL, COARSE], ids=["fine", "usual", "coarse"])
@pytest.mark.parametrize("system_prompt", [[], SYSTEM_PROMPT * 2], ids=["alone", "after a system prompt"])
def test_attention_computes_each_of_several_prefixes_once(rounding, system_prompt, llama):
    examples, _ = about_documents([4, 3, 1], length=512, system_prompt=system_prompt)
    arrangement = Batcher(read_spec(llama), 1, rounding=rounding).arrange(examples, range(8))
    query_slots = sum(group.queries.size for group in arrangement.layout.groups)
    assert query_slots < 1.4 * arrangement.prefix_tree.token_count < 0.6 * len(examples.tokens)


def test_ranks_keep_a_documents_questions_together():
    examples, documents = about_documents([4, 4, 4, 4])
    for ranks in (2, 4):
        parts = assign_to_ranks(examples, range(16), ranks, shares_prefixes=True)
        assert sorted(index for part in parts for index in part) == list(range(16))
        assert [len(set(documents[part])) for part in parts] == [4 // ranks] * ranks
    # With more ranks than documents, it is faster to compute a document twice than to leave a rank idle.
    assert [len(part) for part in assign_to_ranks(examples, range(16), 16, shares_prefixes=True)] == [1] * 16
    assert len(set(documents[assign_to_ranks(examples, range(16), 2, shares_prefixes=False)[0]])) == 4


def test_sorting_by_prefix_moves_only_the_examples_that_share_one():
    names = [0, 1, 2, 1, 3, 0, 1]
    examples = chats([SYSTEM_PROMPT + text(name, 40) for name in names])
    assert sorted_by_prefix(examples, range(7)) == [0, 5, 1, 3, 6, 2, 4]
    assert sorted_by_prefix(examples, [4, 6, 2, 1]) == [4, 6, 1, 2]
    assert sorted_by_prefix(examples, []) == []


def test_a_large_evaluation_computes_each_document_about_once(llama, monkeypatch):
    monkeypatch.setattr("macft.data.batching.batches._EXAMPLES_SORTED_AT_ONCE", 32)
    examples, documents = about_documents([4] * 40)
    micro_batches = Batcher(read_spec(llama), 1).split_data_set(examples, range(160), 512)
    assert sorted(index for indices in micro_batches for index in indices) == list(range(160))
    assert all(first.isdisjoint(second) for first, second in pairwise(set(documents[part]) for part in micro_batches))
    assert sum(len(set(documents[indices])) for indices in micro_batches) == 40


def test_a_higher_token_limit_is_offered_only_where_long_examples_share_a_prefix(llama):
    batcher = Batcher(read_spec(llama), 1)
    examples, documents = about_documents([4, 4], length=600)
    assert len(batcher.split_data_set(examples, range(8), 256)) == 8
    micro_batches = batcher.split_data_set(examples, range(8), 256, may_raise_limit=True)
    assert [set(documents[indices]) for indices in micro_batches] in ([{0}, {1}], [{1}, {0}])
    assert batcher.higher_limits(examples, [range(8)], 2048) == []
    assert batcher.higher_limits(about_documents([1] * 8, length=600)[0], [range(8)], 256) == []
