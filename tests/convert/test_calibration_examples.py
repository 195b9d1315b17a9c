"""Which rows a quantized export is calibrated on, and which it is checked on."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import macft
from macft.adapters.source import open_source
from macft.convert.calibration.examples import calibration_data
from macft.data.examples import ExampleBuilder, Examples
from macft.data.general import general_chats, general_texts
from macft.recipe import Machine
from macft.tasks.common.loss_positions import completion_tokens
from macft.tasks.datasets import calibration_sample
from macft.tasks.datasets.calibration_sample import random_sample, sequence_hashes, training_sample
from tests.support import oracle, runs, samples
from tests.support.machines import TORCH
from tests.support.released import FIXTURES

STORED = "calibration.safetensors"
GRPO = {"task": "grpo", "reward": "f1", "train__group_size": 2, "train__max_new_tokens": 3}


def examples_for(source, data=None, base=None):
    chosen = calibration_data(open_source(str(source), base), Machine(**TORCH), data, {})
    calibrated_on = sequence_hashes(chosen.general) | (sequence_hashes(chosen.training) if chosen.training else set())
    assert len(chosen.check) and calibrated_on.isdisjoint(sequence_hashes(chosen.check))
    return chosen


def numbered(count, length=4):
    builder = ExampleBuilder()
    for row in range(count):
        builder.add(row, completion_tokens([row] * length, 1))
    return builder.build()


def texts_of(examples, source):
    tokenizer = open_source(str(source)).model.tokenizer
    return [tokenizer.decode(examples.sequences(index)[0].tolist()) for index in range(len(examples))]


def test_a_sample_is_seeded_bounded_and_from_all_over_the_data(monkeypatch):
    train = numbered(5000)
    sample = training_sample(train, None, seed=0)
    assert len(sample) == 512 and np.ptp(sample.within(200).rows) > 4000
    assert sample.fingerprint() == training_sample(train, None, seed=0).fingerprint()
    assert sample.fingerprint() != training_sample(train, None, seed=1).fingerprint()
    monkeypatch.setattr(calibration_sample, "_MAX_TOKENS", 1000)
    assert len(training_sample(numbered(50, length=100), None, seed=0)) == 10
    assert len(sample.within(11)) == 2 and len(sample.within(1)) == 1


def test_a_sample_has_no_copy_of_a_validation_row():
    assert set(random_sample(numbered(10), numbered(6), seed=0).rows) == {6, 7, 8, 9}


def test_a_run_and_its_checkpoints_are_calibrated_on_its_training_rows_even_without_the_data(train, chats):
    run = train(train__steps=1)
    chats.unlink()
    valid = Examples.load(run / "valid.safetensors")
    for source in (run, run / "adapter", run / "checkpoints" / "step-1"):
        chosen = examples_for(source)
        assert chosen.checked_on == "validation rows" and chosen.check.fingerprint() == valid.fingerprint()
        assert len(chosen.training) + len(valid) == 24


@pytest.mark.slow_except("dpo")
@pytest.mark.parametrize("task", ["dpo", "orpo", "kto"])
def test_a_preference_run_is_calibrated_on_its_good_and_its_bad_answers(task, train):
    run = train(task=task, data__train=samples.rated() if task == "kto" else samples.pairs(), train__steps=1)
    training = examples_for(run).training
    is_rejected = ["I do not know" in text for text in texts_of(training, run)]
    assert training.width == 1 and 0.3 < np.mean(is_rejected) < 0.7
    # ORPO's loss covers the prompts too, but they are not what the model will write.
    assert not training.loss_mask[training.offsets[:-1] + 1].any()


@pytest.mark.slow
def test_a_reward_run_is_calibrated_and_checked_on_its_own_completions(train):
    run = train(**GRPO, train__steps=1)
    chosen = examples_for(run)
    stored = Examples.load(run / STORED)
    assert len(chosen.training) == len(stored) and chosen.check_task is None
    for examples in (chosen.training, chosen.check):
        completion_lengths = np.add.reduceat(examples.loss_mask, examples.offsets[:-1], dtype=int)
        assert completion_lengths.min() >= 1 and completion_lengths.max() == 3
    assert examples_for(run).training.fingerprint() == chosen.training.fingerprint()


def test_a_run_without_validation_rows_is_checked_on_rows_that_are_left_out_of_calibration(train):
    chosen = examples_for(train(data__train=samples.chats(40), data__valid="none", train__steps=1))
    assert chosen.checked_on == "rows left out of calibration" and (len(chosen.training), len(chosen.check)) == (32, 8)


def test_a_run_that_validates_on_its_training_rows_has_half_of_them_for_each(train, chats):
    chosen = examples_for(train(data__valid=chats, train__steps=1))
    assert len(chosen.training) == len(chosen.check) == 12


def test_without_its_sample_a_run_reads_its_data_again_unless_that_has_changed(train, chats, capsys):
    run = train(train__steps=1)
    stored = examples_for(run).training.fingerprint()
    (run / STORED).write_bytes((run / "valid.safetensors").read_bytes())
    assert examples_for(run).training.fingerprint() == stored and "not as the run wrote it" in capsys.readouterr().err
    (run / STORED).unlink()
    assert examples_for(run).training.fingerprint() == stored
    samples.write_rows(chats, samples.chats(25))
    assert examples_for(run).training is None and "--data" in capsys.readouterr().err
    chats.unlink()
    assert examples_for(run).training is None and "cannot be read" in capsys.readouterr().err


@pytest.mark.slow_except("interrupted")
@pytest.mark.parametrize("name", ["interrupted", "dora", "dpo", "grpo", "full-finished", "new-tokens"])
def test_a_released_run_reads_its_data_again(name, tmp_path):
    for fixture in ("format-1", "format-1-methods"):
        shutil.copytree(FIXTURES / fixture, tmp_path, dirs_exist_ok=True)
    assert not (Path(name) / STORED).exists() and len(examples_for(name).training) > 3


@pytest.mark.slow
def test_a_damaged_validation_file_does_not_fail_the_export_at_its_very_end(train, plain_rounding, capsys):
    run = train(train__steps=1)
    (run / "valid.safetensors").write_bytes(b"cut")
    assert macft.export(run, to="gguf", out="out", quantize=8).check["checked_on"] == "general text"
    assert capsys.readouterr().err.count("not as the run wrote it") == 1


def test_data_gives_rows_to_a_source_that_has_none(llama, tmp_path, capsys):
    adapter = oracle.saved(oracle.random_source(llama), tmp_path / "adapter")
    chosen = examples_for(adapter)
    assert chosen.training is None and chosen.checked_on == "general text" and "--data" in capsys.readouterr().err
    chosen = examples_for(adapter, samples.chats(40))
    assert (len(chosen.training), len(chosen.check)) == (32, 8) and not capsys.readouterr().err


def test_data_never_brings_the_validation_rows_into_calibration(train, chats):
    valid_rows = samples.chats(30)[24:]
    run = train(data__valid=valid_rows, train__steps=1)
    assert len(examples_for(run, samples.chats(30)).training) == 24
    with pytest.raises(macft.MacftError, match="only the run's validation rows"):
        examples_for(run, valid_rows)


def test_data_never_brings_a_validation_prompt_into_calibration_with_another_answer(train):
    rows = [{"prompt": f"Who is number {number}?", "completion": "Ahoy!"} for number in range(12)]
    run = train(data__train=rows[:8], data__valid=rows[8:], train__steps=1)
    reworded = [row | {"completion": "Nobody."} for row in rows]
    assert set(examples_for(run, reworded).training.rows) == set(range(8))


def test_a_prompt_that_all_rows_share_leaves_out_only_the_validation_rows_themselves(train):
    rows = [{"prompt": "Write a poem.", "completion": f"Ahoy, number {number}!"} for number in range(12)]
    run = train(data__train=rows[:10], data__valid=rows[10:], train__steps=1)
    assert set(examples_for(run, rows).training.rows) == set(range(10))


def test_the_general_text_goes_through_the_models_template_if_it_has_one(llama, tmp_path):
    plain = shutil.copytree(llama, tmp_path / "plain")
    (plain / "chat_template.jinja").unlink()
    for model, has_template in ((llama, True), (plain, False)):
        chosen = examples_for(model)
        texts = texts_of(chosen.general, model) + texts_of(chosen.check, model)
        assert len(texts) >= len(general_chats()) + len(general_texts()) and chosen.general.lengths.max() <= 384
        (greeting,) = [text for text in texts if "How can I help you today?" in text]
        assert ("assistant" in greeting) == has_template


@pytest.mark.slow
def test_the_sample_stays_in_the_run(hub, train):
    run = train()
    sample = Examples.load(run / STORED).sequences(0)[0].tobytes()
    assert sample in (run / STORED).read_bytes()
    exports = [macft.export(run, to=to, out=to, quantize=8, min_kept=0).out for to in ("mlx", "gguf")]
    for folder in (run, run / "checkpoints" / "step-6", *exports):
        assert runs.macft_cli("push", folder, "someone/tuned").status == 0
        assert STORED not in hub.files and not any(sample in content for content in hub.files.values())
    for folder in exports:
        assert not any(sample in content for content in runs.contents(Path(folder)).values())
