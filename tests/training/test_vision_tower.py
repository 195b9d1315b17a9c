"""Runs with a vision tower: when it is loaded, what it costs, and `lora.vision`."""

import json
import re

import numpy as np
import pytest
import torch

import macft
from macft.backends.tower import Tower
from macft.data.batching import batches
from macft.errors import MacftError
from macft.planning.images import ImageWork
from macft.runtime import feature_store
from tests.support import oracle, ranks, runs, samples, tiny_vision, vision_oracle
from tests.support.machines import MLX, TORCH, needs_mlx
from tests.support.tiny_vision import picture


def write_questions(folder, images=4, questions=2, size=(40, 24)):
    rows = []
    for number in range(images):
        picture(number, *size).save(folder / f"{number}.png")
        for question in range(questions):
            rows.append({"image": f"{number}.png", "prompt": f"Question {question}?", "completion": f"It is {number}."})
    return samples.write_rows(folder / "rows.jsonl", rows)


@pytest.fixture
def train_on_images(train, tiny_vision_model, tmp_path):
    rows = write_questions(tmp_path)

    def run(*arguments, family="idefics3", **changes):
        settings = {"model": tiny_vision_model(family), "data__train": rows, "data__valid": 0.25}
        return train(*arguments, **settings | changes)

    return run


@pytest.mark.slow_except("torch-cpu")
def test_each_image_is_encoded_once_and_before_the_text_model_loads(train_on_images, machine, tower_log):
    run = train_on_images(machine)
    assert tower_log == ["load alone", *["encode"] * 4, "close"]
    tower_log.clear()
    again = train_on_images(machine)
    assert runs.macft_cli("eval", run, *runs.machine_words(machine)).status == 0
    assert tower_log == []
    runs.assert_same_run(run, again, machine)


@pytest.mark.slow
def test_eval_stores_new_images_too(tiny_vision_model, tmp_path, tower_log):
    words = ["eval", tiny_vision_model(), "--data", write_questions(tmp_path), *runs.machine_words(TORCH), "--json"]
    first = runs.macft_cli(*words).json
    assert runs.macft_cli(*words).json == first
    assert tower_log == ["load alone", *["encode"] * 4, "close"]


@pytest.mark.slow
def test_a_short_run_encodes_only_the_images_that_it_reaches(train_on_images, tower_log):
    train_on_images(train__steps=1, train__batch_size=1, data__valid="none")
    assert tower_log.count("encode") == 1


def test_a_run_on_text_neither_loads_nor_reads_the_tower(train, tiny_vision_model, tower_log, monkeypatch):
    monkeypatch.delattr("macft.runtime.image_features.tower_checksum")
    train(model=tiny_vision_model(), train__steps=1)
    assert tower_log == []
    assert not feature_store.root().exists()


@pytest.mark.slow
def test_features_that_vanish_during_a_run_are_encoded_again(train_on_images, tower_log):
    def empty_the_cache(_record):
        for path in feature_store.root().glob("*/*.features"):
            path.unlink()

    runs.assert_same_run(train_on_images(TORCH), train_on_images(TORCH, empty_the_cache), TORCH)
    assert "load" in tower_log


@pytest.mark.slow
def test_features_that_overflow_float16_are_encoded_again_in_float32(train_on_images, machine, monkeypatch, capsys):
    encode = Tower.encode

    def overflowing(tower, tiles):
        return encode(tower, tiles) * (np.inf if tower._device.activation_dtype == "float16" else 1)

    monkeypatch.setattr(Tower, "encode", overflowing)
    run = train_on_images(machine | {"dtype": "float16"}, train__steps=2)
    assert "overflow float16" in capsys.readouterr().err
    np.testing.assert_allclose(runs.losses_of(run), runs.losses_of(train_on_images(train__steps=2)), rtol=0.01)


@pytest.mark.slow
@needs_mlx
def test_the_guard_stops_a_tower_that_outgrows_the_budget(train_on_images, monkeypatch):
    monkeypatch.setattr("macft.backends.mlx.vision.tower.MlxTower.peak_memory", lambda _tower: 1 << 50)
    with pytest.raises(MacftError, match=r"vision tower does not fit.*data.image_size"):
        train_on_images(MLX)
    assert len(list(feature_store.root().glob("*/*.features"))) == 1  # What was done is kept.


# lora.vision


@pytest.mark.slow
@pytest.mark.parametrize(("family", "method"), [("qwen3_vl", "lora"), ("gemma3", "dora")])
def test_an_adapted_tower_resumes_and_is_the_same_everywhere(train_on_images, family, method, machine, tmp_path):
    settings = {"family": family, "method": method, "lora__vision": True, "train__steps": 4}
    unbroken = train_on_images(machine, **settings)
    with pytest.raises(KeyboardInterrupt):
        train_on_images(machine, runs.stop_at(2), output=tmp_path / "broken", **settings)
    runs.assert_same_run(train_on_images(machine, output=tmp_path / "broken", **settings), unbroken, machine)

    streamed = train_on_images(TORCH | {"stream": True, "micro_batch_tokens": 16}, **settings)
    np.testing.assert_allclose(runs.losses_of(unbroken), runs.losses_of(streamed), atol=1e-4)
    on_tower = {name: values for name, values in runs.adapter_of(unbroken).items() if "vis" in name}
    assert on_tower and all(values.any() for values in on_tower.values())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["idefics3", "gemma4"])
def test_an_adapted_tower_serves_inference_peft_and_further_training(train_on_images, tiny_vision_model, family):
    run = train_on_images(family=family, lora__vision=True, train__learning_rate=0.02)
    folder = tiny_vision_model(family)
    (row,) = vision_oracle.encoded(folder, [[picture(0), "Question 0?"]])
    stock = oracle.stock_model(folder, run / "adapter")
    with torch.no_grad():
        expected = vision_oracle.stock_logits(stock, row)[-1].numpy()
    with macft.load(run, machine=TORCH) as model:
        engine = model._session.engine
        batcher = engine.batcher(1)
        examples = vision_oracle.examples_of([vision_oracle.Row(row.tokens.followed_by([3]), {})])
        logits = engine.model_runner.logits(batcher.fill(batcher.arrange(examples, [0]), engine.embeddings, None))
    np.testing.assert_allclose(logits[0], expected, atol=1e-3)

    # Without its adapter, the tower is the frozen one.
    before = next(record["valid_loss"] for record in runs.read_metrics(run) if "valid_loss" in record)
    untuned = runs.macft_cli("eval", run, "--untuned", *runs.machine_words(TORCH), "--json").json
    assert untuned["loss"] == pytest.approx(before, abs=1e-4)

    further = train_on_images(family=family, lora__init=run, train__steps=1)
    assert runs.adapter_of(further).keys() == runs.adapter_of(run).keys()
    with pytest.raises(MacftError, match=r"lora.vision is false, but the adapter in lora.init has true"):
        train_on_images(family=family, lora__init=run, lora__vision=False)


@pytest.mark.slow
def test_an_adapted_towers_step_is_repeated_whole_after_running_out_of_memory(train_on_images, monkeypatch, capsys):
    expected = train_on_images(lora__vision=True, train__steps=2)
    backward = Tower.backward
    calls = []

    def failing_once(tower, *arguments, **options):
        backward(tower, *arguments, **options)
        calls.append(tower)
        if len(calls) == 2:
            raise MemoryError("planted")

    monkeypatch.setattr(Tower, "backward", failing_once)
    assert runs.adapter_gap(train_on_images(lora__vision=True, train__steps=2), expected) < 1e-4
    assert "Short of memory (planted)" in capsys.readouterr().err


def test_lora_vision_is_refused_where_it_would_do_nothing(train, train_on_images, tiny_vision_model):
    with pytest.raises(MacftError, match="has no vision tower"):
        train(lora__vision=True)
    with pytest.raises(MacftError, match="has no images"):
        train(model=tiny_vision_model(), lora__vision=True)
    with pytest.raises(MacftError, match="trains the text model only"):
        train_on_images(lora__vision=True, method="full")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "changes"),
    [
        ("torch", {"machine__split": "layers"}),
        pytest.param("mlx", {"machine__split": "data", "lora__vision": True}, marks=needs_mlx),
    ],
)
def test_two_ranks_give_one_ranks_run(train_on_images, tiny_vision_model, backend, changes, tmp_path):
    settings = {"train__steps": 3, "train__batch_size": 4, "train__learning_rate": 3e-3, "lora__rank": 4} | changes
    paths = {"model": tiny_vision_model("qwen3_vl"), "data__train": tmp_path / "rows.jsonl", "output": tmp_path / "run"}
    words = ranks.as_words(settings | paths | {"data__valid": 0.25, "machine__device": "cpu"})
    out, err = ranks.launch(backend, words).communicate(timeout=300)
    assert (tmp_path / "run" / "adapter").is_dir(), out + err
    alone = train_on_images(family="qwen3_vl", **settings | {"machine__split": "auto"})
    np.testing.assert_allclose(runs.losses_of(tmp_path / "run"), runs.losses_of(alone), atol=1e-4)


# The plan.

_WIDE = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
_LARGE_TOWERS = {
    "idefics3": {
        "vision": _WIDE | {"image_size": 96},
        "processor": {"max_image_size": {"longest_edge": 96}, "size": {"longest_edge": 96}},
    },
    "qwen3_vl": {
        "vision": {"hidden_size": 256, "intermediate_size": 1024, "num_heads": 4},
        "processor": {"size": {"shortest_edge": 256, "longest_edge": 1 << 24}},
    },
    "gemma4": {"vision": _WIDE | {"head_dim": 64}, "processor": {"max_soft_tokens": 140}},
}


@pytest.mark.slow
@needs_mlx
@pytest.mark.parametrize("adapts_tower", [False, True])
@pytest.mark.parametrize("family", _LARGE_TOWERS)
def test_the_plan_is_near_the_peak_on_mlx(
    tiny_vision_model, family, adapts_tower, tmp_path, monkeypatch, peak_of_this_test
):
    monkeypatch.setattr("macft.api.measured_rates", lambda *_: None)
    recipe = {
        "model": tiny_vision_model(family, **_LARGE_TOWERS[family]),
        "data": {"train": write_questions(tmp_path, images=2, questions=1, size=(96, 96)), "valid": "none"},
        "train": {"steps": 2, "batch_size": 1},
        "lora": {"vision": adapts_tower},
        "machine": MLX,
        "output": tmp_path / "run",
    }
    plan = macft.plan(recipe)
    peaks = []
    macft.train(recipe, callback=lambda record: peaks.append(record["peak_memory_bytes"]))
    assert plan.memory["vision_tower"] > 0
    assert 1.0 <= plan.peak_bytes / max(peaks) <= 1.25


@pytest.mark.slow
@needs_mlx
@pytest.mark.parametrize("adapts_tower", [False, True])
def test_the_plan_has_room_for_a_micro_batchs_features(
    tiny_vision_model, adapts_tower, tmp_path, monkeypatch, peak_of_this_test
):
    """The model has a deepstack layer for each block and little else, so features are much of a step's memory."""
    monkeypatch.setattr("macft.api.measured_rates", lambda *_: None)
    tower = {"depth": 8, "deepstack_visual_indexes": list(range(8)), "hidden_size": 16, "intermediate_size": 16}
    text = {"hidden_size": 512, "intermediate_size": 64, "num_hidden_layers": 8}
    recipe = {
        "model": tiny_vision_model("qwen3_vl", vision=tower, **text),
        "data": {"train": write_questions(tmp_path, images=16, questions=1, size=(40, 40)), "valid": "none"},
        "train": {"steps": 2, "batch_size": 16},
        "lora": {"vision": adapts_tower, "rank": 1},
        "machine": MLX | {"recompute": 8, "micro_batch_tokens": 2048},
        "output": tmp_path / "run",
    }
    plan = macft.plan(recipe)
    with monkeypatch.context() as patch:
        patch.setattr(ImageWork, "micro_batch_bytes", lambda *_: 0)
        without_features = macft.plan(recipe)
    held = []
    embed_with_images = batches.embed_with_images

    def recording(*arguments):
        rows, images = embed_with_images(*arguments)
        held.append(images.features.nbytes)
        return rows, images

    monkeypatch.setattr(batches, "embed_with_images", recording)
    monkeypatch.setattr("macft.report.page.write_report", lambda *_: None)
    peaks = []
    macft.train(recipe, callback=lambda record: peaks.append(record["peak_memory_bytes"]))
    assert plan.memory["activations"] - without_features.memory["activations"] >= max(held) * (1 + adapts_tower)
    assert without_features.peak_bytes < max(peaks) <= plan.peak_bytes <= 1.4 * max(peaks)


@pytest.fixture
def plan_on_photos(tiny_vision_model, tmp_path):
    """Plans for a Mac, with a Qwen of 4B parameters that has no weights, on large pictures."""
    folder = tmp_path / "model"
    folder.mkdir()
    tokenizer = tiny_vision.make_tokenizer("qwen3_vl")
    tower = {"hidden_size": 1024, "intermediate_size": 4096, "depth": 24, "num_heads": 16, "patch_size": 16}
    text = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "max_position_embeddings": 65536}
    tiny_vision.make_config("qwen3_vl", tokenizer, tower, **text).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    processor = {"patch_size": 16, "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    rows = write_questions(tmp_path, images=2, size=(2560, 1920))

    def plan(*words):
        settings = [f"model={folder}", f"data.train={rows}", "data.valid=none", "data.max_length=8192", *words]
        return json.loads(runs.macft_cli("plan", *settings, "--hardware", "m2-16gb", "--json").out)

    return plan


@pytest.mark.slow
def test_a_run_that_does_not_fit_is_told_of_a_smaller_image_size(plan_on_photos):
    settings = ["lora.vision=true", "machine.memory=5GiB", "machine.stream=false"]
    plan = plan_on_photos(*settings)
    assert not plan["fits"]
    advice = plan["changes_that_fit"][0]
    size = int(re.fullmatch(r"data.image_size=(\d+)", advice)[1])
    assert plan_on_photos(*settings, advice)["fits"]
    assert not plan_on_photos(*settings, f"data.image_size={size * 3 // 2}")["fits"]
    assert not any("max_length" in change for change in plan["changes_that_fit"])


@pytest.mark.slow
def test_a_frozen_tower_costs_time_once_and_an_adapted_one_in_each_epoch(plan_on_photos):
    def seconds(epochs, *words):
        return plan_on_photos("data.image_size=512", f"train.epochs={epochs}", *words)["seconds"]

    later_epoch = seconds(2) - seconds(1)
    tower = seconds(1) - later_epoch
    assert 0.05 * later_epoch < tower < later_epoch
    assert seconds(2, "lora.vision=true") - seconds(1, "lora.vision=true") > later_epoch + 3 * tower
