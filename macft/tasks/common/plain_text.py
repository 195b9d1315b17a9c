"""Adds the special tokens to text that does not go through a chat template."""

from macft.models.tokenization.tokenizer import Tokenizer

# Text that a chat template has rendered ends with a line break after its last stop token, so that token may lie a
# few positions before the end.
_TAIL_TOKENS = 4


def add_special_tokens(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Adds the tokenizer's opening tokens and one EOS to `ids` in place, unless the text already spells them out."""
    needs_eos = not _ends_with_stop_token(tokenizer, ids)
    opening_tokens, _ = tokenizer.special_prefix_and_suffix
    if ids[: len(opening_tokens)] != opening_tokens:
        ids[:0] = opening_tokens
    if needs_eos:
        ids.append(tokenizer.eos)
    return ids


def _ends_with_stop_token(tokenizer: Tokenizer, ids: list[int]) -> bool:
    if len(ids) <= 1:
        return False
    if ids[-1] == tokenizer.eos:
        return True
    tail = ids[-_TAIL_TOKENS:]
    if tokenizer.model_stops.isdisjoint(tail):
        return False
    tail_text = tokenizer.decode(tail).rstrip()
    return tail_text.endswith(tuple(tokenizer.stop_texts))
