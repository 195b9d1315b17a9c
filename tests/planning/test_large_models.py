"""Planning a model that is streamed or split, and how long a run takes."""

from dataclasses import replace

import pytest

import macft
from macft.backends.choice import choose_device
from macft.files import GIB
from macft.planning import pipeline_stages
from macft.recipe import Machine
from macft.recipe_files import load_recipe
from macft.training.recipe_plan import plan_recipe
from tests.support import runs, samples
from tests.support.machines import MLX, TORCH, needs_mlx
from tests.support.planning import LLAMA_7B, LONG, plan

LLAMA_70B = LLAMA_7B | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256, "torch_dtype": "bfloat16"}


@pytest.mark.slow
def test_it_streams_only_what_does_not_fit(tmp_path):
    names = ("m3-max-64gb", "m4-pro-48gb", "M4 Pro 24GB", "m2-16gb", "cuda-12gb")
    found = [
        plan(tmp_path, LLAMA_70B, samples.chats(), "machine.recompute=true", "--hardware", name).json for name in names
    ]
    streamed = [one["machine"]["stream"] for one in found]
    assert 0 == streamed[0] < streamed[1] < streamed[2] < streamed[3] <= 80 and streamed[4] > 60
    assert all(one["budget_bytes"] - GIB < one["peak_bytes"] <= one["budget_bytes"] for one in found[1:])
    assert found[1]["budget_bytes"] == 36 * GIB - (384 << 20) and found[4]["backend"] == "torch"


@pytest.mark.slow
def test_the_plan_gives_the_disk_and_the_time(tmp_path):
    one, three = (
        plan(tmp_path, LLAMA_70B, samples.chats(), f"train.epochs={n}", "--hardware", "m2-16gb").json for n in (1, 3)
    )
    assert 2.5 < three["seconds"] / one["seconds"] <= 3.1 and one["rates"] == "published"
    assert 141e9 + 38e9 < one["disk_bytes"] < three["disk_bytes"] < 141e9 + 39e9 + 14e9
    said = runs.macft_cli("plan", "model=model", "data.train=rows.jsonl", "--hardware", "m2-16gb").out
    assert "minutes (estimated from" in said and "of its 80 layers streamed from disk" in said


def test_the_estimate_is_near_a_published_run(tmp_path):
    """mlx-examples gives about 475 tokens a second for a 7B Llama on an M2 Ultra."""
    rows = [{"text": f"{index} {LONG[:300]}"} for index in range(64)]
    found = plan(tmp_path, LLAMA_7B, rows, "train.epochs=1", "data.valid=none", "--hardware", "m2-ultra-192gb").json
    assert 64 * found["longest_example"] / found["seconds"] == pytest.approx(475, rel=0.25)


@pytest.mark.parametrize("name", ["m2", "m2-0gb", "cuda", "m2-mini-8gb"])
def test_a_name_that_says_too_little_is_refused(name, tmp_path):
    assert plan(tmp_path, LLAMA_7B, samples.chats(), "--hardware", name).refused("m4-pro-24gb", "cuda-12gb")


@pytest.mark.slow
def test_the_measured_time_is_of_the_runs_order(tiny_model, machine):
    """Loosely, since other tests share the machine. The speed benchmark is exact."""
    model = tiny_model(hidden_size=256, intermediate_size=704, num_attention_heads=4, num_hidden_layers=6)
    rows = [{"text": f"{index} {LONG[:300]}"} for index in range(16)]
    recipe, seconds = {"model": model, "data": {"train": rows, "valid": "none"}, "machine": machine}, []
    planned = macft.plan(recipe)
    macft.train(recipe, callback=lambda record: seconds.append(record["seconds"]))
    assert planned.rates == "measured" and 1 / 3 < planned.seconds / (len(seconds) * min(seconds)) < 3


@pytest.mark.slow
@needs_mlx
@pytest.mark.parametrize("changes", [{"machine.recompute": False}, {"quantize": 4, "machine.recompute": True}])
def test_the_plan_covers_a_streamed_runs_peak(changes, tiny_model, sliced_head, peak_of_this_test):
    model = tiny_model(hidden_size=256, intermediate_size=704, num_attention_heads=4, num_hidden_layers=6)
    recipe = {"model": model, "data.train": [{"text": f"{i} {LONG[:300]}"} for i in range(4)], "train.steps": 2}
    recipe |= changes | {f"machine.{k}": v for k, v in (MLX | {"stream": 5, "micro_batch_tokens": 128}).items()}
    planned, peaks = macft.plan(recipe).peak_bytes, []
    macft.train(recipe, callback=lambda record: peaks.append(record["peak_memory_bytes"]))
    assert 1.0 <= planned / max(peaks) <= 1.3


@pytest.mark.slow
def test_blocks_are_shared_in_proportion_to_budgets(tmp_path):
    plan(tmp_path, LLAMA_70B, samples.chats(), "--hardware", "m2-16gb")
    device = replace(choose_device(Machine(**TORCH)), dtype="bfloat16")
    work = plan_recipe(load_recipe({"model": "model", "data.train": "rows.jsonl"}), device)[0].workload
    shares = [
        list(map(len, pipeline_stages.partition_layers(work, device, b)))
        for b in ([1, 1], [1, 3], [2, 1, 1], [1, 999, 1])
    ]
    assert shares == [[42, 38], [21, 59], [42, 21, 17], [1, 78, 1]]  # The output head is as large as four blocks.


def test_a_model_is_not_cut_between_blocks_that_share_keys(tiny_model):
    def spec(family, **changes):
        return macft.load(tiny_model(family, **changes))._session.source.model.spec

    kinds = ["sliding_attention", "full_attention"] * 3
    gemma = spec("gemma4_text", num_hidden_layers=6, layer_types=kinds, num_kv_shared_layers=2)
    assert pipeline_stages.why_not_pipeline(gemma, 3) is None and "at most 3 parts" in pipeline_stages.why_not_pipeline(
        gemma, 4
    )
    assert "not verified" in pipeline_stages.why_not_pipeline(spec("olmo2"), 2)
