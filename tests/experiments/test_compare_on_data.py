"""`compare RUN RUN --data FILE`: the runs are scored on the same rows, and tested in pairs."""

import numpy as np
import pytest
from scipy import stats

import macft
from macft.tasks.metrics.confidence_intervals import mean_with_interval
from tests.support import runs, samples, tiny


def test_the_paired_test_is_students_and_agrees_with_the_verdict():
    random = np.random.default_rng(0)
    for shift in (0.0, 0.1, 0.2, 0.5):
        before = random.normal(size=60)
        after = before + random.normal(shift, 0.6, 60)
        first = mean_with_interval("score", before)
        second = mean_with_interval("score", after)
        difference = second.difference_from(first)
        expected = stats.ttest_rel(after, before)
        assert difference.p_value == pytest.approx(expected.pvalue, abs=1e-6)
        assert difference.interval == pytest.approx(list(expected.confidence_interval()))
        assert (second.change_from(first) != "within noise") == (expected.pvalue < 0.05)


def test_a_few_rows_that_differ_get_the_p_value_of_mcnemars_exact_test():
    wrong_on_five = mean_with_interval("accuracy", np.arange(100) >= 5)
    all_right = mean_with_interval("accuracy", np.ones(100))
    assert all_right.difference_from(wrong_on_five).p_value == pytest.approx(stats.binomtest(0, 5).pvalue)
    assert all_right.difference_from(all_right).p_value == 1


@pytest.mark.slow
def test_classifiers_with_other_bases_and_validation_rows_get_evals_metrics_and_a_test(train, tiny_model, tmp_path):
    good = train(data__train=samples.labelled(96), train__steps=30, train__batch_size=8)
    poor = train(model=tiny_model("bert"), data__train=samples.labelled(), train__steps=1, seed=1)
    test_file = samples.write_rows(tmp_path / "test.jsonl", samples.labelled(160)[100:])
    assert macft.compare(poor, good).best is None

    result = runs.macft_cli("compare", poor, good, "--data", test_file, "--json").json
    accuracies = [macft.load(run).evaluate(test_file)["accuracy"] for run in (poor, good)]
    assert [entry["metrics"]["accuracy"] for entry in result["runs"]] == accuracies
    assert (result["best"], result["best_by"], result["rows"]) == (str(good), "accuracy", 60)
    (test,) = result["tests"]
    assert (test["output"], test["change"]) == (str(poor), "worse")
    assert test["difference"] == pytest.approx(accuracies[0] - accuracies[1])
    assert test["interval"][1] < 0 and test["p_value"] < 0.01
    assert "Paired test" in (tmp_path / "compare.html").read_text()

    (against_itself,) = macft.compare(good, good, data=iter(samples.labelled(12))).tests
    assert (against_itself["difference"], against_itself["change"]) == (0, "within noise")
    unknown = samples.write_rows(tmp_path / "unknown.jsonl", [{"text": "tea", "label": "drink"}])
    assert runs.macft_cli("compare", poor, good, "--data", unknown).refused(poor.name, "'drink'")


@pytest.mark.slow
def test_a_row_that_one_run_skips_is_left_out_for_all(train, tmp_path, capsys):
    long_prompt = {"messages": [samples.user("Is the tide in? " * 60), samples.assistant("Aye.")]}
    rows = [{"messages": row["messages"]} for row in tiny.corpus()[:8]]
    whole = train()
    cut = train(data__max_length=200)
    result = macft.compare(whole, cut, data=[long_prompt, *rows])
    assert "Left out for all the runs: 1 row" in capsys.readouterr().err
    assert result.rows == 8
    assert result.runs[0]["metrics"]["loss"] == pytest.approx(macft.load(whole).evaluate(rows)["loss"])


@pytest.mark.slow
def test_language_models_with_other_tokens_or_tasks_are_compared_only_by_a_scorer(train, chats, tmp_path):
    other_model = tiny.make_model(tmp_path / "other", tokenizer=tiny.sentencepiece_tokenizer())
    first = train()
    second = train(model=other_model)
    by_loss = macft.compare(first, second, data=chats)
    assert by_loss.best is None
    assert any("tokenize the rows differently" in warning for warning in by_loss.warnings)
    assert any("was trained on this file" in warning for warning in by_loss.warnings)

    outcome = runs.macft_cli("compare", first, second, "--data", chats, "--score", "f1", "--max-tokens", 4)
    assert "Best by score on 24 rows" in outcome.out
    preferences = train(data__train=samples.pairs())
    assert runs.macft_cli("compare", first, preferences, "--data", chats).refused("different tasks", "--score")


def scored(count=24):
    return [{"text": row["text"], "score": row["label"]} for row in samples.labelled(count, names=(0.5, 1.5, 4.5))]


def tagged(count=24):
    sentences = [row["text"].split() for row in samples.labelled(count)]
    return [{"tokens": words, "tags": ["B-X"] + ["O"] * (len(words) - 1)} for words in sentences]


def searches(count=24):
    chats = [row["messages"] for row in tiny.corpus()[:count]]
    return [{"query": question["content"], "positive": answer["content"]} for question, answer in chats]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "settings", "metric"),
    [
        (samples.multilabelled, {}, "micro_f1"),
        (scored, {}, "spearman"),
        (tagged, {}, "f1"),
        (searches, {}, "ndcg"),
        (searches, {"task": "rerank"}, "ndcg"),
        (samples.pairs, {}, "reward_accuracy"),
        (samples.rated, {"task": "kto"}, "reward_margin"),
        (samples.chats, {"task": "grpo", "reward": "f1", "train__max_new_tokens": 4, "train__group_size": 2}, "score"),
    ],
)
def test_each_task_is_compared_by_its_main_metric(rows, settings, metric, train):
    trained = [train(data__train=rows(), train__steps=2, seed=seed, **settings) for seed in (0, 1)]
    result = macft.compare(*trained, data=rows(12), max_tokens=4)
    assert result.best_by == metric
    assert len(result.tests) == 1
    evaluation = macft.load(trained[1]).evaluate(rows(12), max_tokens=4)
    expected = evaluation["reward" if metric == "score" else metric]
    assert result.runs[1]["metrics"][metric] == pytest.approx(expected)
