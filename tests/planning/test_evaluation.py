"""Evaluation's micro-batches are larger than training's, where they fit in the memory that a step has freed."""

from dataclasses import replace

import pytest

from macft.backends.choice import choose_device
from macft.planning.evaluation import max_eval_tokens
from macft.recipe import Machine
from macft.recipe_files import load_recipe
from macft.training.setup import set_up
from tests.support import runs, samples
from tests.support.machines import MLX, TORCH, needs_mlx
from tests.support.planning import LONG

DEEP = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 2, "num_hidden_layers": 24}
ROWS = [{"text": f"{number} {LONG[:150]}"} for number in range(32)]


def plan_of(model, **changes):
    recipe = load_recipe({"model": model, "data.train": ROWS, "train.batch_size": 1} | changes)
    return set_up(recipe).plan(choose_device(Machine(**TORCH)))


def test_only_a_deep_model_that_keeps_its_activations_has_room(tiny_model, llama):
    deep = plan_of(tiny_model(**DEEP))
    assert max_eval_tokens(deep) == 8 * deep.largest_tokens

    recomputing = plan_of(tiny_model(**DEEP), **{"machine.recompute": True})
    two_trained_layers = plan_of(tiny_model(**DEEP), **{"lora.layers": 2})
    for plan in (plan_of(llama), recomputing, two_trained_layers):
        assert max_eval_tokens(plan) == plan.largest_tokens


def test_a_large_vocabulary_leaves_no_room(tiny_model):
    plan = plan_of(tiny_model(**DEEP, vocab_size=50_000))
    assert max_eval_tokens(plan) == plan.largest_tokens


@pytest.mark.parametrize("setting", [{"async_eval": True}, {"cuda_graphs": True}, {"stream": 24}], ids=str)
def test_settings_that_hold_more_keep_trainings_size(setting, tiny_model):
    plan = plan_of(tiny_model(**DEEP))
    assert max_eval_tokens(replace(plan, runtime=replace(plan.runtime, **setting))) == plan.largest_tokens


@pytest.fixture
def validations(train, tiny_model, tmp_path):
    """Trains a deep model on one row at a time, and returns its steps and its validations."""
    rows = samples.write_rows(tmp_path / "rows.jsonl", ROWS)

    def run(machine):
        settings = {"data__train": rows, "data__valid": 0.5, "train__steps": 2, "train__batch_size": 1}
        folder = train(machine, model=tiny_model(**DEEP), **settings)
        return runs.steps_of(folder), [record for record in runs.read_metrics(folder) if "valid_loss" in record]

    return run


@pytest.mark.slow
def test_larger_micro_batches_give_the_same_loss(validations, machine, arrangements, monkeypatch):
    _, with_larger = validations(machine)
    assert max(len(arrangement.prefix_tree.sequences) for arrangement in arrangements) >= 4

    monkeypatch.setattr("macft.planning.evaluation._MULTIPLES", ())
    arrangements.clear()
    _, expected = validations(machine)
    assert max(len(arrangement.prefix_tree.sequences) for arrangement in arrangements) == 1
    for record, expected_record in zip(with_larger, expected, strict=True):
        assert record["valid_loss"] == pytest.approx(expected_record["valid_loss"], abs=1e-5)


@pytest.mark.slow
@needs_mlx
@pytest.mark.parametrize(("recompute", "has_a_fault"), [(False, False), (True, False), (True, True)])
def test_evaluation_stays_under_trainings_peak(recompute, has_a_fault, validations, monkeypatch, peak_of_this_test):
    if has_a_fault:
        monkeypatch.setattr("macft.training.startup.max_eval_tokens", lambda plan: 16 * plan.largest_tokens)
    steps, evaluations = validations(MLX | {"recompute": recompute})
    training_peak = max(record["peak_memory_bytes"] for record in steps)
    evaluation_peak = max(record["valid_peak_memory_bytes"] for record in evaluations)
    assert (evaluation_peak > training_peak) == has_a_fault
