"""Lays a text out in overlapping windows, of which exactly one tags each piece."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from macft.data.examples import Tokens
from macft.errors import MacftError
from macft.tasks.common.row_reader import RowReader
from macft.tasks.tagging.words import Pieces

# With `data.max_length: auto`. A longer window costs more for each token, and a tag needs no more context than this.
_MAX_AUTO_LENGTH = 2048
_OVERLAP = 1 / 4
# A window begins and ends between two pieces, unless that would take more than this share of it.
_MAX_SHIFT_TO_A_PIECE = 1 / 8


def limit_window_length(reader: RowReader) -> None:
    """Lowers the reader's limit to a window's usual length, unless the user has set it."""
    if reader.settings.max_length == "auto":
        reader.max_length = min(reader.max_length, _MAX_AUTO_LENGTH)


def windows(reader: RowReader, pieces: Pieces) -> Iterator[Tokens]:
    """Yields the windows of a text. Together, their loss masks mark each piece's first token once, in order."""
    opening_tokens, closing_tokens = reader.model.tokenizer.special_prefix_and_suffix
    capacity = reader.max_length - len(opening_tokens) - len(closing_tokens)
    if capacity < 1:
        raise MacftError(f"data.max_length={reader.max_length} leaves no room beside this model's special tokens.")

    is_encoder = reader.model.spec.family.is_encoder
    first_piece = 0
    for window, tagged_until in _window_ranges(pieces, capacity, is_encoder):
        stop_piece = bisect_left(pieces.first_tokens, tagged_until)
        if stop_piece == first_piece:  # The window lies within one long piece, which an earlier one has tagged.
            continue
        token_ids = opening_tokens + pieces.token_ids[window] + closing_tokens
        # This leads from a position among the text's tokens to one among the window's.
        shift = len(opening_tokens) - window.start
        loss_mask = bytearray(len(token_ids))
        for position in pieces.first_tokens[first_piece:stop_piece]:
            loss_mask[position + shift] = 1
        yield Tokens(token_ids, loss_mask)
        first_piece = stop_piece


def _window_ranges(pieces: Pieces, capacity: int, is_encoder: bool) -> Iterator[tuple[slice, int]]:
    """Yields each window's tokens, and the position from which the next window has the better view."""
    token_count = len(pieces.token_ids)
    overlap = int(_OVERLAP * capacity)
    start = 0
    while pieces.first_tokens and token_count - start > capacity:
        end = _at_a_piece(pieces, start + capacity, capacity)
        next_start = _at_a_piece(pieces, end - overlap, capacity)
        # A decoder sees only what comes before a token, so the earlier window always knows more.
        tagged_until = end
        if is_encoder:
            tagged_until = (next_start + end) // 2
        yield slice(start, end), tagged_until
        start = next_start
    yield slice(start, token_count), token_count


def _at_a_piece(pieces: Pieces, position: int, capacity: int) -> int:
    """Moves a position back to the first token of the piece that it lies in, unless that is too far."""
    piece = max(0, bisect_right(pieces.first_tokens, position) - 1)
    shift = position - pieces.first_tokens[piece]
    if 0 <= shift <= _MAX_SHIFT_TO_A_PIECE * capacity:
        return position - shift
    return position
