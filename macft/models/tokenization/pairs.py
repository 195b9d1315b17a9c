"""Joins two tokenized texts into one input, as transformers' `tokenizer(text, text_pair, truncation=True)` does."""

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from macft.errors import MacftError
from macft.models.spec import ModelSpec
from macft.models.tokenization.tokenizer import Tokenizer


class _Piece(NamedTuple):
    """A part of a joined pair: one of its texts, or special tokens."""

    text: int | None
    """0 for the first text, 1 for the second, and None for special tokens."""
    special_ids: list[int]
    token_type: int


@dataclass(frozen=True)
class PairTemplate:
    """Where a tokenizer puts its special tokens around two texts, and which token type each part has."""

    pieces: list[_Piece]
    has_token_types: bool
    """Whether the model reads token types, and transformers gives it some."""
    truncates_left: bool

    @staticmethod
    def of(tokenizer: Tokenizer, spec: ModelSpec) -> "PairTemplate":
        """Learns the template from what the tokenizer makes of two short texts."""
        library = tokenizer.library
        encoding = library.backend_tokenizer.encode("a", "b")
        tokens = zip(encoding.sequence_ids, encoding.type_ids, encoding.ids)
        pieces = []
        for (text, token_type), stretch in groupby(tokens, key=lambda token: token[:2]):
            special_ids = [token_id for _, _, token_id in stretch] if text is None else []
            pieces.append(_Piece(text, special_ids, token_type))
        if not {0, 1} <= {piece.text for piece in pieces}:
            raise MacftError("This model's tokenizer has no way to join two texts. Join them in one column.")

        type_count = getattr(spec.config, "type_vocab_size", 0) if spec.family.is_encoder else 0
        highest_type = max(piece.token_type for piece in pieces)
        has_token_types = "token_type_ids" in library.model_input_names and 0 < highest_type < type_count
        return PairTemplate(pieces, has_token_types, truncates_left=library.truncation_side == "left")

    @property
    def special_token_count(self) -> int:
        return sum(len(piece.special_ids) for piece in self.pieces)

    def join(self, first: list[int], second: list[int], max_length: int) -> tuple[list[int], bytearray | None]:
        """Returns the token ids of the pair, which are at most `max_length`, and any token type ids."""
        lengths = _longest_first(len(first), len(second), max_length - self.special_token_count)
        texts = [self._truncated(text, length) for text, length in zip((first, second), lengths)]
        ids: list[int] = []
        token_type_ids = bytearray()
        for piece in self.pieces:
            piece_ids = piece.special_ids if piece.text is None else texts[piece.text]
            ids += piece_ids
            token_type_ids += bytes([piece.token_type]) * len(piece_ids)
        return ids, token_type_ids if self.has_token_types else None

    def _truncated(self, ids: list[int], length: int) -> list[int]:
        if self.truncates_left:
            return ids[max(0, len(ids) - length) :]
        return ids[:length]


def _longest_first(first_length: int, second_length: int, limit: int) -> tuple[int, int]:
    """Returns how many tokens each text may keep. The shorter keeps up to half of `limit`, and the longer the rest."""
    shorter = min(first_length, second_length, limit // 2)
    if first_length > second_length:
        return limit - shorter, shorter
    return shorter, limit - shorter
