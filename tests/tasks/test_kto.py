"""KTO, against TRL's trainer."""

import json
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import macft
from macft.adapters.starting_model import starting_model
from macft.inference.loading import load_engine
from macft.recipe import Machine
from macft.recipe_files import load_recipe
from macft.tasks.kto import Kto, _mismatched_examples
from macft.training.setup import open_data
from tests.support import oracle, runs, samples
from tests.support.samples import assistant, user


def dataset_of(rows, model):
    return open_data(load_recipe({"model": model, "task": "kto", "data.train": rows, "data.valid": "none"}))[2]


def trls_gradient(base, adapter, rows, folder):
    """Also what it logs, and the rows in the order in which it pairs them."""
    datasets = pytest.importorskip("datasets")
    trl = pytest.importorskip("trl")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    plain = [
        row
        | {"prompt": tokenizer.apply_chat_template([user(row["prompt"])], add_generation_prompt=True, tokenize=False)}
        for row in rows
    ]
    settings = trl.KTOConfig(
        str(folder),
        beta=0.2,
        desirable_weight=1.5,
        undesirable_weight=0.7,
        per_device_train_batch_size=len(rows),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
    )
    policy = oracle.stock_model(base, adapter)
    data = datasets.Dataset.from_list(plain)
    trainer = trl.KTOTrainer(policy, oracle.stock_model(base), settings, train_dataset=data, processing_class=tokenizer)
    with torch.enable_grad():
        loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
        loss.backward()
    logged = {name: values[0] for mode in trainer._metrics.values() for name, values in mode.items()}
    return (
        (loss.item(), oracle.stock_gradients(policy)),
        logged,
        list(datasets.Dataset.from_list(rows).shuffle(seed=settings.seed)),
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("sign", [1, -1])
def test_loss_and_gradients_match_trls_under_any_split(sign, llama, machine, tmp_path):
    """One of the two adapters has a KL estimate above 0, and the other's is clamped."""
    answers = ["Aye, until noon.", "I do not know.", "The sea", "No", "It be the star that warms our world."]
    rows = [{"prompt": f"Is tide {n} in?", "completion": text, "label": n % 2 == 0} for n, text in enumerate(answers)]
    source = oracle.random_source(llama)
    scaled = {name: values * (0.3 * sign if "lora_B" in name else 1) for name, values in source.adapter.tensors.items()}
    source = replace(source, adapter=replace(source.adapter, tensors=scaled))
    expected, logged, rows = trls_gradient(llama, oracle.saved(source, tmp_path / "adapter"), rows, tmp_path)
    assert (logged["kl"] > 0) == (sign == 1)

    examples = dataset_of(rows, llama).train
    task = Kto(0.2, np.array([0.7, 1.5]))
    with closing(load_engine(starting_model(source), Machine(**machine))) as engine:
        examples = replace(examples, reference=task.reference(engine, examples))
    with closing(load_engine(source, Machine(**machine))) as engine:
        step = task.step_batch(SimpleNamespace(examples=examples, model=engine), [3, 0, 4, 1, 2])
        margin = task.metrics(examples, task.score(engine, examples))["reward_margin"]
    assert (step.metrics["kl"], margin) == pytest.approx((logged["kl"], logged["rewards/margins"]), abs=1e-4)
    with oracle.Harness(source, machine) as harness:
        for tokens in (1, 60, 2048):
            gradient = harness.gradient(step.task, examples, step=step.indices, micro_batch_tokens=tokens)
            oracle.assert_same_gradient(gradient, expected)


@pytest.mark.slow
def test_a_run_raises_the_good_answers_and_lowers_the_bad(train, machine):
    settings = {"task": "kto", "data__train": samples.rated(40), "data__valid": 0.4, "train__steps": 8}
    run = train(machine, report=True, train__class_weights={"true": 1, "false": 1.2}, **settings)
    result = json.loads((run / "run.json").read_text())["result"]
    assert result["start"]["valid_loss"] == pytest.approx(0.5)
    assert result["measures"]["reward_margin"]["change"] == "better"
    assert {"kl", "reward_margin"} <= runs.steps_of(run)[0].keys()
    assert "I do not know" not in (run / "report.html").read_text()  # No bad answer is shown as the one to give.
    scored = macft.load(run, machine=machine).evaluate(score="f1", max_tokens=2)
    assert scored["reward_margin"] == pytest.approx(result["metrics"]["valid_reward_margin"], abs=1e-4)
    assert scored["rows"] == 8


def test_rows_as_people_save_them_give_the_same_examples(llama, tmp_path):
    plain = [
        {"prompt": "Hi", "completion": "Ahoy", "label": True},
        {"prompt": "Hi", "completion": "No", "label": False},
    ]
    chats = [{"messages": [user("Hi"), assistant(row["completion"])], "kto_tag": int(row["label"])} for row in plain]
    (tmp_path / "rows.csv").write_text("Prompt;Completion;Label\nHi;Ahoy;TRUE\nHi;No;FALSE\nHi;Who knows;\n")
    assert len({dataset_of(rows, llama).train.fingerprint() for rows in (plain, chats, tmp_path / "rows.csv")}) == 1


def test_only_a_chats_last_answer_has_the_label(llama):
    rows = [{"messages": [user("Hi"), assistant("Ahoy"), user("Well?"), assistant("No")], "label": False}]
    dataset = dataset_of(rows, llama)
    trained = dataset.train.tokens[dataset.train.loss_mask].tolist()
    assert dataset.reader.model.tokenizer.decode(trained) == "No<|im_end|>"


@pytest.mark.parametrize(
    ("row", "phrase"),
    [
        ({"prompt": "Hi", "completion": "Ahoy"}, "needs a label column"),
        ({"prompt": "Hi", "completion": "Ahoy", "label": "good"}, "line 1: the label 'good'"),
        ({"text": "Ahoy", "label": True}, "plain text"),
    ],
)
def test_other_rows_are_refused(row, phrase, llama):
    with pytest.raises(macft.MacftError, match=phrase):
        dataset_of([row], llama)


def test_another_answer_to_the_same_prompt_is_no_mismatch(llama):
    rows = [{"prompt": prompt, "completion": f"{prompt}{n}", "label": n} for prompt in "ab" for n in (0, 1)]
    dataset = dataset_of(rows, llama)
    mismatched = _mismatched_examples(dataset.train, range(4))
    decode = dataset.reader.model.tokenizer.decode
    assert decode(mismatched.tokens[mismatched.loss_mask].tolist(), markers=False) == "b1b1a1a1"
