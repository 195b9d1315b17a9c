"""With memory to spare, MLX queues a whole step and does not wait after each block."""

from dataclasses import replace

import numpy as np
import pytest

from macft.planning.fallback import leaner
from macft.recipe_files import load_recipe
from macft.tasks.sft import Supervised
from macft.training.setup import set_up
from tests.support import oracle
from tests.support.machines import MLX, needs_mlx

pytestmark = needs_mlx


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_the_gradient_is_the_same(family, tiny_model, as_on_a_mac, sliced_head):
    examples = oracle.random_examples()
    with oracle.Harness(oracle.random_source(tiny_model(family)), MLX) as ours:
        plain, queued = (ours.gradient(Supervised(), examples, async_eval=on, micro_batch_tokens=40) for on in (0, 1))
    assert queued[0] == plain[0]
    for name, grad in plain[1].items():
        assert np.array_equal(queued[1][name], grad)


@pytest.mark.slow
def test_a_step_waits_three_times_only_where_the_plan_has_room(tiny_model, chats, monkeypatch):
    from benchmarks import metal

    def setup_for(layers):
        model = tiny_model(num_hidden_layers=layers)
        return set_up(load_recipe({"model": model, "data.train": chats, "machine.micro_batch_tokens": 64}))

    def waits(layers):
        return metal.count_steps(metal.with_macft, setup_for(layers), 1, with_optimizer=True).waits

    assert [waits(layers) for layers in (2, 5)] == [3, 3]
    plan = setup_for(5).plan(metal.DEVICE)
    assert plan.fits and not leaner(plan.runtime, plan).async_eval
    assert not setup_for(5).plan(replace(metal.DEVICE, budget=plan.footprint.total - 1)).runtime.async_eval
    monkeypatch.setattr("macft.planning.headroom.with_async_eval", lambda plan: plan)
    assert waits(5) > 10
