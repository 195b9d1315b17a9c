"""A chat's tokens, and which of them are trained.

Each answer is trained after exactly the tokens that generation would be given as its prompt. Turns share one
sequence while each prompt extends the turn before. Where a template rewrites earlier turns, they are kept apart.
"""

from collections.abc import Iterator, Sequence

from macft.data.chat.turns import Turn
from macft.data.examples import Tokens
from macft.models.tokenization.tokenizer import Tokenizer


def encode_chats(tokenizer: Tokenizer, chats: Sequence[list[Turn]]) -> list[list[Tokens]]:
    """Each chat's sequences: one, unless its template rewrites earlier turns."""
    encoded = iter(tokenizer.encode_marked([text for turns in chats for text in _texts(tokenizer, turns)]))
    return [_sequences(tokenizer, turns, encoded) for turns in chats]


def _texts(tokenizer: Tokenizer, turns: list[Turn]) -> Iterator[str]:
    """A turn that continues another is encoded from that one's last marker on, since nothing before it can change."""
    whole = ""
    for turn in turns:
        prompt = turn.prompt
        if turn.continues:
            yield (anchor := tokenizer.from_last_marker(whole))
            prompt = anchor + prompt
        yield prompt
        yield (whole := prompt + turn.answer)


def _sequences(tokenizer: Tokenizer, turns: list[Turn], encoded: Iterator[list[int]]) -> list[Tokens]:
    sequences: list[Tokens] = []
    so_far: list[int] = []  # As the tokenizer makes them of the text, which is how the next prompt will have them.
    is_as_trained = False
    for turn in turns:
        anchor = next(encoded) if turn.continues else []
        prompt, whole = next(encoded), next(encoded)
        del so_far[len(so_far) - len(anchor) if turn.continues else 0 :]
        extends = turn.continues and is_as_trained and prompt[: len(anchor)] == anchor
        if not extends:
            sequences.append(Tokens(so_far[:], bytearray(len(so_far))))
        is_as_trained = whole[: len(prompt)] == prompt
        written = whole if is_as_trained else prompt + _continuation(tokenizer, prompt, whole, turn.answer)
        sequence, known = sequences[-1], len(anchor) * extends
        sequence.ids += written[known:] if known else written
        sequence.loss_mask += bytes(len(prompt) - known) + b"\1" * (len(written) - len(prompt))
        sequence.loss_mask[0] = 0
        if turn is not turns[-1]:
            so_far += whole
    return sequences


def _continuation(tokenizer: Tokenizer, prompt: list[int], whole: list[int], answer: str) -> list[int]:
    """The answer's tokens, where tokenizing it together with its prompt would merge across the two."""
    text = tokenizer.decode(whole)
    for anchor in ("", "\n", tokenizer.eos_text):  # An anchor keeps a tokenizer from adding its leading space.
        before, after = tokenizer.encode_marked([anchor, anchor + answer])
        if after[: len(before)] == before and tokenizer.decode(prompt + after[len(before) :]) == text:
            return after[len(before) :]
    return tokenizer.encode_marked([answer])[0]
