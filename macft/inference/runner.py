"""A source that is ready to run: its engine, its chat template, and its way of reading data."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from macft.backends.sampling import Sampling
from macft.data.chat.chat_template import ChatTemplate
from macft.data.chat.chat_turns import render_prompt
from macft.data.chat.conversations import Conversation, read_conversation
from macft.data.chat.replies import Replies
from macft.data.chat.template_choice import TemplateChoice
from macft.data.chat.template_options import with_options
from macft.data.examples import Examples
from macft.data.reading.rows import BadRow, Row, SkipRow, as_text
from macft.data.reading.sources import choose_split, find_splits, local_files
from macft.errors import MacftError
from macft.inference.answers import Answer, in_order
from macft.inference.engine import Engine
from macft.inference.generation import check_prompt, not_finite
from macft.inference.inputs import Texts, every_row, read_texts
from macft.inference.loading import load_engine
from macft.models.adapter import Adapter, B, Unread
from macft.models.quantization import as_float32
from macft.models.source import START, VALID_ROWS, Source
from macft.models.tensor_files import read_tensors
from macft.models.weights import Weights
from macft.notices import notice
from macft.recipe import Data, Machine
from macft.tasks.classifier import Classifier
from macft.tasks.dataset import read_splits, task_for
from macft.tasks.questions import load_rows
from macft.tasks.reading import Reading

Prompt = str | list[dict[str, Any]]
_COLUMN_KEYS = ("text_column", "label_column", "prompt_column", "completion_column")


class Runner:
    def __init__(self, source: Source, machine: Machine, data: dict[str, Any], engine: Engine | None = None) -> None:
        self.source, self.task = source, task_for(source.about)
        self._machine, self._data, self._engine = machine, data, engine
        self._adapters_before: dict[bool, Adapter] = {}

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
        if not setting and (source.about.chat is False or not source.model.tokenizer.library.chat_template):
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
        if not self.template:
            raise MacftError("This model continues plain text, and has no chat template. Give it a text.")
        if not chat.messages:
            raise SkipRow("it has no messages")
        return render_prompt(self.template, chat.messages, chat.tools)

    def answer(self, prompt: Sequence[int], sampling: Sampling) -> Answer:
        """Not yet begun."""
        check_prompt(self.source.model.architecture, len(prompt))
        return Answer(prompt, self.stops, sampling, self.source.model.tokenizer, self.template is not None)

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
        return read_texts(given, self.data_settings(), self.source.about.recipe.get("data.text_column", "auto"))

    def rows(self, given: Any) -> list[Row]:
        return every_row(given, self.data_settings(*["header"] * (self.source.about.recipe.get("data.header") == 0)))

    def examples(self, data: Any) -> Examples:
        """To score: the given data, or else the rows that the run held out."""
        return self.examples_and_rows(data)[0]

    def examples_and_rows(self, data: Any) -> tuple[Examples, Callable[[], dict[int, Row]]]:
        """The second gives their rows by number. Not every run has stored those."""
        about = self.source.about
        if data is None:
            if self.source.held_out is None:
                raise MacftError("No held-out rows are stored here. Name the data to score, with --data FILE.")
            stored = self.source.held_out.with_name(VALID_ROWS)
            return Examples.load(self.source.held_out), lambda: load_rows(stored) if stored.is_file() else {}
        # Columns that were named by number need a table with no header.
        reading = self.reading(*_COLUMN_KEYS, *["header"] * (about.recipe.get("data.header") == 0))
        reading.template = self.template if self.source.has_lm_head else None
        if reading.template is None:
            reading.choice = TemplateChoice(
                self.source.model, reading.settings.chat_template, reading.settings.template_options
            )
        task = about.task if about.labels or about.recipe else "auto"
        source = choose_split(find_splits(data), "test", "valid", "train")
        reading, name, _, (examples,) = read_splits(reading, [source], task)
        if name != about.task:
            raise MacftError(f"This is data for {name}, and the model was not trained for that.")
        reading.announce()
        if name == "dpo":
            with self.untuned(from_start=True):
                examples = replace(examples, reference=self.results(examples)[:, 0])
        return examples, partial(reading.rows_again, examples.rows.tolist())

    def with_own_answers(self, examples: Examples) -> Examples:
        """Those that have a loss. A GRPO run's prompt may be followed by nothing but an end token."""
        if self.source.about.task != "grpo":
            return examples
        return examples.take(np.add.reduceat(examples.trained, examples.offsets[:-1], dtype=np.int64) > 1)

    def results(self, examples: Examples) -> np.ndarray:
        return self.finite(self.engine.results(self.task, examples))

    def scores(self, examples: Examples) -> dict[str, Any]:
        if not (examples := self.with_own_answers(examples)):
            return {}
        task, results = self.task, self.results(examples)
        return task.metrics(examples, results) | (
            task.details(examples, results) if isinstance(task, Classifier) else {}
        )

    @contextmanager
    def untuned(self, *, from_start: bool = False) -> Iterator[None]:
        """Within the block, the model is the base alone or, with `from_start`, as its run began."""
        source, before = self.source, self._before(from_start)
        if base := source.untuned_model():
            self.close()
            self._engine = load_engine(replace(source, model=base, adapter=before), self._machine)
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
            self.engine.backend.restore("weights", before.tensors | frozen)
            try:
                yield
            finally:
                self.engine.backend.restore("weights", source.adapter.tensors)
        else:
            self.engine.use(before)
            try:
                yield
            finally:
                self.engine.use(source.adapter)

    def _before(self, from_start: bool) -> Adapter:
        """The same object each time, since the backend keeps each that it is given."""
        if from_start not in self._adapters_before:
            adapter, run = self.source.adapter, self.source.run
            start = read_tensors(run / START) if from_start and run and (run / START).is_file() else {}
            if from_start and not run and self.source.about.task == "dpo":
                notice("Without its run folder, this adapter is compared with the plain base.")
            before = adapter if any(name.endswith(B) for name in start) else adapter.without_lora()
            tensors = {name: start.get(name, own) for name, own in before.tensors.items()}
            self._adapters_before[from_start] = replace(before, tensors=tensors)
        return self._adapters_before[from_start]

    def finite(self, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            raise not_finite(self.engine)
        return values

    def data_settings(self, *inherited: str) -> Data:
        about = self.source.about
        trained = {key: about.recipe[f"data.{key}"] for key in inherited if f"data.{key}" in about.recipe}
        return Data(**{"train": "", "labels": about.labels or "auto", **trained, **self._data})


def _as_stored(weights: Weights, name: str) -> np.ndarray:
    return as_float32(weights.weight(name))
