"""Supervised fine-tuning (SFT): cross-entropy on every assistant turn of a chat, or on every token of plain text."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import ClassVar, NamedTuple

import numpy as np

from macft.adapters.metadata import AdapterMetadata
from macft.data.batching.objectives import NextTokens, TokenLoss
from macft.data.batching.padding import padded
from macft.data.chat.conversations import Conversation
from macft.data.chat.tokenization import encode_chats
from macft.data.chat.turns import Turn
from macft.data.documents.document import Document
from macft.data.documents.passages import TokenizedDocument, tokenize_document
from macft.data.examples import ExampleBuilder, Examples, Tokens
from macft.data.reading.by_file import ByFile
from macft.data.reading.document_sources import DOCUMENT_SHAPE, DocumentRow
from macft.data.reading.rows import BadRow, Row, SkipRow
from macft.data.reading.shapes import RowKind, RowShape, supervised_shapes
from macft.errors import MacftError
from macft.models.tokenization.tokenizer import Tokenizer
from macft.recipe import Train
from macft.tasks.common.loss_positions import (
    completion_tokens,
    sequence_log_probs,
    sequence_spans,
    target_counts,
    target_tokens,
)
from macft.tasks.common.plain_text import add_special_tokens
from macft.tasks.common.row_reader import RowReader
from macft.tasks.metrics.confidence_intervals import MAX_EXPONENT, Jackknife
from macft.tasks.task import ExampleMetrics, LearningRates, Task, rows_from_columns

# With `data.max_length: auto`, plain text is split into windows of this many tokens.
_PLAIN_TEXT_WINDOW = 2048
# The prompts of up to this many short chats are rendered in one call of the template, which is faster.
_ROWS_AHEAD = 64

_ParsedRow = tuple[RowShape, str | Document | Conversation]
"""A row's shape, and the plain text, the document or the chat that it holds."""
_RenderedRow = str | Document | list[Turn]
"""Plain text, a document, or a chat's turns as the template writes them."""
_RenderedGroup = list[tuple[int, _RenderedRow]]
"""Rows to tokenize together, each with its number."""


class Supervised(Task):
    """Minimises the mean negative log-likelihood of a step's target tokens.

    Its scores are (examples, 1): the summed log-probability of each example's targets.
    """

    name = "sft"
    description = "supervised tuning"
    learning_rates = LearningRates(lora_small=3e-4, lora_large=2e-4, full_small=5e-5, full_large=2e-5)
    inferred_from: ClassVar[RowKind | None] = RowKind.CHATS_OR_TEXTS
    metric_names: ClassVar[tuple[str, ...]] = ("loss", "perplexity")
    main_metric = "loss"
    takes_replay = True

    @classmethod
    def read_split(cls, reader: RowReader, sample: list[Row], rows: Iterable[Row]) -> Examples:
        rows_with_columns = [row for row in sample if not isinstance(row, DocumentRow)]
        shape_finder_for = ByFile(rows_with_columns, reader.settings, supervised_shapes)
        return read_chats_and_texts(reader, rows, lambda row: shape_finder_for(row)(row))

    @classmethod
    def length_limit(cls, reader: RowReader) -> int:
        if reader.template:
            return reader.max_length
        return _window_length(reader)

    @classmethod
    def for_training(cls, settings: Train, labels: list[str] | None, train: Examples) -> Task:
        return cls()

    @classmethod
    def for_scoring(cls, metadata: AdapterMetadata) -> Task:
        return cls()

    def objective(
        self, examples: Examples, micro_batch: Sequence[int], step: Sequence[int], padded_size: int
    ) -> TokenLoss:
        targets = np.concatenate(target_tokens(examples, micro_batch))
        targets_in_step = _count_targets(examples, step)
        weights = np.full(len(targets), 1 / targets_in_step, np.float32)
        return NextTokens(padded(targets, padded_size), padded(weights, padded_size))

    def results(self, examples: Examples, micro_batch: Sequence[int], outputs: np.ndarray) -> np.ndarray:
        """Returns the summed log-probability of each example's target tokens."""
        return sequence_log_probs(examples, micro_batch, outputs)

    def with_loss(self, examples: Examples) -> Examples:
        if examples.is_unanswered is None or not examples.has_unanswered:
            return examples
        return examples.take(~examples.is_unanswered)

    def metrics(self, examples: Examples, scores: np.ndarray) -> dict[str, float]:
        loss = float(-scores.sum() / np.count_nonzero(examples.loss_mask))
        perplexity = math.exp(min(loss, MAX_EXPONENT))
        return {"loss": loss, "perplexity": perplexity}

    def replicates(self, examples: Examples, scores: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        losses = jackknife.means(-scores[:, 0], target_counts(examples))
        perplexities = np.exp(np.minimum(losses, MAX_EXPONENT))
        return {"loss": losses, "perplexity": perplexities}

    def per_example(self, examples: Examples, scores: np.ndarray) -> list[ExampleMetrics]:
        losses = -scores[:, 0] / target_counts(examples)
        return rows_from_columns({"loss": losses})


def _count_targets(examples: Examples, indices: Sequence[int]) -> int:
    count = 0
    for span in sequence_spans(examples, indices):
        count += int(np.count_nonzero(examples.loss_mask[span]))
    return count


class _EncodedGroup(NamedTuple):
    """The tokens of a group's plain texts, its documents and its chats, each in the order of the rows."""

    texts: list[list[int]]
    documents: list[TokenizedDocument]
    chats: list[list[Tokens]]


def read_chats_and_texts(reader: RowReader, rows: Iterable[Row], find_shape: Callable[[Row], RowShape]) -> Examples:
    """Tokenizes rows that hold chats, prompts with answers, plain text or documents. One file may mix them."""
    parsed_ahead: dict[int, _ParsedRow] = {}

    def parse(row: Row) -> _ParsedRow:
        shape = DOCUMENT_SHAPE if isinstance(row, DocumentRow) else find_shape(row)
        return shape, shape.read(row)

    def render(row: Row) -> tuple[_RenderedRow, int]:
        parsed = parsed_ahead.pop(id(row), None)
        if parsed is None:
            parsed = parse(row)
        shape, content = parsed
        reader.shapes[shape.description] += 1
        if isinstance(content, str):
            return content, len(content)
        if isinstance(content, Document):
            return content, len(content.text)
        turns = reader.turns(content)
        character_count = sum(len(turn.prompt) + len(turn.answer) for turn in turns)
        return turns, character_count

    rows = _render_prompts_ahead(reader, rows, parse, parsed_ahead)
    builder = ExampleBuilder()
    # The tokenizer releases the GIL, so one group is encoded in a thread while the next is rendered.
    with ThreadPoolExecutor(1) as pool:
        previous: tuple[_RenderedGroup, Future[_EncodedGroup]] | None = None
        for group in reader.in_groups(rows, render):
            encoding = pool.submit(_encode_group, reader.model.tokenizer, group)
            if previous is not None:
                _add_group(reader, builder, *previous)
            previous = (group, encoding)
        if previous is not None:
            _add_group(reader, builder, *previous)
    return builder.build()


def _render_prompts_ahead(
    reader: RowReader, rows: Iterable[Row], parse: Callable[[Row], _ParsedRow], parsed_ahead: dict[int, _ParsedRow]
) -> Iterator[Row]:
    """Yields the same rows, after the template has rendered the prompts of consecutive short chats together.

    Each row that was parsed for this is left in `parsed_ahead` under its `id`, so that it is not parsed twice.
    """
    waiting_rows: list[Row] = []
    prompts = []
    for row in rows:
        waiting_rows.append(row)
        with suppress(SkipRow, BadRow, MacftError):  # It is raised again when the row's turn comes.
            parsed = parse(row)
            parsed_ahead[id(row)] = parsed
            _, content = parsed
            if isinstance(content, Conversation) and content.is_short_exchange():
                prompts.append(content.messages[:-1])
        are_all_short_chats = len(prompts) == len(waiting_rows)
        if not are_all_short_chats or len(waiting_rows) == _ROWS_AHEAD:
            if reader.template:
                reader.template.render.prefetch(prompts)
            yield from waiting_rows
            waiting_rows = []
            prompts = []
    yield from waiting_rows


def _encode_group(tokenizer: Tokenizer, group: _RenderedGroup) -> _EncodedGroup:
    texts = [content for _, content in group if isinstance(content, str)]
    documents = [tokenize_document(content, tokenizer) for _, content in group if isinstance(content, Document)]
    chats = [content for _, content in group if isinstance(content, list)]
    return _EncodedGroup(tokenizer.encode(texts), documents, encode_chats(tokenizer, chats))


def _add_group(
    reader: RowReader, builder: ExampleBuilder, group: _RenderedGroup, encoding: Future[_EncodedGroup]
) -> None:
    """Waits for a group's tokens, and adds its examples to `builder` in the order of the rows."""
    encoded = encoding.result()
    texts = iter(encoded.texts)
    documents = iter(encoded.documents)
    chats = iter(encoded.chats)
    sequences: Iterable[Tokens]
    for row_number, content in group:
        if isinstance(content, str):
            ids = add_special_tokens(reader.model.tokenizer, next(texts))
            sequences = _split_into_windows(reader, ids)
        elif isinstance(content, Document):
            sequences = reader.documents.add(
                row_number, next(documents), reader.model.tokenizer, _window_length(reader)
            )
            reader.split_texts += len(sequences) > 1
        else:
            sequences = _truncate_chat(reader, row_number, next(chats))
        for sequence in sequences:
            builder.add(row_number, sequence)


def _window_length(reader: RowReader) -> int:
    """Returns the most tokens in one example of plain text."""
    if reader.settings.max_length == "auto":
        return min(reader.max_length, _PLAIN_TEXT_WINDOW)
    return reader.max_length


def _split_into_windows(reader: RowReader, ids: list[int]) -> Iterator[Tokens]:
    """Splits a text so that every token after its first is predicted exactly once.

    A window opens with the BOS token, or with the token before it where the tokenizer has none.
    """
    window_length = _window_length(reader)
    if len(ids) > window_length:
        reader.split_texts += 1
    leading_special_tokens, _ = reader.model.tokenizer.special_prefix_and_suffix
    stride = window_length - 1
    for start in range(1, len(ids), stride):
        first_token = leading_special_tokens[0] if leading_special_tokens else ids[start - 1]
        window = [first_token, *ids[start : start + stride]]
        yield completion_tokens(window, prompt_length=1)


def _truncate_chat(reader: RowReader, row_number: int, sequences: list[Tokens]) -> list[Tokens]:
    """Cuts a chat's sequences to the length limit, and drops those that have no target left."""
    if not any(map(reader.answer_starts_in_limit, sequences)):
        reader.skip_too_long(row_number, len(sequences[0].ids))
        return []
    truncated = map(reader.truncate, sequences)
    return [sequence for sequence in truncated if reader.answer_starts_in_limit(sequence)]
