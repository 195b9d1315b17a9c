"""Where a template ends an answer, found by rendering marked chats."""

import os
import re
from dataclasses import dataclass

from macft.data.chat.messages import Message
from macft.data.chat.rendering import MARK, QUESTION, Renderer, tool
from macft.models.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class End:
    marker: str | None
    """The token at which generation stops. None if the model's end token must serve."""
    is_written: bool = True
    """If not, the template has none, and the model stops at the marker that opens the next turn."""

    def cut(self, answer: str, tokenizer: Tokenizer) -> str:
        """Drops what follows the end of the turn, or adds an end where the template gives none."""
        if self.marker and self.is_written and self.marker in answer:
            return answer[: answer.rindex(self.marker) + len(self.marker)]
        return answer.rstrip("\n") + (self.marker or tokenizer.decode([tokenizer.eos]))


def end_of_answer(render: Renderer, tokenizer: Tokenizer) -> End:
    chat = [QUESTION, {"role": "assistant", "content": MARK}]
    last, between = _after_mark(render, chat, QUESTION, None)
    run = _adjacent_markers(last, tokenizer)
    if not run:
        return _borrowed(between, tokenizer)
    # Some close the text and then the turn. Others add the next turn's header, or an end of the whole chat.
    always_prompts = render.probe([QUESTION], prompt=True).endswith(last)
    shared = [] if always_prompts else _adjacent_markers(os.path.commonprefix([last, between]), tokenizer)  # noqa: RUF071
    marker = next((marker for marker in shared if marker in tokenizer.stop_texts), (shared or run[:1])[-1])
    return End(marker)


def end_of_call(render: Renderer, tokenizer: Tokenizer, call: Message, of_answer: End) -> End:
    """`call` has MARK as its last argument."""
    result = {"role": "tool", "name": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": "Done"}
    last, between = _after_mark(render, [QUESTION, call], result, [tool()])
    if not last or (of_answer.marker and of_answer.is_written and of_answer.marker in last):
        return of_answer
    if of_answer.marker and of_answer.is_written:
        final = [found for found in tokenizer.ending_markers.finditer(last) if found.end() == len(last.rstrip())]
        return End(final[0][0] if final else of_answer.marker)
    return _borrowed(between.removeprefix(last), tokenizer)


def _after_mark(render: Renderer, chat: list[Message], then: Message, tools: list | None) -> tuple[str, str]:
    """What follows MARK at the end of a chat, and what follows it when another message does."""
    last, between = render.probe(chat, tools), render.probe([*chat, then], tools)
    return last.partition(MARK)[2], between.partition(MARK)[2].partition(then["content"])[0]


def _adjacent_markers(text: str, tokenizer: Tokenizer) -> list[str]:
    run = re.search(f"(?:{tokenizer.ending_markers.pattern})+", text)
    return tokenizer.ending_markers.findall(run[0]) if run else []


def _borrowed(following: str, tokenizer: Tokenizer) -> End:
    found = tokenizer.ending_markers.match(following.lstrip())
    return End(found[0], is_written=False) if found and found[0] in tokenizer.stop_texts else End(None)
