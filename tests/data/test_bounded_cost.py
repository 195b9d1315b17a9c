"""Runaway templates are stopped, and the shortcuts for long chats and long texts change no token."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import macft
from macft.data.chat import rendering
from macft.data.chat.sandbox import Renderer
from macft.models.tokenization import long_texts
from tests.support import samples, templates, tiny
from tests.support.samples import assistant, user

LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
RUNAWAYS = {
    "loops": LOOPS.replace("BODY", ""),
    "writes": LOOPS.replace("BODY", "word " * 200),
    "loops on real rows only": "{% if 'captain' in messages[0].content %}" + LOOPS + "{% endif %}",
    "recurses": "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    "branches": "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "doubles": "{% set n = namespace(s='ab') %}{% for a in range(60) %}{% set n.s = n.s + n.s %}{% endfor %}",
    "repeats": "{{ 'a' * 99999 * 99999 }}",
    "raises to a power": "{{ 9 ** 99999999 }}",
    "pads": "{{ 'a'.ljust(9999999999) }}",
}


@pytest.fixture
def little_patience(monkeypatch):
    monkeypatch.setattr("macft.data.chat.sandbox._SPARE_SECONDS", 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_template_is_refused_in_seconds(name, look, tmp_path, little_patience):
    (path := tmp_path / "runaway.jinja").write_text(RUNAWAYS[name] + tiny.CHATML)
    started = time.monotonic()
    with pytest.raises(macft.MacftError, match=r"runaway\.jinja.* without end.*data\.chat_template=plain"):
        look(samples.chats(2), data__chat_template=path)
    assert time.monotonic() - started < 15


def test_a_runaway_is_stopped_in_another_thread_too(tmp_path, little_patience):
    with ThreadPoolExecutor() as pool, pytest.raises(macft.MacftError, match="without end"):
        pool.submit(templates.make_template, RUNAWAYS["loops"], tmp_path).result(30)


def long_chat(turns):
    return [message for n in range(turns) for message in (user(f"Ask {n}"), assistant(f"Answer {n}"))]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_2", "gemma3", "qwen3", "gptoss", "mistral"])
def test_windows_give_what_rendering_each_turn_gives(name, tmp_path, monkeypatch):
    template = templates.make_template(templates.template_text(name), tmp_path)
    chat = long_chat(14)
    chat[9] |= {"weight": 0}
    windowed = templates.trained_runs(template, chat)
    monkeypatch.setattr(rendering, "_render_in_windows", lambda *_: None)
    assert windowed == templates.trained_runs(template, chat)
    assert len(windowed[1]) == 13


def test_a_template_that_numbers_its_turns_is_not_cut_into_windows(tmp_path):
    text = "{% for m in messages %}{{ loop.index }}: {{ m.content }}</s>{% endfor %}"
    template = templates.make_template(text + "{{ (messages | length + 1) ~ ': ' if add_generation_prompt }}", tmp_path)
    prompt, _ = templates.trained_runs(template, long_chat(14))[1][-2]
    assert template.tokenizer.decode(prompt).endswith("25: Ask 12</s>26: ")


def test_ten_times_the_turns_render_about_ten_times_the_messages(tmp_path, monkeypatch):
    template = templates.make_template(tiny.CHATML, tmp_path)
    rendered = []
    render = Renderer.__call__
    monkeypatch.setattr(Renderer, "__call__", lambda s, m, *a, **k: rendered.append(len(m)) or render(s, m, *a, **k))

    def cost(turns):
        rendered.clear()
        templates.trained_runs(template, long_chat(turns))
        return sum(rendered)

    assert cost(400) <= 12 * cost(40)


@pytest.mark.parametrize("sentencepiece", [False, True], ids=["bytes", "sentencepiece"])
def test_a_long_text_in_pieces_gives_the_tokens_of_the_whole(sentencepiece, tmp_path, monkeypatch):
    tokenizer = templates.make_template(tiny.CHATML, tmp_path, sentencepiece).tokenizer
    rng = random.Random(0)
    monkeypatch.setattr(long_texts, "LONG", 700)
    words = [word for row in tiny.corpus() for word in row["messages"][1]["content"].split()]
    for pieces in ([*words, *[" "] * len(words), "\n\n", "<|im_end|>", "海", "🌊"], words, ["a"], [" ", "\n"]):
        text = "".join(rng.choices(pieces, k=3000))
        expected = tokenizer.library(text, add_special_tokens=False)["input_ids"]
        assert long_texts.encode_in_pieces(text, tokenizer.encode) == expected


def test_prompts_rendered_together_are_those_rendered_alone(look, tmp_path, monkeypatch):
    (path := tmp_path / "picky.jinja").write_text(
        "{{ raise_exception('no') if messages[0].content == 'Ask 9' }}{{ messages[0].content | length }}" + tiny.CHATML
    )
    rows = [{"messages": long_chat(90)[2 * n : 2 * n + 2 + 2 * (n % 20 == 0)]} for n in range(80)]
    rows[30]["messages"][0]["content"], rows[31]["messages"][1]["content"] = "<|im_end|>", ""
    monkeypatch.setattr("macft.tasks.sft._ROWS_AHEAD", 4)
    summary = look(rows, data__chat_template=path)
    monkeypatch.setattr(Renderer, "prefetch", lambda *_: None)
    assert summary == look(rows, data__chat_template=path)
    assert [row["line"] for row in summary["skipped"]] == [10, 32]
