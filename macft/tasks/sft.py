"""Supervised tuning: every assistant turn of a chat, or every token of plain text."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any, ClassVar

import numpy as np

from macft.data.batching.objectives import NextTokens, TokenLoss, padded
from macft.data.chat.chat_tokens import encode_chats
from macft.data.chat.conversations import Conversation
from macft.data.chat.turns import Turn
from macft.data.examples import ExampleBuilder, Examples, Tokens
from macft.data.reading.by_file import ByFile
from macft.data.reading.rows import BadRow, Row, SkipRow
from macft.data.reading.shapes import Shape, supervised_shapes
from macft.errors import MacftError
from macft.models.tokenizer import Tokenizer
from macft.tasks.measures import Jackknife
from macft.tasks.reading import Reading
from macft.tasks.task import sequence_sums, trained_tokens

PLAIN_TEXT_LENGTH = 2048
_ROWS_AHEAD = 64


class Supervised:
    shift = result_width = 1
    measure_names: ClassVar[tuple[str, ...]] = ("loss", "perplexity")
    main_measure = "loss"

    @property
    def total_names(self) -> tuple[str, ...]:
        return ("loss",)

    def objective(self, examples: Examples, part: Sequence[int], step: Sequence[int], size: int) -> TokenLoss:
        targets = np.concatenate(trained_tokens(examples, part))
        in_step = sum(np.count_nonzero(examples.trained[span]) for index in step for span in examples.spans(index))
        return NextTokens(padded(targets, size), padded(np.full(len(targets), 1 / in_step, np.float32), size))

    def results(self, examples: Examples, part: Sequence[int], scores: np.ndarray) -> np.ndarray:
        return sequence_sums(examples, part, scores)

    def metrics(self, examples: Examples, results: np.ndarray) -> dict[str, float]:
        loss = float(-results.sum() / np.count_nonzero(examples.trained))
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}

    def replicates(self, examples: Examples, results: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        losses = jackknife.means(-results[:, 0], _trained_counts(examples))
        return {"loss": losses, "perplexity": np.exp(np.minimum(losses, 700))}

    def of_each(self, examples: Examples, results: np.ndarray) -> list[dict[str, Any]]:
        return [{"loss": loss} for loss in (-results[:, 0] / _trained_counts(examples)).tolist()]


def _trained_counts(examples: Examples) -> np.ndarray:
    return np.add.reduceat(examples.trained, examples.offsets[:-1], dtype=np.int64)


def read_supervised(reading: Reading, sample: list[Row], rows: Iterable[Row]) -> Examples:
    tokenizer, builder = reading.model.tokenizer, ExampleBuilder()
    shapes_of_file = ByFile(sample, reading.settings, supervised_shapes)

    def shape_of(row: Row) -> Shape:
        return shapes_of_file(row)(row)

    ahead: dict[int, tuple[Shape, str | Conversation]] = {}

    def read(row: Row) -> tuple[str | list[Turn], int]:
        shape, found = ahead.pop(id(row)) if id(row) in ahead else _shaped(shape_of, row)
        reading.shapes[shape.description] += 1
        if isinstance(found, str):
            return found, len(found)
        turns = reading.turns(found)
        return turns, sum(len(turn.prompt) + len(turn.answer) for turn in turns)

    def encode(group: list[tuple[int, str | list[Turn]]]) -> tuple[Iterator[list[int]], Iterator[list[Tokens]]]:
        texts = tokenizer.encode([item for _, item in group if isinstance(item, str)])
        return iter(texts), iter(encode_chats(tokenizer, [item for _, item in group if not isinstance(item, str)]))

    rows = _read_ahead(reading, rows, shape_of, ahead)
    # The tokenizer leaves Python free, so one group is encoded while the next is rendered.
    with ThreadPoolExecutor(1) as pool:
        submitted = ((group, pool.submit(encode, group)) for group in reading.in_groups(rows, read))
        for (group, encoded), _ in pairwise(chain(submitted, [([], Future())])):
            texts, chats = encoded.result()
            for number, item in group:
                if isinstance(item, str):
                    sequences: Iterable[Tokens] = _windows(reading, whole_text(tokenizer, next(texts)))
                else:
                    sequences = _fitting(reading, number, next(chats))
                for sequence in sequences:
                    builder.add(number, sequence)
    return builder.build()


def _shaped(shape_of: Callable[[Row], Shape], row: Row) -> tuple[Shape, str | Conversation]:
    shape = shape_of(row)
    return shape, shape.read(row)


def _read_ahead(
    reading: Reading, rows: Iterable[Row], shape_of: Callable[[Row], Shape], ahead: dict[int, Any]
) -> Iterator[Row]:
    """The same rows. Each run of short exchanges is in `ahead`, by identity, and its prompts are rendered together."""
    waiting: list[Row] = []
    prompts = []
    for row in rows:
        waiting.append(row)
        with suppress(SkipRow, BadRow, MacftError):  # Raised again in the row's turn.
            _, found = ahead[id(row)] = _shaped(shape_of, row)
            if isinstance(found, Conversation) and found.is_short_exchange():
                prompts.append(found.messages[:-1])
        if len(prompts) < len(waiting) or len(waiting) == _ROWS_AHEAD:
            if reading.template:
                reading.template.render.ahead(prompts)
            yield from waiting
            waiting, prompts = [], []
    yield from waiting


def whole_text(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Adds the tokenizer's opening token and one end token, unless the text spells them out itself."""
    opening = tokenizer.frame[0]
    is_ended = len(ids) > 1 and ids[-1] == tokenizer.eos
    # A chat template's text ends with a line break after its last end of turn.
    has_stop = len(ids) > 1 and not is_ended and not tokenizer.model_stops.isdisjoint(ids[-4:])
    if has_stop:
        is_ended = tokenizer.decode(ids[-4:]).rstrip().endswith(tuple(tokenizer.stop_texts))
    if ids[: len(opening)] != opening:
        ids[:0] = opening
    ids += [] if is_ended else [tokenizer.eos]
    return ids


def _windows(reading: Reading, ids: list[int]) -> Iterator[Tokens]:
    """Splits a text so that every token after its first is predicted exactly once."""
    length = min(reading.max_length, PLAIN_TEXT_LENGTH) if reading.settings.max_length == "auto" else reading.max_length
    opening = reading.model.tokenizer.frame[0][:1]
    reading.split_texts += len(ids) > length
    for start in range(1, len(ids), length - 1):
        window = (opening or [ids[start - 1]]) + ids[start : start + length - 1]
        yield Tokens(window, bytearray(b"\0" + b"\1" * (len(window) - 1)))


def _fitting(reading: Reading, row: int, sequences: list[Tokens]) -> list[Tokens]:
    if not any(map(reading.has_room, sequences)):
        reading.skip_too_long(row, len(sequences[0].ids))
        return []
    return [sequence for sequence in map(reading.cut_to_fit, sequences) if reading.has_room(sequence)]
