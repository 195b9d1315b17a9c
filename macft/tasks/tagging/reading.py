"""Turns tagged rows into examples. Whatever their form, the rows first become texts with spans."""

from collections import Counter
from collections.abc import Iterable, Sequence
from sys import intern

from macft.data.examples import Examples
from macft.data.reading.by_file import ByFile
from macft.data.reading.labels import match_names
from macft.data.reading.rows import Row
from macft.data.reading.span_offsets import cuts_a_word
from macft.data.reading.tag_schemes import OUTSIDE, Span, Tag, find_spans, parse_tags
from macft.data.reading.tagged_rows import TaggedWords, TextWithSpans, tagged_columns
from macft.tasks.common.row_reader import OpenedRows, RowReader
from macft.tasks.tagging.alignment import Aligner
from macft.tasks.tagging.head_tags import HeadTags
from macft.tasks.tagging.tag_set import DataTags, head_labels, parse_data_tags, row_error
from macft.tasks.tagging.windows import limit_window_length
from macft.tasks.tagging.words import JoinedWords

# Of offsets that count words, about half begin inside a word by chance. Real spans seldom do.
_MAX_SHARE_INSIDE_WORDS = 1 / 3
_MIN_INSIDE_WORDS_TO_REFUSE = 10

_TaggedRow = TaggedWords | TextWithSpans
"""The files of one data set may have different forms."""


def read_tagged_splits(
    reader: RowReader, sources: Sequence[OpenedRows], existing_labels: list[str] | None
) -> tuple[list[Examples], list[str]]:
    """Returns each split's examples, and the head's labels. `existing_labels` are kept if they fit the data.

    All splits are read before any is tokenized, since only the whole tag set shows its scheme and the head's labels.
    """
    limit_window_length(reader)
    splits = [_read_split(reader, source) for source in sources]
    if not splits[0]:
        raise reader.no_usable_rows_error("training")
    rows_of_words, rows_with_spans = _by_form(splits)

    _refuse_shifted_offsets(reader, rows_with_spans)
    texts = _with_whole_entities(rows_with_spans)
    tags = parse_data_tags(reader, rows_of_words)
    for number, row in rows_of_words.items():
        texts[number] = _with_spans(row, tags)

    type_counts = _count_types(texts.values())
    head = HeadTags(head_labels(reader, type_counts, tags.are_plain, existing_labels))
    # The head may spell a type in another letter case.
    matches = match_names(list(type_counts), head.types)
    head_types = {name: head.types[index] for name, index in matches.items()}

    aligner = Aligner(reader, head, head_types)
    examples = []
    for split in splits:
        split_texts = {number: texts[number] for number in split}
        examples.append(aligner.examples(split_texts))
    aligner.announce()
    return examples, head.labels


def _read_split(reader: RowReader, source: OpenedRows) -> dict[int, _TaggedRow]:
    """Returns a split's usable rows, by number."""
    columns_for = ByFile(source.sample, reader.settings, tagged_columns)

    def parse_row(row: Row) -> tuple[_TaggedRow, int]:
        """Returns what a row holds, and its size."""
        columns = columns_for(row)
        tagged = columns.read(row)
        reader.shapes[columns.description] += 1
        if isinstance(tagged, TextWithSpans):
            return tagged, len(tagged.text)
        # The rows are all held until their tag set is known, so each distinct word is kept once.
        words = list(map(intern, tagged.words))
        tags = list(map(intern, tagged.tags))
        return TaggedWords(words, tags), len(words)

    rows: dict[int, _TaggedRow] = {}
    for group in reader.in_groups(source.rows, parse_row):
        rows.update(group)
    return rows


def _by_form(splits: list[dict[int, _TaggedRow]]) -> tuple[dict[int, TaggedWords], dict[int, TextWithSpans]]:
    """Parts the rows of all splits into those with a tag for each word, and those with spans."""
    rows_of_words = {}
    rows_with_spans = {}
    for split in splits:
        for number, row in split.items():
            if isinstance(row, TaggedWords):
                rows_of_words[number] = row
            else:
                rows_with_spans[number] = row
    return rows_of_words, rows_with_spans


def _count_types(texts: Iterable[TextWithSpans]) -> Counter[str]:
    """Counts the spans that have each label."""
    return Counter(span.label for text in texts for span in text.spans)


# Rows with a tag for each word.


def _with_spans(row: TaggedWords, tags: DataTags) -> TextWithSpans:
    """Joins the words. A plain tag is for one word, so with those the words stay apart in any script."""
    text = JoinedWords.of(row.words, always_spaces=tags.are_plain)
    row_tags = [tags.by_spelling[name] for name in row.tags]
    return TextWithSpans(text, _in_characters(row_tags, text.word_spans))


def _in_characters(tags: list[Tag], places: list[tuple[int, int]]) -> list[Span]:
    """Returns the entities that the tags mark, given the start and the end of each tag's word."""
    spans = []
    for span in find_spans(tags):
        start, _ = places[span.start]
        _, end = places[span.end - 1]
        spans.append(Span(start, end, span.label))
    return spans


# Rows with spans.


def _refuse_shifted_offsets(reader: RowReader, rows: dict[int, TextWithSpans]) -> None:
    """Refuses spans that do not count the text's characters from 0. Widened, they would mark other words."""
    inside_words = []
    span_count = 0
    for number, (text, spans) in rows.items():
        span_count += len(spans)
        # Only the starts count. An end that is short by one is widened to the right word.
        for span in spans:
            if cuts_a_word(text, span.start):
                inside_words.append((number, span))
    count = len(inside_words)
    if count < _MIN_INSIDE_WORDS_TO_REFUSE or count <= _MAX_SHARE_INSIDE_WORDS * span_count:
        return
    number, span = inside_words[0]
    covered = rows[number].text[span.start : span.end]
    raise row_error(
        reader,
        number,
        f"the span {covered[:40]!r} begins inside a word, as {count:,} of the {span_count:,} spans do. Offsets count "
        "characters from 0. If these count words, give each word a tag such as B-PER",
    )


def _with_whole_entities(rows: dict[int, TextWithSpans]) -> dict[int, TextWithSpans]:
    """Reads spans that were labelled as words are: one with O is no entity, and B-PER and I-PER are parts of one."""
    tags = _bio_tags(set(_count_types(rows.values())))
    texts = {}
    for number, (text, spans) in rows.items():
        entities = [span for span in spans if span.label != "O"]
        if tags:
            entities = _joined_spans(text, entities, tags)
        texts[number] = TextWithSpans(text, entities)
    return texts


def _bio_tags(labels: set[str]) -> dict[str, Tag]:
    """Returns what the spans' labels mean, if they are BIO tags. A type may itself be called B-cell or I-9."""
    tags = {}
    for label, tag in parse_tags(labels).items():
        if tag is None:
            return {}
        tags[label] = tag
    # Only a type that has both prefixes shows them to be prefixes.
    for tag in tags.values():
        if tag.prefix == "B" and Tag("I", tag.type) in tags.values():
            return tags
    return {}


def _joined_spans(text: str, spans: list[Span], tags: dict[str, Tag]) -> list[Span]:
    """Joins the spans of each entity's words.

    Any other word between two spans counts as having the tag O, so that an I- after it begins a new entity.
    """
    word_tags = []
    places = []
    previous_end = 0
    for span in spans:
        if text[previous_end : span.start].strip():
            word_tags.append(OUTSIDE)
            places.append((previous_end, span.start))
        word_tags.append(tags[span.label])
        places.append((span.start, span.end))
        previous_end = span.end
    return _in_characters(word_tags, places)
