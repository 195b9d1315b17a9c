"""Reads the prompts of a data file, whether or not it has answers too."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from macft.data.batching.image_inputs import SequenceImages
from macft.data.chat.conversations import Conversation
from macft.data.chat.from_rows import PromptColumns, prompt_columns, read_chat
from macft.data.chat.tools import read_tools
from macft.data.chat.turns import preformatted_turn
from macft.data.examples import Tokens
from macft.data.images.reader import ImageReader
from macft.data.reading.columns import COMPLETION, MESSAGES, PAIR, matching
from macft.data.reading.image_columns import checked_ahead, folder_of, row_images
from macft.data.reading.rows import BadRow, Row, SkipRow, columns_of, is_filled
from macft.data.reading.unsupported import refuse_media
from macft.errors import MacftError, counted, listing
from macft.inference.session import InferenceSession, Tools, report_unused
from macft.notices import notice
from macft.tasks.scoring.generation_prompts import Question

_MAX_CAUSES_LISTED = 8
_MAX_LINES_LISTED = 5


def read_prompts(
    session: InferenceSession, rows: Sequence[Row], system: str | None = None, tools: Tools = None
) -> list[Question]:
    """Returns a question for each row. A row that cannot be answered gets one with an empty prompt.

    `system` and `tools` are for the rows that have none of their own.
    """
    recipe = session.source.metadata.recipe
    trained_columns = [recipe.get("data.prompt_column"), recipe.get("data.text_column")]
    settings = session.data.settings()
    columns = prompt_columns(rows, settings, trained_columns)
    images = ImageReader(session.source.model, settings.image_size)
    refuse_media(rows)

    questions = []
    skipped_lines: defaultdict[str, list[int]] = defaultdict(list)  # By the reason for skipping.
    unused: set[str] = set()
    for row in checked_ahead(rows, images):
        row_tools = None
        try:
            if session.template or system or tools:
                chat = _read_chat(session, row, columns)
                unused |= chat.unused
                prompt = _chat_prompt(session, chat, system, tools, images)
                row_tools = chat.tools
            else:
                prompt = _prompt_without_template(session, row, columns)
            if len(prompt.ids) >= session.source.model.spec.max_position_embeddings:
                raise SkipRow("the prompt fills the model's context")
        except SkipRow as reason:
            prompt = Tokens.of_prompt([])
            skipped_lines[str(reason)].append(row.line)
        except BadRow as problem:
            raise MacftError(f"{row.place}: {problem}.") from None
        questions.append(Question(prompt.ids, row=row, tools=row_tools, images=SequenceImages.of(prompt)))

    if not any(question.prompt for question in questions):
        first_cause = next(iter(skipped_lines))
        raise MacftError(f"No row can be answered. For one, {rows[0].place}: {first_cause}.")
    for cause, lines in list(skipped_lines.items())[:_MAX_CAUSES_LISTED]:
        notice(f"No answer for {counted(len(lines), 'row')}: {cause} (line {listing(lines, _MAX_LINES_LISTED)}).")
    report_unused(unused)
    return questions


def has_answers(session: InferenceSession, rows: Sequence[Row]) -> bool:
    """Returns whether the rows have answers of their own, and not only prompts."""
    columns = columns_of(rows)
    trained_columns = session.data.settings("completion_column").completion_column
    if isinstance(trained_columns, str):
        trained_columns = [trained_columns]
    if session.data.settings().completion_column != "auto" or set(trained_columns) <= set(columns):
        return True
    chat_columns = matching(columns, MESSAGES)
    if not chat_columns:
        return bool(matching(columns, (*COMPLETION, *PAIR)))
    try:
        last_messages = (read_chat(row, chat_columns[0]).messages[-1] for row in rows)
        return any(message["role"] == "assistant" for message in last_messages)
    except (SkipRow, BadRow, IndexError):
        return True  # Reading the rows for their answers will then name the faulty one.


def _read_chat(session: InferenceSession, row: Row, columns: PromptColumns) -> Conversation:
    is_raw = session.template is not None and session.template.shipped_as == "raw"
    return columns.read(row, None, not is_raw)[0]


def _prompt_without_template(session: InferenceSession, row: Row, columns: PromptColumns) -> Tokens:
    """Tokenizes a row for a model that continues plain text. Messages go through its base model's template."""
    if row.is_image_column(columns.prompt) and row_images(row):
        return session.text_to_continue("", row_images(row), folder_of(row))
    cell = row.cell(columns.prompt)
    if is_filled(cell):
        return session.text_to_continue(cell, row_images(row), folder_of(row))
    return session.chat_tokens(_read_chat(session, row, columns))


def _chat_prompt(
    session: InferenceSession, chat: Conversation, system: str | None, tools: Tools, images: ImageReader
) -> Tokens:
    """Tokenizes a chat without its last message, which stands for the answer."""
    tokenizer = session.source.model.tokenizer
    if chat.has_text_prompt and session.template and not chat.has_images:
        already_rendered = preformatted_turn(session.template, chat)
        if already_rendered:
            return Tokens.of_prompt(tokenizer.encode_marked([already_rendered.prompt])[0])

    messages = chat.messages[:-1]
    if system and messages and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    chat_tools = chat.tools or read_tools(tools, chat.unused)
    prompt = session.chat_tokens(replace(chat, messages=messages, tools=chat_tools), images)
    if chat.prefill:
        return prompt.followed_by(tokenizer.encode_inside([chat.prefill.strip()])[0])
    return prompt
