"""Supervised tuning: every assistant turn of a chat, or every token of plain text."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any, ClassVar

import numpy as np

from macft.adapters.source import AdapterMetadata
from macft.data.batching.objectives import NextTokens, TokenLoss, padded
from macft.data.chat.chat_tokens import encode_chats
from macft.data.chat.conversations import Conversation
from macft.data.chat.turns import Turn
from macft.data.examples import ExampleBuilder, Examples, Tokens
from macft.data.reading.by_file import ByFile
from macft.data.reading.rows import BadRow, Row, SkipRow
from macft.data.reading.shapes import RowShape, supervised_shapes
from macft.errors import MacftError
from macft.models.tokenization.tokenizer import Tokenizer
from macft.recipe import Train
from macft.tasks.measures import Jackknife
from macft.tasks.reading import Reading
from macft.tasks.task import LearningRates, Task, as_rows, sequence_log_probs, target_counts, target_tokens

_PLAIN_TEXT_LENGTH = 2048
_LARGEST_EXPONENT = 700  # exp() of more overflows a float.
_ROWS_AHEAD = 64


class Supervised(Task):
    name = "sft"
    description = "supervised tuning"
    learning_rates = LearningRates(adapter=(3e-4, 2e-4), full=(5e-5, 2e-5))
    measure_names: ClassVar[tuple[str, ...]] = ("loss", "perplexity")
    main_measure = "loss"

    @classmethod
    def read_split(cls, reading: Reading, sample: list[Row], rows: Iterable[Row]) -> Examples:
        return _read_chats_and_texts(reading, sample, rows)

    @classmethod
    def longest_example(cls, reading: Reading) -> int:
        return reading.max_length if reading.template else _window_length(reading)

    @classmethod
    def for_training(cls, settings: Train, labels: list[str] | None, train: Examples) -> Task:
        return cls()

    @classmethod
    def for_scoring(cls, metadata: AdapterMetadata) -> Task:
        return cls()

    def objective(self, examples: Examples, part: Sequence[int], step: Sequence[int], size: int) -> TokenLoss:
        targets = np.concatenate(target_tokens(examples, part))
        weights = np.full(len(targets), 1 / _count_targets(examples, step), np.float32)
        return NextTokens(padded(targets, size), padded(weights, size))

    def results(self, examples: Examples, part: Sequence[int], outputs: np.ndarray) -> np.ndarray:
        return sequence_log_probs(examples, part, outputs)

    def metrics(self, examples: Examples, scores: np.ndarray) -> dict[str, float]:
        loss = float(-scores.sum() / np.count_nonzero(examples.loss_mask))
        return {"loss": loss, "perplexity": math.exp(min(loss, _LARGEST_EXPONENT))}

    def replicates(self, examples: Examples, scores: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        losses = jackknife.means(-scores[:, 0], target_counts(examples))
        return {"loss": losses, "perplexity": np.exp(np.minimum(losses, _LARGEST_EXPONENT))}

    def per_example(self, examples: Examples, scores: np.ndarray) -> list[dict[str, float | str]]:
        return as_rows({"loss": -scores[:, 0] / target_counts(examples)})


def _count_targets(examples: Examples, indices: Sequence[int]) -> int:
    spans = (span for index in indices for span in examples.spans(index))
    return sum(int(np.count_nonzero(examples.loss_mask[span])) for span in spans)


def _read_chats_and_texts(reading: Reading, sample: list[Row], rows: Iterable[Row]) -> Examples:
    tokenizer, builder = reading.model.tokenizer, ExampleBuilder()
    shapes_of_file = ByFile(sample, reading.settings, supervised_shapes)

    def shape_of(row: Row) -> RowShape:
        return shapes_of_file(row)(row)

    ahead: dict[int, tuple[RowShape, str | Conversation]] = {}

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


def _shaped(shape_of: Callable[[Row], RowShape], row: Row) -> tuple[RowShape, str | Conversation]:
    shape = shape_of(row)
    return shape, shape.read(row)


def _read_ahead(
    reading: Reading, rows: Iterable[Row], shape_of: Callable[[Row], RowShape], ahead: dict[int, Any]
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


def _window_length(reading: Reading) -> int:
    if reading.settings.max_length == "auto":
        return min(reading.max_length, _PLAIN_TEXT_LENGTH)
    return reading.max_length


def _windows(reading: Reading, ids: list[int]) -> Iterator[Tokens]:
    """Splits a text so that every token after its first is predicted exactly once."""
    length = _window_length(reading)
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
