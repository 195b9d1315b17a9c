"""Works out what the data's tags mean, and chooses the head's labels for them."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from macft.data.reading.labels import distinct_names, match_names
from macft.data.reading.tag_schemes import Tag, are_plain, parse_tags
from macft.data.reading.tagged_rows import TaggedWords
from macft.errors import MacftError, listing
from macft.notices import notice, say
from macft.tasks.common.labelled_texts import MAX_LABELS
from macft.tasks.common.row_reader import RowReader
from macft.tasks.tagging.head_tags import HeadTags, bio_labels

# No part of speech is this common, and the words outside entities mostly are.
_MAX_SHARE_OF_A_PLAIN_TAG = 0.5


class DataTags(NamedTuple):
    """What the tags of a data set mean."""

    by_spelling: dict[str, Tag]
    """Each tag under the name or the number that the rows write for it."""
    are_plain: bool
    """Whether each is for a single word, as a part of speech is. That is not so of data that has only spans."""


def parse_data_tags(reader: RowReader, rows: Mapping[int, TaggedWords]) -> DataTags:
    """Reads the tags of all these rows as one set. `rows` are keyed by their numbers."""
    if not rows:
        return DataTags({}, are_plain=False)
    uses: Counter[str] = Counter()
    for row in rows.values():
        uses.update(row.tags)
    if len(uses) > MAX_LABELS:
        raise MacftError(
            f"There are {len(uses):,} different tags, over the limit of {MAX_LABELS:,}. Check data.label_column."
        )

    # A tag is its own name, unless it is a number that stands for one.
    names = {written: written for written in uses}
    names |= _names_of_numbers(reader, rows, list(uses))
    parsed = _parse_with_listed_labels(reader, set(names.values()))
    tags = {}
    for written, name in names.items():
        tag = parsed[name]
        if tag is None:
            problem = f"the tag {name[:60]!r} has no prefix such as B- or I-, and the other tags have one"
            raise row_error(reader, _first_row_with(written, rows), problem)
        tags[written] = tag
    _notice_doubtful_scheme(tags, uses)
    return DataTags(tags, are_plain(parsed))


def head_labels(
    reader: RowReader, type_counts: Counter[str], has_plain_tags: bool, existing_labels: list[str] | None
) -> list[str]:
    """Returns the labels of the head for data with these types. `existing_labels` are kept if they fit the data."""
    if reader.head_labels:
        return reader.head_labels
    listed = reader.settings.labels
    if listed != "auto":
        return _listed_head_labels(listed, list(type_counts), has_plain_tags)

    types = distinct_names(type_counts)
    # Entities are told from O, and plain tags from each other.
    if not types or (has_plain_tags and len(types) == 1):
        raise MacftError(f"There is nothing to learn: every word has the tag {listing(types) or 'O'}.")
    if 2 * len(types) > MAX_LABELS:
        raise MacftError(f"There are {len(types):,} different labels, which is too many. Check data.label_column.")
    if existing_labels:
        existing = HeadTags(existing_labels)
        if existing.are_plain == has_plain_tags and set(types) <= set(existing.types):
            return existing_labels
    if has_plain_tags:
        return types
    return bio_labels(types)


def row_error(reader: RowReader, row_number: int, problem: str) -> MacftError:
    """Returns an error that names the row's file and line."""
    file, line = reader.place(row_number)
    return MacftError(f"{file}, line {line}: {problem}.")


def _listed_head_labels(listed: list[str], types: list[str], has_plain_tags: bool) -> list[str]:
    """`data.labels` may list the head's own labels, or only the types of the entities."""
    commonest, count = Counter(listed).most_common(1)[0]
    if count > 1:
        raise MacftError(f"data.labels has {commonest} twice.")
    lists_entity_types = not has_plain_tags and HeadTags(listed).are_plain
    if lists_entity_types and match_names(types, listed):
        return bio_labels(listed)
    return listed


def _parse_with_listed_labels(reader: RowReader, names: set[str]) -> dict[str, Tag | None]:
    """Parses the tags as a part of `data.labels`, if they are. A few rows may show too little of the scheme."""
    listed = reader.settings.labels
    if listed != "auto" and names.issubset(listed):
        return parse_tags(listed)
    return parse_tags(names)


def _names_of_numbers(reader: RowReader, rows: Mapping[int, TaggedWords], tags: list[str]) -> dict[str, str]:
    """Returns the names of the integer tags, which are indices into `data.labels`. Other files may have the names."""
    numbers = list(filter(str.isdecimal, tags))
    are_all_numbers = len(numbers) == len(tags)
    # Beside names, a lone 0 is a spelling of O.
    if not numbers or (numbers == ["0"] and not are_all_numbers):
        return {}
    listed = reader.settings.labels
    if listed == "auto":
        if are_all_numbers:
            notice(
                "The tags are numbers with no names, so each word is measured alone, and no entity is joined. "
                "If they stand for names, list those in order, as in data.labels=O,B-PER,I-PER."
            )
        return {}
    # Labels that are numbers themselves are the tags' names, as in a run on integers that had no others.
    if any(map(str.isdecimal, listed)):
        return {}

    for number in numbers:
        # Python refuses to convert a very long number.
        if len(number) > len(str(MAX_LABELS)) or int(number) >= len(listed):
            problem = f"there is no tag number {number[:20]} among the {len(listed)} labels"
            raise row_error(reader, _first_row_with(number, rows), problem)
    _announce_numbering(listed, is_from_head=listed == reader.head_labels)
    return {number: listed[int(number)] for number in numbers}


def _announce_numbering(labels: list[str], *, is_from_head: bool) -> None:
    """A head's order is only a guess at the data's. A new head sorts its types, which few data sets do."""
    numbering = listing(f"{index}={label}" for index, label in enumerate(labels))
    if not is_from_head:
        say(f"The tags' numbers are read as {numbering}.")
        return
    notice(
        f"The tags are numbers, and are read in the model's order: {numbering}. If this data has another order, the "
        "results are wrong. List its names then, as in data.labels=O,B-PER,I-PER."
    )


def _notice_doubtful_scheme(tags: dict[str, Tag], uses: Counter[str]) -> None:
    """Among tags with no prefix, the name O alone decides between entities and plain tags. It may mislead."""
    if all(map(str.isdecimal, tags)):
        return
    commonest, count = uses.most_common(1)[0]
    if are_plain(tags) and count > _MAX_SHARE_OF_A_PLAIN_TAG * uses.total():
        notice(
            f"Most words have the tag {commonest[:60]}. There is no tag O, so each word is measured alone, and f1 is "
            "the accuracy. If that tag marks the words that are in no entity, rename it to O."
        )
    # In the IO scheme, O is expected to be the commonest.
    if tags[commonest] == Tag("I", commonest):
        notice(
            "The tag O is taken to mark the words that are in no entity, and each run of another tag is one entity. "
            "If O is a tag like the others, as in some sets of parts of speech, rename it."
        )


def _first_row_with(tag: str, rows: Mapping[int, TaggedWords]) -> int:
    """Returns the number of the first row that has this tag, for a message."""
    return next(number for number, row in rows.items() if tag in row.tags)
