"""Training on questions about documents: the steps share the documents, and everything else follows."""

import numpy as np
import pytest

import macft
from macft.backends.choice import choose_device
from macft.data.examples import ExampleBuilder, Tokens
from macft.planning.planner import MAX_MICRO_BATCH_TOKENS
from macft.recipe import Machine
from macft.recipe_files import load_recipe
from macft.tasks.sft import Supervised
from macft.training.setup import set_up
from tests.support import oracle, planning, runs, samples
from tests.support.documents import questions_about
from tests.support.families import KINDS, with_experts
from tests.support.machines import MLX, TORCH, needs_mlx
from tests.support.ranks import as_words, launch
from tests.support.tiny import VOCABULARY


@pytest.fixture
def questions(tmp_path):
    return samples.write_rows(tmp_path / "questions.jsonl", questions_about())


def branching_examples(document_length):
    """Returns rows with one system prompt, of which three share one document, two another, and one has its own."""
    random = np.random.default_rng(0)

    def tokens(count):
        return random.integers(3, VOCABULARY, count).tolist()

    system_prompt = tokens(5)
    documents = [tokens(document_length + extra) for extra in (0, 37, -50)]
    builder = ExampleBuilder()
    for row, document in enumerate([0, 1, 0, 2, 1, 0]):
        ids = system_prompt + documents[document] + tokens(4 + row)
        loss_mask = random.random(len(ids)) < 0.2
        loss_mask[0] = False
        loss_mask[-1] = True
        builder.add(row, Tokens(ids, bytearray(loss_mask.tobytes())))
    return builder.build()


def assert_pefts_gradient_with_two_prefixes(folder, machine, examples, tmp_path):
    source = with_experts(folder)
    stock = oracle.stock_model(folder, oracle.saved(source, tmp_path / "adapter"))
    loss = oracle.stock_loss(stock, examples)
    loss.backward()
    with oracle.Harness(source, machine) as ours:
        if ours.spec.family.runs_on_distinct_tokens:
            groups = ours.batcher(1).arrange(examples, range(len(examples))).layout.groups
            query_starts = {group.keys.shape[1] - group.queries.shape[1] for group in groups}
            assert len(query_starts) == 3
        gradient = ours.gradient(Supervised(), examples, micro_batch_tokens=4096)
    oracle.assert_same_gradient(gradient, (loss.item(), oracle.stock_gradients(stock)))


@pytest.mark.slow_except("llama")
@pytest.mark.parametrize("family", ["llama", "gemma2", *KINDS])
def test_a_step_with_several_prefixes_gives_pefts_gradient(family, tiny_model, machine, tmp_path):
    assert_pefts_gradient_with_two_prefixes(tiny_model(family), machine, branching_examples(200), tmp_path)


@pytest.mark.slow
@needs_mlx
def test_it_does_so_with_metals_layout_too(llama, as_on_a_mac, tmp_path):
    assert_pefts_gradient_with_two_prefixes(llama, MLX, branching_examples(740), tmp_path)


@pytest.mark.slow
def test_training_computes_fewer_tokens_unless_grouping_is_off(train, arrangements, tmp_path):
    questions = samples.write_rows(tmp_path / "questions.jsonl", questions_about(documents=16))
    computed = {}
    for setting in ("auto", False):
        arrangements.clear()
        run = train(
            data__train=questions,
            data__valid="none",
            train__steps=3,
            train__batch_size=8,
            train__group_by_prefix=setting,
        )
        assert f"group_by_prefix: {str(bool(setting)).lower()}" in (run / "recipe.yaml").read_text()
        computed[setting] = sum(arrangement.prefix_tree.token_count for arrangement in arrangements)
    assert computed["auto"] < 0.6 * computed[False]


@pytest.mark.slow
@needs_mlx
def test_the_run_is_the_same_on_each_backend_under_any_split_on_two_ranks_and_after_a_resume(
    train, llama, questions, tmp_path
):
    settings = {"data__train": questions, "train__batch_size": 8, "train__steps": 7, "lora__dropout": 0.1}
    unbroken = train(**settings)
    with pytest.raises(KeyboardInterrupt):
        train(callback=runs.stop_at(4), output=tmp_path / "resumed", **settings)
    runs.assert_same_run(train(output=tmp_path / "resumed", **settings), unbroken, TORCH)

    on_mlx = train(MLX, machine__micro_batch_tokens=200, machine__stream=True, **settings)
    settings |= {"model": llama, "data__valid": 0.2, "lora__rank": 4, "train__learning_rate": 3e-3}
    process = launch("torch", [*as_words(settings), f"output={tmp_path / 'ranks'}", "machine.device=cpu"])
    _, err = process.communicate(timeout=180)
    assert process.returncode == 0, err
    for run in (on_mlx, tmp_path / "ranks"):
        np.testing.assert_allclose(runs.losses_of(run), runs.losses_of(unbroken), atol=1e-4)


def test_an_encoder_keeps_the_plain_shuffle(tiny_model, tmp_path):
    rows = []
    for number, row in enumerate(questions_about()):
        rows.append({"text": row["messages"][0]["content"], "label": "abcd"[number // 6]})
    data = {"data.train": samples.write_rows(tmp_path / "rows.jsonl", rows), "data.valid": "none"}
    assert set_up(load_recipe({"model": tiny_model(), **data})).order.groups.sizes.tolist() == [4] * 6
    assert set_up(load_recipe({"model": tiny_model("bert"), **data})).order.groups is None


def test_macft_data_counts_the_groups(llama, questions, chats):
    words = ["data", f"model={llama}", "data.valid=none"]
    summary = runs.macft_cli(*words, f"data.train={questions}", "--json").json
    assert summary["prefix_groups"]["groups"] == 6
    assert summary["prefix_groups"]["examples"] == 24
    assert 0.4 < summary["prefix_groups"]["saved_tokens"] / summary["tokens"] < 0.75
    assert "24 examples share a long prefix, in 6 groups" in runs.macft_cli(*words, f"data.train={questions}").out
    assert runs.macft_cli(*words, f"data.train={chats}", "--json").json["prefix_groups"] is None


@pytest.mark.parametrize("words", [300, 3000], ids=["passages", "documents longer than a micro-batch"])
def test_the_plan_takes_less_time(words, tmp_path):
    config = planning.LLAMA_7B | {"num_hidden_layers": 2, "max_position_embeddings": 16384}
    rows = questions_about(documents=12, words=words)

    def plan(*settings):
        return planning.plan(tmp_path, config, rows, "--hardware", "m3-max-64gb", "data.valid=none", *settings).json

    grouped = plan()
    assert (grouped["longest_example"] > 4096) == (words == 3000)
    assert grouped["seconds"] < 0.5 * plan("train.group_by_prefix=false")["seconds"]


def test_the_plan_holds_the_step_with_the_most_distinct_tokens(llama, tmp_path, monkeypatch):
    """Its examples are short and share nothing, so it is not among the steps with the most tokens."""
    monkeypatch.setattr("macft.planning.workload._STEPS_WITH_MOST_TOKENS", 2)
    rows = questions_about(documents=12, words=90)
    for number in range(24):
        rows.append({"messages": [samples.user(f"{number} " + "ocean " * 80), samples.assistant(str(number))]})
    recipe = load_recipe({"model": llama, "data.train": samples.write_rows(tmp_path / "rows.jsonl", rows)})
    setup = set_up(recipe)
    plan = setup.plan(choose_device(Machine(**TORCH)))
    batcher = plan.device.batcher(setup.model.spec, 1)
    examples = setup.dataset.train
    sizes = []
    for step in range(1, setup.steps + 1):
        micro_batches = batcher.split(examples, setup.order.step(step), plan.runtime.micro_batch_tokens)
        sizes += [batcher.arrange(examples, indices).size for indices in micro_batches]
    assert plan.largest_tokens == max(sizes)


def test_grpo_plans_for_prompts_about_different_documents(llama):
    """The longest prompts are all about one document, which a step of only those would compute once."""
    rows = [{"messages": row["messages"][:1], "answer": "tea"} for row in questions_about(per_document=8, words=90)]
    settings = {"task": "grpo", "reward": "exact", "train.batch_size": 4, "train.group_size": 2, "data.valid": "none"}
    setup = set_up(load_recipe({"model": llama, "data.train": rows, "train.max_new_tokens": 2} | settings))
    plan = setup.plan(choose_device(Machine(**TORCH)))
    batcher = plan.device.batcher(setup.model.spec, 1)
    for step in range(1, setup.order.steps_per_epoch + 1):
        assert batcher.arrange(setup.dataset.train, setup.order.step(step)).size <= plan.largest_tokens


@pytest.mark.slow_except("auto")
@pytest.mark.parametrize("limit", ["auto", 64])
def test_evaluation_shares_documents_that_are_longer_than_its_usual_micro_batch(
    limit, llama, questions, arrangements, monkeypatch
):
    monkeypatch.setitem(MAX_MICRO_BATCH_TOKENS, "cpu", 128)
    with macft.load(llama, machine=TORCH | {"micro_batch_tokens": limit}) as model:
        model.evaluate(questions)
    rows_in_each = {len(arrangement.prefix_tree.sequences) for arrangement in arrangements}
    assert min(rows_in_each) == (4 if limit == "auto" else 1)
