"""ORPO, against TRL."""

import numpy as np
import pytest
import transformers

import macft
from macft.recipe_files import load_recipe
from macft.tasks.orpo import Orpo
from macft.training.setup import open_data
from tests.support import oracle, runs, samples


def test_loss_and_gradients_match_trls_orpo_trainer(llama, machine, tmp_path):
    datasets = pytest.importorskip("datasets")
    orpo = pytest.importorskip("trl.experimental.orpo")
    rows = samples.pairs(4)
    source = oracle.random_source(llama)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    plain = [
        {"prompt": tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False)}
        | {side: row[side][0]["content"] for side in ("chosen", "rejected")}
        for row in rows
    ]
    settings = orpo.ORPOConfig(
        str(tmp_path), beta=0.7, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none"
    )
    adapter = oracle.saved(source, tmp_path / "adapter")
    policy = oracle.stock_model(llama, adapter)
    trainer = orpo.ORPOTrainer(
        policy, settings, train_dataset=datasets.Dataset.from_list(plain), processing_class=tokenizer
    )
    loss, trl_metrics = trainer.get_batch_loss_metrics(policy, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()

    recipe = load_recipe({"model": llama, "task": "orpo", "data.train": rows, "data.valid": "none"})
    examples = open_data(recipe)[2].train
    task = Orpo(0.7)
    with oracle.Harness(source, machine) as harness:
        for tokens in (1, 2048):
            gradient = harness.gradient(task, examples, micro_batch_tokens=tokens, loss_chunk=16)
            oracle.assert_same_gradient(gradient, (loss.item(), oracle.stock_gradients(policy)))
        totals = harness.model_runner.loss_totals()
    with macft.load(adapter, machine=machine) as model:
        metrics = task.metrics(examples, model._session.engine.results(task, examples))
    expected = {
        "loss": loss.item(),
        "reward_margin": trl_metrics["rewards/margins"],
        "reward_accuracy": trl_metrics["rewards/accuracies"],
    }
    assert totals == pytest.approx(expected, abs=1e-4)
    assert metrics == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_run_learns_its_preferences_and_eval_gives_its_measures(train, machine, tmp_path):
    data = samples.write_rows(tmp_path / "pairs.jsonl", samples.pairs())
    run = train(machine, task="orpo", data__train=data, train__steps=12, train__beta=1, report=True)
    margins = [line["reward_margin"] for line in runs.steps_of(run)]
    result = macft.train(run / "recipe.yaml")
    assert np.mean(margins[-3:]) > np.mean(margins[:3])
    assert "<|im_" not in (run / "report.html").read_text()
    model = macft.load(run, machine=machine)
    assert model.evaluate()["loss"] == pytest.approx(result.metrics["valid_loss"], rel=1e-5)
    assert model.evaluate(data)["rows"] == 24
    with pytest.raises(macft.MacftError, match="above 0 for orpo"):
        train(task="orpo", data__train=data, train__beta=0)
