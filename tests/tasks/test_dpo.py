"""DPO, against TRL."""

import signal

import numpy as np
import pytest
import transformers

import macft
from macft.recipe_files import load_recipe
from macft.runs.metrics_log import read_metrics
from macft.tasks.dpo import Dpo
from macft.training.setup import open_data
from tests.support import oracle, runs, samples


def examples_of(rows, model):
    return open_data(load_recipe({"model": model, "data.train": rows, "data.valid": "none"}))[2].train


def test_loss_and_gradients_match_trls_dpo_trainer(llama, machine, tmp_path):
    from dataclasses import replace

    datasets = pytest.importorskip("datasets")
    trl = pytest.importorskip("trl")
    rows = samples.pairs(4)
    source = oracle.random_source(llama)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    plain = [
        {"prompt": tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False)}
        | {side: row[side][0]["content"] for side in ("chosen", "rejected")}
        for row in rows
    ]
    settings = trl.DPOConfig(
        str(tmp_path), beta=0.2, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none"
    )
    policy = oracle.stock_model(llama, oracle.saved(source, tmp_path / "adapter"))
    data = datasets.Dataset.from_list(plain)
    trainer = trl.DPOTrainer(
        policy, oracle.stock_model(llama), settings, train_dataset=data, processing_class=tokenizer
    )
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()

    examples = examples_of(rows, llama)
    task = Dpo(0.2)
    with macft.load(llama, machine=machine) as base:
        examples = replace(examples, reference=base._session.engine.results(task, examples)[:, 0])
    with oracle.Harness(source, machine) as harness:
        for tokens in (1, 2048):
            gradient = harness.gradient(task, examples, micro_batch_tokens=tokens, loss_chunk=16)
            oracle.assert_same_gradient(gradient, (loss.item(), oracle.stock_gradients(policy)))
        pair = harness.batcher(1).arrange(examples, [0])
    assert pair.prefix_tree.shared_lengths[1] >= len(tokenizer(plain[0]["prompt"]).input_ids)


def test_every_way_of_writing_a_pair_gives_the_same_tokens(llama):
    rows = samples.pairs(3)
    spellings = [
        [{key: value[0]["content"] for key, value in row.items()} for row in rows],
        [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in rows],
        [
            {"prompt": row["prompt"][0]["content"]}
            | {side: row["prompt"] + row[side] for side in ("chosen", "rejected")}
            for row in rows
        ],
        [
            {"conversations": [{"from": "human", "value": row["prompt"][0]["content"]}]}
            | {side: {"from": "gpt", "value": row[side][0]["content"]} for side in ("chosen", "rejected")}
            for row in rows
        ],
    ]
    assert {examples_of(spelled, llama).fingerprint() for spelled in spellings} == {
        examples_of(rows, llama).fingerprint()
    }


def test_plain_pairs_with_no_prompt_train_what_differs(llama):
    examples = examples_of([{"chosen": "The sky is blue.", "rejected": "The sky is green."}], llama)
    decode = transformers.AutoTokenizer.from_pretrained(llama).decode
    assert [decode(examples.tokens[s][examples.loss_mask[s]]) for s in examples.spans(0)] == [
        " blue.<|im_end|>",
        " green.<|im_end|>",
    ]


@pytest.mark.slow
def test_a_run_from_a_supervised_one_learns_and_resumes_exactly(train, machine, tmp_path):
    settings = {
        "data__train": samples.pairs(),
        "lora__init": train(machine, quantize=4),
        "quantize": 4,
        "train__steps": 10,
    }
    unbroken = train(machine, **settings)
    assert runs.losses_of(unbroken)[0] == pytest.approx(np.log(2), abs=1e-4)
    last = read_metrics(unbroken)[-1]
    assert last["valid_reward_accuracy"] == 1
    assert runs.steps_of(unbroken)[-1]["reward_margin"] > 0

    with pytest.raises(KeyboardInterrupt):
        train(
            machine,
            lambda record: record["step"] == 4 and signal.raise_signal(signal.SIGINT),
            output=tmp_path / "run",
            **settings,
        )
    assert runs.adapter_gap(train(machine, output=tmp_path / "run", **settings), unbroken) <= (
        0 if machine["device"] == "cpu" else 1e-3
    )

    with macft.load(unbroken, machine=machine) as model:
        assert model.evaluate()["loss"] == pytest.approx(last["valid_loss"], rel=1e-3)
        assert model.evaluate(samples.pairs())["reward_accuracy"] == 1
