"""Parses what a model wrote into its reasoning, its text and its tool calls."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from macft.data.chat.probes import QUESTION, QUESTION_TEXT, SENTINEL
from macft.data.chat.reasoning import ReasoningTags, after_reasoning
from macft.data.chat.template import ChatTemplate, common_suffix
from macft.data.chat.tool_call_parser import ToolCall, ToolCallParser, learn_tool_call_parser
from macft.data.chat.tools import Tools
from macft.models.tokenization.tokenizer import Tokenizer

# This many tokens at the end of a prompt are enough to hold a tag that opens reasoning.
MAX_TAG_TOKENS = 16


@dataclass(frozen=True)
class Reply:
    """The parts of a model's output."""

    content: str
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Parses one model's outputs. A model with no chat template writes only text."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate | None) -> None:
        self._tokenizer = tokenizer
        self._template = template

    @cached_property
    def tool_call_parser(self) -> ToolCallParser | None:
        """The parser of the model's tool calls, or None if they cannot be read."""
        if not self._template:
            return None
        return learn_tool_call_parser(self._template)

    def read(self, prompt: Sequence[int], text: str, tools: Tools = None, *, is_whole: bool = True) -> Reply:
        """Parses the text that followed a prompt. Tool calls are read only if `tools` is not None.

        While the text is streamed, `is_whole` is false, and each part holds only what more text cannot change.
        """
        reasoning, content = self._split_reasoning(prompt, text, is_whole)
        if tools is None or not self.tool_call_parser:
            return Reply(content, reasoning)
        if is_whole:
            before_calls, calls = self.tool_call_parser.parse(content, tools)
            if calls:
                content = self._without_markers(before_calls).rstrip()
            return Reply(content, reasoning, calls)

        # A call's opening may be spaced in any way, so its first word is enough to hold the text back.
        opening = self.tool_call_parser.opening
        first_word = opening.split()[0].split('"')[0] or opening[0]
        content = content.partition(first_word)[0]
        content = content[: partial_match_start(content, [first_word])]
        content = self._tokenizer.ending_markers.split(content)[0]
        return Reply(content.rstrip(), reasoning)

    def is_before_calls(self, prompt: Sequence[int], text: str) -> bool:
        """Tells whether an output has yet to begin a tool call. One that its reasoning only mentions is none."""
        _, content = self._split_reasoning(prompt, text, is_whole=True)
        return not self.tool_call_parser or not self.tool_call_parser.has_begun(content)

    def plain(self, prompt: Sequence[int], text: str) -> str:
        """Returns an output as it is scored or shown: without reasoning or markers, and with any calls as JSON."""
        reply = self.read(prompt, text, tools=[])
        content = after_reasoning(reply.content)  # A model may be taught tags that its template does not know.
        parts = [self._without_markers(content).strip()]
        if reply.calls:
            parts.append(json.dumps(reply.calls, ensure_ascii=False))
        return "\n".join(filter(None, parts))

    def last_question(self, prompt: Sequence[int]) -> str:
        """Returns the text of a prompt's last message, without the template around it."""
        text = self._tokenizer.decode(prompt)
        if self._template:
            before_first, _, after_question = self._template.sample_prompt.partition(QUESTION_TEXT)
            chat = [QUESTION, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": SENTINEL}]
            before_later = self._template.render.probe(chat, prompt=True).partition(SENTINEL)[0]
            user_header = common_suffix(before_first, before_later).strip()
            if user_header:
                text = text.rpartition(user_header)[2]
            text = text.rstrip().removesuffix(after_question.strip())
        return self._without_markers(text).strip()

    def _without_markers(self, text: str) -> str:
        return self._tokenizer.ending_markers.sub("", text)

    def _split_reasoning(self, prompt: Sequence[int], text: str, is_whole: bool) -> tuple[str, str]:
        """Returns an output's reasoning, and the rest of it."""
        template = self._template
        if not template:
            return "", text
        tags = template.tags or template.channels
        if not tags:
            return "", text

        stripped = text.lstrip()
        if tags.leaves_open(self._tokenizer.decode(prompt[-MAX_TAG_TOKENS:])):
            return self._split_open_block(template, tags, stripped, is_whole)
        final_header = template.final_channel_header
        if not is_whole and (tags.opening.startswith(stripped) or final_header.startswith(stripped)):
            return "", ""  # It is too early to tell whether a block is opening.
        if stripped.startswith(tags.opening):
            return self._split_open_block(template, tags, stripped.removeprefix(tags.opening), is_whole)
        if final_header:
            return "", stripped.removeprefix(final_header)
        return "", text

    def _split_open_block(
        self, template: ChatTemplate, tags: ReasoningTags, text: str, is_whole: bool
    ) -> tuple[str, str]:
        """Splits a text that starts inside a block of reasoning."""
        # A channel's closing also holds the header of the answer's channel, which a tool call does not have.
        closing = tags.closing
        if template.channels:
            first_marker = self._tokenizer.ending_markers.match(closing)
            if first_marker:
                closing = first_marker[0]
        header = tags.closing.removeprefix(closing)

        reasoning, is_closed, rest = text.partition(closing)
        if not is_closed and not is_whole:
            reasoning = reasoning[: partial_match_start(reasoning, [closing])]
        if not rest.startswith(header):
            if not is_whole:
                rest = ""
            elif self.tool_call_parser:
                rest = self.tool_call_parser.from_first_call(rest)
        return reasoning.strip(), rest.removeprefix(header).lstrip("\n")


def partial_match_start(text: str, patterns: Iterable[str]) -> int:
    """Returns where the longest end of the text starts that could still grow into one of the strings `patterns`.

    If there is none, return the text's length. Streaming holds back what follows that index.
    """
    earliest = len(text)
    for pattern in patterns:
        for start in range(max(0, len(text) - len(pattern) + 1), earliest):
            if pattern.startswith(text[start:]):
                earliest = start
                break
    return earliest
