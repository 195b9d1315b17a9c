"""Odd file names and signals end in a message."""

import json
import os
import signal
import sys
import time

import pytest
from pydantic import TypeAdapter

import macft
from macft.cli.signals import exit_on_signals
from macft.recipe import KEYS
from tests.support import runs, samples
from tests.support.runs import macft_cli

LONG = "n" * 300
LATIN_1 = os.fsdecode(b"caf\xe9")
needs_any_bytes = pytest.mark.skipif(sys.platform != "linux", reason="other systems' names are always Unicode")


def test_a_name_that_is_too_long(train, llama, chats):
    run = train(data__train=samples.labelled())
    settings = [f"model={llama}", f"data.train={chats}", "train.steps=1"]
    for words in [
        *(["train", *settings, f"{key}={LONG}"] for key in ("output", "data.train", "data.chat_template", "lora.init")),
        ["train", f"{LONG}.yaml"],
        ["eval", LONG],
        ["eval", run, "--data", f"{LONG}.csv"],
        ["export", run, "--to", "hf", "--out", LONG],
        ["predict", run, chats, "--out", f"{LONG}.csv"],
        ["push", LONG, "someone/tuned"],
        ["recipes", "quickstart", "--out", LONG],
    ]:
        assert macft_cli(*words).refused("too long")
    with pytest.raises(macft.MacftError, match="too long"):
        macft.export(run, to="hf", out=LONG)


@pytest.mark.slow
def test_the_longest_name_that_the_disk_takes(train, tmp_path):
    run = train(output=tmp_path / ("r" * 255))
    assert macft.export(run, to="peft", out="é" * 127).check["passed"]


@pytest.mark.slow
@needs_any_bytes
def test_data_and_results_may_have_names_that_are_not_utf8(llama, tmp_path):
    samples.write_rows(tmp_path / f"{LATIN_1}.jsonl", [*samples.labelled(), {"text": "no label"}])
    words = ["train", f"model={llama}", f"data.train={LATIN_1}.jsonl", "output=run", "train.steps=2"]
    for command in (words, ["predict", "run", f"{LATIN_1}.jsonl", "--out", f"{LATIN_1}.csv"]):
        process = runs.start_macft(*command, env=os.environ | {"PYTHONIOENCODING": "utf-8"})
        _, err = process.communicate(timeout=120)
        assert process.returncode == 0, err
    assert (tmp_path / "run" / "report.html").is_file()
    assert (tmp_path / f"{LATIN_1}.csv").is_file()
    assert "already finished" in macft_cli("train", "run/recipe.yaml").err


@needs_any_bytes
def test_a_folder_that_other_libraries_must_open_is_refused_at_once(llama, chats, tmp_path):
    (tmp_path / f"{LATIN_1}-model").symlink_to(llama)
    for words in [
        ["train", f"model={llama}", f"data.train={chats}", f"output={LATIN_1}"],
        ["export", llama, "--to", "hf", "--out", LATIN_1],
        ["generate", f"{LATIN_1}-model", "Hello"],
    ]:
        assert macft_cli(*words).refused("not UTF-8")
        assert not (tmp_path / LATIN_1).exists()


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["while it starts", "while it writes"])
def test_sigterm_outside_the_loop(moment, llama, tmp_path):
    process = runs.start_macft("export", llama, "--to", "hf", "--out", "out")
    while process.poll() is None and moment == "while it writes" and not list(tmp_path.glob(".partial-*")):
        time.sleep(0.001)
    time.sleep(1 if moment == "while it starts" else 0)
    process.terminate()
    _, err = process.communicate(timeout=60)
    assert process.returncode == 130, err
    assert err.endswith("Interrupted.\n"), err
    assert "Traceback" not in err, err
    assert not list(tmp_path.glob(".partial-*"))
    assert not (tmp_path / "out").exists()


def test_a_signal_is_not_lost_in_a_destructor_or_in_another_librarys_error(capsys):
    class Interrupted:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit, match="130"), exit_on_signals():
        Interrupted()
        for _ in range(500):
            time.sleep(0.01)
    with pytest.raises(SystemExit, match="130"), exit_on_signals():
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            raise ImportError("initialization failed") from None
    assert capsys.readouterr().err == "Interrupted.\n" * 2


def takes_numbers(key):
    schema = json.dumps(TypeAdapter(KEYS[key].rebuild_annotation()).json_schema())
    return '"number"' in schema or '"integer"' in schema


@pytest.mark.slow
@pytest.mark.parametrize("key", [key for key in KEYS if not key.startswith("data.t") and takes_numbers(key)])
def test_a_huge_number_is_refused_at_once_or_does_no_harm(key, llama, chats):
    for value in ("1e308", "9" * 30, 10**9):
        outcome = macft_cli("plan", f"model={llama}", f"data.train={chats}", f"{key}={value}", "--hardware", "t4")
        assert outcome.status == 0 or outcome.refused()


@pytest.mark.slow
def test_the_largest_batch_and_a_result_as_a_source_work(llama, chats):
    result = macft.train({"model": llama, "data": {"train": chats}, "train": {"batch_size": 10**6, "epochs": 1}})
    assert result.steps == 1
    assert macft.load(result).evaluate()["loss"] == pytest.approx(result.metrics["valid_loss"])
    with pytest.raises(macft.MacftError, match="Expected a folder"):
        macft.load(result.metrics)
