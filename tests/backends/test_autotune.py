"""A GPU's choices by timing. Here a CPU stands in for it, and planted timings make it choose each way."""

import json
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from macft.backends import autotune
from macft.backends.devices import Device, FastPath
from macft.models.spec import read_spec
from macft.planning.headroom import with_dequantizing
from macft.recipe_files import load_recipe
from macft.tasks.sft import Supervised
from macft.training.setup import set_up
from tests.support import oracle, runs
from tests.support.machines import MLX, needs_mlx

pytestmark = needs_mlx
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
CPU_CLOCK = SimpleNamespace(perf_counter=time.process_time)  # Other programs do not disturb it.


@pytest.fixture
def mac(monkeypatch, tmp_path):
    monkeypatch.setenv("MACFT_CACHE", str(tmp_path / "timed"))
    monkeypatch.setattr(Device, "kind", "gpu")
    monkeypatch.setattr(autotune, "_CONFIG", autotune._CONFIG | SMALL)
    monkeypatch.setattr(autotune, "_SECONDS_PER_BATCH", 0)
    return Device("mlx", "cpu", "bfloat16", 1 << 30, "an M1")


def as_on_an_m1(device, bits, cases):
    def seconds(case):
        unpacking = 0.5 if case.rows >= 2 else 2
        sharing = 1.5 if 0 < case.shared_tokens <= 32 and not device.least_share else 1
        return (unpacking if device.unpacks_from else 1) * sharing * (0.7 if device.dtype == "float16" else 1)

    return list(map(seconds, cases))


@pytest.mark.slow
def test_each_clearly_faster_way_is_chosen_and_timed_once(mac, tiny_model, monkeypatch):
    llama, gemma = (read_spec(tiny_model(family)) for family in ("llama", "gemma3_text"))
    monkeypatch.setattr(autotune, "_seconds", as_on_an_m1)
    chosen = autotune.autotune(mac, llama, 4, may_change_dtype=True)
    assert (chosen.dtype, chosen.unpacks_from) == ("float16", 512) and 32 / 256 < chosen.least_share < 7 / 8 * 64 / 256
    assert autotune.autotune(mac, gemma, None, may_change_dtype=True).dtype == "bfloat16"  # It would overflow.
    assert autotune.autotune(mac, llama, None, may_change_dtype=False) == replace(mac, least_share=chosen.least_share)
    monkeypatch.setattr(autotune, "_seconds", lambda *_: pytest.fail("It was timed again."))
    assert autotune.autotune(mac, llama, 4, may_change_dtype=True) == chosen


@pytest.mark.slow
def test_a_small_lead_changes_nothing(mac, llama, monkeypatch):
    def nearly_level(device, bits, cases):
        return [0.95 if device.dtype == "float16" or device.unpacks_from or device.least_share == 1 else 1] * len(cases)

    monkeypatch.setattr(autotune, "_seconds", nearly_level)
    assert autotune.autotune(mac, read_spec(llama), 4, may_change_dtype=True) == mac


@pytest.mark.slow
def test_real_timings_find_that_a_cpu_should_unpack(mac, monkeypatch):
    # At this width, dequantizing is about four times as fast.
    monkeypatch.setattr(autotune, "_CONFIG", autotune._CONFIG | {"hidden_size": 256, "intermediate_size": 256})
    monkeypatch.setattr(autotune, "_ROW_COUNTS", (1, 2))
    monkeypatch.setattr("macft.backends.timing.time", CPU_CLOCK)
    assert autotune._tokens_that_repay_dequantizing(replace(mac, dtype="float32")) == 256


@pytest.mark.slow
def test_the_gated_delta_rule_is_timed_only_where_it_can_be_fused(mac, tiny_model, monkeypatch):
    """On a CPU the fused call is a loop over the tokens, so real timings choose the chunks."""
    monkeypatch.setattr(autotune, "_seconds", as_on_an_m1)
    monkeypatch.setattr("macft.backends.mlx.scan_timing._TOKENS", 16)
    monkeypatch.setattr("macft.backends.mlx.scan_timing.time", CPU_CLOCK)
    mac = replace(mac, dtype="float32")
    narrow = read_spec(tiny_model("qwen3_5_text"))
    assert autotune.autotune(mac, narrow, None, may_change_dtype=False).fuses_gated_delta

    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
    wide = read_spec(tiny_model("qwen3_5_text", linear_key_head_dim=128, linear_value_head_dim=128, **heads))
    assert not autotune.autotune(mac, wide, None, may_change_dtype=False).uses(FastPath.FUSED_GATED_DELTA)
    assert autotune._fused_call_repays(lambda device: 1 if device.fuses_gated_delta else 0.95, mac)


def test_the_timed_block_finishes_every_token(mac, monkeypatch):
    given = []
    monkeypatch.setattr(
        "macft.backends.mlx.model_runner.MlxModelRunner.forward_backward",
        lambda _, batch, __: given.append(batch.last_layer_positions),
    )
    autotune._seconds(mac, None, [autotune.TimedBatch(2, 0, 64, 1)])
    assert given == [None, None]


def test_no_choice_changes_the_gradient(llama, as_on_a_mac, monkeypatch):
    import mlx.core as mx

    packed, product, found = [], mx.quantized_matmul, []
    monkeypatch.setattr(mx, "quantized_matmul", lambda *given, **more: packed.append(1) or product(*given, **more))
    for changes in ({}, {"unpacks_from": 1, "least_share": 1.0}):
        with oracle.Harness(oracle.random_source(llama), MLX, 4, **changes) as ours:
            packed.clear()
            found.append(ours.gradient(Supervised(), oracle.random_examples()))
        assert bool(packed) != bool(changes)
    oracle.assert_same_gradient(*found)


def test_unpacking_is_planned_and_gives_way_to_fitting(mac, llama, chats):
    plan = set_up(load_recipe({"model": llama, "data.train": chats, "quantize": 4})).plan(mac)
    roomy, tight = (replace(mac, unpacks_from=256, budget=budget) for budget in (mac.budget, plan.footprint.total))
    assert with_dequantizing(replace(plan, device=roomy)).footprint.total > plan.footprint.total
    assert with_dequantizing(replace(plan, device=tight)) == replace(plan, device=replace(tight, unpacks_from=None))


@pytest.mark.slow
def test_a_run_goes_on_with_the_choices_that_it_began_with(mac, llama, chats, tmp_path, monkeypatch):
    def chosen(device, *_, **__):
        return replace(device, dtype="float16", least_share=0.2)

    words = f"model={llama}", f"data.train={chats}", "output=run", "machine.backend=mlx", "machine.compile=false"
    monkeypatch.setattr("macft.training.preflight.autotune", chosen)
    assert "in float16" in runs.macft_cli("train", *words, "train.steps=1").err
    monkeypatch.setattr("macft.training.preflight.autotune", lambda *_, **__: pytest.fail("It chose again."))
    assert "in float16" in runs.macft_cli("train", *words, "train.steps=2", "--extend").err
    (recorded,) = json.loads((tmp_path / "run" / "run.json").read_text())["choices"].values()
    defaults = {"unpacks_from": None, "fuses_gated_delta": True, "groups_experts": True}
    assert recorded == {"dtype": "float16", "least_share": 0.2, **defaults}
