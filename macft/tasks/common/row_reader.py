"""The part of reading a data set that all tasks share: numbering rows, rendering chats, and noting what is lost."""

from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TypedDict, TypeVar

from macft.data.chat.conversations import Conversation
from macft.data.chat.images import render_turns_with_images
from macft.data.chat.rendering import render_turns
from macft.data.chat.template import ChatTemplate
from macft.data.chat.template_choice import TemplateChoice
from macft.data.chat.turns import ReasoningIsOff, Turn
from macft.data.documents import DocumentFiles
from macft.data.examples import Tokens
from macft.data.images.reader import ImageReader
from macft.data.reading.image_columns import (
    IMAGE_TAG,
    WITHOUT_IMAGES,
    checked_ahead,
    find_image_columns,
    with_image_columns,
)
from macft.data.reading.rows import BadRow, Row, RowError, SkipRow
from macft.data.reading.shapes import sample_of
from macft.data.reading.sources import read_rows
from macft.errors import MacftError, counted, listing
from macft.models.base import BaseModel
from macft.notices import notice, quiet
from macft.recipe import Data
from macft.tasks.common.document_examples import DocumentCuts

Parsed = TypeVar("Parsed")
SplitParts = list[object]
"""The files, or the tables in memory, that make up one split."""

CHARACTERS_PER_TOKEN = 4
"""A rough ratio, to give `RowReader.in_groups` the size of a row that is already tokenized."""

# Groups are small, so that their rows are freed before a full garbage collection has to scan them.
_CHARACTERS_PER_GROUP = 1 << 16
# Each row counts for this much beside its text, which bounds a group of very short rows.
_ROW_OVERHEAD_CHARACTERS = 100

# These bound the record of unused columns, and the notices.
_MAX_UNUSED_RECORDED = 1000
_MAX_UNUSED_SHOWN = 12
_MAX_SKIP_REASONS_SHOWN = 8
_MAX_LINES_SHOWN = 5


class OpenedRows(NamedTuple):
    """One split, ready to be read."""

    sample: list[Row]
    """Some of its rows, to recognise the columns by."""
    rows: Iterable[Row]
    """All its rows. They can be iterated once."""


@dataclass(frozen=True, slots=True)
class Skipped:
    """A row that gave no example."""

    file: str
    line: int
    reason: str


class _SkippedDocument(Skipped):
    """A file that gave no row. The summary of its folder has named it already."""


@dataclass(slots=True)
class Unused:
    """A column or key that rows hold and their examples do not, with where it first occurs and in how many rows."""

    what: str
    file: str
    line: int
    rows: int = 0


class RareLabel(TypedDict):
    """A label that occurs only once, and where."""

    label: str
    file: str
    line: int


class TemplateChanged(Exception):
    """A row needs another chat template or option, so the rows before it must be read again with that."""

    def __init__(self, choice: TemplateChoice) -> None:
        self.choice = choice


@dataclass
class RowReader:
    """Feeds one data set's rows to a task, and records everything that was skipped, cut or not used.

    Rows are numbered from 0 across all splits, and `place` leads from a number back to the file and line.
    """

    model: BaseModel
    settings: Data
    template: ChatTemplate | None = None
    """The chat template. Unless it is passed in, it is made from `choice` at the first chat."""
    choice: TemplateChoice | None = None
    max_length: int = field(init=False)
    """The most tokens in a sequence: `data.max_length`, within the model's context."""
    images: ImageReader = field(init=False)
    refuses_images_for: str | None = None
    """Names the task, if it renders chats and yet cannot train on their images."""
    head_labels: list[str] | None = None
    """The labels of the finished head that is to score the rows. `data.labels` then only names the data's numbers."""

    shapes: Counter[str] = field(default_factory=Counter)
    """How many rows had each layout, by its description, such as "chats in messages"."""
    skipped: list[Skipped] = field(default_factory=list)
    unused: dict[str, Unused] = field(default_factory=dict)
    rare_labels: list[RareLabel] = field(default_factory=list)
    cut: list[int] = field(default_factory=list)
    """The original length of each sequence that was truncated."""
    split_texts: int = 0
    """How many plain texts were split into several examples."""
    documents: DocumentCuts = field(default_factory=DocumentCuts)
    rows_per_part: list[int] = field(default_factory=list)
    """How many rows each file or table has, in the order in which they were opened."""

    _needed_lengths: list[int] = field(default_factory=list)
    """For each row that was skipped as too long, the limit at which it would fit."""
    _unused_in_row: set[str] = field(default_factory=set)
    _opened_splits: list[SplitParts] = field(default_factory=list)
    _first_rows_of_parts: set[int] = field(default_factory=set)
    _shapes_before_row: dict[int, Counter[str]] = field(default_factory=dict)
    """What `shapes` was as each file or table began."""
    _line_of_row: array = field(default_factory=lambda: array("q"))
    _file_names: list[str] = field(default_factory=list)
    _first_row_of_file: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.images = ImageReader(self.model, self.settings.image_size)
        context = self.model.spec.max_position_embeddings
        requested = self.settings.max_length
        if requested == "auto":
            self.max_length = context
        elif requested > context:
            notice(f"data.max_length is {requested:,}, but the model's context is {context:,} tokens. Using that.")
            self.max_length = context
        else:
            self.max_length = requested

    # Rows.

    @property
    def row_count(self) -> int:
        """How many rows have been read, which is the number that the next one gets."""
        return len(self._line_of_row)

    def rows(self, parts: SplitParts) -> OpenedRows:
        """Opens one split. A small one is read only once, since its sample is all of it."""
        sample, is_complete = sample_of(self._counted_rows(parts))
        if not sample:
            names = [part if isinstance(part, Path) else "The table" for part in parts]
            raise MacftError(f"{listing(names)} has no rows.")
        self._opened_splits.append(parts)
        rows = sample if is_complete else read_rows(parts, self.settings)
        image_columns = find_image_columns(sample, self.settings, self.images)
        if not image_columns:
            return OpenedRows(sample, rows)
        sample = list(with_image_columns(sample, image_columns, self.settings))
        return OpenedRows(sample, checked_ahead(with_image_columns(rows, image_columns, self.settings), self.images))

    def _counted_rows(self, parts: SplitParts) -> Iterator[Row]:
        row_number = sum(self.rows_per_part)
        for part in parts:
            self._first_rows_of_parts.add(row_number)
            self.rows_per_part.append(0)
            for row in read_rows([part], self.settings):
                self.rows_per_part[-1] += 1
                yield row
            row_number += self.rows_per_part[-1]
            if isinstance(part, DocumentFiles):
                self.skipped += [_SkippedDocument(file, 1, reason) for file, reason in part.skipped]

    def rows_again(self, numbers: Iterable[int]) -> dict[int, Row]:
        """Reads these rows from their source again, since only their tokens were kept."""
        wanted = set(numbers)
        all_rows = chain.from_iterable(read_rows(parts, self.settings) for parts in self._opened_splits)
        rows_up_to_last = islice(all_rows, max(wanted) + 1)
        with quiet(True):  # The first reading gave the notices.
            return {number: row for number, row in enumerate(rows_up_to_last) if number in wanted}

    def in_groups(
        self, rows: Iterable[Row], parse: Callable[[Row], tuple[Parsed, int]]
    ) -> Iterator[list[tuple[int, Parsed]]]:
        """Numbers and parses the rows, and yields (number, parsed row) in groups that can be tokenized at once.

        `parse` returns what it made of a row, and its size in characters. It may raise `SkipRow` to leave the row
        out, or `BadRow` to stop with an error that names the row.
        """
        group: list[tuple[int, Parsed]] = []
        group_size = 0
        for row in rows:
            number = self.row_count
            if number in self._first_rows_of_parts:
                self._shapes_before_row[number] = self.shapes.copy()
            self._line_of_row.append(row.line)
            if not self._file_names or self._file_names[-1] != row.file:
                self._file_names.append(row.file)
                self._first_row_of_file.append(number)

            self._unused_in_row.clear()
            try:
                parsed, size = parse(row)
            except SkipRow as reason:
                self.skip(number, str(reason))
                continue
            except BadRow as problem:
                raise RowError(f"{row.place}: {problem}.") from None
            if self._unused_in_row or len(row.used) < len(row.fields):
                self._record_unused(row)

            group.append((number, parsed))
            group_size += size + _ROW_OVERHEAD_CHARACTERS
            if group_size > _CHARACTERS_PER_GROUP:
                yield group
                group = []
                group_size = 0
        if group:
            yield group

    def place(self, row_number: int) -> tuple[str, int]:
        """Returns the file and the line that a row came from."""
        file_index = bisect_right(self._first_row_of_file, row_number) - 1
        return self._file_names[file_index], self._line_of_row[row_number]

    def shapes_of(self, *row_ranges: range) -> list[str]:
        """Returns the layouts that these rows had. Each range covers whole files or tables."""
        shapes: Counter[str] = Counter()
        for rows in filter(None, row_ranges):
            before = self._shapes_before_row.get(rows.start, self.shapes)
            shapes += self._shapes_before_row.get(rows.stop, self.shapes) - before
        return list(shapes)

    def skip(self, row_number: int, reason: str) -> None:
        """Records that a row gives no example. `reason` completes "Skipped 3 rows: ..."."""
        file, line = self.place(row_number)
        self.skipped.append(Skipped(file, line, reason))

    def _record_unused(self, row: Row) -> None:
        for column in filter(row.is_image_column, row.unused_columns()):
            problem = f"the column {column} holds images, and this task reads none"
            raise RowError(f"{row.place}: {problem}. {WITHOUT_IMAGES}.")
        unused_columns = {f"the column {column[:60]}" for column in row.unused_columns()}
        for what in sorted(self._unused_in_row | unused_columns):
            if what not in self.unused and len(self.unused) >= _MAX_UNUSED_RECORDED:
                what = "yet other columns and keys"
            if what not in self.unused:
                self.unused[what] = Unused(what, row.file, row.line)
            self.unused[what].rows += 1

    # Chats.

    def turns(self, chat: Conversation) -> list[Turn]:
        """Renders a chat with the template. It raises `TemplateChanged` if the chat needs another one."""
        if self.choice:
            self._choose_template(self.choice, chat)
        assert self.template
        try:
            if chat.has_images:
                self._check_takes_images()
                turns = render_turns_with_images(self.template, chat, self.max_length, self.images)
            else:
                if self.model.spec.vision:
                    self._notice_stray_image_tag(self.template, chat)
                turns = render_turns(self.template, chat, self.max_length)
        except ReasoningIsOff:
            choice_with_reasoning = self.choice.with_reasoning_on() if self.choice else None
            if choice_with_reasoning:
                raise TemplateChanged(choice_with_reasoning) from None
            raise
        self._unused_in_row |= chat.unused
        return turns

    def _check_takes_images(self) -> None:
        if self.settings.image_column == "none":
            raise SkipRow("a message has a part that is not text (image)")
        if self.refuses_images_for and not self.images.refusal:
            raise BadRow(f"it has an image, and {self.refuses_images_for} reads none. {WITHOUT_IMAGES}")

    def _notice_stray_image_tag(self, template: ChatTemplate, chat: Conversation) -> None:
        has_tag = any(message["role"] == "user" and IMAGE_TAG in message["content"] for message in chat.messages)
        if has_tag and self.settings.image_column == "auto":
            template.notice_once(
                "image tags",
                f"A prompt has {IMAGE_TAG}, and no column of images was found. If there is one, set data.image_column.",
            )

    def _choose_template(self, choice: TemplateChoice, chat: Conversation) -> None:
        """Sets `template`, making sure that it can write any tool calls and reasoning that this chat has."""
        # Most chats have only a role and a content in each message, and this test for that is quick.
        has_other_keys = max(map(len, chat.messages), default=0) > 2
        if chat.tools or has_other_keys:
            has_tools = choice.has_tools or _uses_tools(chat)
            has_reasoning = choice.has_reasoning or _has_reasoning_in_messages(chat)
            if has_tools != choice.has_tools or has_reasoning != choice.has_reasoning:
                new_choice = replace(choice, has_tools=has_tools, has_reasoning=has_reasoning)
                if self.template and new_choice.text != choice.text:
                    raise TemplateChanged(new_choice)
                self.choice = choice = new_choice
        if not self.template:
            self.template = choice.template

    # The length limit.

    def answer_starts_in_limit(self, sequence: Tokens) -> bool:
        """Tells whether a sequence still has a token to predict once it is truncated."""
        return 0 <= sequence.loss_mask.find(1) < self.max_length

    def truncate(self, sequence: Tokens) -> Tokens:
        """Cuts a sequence to `max_length`, and records it if that loses tokens."""
        if len(sequence.ids) <= self.max_length:
            return sequence
        self.cut.append(len(sequence.ids))
        return sequence.truncated(self.max_length)

    def skip_too_long(self, row_number: int, needed_length: int) -> None:
        """Records that a row's prompt fills the limit, and what limit the row would need."""
        self._needed_lengths.append(needed_length)
        self.skip(row_number, f"its answer starts past the limit of {self.max_length:,} tokens")

    # Telling the user.

    def no_usable_rows_error(self, split_name: str) -> MacftError:
        """Returns the error that explains why every row of a split was skipped."""
        if not self._needed_lengths:
            last = self.skipped[-1]
            return RowError(
                f"No {split_name} row is usable. For example, {last.file}, line {last.line}: {last.reason}."
            )
        shortest = min(self._needed_lengths)
        longest = max(self._needed_lengths)
        message = (
            f"No answer fits within {self.max_length:,} tokens: every prompt is longer. The shortest example "
            f"needs data.max_length={shortest}, and all would fit in {longest}."
        )
        if shortest > self.model.spec.max_position_embeddings:
            message += " That is past this model's context."
        if self.images.has_read_any:
            message += " A smaller data.image_size gives an image fewer tokens."
        return MacftError(message)

    def announce(self) -> None:
        """Tells the user what was left out or changed."""
        if self.choice and self.template:
            self.choice.announce()
        elif self.choice and self.choice.options:
            notice("data.template_options is not used, since no row is a chat.")
        self._announce_unused()
        self._announce_skipped()
        self._announce_truncated()
        if self.split_texts:
            notice(f"Split {counted(self.split_texts, 'long text')} into several examples. Nothing was dropped.")

    def _announce_unused(self) -> None:
        if not self.unused:
            return
        shown = "; ".join(islice(self.unused, _MAX_UNUSED_SHOWN))
        message = f"Not used: {shown}."
        if len(self.unused) > _MAX_UNUSED_SHOWN:
            message += " `macft data --json` lists more."
        notice(message)

    def _announce_skipped(self) -> None:
        rows_by_reason: dict[str, list[Skipped]] = {}
        for row in self.skipped:
            if not isinstance(row, _SkippedDocument):
                rows_by_reason.setdefault(row.reason, []).append(row)
        for reason, rows in islice(rows_by_reason.items(), _MAX_SKIP_REASONS_SHOWN):
            first_file = rows[0].file
            lines = [row.line for row in rows if row.file == first_file]
            place = f"{Path(first_file).name}, line {listing(lines, _MAX_LINES_SHOWN)}"
            notice(f"Skipped {counted(len(rows), 'row')}: {reason} ({place}).")
        if len(rows_by_reason) > _MAX_SKIP_REASONS_SHOWN:
            notice(f"Skipped {counted(len(self.skipped), 'row')} in all. `macft data --json` lists each.")

    def _announce_truncated(self) -> None:
        if not self.cut:
            return
        lost_tokens = [length - self.max_length for length in self.cut]
        mean_lost = sum(lost_tokens) / len(lost_tokens)
        notice(
            f"Cut {counted(len(self.cut), 'text')} to {self.max_length:,} tokens: by {mean_lost:,.0f} "
            f"tokens on average, and by {max(lost_tokens):,} at most."
        )


def _uses_tools(chat: Conversation) -> bool:
    if chat.tools:
        return True
    return any("tool_calls" in message or message["role"] == "tool" for message in chat.messages)


def _has_reasoning_in_messages(chat: Conversation) -> bool:
    """Reasoning that came from a column does not count, since a template need not have a place for that."""
    if chat.reasoning_column:
        return False
    return any("reasoning_content" in message for message in chat.messages)
