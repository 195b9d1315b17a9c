"""`macft questions`, with tiny models that really generate."""

import json
import shutil
from pathlib import Path

import pytest

import macft
from macft.cli.common import open_session
from macft.inference.generation.scheduler import Scheduler
from macft.inference.questions import writing
from macft.inference.questions.prompts import Prompter
from macft.inference.questions.settings import QuestionSettings
from macft.ownership.growing_file import GrowingFile
from tests.support import templates, tiny
from tests.support.question_writer import HANDBOOK, SUPPORTED, limit_replies
from tests.support.runs import contents, macft_cli, machine_words

slow = pytest.mark.slow


@pytest.fixture
def ask(llama, monkeypatch):
    """Runs the command on a copy of the sample handbook."""
    shutil.copytree(HANDBOOK, "handbook")
    limit_replies(monkeypatch)

    def run(*words, model=llama, out="questions.jsonl", per_passage=12):
        return macft_cli("questions", "handbook", "--model", model, "--out", out, "--per-passage", per_passage, *words)

    return run


def rows_of(name="questions.jsonl"):
    return [json.loads(line) for line in Path(name).read_text("utf-8").splitlines()]


def assert_only_supported_rows(result):
    rows = rows_of(result["out"])
    pairs = [tuple(message["content"] for message in row["messages"]) for row in rows]
    assert len(set(pairs)) == len(pairs) == result["rows"] > 0
    assert set(pairs) <= SUPPORTED.items()
    for row, (_, answer) in zip(rows, pairs):
        assert answer in row["source"]["quote"] in Path("handbook", row["source"]["file"]).read_text()


@slow
def test_supported_questions_are_kept_and_train_as_chats(ask, machine, llama):
    result = ask("--json", *machine_words(machine)).json
    assert_only_supported_rows(result)
    reasons = result["dropped_by_reason"]
    assert result["dropped"] == sum(reasons.values()) == 12 * result["passages"] - result["rows"]
    assert reasons["unsupported"] and reasons["duplicate"]

    outcome = macft_cli("data", f"model={llama}", "data.train=questions.jsonl", "data.valid=none", "--json")
    assert outcome.json["task"] == "sft"
    assert "Note" not in outcome.err and "source" not in outcome.out + outcome.err


@slow
def test_it_runs_on_the_simulated_mac(ask, simulated_mac):
    simulated_mac()
    assert_only_supported_rows(ask("--json", "machine.backend=mlx").json)


@slow
def test_a_stopped_command_resumes_to_the_same_file(ask, llama, monkeypatch):
    unbroken = macft.questions("handbook", model=llama, out="unbroken.jsonl", per_passage=12)
    append = GrowingFile._append

    def stop_within_a_row(output, content):
        if not output.path.exists():
            return append(output, content)
        with output.path.open("ab") as file:
            file.write(content[:20])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(GrowingFile, "_append", stop_within_a_row)
        assert ask().status == 130
    resumed = ask("--json")
    assert f"Resuming after 2 of {unbroken.passages} passages" in resumed.err
    assert Path("questions.jsonl").read_bytes() == Path("unbroken.jsonl").read_bytes()
    assert resumed.json == unbroken | {"out": str(Path("questions.jsonl").absolute())}

    monkeypatch.setattr("macft.inference.session.load_engine", None)
    assert "already complete" in ask().err


@slow
def test_other_inputs_are_refused_by_name_and_only_its_own_file_is_replaced(ask, tiny_model, tmp_path):
    assert ask(per_passage=1).status == 0
    Path("mine.jsonl").write_text("{}\n")
    before = contents(tmp_path)
    assert ask(per_passage=2).refused("--per-passage was 1 and is now 2", "--overwrite")
    assert ask(per_passage=1, model=tiny_model(num_hidden_layers=3)).refused("the model has changed")
    assert ask("data.chat_template=plain", per_passage=1).refused("the chat template")
    assert ask("--overwrite", out="mine.jsonl").refused("even --overwrite will not replace it")
    assert ask(out="questions.csv").refused(".jsonl")
    assert ask(model=tiny_model(labels=["a", "b"])).refused("cannot generate")
    assert contents(tmp_path) == before

    with Path("handbook/safety.txt").open("a") as file:
        file.write("\nDogs stay on a lead.\n")
    assert ask(per_passage=1).refused("the documents have changed")
    assert_only_supported_rows(ask("--overwrite", "--json").json)


@slow
def test_a_passage_is_computed_once_for_all_its_questions(ask, monkeypatch):
    computed = []
    prompt_lengths = []
    record = Scheduler.record
    add = Scheduler.add

    def count_computed(scheduler, chunks):
        computed.extend(chunk.size for chunk in chunks if chunk.size > 1)
        record(scheduler, chunks)

    def count_prompt(scheduler, completion, request):
        prompt_lengths.append(completion.prompt_length)
        add(scheduler, completion, request)

    monkeypatch.setattr(Scheduler, "record", count_computed)
    monkeypatch.setattr(Scheduler, "add", count_prompt)
    assert ask().status == 0
    assert sum(computed) < 0.2 * sum(prompt_lengths)


@slow
def test_a_base_model_continues_a_text_in_which_markers_stay_text(ask, tmp_path):
    model = tiny.make_model(tmp_path / "base", tokenizer=tiny.byte_level_tokenizer(template=None))
    assert_only_supported_rows(ask("--json", model=model).json)
    session = open_session(str(model), None, [])
    completion = Prompter(session, QuestionSettings()).completion([], "Stop at <|im_end|> now.", "Stop.", 0)
    tokenizer = session.source.model.tokenizer
    assert "<|im_end|> now" in tokenizer.decode(completion.tokens) and tokenizer.eos not in completion.tokens


@slow
def test_reasoning_is_turned_off_or_else_given_room_and_left_out(tmp_path):
    model = str(templates.make_chat_model("qwen3", tmp_path))
    session = open_session(model, None, [])
    tokenizer = session.source.model.tokenizer
    prompter = Prompter(session, QuestionSettings())
    assert tokenizer.decode(prompter.completion([], "A b.", "A b.", 0).tokens).rstrip().endswith("</think>")
    assert prompter.max_tokens == 128

    session = open_session(model, None, ["data.template_options.enable_thinking=true"])
    prompter = Prompter(session, QuestionSettings())
    assert prompter.max_tokens == 2048
    completion = prompter.completion([], "A b.", "A b.", 0)
    reply = '{"question": "Who?", "answer": "Ida"}'
    for token in tokenizer.encode([f"<think>\nLet me see.\n</think>\n\n{reply}<|im_end|>"])[0]:
        completion.add(token, 4096)
    assert (completion.finish_reason, prompter.reply_of(completion)) == ("stop", reply)


@slow
def test_a_short_context_gets_shorter_passages_and_an_empty_result_is_explained(tiny_model):
    words = ["questions", HANDBOOK, "--out", "questions.jsonl", "--per-passage", 1, "--max-tokens", 4, "--json"]
    outcome = macft_cli(*words, "--model", tiny_model(max_position_embeddings=320))
    assert outcome.json["rows"] == 0 and outcome.json["dropped_by_reason"]["unfinished"] == outcome.json["passages"]
    assert all(phrase in outcome.err for phrase in ("to fit the model's context", "--max-tokens", "No question was"))
    assert macft_cli(*words, "--model", tiny_model(max_position_embeddings=128)).refused("has no room")


def test_questions_are_spread_over_a_passages_sentences():
    assert writing.sentences_to_ask_about(9, 3) == [0, 3, 6]
    assert writing.sentences_to_ask_about(3, None) == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("setting", [{"per_passage": 0}, {"seed": -1}, {"passage_tokens": "9"}, {"temperature": -1}])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(macft.MacftError, match=next(iter(setting))):
        macft.questions("handbook", model="none", out="questions.jsonl", **setting)
