"""What has been released keeps working. Add to these lists and fixtures; never change or remove an entry."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import macft
from tests.support import runs
from tests.support.damage import zero_half
from tests.support.released import FIXTURES, public_surface


def test_the_public_surface_is_the_pinned_one():
    assert public_surface() == json.loads((FIXTURES / "public-surface.json").read_text())


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1", tmp_path / "format-1"))
    return json.loads(Path("expected.json").read_text())


def test_a_finished_run_in_format_1_opens(format_1, machine):
    with macft.load("finished", machine=machine) as model:
        assert model.evaluate()["loss"] == pytest.approx(format_1["valid_loss"], rel=1e-4)
        assert model.predict("ocean tides")[0]["scores"] == pytest.approx(format_1["scores"], abs=1e-4)
    assert macft.export("finished", to="hf", out="merged").check["passed"]
    assert runs.macft_cli("train", "finished/recipe.yaml", *runs.machine_words(machine), "--json").json["steps"] == 4


def test_an_interrupted_run_in_format_1_resumes(format_1, machine):
    outcome = runs.macft_cli("train", "interrupted/recipe.yaml", *runs.machine_words(machine))
    assert outcome.status == 0
    assert "Resuming after step 3" in outcome.err
    np.testing.assert_allclose(runs.losses_of(Path("interrupted")), format_1["losses"], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adapter_model.safetensors", "optimizer.safetensors"])
def test_a_checkpoint_in_format_1_that_is_half_zeros_is_set_aside(name, format_1):
    zero_half(Path("interrupted/checkpoints/step-3") / name)
    outcome = runs.macft_cli("train", "interrupted/recipe.yaml")
    assert outcome.status == 0
    assert "step-3 is damaged" in outcome.err
    np.testing.assert_allclose(runs.losses_of(Path("interrupted")), format_1["losses"], atol=1e-4)


def test_an_older_run_on_texts_beside_scores_resumes_as_plain_text(train, tmp_path):
    rows = [{"text": f"the sea, part {number}", "score": number / 7} for number in range(12)]
    run = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        train(data__train=rows, task="sft", output=run, train__steps=3, callback=runs.stop_at(1))
    record = json.loads((run / "run.json").read_text())
    del record["settings"]["data.pair_column"]  # A release without this key inferred sft for these rows.
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(KeyboardInterrupt):
        train(data__train=rows, output=run, train__steps=3, callback=runs.stop_at(2))
    assert len(runs.steps_of(train(data__train=rows, output=run, train__steps=3))) == 3


def test_a_later_format_is_refused(format_1):
    Path("finished/run.json").write_text('{"format": 2}')
    assert runs.macft_cli("eval", "finished").refused("format 2", "Upgrade")


@pytest.mark.slow
def test_a_run_whose_rows_now_give_other_tokens_opens_and_names_the_way_on(format_1):
    shutil.copytree(FIXTURES / "format-1-other-tokens", ".", dirs_exist_ok=True)
    before = {path: path.read_bytes() for path in Path("flagged").rglob("*") if path.is_file()}
    start = f"lora.init={Path('flagged/checkpoints/step-2').absolute()}"
    assert runs.macft_cli("train", "flagged/recipe.yaml").refused("An earlier macft began this run", start)
    assert all(path.read_bytes() == content for path, content in before.items())
    assert runs.macft_cli("eval", "flagged", "--json").json["loss"] > 0
    assert runs.macft_cli("generate", "flagged", "Hello", "--max-tokens", 2).status == 0
    assert macft.export("flagged", to="hf", out="merged").check["passed"]
    assert runs.macft_cli("train", "flagged/recipe.yaml", start, "output=on", "--json").json["steps"] == 4


@pytest.mark.slow
def test_a_run_that_shuffled_questions_about_documents_keeps_its_order(format_1, machine):
    shutil.copytree(FIXTURES / "format-1-shuffled", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected-shuffled.json").read_text())
    settings = expected["settings"] | {f"machine.{key}": value for key, value in machine.items()}
    refusal = train_again("shuffled", settings, "train.group_by_prefix=true")
    assert refusal.refused("train.group_by_prefix was False and is now True")

    # The first resume writes run.json anew, and the second must still find the order there.
    with pytest.raises(KeyboardInterrupt):
        macft.train(settings | {"output": "shuffled"}, callback=runs.stop_at(4))
    assert "Resuming after step 4" in train_again("shuffled", settings).err
    np.testing.assert_allclose(runs.losses_of(Path("shuffled")), expected["losses"], atol=1e-4)

    train_again("grouped", settings)
    assert np.abs(runs.losses_of(Path("grouped")) - expected["losses"]).max() > 1e-2


@pytest.fixture
def methods(format_1):
    shutil.copytree(FIXTURES / "format-1-methods", ".", dirs_exist_ok=True)
    return json.loads(Path("expected-by-run.json").read_text())


def train_again(name, settings, *words):
    typed = (f"{key}={json.dumps(value) if isinstance(value, list) else value}" for key, value in settings.items())
    return runs.macft_cli("train", *typed, f"output={name}", "--json", *words)


@pytest.mark.slow_except("torch-cpu-default-split", "mlx-cpu-new-tokens")
@pytest.mark.parametrize("name", ["dora", "full", "new-tokens", "grpo", "dpo", "extended", "default-split", "overlap"])
def test_a_run_of_each_method_in_format_1_opens_and_resumes_on_its_own_rows(name, methods, machine):
    expected = methods[name]
    held_out = Path(name, "valid.safetensors").read_bytes()
    with macft.load(name, machine=machine) as model:
        assert model.evaluate(max_tokens=2)["loss"] == pytest.approx(expected["stored"], rel=1e-4)
    outcome = train_again(name, expected["settings"], *runs.machine_words(machine))
    assert outcome.json["metrics"] == pytest.approx(expected["metrics"], rel=2e-4, abs=1e-5)
    assert "Resuming after step" in outcome.err
    assert Path(name, "valid.safetensors").read_bytes() == held_out
    np.testing.assert_allclose(runs.losses_of(Path(name)), expected["losses"], atol=1e-4)


@pytest.mark.slow
def test_a_run_in_format_1_keeps_its_split_through_resuming_and_extending(methods):
    settings = methods["default-split"]["settings"]
    rows = train_again("default-split", settings).json["measures"]["loss"]["rows"]
    extended = train_again("default-split", settings | {"train.steps": 5}, "--extend")
    assert extended.json["measures"]["loss"]["rows"] == rows
    assert train_again("anew", settings).json["measures"]["loss"]["rows"] != rows


@pytest.mark.parametrize("name", ["full", "new-tokens"])
def test_a_finished_run_in_format_1_has_its_starting_model(name, methods):
    with macft.load(f"{name}-finished") as model:
        assert model.evaluate()["loss"] == pytest.approx(methods[name]["finished"]["loss"], rel=1e-5)
        assert model.evaluate(tuned=False)["loss"] == pytest.approx(methods[name]["finished"]["before"], rel=1e-5)


def test_a_run_in_format_1_that_made_a_letter_special_opens_and_names_the_way_on(methods):
    expected = methods["letter-token"]
    assert runs.macft_cli("eval", "letter-token", "--json").json["loss"] == pytest.approx(expected["stored"], rel=1e-4)
    assert train_again("letter-token", expected["settings"]).refused("lora.init=")
