"""A source that is ready to run: its engine, its chat template, and its way of reading data."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from macft.adapters.adapter import Unread
from macft.adapters.source import VALID_ROWS, Source
from macft.adapters.starting_model import starting_model
from macft.backends.decoding.sampling import Sampling
from macft.data.chat.chat_template import ChatTemplate
from macft.data.chat.chat_turns import render_prompt
from macft.data.chat.conversations import Conversation, read_conversation
from macft.data.chat.replies import Replies
from macft.data.chat.template_choice import TemplateChoice, has_chat_template
from macft.data.chat.template_options import with_options
from macft.data.examples import Examples
from macft.data.reading.rows import BadRow, Row, SkipRow, as_text
from macft.data.reading.sources import choose_split, find_splits, local_files
from macft.errors import MacftError
from macft.files import read_json
from macft.inference.answers import Answer, in_order
from macft.inference.generation import check_prompt, not_finite
from macft.inference.inputs import Texts, every_row, read_texts
from macft.inference.loading import load_engine
from macft.models.weights.quantization import as_float32
from macft.models.weights.store import Weights
from macft.notices import notice
from macft.ownership.records import OVERLAP, RUN
from macft.recipe import Data, Machine
from macft.runtime.engine import Engine
from macft.tasks.dataset import read_splits
from macft.tasks.equal_inputs import with_groups
from macft.tasks.questions import load_rows
from macft.tasks.reading import Reading, counted
from macft.tasks.registry import task_for_scoring

Prompt = str | list[dict[str, Any]]
_COLUMN_KEYS = ("text_column", "label_column", "prompt_column", "completion_column")


class Runner:
    def __init__(self, source: Source, machine: Machine, data: dict[str, Any], engine: Engine | None = None) -> None:
        self.source, self.task = source, task_for_scoring(source.metadata)
        self._machine, self._data, self._engine = machine, data, engine

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            self._engine = load_engine(self.source, self._machine)
        return self._engine

    def close(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None

    @cached_property
    def template(self) -> ChatTemplate | None:
        """None for a model that continues plain text."""
        source, setting, options = self.source, self._data.get("chat_template"), self._data.get("template_options", {})
        if source.chat_template:
            return ChatTemplate(with_options(source.chat_template, options), "model", source.model.tokenizer)
        if not setting and not has_chat_template(source):
            return None
        if setting == "raw" and source.metadata.chat is False:  # Framed as its training texts were.
            return None
        choice = TemplateChoice(source.model, setting or "model", options)
        choice.announce()
        return choice.template

    @cached_property
    def replies(self) -> Replies:
        return Replies(self.source.model.tokenizer, self.template)

    def prompt_tokens(self, prompt: Prompt, tools: Any = None) -> list[int]:
        try:
            if not self.template and isinstance(prompt, str) and not tools:
                return self.text_tokens(prompt)
            chat = read_conversation(prompt, tools=tools)
            if chat.unused:
                notice(f"Not used: {'; '.join(sorted(chat.unused)[:12])}.")
            return self.chat_tokens(chat)
        except (SkipRow, BadRow) as problem:
            raise MacftError(f"Cannot use this prompt: {problem}.") from None

    def text_tokens(self, text: str) -> list[int]:
        tokenizer = self.source.model.tokenizer
        return tokenizer.frame[0] + tokenizer.encode([as_text(text, "prompt")])[0] or [tokenizer.eos]

    def chat_tokens(self, chat: Conversation) -> list[int]:
        template = self.template or self._template_of_base
        if not chat.messages:
            raise SkipRow("it has no messages")
        return render_prompt(template, chat.messages, chat.tools)

    @cached_property
    def _template_of_base(self) -> ChatTemplate:
        """A base model that was tuned on plain text continues a text. It takes messages as it did before."""
        if not self.source.model.tokenizer.library.chat_template:
            raise MacftError("This model continues plain text, and has no chat template. Give it a text.")
        return TemplateChoice(self.source.model, "model", self._data.get("template_options", {})).template

    def answer(self, prompt: Sequence[int], sampling: Sampling, *, opens_turn: bool = True) -> Answer:
        """Not yet begun. Unless it `opens_turn`, it continues the prompt's own text."""
        check_prompt(self.source.model.architecture, len(prompt))
        gap = self.template.gap if self.template and opens_turn else ""
        return Answer(prompt, self.stops, sampling, self.source.model.tokenizer, gap)

    def answers(self, prompts: Iterable[Sequence[int]], sampling: Sampling) -> Iterator[Answer]:
        return in_order(self.engine, (self.answer(prompt, sampling) for prompt in prompts))

    @property
    def stops(self) -> set[int]:
        return self.template.stops if self.template else self.source.model.tokenizer.model_stops

    def require_lm_head(self) -> None:
        if not self.source.has_lm_head:
            raise MacftError("This model classifies, and does not write. Use predict.")

    def inputs(self, data: Any = None) -> list[Path]:
        """The files that a command on this data reads."""
        return [*self.source.files, *local_files(data), *local_files(self._data.get("chat_template"))]

    def reading(self, *inherited: str) -> Reading:
        return Reading(self.source.model, self.data_settings("max_length", *inherited))

    def texts(self, given: Any) -> Texts:
        return read_texts(given, self.data_settings(), self.source.metadata.recipe.get("data.text_column", "auto"))

    def rows(self, given: Any) -> list[Row]:
        return every_row(given, self.data_settings(*["header"] * (self.source.metadata.recipe.get("data.header") == 0)))

    def examples(self, data: Any) -> Examples:
        """To score: the given data, or else the rows that the run held out."""
        return self.examples_and_rows(data)[0]

    def examples_and_rows(self, data: Any) -> tuple[Examples, Callable[[], dict[int, Row]]]:
        """The second gives their rows by number. Not every run has stored those."""
        examples, find_rows = self._held_out() if data is None else self._read(data)
        # A stored reference may come from another device. Only a whole model's base is not needed anyway.
        if self.task.has_reference and (examples.reference is None or not self.source.is_whole_run):
            with self.untuned():
                examples = replace(examples, reference=self.finite(self.task.reference(self.engine, examples)))
        return examples, find_rows

    def _held_out(self) -> tuple[Examples, Callable[[], dict[int, Row]]]:
        if self.source.held_out is None:
            raise MacftError("No held-out rows are stored here. Name the data to score, with --data FILE.")
        stored = self.source.held_out.with_name(VALID_ROWS)
        return Examples.load(self.source.held_out), lambda: load_rows(stored) if stored.is_file() else {}

    def _read(self, data: Any) -> tuple[Examples, Callable[[], dict[int, Row]]]:
        metadata = self.source.metadata
        # Columns that were named by number need a table with no header.
        reading = self.reading(*_COLUMN_KEYS, *["header"] * (metadata.recipe.get("data.header") == 0))
        reading.template = self.template if self.source.has_lm_head else None
        if reading.template is None:
            reading.choice = TemplateChoice(
                self.source.model, reading.settings.chat_template, reading.settings.template_options
            )
        task = metadata.task if metadata.labels or metadata.recipe else "auto"
        source = choose_split(find_splits(data), "test", "valid", "train")
        reading, task_data = read_splits(reading, [source], task)
        (examples,) = task_data.splits
        if task_data.task_type.name != metadata.task:
            raise MacftError(f"This is data for {task_data.task_type.name}, and the model was not trained for that.")
        reading.announce()
        overlap = read_json(self.source.run / RUN).get(OVERLAP) if self.source.run else None
        if overlap and overlap["fingerprint"] == examples.fingerprint():
            notice(f"As in the run, this leaves out {counted(overlap['rows'], 'row')} that the training data also has.")
            return self._held_out()
        return with_groups(examples, by_prompt=self.task.has_lm_head), partial(
            reading.rows_again, examples.rows.tolist()
        )

    def results(self, examples: Examples) -> np.ndarray:
        return self.finite(self.task.score(self.engine, examples))

    def scores(self, examples: Examples) -> dict[str, Any]:
        examples = self.task.with_loss(examples)
        if not examples:
            return {}
        results = self.results(examples)
        return self.task.metrics(examples, results) | self.task.details(examples, results)

    @contextmanager
    def untuned(self) -> Iterator[None]:
        """Within the block, the model is the one that its run began with."""
        source, start = self.source, self._start
        if start.model is not source.model:
            self.close()
            self._engine = load_engine(start, self._machine)
            try:
                yield
            finally:
                self.close()
        elif source.adapter.whole:  # A second copy on the device might not fit.
            weights = source.model.weights()
            frozen: dict[str, Any] = {
                name: Unread(source.adapter.tensors[name].shape, partial(_as_stored, weights, name))
                for name in source.adapter.whole
            }
            with self.engine.with_weights(start.adapter.tensors | frozen, afterwards=source.adapter.tensors):
                yield
        else:
            self.engine.use(start.adapter)
            try:
                yield
            finally:
                self.engine.use(source.adapter)

    @cached_property
    def _start(self) -> Source:
        """Made once, since the backend keeps each adapter that it is given."""
        start = starting_model(self.source)
        if self.task.has_reference and not self.source.origin:
            notice("Without its run folder, this adapter is compared with the plain base.")
        return start

    def finite(self, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            raise not_finite(self.engine)
        return values

    def data_settings(self, *inherited: str) -> Data:
        metadata = self.source.metadata
        trained = {key: metadata.recipe[f"data.{key}"] for key in inherited if f"data.{key}" in metadata.recipe}
        return Data(**{"train": "", "labels": metadata.labels or "auto", **trained, **self._data})


def _as_stored(weights: Weights, name: str) -> np.ndarray:
    return as_float32(weights.weight(name))
