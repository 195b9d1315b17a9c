"""Intervals and verdicts, against the textbook's and against chance."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from macft.data.examples import Examples, sparse_labels
from macft.tasks.classify import SingleLabel
from macft.tasks.metrics.confidence_intervals import Jackknife, mean_with_interval
from macft.tasks.multilabel import MultiLabel
from macft.tasks.sft import Supervised
from macft.tasks.task import with_intervals
from tests.support import oracle


def labelled(truth):
    count = len(truth)
    return Examples(
        np.zeros(count, np.int32), np.ones(count, bool), np.arange(count + 1), np.arange(count), sparse_labels(truth)
    )


def classified(seed, exclusive, count=60, labels=4):
    random = np.random.default_rng(seed)
    truth = (
        random.integers(0, labels, count)[:, None] == np.arange(labels)
        if exclusive
        else random.random((count, labels)) < 0.3
    )
    task = (SingleLabel if exclusive else MultiLabel)(list(map(str, range(labels))))
    return task, labelled(truth), 1.5 * truth - 0.7 + random.normal(size=truth.shape)


def measures_of(task, examples, results):
    return with_intervals(task, examples, results, task.metrics(examples, results))


@pytest.mark.parametrize("right", [0, 3, 25, 50])
def test_a_share_has_wilsons_interval(right):
    expected = stats.binomtest(right, 50).proportion_ci(method="wilson")
    assert mean_with_interval("score", (np.arange(50) < right) * 1.0).interval == pytest.approx(expected, abs=2e-3)


def test_any_other_mean_has_students_and_one_row_has_none():
    values = np.random.default_rng(0).normal(3, 2, 12)
    assert mean_with_interval("score", values).interval == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )
    assert mean_with_interval("score", values[:1]).interval is None
    assert (
        mean_with_interval("score", values[:1]).change_from(mean_with_interval("score", values[1:2])) == "within noise"
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_change_is_judged_as_by_a_paired_test(seed):
    random = np.random.default_rng(seed)
    before = random.normal(5, 3, 40)
    after = before + random.normal(random.choice([-0.3, 0.3]), 1, 40)
    test = stats.ttest_rel(after, before)
    expected = "within noise" if test.pvalue > 0.05 else "better" if test.statistic < 0 else "worse"
    assert mean_with_interval("loss", after).change_from(mean_with_interval("loss", before)) == expected


@pytest.mark.parametrize(
    ("rows", "gained", "change"), [(5, 5, "within noise"), (100, 5, "within noise"), (6, 6, "better")]
)
def test_a_few_rows_prove_nothing(rows, gained, change):
    assert (
        mean_with_interval("score", (np.arange(rows) < gained) * 1.0).change_from(
            mean_with_interval("score", np.zeros(rows))
        )
        == change
    )


@pytest.mark.parametrize("exclusive", [True, False])
def test_replicates_are_the_metrics_without_each_row(exclusive):
    task, examples, logits = classified(0, exclusive, 60)
    measures = measures_of(task, examples, logits)
    groups = Jackknife(examples.rows)._group_of_example
    assert tuple(measures) == task.metric_names
    for group in range(0, 60, 9):
        for name, value in task.metrics(examples.take(groups != group), logits[groups != group]).items():
            assert measures[name].replicates[group] == pytest.approx(value, abs=1.5e-3 if name == "roc_auc" else 1e-9)


def test_a_rows_examples_are_left_out_together():
    examples = oracle.random_examples()
    examples.rows[:] = [0, 0, 1, 2, 2]
    results = -np.arange(10.0, 60, 10)[:, None]
    measures = measures_of(Supervised(), examples, results)
    without = [
        Supervised().metrics(examples.take(examples.rows != row), results[examples.rows != row]) for row in range(3)
    ]
    for name, measure in measures.items():
        assert measure.rows == 3
        assert sorted(measure.replicates) == pytest.approx(sorted(values[name] for values in without))


@pytest.mark.slow
def test_intervals_cover_the_truth_about_nineteen_times_in_twenty():
    task, examples, logits = classified(0, False, 20_000, 2)
    true = task.metrics(examples, logits)
    covered = []
    for sample in range(66):
        chosen = np.arange(20_000) // 300 == sample
        measures = measures_of(task, examples.take(chosen), logits[chosen])
        covered += [measure.interval[0] <= true[name] <= measure.interval[1] for name, measure in measures.items()]
    assert 0.9 < np.mean(covered) < 0.99


@pytest.mark.parametrize("exclusive", [True, False])
def test_macro_f1_leaves_out_labels_that_are_neither_true_nor_predicted(exclusive):
    truth = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0, 1, 0, 0]], bool)
    guess = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]], bool)
    macro_f1 = (SingleLabel if exclusive else MultiLabel)(list("abcd")).metrics(labelled(truth), 9.0 * guess - 4)[
        "macro_f1"
    ]
    assert (
        macro_f1 == pytest.approx(metrics.f1_score(truth[:, :3], guess[:, :3], average="macro")) == pytest.approx(5 / 9)
    )
