"""Turns tagged rows into examples: chooses the head's labels, and gives each piece of each text its tag."""

from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from sys import intern

import numpy as np

from macft.data.examples import ExampleBuilder, Examples, sparse_labels
from macft.data.reading.by_file import ByFile
from macft.data.reading.labels import distinct_names, match_names
from macft.data.reading.rows import Row
from macft.data.reading.spans import without_overlaps
from macft.data.reading.tag_schemes import OUTSIDE, Span, Tag, are_plain, find_spans, parse_tags
from macft.data.reading.tagged_rows import TaggedWords, TextWithSpans, tagged_columns
from macft.errors import MacftError, counted, listing
from macft.notices import notice, say
from macft.tasks.common.labelled_texts import MAX_LABELS
from macft.tasks.common.row_reader import OpenedRows, RowReader
from macft.tasks.tagging.head_tags import HeadTags, bio_labels
from macft.tasks.tagging.windows import limit_window_length, windows
from macft.tasks.tagging.words import JoinedWords, Pieces, split_into_pieces, word_of_each_piece

# The values of `Examples.word_starts`.
WORD = 1
FIRST_WORD_OF_SPAN = 2

_MAX_LINES_SHOWN = 5

_TaggedRows = dict[int, TaggedWords | TextWithSpans]
"""The rows of one split, by number."""


def read_tagged_splits(
    reader: RowReader, sources: Sequence[OpenedRows], existing_labels: list[str] | None
) -> tuple[list[Examples], list[str]]:
    """Returns each split's examples, and the head's labels. `existing_labels` are kept if they fit the data."""
    limit_window_length(reader)
    splits = [_read_split(reader, source) for source in sources]
    if not splits[0]:
        raise reader.no_usable_rows_error("training")
    all_rows = {number: row for split in splits for number, row in split.items()}
    tags = _parse_data_tags(reader, all_rows)

    texts = {number: _with_spans(row, tags) for number, row in all_rows.items()}
    type_counts = Counter(span.label for text in texts.values() for span in text.spans)
    head = HeadTags(_head_labels(reader, type_counts, bool(tags) and are_plain(dict(tags)), existing_labels))
    head_types = {name: head.types[index] for name, index in match_names(list(type_counts), head.types).items()}

    aligner = _Aligner(reader, head, head_types)
    examples = [aligner.examples({number: texts[number] for number in split}) for split in splits]
    aligner.announce()
    return examples, head.labels


def _read_split(reader: RowReader, source: OpenedRows) -> _TaggedRows:
    columns_for = ByFile(source.sample, reader.settings, tagged_columns)

    def parse_row(row: Row) -> tuple[TaggedWords | TextWithSpans, int]:
        columns = columns_for(row)
        tagged = columns.read(row)
        reader.shapes[columns.description] += 1
        if isinstance(tagged, TaggedWords):  # The rows are all held until their tag set is known.
            tagged = TaggedWords(list(map(intern, tagged.words)), list(map(intern, tagged.tags)))
        return tagged, len(tagged[0])

    return {number: row for group in reader.in_groups(source.rows, parse_row) for number, row in group}


# The tag set.


def _parse_data_tags(reader: RowReader, rows: _TaggedRows) -> dict[str, Tag]:
    """Returns the meaning of each tag as the rows write it."""
    first_rows: dict[str, int] = {}
    for number, row in rows.items():
        if isinstance(row, TaggedWords):
            for name in row.tags:
                first_rows.setdefault(name, number)
    if len(first_rows) > MAX_LABELS:
        raise MacftError(
            f"There are {len(first_rows):,} different tags, over the limit of {MAX_LABELS:,}. Check data.label_column."
        )

    names = _names_of_numbers(reader, first_rows) or {name: name for name in first_rows}
    parsed = parse_tags(names.values())
    listed = reader.settings.labels
    if listed != "auto" and set(names.values()) <= set(listed):
        parsed = parse_tags(listed)  # A few rows may show too little of the scheme.

    tags = {}
    for written, name in names.items():
        tag = parsed[name]
        if tag is None:
            problem = f"the tag {name[:60]!r} has no prefix such as B- or I-, and the other tags have one"
            raise _row_error(reader, first_rows[written], problem)
        tags[written] = tag
    return tags


def _names_of_numbers(reader: RowReader, first_rows: dict[str, int]) -> dict[str, str]:
    """Returns the names of integer tags, which are indices into `data.labels`. It is empty for any other tags."""
    if not first_rows or not all(name.isdecimal() for name in first_rows):
        return {}
    listed = reader.settings.labels
    if listed == "auto":
        notice(
            "The tags are numbers with no names, so each word is measured alone, and no entity is joined. "
            "If they stand for names, list those in order, as in data.labels=O,B-PER,I-PER."
        )
        return {}
    if all(label.isdecimal() for label in listed):
        return {}
    for name, number in first_rows.items():
        if len(name) > len(str(MAX_LABELS)) or int(name) >= len(listed):
            raise _row_error(reader, number, f"there is no tag number {name[:20]} among the {len(listed)} labels")
    say(f"The tags' numbers are read as {listing(f'{index}={label}' for index, label in enumerate(listed))}.")
    return {name: listed[int(name)] for name in first_rows}


def _with_spans(row: TaggedWords | TextWithSpans, tags: dict[str, Tag]) -> TextWithSpans:
    if isinstance(row, TextWithSpans):
        return row
    row_tags = [tags[name] for name in row.tags]
    # A plain tag is for one word, so the words must stay apart in any script.
    is_plain = all(tag.prefix == "S" for tag in row_tags)
    text = JoinedWords.of(row.words, always_spaces=is_plain)
    places = text.word_spans
    spans = [Span(places[span.start][0], places[span.end - 1][1], span.label) for span in find_spans(row_tags)]
    return TextWithSpans(text, spans)


def _head_labels(
    reader: RowReader, type_counts: Counter[str], has_plain_tags: bool, existing_labels: list[str] | None
) -> list[str]:
    listed = reader.settings.labels
    if listed != "auto":
        if len(set(listed)) < len(listed):
            raise MacftError(f"data.labels has {Counter(listed).most_common(1)[0][0]} twice.")
        lists_entity_types = not has_plain_tags and HeadTags(listed).are_plain
        if lists_entity_types and match_names(list(type_counts), listed):
            return bio_labels(listed)
        return listed

    types = distinct_names(type_counts)
    if len(types) < 1 + has_plain_tags:
        raise MacftError(f"There is nothing to learn: every word has the tag {listing(types) or 'O'}.")
    if 2 * len(types) > MAX_LABELS:
        raise MacftError(f"There are {len(types):,} different labels, which is too many. Check data.label_column.")
    if existing_labels:
        existing = HeadTags(existing_labels)
        if existing.are_plain == has_plain_tags and set(types) <= set(existing.types):
            return existing_labels
    return types if has_plain_tags else bio_labels(types)


def _row_error(reader: RowReader, row_number: int, problem: str) -> MacftError:
    file, line = reader.place(row_number)
    return MacftError(f"{file}, line {line}: {problem}.")


# From spans to tokens.


@dataclass
class _Aligner:
    """Tags the pieces of texts, and notes each span that the tokens cannot mark as it is."""

    reader: RowReader
    head: HeadTags
    head_types: dict[str, str]
    """The head's spelling of each type in the data."""
    _rows_by_problem: dict[str, list[int]] = field(default_factory=dict)

    def examples(self, texts: dict[int, TextWithSpans]) -> Examples:
        builder = ExampleBuilder()
        piece_tags = array("i")
        piece_word_starts = bytearray()
        for number, (text, spans) in texts.items():
            pieces = split_into_pieces(self.reader.model.tokenizer, text)
            if not pieces.starts:
                self.reader.skip(number, "the text has no tokens")
                continue
            tags, word_starts = self._tag_pieces(number, text, spans, pieces)
            piece_tags.fromlist(tags)
            piece_word_starts += word_starts
            text_windows = list(windows(self.reader, pieces))
            self.reader.split_texts += len(text_windows) > 1
            for window in text_windows:
                builder.add(number, window)

        examples = builder.build()
        token_tags = np.zeros(len(examples.tokens), np.int32)
        token_tags[examples.loss_mask] = piece_tags
        token_word_starts = np.zeros(len(examples.tokens), np.uint8)
        token_word_starts[examples.loss_mask] = piece_word_starts
        # Which tags each example has lets the validation split give a share of each rare type.
        example_of_piece = np.searchsorted(examples.offsets, np.flatnonzero(examples.loss_mask), "right") - 1
        cells = (np.ones(len(piece_tags)), (example_of_piece, np.array(piece_tags)))
        labels = sparse_labels(cells, (len(examples), len(self.head.labels)))
        tagged = replace(examples, labels=labels, tags=token_tags, word_starts=token_word_starts)
        return self._without_loss_inside_untagged_words(tagged)

    def _without_loss_inside_untagged_words(self, examples: Examples) -> Examples:
        """Drops the loss at an untagged word's later pieces, if the model cannot see that they are joined.

        To BERT's tokenizer, `@paris` is the same as `@ paris`. The data has said that the handle is no entity, and a
        loss on its second piece would teach that a name after such a sign never is one.
        """
        joined, apart = self.reader.model.tokenizer.encode(["a-b", "a - b"])
        if joined != apart or self.head.outside is None:
            return examples
        assert examples.tags is not None and examples.word_starts is not None
        is_dropped = (examples.word_starts == 0) & (examples.tags == self.head.outside)
        # A window may lie wholly within one long word, and every example needs a loss position.
        loss_positions = np.flatnonzero(examples.loss_mask)
        is_dropped[loss_positions[np.searchsorted(loss_positions, examples.offsets[:-1])]] = False
        return replace(examples, loss_mask=examples.loss_mask & ~is_dropped)

    def announce(self) -> None:
        for problem, numbers in self._rows_by_problem.items():
            places = [self.reader.place(number) for number in dict.fromkeys(numbers)]
            first_file, _ = places[0]
            lines = listing([line for file, line in places if file == first_file], _MAX_LINES_SHOWN)
            notice(f"{problem.format(counted(len(numbers), 'span'))} ({Path(first_file).name}, line {lines}).")

    def _tag_pieces(self, number: int, text: str, spans: list[Span], pieces: Pieces) -> tuple[list[int], bytearray]:
        """Returns each piece's output, and its value in `Examples.word_starts`."""
        words = word_of_each_piece(text, pieces)
        word_starts = bytearray(WORD * (word != previous) for previous, word in zip([-1, *words], words))
        tags = [self.head.outside] * len(words)
        for first, stop, label in self._spans_by_piece(number, spans, pieces):
            if label not in self.head_types:
                problem = f"the label {label[:60]!r} is not one of {listing(self.head.types)}"
                raise _row_error(self.reader, number, problem)
            tags[first:stop] = self.head.outputs(self.head_types[label], stop - first)
            word_starts[first] = FIRST_WORD_OF_SPAN
        outputs = [tag for tag in tags if tag is not None]
        if len(outputs) < len(tags):
            problem = f"a word has the tag {OUTSIDE.prefix}, which is not one of {listing(self.head.labels)}"
            raise _row_error(self.reader, number, problem)
        return outputs, word_starts

    def _spans_by_piece(self, number: int, spans: list[Span], pieces: Pieces) -> Iterator[Span]:
        kept_spans = without_overlaps(spans)
        self._note(number, "Left out {} for overlapping a longer one", len(spans) - len(kept_spans))
        first_free_piece = 0
        for span in kept_spans:
            first = max(first_free_piece, bisect_right(pieces.ends, span.start))
            stop = bisect_left(pieces.starts, span.end)
            if first >= stop:
                self._note(number, "Left out {} to which the tokenizer gives no token")
                continue
            if pieces.starts[first] < span.start or pieces.ends[stop - 1] > span.end:
                self._note(number, "Widened {} to whole words and tokens. If there are many, check the offsets")
            first_free_piece = stop
            yield Span(first, stop, span.label)

    def _note(self, number: int, problem: str, count: int = 1) -> None:
        if count:
            self._rows_by_problem.setdefault(problem, []).extend([number] * count)
