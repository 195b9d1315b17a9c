"""The embed task: its loss against sentence-transformers', under any split, and its runs."""

import numpy as np
import pytest

import macft
from macft.recipe import Recipe, nested
from macft.training.gradients import GradientAccumulator
from macft.training.setup import open_data, set_up
from macft.training.startup import start_run
from macft.training.step_batches import step_batch
from tests.support import oracle, runs, samples
from tests.support.machines import MACHINES, TORCH
from tests.support.ranks import BACKENDS, as_words, launch
from tests.support.sentence_models import library_model, saved_by_the_library, search_rows, with_old_files

PROMPTS = {"query": "Query: ", "document": "A passage says: "}


@pytest.fixture
def encoder(tiny_model, tmp_path):
    return with_old_files(tiny_model("bert"), tmp_path / "encoder")


@pytest.fixture
def first_step(tmp_path, monkeypatch):
    """Returns the loss and the gradient of one step on all the rows, and how many forward passes had no gradient."""

    def compute(model, rows, machine=TORCH, **changes):
        settings = {"model": model, "data.train": rows, "data.valid": "none", "train.batch_size": len(rows)}
        settings |= {"output": tmp_path / "step", **{f"machine.{key}": value for key, value in machine.items()}}
        settings |= {key.replace("__", "."): value for key, value in changes.items()}
        with start_run(Recipe(**nested(settings)), overwrite=True) as run, monkeypatch.context() as patch:
            passes = []
            task_outputs = run.engine.task_outputs
            patch.setattr(run.engine, "task_outputs", lambda *given: passes.append(1) or task_outputs(*given))
            summary = GradientAccumulator(run).forward_backward(1, step_batch(run, 1))
            return (summary.loss, run.engine.state_dict("gradient")), len(passes)

    return compute


def stock_step(folder, rows, adapter_folder, use_dora=False):
    """Saves a random adapter as the library does, and returns its loss and gradients under macft's names."""
    import torch
    from peft import LoraConfig
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = library_model(folder)
    targets = r".*\.\d+\..*(query|value|dense|_proj)"
    options = {"task_type": "FEATURE_EXTRACTION", "init_lora_weights": False, "use_dora": use_dora}
    model.add_adapter(LoraConfig(r=4, lora_alpha=1, target_modules=targets, **options))
    model.save_pretrained(str(adapter_folder), create_model_card=False)
    model.eval()
    features = []
    for column in rows[0]:
        prompt = model.prompts["query" if column == "query" else "document"]
        features.append(model.preprocess([row[column] for row in rows], prompt=prompt))
    loss = MultipleNegativesRankingLoss(model)(features, torch.zeros(len(rows)))
    loss.backward()
    backbone = model[0].auto_model
    gradients = oracle.stock_gradients(backbone)
    return loss.item(), {f"{backbone.base_model_prefix}.{name}": values for name, values in gradients.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("bert", {"pooling": ("max", "mean"), "activations": ("Tanh", "Identity"), "include_prompt": False}),
        ("llama", {"pooling": "lasttoken"}),
    ],
)
def test_the_loss_and_its_gradient_are_the_librarys_under_any_split(family, modules, tiny_model, first_step, tmp_path):
    folder = saved_by_the_library(tiny_model(family), tmp_path / "model", prompts=PROMPTS, **modules)
    rows = search_rows(5, negatives=2)
    rows[1]["negative_1"] = rows[0]["negative_1"]  # It is computed once, and counts twice.
    expected = stock_step(folder, rows, tmp_path / "adapter", use_dora=family == "bert")
    for machine in MACHINES.values():
        for split in (
            {},
            {"machine__micro_batch_tokens": 100},
            {"machine__micro_batch_tokens": 100, "machine__stream": 2},
        ):
            actual, first_passes = first_step(folder, rows, machine, lora__init=tmp_path / "adapter", **split)
            oracle.assert_same_gradient(actual, expected)
            assert first_passes == bool(split)


def test_both_passes_have_the_same_dropout(machine, encoder, first_step, tmp_path):
    oracle.saved(oracle.random_source(encoder), tmp_path / "adapter")
    settings = {"lora__init": tmp_path / "adapter", "lora__dropout": 0.3}
    rows = search_rows(3)
    whole, _ = first_step(encoder, rows, machine, **settings)
    split, first_passes = first_step(encoder, rows, machine, machine__micro_batch_tokens=64, **settings)
    assert first_passes == 1
    oracle.assert_same_gradient(split, whole)


def test_no_passage_is_a_negative_for_a_query_that_it_answers(encoder, first_step):
    """Only the validation rows say that `stars` answers `sky`, and the query `moon` is itself a passage."""
    rows = [
        {"query": "sea", "positive": "waves", "negative": "Salt"},
        {"query": "sea", "positive": "salt", "negative": "moon"},
        {"query": "sky", "positive": "waves", "negative": "stars"},
        {"query": "moon", "positive": "stars"},
    ]
    valid = [{"query": "sky", "positive": "stars"}, {"query": "rope", "positive": "knots"}]
    (loss, _), _ = first_step(encoder, rows, data__valid=valid)

    texts = ["sea", "sky", "moon", "waves", "salt", "stars"]
    vectors = dict(zip(texts, macft.load(encoder, machine=TORCH).embed(texts)))
    candidates = [
        ("sea", ["waves", "moon", "stars"]),
        ("sea", ["salt", "moon", "stars"]),
        ("sky", ["waves", "salt", "moon"]),
        ("moon", ["stars", "waves", "waves", "salt"]),
    ]
    losses = []
    for query, passages in candidates:
        logits = np.array([20 * vectors[query] @ vectors[passage] for passage in passages])
        losses.append(np.logaddexp.reduce(logits) - logits[0])
    assert loss == pytest.approx(np.mean(losses), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("extra", [{"lora__layers": 1, "quantize": 4}, {"method": "full"}])
def test_a_run_learns_and_resumes(extra, machine, train, encoder):
    rows = search_rows(20)
    settings = {"model": encoder, "data__train": rows, "train__steps": 8, "train__batch_size": 8, **extra}
    if "method" in extra:
        settings["train__learning_rate"] = 3e-4
    unbroken = train(machine, report=machine == TORCH, **settings)
    assert runs.losses_of(unbroken)[-2:].mean() < runs.losses_of(unbroken)[:2].mean()
    with macft.load(unbroken, machine=machine) as model:
        assert model.evaluate(rows)["loss"] < model.evaluate(rows, tuned=False)["loss"]

    resumed = unbroken.with_name("resumed")
    with pytest.raises(KeyboardInterrupt):
        train(machine, runs.stop_at(3), output=resumed, **settings)
    train(machine, output=resumed, **settings)
    np.testing.assert_allclose(runs.losses_of(resumed), runs.losses_of(unbroken), atol=1e-6)

    # Its result and its checkpoints have subfolders, which an overwrite must move and remove too.
    train(machine, output=resumed, overwrite=True, **settings | {"train__steps": 1})
    assert [path.name for path in (resumed / "checkpoints").iterdir()] == ["step-1"]
    assert macft.load(resumed, machine=machine).embed(["sea"]).shape == (1, 128)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "split"), [("torch", "layers"), pytest.param("mlx", "data", marks=BACKENDS[1].marks)]
)
def test_ranks_take_one_ranks_steps(backend, split, train, encoder, tmp_path):
    """The second step has one row, so that a rank may be left with nothing."""
    rows = samples.write_rows(tmp_path / "rows.jsonl", search_rows(12, negatives=0))
    settings = {
        "model": encoder,
        "data__train": rows,
        "data__valid": 0.25,
        "train__batch_size": 8,
        "lora__dropout": 0.1,
    }
    settings |= {"train__steps": 3, "train__learning_rate": 1e-3, "lora__rank": 4}
    alone = train({"backend": backend, "device": "cpu"}, **settings)
    words = as_words(settings | {"output": "ranks", "machine__device": "cpu", "machine__split": split})
    process = launch(backend, [*words, f"machine.backend={backend}"])
    _, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    np.testing.assert_allclose(runs.losses_of(tmp_path / "ranks"), runs.losses_of(alone), atol=1e-4)
    assert runs.adapter_gap(tmp_path / "ranks", alone) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "extra"), [("qwen3_moe", {"lora__experts": True}), ("qwen3_5", {"new_tokens": ["<sea>"]})]
)
def test_a_mixture_and_a_hybrid_resume_and_load_in_peft(family, extra, train, tiny_model, tmp_path):
    settings = {"model": tiny_model(family), "data__train": search_rows(8), "data__valid": "none", "train__steps": 2}
    with pytest.raises(KeyboardInterrupt):
        train(TORCH, runs.stop_at(1), output=tmp_path / "run", **settings, **extra)
    run = train(output=tmp_path / "run", **settings, **extra)
    assert len(runs.losses_of(run)) == 2
    assert runs.macft_cli("export", run, "--to", "peft", "--out", "peft", "--json").json["check"]["library"] == "peft"


def test_evaluation_ranks_each_query_among_all_the_passages(encoder, monkeypatch):
    monkeypatch.setattr("macft.tasks.common.vector_search.MAX_SIMILARITIES_AT_ONCE", 40)
    rows = search_rows(7)
    with macft.load(encoder, machine=TORCH) as model:
        result = model.evaluate([*rows, rows[0]])
        queries = model.embed([row["query"] for row in rows])
        passages = model.embed([row[column] for column in ("positive", "negative_1") for row in rows])
    logits = 20 * queries @ passages.T
    ranks = (logits >= logits.diagonal()[:, None]).sum(axis=1)
    assert result["passages"] == 14
    assert result["mrr"] == pytest.approx(np.mean(1 / ranks))
    assert result["ndcg"] == pytest.approx(np.mean((ranks <= 10) / np.log2(ranks + 1)))
    assert result["loss"] == pytest.approx(np.mean(np.logaddexp.reduce(logits, 1) - logits.diagonal()), abs=1e-4)


def test_a_large_steps_loss_is_differentiated_in_parts(encoder, first_step, tmp_path, monkeypatch):
    oracle.saved(oracle.random_source(encoder), tmp_path / "adapter")
    whole, _ = first_step(encoder, search_rows(3), lora__init=tmp_path / "adapter")
    monkeypatch.setattr("macft.tasks.common.contrastive.MAX_SIMILARITIES_AT_ONCE", 12)
    parts, _ = first_step(encoder, search_rows(3), lora__init=tmp_path / "adapter", machine__micro_batch_tokens=64)
    oracle.assert_same_gradient(parts, whole)


def test_a_step_has_32_rows_unless_the_recipe_says_otherwise(encoder):
    data = {"train": search_rows(40, negatives=2), "valid": "none"}
    setup = set_up(Recipe(model=encoder, data=data))
    assert (setup.recipe.task, setup.recipe.train.batch_size, setup.recipe.data.max_length) == ("embed", 32, 40)
    assert [len(setup.order.step(step)) for step in (1, 2)] == [32 * 4, 8 * 4]
    assert sorted(setup.order.step(1) + setup.order.step(2)) == list(range(160))
    assert set_up(Recipe(model=encoder, data=data, train={"batch_size": 8})).steps == 15


@pytest.mark.parametrize(
    ("rows", "setting", "message"),
    [
        (search_rows(4, negatives=0), "train.batch_size=1", "only its own passage"),
        ([{"query": word, "positive": "waves"} for word in ("sea", "sky")], "seed=0", "the same passage"),
        (search_rows(4), "data.max_length=2", "no room"),
        (search_rows(4), "train.score=exact", "ndcg"),
        ([{"text": "sea", "label": label} for label in "ab"], "train.scale=30", "task=embed only"),
        ([{"text": "sea", "label": label} for label in "ab"], "data.query_prompt=query: ", "task=embed only"),
    ],
)
def test_settings_that_would_teach_nothing_are_refused(rows, setting, message, encoder, tmp_path):
    file = samples.write_rows(tmp_path / "rows.jsonl", rows)
    assert runs.macft_cli("data", f"model={encoder}", f"data.train={file}", setting).refused(message)


@pytest.mark.parametrize(
    ("name", "prompts", "prefix", "settings", "message"),
    [
        ("e5-small-v2", {}, "", {}, "E5 was trained"),
        ("e5-small-v2", {}, "query: ", {}, None),
        ("e5-small-v2", {}, "", {"query_prompt": ""}, None),
        ("e5-small-v2", {}, "query: ", {"query_prompt": "query: "}, "twice"),
        ("model", {"web_search_query": "Search: "}, "", {}, "It has web_search_query"),
        ("model", {"passage": "Passage: "}, "", {}, None),
        ("model", {}, "the same opening, " * 20, {}, "cannot tell 3 texts"),
    ],
)
def test_texts_that_reach_the_model_otherwise_than_meant_are_pointed_out(
    name, prompts, prefix, settings, message, tiny_model, tmp_path, capsys
):
    model = with_old_files(tiny_model("bert"), tmp_path / name, prompts={"prompts": prompts})
    rows = [{"query": prefix + word, "positive": f"on {word}"} for word in ("sea", "sky", "rope", "moon")]
    capsys.readouterr()
    open_data(Recipe(model=model, data={"train": rows, "valid": "none", **settings}))
    notices = capsys.readouterr().err
    assert message in notices if message else "Note" not in notices
