"""The prompts of a data file, whether or not it has answers too."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from macft.data.chat.chat_rows import answered_prompt, whole_chat
from macft.data.chat.conversations import Conversation
from macft.data.chat.templated import templated_turn
from macft.data.chat.tool_calls import read_tools
from macft.data.reading import columns as names
from macft.data.reading.columns import NO_HEADER, find_column, is_bookkeeping, matching
from macft.data.reading.rows import BadRow, Row, SkipRow, is_filled
from macft.data.reading.shapes import columns_of
from macft.errors import MacftError, listing
from macft.inference.generation import check_prompt
from macft.inference.runner import Runner
from macft.notices import notice
from macft.tasks.questions import Question
from macft.tasks.reading import counted

_STAND_IN = "\0answer"


def read_prompts(runner: Runner, rows: Sequence[Row], system: str | None = None, tools: Any = None) -> list[Question]:
    """One for each row, and an empty one for a row that cannot be answered. A row's own system prompt and tools win."""
    chats, column = _columns(runner, rows)
    questions, skipped, unused = [], dict[str, list[int]](), set[str]()
    for row in rows:
        try:
            if runner.template or system or tools:
                chat = _chat(runner, row, chats, column)
                unused |= chat.unused
                prompt = _tokens(runner, chat, system, tools)
            elif column and is_filled(row.cell(column)):
                prompt = runner.text_tokens(row.cell(column))
            else:
                prompt = runner.chat_tokens(_chat(runner, row, chats, column))
        except SkipRow as reason:
            prompt = []
            skipped.setdefault(str(reason), []).append(row.line)
        except BadRow as problem:
            raise MacftError(f"{row.place}: {problem}.") from None
        try:
            check_prompt(runner.source.model.architecture, len(prompt))
        except MacftError:
            prompt = []
            skipped.setdefault("the prompt fills the model's context", []).append(row.line)
        questions.append(Question(prompt, row=row))
    if not any(question.prompt for question in questions):
        raise MacftError(f"No row can be answered. For one, {rows[0].place}: {next(iter(skipped))}.")
    for cause, lines in list(skipped.items())[:8]:
        notice(f"No answer for {counted(len(lines), 'row')}: {cause} (line {listing(lines, 5)}).")
    if unused:
        notice(f"Not used: {'; '.join(sorted(unused)[:12])}.")
    return questions


def has_answers(runner: Runner, rows: Sequence[Row]) -> bool:
    columns, trained_on = columns_of(rows), runner.source.about.recipe.get("data.completion_column", "auto")
    if runner.data_settings().completion_column != "auto" or trained_on in columns:
        return True
    if chats := matching(columns, names.MESSAGES):
        try:
            return any(whole_chat(row, chats[0]).messages[-1]["role"] == "assistant" for row in rows)
        except (SkipRow, BadRow, IndexError):
            return True  # Reading them for their answers will name the row.
    return bool(matching(columns, (*names.COMPLETION, *names.PAIR)))


def _columns(runner: Runner, rows: Sequence[Row]) -> tuple[str | None, str | None]:
    """Of whole chats, and of prompts. A file may mix both."""
    columns, settings, trained = columns_of(rows), runner.data_settings(), runner.source.about.recipe
    for key in ("prompt_column", "text_column"):
        if getattr(settings, key) != "auto":
            return None, find_column(columns, (), key, getattr(settings, key))
    if known := [trained[key] for key in ("data.prompt_column", "data.text_column") if trained.get(key) in columns]:
        return None, known[0]
    chats, others = next(iter(matching(columns, names.MESSAGES)), None), [c for c in columns if not is_bookkeeping(c)]
    column = find_column(columns, names.PROMPT, "prompt_column") or find_column(
        columns, ("input", *names.TEXT), "prompt_column"
    )
    if not chats and not column and len(others) != 1:
        raise MacftError(
            f"Cannot tell which column holds the prompt: {listing(columns)}. Name it with data.prompt_column. "
            + NO_HEADER
        )
    return chats, column or (None if chats else others[0])


def _chat(runner: Runner, row: Row, chats: str | None, column: str | None) -> Conversation:
    """As training reads the row, with an answer at its end."""
    if chats and (is_filled(row.cell(chats)) or not column):
        return whole_chat(row, chats)
    assert column
    answered = replace(row, fields=row.fields | {_STAND_IN: "Answer"}, used=set())
    return answered_prompt(answered, column, _STAND_IN, not runner.template or runner.template.shipped_as != "raw")


def _tokens(runner: Runner, chat: Conversation, system: str | None, tools: Any) -> list[int]:
    if chat.has_text_prompt and runner.template and (turn := templated_turn(runner.template, chat)):
        return runner.source.model.tokenizer.encode_marked([turn.prompt])[0]
    messages = chat.messages[:-1] if chat.messages and chat.messages[-1]["role"] == "assistant" else chat.messages
    if system and messages and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return runner.chat_tokens(replace(chat, messages=messages, tools=chat.tools or read_tools(tools, chat.unused)))
