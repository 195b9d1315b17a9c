"""Turns a recipe into a `Setup`: all that can be settled about a run before any weight is downloaded."""

import datetime
import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from macft.adapters.adapter import Adapter, Tensors
from macft.adapters.classifier_head import new_head
from macft.adapters.metadata import AdapterMetadata
from macft.adapters.methods import with_token_rows
from macft.adapters.source import Source
from macft.backends.devices import Device
from macft.backends.process_group import ProcessGroup, SingleProcess
from macft.convert.merging import classifier_class
from macft.data.batching.order import DataOrder, order_of
from macft.data.batching.prefix_groups import find_prefix_groups
from macft.data.examples import Examples
from macft.data.images.record import ImageRecord
from macft.data.reading.rows import Row
from macft.errors import MacftError
from macft.inference.teacher.model import check_context, open_teacher, warn_of_other_template
from macft.inference.teacher.plan import AnswerSettings, Split, TeacherPlan, plan_teacher
from macft.models.base import BaseModel
from macft.models.weights.store import Weights
from macft.notices import notice
from macft.planning.images import ImageWork, images_in
from macft.planning.planner import Plan
from macft.planning.workload import Validation, typical_evaluation_batches, typical_steps
from macft.recipe import Recipe
from macft.recipe_values import SCORERS
from macft.runs.migrations import CURRENT_RULES, SetupRules, validation_splitter, with_stored_sources
from macft.tasks.datasets.dataset import Dataset, prepare_dataset, read_data
from macft.tasks.datasets.replay import template_of_result
from macft.tasks.registry import check_recipe
from macft.training.auto_settings import quantization_bits, resolve_auto_settings, resolved_batch_size
from macft.training.initial_adapter import (
    existing_labels,
    initial_adapter,
    refuse_other_lora_shape,
    reusable_head,
    with_computed_magnitudes,
)
from macft.training.initial_model import open_model_and_init
from macft.training.run_plan import PlanInputs, plan_training, plan_training_on_completions
from macft.training.setup_cache import SetupCache

# A model loses its way as an answer opens. Longer replays would add little but time, and outweigh the user's answers.
_MAX_REPLAYED_TOKENS = 128
_SINGLE_PROCESS = SingleProcess()


@dataclass(frozen=True)
class Setup:
    """A run's model, tokenized data and initial adapter, with no base weights loaded."""

    recipe: Recipe
    """The user's recipe, with a value in place of each `auto` that affects what is learned."""
    model: BaseModel
    bits: int | None
    """The quantization of the base weights, if any."""
    dataset: Dataset
    initial_adapter: Adapter
    """The initial adapter, with placeholders where it needs the base weights. See `complete_initial_adapter`."""
    lora_init: Source | None
    """The existing adapter that `lora.init` names, which training continues from."""
    teacher: Source | None = None
    """What the recipe's `teacher` names, for distillation."""

    @cached_property
    def order(self) -> DataOrder:
        """The order of the training examples."""
        return data_order(self.recipe, self.model, self.dataset)

    @property
    def steps(self) -> int:
        """The length of the run, in optimizer steps."""
        assert self.recipe.train.steps
        return self.recipe.train.steps

    @property
    def has_custom_reward(self) -> bool:
        """Whether a reward is a function of the user's, which may read any column of a row."""
        return any(name not in SCORERS for name in self.recipe.reward)

    @cached_property
    def source_rows(self) -> dict[int, Row]:
        """The rows as the data files have them, by number: those of validation, and all that a reward may read."""
        numbers = []
        if self.dataset.valid:
            numbers += self.dataset.valid.rows.tolist()
        if self.has_custom_reward:
            numbers += self.dataset.train.rows.tolist()
        if not numbers:
            return {}
        return self.dataset.reader.rows_again(numbers)

    def plan(self, device: Device, process_group: ProcessGroup = _SINGLE_PROCESS) -> Plan:
        """Chooses the fastest `machine.*` settings that fit in the device's memory."""
        dataset = self.dataset
        if any(len(split.unanswered) for split in self.teacher_splits):
            longest = map(self.answer_settings.with_longest_answers, self.teacher_splits)
            return self.with_examples(*longest).plan(device, process_group)
        if len(self.replay_split.indices):
            longest_answers = self.answer_settings.with_longest_answers(self.replay_split)
            return self.with_examples(longest_answers, dataset.valid).plan(device, process_group)
        needs_sklearn = bool(dataset.labels and dataset.valid)
        inputs = PlanInputs(
            recipe=self.recipe,
            spec=self.model.spec,
            bits=self.bits,
            adapter=self.initial_adapter,
            examples=dataset.train,
            shift=dataset.task.shift,
            evaluated_tokens=self._evaluated_tokens(),
            validation=self._validation(),
            prefix_groups=self.order.groups,
            image_work=self._image_work(process_group.size),
            extra_libraries=("sklearn.metrics",) if needs_sklearn else (),
        )
        if dataset.task.samples_completions:
            return plan_training_on_completions(self.dataset.task, inputs, device, process_group)
        return plan_training(inputs, device, process_group)

    def _evaluated_tokens(self) -> int:
        """Counts the tokens of the reference model's pass over the training data."""
        if not self.dataset.task.has_reference:
            return 0
        return int(self.dataset.train.lengths[self.order.reached(self.steps).indices].sum())

    def _validation(self) -> Validation | None:
        valid = self.dataset.valid
        if not valid:
            return None
        batches = typical_evaluation_batches(valid, self.recipe.train.batch_size)
        return Validation(valid, batches, tokens=self._evaluation_count * len(valid.tokens))

    @property
    def _evaluation_count(self) -> int:
        return 1 + math.ceil(self.steps / int(self.recipe.train.eval_every))

    @cached_property
    def reached_examples(self) -> Examples:
        """The training examples that some step has. That is all of them, unless the run is short."""
        train = self.dataset.train
        reached = self.order.reached(self.steps).indices
        if len(reached) == len(train):
            return train
        return train.take(np.isin(np.arange(len(train)), reached))

    @cached_property
    def images(self) -> list[ImageRecord]:
        """The distinct images that training reaches, and those of validation."""
        images = self.reached_examples.used_images() if self.dataset.train.images else []
        if self.dataset.valid:
            images += self.dataset.valid.used_images()
        return list(dict.fromkeys(images))

    def _image_work(self, ranks: int) -> ImageWork | None:
        if not self.images:
            return None
        spec = self.model.spec
        train = self.dataset.train
        valid = self.dataset.valid
        images_in_a_step = np.mean([len(images_in(train, step)) for step in typical_steps(self.order, self.steps)])
        return ImageWork(
            spec,
            tuple(self.images),
            trained_parameters=sum(tensor.size for tensor in self.initial_adapter.on_tower(spec).tensors.values()),
            trained_images=float(images_in_a_step) * self.steps,
            evaluated_images=self._evaluation_count * len(valid.used_images()) if valid else 0,
            ranks=ranks,
        )

    @property
    def teacher_splits(self) -> list[Split]:
        """The examples that a teacher reads: those that training reaches, and those of validation."""
        if not self.teacher:
            return []
        splits = [Split.reached(self.dataset.train, self.order, self.steps)]
        if self.dataset.valid:
            splits.append(Split.all_of(self.dataset.valid))
        return splits

    @property
    def replay_split(self) -> Split:
        """The prompts of `train.replay` that training reaches, and that have no answer yet."""
        train = self.dataset.train
        if not self.recipe.train.replay:
            return Split(train, np.empty(0, int))
        return Split(train, Split.reached(train, self.order, self.steps).unanswered)

    @property
    def answer_settings(self) -> AnswerSettings:
        """What ends the answers that are generated before training, by a teacher or for `train.replay`."""
        reader = self.dataset.reader
        max_new_tokens = self.recipe.train.max_new_tokens
        if self.teacher:
            max_length = min(reader.max_length, self.teacher.model.spec.max_position_embeddings)
            template = reader.template
        else:
            max_new_tokens = min(max_new_tokens, _MAX_REPLAYED_TOKENS)
            max_length = self.dataset.task.length_limit(reader)
            template = template_of_result(self.dataset.task, reader)
        stop_tokens = template.stops if template else set()
        return AnswerSettings(max_new_tokens, max_length, tuple(sorted(stop_tokens)))

    def plan_teacher(self, device: Device) -> TeacherPlan:
        assert self.teacher
        return plan_teacher(self.teacher, self.teacher_splits, self.answer_settings, device, self.recipe.machine)

    def plan_replay(self, adapter: Adapter, split: Split, device: Device) -> TeacherPlan:
        """Plans the starting model's answers to these prompts. `adapter` is the run's initial one."""
        if not self.lora_init:  # A new adapter changes nothing, and full tuning's would be a copy of the model.
            adapter = adapter.without_block_changes()
        start = Source(self.model, adapter, AdapterMetadata(quantize=self.bits))
        return plan_teacher(start, [split], self.answer_settings, device, self.recipe.machine)

    def with_examples(self, train: Examples, valid: Examples | None = None) -> "Setup":
        """Returns the setup with generated answers or a teacher's logits in its examples, in the same order."""
        setup = replace(self, dataset=replace(self.dataset, train=train, valid=valid))
        for name in ("order", "source_rows"):
            if name in vars(self):
                vars(setup)[name] = vars(self)[name]
        return setup

    def complete_initial_adapter(self, weights: Weights) -> Adapter:
        """Completes `start` from the base weights: DoRA's magnitudes, new tokens' rows, and any trained head."""
        labels = self.dataset.labels
        adapter = self.initial_adapter
        if self.recipe.method == "dora":
            adapter = with_computed_magnitudes(adapter, self.lora_init, weights)
        output = self.dataset.task.output
        adapter = with_token_rows(adapter, self.model, output.has_lm_head, weights)
        head: Tensors = {}
        if labels is not None:
            head = self.initial_adapter.head | reusable_head(labels, output, self.model, self.lora_init, weights)
        return replace(adapter.with_head(head, output), output_scales=self.dataset.task.output_scales)


def set_up(
    recipe: Recipe,
    started_on: datetime.date | None = None,
    rules: SetupRules = CURRENT_RULES,
    cache: SetupCache | None = None,
) -> Setup:
    """Opens the model, tokenizes the data, builds the initial adapter, and resolves the recipe's `auto` settings.

    A resumed run gives the day and the rules that it began with. Some chat templates write the date.
    """
    cache = cache or SetupCache()
    teacher = None
    if recipe.teacher:
        # Another vocabulary is refused before the data is read, which may take long.
        check_recipe(recipe)
        student, _ = _cached_model_and_init(recipe, rules, cache)
        teacher = open_teacher(recipe.teacher, student)
    if recipe.task == "auto":
        recipe = recipe.with_changes({"task": rules.inferred_task})
    if not rules.reads_images and recipe.data.image_column == "auto":
        recipe = recipe.with_changes({"data.image_column": "none"})
    model, init, dataset = open_data(recipe, started_on, rules, cache)
    recipe = recipe.with_changes({"train.batch_size": resolved_batch_size(recipe, dataset)})
    if teacher:
        _check_teacher_reads(teacher, dataset)
    if init and rules.checks_init_settings:
        refuse_other_lora_shape(recipe.lora, init)
    bits = quantization_bits(recipe, model)
    if init and init.metadata.recipe and init.metadata.quantize != bits:
        init_bits = init.metadata.quantize or "none"
        notice(f"lora.init was trained with quantize={init_bits}, and this run has {bits or 'none'}.")

    output = dataset.task.output
    adapter = initial_adapter(recipe, model, init)
    if recipe.lora.vision and not init and not dataset.train.images:
        raise MacftError("lora.vision is set, but the training data has no images. `macft data` shows what it reads.")
    adapter = with_token_rows(adapter, model, output.has_lm_head, None)
    head: Tensors = {}
    if dataset.labels:
        if adapter.fully_trained:
            # This raises unless the result of full tuning will be a model that transformers can load.
            classifier_class(model.spec, output)
        head = new_head(model.spec, output, len(dataset.labels), recipe.seed)
    adapter = adapter.with_head(head, output)

    if recipe.train.group_by_prefix == "auto":
        recipe = recipe.with_changes({"train.group_by_prefix": rules.groups_by_prefix})
    if recipe.train.calibrate == "auto":
        recipe = recipe.with_changes({"train.calibrate": rules.calibrates})
    resolved_recipe = resolve_auto_settings(recipe, model, bits, dataset, adapter)
    return Setup(resolved_recipe, model, bits, dataset, adapter, init, teacher)


def open_data(
    recipe: Recipe,
    started_on: datetime.date | None = None,
    rules: SetupRules = CURRENT_RULES,
    cache: SetupCache | None = None,
) -> tuple[BaseModel, Source | None, Dataset]:
    """Returns the base model, any adapter that `lora.init` names, and the tokenized data."""
    check_recipe(recipe)
    if cache is None:
        cache = SetupCache()

    model, init = _cached_model_and_init(recipe, rules, cache)
    data_settings = [
        *_model_settings(recipe),
        str(recipe.reward),
        recipe.task,
        started_on,
        recipe.data.train,
        recipe.data.valid,
        recipe.data.model_dump_json(exclude={"train", "valid"}),
    ]
    labels = existing_labels(model, init)
    read = partial(read_data, recipe, model, labels, started_on, prefers_documents=rules.prefers_documents)
    splits = cache.data.get([*data_settings, rules.prefers_documents], read)
    return model, init, prepare_dataset(recipe, with_stored_sources(splits, rules), validation_splitter(rules))


def data_order(recipe: Recipe, model: BaseModel, dataset: Dataset) -> DataOrder:
    """Returns the order of the training examples. An encoder can share no prefix, so its order is a plain shuffle."""
    batch_size = resolved_batch_size(recipe, dataset)
    by_row = dataset.task.steps_by_row
    groups = None
    if recipe.train.group_by_prefix is not False and not model.spec.family.is_encoder and not by_row:
        groups = find_prefix_groups(dataset.train, batch_size)
    return order_of(dataset.train, batch_size, recipe.seed, by_row=by_row, groups=groups)


def _check_teacher_reads(teacher: Source, dataset: Dataset) -> None:
    check_context(teacher, dataset.train)
    if dataset.valid:
        check_context(teacher, dataset.valid)
    reader = dataset.reader
    if reader.template and reader.choice:
        warn_of_other_template(teacher, reader.template, reader.choice)


def _model_settings(recipe: Recipe) -> list[object]:
    """Returns the settings that `open_model_and_init` depends on."""
    settings: list[object] = [recipe.model, recipe.lora.init]
    if recipe.new_tokens:
        settings += [str(recipe.new_tokens), recipe.data.chat_template]
    return settings


def _cached_model_and_init(recipe: Recipe, rules: SetupRules, cache: SetupCache) -> tuple[BaseModel, Source | None]:
    return cache.model.get(_model_settings(recipe), lambda: open_model_and_init(recipe, rules))
