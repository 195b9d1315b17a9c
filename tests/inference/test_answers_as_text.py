"""What the model writes reaches the user, and its scorer, as it was written."""

import pytest

import macft
from macft.adapters.source import open_source
from macft.backends.decoding.sampling import Sampling
from macft.inference.data_files.prompts import read_prompts
from macft.inference.evaluation.scoring import as_attempt
from macft.inference.session import InferenceSession
from macft.models.base import open_model
from macft.recipe import Machine
from macft.tasks.scoring.generation_prompts import Question
from tests.support import runs, samples, tiny
from tests.support.samples import user

INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


def written(session, prompt, text):
    """The answer of a model that writes this after the prompt."""
    tokenizer = session.source.model.tokenizer
    answer = session.new_completion(prompt, Sampling())
    for token in [*tokenizer.encode_inside([text])[0], tokenizer.eos]:
        answer.add(token, 1000)
    return answer


def session_for(folder, **data):
    return InferenceSession(open_source(str(folder)), Machine(), data)


def test_an_answer_keeps_its_indent_and_loses_only_the_templates_space(llama, tmp_path):
    code = "    m = n * 2\n    return m"
    session = session_for(llama)
    assert written(session, session.read_prompt("Write it.").ids, code).text == code
    session = session_for(tiny.make_model(tmp_path / "spaced", tokenizer=tiny.sentencepiece_tokenizer(INSTRUCT)))
    assert written(session, session.read_prompt("Write it.").ids, f" {code}").text == code


@pytest.mark.parametrize("prompt", ["오늘은 맑습", "sea 🌊", "a é"])
def test_a_text_that_ends_in_byte_tokens_is_continued(prompt, tmp_path):
    session = session_for(tiny.make_model(tmp_path / "bytes", tokenizer=tiny.sentencepiece_tokenizer()))
    assert written(session, session.read_prompt(prompt).ids, "니다. OK").text == "니다. OK"


@pytest.mark.parametrize(
    ("text", "scored"), [("<think>Two twos.</think>\n4", "4"), ("<think>It is 4", ""), ("4 <b>", "4 <b>")]
)
def test_reasoning_is_not_scored_although_the_template_has_no_tags_for_it(text, scored, llama):
    session = session_for(llama)
    question = Question(session.read_prompt("2+2?").ids, "<think>Sum.</think> 4")
    attempt = as_attempt(session, question, written(session, question.prompt, text))
    assert (attempt.answer, attempt.expected, attempt.raw_answer) == (scored, "4", text)


def test_a_prompt_that_has_begun_its_answer_is_continued_in_generating_too(llama, tmp_path):
    session = session_for(llama)
    rows = session.data.read_rows([{"prompt": [user("6 times 7?"), samples.assistant("Working it out:")]}])
    (question,) = read_prompts(session, rows)
    assert session.source.model.tokenizer.decode(question.prompt).endswith("<|im_start|>assistant\nWorking it out:")


def test_new_tokens_that_are_tokens_already_change_no_text(train, llama):
    text = "a man and a sea of messages"
    tokenizer = open_source(str(train(new_tokens=["a", "m", "s"], train__steps=1))).model.tokenizer
    (tokens,) = open_model(str(llama)).tokenizer.encode([text])
    assert tokenizer.encode([text]) == [tokens] and tokenizer.decode(tokens, markers=False) == text


TEXTS = [{"text": row["messages"][1]["content"]} for row in tiny.corpus()[:10]]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_chat_model_that_was_tuned_on_plain_text_still_chats(method, train, llama):
    run = train(data__train=TEXTS, method=method, train__steps=1, train__learning_rate=0)
    merged = macft.export(run, to="hf", out="merged").out
    base = session_for(llama)
    chat = [user("What is the capital of France?")]
    for source in (run, merged):
        session = session_for(source)
        assert (
            session.read_prompt(chat[0]["content"]).ids == session.read_prompt(chat).ids == base.read_prompt(chat).ids
        )
        assert session.stop_tokens == base.stop_tokens
    assert session_for(run, chat_template="raw").read_prompt("The sea").ids == base.text_tokens("The sea")
    compared = runs.macft_cli("compare", run, "--max-tokens", 2, "--json").json["answers"]
    assert all(any(row["text"].startswith(entry["prompt"]) for row in TEXTS) and entry["prompt"] for entry in compared)


def test_a_base_model_that_was_tuned_on_plain_text_continues_a_text_and_takes_messages(train, tmp_path):
    tokenizer = tiny.byte_level_tokenizer(eos_token="<pad>")  # It never stops at its template's end of turn.
    base = tiny.make_model(tmp_path / "pretrained", tokenizer=tokenizer, eos_token_id=1)
    session = session_for(train(model=base, data__train=TEXTS, train__steps=1))
    assert session.read_prompt("The sea").ids == session.text_tokens("The sea")
    assert session.read_prompt([user("Hi")]).ids == session_for(base).read_prompt([user("Hi")]).ids
