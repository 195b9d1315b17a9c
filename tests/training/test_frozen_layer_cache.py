"""The outputs of the frozen blocks, kept from one epoch for the next."""

from dataclasses import replace

import numpy as np
import pytest

from macft.planning import headroom
from macft.runtime.frozen_layer_cache import FrozenLayerCache
from tests.support import runs, samples

EPOCHS = {"lora__layers": 1, "train__steps": 9, "train__batch_size": 8, "lora__dropout": 0.1}


@pytest.fixture
def computed(monkeypatch):
    """The micro-batches for which the frozen blocks ran."""
    micro_batches = []
    compute = FrozenLayerCache._compute

    def recorded(cache, indices, *rest):
        micro_batches.append(indices)
        compute(cache, indices, *rest)

    monkeypatch.setattr(FrozenLayerCache, "_compute", recorded)
    return micro_batches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "rows", "dtype"),
    [
        ("llama", samples.chats(16), "float32"),
        ("llama", samples.pairs(16), "float32"),
        ("llama", samples.labelled()[:16], "float32"),
        ("qwen3_5_text", samples.chats(16), "float32"),
        ("llama", samples.chats(16), "bfloat16"),
    ],
    ids=["chats", "pairs", "labels", "hybrid", "bfloat16"],
)
def test_the_losses_are_the_plain_ones(family, rows, dtype, train, tiny_model, machine, computed, monkeypatch):
    settings = EPOCHS | {"model": tiny_model(family), "data__train": rows, "data__valid": "none"}
    cached = runs.losses_of(train(machine | {"dtype": dtype}, **settings))
    assert len(computed) == 2  # One for each micro-batch of the first epoch.
    monkeypatch.setattr("macft.planning.headroom.with_frozen_layer_cache", lambda plan: plan)
    plain = runs.losses_of(train(machine | {"dtype": dtype}, **settings))
    assert len(computed) == 2
    np.testing.assert_allclose(cached, plain, rtol=1e-4 if dtype == "float32" else 0.02)


@pytest.mark.slow
def test_outputs_that_are_one_place_off_are_noticed(train, monkeypatch):
    get = FrozenLayerCache.get

    def shifted(*arguments):
        activations = get(*arguments)
        return replace(activations, values=np.roll(activations.values, 1, axis=1))

    right = runs.losses_of(train(**EPOCHS))
    monkeypatch.setattr(FrozenLayerCache, "get", shifted)
    assert not np.allclose(runs.losses_of(train(**EPOCHS)), right, rtol=1e-3)


@pytest.mark.slow
def test_a_run_resumed_in_a_later_epoch_is_the_unbroken_one_bit_for_bit(train, machine, computed, tmp_path):
    def stop(line):
        if line["step"] == 5:
            raise KeyboardInterrupt

    machine = machine | {"micro_batch_tokens": 128}
    settings = EPOCHS | {"train__save_every": 1}
    unbroken = runs.adapter_of(train(machine, **settings))
    with pytest.raises(KeyboardInterrupt):
        train(machine, callback=stop, output=tmp_path / "run", **settings)
    resumed = runs.adapter_of(train(machine, output=tmp_path / "run", **settings))
    check = np.testing.assert_array_equal if machine["device"] == "cpu" else np.testing.assert_allclose
    for name, value in unbroken.items():
        check(resumed[name], value, **{} if machine["device"] == "cpu" else {"atol": 1e-3})
    assert computed


@pytest.mark.slow
def test_nothing_is_kept_without_room_or_use(train, computed, monkeypatch):
    train(**EPOCHS | {"train__steps": 2})
    train(**EPOCHS | {"lora__layers": "all"})
    train(**EPOCHS | {"train__steps": 2}, task="grpo", reward="f1", train__group_size=2, train__max_new_tokens=2)

    def with_little_room(plan, usual=headroom.with_frozen_layer_cache):
        tight = replace(plan, device=replace(plan.device, budget=plan.footprint.total + 1000))
        return replace(usual(tight), device=plan.device)

    monkeypatch.setattr("macft.planning.headroom.with_frozen_layer_cache", with_little_room)
    train(**EPOCHS)
    assert not computed
