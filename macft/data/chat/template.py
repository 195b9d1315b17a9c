"""Learns how a chat template behaves by rendering probe messages with it, so that no model is named here."""

import datetime
import json
import os
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from macft.data.chat.messages import Message
from macft.data.chat.probes import (
    ANSWER,
    ANSWER_TEXT,
    QUESTION,
    QUESTION_TEXT,
    SENTINEL,
    SENTINEL_ANSWER,
    SENTINEL_SYSTEM,
    after_question,
    calling_answer,
    probe_call,
    probe_tool,
)
from macft.data.chat.reasoning import THINK_TAGS, ReasoningTags, find_tags, reasoning_fields
from macft.data.chat.sandbox import USE_PLAIN, Renderer, TemplateRefusal
from macft.data.chat.tools import Tools
from macft.errors import MacftError
from macft.models.tokenization.tokenizer import Tokenizer
from macft.notices import notice

SHIPPED = {path.stem: path for path in sorted((Path(__file__).parent / "templates").glob("*.jinja"))}
"""The templates that come with macft, by name."""

# A template that leaves this text as it is neither escapes nor reflows an answer.
_EASILY_ALTERED_TEXT = "A\r\n\r\nb\n\n\n\tc  'd' \"e\" <f> &é \\ {g} ,Z."
_OPTION_LINE = re.compile(r"\{% set (?P<name>\w+) = .* %\}\{# data\.template_options #\}\n")


@dataclass(frozen=True)
class AnswerFrame:
    """The fixed texts that a template puts around a plain answer, which it leaves as it is."""

    prompt_end: str
    """From the end of the user's text to the end of the prompt."""
    before: str
    """From the end of the prompt to the answer."""
    after: str


@dataclass(frozen=True)
class TurnEnd:
    """How a template ends the assistant's turn."""

    marker: str | None
    """The token at which generation stops. If it is None, the model's EOS token serves."""
    is_written: bool = True
    """If false, the template writes no end, and the model stops at the marker that opens the next turn."""

    def cut(self, answer: str, tokenizer: Tokenizer) -> str:
        """Drops what follows the end of the turn, or adds an end where the template gives none."""
        if self.marker and self.is_written and self.marker in answer:
            return answer[: answer.rindex(self.marker) + len(self.marker)]
        end = self.marker or tokenizer.decode([tokenizer.eos])
        return answer.rstrip("\n") + end


class ChatTemplate:
    """A Jinja chat template with its tokenizer. Each property is found by probing, the first time that it is read.

    A marker is the text of a special or added token, such as `<|im_end|>`.
    """

    def __init__(self, text: str, setting: str, tokenizer: Tokenizer, today: datetime.date | None = None) -> None:
        """`setting` is `model`, the name of a template that comes with macft, or a path."""
        self.text = text
        self.setting = setting
        self.tokenizer = tokenizer
        self.name = "the model's own" if setting == "model" else Path(setting).name
        try:
            self.render = Renderer(text, self.name, tokenizer, today)
            self._sample_chat = self.render([QUESTION, ANSWER])
            if QUESTION_TEXT not in self._sample_chat and "image" in text:
                self.render.needs_parts = True
                self._sample_chat = self.render([QUESTION, ANSWER])
            self.sample_prompt = self.render([QUESTION], prompt=True)
        except TemplateRefusal as error:
            raise MacftError(
                f"The chat template ({self.name}) fails on a plain question and answer: {error.cause}. {USE_PLAIN}"
            ) from None
        if ANSWER_TEXT not in self._sample_chat or QUESTION_TEXT not in self._sample_chat:
            raise MacftError(f"The chat template ({self.name}) leaves out a plain question or its answer. {USE_PLAIN}")
        self.omissions_by_shape: dict[Hashable, set[str]] = {}
        """A cache for `rendering`: what the template leaves out of each shape of conversation."""
        self._noticed_topics: set[str] = set()

    def notice_once(self, topic: str, message: str) -> None:
        """Shows a notice, unless one on this topic has been shown."""
        if topic not in self._noticed_topics:
            self._noticed_topics.add(topic)
            notice(message)

    @cached_property
    def shipped_as(self) -> str | None:
        """The template's name if it is one that comes with macft, even if a model has saved it as its own."""
        body = without_options(self.text)
        for name, path in SHIPPED.items():
            if path.read_text() == body:
                return name
        return None

    # How a turn ends.

    @cached_property
    def answer_end(self) -> TurnEnd:
        """How a turn of text ends."""
        at_chat_end, between_turns = self._after_sentinel(SENTINEL_ANSWER, QUESTION, None)
        markers = self._first_run_of_markers(at_chat_end)
        if not markers:
            return self._end_at_next_turn(between_turns)
        # Some close the text and then the turn. Others add the next turn's header, or an end of the whole chat.
        always_prompts = self.render.probe([QUESTION], prompt=True).endswith(at_chat_end)
        if always_prompts:
            return TurnEnd(markers[0])
        shared_markers = self._first_run_of_markers(common_prefix(at_chat_end, between_turns))
        for marker in shared_markers:
            if marker in self.tokenizer.stop_texts:
                return TurnEnd(marker)
        if shared_markers:
            return TurnEnd(shared_markers[-1])
        return TurnEnd(markers[0])

    @cached_property
    def call_end(self) -> TurnEnd:
        """How a turn of tool calls ends."""
        answer = self._calling_answer(SENTINEL)
        result = {"role": "tool", "name": "tool", "tool_call_id": answer["tool_calls"][0]["id"], "content": "Done"}
        at_chat_end, between_turns = self._after_sentinel(answer, result, [probe_tool()])
        answer_end = self.answer_end
        if not at_chat_end:
            return answer_end
        if not answer_end.marker or not answer_end.is_written:
            return self._end_at_next_turn(between_turns.removeprefix(at_chat_end))
        if answer_end.marker not in at_chat_end:
            for marker in self.tokenizer.ending_markers.finditer(at_chat_end):
                if marker.end() == len(at_chat_end.rstrip()):
                    return TurnEnd(marker[0])
        return answer_end

    @property
    def end_of_turn(self) -> str | None:
        """The marker that ends a turn of text, if the template has one."""
        return self.answer_end.marker

    @cached_property
    def stops(self) -> set[int]:
        """The ids of the tokens at which generation stops."""
        markers = [end.marker for end in (self.answer_end, self.call_end) if end.marker]
        return self.tokenizer.model_stops.union(*self.tokenizer.encode(markers))

    @cached_property
    def end_texts(self) -> tuple[str, ...]:
        """Every marker with which a stored answer may already be ended."""
        texts = {self.end_of_turn, self.tokenizer.eos_text, *self.tokenizer.stop_texts}
        return tuple(text for text in texts if text)

    # How a turn begins.

    @cached_property
    def answer_header(self) -> str:
        """The text from a user's message to the start of the answer, before any block of reasoning that it opens."""
        header = after_question(self.sample_prompt)
        if self.tags:
            header = header.partition(self.tags.opening)[0]
            header = header.partition(self.tags.closing)[0]
        return header

    @cached_property
    def generation_prompt(self) -> str:
        """The part of `answer_header` that `add_generation_prompt` adds, or all of it if that adds nothing."""
        unprompted = after_question(self.render.probe([QUESTION]))
        return self.answer_header.removeprefix(unprompted).strip() or self.answer_header.strip()

    @cached_property
    def answer_frame(self) -> AnswerFrame | None:
        """The texts around a plain answer, if they never vary. They save rendering a chat a second time."""
        chat = self.render.probe([QUESTION, {"role": "assistant", "content": _EASILY_ALTERED_TEXT}])
        before, answer, after = chat.removeprefix(self.sample_prompt).partition(_EASILY_ALTERED_TEXT)
        if not answer or not chat.startswith(self.sample_prompt) or self.prompt_opens_reasoning:
            return None

        # They must hold for a later turn too.
        history = [QUESTION, ANSWER, QUESTION]
        if self.takes_system:
            history.insert(0, SENTINEL_SYSTEM)
        predicted = self.render.probe(history, prompt=True) + before + ANSWER_TEXT + after
        if predicted != self.render.probe([*history, ANSWER]):
            return None
        return AnswerFrame(after_question(self.sample_prompt), before, after)

    @cached_property
    def space_before_answer(self) -> str:
        """The space, if any, that the template or its tokenizer puts between a prompt and its answer."""
        prompt_ids, chat_ids = self.tokenizer.encode_marked([self.sample_prompt, self._sample_chat])
        turn = self.tokenizer.decode(chat_ids).removeprefix(self.tokenizer.decode(prompt_ids))
        return " " if turn.startswith(" " + ANSWER_TEXT) else ""

    # Reasoning.

    @cached_property
    def tags(self) -> ReasoningTags | None:
        """The tags around reasoning, such as `<think>`, if the template knows any."""
        reasoned_call = self._calling_answer("value") | reasoning_fields(SENTINEL)
        samples = [self._reasoned_chat, self.render.probe([QUESTION, reasoned_call], [probe_tool()])]
        return find_tags(without_options(self.text), self.sample_prompt, samples)

    @cached_property
    def channels(self) -> ReasoningTags | None:
        """What stands before and after reasoning in a template that has no tags for it, as in gpt-oss's channels."""
        if self.tags or not self._reasoned_chat.startswith(self.sample_prompt):
            return None
        before, _, after = self._before_answer(self._reasoned_chat).partition(SENTINEL)
        if before.strip() and after.strip():
            return ReasoningTags(before.strip(), after.strip())
        return None

    @cached_property
    def final_channel_header(self) -> str:
        """What a model with channels writes before an answer that has no reasoning."""
        if not self.channels:
            return ""
        return self._before_answer(self._sample_chat).strip()

    @cached_property
    def prompt_opens_reasoning(self) -> bool:
        return self.tags is not None and self.tags.leaves_open(self.sample_prompt)

    # What messages may hold.

    @cached_property
    def takes_reasoning(self) -> bool:
        return bool(self.tags) or SENTINEL in self._reasoned_chat

    @cached_property
    def takes_system(self) -> bool:
        return SENTINEL in self.render.probe([SENTINEL_SYSTEM, QUESTION], prompt=True)

    @cached_property
    def takes_later_system(self) -> bool:
        """Whether a second system message is kept, both straight after the first and later in the chat."""
        first = {"role": "system", "content": "MacftFirst7"}
        for chat in ([first, SENTINEL_SYSTEM, QUESTION], [first, QUESTION, ANSWER, SENTINEL_SYSTEM, QUESTION]):
            rendered = self.render.probe(chat, prompt=True)
            if first["content"] not in rendered or SENTINEL not in rendered:
                return False
        return True

    @cached_property
    def wants_arguments_as_text(self) -> bool:
        """Whether a call's arguments must be JSON text. Given an object, such a template fails or prints its repr."""
        arguments = {"key": SENTINEL}
        rendered = self.render.probe([QUESTION, calling_answer(probe_call(arguments))])
        return SENTINEL not in rendered or repr(arguments) in rendered

    @cached_property
    def control_markers(self) -> re.Pattern[str]:
        """Matches what a user's text must not hold as a token: the special ones, and any other that frames a turn."""
        if self.shipped_as == "raw":
            return self.tokenizer.matcher(())
        long_prompt = self.render.probe([SENTINEL_SYSTEM, QUESTION, ANSWER, QUESTION], prompt=True)
        rendered = self._sample_chat + self.sample_prompt + long_prompt
        markers = self.tokenizer.special_texts | {text for text in self.tokenizer.added_texts if text in rendered}
        # A token of only white space, letters or punctuation is ordinary text, however it came into the vocabulary.
        markers = {text for text in markers if re.search(r"[^\w\s]", text) and re.search(r"\w", text)}
        tags = self.tags or THINK_TAGS
        return self.tokenizer.matcher(markers - {tags.opening, tags.closing})

    @cached_property
    def _reasoned_chat(self) -> str:
        return self.render.probe([QUESTION, ANSWER | reasoning_fields(SENTINEL)])

    def _before_answer(self, rendered: str) -> str:
        """Returns what lies between the prompt and the text of `ANSWER` in a rendered chat."""
        return rendered.removeprefix(self.sample_prompt).partition(ANSWER_TEXT)[0]

    def _calling_answer(self, value: str) -> Message:
        """Returns an answer that calls a tool with this value, in the form that the template takes."""
        arguments = {"key": value}
        if self.wants_arguments_as_text:
            return calling_answer(probe_call(json.dumps(arguments)))
        return calling_answer(probe_call(arguments))

    def _after_sentinel(self, answer: Message, next_message: Message, tools: Tools) -> tuple[str, str]:
        """Returns what follows the `SENTINEL` in an answer: at the end of a chat, and up to the next message's text."""
        as_last = self.render.probe([QUESTION, answer], tools)
        as_earlier = self.render.probe([QUESTION, answer, next_message], tools)
        at_chat_end = as_last.partition(SENTINEL)[2]
        between_turns = as_earlier.partition(SENTINEL)[2].partition(next_message["content"])[0]
        return at_chat_end, between_turns

    def _first_run_of_markers(self, text: str) -> list[str]:
        markers = self.tokenizer.ending_markers
        run = re.search(f"(?:{markers.pattern})+", text)
        if not run:
            return []
        return markers.findall(run[0])

    def _end_at_next_turn(self, between_turns: str) -> TurnEnd:
        """For a template that writes no end, use the marker that opens the next turn if the model stops at it."""
        marker = self.tokenizer.ending_markers.match(between_turns.lstrip())
        if marker and marker[0] in self.tokenizer.stop_texts:
            return TurnEnd(marker[0], is_written=False)
        return TurnEnd(None)


def common_prefix(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (these are not paths)


def common_suffix(*texts: str) -> str:
    reversed_texts = [text[::-1] for text in texts]
    return common_prefix(*reversed_texts)[::-1]


def with_options(template: str, options: Mapping[str, object]) -> str:
    """Writes `data.template_options` into a template, as lines at its top that set its variables.

    That way they travel wherever the template does. Defaults would not do: mlx-lm passes its own `enable_thinking`.
    """
    lines, body = _split_options(template)
    for name, value in options.items():
        lines[name] = f"{{% set {name} = {_jinja_literal(value)} %}}{{# data.template_options #}}\n"
    return "".join(lines.values()) + body


def without_options(template: str) -> str:
    """Returns a template without the lines that `with_options` added."""
    _, body = _split_options(template)
    return body


def reads_variable(template: str, name: str) -> bool:
    """Tells whether a template mentions a variable, other than as an attribute or at the start of a string."""
    return bool(re.search(rf"(?<![\w.'\"]){name}\b", without_options(template)))


def _split_options(template: str) -> tuple[dict[str, str], str]:
    """Returns the lines that set options, by the option's name, and the rest of the template."""
    lines = {}
    position = 0
    while line := _OPTION_LINE.match(template, position):
        lines[line["name"]] = line[0]
        position = line.end()
    return lines, template[position:]


def _jinja_literal(value: object) -> str:
    if value is None:
        return "none"
    if isinstance(value, dict):
        pairs = [f"{_jinja_literal(key)}: {_jinja_literal(item)}" for key, item in value.items()]
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_jinja_literal, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
