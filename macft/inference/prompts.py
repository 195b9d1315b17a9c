"""The prompts of a data file, whether or not it has answers too."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from macft.data.chat.chat_rows import whole_chat
from macft.data.chat.conversations import Conversation
from macft.data.chat.prompt_rows import PromptColumns, prompt_columns
from macft.data.chat.templated import templated_turn
from macft.data.chat.tool_calls import read_tools
from macft.data.reading import columns as names
from macft.data.reading.columns import matching
from macft.data.reading.rows import BadRow, Row, SkipRow, is_filled
from macft.data.reading.shapes import columns_of
from macft.data.reading.unsupported import refuse_media
from macft.errors import MacftError, listing
from macft.inference.generation import check_prompt
from macft.inference.runner import Runner
from macft.notices import notice
from macft.tasks.questions import Question
from macft.tasks.reading import counted


def read_prompts(runner: Runner, rows: Sequence[Row], system: str | None = None, tools: Any = None) -> list[Question]:
    """One for each row, and an empty one for a row that cannot be answered. A row's own system prompt and tools win."""
    trained_on = [runner.source.metadata.recipe.get(f"data.{key}_column") for key in ("prompt", "text")]
    columns = prompt_columns(rows, runner.data_settings(), trained_on)
    refuse_media(rows)
    questions, skipped, unused = [], dict[str, list[int]](), set[str]()
    for row in rows:
        own_tools = None
        try:
            if runner.template or system or tools:
                chat = _chat(runner, row, columns)
                unused |= chat.unused
                prompt, own_tools = _tokens(runner, chat, system, tools), chat.tools
            elif is_filled(row.cell(columns.prompt)):
                prompt = runner.text_tokens(row.cell(columns.prompt))
            else:
                prompt = runner.chat_tokens(_chat(runner, row, columns))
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
        questions.append(Question(prompt, row=row, tools=own_tools))
    if not any(question.prompt for question in questions):
        raise MacftError(f"No row can be answered. For one, {rows[0].place}: {next(iter(skipped))}.")
    for cause, lines in list(skipped.items())[:8]:
        notice(f"No answer for {counted(len(lines), 'row')}: {cause} (line {listing(lines, 5)}).")
    if unused:
        notice(f"Not used: {'; '.join(sorted(unused)[:12])}.")
    return questions


def has_answers(runner: Runner, rows: Sequence[Row]) -> bool:
    columns, trained_on = columns_of(rows), runner.source.metadata.recipe.get("data.completion_column", "auto")
    if runner.data_settings().completion_column != "auto" or trained_on in columns:
        return True
    if chats := matching(columns, names.MESSAGES):
        try:
            return any(whole_chat(row, chats[0]).messages[-1]["role"] == "assistant" for row in rows)
        except (SkipRow, BadRow, IndexError):
            return True  # Reading them for their answers will name the row.
    return bool(matching(columns, (*names.COMPLETION, *names.PAIR)))


def _chat(runner: Runner, row: Row, columns: PromptColumns) -> Conversation:
    return columns.read(row, None, not runner.template or runner.template.shipped_as != "raw")[0]


def _tokens(runner: Runner, chat: Conversation, system: str | None, tools: Any) -> list[int]:
    if chat.has_text_prompt and runner.template and (turn := templated_turn(runner.template, chat)):
        return runner.source.model.tokenizer.encode_marked([turn.prompt])[0]
    messages = chat.messages[:-1]
    if system and messages and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    prompt = runner.chat_tokens(replace(chat, messages=messages, tools=chat.tools or read_tools(tools, chat.unused)))
    return prompt + runner.source.model.tokenizer.encode_inside([chat.prefill.strip()])[0] if chat.prefill else prompt
