"""Weights & Biases and MLflow, with their real clients: offline, and on a store in SQLite."""

import json
import threading

import pytest

import macft
from macft.report import trackers
from macft.runs.metrics_log import read_metrics
from tests.support.trackers import offline_records, offline_tracker_variables, values_of

pytestmark = pytest.mark.slow


class Stop(Exception):
    pass


def stop_at(step):
    def callback(line):
        if line["step"] == step:
            raise Stop

    return callback


def logged(run, key):
    return {line["step"]: pytest.approx(line[key]) for line in read_metrics(run) if key in line}


@pytest.fixture(autouse=True)
def _nothing_leaves_this_machine(monkeypatch, tmp_path):
    for name, value in offline_tracker_variables(tmp_path).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def wandb():
    wandb = pytest.importorskip("wandb")
    yield wandb
    wandb.teardown()


def test_wandb_gets_the_settings_the_curves_and_the_verdict(train, wandb, tmp_path):
    callers_run = wandb.init(project="theirs", dir=tmp_path / "theirs")
    run = train(wandb="team/tuning", train__eval_every=3)
    assert wandb.run is callers_run

    (path,) = tmp_path.glob("wandb/offline-run-*/run-*.wandb")
    records = list(offline_records(path))
    start = next(record.run for record in records if record.HasField("run"))
    assert (start.entity, start.project, start.display_name) == ("team", "tuning", run.name)
    assert values_of(start.config.update)["lora.rank"] == 4
    rows = [values_of(record.history.item) for record in records if record.HasField("history")]
    for tag, key in (("train/loss", "loss"), ("valid/loss", "valid_loss")):
        assert {row["_step"]: row[tag] for row in rows if tag in row} == logged(run, key)
    summary = values_of(item for record in records for item in record.summary.update)
    assert summary["verdict"] == json.loads((run / "run.json").read_text())["result"]["verdict"]
    assert not any(record.HasField("output_raw") for record in records)


def test_mlflow_has_one_run_with_each_step_once_after_a_resume(train, tmp_path):
    mlflow = pytest.importorskip("mlflow")
    settings = {"output": tmp_path / "run", "train__save_every": 2, "train__eval_every": 3}
    with pytest.raises(Stop):  # The tracker is turned on only after this.
        train(callback=stop_at(3), **settings)
    with pytest.raises(Stop):
        train(callback=stop_at(5), mlflow="tuning", **settings)
    client = mlflow.MlflowClient()
    experiments = [client.get_experiment_by_name("tuning").experiment_id]
    assert [tracked.info.status for tracked in client.search_runs(experiments)] == ["FAILED"]

    run = train(mlflow="tuning", **settings)
    (tracked,) = client.search_runs(experiments)
    assert (tracked.info.status, tracked.data.params["lora.rank"]) == ("FINISHED", "4")
    for tag, key in (("train/loss", "loss"), ("valid/loss", "valid_loss")):
        history = client.get_metric_history(tracked.info.run_id, tag)
        assert sorted((metric.step, metric.value) for metric in history) == list(logged(run, key).items())
    result = json.loads((run / "run.json").read_text())["result"]
    assert tracked.data.tags["verdict"] == result["verdict"]
    assert tracked.data.metrics["final/valid_loss"] == result["metrics"]["valid_loss"]
    assert "tuning" not in (run / "adapter" / "macft.json").read_text()
    assert mlflow.active_run() is None

    train(mlflow="tuning", overwrite=True, **settings)
    assert len(client.search_runs(experiments)) == 2


def test_a_tracker_that_fails_costs_one_notice_and_shows_no_password(train, monkeypatch, capsys):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://me:hunter2@nowhere/db")
    run = train(mlflow="tuning")
    messages = capsys.readouterr().err
    assert messages.count("Logging to MLflow has stopped") == 1 and "hunter2" not in messages
    assert logged(run, "loss") == {line["step"]: line["loss"] for line in read_metrics(train()) if "loss" in line}


def test_a_tracker_that_hangs_holds_up_neither_the_steps_nor_the_end(train, monkeypatch, capsys):
    pytest.importorskip("mlflow")
    released = threading.Event()
    monkeypatch.setattr(trackers.MlflowTracker, "start", lambda *_: None)
    monkeypatch.setattr(trackers.MlflowTracker, "log", lambda *_: released.wait())
    monkeypatch.setattr(trackers.MlflowTracker, "finish", lambda *_: None)
    monkeypatch.setattr(trackers, "SECONDS_TO_FINISH", 0.05)
    run = train(mlflow="tuning")
    released.set()
    assert "MLflow has not answered in time" in capsys.readouterr().err
    assert (run / "adapter" / "adapter_model.safetensors").is_file()


def test_wandb_with_no_login_says_so_and_asks_nothing(train, wandb, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("NETRC", str(tmp_path / "no-netrc"))
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    train(wandb="tuning")
    assert "Run `wandb login`" in capsys.readouterr().err


def test_a_missing_client_is_named_before_any_work(train, monkeypatch, tmp_path):
    monkeypatch.setattr("macft.errors.is_importable", lambda _: False)
    with pytest.raises(macft.MacftError, match="Weights & Biases needs macft's 'wandb' extra"):
        train(wandb="tuning", output=tmp_path / "run")
    assert not (tmp_path / "run").exists()
