"""A model or adapter that has been opened for inference."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import cast

import numpy as np

from macft.adapters.adapter import Adapter, LazyTensor, Tensors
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
from macft.data.reading.rows import BadRow, SkipRow, as_text
from macft.data.reading.texts_with_images import join_text_and_images
from macft.errors import MacftError
from macft.inference.data_reader import DataReader, EvalData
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
from macft.models.weights.quantization import as_float32
from macft.notices import notice, quiet
from macft.recipe import Machine, Recipe
from macft.runtime.engine import Engine
from macft.tasks.registry import task_for_scoring
from macft.tasks.scoring.generation_prompts import Question

Prompt = str | list[JsonObject]
"""A text, or chat messages in OpenAI's form."""
Tools = Sequence[object] | str | None
"""The tools that a model may call: their schemas, or the JSON text of those."""

_MAX_UNUSED_LISTED = 12
_TEMPLATE_VARIANTS_KEPT = 8


class InferenceSession:
    """A source with what it takes to use it: its engine, its chat template, and a reader for data."""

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

    @cached_property
    def data(self) -> DataReader:
        return DataReader(self.source, self.task, self._data_overrides, lambda: self.template)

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

    def text_to_continue(self, text: str, images: Sequence[object], folder: Path) -> Tokens:
        """Does what `text_tokens` does, for a text that may have images, whose paths start in `folder`."""
        if not images:
            return Tokens.of_prompt(self.text_tokens(text))
        context_length = self.source.model.spec.max_position_embeddings
        joined = join_text_and_images(as_text(text, "prompt"), images, folder, self.data.prompt_images, context_length)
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
            return render_prompt_with_images(template, chat, images or self.data.prompt_images)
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

    def answer(self, questions: Iterable[Question], sampling: Sampling) -> Iterator[TextCompletion]:
        """Generates in batches, and yields each question's finished completion, in order."""
        completions = (self.new_completion(question.prompt, sampling, question.images) for question in questions)
        return generate_in_order(self.engine, completions)

    # Scoring.

    def read_eval_data(self, data: object) -> EvalData:
        """Reads and tokenizes data to score. If `data` is None, it is the rows that the run held out."""
        examples, rows = self.data.held_out() if data is None else self.data.to_evaluate(data)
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
