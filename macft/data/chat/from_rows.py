"""Finds the conversation among a row's columns: its messages, a prompt and an answer, a preference pair, or a prompt.

Where a function takes `reads_transcripts`, that says whether a text with `Human:` and `Assistant:` is read as a chat.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from macft.data.chat.conversations import (
    Conversation,
    continue_last_answer,
    has_two_answers_in_a_row,
    read_conversation,
    read_transcript,
)
from macft.data.chat.image_places import place_images
from macft.data.chat.messages import (
    REASONING_KEYS,
    Message,
    as_json_text,
    is_answer,
    is_chat,
    is_switch,
    match_loss_flag,
)
from macft.data.reading import columns as names
from macft.data.reading.columns import NO_HEADER, find_column, is_id_column, matching, plain_name
from macft.data.reading.image_columns import folder_of, image_column_of, refuse_possible_prompts, row_images
from macft.data.reading.labels import as_flag
from macft.data.reading.rows import Row, SkipRow, as_text, columns_of, is_filled, is_missing, parse_cell
from macft.errors import MacftError, listing
from macft.json_types import JsonObject
from macft.recipe import Data

_NESTED_LIST_START = re.compile(r"\s*\[\s*[{\[(\]]")
_MESSAGE_LIST_STARTS = ('[{"role"', "[{'role'", '[{"from"', "[{'from'")
_PLACEHOLDER_ANSWER = "Answer"
_ANSWER_COLUMN = "\0answer"  # No real column has this name.


def read_chat(row: Row, column: str) -> Conversation:
    """Reads a row whose `column` holds a whole chat, as messages, as their JSON text or as a transcript."""
    messages = row.cell(column)
    if is_missing(messages):
        raise SkipRow("it has no messages")
    if not isinstance(messages, list):
        messages = _checked_transcript(messages) or parse_cell(messages, "messages")
    if len(row.fields) > 1 and is_chat(messages):
        messages = _apply_loss_flag_columns(row, messages)
    return _build_conversation(row, messages, None)


def read_prompt_and_answer(row: Row, prompt_column: str, answer_column: str, reads_transcripts: bool) -> Conversation:
    """Reads a row that has a prompt and an answer, with any history, context and reasoning in its other columns."""
    answer = _parse_if_messages(row.cell(answer_column))
    prompt = _read_prompt(row, prompt_column, reads_transcripts)
    if not is_filled(prompt) and not _is_image_alone(row, prompt_column):
        raise SkipRow("the prompt is empty")
    if is_missing(answer):
        raise SkipRow("the answer is empty")
    answer = _continue_transcript(row.cell(prompt_column), prompt, answer)

    history = _read_history(row) if isinstance(prompt, str) else []
    if history and not is_chat(answer):
        # As a whole chat, the answers in its history are trained too.
        exchange = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        chat = _build_conversation(row, history + exchange, None)
    else:
        answer = _without_repeated_prompt(prompt, answer)
        if history:
            prompt = [*history, {"role": "user", "content": prompt}]
        chat = _build_conversation(row, prompt, answer)
    _add_reasoning_column(row, chat)
    return chat


def read_preference_pair(
    row: Row, prompt_column: str | None, reads_transcripts: bool
) -> tuple[Conversation, Conversation] | tuple[str, str]:
    """Reads the chosen and the rejected side: two chats that differ in their last answer, or two plain texts."""
    chosen = _parse_if_messages(row.cell("chosen"))
    rejected = _parse_if_messages(row.cell("rejected"))
    if not is_filled(chosen) or not is_filled(rejected):
        raise SkipRow("one of its two answers is missing")
    if chosen == rejected:
        raise SkipRow("its two answers are the same")
    if reads_transcripts and read_transcript(chosen) and read_transcript(rejected):
        chosen = _checked_transcript(chosen)
        rejected = _checked_transcript(rejected)
    prompt = _read_prompt(row, prompt_column, reads_transcripts)

    if is_chat(chosen) and is_chat(rejected) and chosen[0] == rejected[0]:
        # Each side is a whole chat, and what they share is the prompt.
        shared_count = _count_shared_messages(chosen, rejected)
        prompt = _prompt_of_whole_chats(row, prompt_column, prompt, chosen, shared_count)
        chosen = chosen[shared_count:]
        rejected = rejected[shared_count:]
    elif is_filled(prompt) or _is_image_alone(row, prompt_column):
        stored_prompt = row.cell(prompt_column)
        chosen = _continue_transcript(stored_prompt, prompt, chosen)
        rejected = _continue_transcript(stored_prompt, prompt, rejected)
        chosen = _without_repeated_prompt(prompt, chosen)
        rejected = _without_repeated_prompt(prompt, rejected)
    elif isinstance(chosen, str) and isinstance(rejected, str):
        return as_text(chosen, "chosen text"), as_text(rejected, "rejected text")
    else:
        raise SkipRow("it has no prompt")
    return _build_conversation(row, prompt, chosen), _build_conversation(row, prompt, rejected)


@dataclass(frozen=True)
class PromptColumns:
    """The columns of rows that need hold only a prompt, as for generation. A file may have both."""

    chats: str | None
    prompt: str | None

    def read(self, row: Row, answer_column: str | None, reads_transcripts: bool) -> tuple[Conversation, bool]:
        """Reads a row as training would. Returns a chat that ends with an answer, and whether that is the row's own.

        A row with no answer gets a placeholder.
        """
        answer = row.cell(answer_column)
        has_answer = is_filled(answer)
        fields = row.fields | {_ANSWER_COLUMN: answer if has_answer else _PLACEHOLDER_ANSWER}
        answered_row = replace(row, fields=fields, used=set())
        has_chat = bool(self.chats) and is_filled(row.cell(self.chats))
        if self.prompt and not has_chat:
            return read_prompt_and_answer(answered_row, self.prompt, _ANSWER_COLUMN, reads_transcripts), has_answer

        assert self.chats
        chat = read_chat(row, self.chats)
        if chat.messages and chat.messages[-1]["role"] == "assistant":
            if not has_answer:
                return chat, True
            del chat.messages[-1]  # The column has the answer to compare with, and this one only shows a way to it.
            chat.unused.add(f"each chat's last answer, where the column {answer_column} has one")
        answered_row.fields[self.chats] = chat.messages
        answered_row.image_columns = ()  # The messages have their images by this point.
        answered_chat = read_prompt_and_answer(answered_row, self.chats, _ANSWER_COLUMN, reads_transcripts=False)
        return replace(answered_chat, unused=chat.unused), has_answer


def prompt_columns(rows: Sequence[Row], settings: Data, trained_on: Sequence[object] = ()) -> PromptColumns:
    """Finds the columns that hold prompts. `trained_on` has the names that a run's prompts had in training."""
    columns = columns_of(rows)
    if settings.prompt_column != "auto":
        return PromptColumns(None, find_column(columns, (), "prompt_column", settings.prompt_column))
    if settings.text_column != "auto":
        return PromptColumns(None, find_column(columns, (), "text_column", settings.text_column))
    for column in columns:
        if column in trained_on:
            return PromptColumns(None, column)

    chat_columns = matching(columns, names.MESSAGES)
    prompt = find_column(columns, names.PROMPT, "prompt_column")
    image_column = image_column_of(rows)
    if image_column and not prompt and not chat_columns:
        return PromptColumns(None, _prompt_beside_images(rows, settings) or image_column)
    prompt = prompt or find_column(columns, ("input", "problem", *names.TEXT), "prompt_column")
    if chat_columns:
        return PromptColumns(chat_columns[0], prompt)
    if prompt:
        return PromptColumns(None, prompt)
    data_columns = [column for column in columns if not is_id_column(column)]
    if len(data_columns) == 1:
        return PromptColumns(None, data_columns[0])
    raise MacftError(
        f"Cannot tell which column holds the prompt: {listing(columns)}. Name it with data.prompt_column. {NO_HEADER}"
    )


def _prompt_beside_images(rows: Sequence[Row], settings: Data) -> str | None:
    """Finds the prompts' column where none has a prompt's name. Alone, a column such as `text` may hold captions."""
    columns = columns_of(rows)
    answer = find_column(columns, names.COMPLETION, "completion_column", settings.answer_column)
    others = [column for column in columns if column != answer and not rows[0].is_image_column(column)]
    usual_names = ("input", "problem", *names.TEXT) if answer else ("input", "problem")
    prompt = find_column(others, usual_names, "prompt_column")
    if not prompt:
        refuse_possible_prompts(rows, [answer or "", "solution"], "prompt_column")
    return prompt


def _is_image_alone(row: Row, prompt_column: str | None) -> bool:
    """Tells whether a row's whole prompt is its images, since its data has no other column of prompts."""
    return (prompt_column is None or row.is_image_column(prompt_column)) and bool(row_images(row))


def _build_conversation(row: Row, prompt: object, answer: object) -> Conversation:
    """Builds the conversation, with the row's columns of a system prompt, of tools and of images."""
    if len(row.fields) == 1:
        chat = read_conversation(prompt, answer)
    else:
        system = _first_filled_cell(row, names.SYSTEM)
        tools = _first_filled_cell(row, names.TOOLS)
        chat = read_conversation(prompt, answer, system, tools)
        if isinstance(answer, str):
            continue_last_answer(chat)
    if row.image_columns:
        place_images(chat, row_images(row))
    if chat.has_images:
        chat.image_folder = folder_of(row)
    return chat


def _first_filled_cell(row: Row, usual_names: Sequence[str]) -> object:
    for column in matching(row.fields, usual_names):
        if is_filled(row.fields[column]):
            return row.cell(column)
    return None


def _read_prompt(row: Row, column: str | None, reads_transcripts: bool) -> str | list[JsonObject]:
    """Returns the prompt, as messages or as text. Alpaca's `input` and Dolly's `context` follow the instruction."""
    if not column or row.is_image_column(column):
        return ""
    prompt = _parse_if_messages(row.cell(column))
    if isinstance(prompt, list):
        return prompt
    context_columns = [name for name in matching(row.fields, names.CONTEXT) if name not in row.used]
    if row.image_columns:
        context_columns = [name for name in context_columns if not row.is_image_column(name)]
    contexts = [row.cell(name) for name in context_columns]
    parts = [_as_prompt_text(part) for part in (prompt, *contexts)]
    text = "\n\n".join(part for part in parts if not is_missing(part))

    # A dialogue that does not end by calling for the next turn is something to write about.
    if reads_transcripts and text.rstrip().endswith(":"):
        messages = read_transcript(text)
        if messages and messages[-1] == {"role": "assistant", "content": ""}:
            return messages[:-1]
    return text


def _read_history(row: Row) -> list[JsonObject]:
    """Returns the messages in a `history` column, which holds messages or pairs of a prompt and an answer."""
    for column in matching(row.fields, ("history",)):
        history = row.fields[column]
        if isinstance(history, str) and _NESTED_LIST_START.match(history):
            history = parse_cell(history, "earlier turns")
        if is_chat(history):
            row.used.add(column)
            return history
        if isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
            row.used.add(column)
            messages = []
            for prompt, answer in history:
                messages.append({"role": "user", "content": prompt})
                messages.append({"role": "assistant", "content": answer})
            return messages
    return []


def _add_reasoning_column(row: Row, chat: Conversation) -> None:
    """Gives the last answer the reasoning that a column holds, unless it has its own."""
    answer = chat.messages[-1]
    if answer["role"] != "assistant" or "reasoning_content" in answer:
        return
    for column in matching(row.fields, REASONING_KEYS):
        value = row.fields[column]
        if column not in row.used and isinstance(value, str) and is_filled(value) and not is_switch(value):
            answer["reasoning_content"] = as_text(row.cell(column), "reasoning")
            chat.reasoning_column = column
            return


def _apply_loss_flag_columns(row: Row, messages: list[JsonObject]) -> list[JsonObject]:
    """Copies the flags of a column such as `loss_mask` into the messages.

    It may hold a flag for each message, one for each answer, or one for the row.
    """
    for column in filter(match_loss_flag, row.fields):
        flags = row.fields[column]
        if isinstance(flags, str) and flags.startswith("["):
            flags = parse_cell(flags, "flags")
        if isinstance(flags, list) and len(flags) == len(messages):
            indices = list(range(len(messages)))
        else:
            indices = [index for index, message in enumerate(messages) if is_answer(message)]
        if as_flag(flags) is not None:
            flags = [flags] * len(indices)
        if not isinstance(flags, list) or len(flags) != len(indices):
            continue
        messages = list(messages)
        for index, flag in zip(indices, flags):
            if isinstance(messages[index], dict):
                messages[index] = messages[index] | {column: flag}
        row.used.add(column)
    return messages


def _count_shared_messages(chosen: list[JsonObject], rejected: list[JsonObject]) -> int:
    """Counts the leading messages that two chats have in common, leaving at least one to each."""
    count = 0
    for first, second in zip(chosen[:-1], rejected[:-1]):
        if first != second:
            break
        count += 1
    return count


def _prompt_of_whole_chats(
    row: Row, column: str | None, prompt: str | list[JsonObject], chosen: list[JsonObject], shared_count: int
) -> list[JsonObject]:
    """Returns the prompt of a pair whose sides are whole chats, with their first `shared_count` messages in common.

    The prompt column may hold messages that come before those. Otherwise it is unused, unless it only repeats them.
    """
    shared = chosen[:shared_count]
    if isinstance(prompt, list):
        if prompt and prompt[0] != chosen[0]:
            return prompt + shared
        is_repeated = prompt == shared[: len(prompt)]
    else:
        is_repeated = not prompt or any(isinstance(message, dict) and prompt in message.values() for message in shared)
    if not is_repeated:
        row.used.difference_update(matching(row.fields, (plain_name(column or ""), *names.CONTEXT)))
    return shared


def _without_repeated_prompt(prompt: object, answer: object) -> object:
    """Drops the prompt from an answer that is given as a whole chat."""
    if not is_chat(answer) or is_answer(answer[0]):
        return answer
    prompt_messages = read_conversation(prompt).messages
    answer_messages = read_conversation(answer).messages
    if answer_messages[: len(prompt_messages)] == prompt_messages:
        return answer[len(prompt_messages) :]
    if prompt_messages[-1] in answer_messages:
        raise SkipRow("an answer is a whole chat that opens otherwise than the prompt does, as with a system prompt")
    return answer


def _continue_transcript(stored_prompt: object, prompt: object, answer: object) -> object:
    """Reads an answer that carries on a prompt's transcript. It is in the same form, and may hold further turns."""
    if not isinstance(answer, str) or not isinstance(stored_prompt, str):
        return answer
    if not is_chat(prompt) or not read_transcript(stored_prompt):
        return answer
    messages = _checked_transcript(stored_prompt.rstrip() + answer) or []
    new_messages = messages[len(prompt) :]
    if len(new_messages) == 1:
        return new_messages[0]["content"]
    return new_messages


def _parse_if_messages(value: object) -> object:
    """Parses messages that a table holds as text. Any other text, JSON included, stays text."""
    if not isinstance(value, str) or not _NESTED_LIST_START.match(value):
        return value
    try:
        structure = parse_cell(value, "messages")
    except SkipRow:
        if value.startswith(_MESSAGE_LIST_STARTS):
            raise
        return value
    return structure if is_chat(structure) else value


def _checked_transcript(value: object) -> list[Message] | None:
    messages = read_transcript(value)
    if messages and has_two_answers_in_a_row(messages):
        raise SkipRow("its transcript has two answers in a row, so the first may hold another speaker's words")
    return messages


def _as_prompt_text(value: object) -> str:
    if not isinstance(value, dict | list):
        return as_text(value, "prompt")
    return as_json_text(value) if value else ""
