"""`generate --data`, `eval --score`, and the files that they and `predict` write."""

import json
from pathlib import Path

import pytest

import macft
from macft.inference.generation.generator import Generator
from tests.support import facts, runs, samples, tiny
from tests.support.samples import assistant, user

PROMPTS = ["What is the sun?", "=Tell me of the sea", "Hi"]


def answers(source, data, *words):
    return runs.macft_cli("generate", source, "--data", data, "--max-tokens", 5, "--json", *words).json["answers"]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("facts")
    recipe = {
        "model": tiny_model(),
        "output": folder / "run",
        "data": {"train": facts.write_csv(folder / "f.csv", facts.rows())},
    }
    changes = {key.replace("__", "."): value for key, value in facts.RECIPE.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MACFT_CACHE", str(folder / "cache"))
        return Path(macft.train(recipe, overrides=changes | {"data.valid": 0.25, "lora.rank": 4}).output)


@pytest.mark.slow
def test_every_form_of_a_file_gets_each_prompts_own_answer(llama, tmp_path):
    expected = [macft.load(llama).generate(prompt, max_tokens=5) for prompt in PROMPTS]
    Path("lines.txt").write_text("\n\n".join(PROMPTS))
    Path("titled.csv").write_text("My questions\n\nID;Question;Answer\n" + "".join(f"1;{p};\n" for p in PROMPTS))
    Path("bare.csv").write_text("".join(f"{n},{p}\n" for n, p in enumerate(PROMPTS)))
    chats = [{"messages": [user(p), assistant("So")][: 1 + n % 2]} for n, p in enumerate(PROMPTS)]
    shapes = {
        "chats": chats,
        "mixed": [chats[0], {"prompt": PROMPTS[1]}, chats[2]],
        "one": [{"frage": p} for p in PROMPTS],
    }
    files = [[samples.write_rows(tmp_path / f"{name}.jsonl", rows)] for name, rows in shapes.items()]
    for file, *words in [*files, ["lines.txt"], ["titled.csv"], ["bare.csv", "data.header=0", "data.prompt_column=2"]]:
        assert answers(llama, file, *words) == [{"text": text, "finish_reason": "length"} for text in expected], file


def test_a_rows_context_and_system_prompt_are_read_as_in_training(llama, tmp_path):
    rows = [
        {"instruction": "Say it", "input": "sea", "system": "Be brief"},
        {"instruction": "Say it", "input": "", "system": ""},
    ]
    data = facts.write_csv(tmp_path / "a.csv", rows)
    generated = answers(llama, data, "--system", "Sing", "--temperature", 1, "--seed", 4)
    for answer, (system, text) in zip(generated, [("Be brief", "Say it\n\nsea"), ("Sing", "Say it")]):
        chat = [{"role": "system", "content": system}, user(text)]
        assert answer["text"] == macft.load(llama).generate(chat, max_tokens=5, temperature=1, seed=4)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "TSV", "jsonl"])
def test_out_keeps_each_row_and_its_columns(suffix, tuned, tmp_path):
    rows = [
        {"question": q, "Text": "=é", "input_text": "x", "cost": "-1.5"} for q in ("1 sea", "", "é " * 2000, "2 sun")
    ]
    data = facts.write_csv(tmp_path / "in.csv", rows)
    outcome = runs.macft_cli("generate", tuned, "--data", data, "--out", f"o.{suffix}")
    assert "4/4" in outcome.err
    assert "prompt is empty (line 3)" in outcome.err
    assert "context (line 4)" in outcome.err
    if suffix == "jsonl":
        written = list(map(json.loads, Path("o.jsonl").read_text().splitlines()))
    else:
        written = facts.read_csv(Path(f"o.{suffix}"), delimiter="," if suffix == "csv" else "\t")
    assert [row["text"] for row in written] == ["water", "", "", "fire"]
    assert written[1]["finish_reason"] == "skipped"
    input_columns = {
        "question": "1 sea",
        "input_input_Text": "=é" if suffix == "jsonl" else "'=é",
        "input_text": "x",
        "cost": "-1.5",
    }
    assert list(written[0].items()) == list(({"text": "water", "finish_reason": "stop"} | input_columns).items())


def test_out_is_written_as_it_goes_and_bad_input_loses_nothing(llama, tmp_path, monkeypatch):
    data = samples.write_rows(tmp_path / "in.jsonl", [{"prompt": f"{n}"} for n in range(150)])
    step = Generator.step
    Path("out.jsonl").write_text("mine")
    words = ["generate", llama, "--max-tokens", 2, "--out", "out.jsonl", "--data"]
    assert runs.macft_cli(*words, data).refused("--overwrite")
    bad = samples.write_rows(
        tmp_path / "bad.jsonl", [{"messages": [user("a")]}, {"messages": [{"role": "x", "content": "a"}]}]
    )
    assert runs.macft_cli(*words, bad, "--overwrite").refused("line 2")
    assert Path("out.jsonl").read_text() == "mine"
    assert runs.macft_cli(*words, data, "--out", data, "--overwrite").refused("an input")
    seen = []
    monkeypatch.setattr(
        Generator, "step", lambda generator: seen.append(Path("out.jsonl").read_text().count("\n")) or step(generator)
    )
    assert runs.macft_cli(*words, data, "--overwrite").status == 0
    assert 0 == seen[0] < seen[-1] < 150


def test_predict_keeps_the_other_columns_after_its_own(train, tmp_path):
    run = train(data__train=samples.labelled())
    rows = [{"id": "7", "review": "sun", "Label": "sky", "score_sea": "a"}]
    for name in ("out.csv", "out.jsonl"):
        assert runs.macft_cli("predict", run, facts.write_csv(tmp_path / "in.csv", rows), "--out", name).status == 0
    assert list(json.loads(Path("out.jsonl").read_text())) == [
        "text",
        "label",
        "confidence",
        "scores",
        "id",
        "input_Label",
        "score_sea",
    ]
    (written,) = facts.read_csv(Path("out.csv"))
    assert list(written) == [
        "text",
        "label",
        "confidence",
        "score_food",
        "score_sea",
        "score_sky",
        "id",
        "input_Label",
        "input_score_sea",
    ]
    assert (written["text"], written["id"], written["input_Label"]) == ("sun", "7", "sky")
    result = runs.macft_cli("eval", run, "--out", "rows.csv", "--json").json
    scored = facts.read_csv(Path("rows.csv"))
    assert sum(row["predicted"] == row["expected"] for row in scored) / result["rows"] == result["accuracy"]
    assert all(row["expected"] == row["label"] for row in scored)
    assert result["interval"][0] <= result["accuracy"]


def test_a_files_name_and_piped_lines_get_a_notice(llama):
    Path("q.txt").write_text("Hi")
    for words, stdin, is_noted in [
        (["q.txt"], None, True),
        ([], "a\nb\n", True),
        (["Hi"], None, False),
        ([], "a\n", False),
    ]:
        outcome = runs.macft_cli("generate", llama, *words, "--max-tokens", 1, stdin=stdin)
        assert outcome.status == 0
        assert ("--data" in outcome.err) == is_noted
    assert runs.macft_cli("generate", llama, "Hi", "--data", "q.txt").refused("one prompt")
    assert runs.macft_cli("generate", llama, "Hi", "--out", "o.csv").refused("--data")
    assert runs.macft_cli("generate", llama, "Hi", "--tools", "q.txt").refused("JSON list of tools")
    Path("t.json").write_text('[{"name": "f"}]')
    assert runs.macft_cli("generate", llama, "Hi", "--tools", "t.json").refused("plain-tools")


def test_eval_scores_answers_beside_the_bases(tuned):
    result = runs.macft_cli("eval", tuned, "--score", "exact", "--max-tokens", 6, "--out", "rows.csv", "--json").json
    assert (result["score"], result["rows"], result["interval"]) == (1, 12, pytest.approx([0.7575, 1], abs=1e-3))
    assert (result["untuned"]["score"], result["untuned"]["change"]) == (0, "better")
    for row in facts.read_csv(Path("rows.csv")):
        assert row["text"] == row["expected"] == row["answer"] == facts.rows()[int(row["line"]) - 2]["answer"]
    base = runs.macft_cli("eval", tuned, "--score", "exact", "--max-tokens", 6, "--untuned", "--json")
    assert base.json["score"] == 0
    assert base.json["loss"] > result["loss"]
    assert "12 answers of 12 did not end" in base.err
    assert "scores better than the base" in runs.macft_cli("eval", tuned, "--score", "f1", "--max-tokens", 6).out


def test_eval_takes_other_data_and_functions(tuned, tmp_path):
    rows = facts.rows(4)
    rows[1]["answer"] = "ice"
    model = macft.load(tuned)
    options = {"max_tokens": 6}
    assert model.evaluate(rows, score="exact", **options)["score"] == 0.75
    assert model.evaluate(score=lambda answer, row: answer == row["answer"], **options)["score"] == 1
    Path("check.py").write_text("def length(answer, row): return len(answer) * int(row['weight'])")
    prompts = facts.write_csv(
        tmp_path / "p.csv", [{"question": "1 sea", "weight": 1}, {"question": "1 sun", "weight": 2}]
    )
    result = runs.macft_cli(
        "eval", tuned, "--data", prompts, "--score", "check.py:length", "--max-tokens", 6, "--json"
    ).json
    assert (result["score"], result["rows"]) == (6.5, 2)
    chats = [{"messages": [user("1 sun"), assistant("fire"), user("1 sea"), assistant("é " * 2000)]}, rows[0]]
    assert model.evaluate(chats, score=lambda answer, row: 1, **options)["rows"] == 1
    with pytest.raises(macft.MacftError, match="no whole answer"):
        model.evaluate([{"text": tiny.corpus()[0]["messages"][1]["content"]}], score="exact")
