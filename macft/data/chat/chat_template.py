"""A chat template, and what rendering marked messages shows about it. No model is named here."""

import datetime
import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from macft.data.chat.messages import Message
from macft.data.chat.reasoning import Tags, find_tags
from macft.data.chat.rendering import MARK, QUESTION, Refused, Renderer, tool, tool_call
from macft.data.chat.template_options import without_options
from macft.data.chat.turn_ends import End, end_of_answer, end_of_call
from macft.errors import MacftError
from macft.models.tokenization.tokenizer import Tokenizer
from macft.notices import notice

SHIPPED = {path.stem: path for path in sorted((Path(__file__).parent / "templates").glob("*.jinja"))}
_ANSWER: Message = {"role": "assistant", "content": "MacftAnswer7"}
_AWKWARD = "A\r\n\r\nb\n\n\n\tc  'd' \"e\" <f> &é \\ {g} ,Z."
_WAY_OUT = "Set data.chat_template=plain, or name a .jinja file."


@dataclass(frozen=True)
class Frame:
    """What a template puts between a user's text and a plain answer, which it leaves as it is, and after that."""

    prompt_end: str
    before: str
    after: str


class ChatTemplate:
    def __init__(self, text: str, setting: str, tokenizer: Tokenizer, today: datetime.date | None = None) -> None:
        self.text, self.setting, self.tokenizer = text, setting, tokenizer
        self.name = name = "the model's own" if setting == "model" else Path(setting).name
        try:
            self.render = Renderer(text, name, tokenizer, today)
            self._sample = self.render([QUESTION, _ANSWER])
            self.prompt = self.render([QUESTION], prompt=True)
        except Refused as error:
            raise MacftError(
                f"The chat template ({name}) fails on a plain question and answer: {error.cause}. {_WAY_OUT}"
            ) from None
        if _ANSWER["content"] not in self._sample or QUESTION["content"] not in self._sample:
            raise MacftError(f"The chat template ({name}) leaves out a plain question or its answer. {_WAY_OUT}")
        self.checked_shapes: dict[Any, set[str]] = {}
        self._said: set[str] = set()

    def notice_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            notice(message)

    @cached_property
    def shipped_as(self) -> str | None:
        return next((name for name, path in SHIPPED.items() if path.read_text() == without_options(self.text)), None)

    @cached_property
    def answer_end(self) -> End:
        return end_of_answer(self.render, self.tokenizer)

    @cached_property
    def call_end(self) -> End:
        return end_of_call(self.render, self.tokenizer, self._call(MARK), self.answer_end)

    @property
    def end_of_turn(self) -> str | None:
        return self.answer_end.marker

    @cached_property
    def stops(self) -> set[int]:
        markers = [end.marker for end in (self.answer_end, self.call_end) if end.marker]
        return self.tokenizer.model_stops.union(*self.tokenizer.encode(markers))

    @cached_property
    def end_texts(self) -> tuple[str, ...]:
        return tuple(filter(None, {self.end_of_turn, self.tokenizer.eos_text, *self.tokenizer.stop_texts}))

    @cached_property
    def controls(self) -> re.Pattern[str]:
        """Matches what a user's text must not hold as a token: the special ones, and any other that frames a turn."""
        if self.shipped_as == "raw":
            return self.tokenizer.matcher(())
        system = {"role": "system", "content": MARK}
        frames = self._sample + self.prompt + self.render.probe([system, QUESTION, _ANSWER, QUESTION], prompt=True)
        tags = self.tags or Tags()
        markers = self.tokenizer.special_texts | {text for text in self.tokenizer.added_texts if text in frames}
        # A token of white space or letters is ordinary text, however it came into the vocabulary.
        markers = {text for text in markers if len(text) > 1 and re.search(r"[^\w\s]", text) and re.search(r"\w", text)}
        return self.tokenizer.matcher(markers - {tags.opening, tags.closing})

    @cached_property
    def header(self) -> str:
        """From a user's text to where an answer's turn begins, before any block of reasoning that the prompt opens."""
        text = self.prompt.partition(QUESTION["content"])[2]
        starts = [text.find(tag) for tag in (self.tags.opening, self.tags.closing) if tag in text] if self.tags else []
        return text[: min(starts, default=None)]

    @cached_property
    def call_to_answer(self) -> str:
        """The part of `header` that only a prompt for generation has, or else all of it."""
        unprompted = self.render.probe([QUESTION]).partition(QUESTION["content"])[2]
        return self.header.removeprefix(unprompted).strip() or self.header.strip()

    @cached_property
    def frame(self) -> Frame | None:
        """Saves rendering a chat a second time to learn what follows its prompt."""
        whole = self.render.probe([QUESTION, {"role": "assistant", "content": _AWKWARD}])
        before, found, after = whole.removeprefix(self.prompt).partition(_AWKWARD)
        chat = [{"role": "system", "content": MARK}] * self.takes_system + [QUESTION, _ANSWER, QUESTION]
        later = self.render.probe(chat, prompt=True) + before + _ANSWER["content"] + after
        is_open = self.tags and self.tags.leaves_open(self.prompt)
        if not (found and whole.startswith(self.prompt)) or is_open or later != self.render.probe([*chat, _ANSWER]):
            return None
        return Frame(self.prompt.partition(QUESTION["content"])[2], before, after)

    @cached_property
    def tags(self) -> Tags | None:
        samples = [self._reasoned, self.render.probe([QUESTION, self._call("value") | with_reasoning(MARK)], [tool()])]
        return find_tags(without_options(self.text), self.prompt, samples)

    @cached_property
    def channels(self) -> Tags | None:
        """What stands before and after reasoning in a turn, where those are not tags."""
        turn = self._reasoned.removeprefix(self.prompt).partition(_ANSWER["content"])[0]
        before, _, after = turn.partition(MARK)
        is_shown = self._reasoned.startswith(self.prompt) and before.strip() and after.strip()
        return Tags(before.strip(), after.strip()) if is_shown and not self.tags else None

    @cached_property
    def answer_lead(self) -> str:
        """What a model with channels writes before an answer that has no reasoning."""
        turn = self._sample.removeprefix(self.prompt).partition(_ANSWER["content"])[0]
        return turn.strip() if self.channels else ""

    @cached_property
    def gap(self) -> str:
        """The space, if any, that the template or its tokenizer puts between a prompt and its answer."""
        prompt, whole = self.tokenizer.encode_marked([self.prompt, self._sample])
        turn = self.tokenizer.decode(whole).removeprefix(self.tokenizer.decode(prompt))
        return " " if turn.startswith(" " + _ANSWER["content"]) else ""

    @cached_property
    def takes_reasoning(self) -> bool:
        return bool(self.tags) or MARK in self._reasoned

    @cached_property
    def takes_system(self) -> bool:
        return MARK in self.render.probe([{"role": "system", "content": MARK}, QUESTION], prompt=True)

    @cached_property
    def takes_later_system(self) -> bool:
        first, later = ({"role": "system", "content": text} for text in ("MacftFirst7", MARK))
        chats = [first, later, QUESTION], [first, QUESTION, _ANSWER, later, QUESTION]
        shown = [self.render.probe(chat, prompt=True) for chat in chats]
        return all(first["content"] in text and MARK in text for text in shown)

    @cached_property
    def wants_arguments_as_text(self) -> bool:
        """Given an object, such a template fails, or prints it as Python would."""
        call = {"role": "assistant", "content": "", "tool_calls": [tool_call({"key": MARK})]}
        shown = self.render.probe([QUESTION, call])
        return MARK not in shown or f"{{'key': '{MARK}'}}" in shown

    @cached_property
    def _reasoned(self) -> str:
        return self.render.probe([QUESTION, _ANSWER | with_reasoning(MARK)])

    def _call(self, value: str) -> Message:
        arguments = json.dumps({"key": value}) if self.wants_arguments_as_text else {"key": value}
        return {"role": "assistant", "content": "", "tool_calls": [tool_call(arguments)]}


def with_reasoning(text: str) -> dict[str, str]:
    """Under each name that templates read it by."""
    return dict.fromkeys(("reasoning_content", "reasoning", "thinking"), text)
