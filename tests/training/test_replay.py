"""`train.replay` mixes in general prompts, with the answers of the model that the run began with."""

import json

import numpy as np
import pytest
import transformers

import macft
from macft import MacftError
from macft.checksums import checksum
from macft.data.examples import Examples
from macft.data.general import replay_prompts, short_chats
from macft.recipe_files import load_recipe
from macft.training import replay, trainer
from macft.training.setup import set_up
from tests.support import oracle, runs, samples, tiny, tiny_vision
from tests.support.machines import TORCH, needs_mlx
from tests.support.ranks import as_words, launch

ANSWERS = "replay-answers.jsonl"
REPLAY = {"train__replay": 0.25, "train__max_new_tokens": 4}
TEXTS = [{"text": f"the sea and the tides, part {number}"} for number in range(12)]


@pytest.fixture(autouse=True)
def _few_prompts(monkeypatch):
    monkeypatch.setattr("macft.tasks.datasets.replay.replay_prompts", lambda: replay_prompts()[:40])


@pytest.fixture
def trained(monkeypatch):
    """Lists the examples of every step, as (prompt, tokens in the loss), by row."""
    sequences = {}
    step_batch = trainer.step_batch

    def recorded(run, step):
        batch = step_batch(run, step)
        for index in batch.indices:
            (span,) = batch.examples.spans(index)
            tokens = batch.examples.tokens[span]
            keys = batch.examples.keys[span]
            assert np.array_equal(tokens[keys >= 0], keys[keys >= 0])  # Only an image's tokens have other keys.
            in_loss = batch.examples.loss_mask[span]
            sequences[int(batch.examples.rows[index])] = (tokens[~in_loss].tolist(), tokens[in_loss].tolist())
        return batch

    monkeypatch.setattr(trainer, "step_batch", recorded)
    return sequences


@pytest.fixture
def generated(monkeypatch):
    """Lists how many answers are generated, each time that the starting model is loaded."""
    counts = []
    load_teacher = replay.load_teacher
    monkeypatch.setattr(replay, "load_teacher", lambda planned: counts.append(planned.answers) or load_teacher(planned))
    return counts


def answers_of(run):
    return [json.loads(line) for line in (run / ANSWERS).read_bytes().splitlines()]


def prompt_tokens(model, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return tokenizer.apply_chat_template([samples.user(text)], add_generation_prompt=True, return_dict=False)


@pytest.mark.slow_except("lora")
@pytest.mark.parametrize("case", ["lora", "full", "4 bits", "streamed", "lora.init", "text"])
def test_steps_have_the_starting_models_greedy_answers(case, train, trained, llama, machine, tmp_path):
    init = oracle.saved(oracle.random_source(llama), tmp_path / "init") if case == "lora.init" else None
    settings = {
        "full": {"method": "full"},
        "4 bits": {"quantize": 4, "method": "dora"},
        "streamed": {"machine__stream": True},
        "lora.init": {"lora__init": init},
        "text": {"data__train": TEXTS},
    }.get(case, {})
    run = train(machine, **REPLAY, **settings, train__steps=3, data__valid="none")

    start = oracle.stock_model(llama, init, bits=settings.get("quantize"))
    expected = []
    for line in answers_of(run):
        prompt = prompt_tokens(llama, line["prompt"])
        expected.append((prompt, oracle.stock_answer(start, prompt, 4)))  # It is cut, and so has no end token.
    row_count = len(settings.get("data__train", samples.chats()))
    assert expected and [sequence for row, sequence in sorted(trained.items()) if row >= row_count] == expected


@pytest.mark.slow
def test_an_answer_that_ends_has_its_end_token_and_one_that_is_cut_has_none(train, trained, llama, tmp_path):
    rows = [{"prompt": prompt, "completion": "Aye"} for prompt in replay_prompts()[:16]]
    terse = train(method="full", data__train=rows, data__valid="none", train__steps=20) / "model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    aye = tokenizer.encode("Aye")
    for limit, expected in ((8, [*aye, tokenizer.eos_token_id]), (len(aye), aye)):
        trained.clear()
        train(model=terse, train__replay=0.25, train__max_new_tokens=limit, train__steps=3)
        assert {tuple(answer) for row, (_, answer) in trained.items() if row >= 24} == {tuple(expected)}


@pytest.mark.parametrize(("rows", "share", "count"), [(24, 0.25, 8), (24, 0.2, 6), (60, 0.5, 60)])
def test_it_is_that_share_of_each_epoch(rows, share, count, llama):
    settings = {"model": llama, "data.train": samples.chats(rows), "data.valid": "none", "train.replay": share}
    setup = set_up(load_recipe(settings))
    for epoch in range(3):
        epoch_rows = setup.dataset.train.rows[setup.order.epoch(epoch)]
        assert sorted(epoch_rows[epoch_rows < rows]) == list(range(rows))
        assert len(epoch_rows) == rows + count
    assert setup.steps == 3 * -(-(rows + count) // 8)


@pytest.mark.slow
def test_a_resume_is_exact_and_an_extension_adds_only_the_new_answers(train, generated, machine, tmp_path):
    unbroken = train(machine, **REPLAY)
    run = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        train(machine, **REPLAY, output=run, callback=runs.stop_at(2))
    with pytest.raises(MacftError, match=r"train\.replay was 0\.25 and is now 0\.5"):
        train(machine, **REPLAY | {"train__replay": 0.5}, output=run)
    runs.assert_same_run(train(machine, **REPLAY, output=run), unbroken, machine)
    first_answers = answers_of(run)
    assert generated == [len(first_answers)] * 2

    train(machine, **REPLAY, output=run, train__steps=14, extend=True)
    assert all(line in answers_of(run) for line in first_answers)
    assert generated[2:] == [len(answers_of(run)) - len(first_answers)]

    (run / ANSWERS).write_text("mine")
    with pytest.raises(MacftError, match="which has changed since"):
        train(machine, **REPLAY, output=run, train__steps=15, extend=True)
    assert (run / ANSWERS).read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("case", ["images", "documents in a mix", "new tokens"])
def test_it_goes_with_other_features_and_resumes_from_the_stored_recipe(
    case, train, trained, tiny_vision_model, chats, tmp_path
):
    settings = {"new_tokens": ["<sail>"]}
    if case == "images":
        tiny_vision.picture(0).save(tmp_path / "0.png")
        rows = [{"image": "0.png", "prompt": f"Question {number}?", "completion": "Yes."} for number in range(8)]
        data = samples.write_rows(tmp_path / "images.jsonl", rows)
        settings = {"model": tiny_vision_model(), "data__train": data, "lora__vision": True}
    elif case == "documents in a mix":
        (tmp_path / "notes").mkdir()
        (tmp_path / "notes" / "sea.md").write_text("# The sea\n\nIt has tides.\n")
        settings = {"data__train": [{"path": str(tmp_path / "notes"), "repeat": 3}, str(chats)]}
    settings |= REPLAY | {"train__steps": 3}
    unbroken = train(**settings)
    trained_answers = [answer for _, answer in trained.values()]
    assert all(line["tokens"] in trained_answers for line in answers_of(unbroken))
    assert "general_loss" in json.loads((unbroken / "run.json").read_text())["result"]["measures"]

    with pytest.raises(KeyboardInterrupt):
        train(**settings, output=tmp_path / "run", callback=runs.stop_at(1))
    macft.train(tmp_path / "run" / "recipe.yaml")
    runs.assert_same_run(tmp_path / "run", unbroken, TORCH)


@pytest.mark.slow
def test_validation_and_the_report_have_only_the_users_rows(train):
    with_replay, without = (Examples.load(train(**changes) / "valid.safetensors") for changes in (REPLAY, {}))
    assert with_replay.fingerprint() == without.fingerprint()
    page = (train(**REPLAY, data__valid="none", report=True) / "report.html").read_text()
    assert "chats.jsonl, line 24" in page and "A general answer" in page


def test_data_and_plan_show_it(llama, chats):
    words = [f"model={llama}", f"data.train={chats}", "data.valid=none", "train.replay=0.25", "train.epochs=1"]
    data = runs.macft_cli("data", *words, "--show", 30, "--json").json
    assert data["rows"]["train"] == len(data["examples"]) == 24
    assert {example["split"] for example in data["examples"]} == {"train"}
    assert "train.replay" in runs.macft_cli("data", *words).out
    plan = runs.macft_cli("plan", *words, "--hardware", "m2-16gb", "--json").json
    assert plan["replay"]["answers"] == 8 and plan["longest_example"] > 128
    assert plan["seconds"] > plan["replay"]["seconds"] > 0
    assert "8 general prompts" in runs.macft_cli("plan", *words, "--hardware", "m2-16gb").out


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"data.train": samples.labelled(12)}, "task is classify"),
        ({"data.train": samples.pairs(4)}, "task is dpo"),
        ({"task": "distill"}, "task is distill"),
        ({"model": "base"}, "is a base model"),
        ({"model": "base", "data.train": TEXTS}, "is a base model"),
        ({"data.train": [{"prompt": "a", "completion": "b"}], "data.chat_template": "raw"}, "is raw"),
        ({"data.train": TEXTS, "data.max_length": 8}, "raise data.max_length"),
        ({"train.replay": 1}, "train.replay cannot be"),
    ],
)
def test_it_is_refused_where_it_has_no_meaning(settings, reason, llama, chats, tmp_path):
    if settings.get("model"):
        tiny.make_model(tmp_path / "base", tokenizer=tiny.byte_level_tokenizer(template=None))
    teacher = llama if settings.get("task") == "distill" else None
    with pytest.raises(MacftError, match=reason) as refusal:
        macft.train({"model": llama, "teacher": teacher, "data.train": chats, "train.replay": 0.2} | settings)
    assert "train.replay" in str(refusal.value)


def test_the_prompts_are_those_that_stored_runs_began_with():
    assert checksum("\n".join(replay_prompts()).encode()) == "320379244ed8daa482aef07393f3c5e9"


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "split"), [("torch", "layers"), pytest.param("mlx", "data", marks=needs_mlx)])
def test_ranks_give_one_ranks_answers_and_general_loss(backend, split, train, llama, chats, tmp_path, monkeypatch):
    monkeypatch.setattr("macft.tasks.datasets.replay.replay_prompts", replay_prompts)
    monkeypatch.setattr("macft.training.forgetting.short_chats", short_chats)
    settings = REPLAY | {"model": llama, "data__train": chats, "data__valid": 0.2, "lora__rank": 4}
    settings |= {"train__steps": 4, "train__batch_size": 4, "train__learning_rate": 3e-3}
    alone = train({"backend": backend, "device": "cpu"}, **settings)
    run = tmp_path / "ranks"
    process = launch(backend, as_words(settings | {"output": run, "machine__device": "cpu", "machine__split": split}))
    _, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    assert answers_of(run) == answers_of(alone)
    np.testing.assert_allclose(runs.losses_of(run), runs.losses_of(alone), atol=1e-4)
    actual, expected = (json.loads((path / "run.json").read_text())["result"]["measures"] for path in (run, alone))
    for moment in ("before", "after"):
        assert actual["general_loss"][moment] == pytest.approx(expected["general_loss"][moment], abs=1e-3)
