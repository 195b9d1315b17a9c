"""Planning, from a config and a tokenizer with no weights."""

import json
import re
import sys

import pytest

import macft
from macft.backends import host_memory
from macft.files import GIB
from macft.tasks.sft import Supervised
from tests.support import oracle, runs, samples, tiny
from tests.support.machines import MLX, TORCH, needs_mlx
from tests.support.planning import LLAMA_7B, LONG, plan

LLAMA_13B = LLAMA_7B | {
    "hidden_size": 5120,
    "intermediate_size": 13824,
    "num_hidden_layers": 40,
    "num_attention_heads": 40,
}
MISTRAL_7B = LLAMA_7B | {"model_type": "mistral", "intermediate_size": 14336, "num_key_value_heads": 8}
MISTRAL_7B |= {"max_position_embeddings": 32768, "sliding_window": 4096}


def long_texts():
    return [{"text": f"{index} {LONG}", "label": index % 2} for index in range(16)]


@pytest.mark.parametrize(
    ("recipe", "config", "rows", "hardware", "runs_on"),
    [
        ("llama2-classify", LLAMA_7B, long_texts(), "m2-max-32gb", "mlx gpu bfloat16"),
        (
            "llama2-multilabel",
            LLAMA_7B,
            [{"text": f"{i} {LONG}", "labels": [i % 2] * 31} for i in range(16)],
            "t4",
            "torch cuda float16",
        ),
        (
            "mistral-chat",
            MISTRAL_7B,
            [row | {"system": LONG} for row in tiny.corpus()],
            "rtx-3090",
            "torch cuda bfloat16",
        ),
        ("llama2-chat", LLAMA_7B, samples.chats(64), "m1-8gb", "mlx gpu bfloat16"),
    ],
)
def test_the_jobs_that_people_bring_fit(recipe, config, rows, hardware, runs_on, tmp_path):
    found = plan(tmp_path, config, rows, recipe, "--hardware", hardware).json
    assert (
        found["fits"] and found["quantize"] == 4 and f"{found['backend']} {found['device']} {found['dtype']}" == runs_on
    )
    assert 3.3 * GIB < found["peak_bytes"] == sum(found["memory"].values()) <= found["budget_bytes"]
    assert found["longest_that_fits"] >= found["longest_example"]


@pytest.mark.slow
def test_unquantized_13b_streams_on_an_8_gb_mac_or_is_refused(tmp_path):
    words = "quantize=none", "--hardware", "m1-8gb"
    assert plan(tmp_path, LLAMA_13B, samples.chats(), *words).json["machine"]["stream"] > 30
    outcome = plan(tmp_path, LLAMA_13B, samples.chats(), *words, "machine.stream=false")
    assert outcome.refused("does not fit", "machine.stream=auto") and json.loads(outcome.out)["fits"] is False
    assert plan(tmp_path, LLAMA_13B, samples.chats(), *words, "machine.memory=1GiB").refused("smaller model")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["quantize=none", "machine.stream=false", "--hardware", "m3-pro-18gb"], "quantize=8"),
        (["machine.memory=6GiB", "machine.stream=false", "--hardware", "m2-16gb"], "data.max_length="),
        (["machine.recompute=false", "--hardware", "t4"], "machine.recompute=auto"),
    ],
)
def test_each_change_that_a_refusal_names_fits(words, named, tmp_path):
    outcome = plan(tmp_path, LLAMA_7B, long_texts(), *words)
    assert outcome.refused(named)
    for change in json.loads(outcome.out)["changes_that_fit"]:
        assert plan(tmp_path, LLAMA_7B, long_texts(), *words, *change.replace(" with ", " ").split()).json["fits"]


@pytest.mark.slow
def test_less_memory_changes_only_how_it_runs(tmp_path):
    rows = [{"text": f"{index} {LONG[:3000]}"} for index in range(16)]
    plans = [
        plan(tmp_path, LLAMA_7B, rows, f"machine.memory={size}GiB", "--hardware", "h100").json for size in (78, 12, 6)
    ]
    assert [found["machine"]["recompute"] > 0 for found in plans] == [False, False, True]
    assert plans[0]["peak_bytes"] > plans[1]["peak_bytes"] > plans[2]["peak_bytes"]
    assert {(found["quantize"], found["longest_example"]) for found in plans} == {(4, plans[0]["longest_example"])}


def test_a_config_alone_is_enough(tmp_path):
    outcome = plan(tmp_path, LLAMA_7B, samples.chats(), "--hardware", "m1-8gb", tokenizer=False)
    assert outcome.json["fits"] and "estimated" in outcome.err


@pytest.mark.slow
def test_train_refuses_before_it_needs_weights(tmp_path):
    plan(tmp_path, LLAMA_7B, samples.chats())
    assert runs.macft_cli("train", "model=model", "data.train=rows.jsonl", "machine.memory=1GiB").refused(
        "does not fit"
    )


@pytest.mark.slow
@needs_mlx
@pytest.mark.parametrize("changes", [{}, {"quantize": 4, "machine.recompute": True}])
def test_the_plan_covers_the_measured_peak(changes, tiny_model, peak_of_this_test):
    model = tiny_model(hidden_size=256, intermediate_size=704, num_attention_heads=4, num_hidden_layers=6)
    recipe = {
        "model": model,
        "data.train": [{"text": f"{i} {LONG[:300]}"} for i in range(4)],
        "train.steps": 2,
    } | changes
    planned, peaks = macft.plan(recipe | {"machine": MLX}).peak_bytes, []
    macft.train(recipe | {"machine": MLX}, callback=lambda record: peaks.append(record["peak_memory_bytes"]))
    assert 1.0 <= planned / max(peaks) <= 1.3


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the heap's behaviour is glibc's")
@pytest.mark.parametrize("words", [[], pytest.param(["quantize=4", "machine.recompute=true"], marks=pytest.mark.slow)])
def test_torchs_plan_covers_the_measured_peak(words, tiny_model, tmp_path):
    """In a process of its own, since the peak is that of the whole process."""
    model = tiny_model(hidden_size=512, intermediate_size=1408, num_attention_heads=8, num_hidden_layers=6)
    samples.write_rows(tmp_path / "rows.jsonl", [{"text": f"{i} {LONG[:1200]}"} for i in range(4)])
    words = [f"model={model}", "data.train=rows.jsonl", "data.valid=none", "train.steps=2", "output=run", *words]
    _, err = runs.start_macft("train", *words, *runs.machine_words(TORCH)).communicate(timeout=300)
    size, unit = re.search(r"Estimated peak memory: ([\d.]+) (.)iB", err).groups()
    peak = max(record["peak_memory_bytes"] for record in runs.steps_of(tmp_path / "run"))
    assert 1.0 <= float(size) * {"M": 1 << 20, "G": GIB}[unit] / peak <= 1.3


def test_a_named_mac_has_a_real_ones_headroom(tmp_path):
    found = plan(tmp_path, LLAMA_7B, samples.chats(), "--hardware", "m2-16gb").json
    assert found["budget_bytes"] == int(10.6 * GIB) - (384 << 20)


def test_the_plan_counts_the_tiles_of_metals_fused_attention(tmp_path):
    def activations(heads):
        config = LLAMA_7B | {"num_attention_heads": heads}
        fixed = ["machine.recompute=true", "machine.micro_batch_tokens=2048", "data.max_length=2048"]
        return plan(tmp_path, config, [{"text": LONG}], *fixed, "--hardware", "m3-max-64gb").json["memory"][
            "activations"
        ]

    assert activations(64) - activations(32) == 32 * 16 * 1024 * 1024


def test_freed_heap_is_reused_only_with_room_and_only_during_the_run(train, monkeypatch):
    settings = []
    monkeypatch.setattr(host_memory, "reuse_freed", settings.append)
    train(machine__recompute=True, train__steps=1)
    assert not settings
    train(train__steps=1)
    assert settings == [True, False]


def test_the_heap_is_trimmed_only_past_the_planned_size(llama, monkeypatch):
    trims = []
    monkeypatch.setattr(host_memory, "trim", lambda: trims.append(1))
    with oracle.Harness(oracle.random_source(llama), TORCH) as ours:
        counts = []
        for limit in (None, 1 << 50, 1):
            trims.clear()
            ours.gradient(Supervised(), oracle.random_examples(), malloc_trim_above=limit)
            counts.append(len(trims))
    assert counts[0] == counts[1] <= counts[2] - 2 * ours.spec.num_hidden_layers


def test_the_cpu_budget_stays_within_a_cgroup(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/outer/inner\n")
    for name, limit in (("outer", 3 << 20), ("outer/inner", "max")):
        (tmp_path / name).mkdir()
        for file, text in {"max": limit, "current": 2 << 20, "stat": "active_file 1024\ninactive_file 2048"}.items():
            (tmp_path / name / f"memory.{file}").write_text(f"{text}\n")
    monkeypatch.setattr("macft.backends.cgroups._CGROUPS", tmp_path)
    monkeypatch.setattr("macft.backends.cgroups._OWN_CGROUP", tmp_path / "own")
    assert host_memory.available() == (1 << 20) + 3072
