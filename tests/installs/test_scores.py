"""Regression and reranking on the simulated Mac, and with torch alone: from the data to a stock library."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.installs.test_every_command import install, recipe, stand_in_hub  # noqa: F401
from tests.support import pairs, samples

PAIR = {"text": "Your text", "text_pair": "Its pair"}
JOBS = {
    "regress": (pairs.scored_pairs, ["data.label_column=price"]),
    "rerank": (pairs.search_rows, ["task=rerank"]),
}


@pytest.mark.slow
@pytest.mark.parametrize(("job", "family"), [("regress", "llama"), ("rerank", "bert")])
def test_scores_from_the_data_to_the_model_cards_snippet(job, family, install, pair_model, stand_in_hub, capsys):  # noqa: F811
    make_rows, settings = JOBS[job]
    words = recipe(pair_model(family), make_rows(), "machine.dtype=float32", *settings)
    assert install("data", *words, "--json").json["task"] == job
    assert install("plan", *words, "--json").json["fits"]
    trained = install("train", *words, "--json").json
    assert "Worst mistakes" in Path("run/report.html").read_text()
    compared = install("compare", "run", "machine.dtype=float32", "--json").json
    assert compared["tuned"]["loss"] == pytest.approx(trained["metrics"]["valid_loss"], rel=1e-3)
    assert compared["base"]["loss"] == pytest.approx(trained["start"]["valid_loss"], rel=1e-3)

    samples.write_rows(Path("new.jsonl"), [PAIR])
    (prediction,) = install("predict", "run", "new.jsonl", "machine.dtype=float32", "--json").json["predictions"]
    assert install("export", "run", "--to", "hf", "--out", "hf", "--json").json["check"]["passed"]
    assert install("push", "hf", "someone/scores").status == 0
    card = stand_in_hub.files["README.md"].decode()
    assert ("pipeline_tag: text-ranking" in card) == (job == "rerank")

    shutil.copytree("hf", "someone/scores")  # The folder stands in for downloading it.
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {})
    (value,) = eval(capsys.readouterr().out).values()
    np.testing.assert_allclose(value, prediction["value"], rtol=1e-4)
