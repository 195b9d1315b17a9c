"""A model or adapter that has been opened for inference."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from macft.adapters.adapter import Adapter, LazyTensor, Tensors
from macft.adapters.run_results import HELD_OUT_ROWS
from macft.adapters.source import Source
from macft.adapters.starting_model import starting_model
from macft.backends.decoding.mixed_lora import can_mix
from macft.backends.decoding.sampling import Sampling
from macft.data.batching.image_inputs import SequenceImages
from macft.data.chat.conversations import Conversation, read_conversation
from macft.data.chat.image_places import place_images
from macft.data.chat.images import render_prompt_with_images
from macft.data.chat.rendering import render_prompt
from macft.data.chat.replies import Reply, ReplyParser
from macft.data.chat.template import ChatTemplate, with_options
from macft.data.chat.template_choice import TemplateChoice, has_chat_template
from macft.data.examples import Examples, Tokens
from macft.data.images.reader import ImageReader
from macft.data.reading.columns import COLUMN_KEYS
from macft.data.reading.rows import BadRow, Row, SkipRow, as_text
from macft.data.reading.sources import choose_split, find_splits, local_files
from macft.data.reading.texts_with_images import join_text_and_images
from macft.errors import MacftError, counted, listing
from macft.files import read_json
from macft.inference.data_files.images import find_images, rows_of_images, texts_with_images
from macft.inference.data_files.pairs import read_pairs
from macft.inference.data_files.texts import Texts, plain_items, read_all_rows, read_texts
from macft.inference.data_files.words import read_texts_to_tag
from macft.inference.generation.completions import TextCompletion
from macft.inference.generation.generator import (
    check_no_placeholders,
    check_prompt_length,
    generate_in_order,
    not_finite_error,
)
from macft.inference.loading import load_engine, store_image_features
from macft.inference.structured.replies import ReplyConstraints
from macft.inference.teacher.of_run import with_runs_teacher
from macft.json_types import JsonObject
from macft.models.outputs import ModelOutput
from macft.models.weights.quantization import as_float32
from macft.notices import notice, quiet
from macft.ownership.records import OVERLAP, RUN
from macft.recipe import Data, Machine, Recipe
from macft.runtime.engine import Engine
from macft.tasks.common.row_reader import RowReader, SplitParts
from macft.tasks.common.text_inputs import NEEDS_PAIRS
from macft.tasks.datasets.dataset import read_splits
from macft.tasks.datasets.duplicates import group_duplicates
from macft.tasks.datasets.stored_rows import load_rows
from macft.tasks.registry import task_for_scoring
from macft.tasks.scoring.generation_prompts import Question

Prompt = str | list[JsonObject]
"""A text, or chat messages in OpenAI's form."""
Tools = Sequence[object] | str | None
"""The tools that a model may call: their schemas, or the JSON text of those."""

_MAX_UNUSED_LISTED = 12
_TEMPLATE_VARIANTS_KEPT = 8


class EvalData(NamedTuple):
    """Examples to score, and a way to the rows that they were made from."""

    examples: Examples
    load_rows: Callable[[], dict[int, Row]]
    """Returns the rows by number. It returns none for a run that stored its held-out rows only as tokens."""


class InferenceSession:
    """A source with what it takes to use it: its engine, its chat template, and the data settings of its training.

    Where a method takes `data`, that is what a recipe's `data.train` may be: a file, a Hub id, rows or a table.
    """

    def __init__(
        self, source: Source, machine: Machine, data_overrides: JsonObject, engine: Engine | None = None
    ) -> None:
        """`data_overrides` are the user's `data.*` settings. Without an `engine`, the weights load on first use."""
        self.source = source
        self.task = task_for_scoring(source.metadata)
        self._machine = machine
        self._data_overrides = data_overrides
        self._engine = engine

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            self._engine = load_engine(self.source, self._machine)
        return self._engine

    def close(self) -> None:
        """Frees the weights. They are loaded again if the session is used further."""
        if self._engine:
            self._engine.close()
            self._engine = None

    # Prompts.

    @cached_property
    def template(self) -> ChatTemplate | None:
        """The chat template, or None for a model that continues plain text."""
        source = self.source
        if source.chat_template:
            template_text = with_options(source.chat_template, self._template_options)
            return ChatTemplate(template_text, "model", source.model.tokenizer)
        setting = self._data_overrides.get("chat_template")
        if not setting and not has_chat_template(source):
            return None
        if setting == "raw" and source.metadata.chat is False:  # Prompts are then framed as its training texts were.
            return None
        choice = TemplateChoice(source.model, setting or "model", self._template_options)
        choice.announce()
        return choice.template

    def with_template_options(self, options: JsonObject) -> "InferenceSession":
        """Returns a session on the same engine, whose chat template has these variables set as well."""
        if not options:
            return self
        return self._sessions_by_options(json.dumps(options, sort_keys=True))

    @cached_property
    def _sessions_by_options(self) -> Callable[[str], "InferenceSession"]:
        """A template's behaviour is found by rendering many probes, so the latest few are kept."""

        @lru_cache(_TEMPLATE_VARIANTS_KEPT)
        def session_with(options_as_json: str) -> InferenceSession:
            # A recipe gives the variables the checks and messages that they have in training.
            settings = {"train": "", "template_options": json.loads(options_as_json)}
            options = Recipe(model="unused", data=settings).data.template_options
            overrides = self._data_overrides | {"template_options": self._template_options | options}
            session = InferenceSession(self.source, self._machine, overrides, self._engine)
            with quiet(True):  # It has the same notices as this session's template.
                assert session.template
            return session

        return session_with

    @cached_property
    def replies(self) -> ReplyParser:
        """The parser for the model's replies, with their reasoning and tool calls."""
        return ReplyParser(self.source.model.tokenizer, self.template)

    @cached_property
    def prompt_images(self) -> ImageReader:
        """Reads the images of single prompts, at the size that training had."""
        return ImageReader(self.source.model, self.data_settings().image_size, is_for_data_set=False)

    def read_prompt(self, prompt: Prompt, tools: Tools = None, images: Sequence[object] = ()) -> Tokens:
        """Tokenizes a user's prompt, through the chat template if the model or the prompt needs one.

        The paths of its images start in the working folder.
        """
        try:
            if not self.template and isinstance(prompt, str) and not tools:
                return self.text_to_continue(prompt, images, Path())
            chat = read_conversation(prompt, tools=tools)
            chat.image_folder = Path()
            if images:
                place_images(chat, images)
            report_unused(chat.unused)
            return self.chat_tokens(chat)
        except (SkipRow, BadRow) as problem:
            raise MacftError(f"Cannot use this prompt: {problem}.") from None

    def prompt_tokens(self, prompt: Prompt, tools: Tools = None) -> list[int]:
        """Does what `read_prompt` does, for a prompt that has no images."""
        return self.read_prompt(prompt, tools).ids

    def text_to_continue(self, text: str, images: Sequence[object], folder: Path) -> Tokens:
        """Does what `text_tokens` does, for a text that may have images, whose paths start in `folder`."""
        if not images:
            return Tokens.of_prompt(self.text_tokens(text))
        context_length = self.source.model.spec.max_position_embeddings
        joined = join_text_and_images(as_text(text, "prompt"), images, folder, self.prompt_images, context_length)
        prefix, _ = self.source.model.tokenizer.special_prefix_and_suffix
        return Tokens.of_prompt(prefix + joined.ids).with_images(joined.images)

    def text_tokens(self, text: str) -> list[int]:
        """Tokenizes a text for the model to continue."""
        tokenizer = self.source.model.tokenizer
        prefix, _ = tokenizer.special_prefix_and_suffix
        tokens = prefix + tokenizer.encode([as_text(text, "prompt")])[0]
        if not tokens:
            return [tokenizer.eos]  # A forward pass needs at least one token.
        return tokens

    def chat_tokens(self, chat: Conversation, images: ImageReader | None = None) -> Tokens:
        """Renders and tokenizes a chat, up to the start of the assistant's reply. `images` is a data set's reader."""
        template = self.template or self._base_model_template
        if not chat.messages:
            raise SkipRow("it has no messages")
        if chat.has_images:
            return render_prompt_with_images(template, chat, images or self.prompt_images)
        return Tokens.of_prompt(render_prompt(template, chat.messages, chat.tools))

    @cached_property
    def _base_model_template(self) -> ChatTemplate:
        """A base model that was tuned on plain text continues a text, but takes messages as it did before."""
        if not self.source.model.tokenizer.library.chat_template:
            raise MacftError("This model continues plain text, and has no chat template. Give it a text.")
        return TemplateChoice(self.source.model, "model", self._template_options).template

    @property
    def _template_options(self) -> JsonObject:
        return self._data_overrides.get("template_options", {})

    # Generation.

    @property
    def stop_tokens(self) -> set[int]:
        if self.template:
            return self.template.stops
        return self.source.model.tokenizer.model_stops

    def require_lm_head(self) -> None:
        if self.source.metadata.sentence_modules:
            raise MacftError("This is an embedding model, and cannot generate text. Use embed.")
        if not self.source.has_lm_head:
            raise MacftError("This model is a classifier, and cannot generate text. Use predict.")

    def new_completion(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        images: SequenceImages | None = None,
        *,
        opens_turn: bool = True,
    ) -> TextCompletion:
        """Returns a completion to give to a generator. Unless it `opens_turn`, it continues the prompt's own text."""
        check_prompt_length(self.source.model.spec, len(prompt))
        if not images:
            check_no_placeholders(self.source.model.spec, prompt)
        template_space = self.template.space_before_answer if self.template and opens_turn else ""
        tokenizer = self.source.model.tokenizer
        completion = TextCompletion(prompt, self.stop_tokens, sampling, tokenizer, template_space, images)
        if sampling.schema is not None and opens_turn:
            completion.constraint = self.constraints.for_answer(prompt, sampling.schema)
        elif sampling.schema is not None:
            completion.constraint = self.constraints.for_text(sampling.schema)
        return completion

    @cached_property
    def constraints(self) -> ReplyConstraints:
        model = self.source.model
        return ReplyConstraints(model.tokenizer, model.spec.vocab_size, self.stop_tokens, self.template)

    def reply_of(self, completion: TextCompletion, tools: list[JsonObject] | None = None) -> Reply:
        """Returns the parts of a completion so far. While it is under way, they hold only what cannot change."""
        prompt = completion.tokens[: completion.prompt_length]
        reply = self.replies.read(prompt, completion.text, tools, is_whole=bool(completion.finish_reason))
        if completion.sampling.schema is None:
            return reply
        return replace(reply, content=reply.content.lstrip())

    def text_of(self, completion: TextCompletion) -> str:
        """Returns a completion's text. Under a schema that is the JSON alone, without any reasoning before it."""
        if completion.sampling.schema is None:
            return completion.text
        return self.reply_of(completion).content

    def completion_of(self, prompt: Tokens, sampling: Sampling, *, opens_turn: bool = True) -> TextCompletion:
        """Does what `new_completion` does, for a prompt with any images that it has."""
        return self.new_completion(prompt.ids, sampling, SequenceImages.of(prompt), opens_turn=opens_turn)

    def generate(self, prompts: Iterable[Sequence[int]], sampling: Sampling) -> Iterator[TextCompletion]:
        """Generates in batches, and yields each prompt's finished completion, in order."""
        completions = (self.new_completion(prompt, sampling) for prompt in prompts)
        return generate_in_order(self.engine, completions)

    def answer(self, questions: Iterable[Question], sampling: Sampling) -> Iterator[TextCompletion]:
        """Does what `generate` does, for prompts that may have images."""
        completions = (self.new_completion(question.prompt, sampling, question.images) for question in questions)
        return generate_in_order(self.engine, completions)

    # Reading data.

    @property
    def takes_pairs(self) -> bool | None:
        """Whether the model judges pairs of texts or single ones. That is not known of another tool's classifier."""
        metadata = self.source.metadata
        if metadata.recipe or not metadata.output.is_pooled:
            return bool(metadata.has_pairs)
        return metadata.has_pairs

    @property
    def judges_images(self) -> bool:
        """Whether images among the inputs to `predict` are read."""
        return (
            bool(self.source.model.spec.vision) and not self.takes_pairs and self.data_settings().image_column != "none"
        )

    @property
    def _trained_image_column(self) -> str | list[str]:
        """A head that was trained on texts alone has never seen an image, so it is given none."""
        metadata = self.source.metadata
        has_text_head = metadata.recipe and not metadata.output.has_lm_head and not metadata.has_images
        if has_text_head and self.source.model.spec.vision:
            return "none"
        return metadata.recipe.get("data.image_column", "auto")

    def data_settings(self, *inherited: str) -> Data:
        """Returns the user's data settings, over the values that the `inherited` keys had in training."""
        metadata = self.source.metadata
        settings: JsonObject = {"train": "", "labels": metadata.labels or "auto"}
        settings["image_size"] = metadata.image_size or "auto"
        settings["image_column"] = self._trained_image_column
        if self.task.can_rerank and metadata.has_pairs and not metadata.recipe:
            # sentence-transformers truncates a cross-encoder's pairs at its tokenizer's limit.
            model = self.source.model
            settings["max_length"] = min(model.tokenizer.library.model_max_length, model.spec.max_position_embeddings)
        for key in inherited:
            if f"data.{key}" in metadata.recipe:
                settings[key] = metadata.recipe[f"data.{key}"]
        return Data(**settings | self._data_overrides)

    def row_reader(self, *inherited: str) -> RowReader:
        """Starts reading data, with the training's `max_length` and its values for the `inherited` keys."""
        return RowReader(self.source.model, self.data_settings("max_length", *inherited))

    def reader_as_in_training(self, *inherited: str) -> RowReader:
        """Starts reading rows to tokenize, with the columns and the chat template that training had."""
        reader = self.row_reader(*COLUMN_KEYS, *self._inherited_header, *inherited)
        reader.template = self.template if self.source.has_lm_head else None
        if reader.template is None:
            settings = reader.settings
            reader.choice = TemplateChoice(self.source.model, settings.chat_template, settings.template_options)
        return reader

    def input_files(self, data: object = None) -> list[Path]:
        """Returns the files that a command on this data reads, and so must not overwrite."""
        template_files = local_files(self._data_overrides.get("chat_template"))
        return [*self.source.files, *local_files(data), *template_files]

    @property
    def tags_words(self) -> bool:
        """Whether its head is on each token. It then reads a text of any length, in windows."""
        return self.source.output is ModelOutput.TOKEN_LOGITS

    def read_texts(self, data: object, *, may_be_pairs: bool = False) -> Texts:
        """Reads the texts to run the model on. With `may_be_pairs`, they may be pairs, or have images, too."""
        trained_column = self.source.metadata.recipe.get("data.text_column", "auto")
        if may_be_pairs and self.tags_words:
            return read_texts_to_tag(data, self.data_settings(), trained_column, self.task)
        if self.judges_images and not isinstance(data, Mapping):
            if plain_items(data) is None or (may_be_pairs and rows_of_images(data)):
                data = self._read_rows(data, self.data_settings())
            with_images = texts_with_images(data, self.row_reader(), trained_column, is_allowed=may_be_pairs)
            if with_images:
                return with_images
            if self.source.metadata.has_images and may_be_pairs:
                notice("This model was trained on images, and these inputs have none.")
        if may_be_pairs and self.takes_pairs is not False:
            return read_pairs(
                data, self.data_settings(), self.source.metadata.recipe, is_required=bool(self.takes_pairs)
            )
        return read_texts(data, self.data_settings(), trained_column)

    def read_rows(self, data: object) -> list[Row]:
        """Reads every row of the data. Images that are given in its place are each a row."""
        if isinstance(data, str) and os.path.isdir(data):  # noqa: PTH112 (Path.is_dir raises on a long name)
            data = Path(data)
        return self._read_rows(data, self.data_settings(*self._inherited_header))

    def _read_rows(self, data: object, settings: Data) -> list[Row]:
        rows = rows_of_images(data) or read_all_rows(data, settings)
        return find_images(rows, settings, self.prompt_images, is_users_choice="image_column" in self._data_overrides)

    def read_eval_data(self, data: object) -> EvalData:
        """Reads and tokenizes data to score. If `data` is None, it is the rows that the run held out."""
        examples, rows = self._held_out_data() if data is None else self._tokenize_data(data)
        self.cache_image_features(examples)
        # Stored reference scores may come from another device, so they are computed again. The exception is a fully
        # tuned model, whose base would have to be loaded only for that.
        has_usable_reference = examples.reference is not None and self.source.is_full_tuning_run
        if self.task.has_reference and not has_usable_reference:
            with self.untuned():
                reference = self.require_finite(self.task.reference(self.engine, examples))
            examples = replace(examples, reference=reference)
        if self.task.has_teacher:
            examples = with_runs_teacher(self.source, examples, self.stop_tokens, self._machine, self.close)
        return EvalData(examples, rows)

    def cache_image_features(self, examples: Examples) -> None:
        """Puts the features of a data set's images into the cache, for every pass over it and for later commands."""
        images = examples.used_images()
        if images and self._engine:
            self._engine.prepare_images(images)
        elif images:
            store_image_features(self.source, self._machine, images)

    @property
    def _inherited_header(self) -> tuple[str, ...]:
        """Columns that training named by number need a table with no header, so `header: 0` is inherited."""
        if self.source.metadata.recipe.get("data.header") == 0:
            return ("header",)
        return ()

    def _held_out_data(self) -> EvalData:
        if self.source.validation_examples_file is None:
            raise MacftError("No held-out rows are stored here. Name the data to score, with --data FILE.")
        rows_file = self.source.validation_examples_file.with_name(HELD_OUT_ROWS)

        def stored_rows() -> dict[int, Row]:
            return load_rows(rows_file) if rows_file.is_file() else {}

        return EvalData(Examples.load(self.source.validation_examples_file), stored_rows)

    def tokenize(self, split: SplitParts, *inherited: str) -> tuple[RowReader, Examples]:
        """Reads rows as in training, and refuses those that the model is not for. The reader knows their places."""
        metadata = self.source.metadata
        reader = self.reader_as_in_training(*inherited)
        knows_its_task = bool(metadata.labels or metadata.recipe)
        task_name = metadata.task if knows_its_task else "auto"
        reader, task_data = read_splits(reader, [split], task_name)
        (examples,) = task_data.splits
        if task_data.task_type.name != metadata.task:
            raise MacftError(f"This is data for {task_data.task_type.name}, and the model was not trained for that.")
        if self.tags_words and task_data.labels != metadata.labels:
            raise MacftError(f"This model's tags are {listing(metadata.labels or [])}, in that order, and no others.")
        if self.takes_pairs and not task_data.has_pairs:
            raise MacftError(f"This model is for pairs of texts, and these rows have single ones. {NEEDS_PAIRS}.")
        if task_data.has_pairs and self.takes_pairs is False:
            raise MacftError("This model is for single texts, and these rows have pairs. Choose with data.text_column.")
        reader.announce()
        return reader, examples

    def _tokenize_data(self, data: object) -> EvalData:
        reader, examples = self.tokenize(choose_split(find_splits(data), "test", "valid", "train"))
        # If this is the run's own validation file, the run dropped the rows that were also in its training data.
        overlap = read_json(self.source.run / RUN).get(OVERLAP) if self.source.run else None
        if overlap and overlap["fingerprint"] == examples.fingerprint():
            notice(f"As in the run, this leaves out {counted(overlap['rows'], 'row')} that the training data also has.")
            return self._held_out_data()
        grouped = group_duplicates(examples, by_prompt=self.task.output.has_lm_head)
        grouped = self.task.examples_to_evaluate(reader, grouped)
        return EvalData(grouped, partial(reader.rows_again, examples.rows.tolist()))

    # Scoring.

    def results(self, examples: Examples) -> np.ndarray:
        """Returns `Task.score`: a row of numbers for each example, such as a classifier's logits."""
        return self.require_finite(self.task.score(self.engine, examples))

    def metrics(self, examples: Examples) -> dict[str, object]:
        """Returns the task's metrics and its tables of details. There are none if no example has a loss."""
        examples = self.task.with_loss(examples)
        if not examples:
            return {}
        results = self.results(examples)
        return {**self.task.metrics(examples, results), **self.task.details(examples, results)}

    def require_finite(self, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            raise not_finite_error(self.engine)
        return values

    # The model before tuning.

    @contextmanager
    def untuned(self) -> Iterator[None]:
        """Within the block, the engine runs the model that the run began with."""
        source = self.source
        start = self._starting_model
        if start.model is not source.model:
            self.close()
            self._engine = load_engine(start, self._machine)
            try:
                yield
            finally:
                self.close()
        elif source.adapter.fully_trained:
            # Fully tuned weights are overwritten in place, since a second copy on the device might not fit.
            starting_weights = start.adapter.tensors | self._base_values_of_tuned_weights()
            with self.engine.with_weights(starting_weights, afterwards=source.adapter.tensors):
                yield
        else:
            self.engine.use_adapter(start.adapter)
            try:
                yield
            finally:
                self.engine.use_adapter(source.adapter)

    def untuned_adapter_to_mix(self) -> Adapter | None:
        """Returns the adapter that the run began with, if its rows can be batched with the tuned adapter's."""
        start = self._starting_model
        if start.model is not self.source.model:
            return None
        if all(can_mix(self.engine.spec, adapter) for adapter in (self.source.adapter, start.adapter)):
            return start.adapter
        return None

    @cached_property
    def _starting_model(self) -> Source:
        """It is made only once, since the model runner keeps each adapter that it is given."""
        start = starting_model(self.source)
        if self.task.has_reference and not self.source.origin:
            notice("Without its run folder, this adapter is compared with the plain base.")
        return start

    def _base_values_of_tuned_weights(self) -> Tensors:
        """Returns the base model's values of the fully tuned weights. Each is read from disk only when it is used."""
        adapter = self.source.adapter
        weights = self.source.model.weights()

        def read(name: str) -> np.ndarray:
            return as_float32(weights.weight(name))

        unread = {name: LazyTensor(adapter.tensors[name].shape, partial(read, name)) for name in adapter.fully_trained}
        return cast(Tensors, unread)  # NumPy takes each for an array.


def report_unused(unused: set[str]) -> None:
    """Tells the user which parts of their chats the model does not see."""
    if unused:
        listed = sorted(unused)[:_MAX_UNUSED_LISTED]
        notice(f"Not used: {'; '.join(listed)}.")
