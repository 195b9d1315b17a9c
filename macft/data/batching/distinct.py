"""Finds the examples that have the same input, so that a step or an evaluation computes each input once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from macft.data.examples import Examples, token_hash


class DistinctExamples(NamedTuple):
    """Some examples without their repeats."""

    indices: list[int]
    """The first example with each input."""
    places: np.ndarray
    """For each of the examples that were asked about, where its input is in `indices`."""


def distinct_examples(examples: Examples, indices: Sequence[int]) -> DistinctExamples:
    """Tells examples of one sequence apart by their tokens and their loss masks."""
    place_of_input: dict[tuple[int, int], int] = {}
    distinct: list[int] = []
    places = []
    for index in indices:
        (span,) = examples.spans(index)
        key = (token_hash(examples.keys[span]), token_hash(examples.loss_mask[span]))
        if key not in place_of_input:
            place_of_input[key] = len(distinct)
            distinct.append(index)
        places.append(place_of_input[key])
    return DistinctExamples(distinct, np.array(places, np.int64))
