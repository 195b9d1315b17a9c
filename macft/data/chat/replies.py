"""What a model wrote, parted into its reasoning, its text and its tool calls."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from macft.data.chat.call_syntax import Call, CallSyntax, call_syntax
from macft.data.chat.chat_template import ChatTemplate
from macft.data.chat.reasoning import after_reasoning
from macft.data.chat.rendering import MARK, QUESTION
from macft.data.chat.turns import Tools
from macft.models.tokenization.tokenizer import Tokenizer

_TOKENS_OF_A_TAG = 16


@dataclass(frozen=True)
class Reply:
    content: str
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)


class Replies:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate | None) -> None:
        self._tokenizer, self._template = tokenizer, template

    @cached_property
    def syntax(self) -> CallSyntax | None:
        return call_syntax(self._template) if self._template else None

    def read(self, prompt: Sequence[int], text: str, tools: Tools = None, *, is_whole: bool = True) -> Reply:
        """Until the text is whole, each part holds only what more text cannot change. Calls are read given `tools`."""
        reasoning, content = self._without_reasoning(prompt, text, is_whole)
        if tools is None or not (syntax := self.syntax):
            return Reply(content, reasoning)
        if is_whole:
            before, calls = syntax.read(content, tools)
            return Reply(self._unmarked(before).rstrip() if calls else content, reasoning, calls)
        # A call's opening may be spaced in any way, so its first word is enough to wait.
        word = syntax.opening.split()[0].split('"')[0] or syntax.opening[0]
        sure = content.partition(word)[0]
        sure = self._tokenizer.ending_markers.split(sure[: open_ended(sure, [word])])[0]
        return Reply(sure.rstrip(), reasoning)

    def plain(self, prompt: Sequence[int], text: str) -> str:
        """To score or to show: with no reasoning and no markers, and with any calls as JSON."""
        reply = self.read(prompt, text, [])
        calls = json.dumps(reply.calls, ensure_ascii=False) if reply.calls else ""
        content = after_reasoning(reply.content)  # A model may be taught tags that its template does not know.
        return "\n".join(filter(None, (self._unmarked(content).strip(), calls)))

    def last_question(self, prompt: Sequence[int]) -> str:
        """The text of a prompt's last message, without the template around it."""
        text = self._tokenizer.decode(prompt)
        if template := self._template:
            first, _, tail = template.prompt.partition(QUESTION["content"])
            chat = [QUESTION, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": MARK}]
            later = template.render.probe(chat, prompt=True).partition(MARK)[0]
            opening = os.path.commonprefix([first[::-1], later[::-1]])[::-1].strip()  # noqa: RUF071
            text = (text.rpartition(opening)[2] if opening else text).rstrip().removesuffix(tail.strip())
        return self._unmarked(text).strip()

    def _unmarked(self, text: str) -> str:
        return self._tokenizer.ending_markers.sub("", text)

    def _without_reasoning(self, prompt: Sequence[int], text: str, is_whole: bool) -> tuple[str, str]:
        template = self._template
        if not template or not (tags := template.tags or template.channels):
            return "", text
        lead, start = template.answer_lead, text.lstrip()
        if not tags.leaves_open(self._tokenizer.decode(prompt[-_TOKENS_OF_A_TAG:])):
            if not is_whole and any(mark.startswith(start) for mark in (tags.opening, lead)):
                return "", ""
            if not start.startswith(tags.opening):
                return "", start.removeprefix(lead) if lead else text
            start = start.removeprefix(tags.opening)
        # A channel's closing also opens the answer's channel, which a call does not.
        marker = self._tokenizer.ending_markers.match(tags.closing) if template.channels else None
        closing = marker[0] if marker else tags.closing
        reasoning, is_closed, rest = start.partition(closing)
        if not is_closed and not is_whole:
            reasoning = reasoning[: open_ended(reasoning, [closing])]
        header = tags.closing.removeprefix(closing)
        if header and not rest.startswith(header):
            call = self.syntax.start(rest) if self.syntax and is_whole else None
            rest = rest[call.start() :] if call else rest if is_whole else ""
        return reasoning.strip(), rest.removeprefix(header).lstrip("\n")


def open_ended(text: str, marks: Iterable[str]) -> int:
    """Where the longest end of the text starts that could still grow into one of the marks."""
    starts = (
        place
        for mark in marks
        for place in range(max(0, len(text) - len(mark) + 1), len(text))
        if mark.startswith(text[place:])
    )
    return min(starts, default=len(text))
