"""Sweeps, and setting runs side by side."""

import json
from pathlib import Path
from unittest import mock

import pandas
import pytest

import macft
from macft.models.weights import store as weights
from macft.training import setup
from tests.support import runs, samples, tiny


@pytest.fixture
def words(llama, chats, monkeypatch):
    monkeypatch.setattr("macft.report.page.write_report", lambda *_: None)
    return [
        f"model={llama}",
        f"data.train={chats}",
        "output=out",
        "data.valid=0.3",
        "train.steps=3",
        "train.batch_size=4",
    ]


@pytest.mark.slow
def test_each_combination_is_the_run_that_train_makes_from_data_and_weights_prepared_once(words, monkeypatch):
    runs.macft_cli(
        "train", *words, "quantize=4", "output=alone", "train.learning_rate=0.003", "lora.targets=q_proj,v_proj"
    )
    read_data = mock.Mock(wraps=setup.read_data)
    monkeypatch.setattr(setup, "read_data", read_data)
    quantize = mock.create_autospec(weights.Weights._quantize, side_effect=weights.Weights._quantize)
    monkeypatch.setattr(weights.Weights, "_quantize", quantize)
    tries = ["--try", "train.learning_rate=3e-3, 1e-5", "--try", "lora.targets=[q_proj,v_proj],all"]
    result = runs.macft_cli("sweep", *words, "quantize=4", *tries, "--json").json
    assert (len(result["runs"]), read_data.call_count, quantize.call_count) == (4, 1, 2)
    assert result["runs"][0]["settings"] == {"lora.targets": ["q_proj", "v_proj"], "train.learning_rate": 0.003}
    assert runs.adapter_gap(Path(result["runs"][0]["output"]), Path("alone")) == 0
    assert result["best"] == min(result["runs"], key=lambda run: run["metrics"]["valid_loss"])["output"]
    assert Path(result["best"]) == Path("out/learning_rate-0.003_targets-all").absolute()
    assert Path("out/compare.html").is_file()


@pytest.mark.slow
def test_a_killed_sweep_resumes_and_more_values_keep_its_runs(words):
    words += ["train.steps=30", "train.save_every=2"]
    process = runs.start_macft("sweep", *words, "--try", "lora.rank=2,3")
    runs.wait_for_step(process, Path("out/rank-3"), 5)
    process.kill()
    process.communicate()
    finished = Path("out/rank-2/metrics.jsonl").read_text()
    outcome = runs.macft_cli("sweep", *words, "--try", "lora.rank=1,2,3")
    assert outcome.status == 0
    assert "Resuming after step" in outcome.err
    assert "Best by validation loss" in outcome.out
    runs.macft_cli("train", *words, "lora.rank=3", "output=alone")
    assert Path("out/rank-2/metrics.jsonl").read_text() == finished
    assert runs.adapter_gap(Path("out/rank-3"), Path("alone")) < 1e-5


@pytest.mark.slow
def test_a_run_that_diverges_does_not_end_the_sweep_and_other_data_is_read_anew(words, llama):
    recipe = {
        "model": llama,
        "output": "out",
        "data": {"train": pandas.DataFrame(samples.labelled())},
        "train": {"steps": 12},
    }
    result = macft.sweep(recipe, {"train.learning_rate": [2, 0.01], "data.max_length": [3, 99]})
    assert [run["status"] for run in result.runs] == ["diverged", "finished"] * 2
    assert result.best is None
    assert "not all validated on the same tokens" in result.warnings[-1]
    for paths in (["out"], sorted(Path("out").iterdir())):
        assert len(macft.compare(*paths).runs) == 4
    assert "learning_rate-0.01" in macft.compare(*Path("out").glob("*-99")).best


@pytest.mark.slow
def test_no_run_is_the_best_unless_all_took_the_same_test(words, train, tiny_model):
    outcome = runs.macft_cli("sweep", *words, "--try", "seed=1,2", "--json")
    assert outcome.json["best"] is None
    assert "none is named the best" in outcome.json["warnings"][-1]

    other = tiny.make_model(Path("other").absolute(), tokenizer=tiny.sentencepiece_tokenizer())
    for rows, is_comparable in ((samples.labelled(), True), (samples.chats(), False)):
        both = [train(model=model, data__train=rows, train__steps=1) for model in (tiny_model(), other)]
        assert bool(macft.compare(*both).best) == is_comparable

    pairs = {"data__train": samples.pairs(), "train__steps": 1}
    first = train(**pairs)
    assert "different models" in macft.compare(first, train(lora__init=first, **pairs)).warnings[-1]


@pytest.mark.slow
def test_a_sweep_over_beta_is_ranked_by_what_beta_does_not_scale(words):
    pairs = samples.write_rows(Path("pairs.jsonl"), samples.pairs())
    result = runs.macft_cli("sweep", *words, f"data.train={pairs}", "--try", "train.beta=0.01,5", "--json").json
    accuracies = {run["output"]: run["metrics"]["valid_reward_accuracy"] for run in result["runs"]}
    assert result["best_by"] == "reward_accuracy"
    assert result["best"] == max(accuracies, key=accuracies.get)


@pytest.mark.parametrize(
    ("more", "phrase"),
    [
        ([], "--try"),
        (["--try", "lora.rank"], "key=a,b"),
        (["--try", "lora.rnak=1,2"], "Did you mean lora.rank"),
        (["--try", "lora.rank=2,none"], "lora.rank cannot be"),
        (["--try", "train.learning_rate=1e-3,0.001"], "twice"),
        (["--try", "output=a,b"], "cannot try output"),
        (["--try", "seed=" + ",".join(map(str, range(300)))], "limit is 256"),
        (["--try", "seed=1,2", "data.valid=none"], "validation data"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(more, phrase, words):
    assert runs.macft_cli("sweep", *words, *more).refused(phrase)
    assert not Path("out").exists()


@pytest.mark.slow
def test_compare_gives_what_differs_and_a_page_in_which_names_stay_text(train, tmp_path):
    first = train(output=tmp_path / "_<script>$a$")
    second = train(lora__rank=2, output=tmp_path / "rank=2")
    result = runs.macft_cli("compare", first, second, "--json").json
    assert [run["settings"] for run in result["runs"]] == [{"lora.rank": 4}, {"lora.rank": 2}]
    assert result["runs"][1]["metrics"] == json.loads((second / "run.json").read_text())["result"]["metrics"]
    assert result == macft.compare(first, second) | {"page": "compare.html"}
    assert "within noise" in result["warnings"][0]
    page = Path("compare.html").read_text()
    assert "<script" not in page
    assert page.count("_&lt;script&gt;$a$") >= 3
    assert page.count("<svg") == 2
    assert "lora.rank" in runs.macft_cli("compare", second, first).out

    Path("compare.html").write_text(page.replace("Training", "Mine"))
    assert runs.macft_cli("compare", first, second).refused("--overwrite")
    assert "Mine" in Path("compare.html").read_text()
    assert runs.macft_cli("compare", first, second, "--overwrite").status == 0
    assert runs.macft_cli("compare", first, second / "adapter").refused("not a run folder")
    assert runs.macft_cli("compare", first, second, "--words", "sea").refused("are for one run")
    assert macft.compare(first).tuned["loss"] == pytest.approx(result["runs"][0]["metrics"]["valid_loss"])
