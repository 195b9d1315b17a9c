"""The last block skips the tokens whose final hidden states nothing reads."""

import numpy as np
import pytest

from macft.data.batching.batches import Batcher
from macft.models.base import open_model
from macft.models.blocks import Block
from macft.tasks.sft import Supervised
from tests.support import oracle, tiny

QUICK = ["llama", "qwen3_moe", "glm4_moe_lite"]
FAMILIES = [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in tiny.DECODERS if name not in QUICK)]


def short_answers():
    """Returns examples that have a loss only among their last three tokens."""
    examples = oracle.random_examples()
    for (span,) in map(examples.spans, range(len(examples))):
        examples.loss_mask[span.start : span.stop - 3] = False
    return examples


def gradients_with_and_without_skipping(folder, machine, monkeypatch, **runtime):
    examples = short_answers()
    with oracle.Harness(oracle.random_source(folder), machine, dropout=0.1) as ours:
        batcher = ours.batcher(1)
        assert len(batcher.last_layer_positions(batcher.arrange(examples, range(len(examples))))) == 16
        skipping = ours.gradient(Supervised(), examples, seed=1, **runtime)
        monkeypatch.setattr(Batcher, "last_layer_positions", lambda *_: None)
        return skipping, ours.gradient(Supervised(), examples, seed=1, **runtime)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_is_the_plain_one(family, tiny_model, machine, monkeypatch):
    recompute = 9 if family == "llama" else 0
    skipping, plain = gradients_with_and_without_skipping(tiny_model(family), machine, monkeypatch, recompute=recompute)
    oracle.assert_same_gradient(skipping, plain)


def test_keys_that_are_left_out_are_noticed(llama, machine, monkeypatch):
    monkeypatch.setattr(Block, "per_position", property(lambda block: frozenset(block.linears)))
    skipping, plain = gradients_with_and_without_skipping(llama, machine, monkeypatch)
    assert not np.isclose(skipping[0], plain[0], rtol=1e-3)


@pytest.mark.parametrize(("family", "num_unskipped"), [("llama", 2), ("phi3", 1), ("bert", 2), ("distilbert", 2)])
def test_only_keys_and_values_are_computed_for_all(family, num_unskipped, tiny_model):
    block = open_model(str(tiny_model(family))).spec.blocks[-1]
    assert len(block.linears.keys() - block.per_position) == num_unskipped
