"""Helpers for a micro-batch's loss positions.

A target is a token that the model is trained to predict. Its loss position is where that prediction is read, one token
earlier. A micro-batch's loss positions form one flat array, in the order of its examples and of each example's
sequences. A preference pair has two sequences, and any other example has one.
"""

from collections.abc import Sequence

import numpy as np

from macft.data.examples import Examples, Tokens


def completion_tokens(ids: list[int], prompt_length: int) -> Tokens:
    """Returns a sequence whose loss mask covers everything after the prompt."""
    loss_mask = bytearray(prompt_length) + b"\1" * (len(ids) - prompt_length)
    return Tokens(ids, loss_mask)


def sequence_spans(examples: Examples, indices: Sequence[int]) -> list[slice]:
    """Returns the slice of `examples.tokens` that each sequence of these examples takes up."""
    spans = []
    for index in indices:
        spans += examples.spans(index)
    return spans


def target_tokens(examples: Examples, indices: Sequence[int]) -> list[np.ndarray]:
    """Returns the tokens to predict, for each sequence of these examples."""
    return [examples.tokens[span][examples.loss_mask[span]] for span in sequence_spans(examples, indices)]


def target_counts(examples: Examples) -> np.ndarray:
    """Returns how many tokens each sequence has to predict: (sequences,)."""
    return np.add.reduceat(examples.loss_mask, examples.offsets[:-1], dtype=np.int64)


def sequence_masks(targets: Sequence[np.ndarray], padded_size: int) -> np.ndarray:
    """Returns (sequences, padded_size), with 1 at each sequence's loss positions. `targets` gives their counts."""
    lengths = [len(tokens) for tokens in targets]
    sequence_of_position = np.repeat(np.arange(len(targets)), lengths)
    positions = np.arange(len(sequence_of_position))
    masks = np.zeros((len(targets), padded_size), np.float32)
    masks[sequence_of_position, positions] = 1
    return masks


def sequence_log_probs(examples: Examples, indices: Sequence[int], log_probs: np.ndarray) -> np.ndarray:
    """Sums (loss positions,) log-probabilities over each sequence, giving (len(indices), sequences per example)."""
    lengths = [len(tokens) for tokens in target_tokens(examples, indices)]
    starts = np.cumsum([0, *lengths[:-1]])
    sums = np.add.reduceat(log_probs.astype(np.float64), starts)
    return sums.reshape(len(indices), -1)
