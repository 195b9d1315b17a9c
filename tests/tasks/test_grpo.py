"""GRPO: its loss against TRL's, its rewards, and its runs."""

import html
import json
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import macft
from macft.adapters.starting_model import starting_model
from macft.data.examples import ExampleBuilder, Tokens
from macft.inference.loading import load_engine
from macft.recipe import Machine
from macft.recipe_files import load_recipe
from macft.runtime.engine import Engine
from macft.tasks.grpo import Grpo
from macft.tasks.scoring.generation_prompts import question_of
from macft.tasks.task import Rollouts
from macft.training.setup import open_data
from macft.training.step_batches import token_log_probs
from tests.support import facts, oracle, runs, samples
from tests.support.ranks import BACKENDS, launch
from tests.support.samples import assistant, user

REWARDS = np.array([[1.0, 0.0, 0.5], [2.0, 2.0, 2.0], [0.0, -3.0, 0.0]])
LETTERS = "def letters(answer, row): return answer.count(row['letter']) / (1 + len(answer))"
PROMPTS = [{"question": f"Say {n}", "letter": "e"} for n in range(20)]
SMALL = {"task": "grpo", "train__group_size": 4, "train__max_new_tokens": 5, "train__batch_size": 3}


@pytest.fixture
def words(llama, tmp_path):
    Path("rewards.py").write_text(LETTERS)
    settings = {"model": llama, "data.train": facts.write_csv(tmp_path / "prompts.csv", PROMPTS), "data.valid": 0.2}
    settings |= SMALL | {"reward": "rewards.py:letters", "lora.rank": 4, "train.learning_rate": 0.003, "train.steps": 8}
    return [f"{key.replace('__', '.')}={value}" for key, value in settings.items()]


def trls_gradient(base, adapter, prompts, answers, folder, **settings):
    """TRL's own advantages, masks and reference, for answers that it is handed in the place of drawing them."""
    datasets = pytest.importorskip("datasets")
    trl = pytest.importorskip("trl")
    policy = oracle.stock_model(base, adapter)
    rows = [{"prompt": prompt} for prompt in prompts for _ in range(3)]
    padded = torch.tensor([answer + [1] * (7 - len(answer)) for answer in answers])
    policy.generate = lambda input_ids, **_: torch.cat([input_ids, padded], 1)
    settings |= {"num_generations": 3, "per_device_train_batch_size": 9, "gradient_checkpointing": False}
    config = trl.GRPOConfig(str(folder), use_cpu=True, bf16=False, report_to="none", **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, padding_side="left")
    data = datasets.Dataset.from_list(rows)
    trainer = trl.GRPOTrainer(policy, lambda **_: REWARDS.ravel().tolist(), config, data, processing_class=tokenizer)
    if "ref" in policy.peft_config:  # It would keep the adapter as it came for the reference.
        policy.delete_adapter("ref")
    policy.train()
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer.compute_loss(policy, trainer._generate_and_score_completions(rows))
    loss.backward()
    return loss.item(), oracle.stock_gradients(policy)


@pytest.mark.parametrize(
    ("family", "beta", "temperature"), [("llama", 0.0, 1.0), ("llama", 0.3, 0.7), ("gemma2", 0.3, 1.6)]
)
def test_loss_and_gradients_match_trls(family, beta, temperature, tiny_model, machine, tmp_path, request):
    base = tiny_model(family)
    prompts = ["What is the sun?", "Hi", "Tell me of the sea"]
    random = np.random.default_rng(0)
    answers = [
        random.integers(3, 300, 7).tolist() if n % 4 == 0 else [*random.integers(3, 300, n % 5).tolist(), 2]
        for n in range(9)
    ]
    source = oracle.random_source(base)
    builder = ExampleBuilder()
    expected = trls_gradient(
        base, oracle.saved(source, tmp_path / "a"), prompts, answers, tmp_path, beta=beta, temperature=temperature
    )
    for number, answer in enumerate(answers):
        prompt = source.model.tokenizer.encode([prompts[number // 3]])[0]
        builder.add(number // 3, Tokens(prompt + answer, bytearray(len(prompt)) + b"\1" * len(answer)))
    examples = builder.build()
    if family == "gemma2":
        request.getfixturevalue("sliced_head")
    with closing(load_engine(starting_model(source), Machine(**machine))) as engine:
        context = SimpleNamespace(
            roll_out=lambda _: Rollouts(examples, REWARDS, np.zeros((3, 3), bool)),
            reference_log_probs=partial(token_log_probs, engine),
        )
        step = Grpo(beta, temperature).step_batch(context, [0, 1, 2])
    task = step.task
    trained = step.indices
    assert trained == (list(range(9)) if beta else [0, 1, 6, 7, 8])
    with oracle.Harness(source, machine) as harness:
        for tokens in (1, 30, 2048):
            oracle.assert_same_gradient(
                harness.gradient(task, examples, step=trained, micro_batch_tokens=tokens), expected
            )


@pytest.mark.slow
def test_a_run_learns_its_reward_and_the_report_shows_its_answers(words, machine):
    words += [
        "train.steps=25",
        "train.learning_rate=0.01",
        "train.group_size=8",
        "output=run",
        *runs.machine_words(machine),
    ]
    result = runs.macft_cli("train", *words, "--json").json
    lines = runs.steps_of(Path("run"))
    assert result["metrics"]["valid_reward"] > result["start"]["valid_reward"] + 0.1
    assert {"reward", "reward_std", "answer_tokens"} <= lines[0].keys()
    assert "were cut off" in result["warnings"][-1]
    page = html.unescape(Path("run/report.html").read_text())
    assert all(
        text in page for text in ("Best answers", "Worst answers", "Completion length", ">Reward<", "prompts.csv, line")
    )
    assert runs.macft_cli("eval", "run").refused("--score")
    scored = runs.macft_cli(
        "eval", "run", "--score", "rewards.py:letters", "--max-tokens", 5, *runs.machine_words(machine), "--json"
    )
    assert scored.json["score"] == pytest.approx(result["metrics"]["valid_reward"])
    assert "loss" not in scored.json
    assert (
        runs.macft_cli("compare", "run", "--max-tokens", 2).status
        == runs.macft_cli("compare", "run", "run").status
        == 0
    )


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(words, machine):
    words += [
        "train.steps=30",
        "train.save_every=2",
        "train.beta=0.1",
        "lora.dropout=0.1",
        *runs.machine_words(machine),
    ]
    killed = runs.start_macft("train", *words, "output=run")
    runs.wait_for_step(killed, Path("run"), 5)
    killed.kill()
    killed.communicate()
    assert not Path("run/adapter").exists()
    for process in [runs.start_macft("train", *words, f"output={name}") for name in ("run", "whole")]:
        assert process.communicate()
        assert process.returncode == 0
    assert runs.adapter_gap(Path("run"), Path("whole")) == 0
    assert runs.steps_of(Path("run"))[-1]["kl"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_two_ranks_give_one_ranks_run(backend, words):
    words += ["train.steps=4", "train.beta=0.1", f"machine.backend={backend}", "machine.device=cpu"]
    alone = runs.macft_cli("train", *words, "output=alone", "--json").json
    process = launch(backend, [*words, "output=both"])
    assert process.communicate()
    assert process.returncode == 0
    for key in ("reward", "loss", "grad_norm"):
        np.testing.assert_allclose(
            *([line[key] for line in runs.steps_of(Path(run))] for run in ("both", "alone")), atol=1e-4
        )
    assert json.loads(Path("both/run.json").read_text())["result"]["metrics"] == pytest.approx(
        alone["metrics"], abs=1e-4
    )


@pytest.mark.slow
def test_groups_with_equal_rewards_cost_no_backward_pass_and_the_run_says_so(train, machine, monkeypatch):
    counts = []
    compute_gradient = Engine.compute_gradient

    def counted(engine, batch, *rest):
        counts.append(len(batch.indices))
        return compute_gradient(engine, batch, *rest)

    monkeypatch.setattr(Engine, "compute_gradient", counted)
    run = train(machine, data__train=facts.rows(), reward=["exact", "f1"], train__steps=2, **SMALL)
    assert counts == [0, 0]
    assert (
        "In 100% of the groups" in macft.train(run / "recipe.yaml", overrides={"data.train": facts.rows()}).warnings[-2]
    )
    evaluation = macft.load(run).evaluate(max_tokens=3)
    assert evaluation["reward"] == evaluation["untuned"]["reward"] == 0 < evaluation["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["1 / 0", "float('nan')"])
def test_a_reward_that_fails_names_its_row_and_the_run_resumes(failure, words):
    assert runs.macft_cli("train", *words, "output=whole").status == 0
    counting = f"calls = []\ndef letters(answer, row):\n    calls.append(1)\n    if len(calls) > 40: return {failure}\n"
    Path("rewards.py").write_text(counting + "    " + LETTERS.partition(": ")[2])
    outcome = runs.macft_cli("train", *words, "output=run")
    assert outcome.refused("prompts.csv, line", "rewards.py:letters")
    assert "after step 3, which is saved" in outcome.err
    Path("rewards.py").write_text(LETTERS)
    assert "Resuming after step 3" in runs.macft_cli("train", *words, "output=run").err
    assert runs.adapter_gap(Path("run"), Path("whole")) == 0


def test_every_way_of_writing_a_prompt_gives_the_same_question(llama):
    spellings = [
        {"question": "Two and two?", "answer": 4, "level": "easy"},
        {"Problem": "Two and two?", "Solution": "4"},
        {"prompt": [user("Two and two?")], "ground_truth": "4"},
        {"messages": [user("Two and two?")], "answer": "4"},
        {"messages": [user("Two and two?"), assistant("4")]},
    ]
    for row in spellings:
        model, _, dataset = open_data(
            load_recipe({"model": llama, "task": "grpo", "reward": "number", "data.train": [row]})
        )
        question = question_of(dataset.train, 0, model.tokenizer)
        assert (question.prompt, question.expected) == (macft.load(llama)._session.read_prompt("Two and two?").ids, "4")
        assert not dataset.reader.unused


def test_rows_that_a_reward_cannot_use_are_skipped_and_wrong_settings_refused(llama, tmp_path):
    rows = [{"question": "a", "answer": "4"}, {"question": "b", "answer": "four"}, {"question": "c"}, {"question": ""}]
    words = ["data", f"model={llama}", f"data.train={samples.write_rows(tmp_path / 'a.jsonl', rows)}"]
    skipped = runs.macft_cli(*words, "task=grpo", "reward=f1,Number", "--json").json["skipped"]
    assert sorted((row["line"], row["reason"][-30:]) for row in skipped) == [
        (2, "d the reward number needs that"), (3, ", and the reward f1 needs that"), (4, "the prompt is empty"),
    ]  # fmt: skip
    assert runs.macft_cli(*words, "task=grpo").refused("needs a reward")
    assert runs.macft_cli(*words, "reward=f1").refused("task=grpo only")
    assert runs.macft_cli(*words, "task=grpo", "reward=[f1, exakt]").refused("Unknown scorer 'exakt'")
    assert runs.macft_cli(*words, "task=grpo", "reward=f1", "train.group_size=1").refused("train.group_size")


def test_a_sweep_refuses_a_task_that_lacks_its_reward_before_it_trains_any(llama, chats):
    outcome = runs.macft_cli("sweep", f"model={llama}", f"data.train={chats}", "output=run", "--try", "task=sft,grpo")
    assert outcome.refused("needs a reward")
    assert not Path("run").exists()
