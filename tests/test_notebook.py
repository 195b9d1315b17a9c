"""In a notebook, a result shows as a table."""

import re

import macft
from macft.api import Result


def cells(result):
    return re.findall(r"<td>(.*?)</td>", result._repr_html_())


def test_results_show_as_tables(train):
    run = train()
    trained = macft.train(run / "recipe.yaml")
    assert trained.verdict in trained._repr_html_()
    assert cells(trained)[0] == "loss" and cells(trained)[2].startswith(f"{trained.metrics['valid_loss']:.4g}")

    evaluated = macft.load(run).evaluate()
    assert f"{evaluated['loss']:.4g}" in cells(evaluated)
    assert run.name in cells(macft.compare(run, run))[0]


def test_text_stays_text_and_sizes_are_readable():
    page = Result(out="<script>x</script>", warnings=["<b>"], check={"peak_bytes": 3 << 30})._repr_html_()
    assert "<script>" not in page and "<b>" not in page
    assert "<td>check.peak_bytes</td><td>3.00 GiB</td>" in page


def test_a_comparison_shows_its_best_run_and_whether_the_lead_is_noise():
    runs = [
        {"output": name, "status": "finished", "settings": {}, "metrics": {"loss": loss}, "intervals": {}}
        for name, loss in (("one", 1.0), ("two", 1.1))
    ]
    test = {"output": "two", "difference": 0.1, "interval": None, "p_value": 0.4, "change": "within noise"}
    result = Result(runs=runs, best="one", best_by="loss", warnings=[], rows=9, tests=[test])
    assert "The best by loss on 9 rows is one." in result._repr_html_()
    assert cells(result)[-4:] == ["two", "0.1", "0.4", "within noise"]
