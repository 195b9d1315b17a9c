"""Which files `data.train` takes for documents, the examples that they give, and what validation holds out."""

import json
from collections import Counter

import numpy as np
import pytest

from macft.data.documents import find_documents
from macft.errors import MacftError
from macft.recipe_files import load_recipe
from macft.runs.migrations import setup_rules, version_marks
from macft.training.setup import open_data
from tests.support import samples, tiny
from tests.support.document_files import SCAN, article, articles, docx, pdf, pdf_line, word_paragraph, write_files
from tests.support.runs import assert_same_run, essence, losses_of, macft_cli, stop_at

ROWS = "".join(json.dumps({"text": f"Row {number}"}) + "\n" for number in range(3))
WRITTEN = "".join(json.dumps(row | {"source": {"file": "a.md"}}) + "\n" for row in samples.chats()[:3])


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my docs [2024]"


@pytest.fixture
def dataset_of(llama):
    def dataset(source, **changes):
        settings = {"model": llama, "data.train": source}
        settings |= {key.replace("__", "."): value for key, value in changes.items()}
        return open_data(load_recipe(settings))[2]

    return dataset


def files_of(dataset, examples, folder):
    """Returns the files that the examples came from, in order, by their names within the folder."""
    files = [] if examples is None else [dataset.reader.place(row)[0] for row in examples.rows.tolist()]
    return list(dict.fromkeys(file.removeprefix(f"{folder}/") for file in files))


def targets_of(examples):
    return examples.tokens[examples.loss_mask].tolist()


def test_a_real_folder_gives_its_documents_and_one_summary(folder, llama):
    kept = {
        "B.MD": "# Tides",
        "a/training-plan.txt": "One\n\nTwo",
        "a-z.html": "<p>Moon</p>",
        "dev/deep/er/notes.docx": docx(word_paragraph("Rain")),
        "eval.pdf": pdf([pdf_line("Sun", 700), SCAN]),
    }
    left_out = {
        **dict.fromkeys([".git/a.md", ".obsidian/b.md", "node_modules/c/README.md", "._B.MD", ".DS_Store"], "No"),
        **dict.fromkeys(["~$notes.docx", "env/pyvenv.cfg", "env/lib/d.txt", "a-z_files/ad.html"], "Nor this"),
        "runs/first/run.json": json.dumps({"format": 1, "fingerprints": {}, "settings": {}}),
        "runs/first/report.html": "<p>A report</p>",
        "package.json": json.dumps({"name": "site", "text": "x"}),
        "figure.png": b"x",
    }
    skipped = {"copy.md": "# Tides\r\n", "old.doc": b"x", "scan-1.pdf": pdf([SCAN]), "scan-2.pdf": pdf([SCAN] * 2)}
    write_files(folder, kept | left_out | skipped)
    write_files(folder.parent, {"outside.md": "Not in the folder"})
    for name, target in {"loop": folder, "up": folder.parent, "again": folder / "a", "self": folder / "self"}.items():
        (folder / name).symlink_to(target)

    outcome = macft_cli("data", f"model={llama}", f"data.train={folder}", "data.valid=none", "--show=9", "--json")
    summary = outcome.json
    assert [example["file"] for example in summary["examples"]] == [str(folder / name) for name in kept]
    assert [entry["file"] for entry in summary["skipped"]] == [str(folder / name) for name in skipped]
    assert "Read 5 documents" in outcome.err
    assert "Skipped 2 files (scan-1.pdf, scan-2.pdf): no text" in outcome.err
    assert "no text on 1 page of eval.pdf" in outcome.err
    assert outcome.err.count("Note:") == 4


def test_patterns_lists_and_single_files(folder, dataset_of):
    write_files(folder, {"a.md": "A", "b[1].MD": "B", "c.txt": "C", "sub/d.md": "D", "sub/node_modules/e.md": "E"})
    expected = {
        "*.md": ["a.md", "b[1].MD"],
        "**/*.md": ["a.md", "b[1].MD", "sub/d.md"],
        "*": ["a.md", "b[1].MD", "c.txt", "sub/d.md"],
        "b[1].MD": ["b[1].MD"],
    }
    for pattern, names in expected.items():
        dataset = dataset_of(f"{folder}/{pattern}", data__valid="none")
        assert files_of(dataset, dataset.train, folder) == names
    assert len(find_documents([folder / "sub", folder / "**" / "*.md"]).files) == 3
    with pytest.raises(MacftError, match=r"no file or folder .* Did you mean a.md"):
        dataset_of(folder / "aa.md")


@pytest.mark.parametrize(
    ("files", "unit", "train", "valid", "are_documents"),
    [
        ("train.jsonl valid.txt a.md b.md", "documents", "train.jsonl", "valid.txt", True),
        ("train.jsonl a.md b.md", "auto", "train.jsonl", "", False),
        ("train.txt valid.txt a.md", "auto", "train.txt", "valid.txt", False),
        ("train.txt valid.txt", "documents", "train.txt", "valid.txt", True),
        ("train.md valid.md test.md README.md", "auto", "train.md", "valid.md", True),
        ("train/a.md train/b.txt dev/c.md", "auto", "train/a.md train/b.txt", "dev/c.md", True),
        ("bus.md dev.md testing.md training.txt", "auto", "bus.md dev.md testing.md training.txt", "", True),
        ("bus.md train.md", "auto", "bus.md train.md", "", True),
        ("a.txt b.txt README.md", "auto", "a.txt b.txt", "", False),
        ("a.txt b.txt", "documents", "a.txt b.txt", "", True),
        ("a/a.txt b/b.txt", "auto", "a/a.txt b/b.txt", "", True),
        ("a.txt b.md", "paragraphs", "a.txt", "", False),
        ("rows.jsonl a.md", "auto", "rows.jsonl", "", False),
        ("rows.jsonl a.md", "documents", "a.md", "", True),
        ("rows.jsonl README.md", "documents", "rows.jsonl", "", False),
        ("questions.jsonl a.md", "auto", "a.md", "", True),
        ("README.md", "auto", "README.md", "", True),
    ],
)
def test_what_a_folder_stands_for(files, unit, train, valid, are_documents, folder, dataset_of):
    contents = {name: ROWS if name.endswith(".jsonl") else f"Of {name}" for name in files.split()}
    if "questions.jsonl" in contents:
        contents["questions.jsonl"] = WRITTEN
    dataset = dataset_of(write_files(folder, contents), data__text_unit=unit)
    assert files_of(dataset, dataset.train, folder) == train.split()
    assert files_of(dataset, dataset.valid, folder) == valid.split()
    assert ("documents" in dataset.reader.shapes) == are_documents


def test_files_that_are_read_as_rows_have_one_summary_and_name_unread_documents(folder, dataset_of, capsys):
    dataset_of(write_files(folder, {f"{number}.txt": f"Café {number}\n\nTea".encode("cp1252") for number in range(30)}))
    messages = capsys.readouterr().err
    assert messages.count("paragraphs is a row") == messages.count("Windows-1252") == 1
    assert "data.text_unit=documents" in messages
    dataset_of(write_files(folder / "other", {"rows.jsonl": ROWS, "guide.md": "Tides", "README.md": "Rows"}))
    assert "leaves out 1 document: guide.md" in capsys.readouterr().err


def test_a_run_from_before_documents_goes_on_with_its_text_files(folder, llama):
    write_files(folder, {"a.txt": "One\n\nTwo", "b.md": "Three"})
    recipe = load_recipe({"model": llama, "data.train": folder})
    record = {"settings": {"task": "sft"}} | version_marks({})
    assert open_data(recipe, rules=setup_rules(record))[2].reader.shapes == {"documents": 2}
    del record["documents"]
    assert open_data(recipe, rules=setup_rules(record))[2].reader.shapes == {"plain text in text": 2}
    assert "documents" not in version_marks(record)


def test_a_short_document_trains_as_its_text_does(folder, look):
    write_files(folder, articles(2))
    assert essence(look(folder)) == essence(look([{"text": article(0)}, {"text": article(1)}]))


@pytest.fixture(params=["no BOS", "BOS"])
def model(request, llama, tmp_path):
    if request.param == "no BOS":
        return llama
    return tiny.make_model(tmp_path / "model", tokenizer=tiny.sentencepiece_tokenizer())


def test_a_long_document_is_one_row_with_one_end_token(model, folder, dataset_of):
    write_files(folder, articles(3))
    whole = dataset_of(folder, model=model, data__valid="none").train
    dataset = dataset_of(folder, model=model, data__valid="none", data__max_length=64)
    tokenizer = dataset.reader.model.tokenizer
    train = dataset.train
    assert dataset.row_counts["train"] == len(whole) == 3 < len(train)
    assert train.lengths.max() <= 64
    assert targets_of(train) == targets_of(whole)
    last_tokens = train.tokens[train.offsets[1:] - 1]
    assert np.array_equal(last_tokens == tokenizer.eos, np.diff(train.rows, append=-1) != 0)
    assert all(tokenizer.decode(train.sequences(index)[0], markers=False).rstrip()[-1] == "." for index in range(9))


@pytest.mark.parametrize(("count", "max_length"), [(1, 64), (40, "auto")])
def test_validation_holds_out_passages_and_never_a_document(count, max_length, model, folder, dataset_of):
    write_files(folder, articles(count))
    whole = dataset_of(folder, model=model, data__valid="none").train
    dataset = dataset_of(folder, model=model, data__max_length=max_length)
    tokenizer = dataset.reader.model.tokenizer
    train_targets = targets_of(dataset.train)
    valid_targets = targets_of(dataset.valid)
    assert dataset.row_counts["train"] == train_targets.count(tokenizer.eos) == count
    assert Counter(train_targets) + Counter(valid_targets) == Counter(targets_of(whole))
    assert 0.04 < len(valid_targets) / len(whole.tokens) < 0.25
    assert len(np.unique(dataset.valid.independent_units)) == len(dataset.valid)

    opening_tokens, _ = tokenizer.special_prefix_and_suffix
    for examples in (dataset.train, dataset.valid):
        assert np.array_equal(np.flatnonzero(~examples.loss_mask), examples.offsets[:-1])
        assert all(token in opening_tokens for token in examples.tokens[examples.offsets[:-1]]) == bool(opening_tokens)
    for index, row in enumerate(dataset.valid.rows.tolist()):
        passage = tokenizer.decode(dataset.valid.sequences(index)[0][1:]).strip()
        assert f"\n\n{passage}\n\n" in article(row)
        assert passage not in tokenizer.decode(train_targets)


def test_the_share_the_seed_and_repeated_passages(folder, dataset_of):
    write_files(folder, {name: f"{text}\n\nAll rights reserved by us.\n\nEnd" for name, text in articles(9).items()})
    dataset = dataset_of(folder, data__valid=0.3)
    assert 0.3 <= len(dataset.valid.tokens) / (len(dataset.train.tokens) + len(dataset.valid.tokens)) < 0.35
    assert "rights" not in dataset.reader.model.tokenizer.decode(dataset.valid.tokens)
    assert dataset_of(folder, data__valid=0.3).valid.fingerprint() == dataset.valid.fingerprint()
    assert dataset_of(folder, data__valid=0.3, seed=9).valid.fingerprint() != dataset.valid.fingerprint()
    short = write_files(folder / "short", {f"{number}.md": f"Fact {number}." for number in range(20)})
    assert dataset_of(short).valid is None
    with pytest.raises(MacftError, match="too short"):
        dataset_of(short, data__valid=0.2)


def test_validation_holds_out_questions_where_there_are_enough(folder, chats, dataset_of, tmp_path):
    write_files(folder, articles(12))
    whole = dataset_of(folder, data__valid="none").train
    dataset = dataset_of([{"path": str(folder), "repeat": 2}, str(chats)])
    assert files_of(dataset, dataset.valid, folder) == [str(chats)]
    assert np.array_equal(dataset.train.first(12).tokens, whole.tokens)

    few = samples.write_rows(tmp_path / "few.jsonl", samples.chats()[:3])
    dataset = dataset_of([few, folder])
    assert dataset.row_counts["train"] == 15
    assert str(few) not in files_of(dataset, dataset.valid, folder)

    splits = write_files(tmp_path / "splits", {"train.jsonl": chats.read_text(), "valid.jsonl": ROWS})
    assert np.array_equal(dataset_of([folder, splits]).train.first(12).tokens, whole.tokens)


def test_a_teacher_answers_prompts_beside_documents(folder, dataset_of, llama, tmp_path):
    prompts = samples.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Why?"}])
    dataset = dataset_of([write_files(folder, articles(4)), prompts], task="distill", teacher=llama)
    assert files_of(dataset, dataset.train.take(dataset.train.is_unanswered), folder) == [str(prompts)]
    assert not dataset.valid.has_unanswered


@pytest.mark.slow
def test_a_run_inside_its_folder_resumes_and_is_evaluated(train, machine, folder):
    write_files(folder, articles(6))
    settings = {"data__train": folder, "data__valid": "auto", "data__max_length": 64}
    unbroken = train(machine, output=folder / "unbroken", report=True, **settings)
    assert losses_of(unbroken)[-1] < losses_of(unbroken)[0]
    with pytest.raises(KeyboardInterrupt):
        train(machine, output=folder / "resumed", callback=stop_at(3), **settings)
    assert_same_run(train(machine, output=folder / "resumed", **settings), unbroken, machine)
    assert macft_cli("eval", unbroken, "--data", folder, "--json").json["rows"] == 6

    write_files(folder, {"new.md": "News"})
    with pytest.raises(MacftError, match=r"content of data.train has changed"):
        train(machine, output=folder / "resumed", **settings)
