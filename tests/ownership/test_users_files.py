"""macft deletes or replaces only what macft wrote, and never an input."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import macft
from tests.support import oracle, runs, samples
from tests.support.runs import macft_cli

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
# Names that macft uses itself, and others.
NAMES = [
    *("notes.txt", "thesis.docx", ".lock", ".DS_Store", ".partial-download", ".partial-2024-notes", "README.md"),
    *("config.json", "adapter_config.json", "macft.json", "run.json", "recipe.yaml", "metrics.jsonl", "report.html"),
    *("model.safetensors", "valid.safetensors", "tokenizer.json", "Modelfile", "new.Modelfile", "data/captain.jsonl"),
    *("adapter/notes.txt", "adapter/tokenizer.json", "checkpoints/best.pt", "checkpoints/step-1/notes.txt"),
    *(
        "checkpoints/step-9/adapter_model.safetensors",
        "checkpoints/damaged-step-1/a",
        "tensorboard/events.out.tfevents.1",
    ),
]


def put(folder, *names):
    contents = {}
    for name in names:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"format": 1, "mine": name}))
        contents[path] = path.read_bytes()
    return contents


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def is_intact(contents):
    assert {path: path.is_file() and path.read_bytes() for path in contents} == contents
    return True


def drafts(folder):
    return list(folder.rglob(f".partial-{os.getpid()}-*"))


def without_list(record):
    """As format 1 wrote it."""
    record.write_text(json.dumps({k: v for k, v in json.loads(record.read_text()).items() if k != "files"}))


@pytest.fixture
def adapter(llama, tmp_path):
    return oracle.saved(oracle.random_source(llama), tmp_path / "given")


@pytest.fixture
def commands(adapter, llama, chats, tiny_model, tmp_path, monkeypatch):
    """Each writing command, given the place to write to, with the suffix of the file that it writes."""
    monkeypatch.setattr("macft.report.page.training_charts", lambda *_: {})
    (tmp_path / "texts.txt").write_text("ocean\ntea\n")
    classifier = tiny_model(labels=["a", "b"])
    steps = ["train.steps=2", "train.batch_size=2", "train.save_every=1"]
    return {
        "train": (lambda to: ["train", f"model={llama}", f"data.train={chats}", f"output={to}", *steps], None),
        "export peft": (lambda to: ["export", adapter, "--to", "peft", "--out", to], None),
        "export hf": (lambda to: ["export", adapter, "--to", "hf", "--out", to], None),
        "export gguf": (lambda to: ["export", adapter, "--to", "gguf", "--out", to], ".gguf"),
        "predict": (lambda to: ["predict", classifier, "texts.txt", "--out", to], ".csv"),
        "embed": (lambda to: ["embed", adapter, "texts.txt", "--out", to], ".npy"),
        "compare": (lambda to: ["compare", adapter, "--words", "ocean", "--plot", to], ".png"),
        "recipes": (lambda to: ["recipes", "quickstart", "--out", to], ".yaml"),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["train", "export peft", "export hf", "export gguf", "predict", "embed", "compare", "recipes"]
)
def test_unrelated_files_are_unchanged_whatever_a_command_is_aimed_at(command, commands, tmp_path):
    words, suffix = commands[command]
    rng = random.Random(command)
    statuses = set()
    for trial in range(12):
        folder = tmp_path / f"folder-{trial}"
        if trial % 3 == 0:  # Among the command's own earlier output.
            assert macft_cli(*words(folder / f"new{suffix}" if suffix else folder)).status == 0
        names = [name for name in rng.sample(NAMES, rng.choice([1, 2, 8])) if not (folder / name).exists()]
        theirs = put(folder, "kept.txt", *names)
        # A file of the command's own type is not unrelated: --overwrite may replace it.
        others = [path for path in theirs if path.suffix not in (suffix, ".jsonl" if command == "predict" else None)]
        for target in (folder / f"new{suffix}" if suffix else folder, rng.choice([folder, *others])):
            for flags in ([], ["--overwrite"]):
                statuses.add(macft_cli(*words(target), *flags).status)
                assert is_intact(theirs) and not drafts(tmp_path), (target, flags)
    assert statuses == {0, 2}


@pytest.mark.parametrize("command", ["export gguf", "predict", "embed", "compare", "recipes"])
def test_a_file_of_the_commands_type_gives_way_to_overwrite_alone(command, commands, tmp_path):
    words, suffix = commands[command]
    theirs = put(tmp_path, f"old{suffix.upper()}")
    (path,) = theirs
    assert macft_cli(*words(path)).refused("exists", "--overwrite")
    assert is_intact(theirs)
    assert macft_cli(*words(path), "--overwrite").status == 0
    assert path.read_bytes() != theirs[path]


def test_an_array_under_any_name_can_be_written_again(commands, tmp_path):
    words = commands["embed"][0]("vectors.bin")
    assert macft_cli(*words).status == 0
    assert macft_cli(*words, "--overwrite").status == 0
    assert np.load("vectors.bin").shape == (2, 128)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plot.png", "plot.svg", "plot.SVG"])
def test_compare_replaces_its_own_plot_unasked(name, commands, tmp_path):
    words = commands["compare"][0](name)
    assert macft_cli(*words).status == 0
    assert macft_cli(*words).status == 0
    assert (tmp_path / name).read_bytes().startswith(b"\x89PNG" if name.endswith("png") else b"<?xml")


@pytest.mark.slow
@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_no_output_replaces_an_input_under_any_of_its_names(link, train, tiny_model, tmp_path):
    run = train(data__train=samples.labelled())
    (tmp_path / "new").mkdir()
    texts = samples.write_rows(tmp_path / "new" / "texts.jsonl", [{"text": "ocean"}])
    before = snapshot(run) | snapshot(texts.parent)
    for command, input_file, replaced, suffix in [
        ("embed", texts, texts, ".npy"),
        ("predict", texts, texts, ".csv"),
        ("predict", texts.parent, texts, ".tsv"),
        ("predict", texts, run / "metrics.jsonl", ".jsonl"),
    ]:
        out = tmp_path / f"alias{suffix}" if link else replaced
        link and link(replaced, out)
        assert macft_cli(command, run, input_file, "--out", out, "--overwrite").refused("is an input")
    assert is_intact(before)


def test_export_never_replaces_its_source_or_its_base(adapter, llama, tmp_path):
    exported = Path(macft.export(adapter, to="peft", out="peft").out)
    merged = Path(macft.export(adapter, to="hf", out="merged").out)
    (tmp_path / "alias").symlink_to(merged)
    before = snapshot(tmp_path)
    for source, out in [(exported, exported), (merged, "alias"), (merged, "merged/model.safetensors")]:
        assert macft_cli("export", source, "--to", "hf", "--out", out, "--overwrite").refused("holds the source")
    assert is_intact(before)


@pytest.mark.slow
@pytest.mark.parametrize("is_format_1", [False, True])
@pytest.mark.parametrize(
    ("first", "second"), [("hf", "peft"), ("peft", "gguf"), ("gguf", "mlx-adapter"), ("mlx-adapter", "hf")]
)
def test_an_earlier_export_goes_and_what_the_user_added_stays(
    first, second, is_format_1, adapter, tmp_path, monkeypatch
):
    monkeypatch.setattr("macft.models.weights.tensor_files._SHARD_BYTES", 600_000)
    macft.export(adapter, to=first, out="out")
    if is_format_1:
        without_list(tmp_path / "out" / "macft.json")
    theirs = put(tmp_path / "out", "README.md", ".git/HEAD", "evals/scores.json")
    macft.export(adapter, to=second, out="out", overwrite=True)
    macft.export(adapter, to=second, out="fresh")
    written_names = {path.name for path in (tmp_path / "out").iterdir()} - {"README.md", ".git", "evals"}
    assert is_intact(theirs)
    assert written_names == {path.name for path in (tmp_path / "fresh").iterdir()}


def test_an_export_follows_a_link_to_its_folder(adapter, tmp_path):
    macft.export(adapter, to="peft", out="elsewhere")
    (tmp_path / "link").symlink_to("elsewhere")
    macft.export(adapter, to="hf", out="link", overwrite=True)
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "elsewhere" / "config.json").is_file()


def test_an_edited_file_of_an_export_is_the_users(adapter, tmp_path):
    macft.export(adapter, to="gguf", out="out")
    with (tmp_path / "out" / "Modelfile").open("a") as file:
        file.write("SYSTEM You are a pirate.\n")
    before = snapshot(tmp_path / "out")
    assert macft_cli("export", adapter, "--to", "gguf", "--out", "out", "--overwrite").refused("Modelfile", "changed")
    assert is_intact(before)


@pytest.mark.slow
@pytest.mark.parametrize("is_format_1", [False, True])
def test_a_modelfile_beside_a_gguf_file_is_replaced_only_while_it_is_macfts(is_format_1, adapter, tmp_path):
    modelfile = tmp_path / "Modelfile"
    macft.export(adapter, to="gguf", out="tuned.gguf")
    written = modelfile.read_text()
    if is_format_1:
        modelfile.write_text("".join(line for line in written.splitlines(True) if not line.startswith("#")))
    macft.export(adapter, to="gguf", out="tuned.gguf", overwrite=True)
    assert modelfile.read_text() == written
    assert not (tmp_path / "tuned.Modelfile").exists()
    for mine in ("FROM ./tuned.gguf\nSYSTEM You are a pirate.\n", written + 'PARAMETER stop "Arr"\n'):
        modelfile.write_text(mine)
        macft.export(adapter, to="gguf", out="tuned.gguf", overwrite=True)
        assert modelfile.read_text() == mine
        assert (tmp_path / "tuned.Modelfile").read_text() == written


def test_the_draft_of_a_killed_export_goes_with_the_next_one(adapter, tmp_path):
    dead = subprocess.run([sys.executable, "-c", "import os; print(os.getpid())"], capture_output=True, text=True)
    put(tmp_path, f".partial-{int(dead.stdout)}-out/model.safetensors")
    running = put(tmp_path, f".partial-{os.getppid()}-out/model.safetensors")
    macft.export(adapter, to="peft", out="out")
    assert [path.name for path in tmp_path.glob(".partial-*")] == [f".partial-{os.getppid()}-out"]
    assert is_intact(running)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["adapter", "checkpoints", "checkpoints/base", "checkpoints/step-1"])
def test_a_base_model_kept_in_the_output_survives(place, train, llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "project" / place)
    before = snapshot(base)
    if place in ("adapter", "checkpoints/step-1"):
        with pytest.raises(macft.MacftError, match=r"would replace|did not write"):
            train(model=base, output=tmp_path / "project", overwrite=True)
        assert snapshot(tmp_path / "project") == before
    else:
        assert len(runs.steps_of(train(model=base, output=tmp_path / "project", overwrite=True))) == 6
    assert is_intact(before)


def test_training_does_not_replace_the_adapter_that_it_starts_from(train, tmp_path):
    run = train()
    (tmp_path / "alias").symlink_to(run)
    before = snapshot(run)
    for init in ("alias", "alias/adapter", "alias/checkpoints/step-6"):
        with pytest.raises(macft.MacftError, match="would replace"):
            train(lora__init=tmp_path / init, output=run, overwrite=True)
    assert is_intact(before)


@pytest.mark.slow
def test_a_run_is_replaced_around_what_the_user_keeps_in_it(train, tmp_path):
    run = train(tensorboard=True, train__save_every=2)
    assert macft_cli("compare", run, "--words", "ocean", "--max-tokens", 1).status == 0
    (old_log,) = (run / "tensorboard").iterdir()
    theirs = put(run, "adapter/README.md", "checkpoints/step-4/notes.txt", "tensorboard/events.out.tfevents.1")
    shutil.copytree(run / "checkpoints" / "step-6", run / "checkpoints" / "keep")
    theirs |= snapshot(run / "checkpoints" / "keep")
    train(output=run, overwrite=True, train__steps=8, train__save_every=1, data__valid="none")
    assert is_intact(theirs)
    assert not any(path.exists() for path in (old_log, run / "compare.png", run / "valid.safetensors"))
    assert [path.name for path in (run / "checkpoints" / "step-4").iterdir()] == ["notes.txt"]
    assert macft.load(run).generate("Hello", max_tokens=3)


@pytest.mark.slow
def test_clean_frees_only_what_macft_wrote(train, tmp_path):
    trained = train(train__save_every=1)
    rng = random.Random(0)
    for trial in range(12):
        run = shutil.copytree(trained, tmp_path / f"copy-{trial}")
        names = [name for name in rng.sample(NAMES, rng.choice([1, 2, 8])) if not (run / name).exists()]
        theirs = put(run, "checkpoints/step-6/notes.txt", "checkpoints/step-5/adapter_config.json", *names)
        theirs |= snapshot(run / "checkpoints" / "step-5") | snapshot(run / "adapter")
        theirs |= snapshot(shutil.copytree(run / "checkpoints" / "step-4", run / "checkpoints" / "keep"))
        elsewhere = shutil.copytree(run / "checkpoints" / "step-4", tmp_path / f"elsewhere-{trial}")
        (run / "checkpoints" / "step-30").symlink_to(elsewhere)
        theirs |= snapshot(elsewhere)
        assert macft_cli("clean", run, "--yes").status == 0
        assert is_intact(theirs) and not drafts(tmp_path)
        assert not (run / "checkpoints" / "step-4").exists()


@pytest.mark.slow
def test_an_edited_recipe_in_a_run_is_used_and_kept(train, capsys):
    run = train()
    edited = "# My notes.\n" + (run / "recipe.yaml").read_text().replace("steps: 6", "steps: 2")
    (run / "recipe.yaml").write_text(edited)
    assert macft.train(run / "recipe.yaml", overwrite=True).steps == 2
    assert (run / "recipe.yaml").read_text() == edited
    assert "has been edited" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["finished", "interrupted"])
def test_overwrite_replaces_a_run_in_format_1(name, tmp_path):
    run = shutil.copytree(FORMAT_1, tmp_path / "format-1") / name
    theirs = put(run, "notes.txt", "checkpoints/notes.txt")
    assert macft_cli("train", run / "recipe.yaml", "train.steps=2", "data.valid=none", "--overwrite").status == 0
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["notes.txt", "step-2"]
    assert is_intact(theirs)
    assert len(runs.steps_of(run)) == 2
    assert not (run / "valid.safetensors").exists()


def test_a_record_cannot_name_a_file_outside_its_folder(adapter, tmp_path):
    macft.export(adapter, to="peft", out="out")
    theirs = put(tmp_path, "notes.txt")
    record = json.loads((tmp_path / "out" / "macft.json").read_text())
    record["files"] |= {"../notes.txt": None, str(tmp_path / "notes.txt"): None}
    (tmp_path / "out" / "macft.json").write_text(json.dumps(record))
    macft.export(adapter, to="peft", out="out", overwrite=True)
    assert is_intact(theirs)


def test_a_checkpoint_is_flushed_to_a_macs_medium_before_it_gets_its_name(train, tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    flushed = set()
    checkpoint = tmp_path / "run" / "checkpoints" / "step-6"
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(
        fcntl, "fcntl", lambda file, command: flushed.add((os.fstat(file).st_ino, command, checkpoint.exists()))
    )
    train(output=tmp_path / "run")
    assert {(path.stat().st_ino, 51, False) for path in checkpoint.iterdir()} <= flushed
    assert (checkpoint.parent.stat().st_ino, 51, True) in flushed
