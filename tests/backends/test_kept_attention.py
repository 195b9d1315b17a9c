"""With memory to spare, MLX keeps attention's weights for the backward pass."""

from dataclasses import replace

import numpy as np
import pytest

from macft.backends.devices import Device
from macft.planning.planner import leaner
from macft.recipe_files import load_recipe
from macft.tasks.sft import Supervised
from macft.training.setup import set_up
from tests.support import oracle
from tests.support.machines import MLX, needs_mlx

pytestmark = needs_mlx
CPU = Device("mlx", "cpu", "float32", 1 << 30, "the CPU")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "qwen3_5_text", "gemma4_text", "glm4_moe_lite"])
def test_the_gradient_is_the_same_bit_for_bit(family, dtype, tiny_model, monkeypatch):
    monkeypatch.setattr("macft.backends.mlx.layers.attention.TILE_HEIGHT", 16)
    examples = oracle.random_examples()
    with oracle.Harness(oracle.random_source(tiny_model(family)), MLX | {"dtype": dtype}) as ours:
        plain, kept = (ours.gradient(Supervised(), examples, keeps_attention=on) for on in (False, True))
    assert kept[0] == plain[0] and all(np.array_equal(kept[1][name], own) for name, own in plain[1].items())


def test_compiled_blocks_keep_them_too(llama, mlx_compiles):
    examples = oracle.random_examples()
    with oracle.Harness(oracle.random_source(llama), MLX) as ours:
        plain, kept = (ours.gradient(Supervised(), examples, keeps_attention=on, compile=on) for on in (False, True))
    oracle.assert_same_gradient(kept, plain)


def test_the_backward_pass_has_less_to_do(llama):
    from benchmarks.metal import counting

    examples, operations = oracle.random_examples(), []
    with oracle.Harness(oracle.random_source(llama), MLX) as ours:
        for on in (False, True):
            with counting() as counts:
                ours.gradient(Supervised(), examples, keeps_attention=on)
            operations.append(counts.operations)
    assert operations[1] < operations[0]


def test_they_are_kept_only_where_the_plan_has_room(llama, chats):
    def plan_for(device, **changes):
        return set_up(load_recipe({"model": llama, "data.train": chats} | changes)).plan(device)

    plan = plan_for(CPU)
    assert plan.runtime.keeps_attention and not leaner(plan.runtime, plan).keeps_attention
    tight = plan_for(replace(CPU, budget=plan.footprint.total - 1))
    assert tight.fits and not tight.runtime.keeps_attention
    assert not plan_for(CPU, **{"machine.recompute": True}).runtime.keeps_attention
