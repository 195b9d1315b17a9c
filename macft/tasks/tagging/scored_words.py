"""`ScoredWords`: the words of tagged examples, with the entities that they have and that a model finds in them."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from macft.data.examples import Examples
from macft.data.reading.tag_schemes import OUTSIDE, Span, Tag, find_spans
from macft.tasks.metrics.entities import EntityMatch
from macft.tasks.tagging.alignment import FIRST_WORD_OF_SPAN, examples_of_tokens
from macft.tasks.tagging.head_tags import HeadTags


class WrongEntities(NamedTuple):
    """An example's mistakes, by their places among its tokens. An entity with a wrong type or edge is in both lists."""

    missed: list[Span]
    """The true entities that the model does not find."""
    spurious: list[Span]
    """Those that it finds, and that are not true."""


class ScoredWords:
    """A word's tag is that of its first token. Words are numbered across all examples, in their order."""

    def __init__(self, examples: Examples, head: HeadTags, predicted: np.ndarray) -> None:
        """predicted: (loss positions,), the head's likeliest output at each."""
        assert examples.tags is not None
        assert examples.word_starts is not None
        self._examples = examples
        self._head = head
        self._first_tokens = np.flatnonzero(examples.word_starts)
        """(words,): where each begins in `Examples.tokens`."""
        self._begins_span = examples.word_starts[self._first_tokens] == FIRST_WORD_OF_SPAN
        """bool (words,)"""

        # A word's later pieces may have a loss too, but no say in its tag.
        starts_word = examples.word_starts[examples.loss_mask] > 0
        self.predicted_outputs = predicted[starts_word].astype(int)
        """(words,)"""
        self.true_outputs: np.ndarray = examples.tags[self._first_tokens]
        """(words,)"""
        self.example_of_word = examples_of_tokens(examples, self._first_tokens)
        """(words,): the window that tags each."""

    @cached_property
    def texts(self) -> list[slice]:
        """The words of each text, whose windows lie one after another."""
        row_of_word = self._examples.rows[self.example_of_word]
        # A text begins wherever the row's number changes.
        starts = np.flatnonzero(np.diff(row_of_word, prepend=-1))
        edges = [*starts.tolist(), len(row_of_word)]
        return [slice(start, stop) for start, stop in pairwise(edges)]

    @cached_property
    def entities(self) -> EntityMatch:
        """The entities that the texts have, and those that the model finds."""
        true_outputs = self.true_outputs.tolist()
        begins_span = self._begins_span.tolist()
        true_tags = list(map(self._true_tag, true_outputs, begins_span))
        predicted_tags = [self._head.tags[output] for output in self.predicted_outputs.tolist()]
        return EntityMatch(self._spans(true_tags), self._spans(predicted_tags))

    def counts_by_example(self) -> np.ndarray:
        """Counts the found, true and predicted entities that begin in each example: (examples, 3)."""
        return self.entities.counts_by_example(self.example_of_word, len(self._examples))

    def windows_of(self, text: slice) -> slice:
        """Returns the examples that tag the words of one of the `texts`."""
        first = self.example_of_word[text.start]
        last = self.example_of_word[text.stop - 1]
        return slice(first, last + 1)

    def wrong_entities(self) -> dict[int, WrongEntities]:
        """Returns the mistakes of each example that has any, by its index."""
        true = set(self.entities.true)
        predicted = set(self.entities.predicted)
        mistakes: dict[int, WrongEntities] = {}
        for span in sorted(true ^ predicted):
            example = int(self.example_of_word[span.start])
            missed, spurious = mistakes.setdefault(example, WrongEntities([], []))
            if span in true:
                missed.append(self._in_tokens(span, example))
            else:
                spurious.append(self._in_tokens(span, example))
        return mistakes

    def _in_tokens(self, span: Span, example: int) -> Span:
        """Returns where an entity lies among the tokens of the example that it begins in."""
        example_start, end = self._examples.offsets[example : example + 2]
        start = self._first_tokens[span.start]
        # It reaches to the next word's first token, unless that is in another example.
        if span.end < len(self._first_tokens):
            end = min(end, self._first_tokens[span.end])
        return Span(int(start - example_start), int(end - example_start), span.label)

    def _true_tag(self, output: int, begins_span: bool) -> Tag:
        """The true entities do not depend on the head's scheme, which may be unable to part two that touch."""
        tag = self._head.tags[output]
        if tag == OUTSIDE:
            return tag
        if begins_span:
            return Tag("B", tag.type)
        return Tag("I", tag.type)

    def _spans(self, tags: Sequence[Tag]) -> list[Span]:
        """Returns the entities that all the words' tags mark. None reaches from one text into the next."""
        spans = []
        for text in self.texts:
            for start, end, label in find_spans(tags[text]):
                spans.append(Span(text.start + start, text.start + end, label))
        return spans
