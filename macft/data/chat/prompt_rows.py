"""Rows that need hold only a prompt. Each is read as training would read it, with a stand-in for a missing answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from macft.data.chat.chat_rows import answered_prompt, whole_chat
from macft.data.chat.conversations import Conversation
from macft.data.reading import columns as names
from macft.data.reading.columns import NO_HEADER, find_column, is_bookkeeping, matching
from macft.data.reading.rows import Row, is_filled
from macft.data.reading.shapes import columns_of
from macft.errors import MacftError, listing
from macft.recipe import Data

_STAND_IN_COLUMN, _STAND_IN = "\0answer", "Answer"


@dataclass(frozen=True)
class PromptColumns:
    chats: str | None
    prompt: str | None
    """A file may have both."""

    def read(self, row: Row, answer: str | None, reads_transcripts: bool) -> tuple[Conversation, bool]:
        """A chat that ends with an answer, and whether that is the row's own. `answer` is its column."""
        own = row.cell(answer)
        if self.chats and (is_filled(row.cell(self.chats)) or not self.prompt):
            chat = whole_chat(row, self.chats)
            if chat.messages and chat.messages[-1]["role"] == "assistant":
                if not is_filled(own):
                    return chat, True
                del chat.messages[-1]  # The column has the answer to compare with, and this one only shows a way to it.
                chat.unused.add(f"each chat's last answer, where the column {answer} has one")
            messages = row.fields | {self.chats: chat.messages, _STAND_IN_COLUMN: own if is_filled(own) else _STAND_IN}
            answered = answered_prompt(Row(row.file, row.line, messages), self.chats, _STAND_IN_COLUMN, False)
            return replace(answered, unused=chat.unused), is_filled(own)
        assert self.prompt
        fields = row.fields | {_STAND_IN_COLUMN: own if is_filled(own) else _STAND_IN}
        return answered_prompt(
            Row(row.file, row.line, fields), self.prompt, _STAND_IN_COLUMN, reads_transcripts
        ), is_filled(own)


def prompt_columns(rows: Sequence[Row], settings: Data, trained_on: Sequence[object] = ()) -> PromptColumns:
    """`trained_on` are the names that a run's prompts had."""
    columns = columns_of(rows)
    for key in ("prompt_column", "text_column"):
        if getattr(settings, key) != "auto":
            return PromptColumns(None, find_column(columns, (), key, getattr(settings, key)))
    if known := [column for column in columns if column in trained_on]:
        return PromptColumns(None, known[0])
    chats, others = next(iter(matching(columns, names.MESSAGES)), None), [c for c in columns if not is_bookkeeping(c)]
    prompt = find_column(columns, names.PROMPT, "prompt_column")
    prompt = prompt or find_column(columns, ("input", "problem", *names.TEXT), "prompt_column")
    if not chats and not prompt and len(others) != 1:
        raise MacftError(
            f"Cannot tell which column holds the prompt: {listing(columns)}. Name it with data.prompt_column. "
            + NO_HEADER
        )
    return PromptColumns(chats, prompt or (None if chats else others[0]))
