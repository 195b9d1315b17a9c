"""`Aligner`: gives each piece of each text the tag of the span that it lies in, and lays the texts out as examples."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from macft.data.examples import ExampleBuilder, Examples, sparse_labels
from macft.data.reading.span_offsets import without_overlaps
from macft.data.reading.tag_schemes import Span
from macft.data.reading.tagged_rows import TextWithSpans
from macft.errors import counted, listing
from macft.notices import notice
from macft.tasks.common.row_reader import RowReader
from macft.tasks.tagging.head_tags import HeadTags
from macft.tasks.tagging.tag_set import row_error
from macft.tasks.tagging.windows import windows
from macft.tasks.tagging.words import JoinedWords, Pieces, split_into_pieces, word_of_each_piece

# The values of `Examples.word_starts`.
WORD = 1
FIRST_WORD_OF_SPAN = 2
"""It parts two entities that touch, which the tags of an IO head cannot."""

_MAX_LINES_SHOWN = 5  # In one notice.
# The notices, each with a place for its count of spans.
_OVERLAPS = "Left out {} for overlapping a longer one"
_HAS_NO_TOKEN = "Left out {} to which the tokenizer gives no token of its own"
_OFFSETS_WIDENED = "Widened {} to whole words and tokens. If there are many, check the offsets"
_WORDS_WIDENED = "Widened {} to whole words and tokens. If there are many, a model with smaller tokens suits this data"


@dataclass
class Aligner:
    """Tags the pieces of texts, and notes each span that the tokens cannot mark as it is."""

    reader: RowReader
    """It has the tokenizer and the window's length, and records the rows that are skipped."""
    head: HeadTags
    head_types: dict[str, str]
    """The head's spelling of each type in the data."""
    _rows_by_problem: dict[str, list[int]] = field(default_factory=dict)
    """For each notice, the row's number of each span that it is about."""

    def examples(self, texts: dict[int, TextWithSpans]) -> Examples:
        """Returns an example for each window of these texts, which are keyed by their rows' numbers.

        The windows' loss positions are the texts' pieces, each once and in order. So the pieces' tags are gathered in
        one list, whatever window each falls in.
        """
        builder = ExampleBuilder()
        # These take a few bytes for each piece, where a list would take tens.
        piece_tags = array("i")
        piece_word_starts = bytearray()
        for number, text in texts.items():
            pieces = split_into_pieces(self.reader.model.tokenizer, text.text)
            if not pieces.starts:
                self.reader.skip(number, "the text has no tokens")
                continue
            tags, word_starts = self._tag_pieces(number, text, pieces)
            piece_tags.fromlist(tags)
            piece_word_starts += word_starts
            text_windows = list(windows(self.reader, pieces))
            if len(text_windows) > 1:
                self.reader.split_texts += 1
            for window in text_windows:
                builder.add(number, window)

        examples = self._with_tags(builder.build(), np.array(piece_tags), np.array(piece_word_starts))
        return self._without_loss_inside_untagged_words(examples)

    def announce(self) -> None:
        """Tells the user which spans were left out or changed."""
        for problem, numbers in self._rows_by_problem.items():
            # A row is named once, however many of its spans have the problem.
            places = list(map(self.reader.place, dict.fromkeys(numbers)))
            first_file, _ = places[0]
            lines = [line for file, line in places if file == first_file]
            summary = problem.format(counted(len(numbers), "span"))
            place = f"{Path(first_file).name}, line {listing(lines, _MAX_LINES_SHOWN)}"
            notice(f"{summary} ({place}).")

    def _with_tags(self, examples: Examples, piece_tags: np.ndarray, piece_word_starts: np.ndarray) -> Examples:
        """Puts each piece's values at its first token. Both arrays are (loss positions,)."""
        loss_positions = np.flatnonzero(examples.loss_mask)
        tags = np.zeros(len(examples.tokens), np.int32)
        tags[loss_positions] = piece_tags
        word_starts = np.zeros(len(examples.tokens), np.uint8)
        word_starts[loss_positions] = piece_word_starts

        # Which tags each example has lets the validation split give a share of each rare type.
        example_of_piece = examples_of_tokens(examples, loss_positions)
        cells = (np.ones(len(piece_tags)), (example_of_piece, piece_tags))
        shape = (len(examples), len(self.head.labels))
        labels = sparse_labels(cells, shape)
        return replace(examples, labels=labels, tags=tags, word_starts=word_starts)

    def _without_loss_inside_untagged_words(self, examples: Examples) -> Examples:
        """Drops the loss at an untagged word's later pieces, if the model cannot see that they are joined.

        To BERT's tokenizer, `@paris` is the same as `@ paris`. The data has said that the handle is no entity, and a
        loss on its second piece would teach that a name after such a sign never is one.
        """
        joined, apart = self.reader.model.tokenizer.encode(["a-b", "a - b"])
        if joined != apart or self.head.outside is None:
            return examples
        assert examples.tags is not None and examples.word_starts is not None
        is_inside_word = examples.word_starts == 0
        is_untagged = examples.tags == self.head.outside
        is_dropped = is_inside_word & is_untagged
        # A window may lie wholly within one long word, and every example needs a loss position.
        loss_positions = np.flatnonzero(examples.loss_mask)
        first_of_each_example = np.searchsorted(loss_positions, examples.offsets[:-1])
        is_dropped[loss_positions[first_of_each_example]] = False
        return replace(examples, loss_mask=examples.loss_mask & ~is_dropped)

    def _tag_pieces(self, number: int, text: TextWithSpans, pieces: Pieces) -> tuple[list[int], bytearray]:
        """Returns each piece's output, and its value in `Examples.word_starts`."""
        word_starts = _word_starts(word_of_each_piece(text.text, pieces))
        tags = [self.head.outside] * len(word_starts)
        for first, stop, label in self._spans_by_piece(number, text, pieces):
            if label not in self.head_types:
                problem = f"the label {label[:60]!r} is not one of {listing(self.head.types)}"
                raise row_error(self.reader, number, problem)
            tags[first:stop] = self.head.outputs(self.head_types[label], stop - first)
            word_starts[first] = FIRST_WORD_OF_SPAN

        # A head of plain tags has no output for a piece that lies in no span.
        outputs = [tag for tag in tags if tag is not None]
        if len(outputs) < len(tags):
            problem = f"a word has the tag O, which is not one of {listing(self.head.labels)}"
            raise row_error(self.reader, number, problem)
        return outputs, word_starts

    def _spans_by_piece(self, number: int, text: TextWithSpans, pieces: Pieces) -> Iterator[Span]:
        """Yields the text's spans in order, as ranges of the pieces that they touch. No two share a piece."""
        spans = without_overlaps(text.spans)
        self._note(number, _OVERLAPS, len(text.spans) - len(spans))
        # Words that came in a list have no offsets that could be wrong.
        widened = _OFFSETS_WIDENED
        if isinstance(text.text, JoinedWords):
            widened = _WORDS_WIDENED

        first_free_piece = 0
        for span in spans:
            # These are the first piece that ends after its start, and the first that starts at or after its end.
            first = max(first_free_piece, bisect_right(pieces.ends, span.start))
            stop = bisect_left(pieces.starts, span.end)
            if first >= stop:
                self._note(number, _HAS_NO_TOKEN)
                continue
            if pieces.starts[first] < span.start or pieces.ends[stop - 1] > span.end:
                self._note(number, widened)
            first_free_piece = stop
            yield Span(first, stop, span.label)

    def _note(self, number: int, problem: str, count: int = 1) -> None:
        """Records that this many of a row's spans have the problem."""
        if count:
            rows = self._rows_by_problem.setdefault(problem, [])
            rows += [number] * count


def examples_of_tokens(examples: Examples, positions: np.ndarray) -> np.ndarray:
    """Returns the index of the example that each of these positions in `Examples.tokens` lies in: (positions,)."""
    return np.searchsorted(examples.offsets, positions, side="right") - 1


def _word_starts(word_of_piece: list[int]) -> bytearray:
    """Marks each piece that is the first of its word.

    The metrics read only these pieces, so that they count the data's own words, as seqeval does.
    """
    word_starts = bytearray(len(word_of_piece))
    previous_word = None
    for piece, word in enumerate(word_of_piece):
        if word != previous_word:
            word_starts[piece] = WORD
        previous_word = word
    return word_starts
