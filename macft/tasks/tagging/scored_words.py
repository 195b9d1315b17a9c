"""`ScoredWords`: the words of tagged examples, with the entities that they have and that a model finds in them."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from macft.data.examples import Examples
from macft.data.reading.tag_schemes import OUTSIDE, Span, Tag, find_spans
from macft.tasks.metrics.entities import EntityMatch
from macft.tasks.tagging.head_tags import HeadTags
from macft.tasks.tagging.reading import FIRST_WORD_OF_SPAN


class ScoredWords:
    """A word's tag is that of its first token. Words are numbered across all examples, in their order."""

    def __init__(self, examples: Examples, head: HeadTags, predicted: np.ndarray) -> None:
        """predicted: (loss positions,), the head's likeliest output at each."""
        assert examples.tags is not None
        assert examples.word_starts is not None
        self._examples = examples
        self._head = head
        self._first_tokens = np.flatnonzero(examples.word_starts)
        self._begins_span = examples.word_starts[self._first_tokens] == FIRST_WORD_OF_SPAN
        self.true_outputs: np.ndarray = examples.tags[self._first_tokens]
        self.predicted_outputs = predicted[examples.word_starts[examples.loss_mask] > 0].astype(int)
        self.example_of_word = np.searchsorted(examples.offsets, self._first_tokens, "right") - 1

    @cached_property
    def texts(self) -> list[slice]:
        """The words of each text, whose windows lie one after another."""
        row_of_word = self._examples.rows[self.example_of_word]
        starts = np.flatnonzero(np.diff(row_of_word, prepend=-1)).tolist()
        return [slice(start, stop) for start, stop in pairwise([*starts, len(row_of_word)])]

    @cached_property
    def entities(self) -> EntityMatch:
        tags = self._head.tags
        # The true entities do not depend on the head's scheme, which may be unable to part two that touch.
        true_tags = []
        for output, begins_span in zip(self.true_outputs.tolist(), self._begins_span.tolist()):
            tag = tags[output]
            true_tags.append(tag if tag == OUTSIDE else Tag("B" if begins_span else "I", tag.type))
        predicted_tags = [tags[output] for output in self.predicted_outputs.tolist()]
        return EntityMatch(list(self._spans(true_tags)), list(self._spans(predicted_tags)))

    def counts_by_example(self) -> np.ndarray:
        return self.entities.counts_by_example(self.example_of_word, len(self._examples))

    def in_tokens(self, span: Span) -> Span:
        """Returns where an entity lies among the tokens of the example that it begins in."""
        example = self.example_of_word[span.start]
        example_start, end = self._examples.offsets[example : example + 2]
        if span.end < len(self._first_tokens):
            end = min(end, self._first_tokens[span.end])
        return Span(int(self._first_tokens[span.start] - example_start), int(end - example_start), span.label)

    def _spans(self, tags: Sequence[Tag]) -> Iterator[Span]:
        for words in self.texts:
            for span in find_spans(tags[words]):
                yield Span(words.start + span.start, words.start + span.end, span.label)
