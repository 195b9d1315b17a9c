"""Reading several sources together: the recipe's forms, each source's shape, its validation rows and its share."""

import json
from dataclasses import replace

import datasets
import numpy as np
import pandas as pd
import pytest
import yaml

from macft.data.reading.sources import unique_names
from macft.errors import MacftError
from macft.recipe_files import ROWS_IN_MEMORY, load_recipe, recipe_yaml
from macft.runs.metrics_log import scalars_by_tag
from macft.runs.migrations import CURRENT_RULES, setup_rules, version_marks
from macft.training.setup import open_data
from macft.training.setup_cache import SetupCache
from tests.support import samples
from tests.support.runs import macft_cli
from tests.support.samples import write_rows


def prompts(count, topic="sea"):
    return [{"prompt": f"{topic} {number}?", "completion": f"wave {number}"} for number in range(count)]


def instructions(count):
    return [{"instruction": "Give the number.", "input": f"no. {number}", "output": "one"} for number in range(count)]


def texts(count):
    return [{"text": f"The tide turns at {number} in the harbour."} for number in range(count)]


@pytest.fixture
def dataset_of(llama):
    def dataset(sources, rules=CURRENT_RULES, **changes):
        settings = {"model": llama, "data.train": sources}
        settings |= {key.replace("__", "."): value for key, value in changes.items()}
        return open_data(load_recipe(settings), rules=rules)[2]

    return dataset


@pytest.mark.parametrize(
    "typed",
    [
        "[a.jsonl, {path: more/b.jsonl, repeat: 3}, {path: owner/name:config, repeat: 0.2}]",
        "[{path: a.jsonl}, {repeat: 3.0, path: more/b.jsonl}, {path: 'owner/name:config', repeat: 2e-1}]",
        "[a.jsonl,{path:more/b.jsonl,repeat:3},{path=owner/name:config,repeat=.2}]",
    ],
)
def test_sources_are_relative_to_their_recipe_and_are_stored_as_they_were_meant(typed, tmp_path, monkeypatch):
    def expected(folder):
        repeated = {"path": str(folder / "more" / "b.jsonl"), "repeat": 3}
        return [str(folder / "a.jsonl"), repeated, {"path": "owner/name:config", "repeat": 0.2}]

    monkeypatch.chdir(tmp_path)
    assert load_recipe(None, ["model=m", f"data.train={typed}"]).data.train == expected(tmp_path)
    file = tmp_path / "elsewhere" / "recipe.yaml"
    file.parent.mkdir()
    file.write_text(f"model: m\ndata:\n  train: {typed}\n")
    recipe = load_recipe(file)
    assert recipe.data.train == expected(file.parent)
    (tmp_path / "stored.yaml").write_text(recipe_yaml(recipe))
    assert load_recipe(tmp_path / "stored.yaml").data.train == recipe.data.train


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        *[
            (f"data.train=[{{path: a.jsonl, repeat: {value}}}]", "source 1 cannot have the repeat .* above 0")
            for value in ("0", "-1", "often", "nan", "1e9", "[2]", "true")
        ],
        ("data.train=[a.jsonl, {path: b.jsonl, repeats: 3}]", "data.train: source 2 has the unknown key repeats"),
        ("data.train={path: b.jsonl, weight: 3}", "unknown key weight"),
        ("data.train=[{path: a.jsonl, type: chat}, b.jsonl]", "unknown key type"),
        ("data.train=[a.jsonl, {repeat: 3}]", "has no path"),
        ("data.train=[{path: [a.jsonl, b.jsonl], repeat: 3}]", "has several paths"),
        ("data.valid=[{path: b.jsonl, repeat: 2}]", "repeat applies to data.train only"),
    ],
)
def test_a_source_that_cannot_be_meant_is_refused(setting, message):
    with pytest.raises(MacftError, match=message):
        load_recipe(None, ["model=m", "data.train=a.jsonl", setting])


def test_rows_with_a_column_of_paths_are_still_rows():
    rows = [{"path": "cat.png", "label": "cat"}, {"path": "dog.png", "label": "dog"}]
    assert load_recipe({"model": "m", "data.train": rows}).data.train == rows


def test_each_source_has_its_own_shape_and_its_share_of_the_trained_tokens(llama, look, tmp_path):
    rows_by_name = {"chats": samples.chats(12), "prompts": prompts(10), "orders": instructions(4), "notes": texts(20)}
    repeats = [1, 3, 2.5, 0.2]
    files = [write_rows(tmp_path / f"{name}.jsonl", rows) for name, rows in rows_by_name.items()]
    sources = [{"path": str(file), "repeat": repeat} for file, repeat in zip(files, repeats)]
    command = ["data", f"model={llama}", f"data.train={json.dumps(sources)}", "data.valid=none"]
    summary = macft_cli(*command, "--json").json

    alone = [look(file) for file in files]
    trained_tokens = np.array([each["trained_tokens"] for each in alone]) * repeats
    assert summary["tokens"] == sum(each["tokens"] for each in alone)  # A repeat copies none.
    for source, file, each, tokens in zip(summary["sources"], files, alone, trained_tokens, strict=True):
        assert (source["name"], source["recognised"], source["rows"]) == (file.name, each["recognised"], each["rows"])
        assert source["trained_tokens"] == round(tokens)
        assert source["share"] == pytest.approx(tokens / trained_tokens.sum())
    assert [source["examples"] for source in summary["sources"]] == [12, 30, 10, 4]
    (line,) = [line for line in macft_cli(*command).out.splitlines() if line.startswith("notes.jsonl")]
    assert "0.2" in line and f"{summary['sources'][3]['share']:.1%}" in line and "plain text in text" in line
    assert "sources" not in alone[0]


@pytest.mark.parametrize("columns", ["why", ["answer", "why"]])
def test_a_column_setting_applies_only_to_the_sources_that_have_it(columns, look, tmp_path):
    rows = [{"question": f"sea {number}?", "answer": "wave", "why": "tide"} for number in range(3)]
    files = [write_rows(tmp_path / "a.jsonl", samples.chats(4)), write_rows(tmp_path / "b.jsonl", rows)]
    chats, questions = look(files, data__completion_column=columns)["sources"]
    assert (chats["examples"], chats["recognised"]) == (4, ["chats in messages"])
    assert questions["examples"] == 3 and questions["recognised"][0].endswith("why")


def test_tables_and_data_sets_on_the_hub_are_sources_too(look, tmp_path, monkeypatch):
    on_hub = {"owner/orders": instructions(5), "owner/notes": texts(6)}
    monkeypatch.setattr(datasets, "load_dataset", lambda name: {"train": datasets.Dataset.from_list(on_hub[name])})
    file = write_rows(tmp_path / "a.jsonl", samples.chats(3))
    sources = [pd.DataFrame(prompts(4)), file, {"path": "owner/orders", "repeat": 2}, "owner/notes"]
    sources.append({"path": prompts(2, "sky"), "repeat": 3})
    summary = look(sources)
    assert [(source["name"], source["examples"]) for source in summary["sources"]] == [
        ("table 1", 4),
        ("a.jsonl", 3),
        ("owner/orders", 10),
        ("owner/notes", 6),
        ("table 5", 6),
    ]
    assert len(summary["recognised"]) == 4 and not summary["skipped"]
    stored = yaml.safe_load(recipe_yaml(load_recipe({"model": "m", "data.train": sources})))["data"]["train"]
    assert stored[1:] == [str(file), sources[2], "owner/notes", {"path": ROWS_IN_MEMORY, "repeat": 3}]


def test_a_sweeps_next_run_reuses_the_tokens_of_tables_only_for_the_same_mix(llama):
    tables = [prompts(4), texts(4)]
    cache = SetupCache()

    def read(repeat):
        recipe = load_recipe({"model": llama, "data.train": [{"path": table, "repeat": repeat} for table in tables]})
        return open_data(recipe, cache=cache)[2]

    first = read(2)
    assert read(2).reader is first.reader
    assert set(read(3).train.repeats) == {3}


def test_sources_have_short_names_that_differ_also_in_a_tracker():
    paths = ["/x/en/train.csv", "/x/de/train.csv", "/x/a b.csv", "/x/a b.csv", "/x/a_b.csv", "owner/name:config"]
    names = unique_names(paths)
    assert names == ["en/train.csv", "de/train.csv", "a b.csv", "a b.csv (2)", "a_b.csv", "owner/name:config"]
    scalars = scalars_by_tag({"step": 1, "sources": {name: {"loss": index} for index, name in enumerate(names)}})
    assert list(scalars.values()) == list(range(6)) and scalars["valid_en_train.csv/loss"] == 0


@pytest.mark.parametrize("valid", ["auto", 0.01])
def test_each_large_source_is_validated_on_rows_that_no_repeat_changes_or_leaks(valid, dataset_of, tmp_path):
    poems = [{"prompt": "Write a poem.", "completion": f"wave {number}"} for number in range(30)]
    tables = [prompts(400), instructions(12), poems, prompts(3, "sky") + prompts(5)]
    files = [write_rows(tmp_path / f"{number}.jsonl", rows) for number, rows in enumerate(tables)]
    for seed in range(3):
        plain = dataset_of(files, data__valid=valid, seed=seed)
        first, second, third, fourth = plain.mix.row_counts(plain.valid)
        assert first >= 2 and 1 <= second <= 6 and 1 <= third <= 15 and fourth == 0
        assert not set(plain.valid.row_hashes()) & set(plain.train.row_hashes())
    repeated = dataset_of([{"path": file, "repeat": 4} for file in files], data__valid=valid, seed=seed)
    assert repeated.valid.fingerprint() == plain.valid.fingerprint()
    assert repeated.train.rows.tolist() == plain.train.rows.tolist()
    assert repeated.train.fingerprint() != plain.train.fingerprint()


def test_a_source_with_a_validation_split_keeps_it_and_the_others_give_rows(dataset_of, tmp_path):
    (tmp_path / "split").mkdir()
    write_rows(tmp_path / "split" / "train.jsonl", samples.labelled(30))
    valid = write_rows(tmp_path / "split" / "valid.jsonl", [{"text": f"sun {n}", "label": "sky"} for n in range(4)])
    other = write_rows(tmp_path / "other.jsonl", [{"review": f"tea {n}", "label": "food"} for n in range(40)])
    dataset = dataset_of([tmp_path / "split", other])
    assert dataset.mix.row_counts(dataset.train) == [30, 32] and dataset.mix.row_counts(dataset.valid) == [4, 8]
    assert dataset.valid.labels.sum(axis=0).tolist() == [{"sky": 4, "food": 8, "sea": 0}[n] for n in dataset.labels]
    # What data.valid names takes the place of both, and each of its files is validated.
    named = dataset_of([tmp_path / "split" / "train.jsonl"], data__valid=[valid, other])
    assert list(named.mix.validated_sources(named.valid)) == ["valid.jsonl", "other.jsonl"]


def test_a_stored_runs_list_is_still_split_as_one_file(dataset_of, tmp_path):
    tables = [prompts(40), prompts(9, "sky")]
    files = [write_rows(tmp_path / f"{number}.jsonl", rows) for number, rows in enumerate(tables)]
    joined = dataset_of(write_rows(tmp_path / "joined.jsonl", tables[0] + tables[1]))
    record = version_marks({}) | {"settings": {"task": "sft"}}
    assert setup_rules(record).splits_by_source
    del record["sources"]
    rules = replace(CURRENT_RULES, splits_by_source=setup_rules(record).splits_by_source)
    assert dataset_of(files, rules).train.fingerprint() == joined.train.fingerprint()
    assert dataset_of(files).train.fingerprint() != joined.train.fingerprint()


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (samples.chats(4), samples.labelled(6), r"a\.jsonl has chats or plain text and .*b\.jsonl has labelled texts"),
        (samples.pairs(4), prompts(4), r"No row of b\.jsonl is usable for the task dpo"),
        (texts(4), samples.labelled(6), r"No row of a\.jsonl is usable for the task classify"),
    ],
)
def test_sources_for_different_tasks_are_refused_by_name(first, second, message, look, tmp_path):
    with pytest.raises(MacftError, match=message):
        look([write_rows(tmp_path / "a.jsonl", first), write_rows(tmp_path / "b.jsonl", second)])
