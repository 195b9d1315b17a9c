"""Ranks on loopback, under each backend's real launcher."""

import json
import signal

import numpy as np
import psutil
import pytest

from macft.runs.metrics_log import read_metrics
from tests.support import pairs, runs, samples, tagging
from tests.support.machines import needs_mlx
from tests.support.ranks import BACKENDS, as_words, launch


def kill_the_second_rank(process, run):
    family = psutil.Process(process.pid).children(recursive=True)
    ranks = [child for child in family if "macft" in child.cmdline() and not child.children()]
    next(child for child in ranks if "1" in (child.environ().get("RANK"), child.environ().get("MLX_RANK"))).kill()
    out, err = process.communicate(timeout=60)
    assert not psutil.wait_procs(ranks, timeout=20)[1]
    assert not (run / "adapter").exists()
    assert "Another rank has stopped" in out + err


def assert_same_losses(run, alone):
    np.testing.assert_allclose(runs.losses_of(run), runs.losses_of(alone), atol=1e-4)

    def validation_losses(path):
        return [line["valid_loss"] for line in read_metrics(path) if "valid_loss" in line]

    np.testing.assert_allclose(validation_losses(run), validation_losses(alone), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_ranks_give_one_ranks_run_through_kills_and_resumes(backend, train, llama, chats, tmp_path):
    """One rank, then two until one is killed, then one, then two to the end. Each epoch ends on a single row."""
    machine = {"backend": backend, "device": "cpu"}
    run = tmp_path / "run"
    settings = {"train__steps": 36, "train__batch_size": 3, "train__save_every": 2, "lora__dropout": 0.1, "quantize": 4}
    settings |= {"train__learning_rate": 1e-3, "train__eval_every": 20}
    words = as_words(settings)
    words += [
        f"model={llama}",
        f"data.train={chats}",
        "data.valid=0.2",
        "lora.rank=4",
        f"output={run}",
        "machine.device=cpu",
        "--json",
    ]

    def one_rank(more_steps):
        last = len(runs.steps_of(run)) + more_steps
        with pytest.raises(KeyboardInterrupt):
            train(
                machine,
                lambda record: record["step"] == last and signal.raise_signal(signal.SIGINT),
                output=run,
                **settings,
            )

    one_rank(3)
    process = launch(backend, words)
    runs.wait_for_step(process, run, 12)
    kill_the_second_rank(process, run)

    one_rank(3)
    process = launch(backend, words)
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    assert json.loads(out)["steps"] == 36, err
    assert err.count("Training with") == 1, err

    assert_same_losses(run, train(machine, **settings))
    shared = [record for record in runs.steps_of(run) if "rank_tokens" in record]
    assert all(sum(record["rank_tokens"]) == record["tokens"] for record in shared)
    assert {all(record["rank_tokens"]) for record in shared} == {True, False}


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_model_split_by_layers_gives_one_ranks_run(backend, train, tiny_model, chats, tmp_path):
    """Three ranks until one is killed, and then two that also stream."""
    settings = {"model": tiny_model(num_hidden_layers=6), "data__train": chats, "data__valid": 0.2, "quantize": 4}
    settings |= {"train__steps": 16, "train__batch_size": 6, "train__save_every": 2, "train__eval_every": 5}
    settings |= {"lora__rank": 4, "lora__dropout": 0.1, "train__learning_rate": 1e-3, "machine__micro_batch_tokens": 64}
    run = tmp_path / "run"
    words = [*as_words(settings), f"output={run}", "machine.device=cpu", "machine.split=layers"]
    process = launch(backend, words, 3)
    runs.wait_for_step(process, run, 5)
    kill_the_second_rank(process, run)
    process = launch(backend, [*words, "machine.stream=3"])
    _, err = process.communicate(timeout=180)
    assert process.returncode == 0, err
    assert "Resuming after step" in err, err
    assert "the ranks have 4, 2 layers" in err, err
    alone = train({"backend": backend, "device": "cpu"}, **settings)
    assert_same_losses(run, alone)
    assert runs.adapter_gap(run, alone) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_split_classifier_keeps_its_best_checkpoint_and_writes_its_report(backend, train, llama, tmp_path):
    rows = samples.write_rows(tmp_path / "rows.jsonl", samples.multilabelled())
    settings = {"model": llama, "data__train": rows, "data__valid": 0.2, "lora__rank": 4, "train__threshold": "auto"}
    settings |= {"train__steps": 6, "train__batch_size": 4, "train__learning_rate": 0.02, "train__eval_every": 1}
    run = tmp_path / "run"
    words = [*as_words(settings), f"output={run}", "machine.device=cpu", "machine.split=layers"]
    process = launch(backend, words)
    _, err = process.communicate(timeout=180)
    assert process.returncode == 0, err
    assert "Keeping the checkpoint" in err, err
    assert "leaves out" not in err, err
    alone = train({"backend": backend, "device": "cpu"}, **settings)
    assert runs.adapter_gap(run, alone) < 1e-3
    assert "Precision" in (run / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("task", "split"), [("regress", "layers"), ("rerank", "data")])
def test_ranks_give_one_ranks_scores(task, split, train, llama, tmp_path):
    rows = pairs.scored_pairs() if task == "regress" else pairs.search_rows()
    settings = {"model": llama, "task": task, "data__train": samples.write_rows(tmp_path / "rows.jsonl", rows)}
    settings |= {"data__valid": 0.2, "lora__rank": 4, "train__steps": 3, "train__batch_size": 4}
    settings |= {"train__learning_rate": 1e-3}
    run = tmp_path / "run"
    process = launch("torch", [*as_words(settings), f"output={run}", "machine.device=cpu", f"machine.split={split}"])
    _, err = process.communicate(timeout=180)
    assert process.returncode == 0, err
    alone = train(**settings)
    assert_same_losses(run, alone)
    assert runs.adapter_gap(run, alone) < 1e-3
    assert (run / "report.html").is_file()


@needs_mlx
@pytest.mark.slow
def test_ranks_split_a_model_that_fits_none_of_them(tiny_model, chats):
    model = tiny_model(hidden_size=256, intermediate_size=1024, num_hidden_layers=10)
    words = [f"model={model}", f"data.train={chats}", "train.steps=2", "lora.rank=4", "machine.memory=36MiB"]
    process = launch("mlx", [*words, "machine.device=cpu"])
    _, err = process.communicate(timeout=180)
    assert process.returncode == 0, err
    assert "split by layers" in err, err
    assert "from disk" not in err, err


@pytest.mark.slow
@needs_mlx
@pytest.mark.parametrize("split", ["data", "layers"])
def test_ranks_tag_as_one_does_where_a_text_has_several_windows(split, train, llama, tmp_path):
    rows = samples.write_rows(tmp_path / "rows.jsonl", tagging.rows())
    settings = {"model": llama, "data__train": rows, "data__valid": 0.2, "data__max_length": 12, "lora__rank": 4}
    settings |= {"train__steps": 3, "train__batch_size": 4, "train__learning_rate": 3e-3}
    run = tmp_path / "run"
    process = launch("mlx", [*as_words(settings), f"output={run}", "machine.device=cpu", f"machine.split={split}"])
    _, err = process.communicate(timeout=180)
    assert process.returncode == 0, err
    assert_same_losses(run, train({"backend": "mlx", "device": "cpu"}, **settings))
    assert "Worst mistakes" in (run / "report.html").read_text()
