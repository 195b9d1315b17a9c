"""The teacher's pass: it runs once and alone, resumes, is shared where it may be, and is used nowhere else."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier
from types import SimpleNamespace

import numpy as np
import pytest

import macft
from macft import MacftError
from macft.backends.model_runner import ModelRunner
from macft.data.examples import Examples
from macft.data.teacher_logits import read_part
from macft.inference.teacher.parts import find_or_compute
from macft.inference.teacher.passes import TeacherPasses
from macft.recipe import nested
from macft.runs.metrics_log import read_metrics
from macft.training import distillation
from tests.support import runs, samples
from tests.support.machines import TORCH, needs_mlx
from tests.support.ranks import as_words, launch

LOGITS = "teacher-logits"


@pytest.fixture
def teacher(tiny_model):
    return tiny_model(num_hidden_layers=3)


@pytest.fixture
def settings(teacher, tmp_path):
    rows = samples.write_rows(tmp_path / "partly.jsonl", samples.partly_answered())
    return {"task": "distill", "teacher": teacher, "data__train": rows, "train__max_new_tokens": 3}


@pytest.fixture
def computed(monkeypatch):
    """Lists the examples of each part of logits that is computed. Parts are small, so that there are several."""
    monkeypatch.setattr("macft.inference.teacher.parts.FIRST_PART_TOKENS", 256)
    parts = []
    top_tokens = TeacherPasses._top_tokens

    def recorded(passes, examples, indices):
        parts.append(indices.tolist())
        return top_tokens(passes, examples, indices)

    monkeypatch.setattr(TeacherPasses, "_top_tokens", recorded)
    return parts


def parts_of(run):
    return sorted((run / LOGITS).iterdir())


def stop_after_parts(count, patch):
    """Presses Ctrl-C while the part after that many is being written."""
    write_part = distillation.write_part
    remaining = iter(range(count))

    def write(*arguments):
        write_part(*arguments)
        if next(remaining, None) is None:
            raise KeyboardInterrupt

    patch.setattr(distillation, "write_part", write)


def test_the_teacher_is_gone_before_the_student_is_loaded_and_is_not_loaded_to_resume(train, settings, monkeypatch):
    events = []
    load = ModelRunner.__init__
    close = ModelRunner.close

    def note(event, runner):
        if runner._load_spec.weights.paths:  # The self-check's model has no files.
            events.append((event, runner._load_spec.weights.spec.num_hidden_layers))

    monkeypatch.setattr(ModelRunner, "__init__", lambda runner, spec: (load(runner, spec), note("load", runner))[0])
    monkeypatch.setattr(ModelRunner, "close", lambda runner: (close(runner), note("close", runner))[0])
    with pytest.raises(KeyboardInterrupt):
        train(callback=runs.stop_at(2), output=Path("run"), **settings)
    train(output=Path("run"), **settings)
    assert events == [("load", 3), ("close", 3), ("load", 2), ("close", 2), ("load", 2), ("close", 2)]


@needs_mlx
def test_mlx_holds_none_of_the_teachers_memory_when_it_loads_the_student(train, settings, monkeypatch):
    import mlx.core as mx

    held_bytes = []
    load = ModelRunner.__init__

    def note_and_load(runner, load_spec):
        if load_spec.weights.paths:
            held_bytes.append(mx.get_active_memory())
        load(runner, load_spec)

    monkeypatch.setattr(ModelRunner, "__init__", note_and_load)
    train({"backend": "mlx", "device": "cpu"}, train__steps=1, **settings)
    before_teacher, before_student = held_bytes
    assert before_student - before_teacher < 0.01 * (settings["teacher"] / "model.safetensors").stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_stopped_pass_goes_on_from_its_last_part(overwrite, train, settings, computed, monkeypatch):
    unbroken = train(**settings)
    all_parts = list(computed)
    answer_parts = sum(path.name.startswith("answers") for path in parts_of(unbroken))
    assert len(all_parts) > 3

    run = train(train__steps=1) if overwrite else Path("run")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_after_parts(answer_parts + 2, patch)
        train(output=run, overwrite=overwrite, **settings)
    working_folder = run / ".replacement" if overwrite else run
    (working_folder / LOGITS / ".partial-1-logits-0").write_text("A kill leaves a draft like this.")
    computed.clear()
    train(output=run, overwrite=overwrite, **settings)
    assert computed == all_parts[2:]
    runs.assert_same_run(run, unbroken, TORCH)
    assert [path.name for path in parts_of(run)] == [path.name for path in parts_of(unbroken)]
    assert not (run / ".replacement").exists()


@pytest.mark.slow
def test_a_damaged_or_missing_part_is_computed_again(train, settings, computed):
    unbroken = train(**settings)
    with pytest.raises(KeyboardInterrupt):
        train(callback=runs.stop_at(3), output=Path("run"), **settings)
    flipped, cut, missing = [path for path in parts_of(Path("run")) if path.name.startswith("logits")][:3]
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    cut.write_bytes(cut.read_bytes()[:-9])
    missing.unlink()
    computed.clear()
    runs.assert_same_run(train(output=Path("run"), **settings), unbroken, TORCH)
    assert len(computed) == 3


@pytest.mark.slow
def test_logits_serve_only_the_teacher_and_the_rows_that_they_came_from(train, settings, computed, llama, tmp_path):
    first_teacher = train(train__steps=1)
    second_teacher = train(train__steps=2)  # It differs only in its adapter.
    run = train(**settings | {"teacher": first_teacher})
    part_count = len(computed)
    with pytest.raises(MacftError, match="the content of teacher has changed"):
        train(output=run, **settings | {"teacher": second_teacher})

    def parts_computed_by_overwriting(**changes):
        computed.clear()
        train(output=run, overwrite=True, **settings | changes)
        return len(computed)

    moved = shutil.copytree(first_teacher, tmp_path / "moved")
    assert parts_computed_by_overwriting(teacher=moved, lora__rank=2) == 0
    assert parts_computed_by_overwriting(teacher=second_teacher) >= part_count - 1
    runs.assert_same_run(run, train(**settings | {"teacher": second_teacher}), TORCH)

    rows = samples.partly_answered()
    rows[-1]["messages"][-1] = samples.assistant("Aye.")
    edited = samples.write_rows(tmp_path / "edited.jsonl", rows)
    assert 0 < parts_computed_by_overwriting(teacher=second_teacher, data__train=edited) < part_count
    fresh = train(**settings | {"teacher": second_teacher, "data__train": edited})
    runs.assert_same_run(run, fresh, TORCH)
    assert [path.name for path in parts_of(run)] == [path.name for path in parts_of(fresh)]


@pytest.mark.slow
def test_a_run_does_not_go_on_with_answers_that_are_cut_off_elsewhere(train, settings):
    rows = [{"prompt": f"Why {letter}?"} for letter in "abcdefghij"]
    settings |= {"data__train": rows, "train__max_new_tokens": 16, "output": Path("run")}
    run = train(train__steps=1, data__max_length=200, **settings)
    longest = int(Examples.load(run / "valid.safetensors").lengths.max())
    with pytest.raises(MacftError, match=f"data.max_length was 200 and is now {longest - 2}"):
        train(train__steps=2, extend=True, data__max_length=longest - 2, **settings)
    train(train__steps=2, extend=True, data__max_length=100, **settings)  # This limit changes no answer.


@pytest.mark.slow
def test_answers_are_written_again_if_the_teacher_stops_at_other_tokens(train, settings, teacher, tmp_path):
    copy = shutil.copytree(teacher, tmp_path / "copy")
    settings |= {"teacher": copy, "data__valid": [{"prompt": "Why?"}], "train__steps": 1, "output": Path("run")}
    before = Examples.load(train(**settings) / "valid.safetensors")
    first_token = int(before.tokens[before.loss_mask][0])
    (copy / "generation_config.json").write_text(json.dumps({"eos_token_id": first_token}))
    after = Examples.load(train(overwrite=True, **settings) / "valid.safetensors")
    assert before.loss_mask.sum() == 3
    assert after.loss_mask.sum() == 1


@pytest.mark.slow
def test_a_short_run_has_only_its_own_rows_read_and_can_be_extended(train, settings, computed):
    settings |= {"data__valid": "none", "train__schedule": "constant", "train__warmup": 0}
    run = train(train__steps=2, report=True, **settings)
    assert sum(map(len, computed)) == 8
    assert (run / "report.html").exists()
    train(output=run, train__steps=8, extend=True, **settings)
    np.testing.assert_allclose(runs.losses_of(run), runs.losses_of(train(train__steps=8, **settings)), rtol=1e-4)


@pytest.mark.slow
def test_a_sweep_runs_each_teacher_once_and_ranks_no_run_against_another_teachers(
    llama, settings, computed, tiny_model
):
    words = as_words(settings | {"model": llama, "data__valid": 0.2, "train__steps": 6, "train__batch_size": 4})
    words += [*runs.machine_words(TORCH), "output=sweep", "--json"]
    comparison = runs.macft_cli("sweep", *words, "--try", "lora.rank=2,4").json
    first, second = (Path(run["output"]) for run in comparison["runs"])
    assert comparison["best"]
    assert len(computed) == sum(path.name.startswith("logits") for path in parts_of(first))
    assert all(map(Path.samefile, parts_of(first), parts_of(second)))

    other = tiny_model(num_hidden_layers=1)
    assert runs.macft_cli("train", *words, f"teacher={other}", "output=other").status == 0
    comparison = runs.macft_cli("compare", first, "other", "--json").json
    assert comparison["best"] is None and "different teachers" in " ".join(comparison["warnings"])


@pytest.mark.slow
def test_the_logits_are_never_pushed_and_a_users_file_beside_them_stays(train, settings, hub, teacher):
    run = train(push="someone/student", **settings)
    assert not any("logits" in name or "answers" in name for name in hub.files)
    assert not any(str(teacher).encode() in content for content in hub.files.values())
    (run / LOGITS / "notes.txt").write_text("mine")
    train(output=run, overwrite=True)
    assert [path.name for path in parts_of(run)] == ["notes.txt"]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "split"), [("torch", "layers"), pytest.param("mlx", "data", marks=needs_mlx)])
def test_ranks_share_the_pass_and_give_one_ranks_run(backend, split, train, settings, llama, tmp_path):
    alone = train({"backend": backend, "device": "cpu"}, **settings)
    run = tmp_path / "ranks"
    words = as_words(settings | {"model": llama, "output": run, "machine__device": "cpu", "machine__split": split})
    words += ["data.valid=0.2", "lora.rank=4", "train.steps=6", "train.batch_size=4", "train.learning_rate=3e-3"]
    process = launch(backend, words)
    _, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    for key in ("loss", "valid_loss"):
        actual, expected = ([line[key] for line in read_metrics(path) if key in line] for path in (run, alone))
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_rank_on_another_disk_is_sent_each_part(tmp_path):
    arrays = {"tokens": np.arange(6, dtype=np.int32).reshape(3, 2), "log_probs": np.full((3, 3), -1.5, np.float32)}
    stores = [distillation._ScratchStore(tmp_path / "nowhere", tmp_path / f"disk-{rank}") for rank in range(2)]
    parts = on_threads(lambda group: find_or_compute(stores[group.rank], "part.safetensors", lambda: arrays, group))
    for rank, part in enumerate(parts):
        assert part["tokens"].path.parent.name == f"disk-{rank}"
        np.testing.assert_equal(read_part(part), arrays)


def on_threads(work, size=2):
    """Returns what each rank's `work` does, with threads for ranks."""
    barrier = Barrier(size, timeout=10)
    contributions = [None] * size

    def run(rank):
        def all_reduce(values):
            contributions[rank] = values
            barrier.wait()
            total = sum(contributions[1:], contributions[0])
            barrier.wait()
            return total

        return work(SimpleNamespace(rank=rank, size=size, all_reduce=all_reduce))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


# Planning.


def test_the_plan_gives_the_disk_that_the_logits_take(train, llama, teacher, chats):
    recipe = {"model": llama, "task": "distill", "teacher": teacher, "data.train": chats, "data.valid": 0.2}
    plan = macft.plan(nested(recipe | {"train.steps": 2, "train.batch_size": 4}), hardware="m1-8gb")
    run = train(task="distill", teacher=teacher, train__steps=2)
    assert sum(path.stat().st_size for path in parts_of(run)) == pytest.approx(plan.teacher["logits_bytes"], rel=0.01)


def test_a_teacher_larger_than_memory_is_planned_to_stream_unquantized(chats):
    sizes = {"model_type": "llama", "vocab_size": 32000, "num_attention_heads": 32, "torch_dtype": "bfloat16"}
    for name, hidden_size, layers in (("student", 2048, 16), ("teacher", 8192, 80)):
        Path(name).mkdir()
        config = sizes | {"hidden_size": hidden_size, "intermediate_size": 3 * hidden_size, "num_hidden_layers": layers}
        Path(name, "config.json").write_text(json.dumps(config))
    words = ["model=student", f"data.train={chats}", "--hardware", "m2-16gb"]
    alone = runs.macft_cli("plan", *words, "--json").json
    words += ["task=distill", "teacher=teacher"]
    plan = runs.macft_cli("plan", *words, "--json").json
    teacher = plan["teacher"]
    assert plan["fits"] and 70 < teacher["stream"] <= 80
    assert plan["peak_bytes"] == max(teacher["peak_bytes"], sum(plan["memory"].values())) <= plan["budget_bytes"]
    assert plan["seconds"] == pytest.approx(alone["seconds"] + teacher["seconds"], rel=0.05)
    assert plan["disk_bytes"] == alone["disk_bytes"] + teacher["disk_bytes"]
    assert "The teacher runs first and alone" in runs.macft_cli("plan", *words).out
    assert runs.macft_cli("plan", *words, "machine.memory=3GiB").refused("does not fit")
