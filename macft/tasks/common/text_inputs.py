"""Tokenizes the texts, or pairs of texts, that a head on the pooled state judges."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from macft.data.examples import Tokens
from macft.data.reading.rows import BadRow, Row
from macft.data.reading.text_pairs import TextColumns, TextInput, TextPair
from macft.data.reading.texts_with_images import TextWithImages, read_text_with_images
from macft.errors import MacftError
from macft.models.tokenization.pairs import PairTemplate
from macft.tasks.common.row_reader import RowReader

NEEDS_PAIRS = "Name their columns text and text_pair, or set data.text_column and data.pair_column"


@dataclass
class InputReader:
    """Reads the texts of all of a data set's rows, which must all be pairs or all be single."""

    reader: RowReader
    has_pairs: bool | None = None
    """It is None until the first row."""

    def read(self, columns: TextColumns, row: Row) -> TextInput:
        is_pair = columns.pair is not None
        if self.has_pairs is None:
            self.has_pairs = is_pair
        if self.has_pairs and not is_pair:
            raise BadRow(f"it has one text, and the rows before it have pairs of texts. {NEEDS_PAIRS}")
        if is_pair and not self.has_pairs:
            raise BadRow(
                "it has a pair of texts, and the rows before it have one. To use one alone, set data.text_column"
            )
        if row.image_columns and not is_pair:
            with_images = read_text_with_images(row, columns.text, self.reader.images, self.reader.max_length)
            if with_images:
                return with_images
        return columns.read(row)


class InputEncoder:
    """Tokenizes as transformers does, and marks in each loss mask the position that its classifiers pool.

    That is the first token for an encoder, and the last one that is not the pad token for a decoder.
    """

    def __init__(self, reader: RowReader, pad_token: int | None = None) -> None:
        self._reader = reader
        self._tokenizer = reader.model.tokenizer
        self._is_encoder = reader.model.spec.family.is_encoder
        self._pad_token = self._tokenizer.pad if pad_token is None else pad_token

    def encode(self, inputs: Sequence[TextInput]) -> list[Tokens]:
        """Tokenizes texts, pairs and texts with images, and tells the reader of each one that it truncates."""
        sequences = []
        for item, texts in zip(inputs, self.encode_texts(inputs)):
            length = self.full_length(texts)
            if length > self._reader.max_length:
                self._reader.cut.append(length)
            images = item.images if isinstance(item, TextWithImages) else ()
            sequences.append(self.join(texts).with_images(images))
        return sequences

    def encode_texts(self, inputs: Sequence[TextInput]) -> list[list[list[int]]]:
        """Returns the tokens of each input's one or two texts. A text that recurs is tokenized once."""
        texts_by_input: list[Sequence[str | TextWithImages]]
        texts_by_input = [item if isinstance(item, TextPair) else [item] for item in inputs]
        distinct_texts = list(
            dict.fromkeys(text for texts in texts_by_input for text in texts if isinstance(text, str))
        )
        tokens_by_text = dict(zip(distinct_texts, self._tokenizer.encode(distinct_texts)))
        return [[_tokens_of(text, tokens_by_text) for text in texts] for texts in texts_by_input]

    def full_length(self, texts: Sequence[list[int]]) -> int:
        """Counts the tokens that `join` would give with no limit."""
        return sum(map(len, texts)) + self._special_token_count(len(texts))

    def join(self, texts: Sequence[list[int]]) -> Tokens:
        """Puts the special tokens around one tokenized text or two, within the reader's `max_length`."""
        max_length = self._reader.max_length
        max_text_tokens = max_length - self._special_token_count(len(texts))
        if max_text_tokens < len(texts):
            raise MacftError(f"data.max_length={max_length} leaves no room beside this model's special tokens.")
        token_type_ids = None
        if len(texts) == 1:
            opening_tokens, closing_tokens = self._tokenizer.special_prefix_and_suffix
            ids = opening_tokens + texts[0][:max_text_tokens] + closing_tokens
        else:
            ids, token_type_ids = self._pair_template.join(texts[0], texts[1], max_length)

        if not ids:
            ids = [self._pad_token]
            token_type_ids = None
        while not self._is_encoder and len(ids) > 1 and ids[-1] == self._pad_token:
            ids.pop()
        loss_mask = bytearray(len(ids))
        loss_mask[0 if self._is_encoder else -1] = 1
        return Tokens(ids, loss_mask, token_type_ids=token_type_ids)

    def _special_token_count(self, text_count: int) -> int:
        if text_count == 1:
            return sum(map(len, self._tokenizer.special_prefix_and_suffix))
        return self._pair_template.special_token_count

    @cached_property
    def _pair_template(self) -> PairTemplate:
        return PairTemplate.of(self._tokenizer, self._reader.model.spec)


def _tokens_of(text: str | TextWithImages, tokens_by_text: dict[str, list[int]]) -> list[int]:
    if isinstance(text, TextWithImages):
        return text.ids
    return tokens_by_text[text]
