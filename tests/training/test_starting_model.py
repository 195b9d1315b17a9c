"""Before, `--untuned` and the reference of DPO and GRPO are one model, whatever else a run uses."""

import json
import random
import shutil

import numpy as np
import pytest
import yaml

import macft
from macft import MacftError
from macft.models.weights.tensor_files import read_tensors
from tests.support import oracle, runs, samples
from tests.support.machines import MACHINES

ROWS = {
    "sft": samples.chats(16),
    "classify": samples.labelled(16),
    "multilabel": samples.multilabelled(16),
    "dpo": samples.pairs(16),
    "orpo": samples.pairs(16),
    "grpo": samples.chats(16),
    "kto": samples.rated(16),
}
NEW_TOKENS = ["Arr, matey", "know that", "ocean tides", "e"]


def random_case(seed):
    """Each task comes in turn, and the rest is drawn."""
    draw = random.Random(seed)
    task = list(ROWS)[seed % len(ROWS)]
    method = ("lora", "dora", "full")[(seed + seed // len(ROWS)) % 3]
    return {
        "task": task,
        "method": method,
        "machine": draw.choice(sorted(MACHINES)),
        "new_tokens": NEW_TOKENS if draw.random() < 0.6 else [],
        "has_init": method != "full" and draw.random() < 0.6,
        "quantize": draw.choice(["none", 4, 8]) if method != "full" else "none",
        "is_tied": draw.random() < 0.5,
        "stops": sorted(draw.sample(range(1, 4), 2)),
    }


def numbers(measures):
    return {name: value for name, value in measures.items() if isinstance(value, float)}


@pytest.mark.parametrize(
    "seed", [seed if seed == 3 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(21)]
)
def test_any_combination_has_one_start_and_one_result(seed, train, tiny_model, tmp_path):
    case = random_case(seed)
    task = case["task"]
    machine = dict(MACHINES[case["machine"]])
    base = tiny_model(tie_word_embeddings=case["is_tied"])
    valid = samples.write_rows(tmp_path / "valid.jsonl", ROWS[task][12:])
    settings = {key: case[key] for key in ("task", "method", "new_tokens", "quantize")}
    settings |= {"model": base, "data__train": ROWS[task][:12], "data__valid": valid, "train__batch_size": 2}
    settings |= {"train__steps": 5, "train__schedule": "constant", "train__warmup": 0, "train__eval_every": 1000}
    if case["has_init"]:
        settings["lora__init"] = oracle.saved(oracle.random_source(base), tmp_path / "init")
    if task == "grpo":
        settings |= {"reward": "f1", "train__group_size": 2, "train__max_new_tokens": 6}
        settings |= {"train__beta": 0.1} if case["method"] != "full" else {}

    has_reference = task in ("dpo", "kto")
    if has_reference:
        # A longer run scores its references in other batches. Adam would magnify that rounding in a tiny gradient.
        machine["micro_batch_tokens"] = 1
    untrained = train(machine, **settings | {"train__learning_rate": 0, "train__steps": 2})
    for name, measure in json.loads((untrained / "run.json").read_text())["result"]["measures"].items():
        was_tied = has_reference and name == "reward_accuracy"  # The verdict takes a tie at the start for chance.
        assert measure["after"] == pytest.approx(0 if was_tied else measure["before"], rel=1e-5, abs=1e-6), name
    for step in runs.steps_of(untrained):
        assert abs(step["reward_margin"] if has_reference else step.get("kl", 0)) < 1e-5
    with macft.load(untrained, machine=machine) as model:
        tuned = numbers(model.evaluate(valid, max_tokens=6))
        assert tuned == pytest.approx(numbers(model.evaluate(max_tokens=6, tuned=False)), rel=1e-4, abs=1e-5)

    unbroken = train(machine, **settings)
    result = json.loads((unbroken / "run.json").read_text())["result"]
    with macft.load(unbroken, machine=machine) as model:
        after, before = (numbers(model.evaluate(max_tokens=6, tuned=tuned)) for tuned in (True, False))
        assert numbers(model.evaluate(valid, max_tokens=6)) == pytest.approx(after, rel=1e-4, abs=1e-5)
    for evaluated, recorded in ((after, result["metrics"]), (before, result["start"])):
        expected = {key.removeprefix("valid_"): value for key, value in recorded.items() if key.startswith("valid_")}
        assert {name: evaluated[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)

    # It is interrupted, extended before it has finished, interrupted again, finished, and extended once more.
    broken = settings | {"output": tmp_path / "broken"}
    with pytest.raises(KeyboardInterrupt):
        train(machine, runs.stop_at(case["stops"][0]), **broken | {"train__steps": 3})
    with pytest.raises(KeyboardInterrupt):
        train(machine, runs.stop_at(case["stops"][1]), extend=True, **broken | {"train__steps": 4})
    train(machine, **broken | {"train__steps": 4})
    train(machine, extend=True, **broken)
    np.testing.assert_allclose(runs.losses_of(broken["output"]), runs.losses_of(unbroken), rtol=1e-5, atol=1e-6)
    ends = [read_tensors(run / "checkpoints/step-5/adapter_model.safetensors") for run in (unbroken, broken["output"])]
    for name, values in ends[0].items():
        np.testing.assert_allclose(ends[1][name], values, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "full"])
def test_dpo_with_new_tokens_that_learns_nothing_prefers_nothing(method, train, tmp_path):
    pairs = samples.write_rows(tmp_path / "pairs.jsonl", samples.pairs())
    run = train(data__train=pairs, method=method, new_tokens=NEW_TOKENS, train__learning_rate=0, train__steps=1)
    for source in (run, run / ("model" if method == "full" else "adapter")):
        metrics = macft.load(source).evaluate(pairs)
        assert metrics["reward_accuracy"] == 0
        assert metrics["loss"] == pytest.approx(np.log(2), abs=1e-5)


@pytest.mark.slow
def test_an_adapter_away_from_its_run_finds_its_new_tokens_first_rows(train, chats, tmp_path):
    run = train(new_tokens=NEW_TOKENS, quantize=4)
    alone = shutil.copytree(run / "adapter", tmp_path / "alone")
    before = macft.load(run).evaluate(chats, tuned=False)["loss"]
    assert macft.load(alone).evaluate(chats, tuned=False)["loss"] == pytest.approx(before, rel=1e-6)


def test_a_merged_model_does_not_pass_for_its_own_start(train, chats):
    merged = macft.export(train(train__steps=1), to="hf", out="merged")
    with pytest.raises(MacftError, match="Use its run folder"):
        macft.load(merged).evaluate(chats, tuned=False)


def test_a_damaged_start_is_not_taken_for_the_start(train):
    run = train(new_tokens=NEW_TOKENS, train__steps=1)
    (run / "start.safetensors").unlink()
    assert runs.macft_cli("eval", run, "--untuned").refused("start.safetensors")


@pytest.fixture
def init(llama, tmp_path):
    return oracle.saved(oracle.random_source(llama, layers=1, targets=["q_proj", "v_proj"]), tmp_path / "init")


@pytest.mark.parametrize(
    ("setting", "adapters_value"),
    [("rank=8", "4"), ("rank=16", "4"), ("alpha=32", "6"), ("layers=all", "[1]"), ("targets=all", "[q_proj,v_proj]")],
)
def test_lora_init_refuses_another_shape(setting, adapters_value, init, llama, chats):
    words = ["train", f"model={llama}", f"data.train={chats}", f"lora.init={init}", "output=run"]
    assert runs.macft_cli(*words, f"lora.{setting}").refused(f"lora.{setting.partition('=')[0]}={adapters_value}")


def test_lora_init_takes_its_own_shape_however_it_is_spelled_and_records_it(init, train):
    for settings in ({}, {"lora__layers": 1, "lora__targets": ["self_attn.v_proj", "q_proj"], "lora__alpha": 6}):
        run = train(lora__init=init, train__steps=1, **settings)
        recorded = yaml.safe_load((run / "recipe.yaml").read_text())["lora"]
        assert recorded.items() >= {"rank": 4, "alpha": 6, "layers": [1], "targets": ["q_proj", "v_proj"]}.items()
    assert runs.macft_cli("train", run / "recipe.yaml", "--json").json["steps"] == 1


def test_a_model_with_an_adapter_beside_it_is_trained_as_it_is_scored(init, train, llama, chats):
    shutil.copytree(llama, init, dirs_exist_ok=True)
    with pytest.raises(MacftError, match=r"lora\.init="):
        train(model=init)
    run = train(model=init, lora__init=init, data__valid=chats, train__steps=1)
    start = json.loads((run / "run.json").read_text())["result"]["start"]
    assert start["valid_loss"] == pytest.approx(macft.load(init).evaluate(chats)["loss"], rel=1e-5)
