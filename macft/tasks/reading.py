"""The state of reading one data set: its settings, and a count of everything that was skipped or cut."""

from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from macft.data.chat.chat_template import ChatTemplate
from macft.data.chat.chat_turns import render_turns
from macft.data.chat.conversations import Conversation
from macft.data.chat.template_choice import TemplateChoice
from macft.data.chat.turns import ReasoningIsOff, Turn
from macft.data.examples import Tokens
from macft.data.reading.rows import BadRow, Row, RowError, SkipRow
from macft.data.reading.shapes import sample_of
from macft.data.reading.sources import read_rows
from macft.errors import MacftError, listing
from macft.models.base import BaseModel
from macft.notices import notice, quiet
from macft.recipe import Data

Item = TypeVar("Item")
_CHARACTERS_AT_ONCE = 1 << 16  # In small groups, rows are freed before Python's full collections meet them.
_MOST_UNUSED = 1000


@dataclass(frozen=True, slots=True)
class Skipped:
    file: str
    line: int
    reason: str


@dataclass(slots=True)
class Unused:
    """Something that rows hold and their examples do not, and where it first occurs."""

    what: str
    file: str
    line: int
    rows: int = 0


class Reread(Exception):
    """A row needs another template or option, which the rows before it must then have too."""

    def __init__(self, choice: TemplateChoice) -> None:
        self.choice = choice


@dataclass
class Reading:
    model: BaseModel
    settings: Data
    template: ChatTemplate | None = None
    """Given, or else made from `choice` once a row is a chat."""
    choice: TemplateChoice | None = None
    unused: dict[str, Unused] = field(default_factory=dict)
    rare_labels: list[dict[str, Any]] = field(default_factory=list)
    shapes: Counter[str] = field(default_factory=Counter)
    skipped: list[Skipped] = field(default_factory=list)
    cut: list[int] = field(default_factory=list)
    """The whole length of each sequence that was cut."""
    split_texts: int = 0
    needed_lengths: list[int] = field(default_factory=list)
    """For each row that was skipped as too long, the length at which it would fit."""
    _unused_in_row: set[str] = field(default_factory=set)
    _sources: list[list[Any]] = field(default_factory=list)
    _lines: array = field(default_factory=lambda: array("q"))
    _files: list[tuple[int, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        context, asked = self.model.architecture.context, self.settings.max_length
        self.max_length = context if asked == "auto" else min(asked, context)
        if asked != "auto" and asked > context:
            notice(f"data.max_length is {asked:,}, but the model's context is {context:,} tokens. Using that.")

    def turns(self, chat: Conversation) -> list[Turn]:
        if self.choice:
            self._suit(self.choice, chat)
        assert self.template
        try:
            turns = render_turns(self.template, chat, self.max_length)
        except ReasoningIsOff:
            if self.choice and (better := self.choice.with_reasoning_on()):
                raise Reread(better) from None
            raise
        self._unused_in_row |= chat.unused
        return turns

    def rows(self, parts: list[Any]) -> tuple[list[Row], Iterable[Row]]:
        """Some rows, to recognise the data by, and then all of them."""
        sample, is_all = sample_of(read_rows(parts, self.settings))
        if not sample:
            raise MacftError(
                f"{listing(part if isinstance(part, Path) else 'The table' for part in parts)} has no rows."
            )
        self._sources.append(parts)
        return sample, sample if is_all else read_rows(parts, self.settings)

    def rows_again(self, numbers: Iterable[int]) -> dict[int, Row]:
        """Only their tokens were kept."""
        wanted, rows = set(numbers), (row for parts in self._sources for row in read_rows(parts, self.settings))
        with quiet(True):
            return {number: row for number, row in enumerate(islice(rows, max(wanted) + 1)) if number in wanted}

    def in_groups(
        self, rows: Iterable[Row], read: Callable[[Row], tuple[Item, int]]
    ) -> Iterator[list[tuple[int, Item]]]:
        """Numbers and reads the rows, in groups to tokenize at once. `read` gives an item and its size."""
        group: list[tuple[int, Item]] = []
        held = 0
        for row in rows:
            number = len(self._lines)
            self._lines.append(row.line)
            if not self._files or self._files[-1][1] != row.file:
                self._files.append((number, row.file))
            self._unused_in_row.clear()
            try:
                item, size = read(row)
            except SkipRow as reason:
                self.skip(number, str(reason))
                continue
            except BadRow as problem:
                raise RowError(f"{row.place}: {problem}.") from None
            if self._unused_in_row or len(row.used) < len(row.fields):
                self._count_unused(row)
            group.append((number, item))
            if (held := held + size + 100) > _CHARACTERS_AT_ONCE:
                yield group
                group, held = [], 0
        if group:
            yield group

    def place(self, row: int) -> tuple[str, int]:
        return self._files[bisect_right(self._files, row, key=lambda entry: entry[0]) - 1][1], self._lines[row]

    def skip(self, row: int, reason: str) -> None:
        self.skipped.append(Skipped(*self.place(row), reason))

    def skip_too_long(self, row: int, needed: int) -> None:
        self.needed_lengths.append(needed)
        self.skip(row, f"its answer starts past the limit of {self.max_length:,} tokens")

    def has_room(self, sequence: Tokens) -> bool:
        return 0 <= sequence.loss_mask.find(1) < self.max_length

    def cut_to_fit(self, sequence: Tokens) -> Tokens:
        if len(sequence.ids) <= self.max_length:
            return sequence
        self.cut.append(len(sequence.ids))
        return Tokens(sequence.ids[: self.max_length], sequence.loss_mask[: self.max_length])

    def nothing_left(self, what: str) -> MacftError:
        if self.needed_lengths:
            shortest, longest = min(self.needed_lengths), max(self.needed_lengths)
            beyond = " That is past this model's context." if shortest > self.model.architecture.context else ""
            return MacftError(
                f"No answer fits within {self.max_length:,} tokens: every prompt is longer. The shortest example "
                f"needs data.max_length={shortest}, and all would fit in {longest}.{beyond}"
            )
        last = self.skipped[-1]
        return RowError(f"No {what} row is usable. For one, {last.file}, line {last.line}: {last.reason}.")

    def announce(self) -> None:
        """Says what was left out or changed."""
        if self.choice and self.template:
            self.choice.announce()
        elif self.choice and self.choice.options:
            notice("data.template_options is not used, since no row is a chat.")
        if self.unused:
            more = " `macft data --json` lists more." * (len(self.unused) > 12)
            notice(f"Not used: {'; '.join(islice(self.unused, 12))}.{more}")
        lines: dict[str, list[Skipped]] = {}
        for entry in self.skipped:
            lines.setdefault(entry.reason, []).append(entry)
        for reason, entries in islice(lines.items(), 8):
            file = entries[0].file
            where = f"{Path(file).name}, line {listing((entry.line for entry in entries if entry.file == file), 5)}"
            notice(f"Skipped {counted(len(entries), 'row')}: {reason} ({where}).")
        if len(lines) > 8:
            notice(f"Skipped {counted(len(self.skipped), 'row')} in all. `macft data --json` lists each.")
        if self.cut:
            lost = [length - self.max_length for length in self.cut]
            notice(
                f"Cut {counted(len(lost), 'text')} to {self.max_length:,} tokens: by {sum(lost) / len(lost):,.0f} "
                f"tokens on average, and by {max(lost):,} at most."
            )
        if self.split_texts:
            notice(f"Split {counted(self.split_texts, 'long text')} into several examples. Nothing was dropped.")

    def _suit(self, choice: TemplateChoice, chat: Conversation) -> None:
        if chat.tools or max(map(len, chat.messages), default=0) > 2:
            has_tools = bool(chat.tools) or any("tool_calls" in m or m["role"] == "tool" for m in chat.messages)
            has_reasoning = not chat.reasoning_column and any("reasoning_content" in m for m in chat.messages)
            if has_tools > choice.has_tools or has_reasoning > choice.has_reasoning:
                wider = replace(
                    choice, has_tools=has_tools or choice.has_tools, has_reasoning=has_reasoning or choice.has_reasoning
                )
                if self.template and wider.text != choice.text:
                    raise Reread(wider)
                self.choice = choice = wider
        self.template = self.template or choice.template

    def _count_unused(self, row: Row) -> None:
        for what in sorted(self._unused_in_row.union(f"the column {column[:60]}" for column in row.unused_columns())):
            if what not in self.unused and len(self.unused) >= _MOST_UNUSED:
                what = "yet other columns and keys"
            self.unused.setdefault(what, Unused(what, row.file, row.line)).rows += 1


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
