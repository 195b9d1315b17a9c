"""Finds the word of each text whose tag is most likely wrong, for `macft audit`."""

import numpy as np

from macft.data.examples import Examples
from macft.tasks.audit.noise import find_doubts
from macft.tasks.audit.targets import Classes
from macft.tasks.tagging.alignment import examples_of_tokens
from macft.tasks.task import Suspect


def most_doubtful_words(
    labels: list[str], examples: Examples, outputs: np.ndarray, features: np.ndarray
) -> list[Suspect]:
    """Returns a suspect for each text.

    `outputs` are the tuned model's logits, (loss positions, labels). `features` are what the probe is fitted to,
    (loss positions, features), and must not depend on the tags.
    """
    assert examples.tags is not None
    assert examples.word_starts is not None
    # Each word is judged as a classifier's row is, by its first token.
    starts_word = examples.word_starts[examples.loss_mask] > 0
    positions = np.flatnonzero(examples.loss_mask)[starts_word]
    tags = examples.tags[positions]
    example_of_word = examples_of_tokens(examples, positions)

    # The words of a text are held out together, so that none gives another's tag away.
    units = examples.independent_units[example_of_word]
    has_tag = tags[:, None] == np.arange(len(labels))
    targets = Classes(has_tag)
    doubts = find_doubts(targets, outputs[starts_word], [features[starts_word]], units)
    suggestions = targets.likeliest_other(doubts.scores)
    confidences = doubts.chance_any_wrong

    # A word's tokens reach to the next word's first.
    ends = np.append(positions[1:], len(examples.tokens))
    suspects = []
    for word in _highest_of_each_row(confidences, examples.rows[example_of_word]):
        example = int(example_of_word[word])
        # A suspect's tokens are counted from the start of its example.
        example_start = examples.offsets[example]
        tokens = slice(positions[word] - example_start, ends[word] - example_start)
        label = labels[tags[word]]
        suggested = labels[suggestions[word]]
        suspects.append(Suspect(example, label, suggested, float(confidences[word]), tokens))
    return suspects


def _highest_of_each_row(confidences: np.ndarray, row_of_word: np.ndarray) -> list[int]:
    """Returns the index of the word with the highest confidence in each row. Both arrays are (words,)."""
    highest_first = np.argsort(-confidences, kind="stable")
    # `unique` gives each row's first occurrence, which in this order is its highest.
    _, first_of_row = np.unique(row_of_word[highest_first], return_index=True)
    return highest_first[first_of_row].tolist()
