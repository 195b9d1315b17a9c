"""Every template of the installed trl, through every kind of chat: each pair is right, or refused with a way out.

Run with -s for the counts.
"""

import re
from collections import Counter
from dataclasses import replace

import pytest

from macft.data.chat.conversations import read_conversation
from macft.data.chat.normalization import normalize_messages
from macft.errors import MacftError
from macft.models.base import open_model
from macft.recipe_files import load_recipe
from macft.tasks.datasets.dataset import prepare_dataset, read_data
from tests.support import templates, tiny


def user(text):
    return {"role": "user", "content": text}


def answer(text, reasoning=None, *places):
    calls = [{"function": {"name": "weather", "arguments": {"city": place}}} for place in places]
    message = {"role": "assistant", "content": text, "reasoning_content": reasoning, "tool_calls": calls}
    return {key: value for key, value in message.items() if value or key == "content"}


def tagged(message):
    reasoning = message.get("reasoning_content")
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    return rest | {"content": f"<think>\n{reasoning}\n</think>\n\n{message['content']}"} if reasoning else message


SYSTEM, LATER = ({"role": "system", "content": text} for text in ("Sys1q", "Sys2q"))
RESULT, OTHER = ({"role": "tool", "content": text} for text in ("Res1q", "Res2q"))
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tool1q", "parameters": PARAMETERS}}]
REASONED = [user("Ask1q"), answer("Ans1q", "Why1q"), user("Ask2q"), answer("Ans2q", "Why2q")]
REASONED_CALL = [user("Ask1q"), answer("", "Why1q", "Arg1q"), RESULT, answer("Ans1q", "Why2q")]
CHATS = {
    "system prompt": [SYSTEM, user("Ask1q"), answer("Ans1q")],
    "several turns": [SYSTEM, *(m for n in range(1, 11) for m in (user(f"Ask{n}q"), answer(f"Ans{n}q")))],
    "later system": [SYSTEM, user("Ask1q"), answer("Ans1q"), LATER, user("Ask2q"), answer("Ans2q")],
    "reasoning": REASONED,
    "reasoning in tags": REASONED,
    "some reasoning": [user("Ask1q"), answer("Ans1q"), user("Ask2q"), answer("Ans2q", "Why1q")],
    "one call": [
        SYSTEM,
        user("Ask1q"),
        answer("", None, "Arg1q"),
        RESULT,
        answer("Ans1q"),
        user("Ask2q"),
        answer("Ans2q"),
    ],
    "two calls": [user("Ask1q"), answer("", None, "Arg1q", "Arg2q"), RESULT, OTHER, answer("Ans1q")],
    "text and a call": [user("Ask1q"), answer("Ans1q", None, "Arg1q"), RESULT, answer("Ans2q")],
    "reasoning and a call": REASONED_CALL,
    "tags and a call": REASONED_CALL,
}
BLOCKS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>", "<channel|>")]
PAIRS = [
    ("<|im_start|>", r"<\|im_end\|>|</s>"),
    ("<start_of_turn>", "<end_of_turn>"),
    ("<|turn>", r"<turn\|>|<\|tool_response>$"),
]
PAIRS += [("<|start_header_id|>", r"<\|eot_id\|>"), ("<|start|>", r"<\|(end|return|call|eot|eom)\|>")]
PAIRS += [
    ("<|START_OF_TURN_TOKEN|>", r"<\|END_OF_TURN_TOKEN\|>"),
    ("[INST]", r"\[/INST\]"),
    ("<assistant>", "</assistant>"),
]
ANSWER_PAIRS = [
    ("<tool_call>", "</tool_call>"),
    ("<|tool_call>", "<tool_call|>"),
    ("<|tool_call_start|>", "<|tool_call_end|>"),
]

CALLS = {"one call", "two calls", "text and a call", "reasoning and a call", "tags and a call"}
FIELD = {"reasoning", "some reasoning", "reasoning and a call"}
# For the templates of verified families: what each has no form for. Nothing else may be refused.
CANNOT = {
    r"gemma3?|lfm2|llama3|llama3_1_v2|mistral(_v\d)?|phi3(_5)?|phi4(_mini.*)?|qwen2(_base|_5_vl)?|smollm2": CALLS
    | FIELD,
    r"llama3_[12]": FIELD | {"two calls", "text and a call", "tags and a call"},
    r"qwen2_5(_base|_v2)?|qwen3_(coder.*|instruct_2507|vl)|olmo3_instruct.*|lfm2_v2": FIELD,
    r"olmo3_think.*|lfm2_v3": CALLS,
    r"gemma4(_v[345789]|_v10)?|muse_glimmer.*": {"text and a call"},
    r"mistral_(7b_v0_3|nemo)": FIELD | {"text and a call", "tags and a call"},
    r"gptoss": {"two calls"},
    r"qwen3.*|lfm2.*|gemma4.*|glm4.*|nemotron.*|mistral_.*": set(),
}
# Mistral's older templates drop the system prompt after a tool's result, at inference too. Training must do the same.
SYSTEM_ONLY_IN_A_FINAL_USER_TURN = "loop.last and system_message is defined"


def marks_in(value):
    return re.findall(r"[A-Z][a-z]+\d+q", str(value))


def check_turn(tokenizer, template, chat, index, tools, prompt_ids, text):
    prompt = tokenizer.decode(prompt_ids)
    message = chat[index]
    assert marks_in(text) and Counter(marks_in(text)) == Counter(marks_in(message)), text
    shown = Counter(marks_in(prompt))
    assert set(shown.values()) == {1}
    assert set(shown) <= set(marks_in([chat[:index], tools]))
    # Templates may leave reasoning out of earlier turns, and gpt-oss takes the text beside a call for that.
    required = {mark for mark in marks_in([chat[:index], tools]) if not mark.startswith("Why")}
    if SYSTEM_ONLY_IN_A_FINAL_USER_TURN in template.text and chat[index - 1]["role"] == "tool":
        required -= set(marks_in(SYSTEM))
    assert required <= set(shown), prompt

    turn = (prompt + text).rpartition(marks_in(chat[index - 1])[-1])[2]
    for opening, closing in BLOCKS:
        inside, closed, after = turn.partition(closing)
        assert turn.count(opening) <= turn.count(closing) <= 1, turn
        if closed:
            assert marks_in(inside) == marks_in(message.get("reasoning_content")) and opening not in after, turn
            assert opening in inside or not marks_in(inside), turn
    prompt = re.sub(r"^<\|im_start\|>(?=[A-Z])", "", prompt)  # SmolVLM's opening token, which opens no turn.
    if not tools:  # SmolLM3's own template ends its system turn only after a list of tools.
        prompt = re.sub(
            r"^<\|im_start\|>(?=system\n## Metadata\n(?:(?!<\|im_end).)*?<\|im_start)", "", prompt, flags=re.S
        )
    for opening, closing in PAIRS:
        assert opening not in prompt or (prompt + text).count(opening) == len(re.findall(closing, prompt + text)), (
            opening
        )
    assert all(text.count(opening) == text.count(closing) for opening, closing in ANSWER_PAIRS)
    ids = tokenizer.encode([text])[0]
    assert [place for place, token in enumerate(ids) if token in template.stops] == [len(ids) - 1], text


def check_pair(model, path, kind):
    chat = CHATS[kind]
    tools = TOOLS if kind in CALLS else None
    stored_chat = list(map(tagged, chat)) if "tags" in kind else chat
    settings = {"model": model.name, "data.chat_template": path, "data.valid": "none"}
    recipe = load_recipe(settings | {"data.train": [{"messages": stored_chat, "tools": tools}]})
    try:
        dataset = prepare_dataset(recipe, read_data(recipe, model, None, None))
    except MacftError as error:
        assert re.search(r"data\.(chat_template|template_options)", str(error)), error
        return False
    train = dataset.train
    template = dataset.reader.template
    tokenizer = model.tokenizer
    spans = [train.spans(example)[0] for example in range(len(train))]
    trained_turns = [
        run for s in spans for run in templates.runs_of(train.tokens[s].tolist(), train.loss_mask[s], tokenizer.decode)
    ]
    answers = [index for index, message in enumerate(chat) if message["role"] == "assistant"]
    assert len(trained_turns) == len(answers)
    reference_chat = read_conversation(chat if template.takes_reasoning else stored_chat).messages
    for index, (prompt_ids, text) in zip(answers, trained_turns):
        check_turn(tokenizer, template, chat, index, tools, prompt_ids, text)
        messages = normalize_messages(template, reference_chat[:index])
        if template.render.needs_parts:  # Such a template drops a text that is not in a list of parts.
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        stock = tokenizer.library.apply_chat_template(
            messages,
            tools,
            chat_template=template.text,
            add_generation_prompt=True,
        )
        assert prompt_ids == stock["input_ids"]
    return True


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return open_model(str(tiny.make_model(tmp_path_factory.mktemp("model"), max_position_embeddings=1 << 16)))


@pytest.mark.slow
def test_every_template_is_right_or_refused_with_a_way_out(base, tmp_path):
    if not templates.NAMES:
        pytest.skip("trl is not installed")
    counts = Counter()
    problems = []
    for name in templates.NAMES:
        templates.make_tokenizer(templates.template_text(name)).save_pretrained(tmp_path / name)
        model = replace(base, tokenizer_folder=tmp_path / name)
        path = templates.FOLDER / f"{name}.jinja"
        cannot = next((kinds for pattern, kinds in CANNOT.items() if re.fullmatch(pattern, name)), set(CHATS))
        for kind in CHATS:
            try:
                is_right = check_pair(model, path, kind)
                assert is_right or kind in cannot, "refused"
                counts["right" if is_right else "refused"] += 1
            except AssertionError as error:
                problems.append(f"{name}, {kind}: {str(error)[:300]!r}")
    print(f"{len(templates.NAMES)} templates, {len(CHATS)} chats: {dict(counts)}")
    assert not problems, "\n".join(problems)
    assert len(templates.NAMES) > 50
    assert counts["right"] > 2 * counts["refused"]


@pytest.mark.parametrize(
    "fault",
    ["reasoning.ReasoningTags.continuation", "template.TurnEnd.cut", "rendering._check_sentinels"],
    ids=lambda name: name,
)
def test_that_test_catches_a_planted_fault(fault, base, tmp_path, monkeypatch):
    name, kind, planted = {
        "reasoning.ReasoningTags.continuation": (
            "olmo3_think",
            "system prompt",
            lambda self, prompt, turn, reasoning: turn,
        ),
        "template.TurnEnd.cut": ("phi3", "system prompt", lambda self, answer, tokenizer: answer),
        "rendering._check_sentinels": ("gptoss", "two calls", lambda *_: set()),
    }[fault]
    templates.make_tokenizer(templates.template_text(name)).save_pretrained(tmp_path)
    monkeypatch.setattr(f"macft.data.chat.{fault}", planted)
    with pytest.raises(AssertionError):
        check_pair(replace(base, tokenizer_folder=tmp_path), templates.FOLDER / f"{name}.jinja", kind)
