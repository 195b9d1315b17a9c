"""Turns a chat's rendered turns into token ids and a loss mask.

Each answer is trained after exactly the tokens that generation would be given as its prompt. Turns share one
sequence while each prompt extends the turn before. Where a template rewrites earlier turns, they are kept apart.
"""

from collections.abc import Iterator, Sequence

from macft.data.chat.turns import Turn
from macft.data.examples import Tokens
from macft.models.tokenization.tokenizer import Tokenizer


def encode_chats(tokenizer: Tokenizer, chats: Sequence[list[Turn]]) -> list[list[Tokens]]:
    """Returns each chat's sequences: one, unless its template rewrites earlier turns."""
    # All texts go to the tokenizer in one batch, and each chat then takes its own from the results.
    texts = []
    for turns in chats:
        texts += _texts_to_encode(tokenizer, turns)
    encoded = iter(tokenizer.encode_marked(texts))
    return [_build_sequences(tokenizer, turns, encoded) for turns in chats]


def _texts_to_encode(tokenizer: Tokenizer, turns: list[Turn]) -> list[str]:
    """Lists each turn's prompt, and then its prompt with its answer.

    A turn that continues another is encoded from that one's last marker on, since no token before that can change.
    This overlap is listed first, and starts both of the turn's texts.
    """
    texts: list[str] = []
    for turn in turns:
        prompt = turn.prompt
        if turn.continues:
            overlap = tokenizer.from_last_marker(texts[-1])
            texts.append(overlap)
            prompt = overlap + prompt
        texts.append(prompt)
        texts.append(prompt + turn.answer)
    return texts


def _build_sequences(tokenizer: Tokenizer, turns: list[Turn], encoded: Iterator[list[int]]) -> list[Tokens]:
    """Assembles one chat's sequences. `encoded` yields the ids of its `_texts_to_encode`."""
    sequences: list[Tokens] = []
    # The earlier turns as the tokenizer encodes their text, which is how the next prompt will have them.
    history_ids: list[int] = []
    sequence_matches_history = False
    for turn in turns:
        if turn.continues:
            overlap_ids = next(encoded)
            del history_ids[len(history_ids) - len(overlap_ids) :]
        else:
            overlap_ids = []
            history_ids = []
        prompt_ids = next(encoded)
        turn_ids = next(encoded)

        if turn.continues and sequence_matches_history and prompt_ids[: len(overlap_ids)] == overlap_ids:
            new_prompt_ids = prompt_ids[len(overlap_ids) :]
        else:
            sequences.append(Tokens([], bytearray()))
            new_prompt_ids = history_ids + prompt_ids
        sequence_matches_history = turn_ids[: len(prompt_ids)] == prompt_ids
        if sequence_matches_history:
            answer_ids = turn_ids[len(prompt_ids) :]
        else:
            answer_ids = _encode_answer_alone(tokenizer, prompt_ids, turn_ids, turn.answer)

        sequence = sequences[-1]
        sequence.ids += new_prompt_ids
        sequence.ids += answer_ids
        sequence.loss_mask += bytes(len(new_prompt_ids)) + b"\1" * len(answer_ids)
        sequence.loss_mask[0] = 0  # Nothing predicts the first token.
        sequence.images = turn.images
        if turn is not turns[-1]:
            history_ids += turn_ids
    return [sequence.with_images(sequence.images) for sequence in sequences]


def _encode_answer_alone(tokenizer: Tokenizer, prompt_ids: list[int], turn_ids: list[int], answer: str) -> list[int]:
    """Returns the answer's ids, where encoding it together with its prompt would merge a token across the two."""
    turn_text = tokenizer.decode(turn_ids)
    for prefix in ("", "\n", tokenizer.eos_text):  # A prefix keeps a tokenizer from adding its leading space.
        prefix_ids, prefixed_ids = tokenizer.encode_marked([prefix, prefix + answer])
        answer_ids = prefixed_ids[len(prefix_ids) :]
        if prefixed_ids[: len(prefix_ids)] == prefix_ids and tokenizer.decode(prompt_ids + answer_ids) == turn_text:
            return answer_ids
    return tokenizer.encode_marked([answer])[0]
