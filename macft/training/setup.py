"""Everything about a run that is settled before any weight is fetched."""

import datetime
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from macft.adapters.adapter import MAGNITUDE, Adapter, Tensors, new_adapter, new_head, stored_head
from macft.adapters.methods import whole_blocks, with_magnitudes, with_token_rows
from macft.adapters.reading import CONFIG
from macft.adapters.source import Source, open_source
from macft.backends.choice import process_bytes
from macft.backends.devices import Device
from macft.backends.process_group import ProcessGroup, SingleProcess, all_gather
from macft.convert.merging import classifier_class
from macft.data.batching.order import Order
from macft.data.chat.template_choice import TemplateChoice
from macft.data.examples import Examples
from macft.errors import MacftError, listing
from macft.models.base import BaseModel, open_model
from macft.models.embedding_changes import TableChange
from macft.models.tokenization.loading import has_tokenizer
from macft.models.weights.store import Weights, choose_bits
from macft.notices import notice, say
from macft.planning.cache_room import with_cache
from macft.planning.estimate import estimated_examples
from macft.planning.planner import Plan, make_plan
from macft.planning.spare_room import with_spare_room_used
from macft.planning.stages import plan_stage, why_not_split
from macft.planning.workload import Workload, describe_adapter, heaviest_steps, usual_steps
from macft.recipe import Recipe
from macft.recipe_files import names_files
from macft.tasks.dataset import Dataset, prepare, read_data
from macft.tasks.grpo import longest_step
from macft.tasks.registry import TASKS
from macft.training.initial_adapter import refuse_other_shape, settings_of
from macft.training.schedule import total_steps

_MOST_STEPS_BETWEEN_EVALUATIONS = 500
_SINGLE_PROCESS = SingleProcess()
Made = TypeVar("Made")


@dataclass(frozen=True)
class Begun:
    """What a run settled when it began, and keeps to when it is resumed."""

    today: datetime.date | None = None
    """For chat templates that write the date."""
    is_legacy: bool = False
    """Whether its run.json has no `split`. Such a run split its rows, and took `lora.*` and `model`, by other rules."""


_NOT_BEGUN = Begun()


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    """With each `auto` that bears on learning resolved."""
    model: BaseModel
    bits: int | None
    dataset: Dataset
    start: Adapter
    """With a new head, if there are labels. `starting_adapter` puts a trained one in its place."""
    init: Source | None

    @property
    def order(self) -> Order:
        return Order(len(self.dataset.train), self.recipe.train.batch_size, self.recipe.seed)

    @property
    def steps(self) -> int:
        assert self.recipe.train.steps
        return self.recipe.train.steps

    def plan(self, device: Device, group: ProcessGroup = _SINGLE_PROCESS) -> Plan:
        dataset = self.dataset
        libraries = ["sklearn.metrics"] if dataset.labels and dataset.valid else []
        passes = 1 + math.ceil(self.steps / int(self.recipe.train.eval_every))
        evaluated = passes * len(dataset.valid.tokens) if dataset.valid else 0
        if dataset.task.has_reference:
            evaluated += round(len(dataset.train.tokens) * min(1, self.steps / self.order.steps_per_epoch))
        if dataset.task.samples_completions:
            return self._plan_with_answers(device, group, evaluated)
        given = dataset.train, dataset.task.shift, evaluated
        return _plan(self.recipe, self.model, self.start, *given, device, group, *libraries)

    def _plan_with_answers(self, device: Device, group: ProcessGroup, evaluated_tokens: int) -> Plan:
        """Every step is taken for the longest that could be drawn."""
        train, architecture = self.recipe.train, self.model.architecture
        if self.recipe.machine.split == "layers" and group.size > 1:
            raise MacftError("GRPO needs the whole model on each rank, to draw answers. Set machine.split=data.")
        sizes = train.batch_size, train.group_size, train.max_new_tokens, architecture.context, architecture.vocab_size
        step = longest_step(self.dataset.train, *sizes)
        recipe = self.recipe.with_changes({"train.batch_size": len(step), "machine.split": "data"})
        plan = _plan(recipe, self.model, self.start, step, 1, evaluated_tokens, device, group)
        return with_cache(plan, -(-train.batch_size // group.size) * train.group_size)

    def starting_adapter(self, weights: Weights) -> Adapter:
        start = self.start
        if self.recipe.method == "dora":
            given = self.init.adapter.tensors if self.init else {}
            unknown = {name for name in start.tensors if name.endswith(MAGNITUDE) and name not in given}
            start = with_magnitudes(
                replace(start, tensors={k: v for k, v in start.tensors.items() if k not in unknown}), weights
            )
        start = with_token_rows(start, self.model, not self.dataset.labels, weights)
        return start.with_head(self._starting_head(weights))

    def _starting_head(self, weights: Weights) -> Tensors:
        labels = self.dataset.labels
        if labels is None:
            return {}
        from_init = self.init is not None and bool(self.init.metadata.labels)
        old_labels = _existing_labels(self.model, self.init)
        old: Tensors = (
            self.init.adapter.head if self.init and from_init else stored_head(weights, len(old_labels or ()))
        )
        output = self.model.architecture.family.head.output
        if old_labels and set(old_labels) == set(labels) and f"{output}.weight" in old:
            say("Keeping the classifier head that the model has, since the labels match it.")
            rows = [old_labels.index(label) for label in labels]
            kept = {name: value[rows] if name.startswith(f"{output}.") else value for name, value in old.items()}
        else:
            if old_labels:
                notice(
                    f"The model's head is for other labels ({listing(old_labels, 6)}). It is replaced with a new one."
                )
            kept = {name: value for name, value in old.items() if not name.startswith(f"{output}.")}
        return self.start.head | kept


class Reuse:
    """The model and the data of the run before, for the next if its recipe has the same."""

    def __init__(self) -> None:
        self._made: dict[str, tuple[list[Any], Any]] = {}

    def get(self, what: str, settings: list[Any], make: Callable[[], Made]) -> Made:
        # Rows in memory may be a table, which cannot be compared.
        key = [
            value if isinstance(value, str | float | int | datetime.date) or names_files(value) else id(value)
            for value in settings
        ]
        if what not in self._made or self._made[what][0] != key:
            self._made.pop(what, None)
            self._made[what] = key, make()
        return cast(Made, self._made[what][1])


def open_data(
    recipe: Recipe, begun: Begun = _NOT_BEGUN, reuse: Reuse | None = None
) -> tuple[BaseModel, Source | None, Dataset]:
    """The model, the adapter to start from if there is one, and the data as they read it."""

    def open_both() -> tuple[BaseModel, Source | None]:
        init = open_source(recipe.lora.init, recipe.model, compares_base=False) if recipe.lora.init else None
        model = init.model if init else open_model(recipe.model)
        if not init and not begun.is_legacy and (model.files.folder / CONFIG).is_file():
            raise MacftError(
                f"{recipe.model} holds an adapter beside its weights, which eval and generate apply. To train on from "
                f"that adapter, add lora.init={recipe.model}. To train without it, move its {CONFIG} away."
            )
        if (
            recipe.new_tokens
            and model.tables
            and (model.tables.embedding.lora or (model.tables.head or TableChange()).lora)
        ):
            raise MacftError(
                "lora.init has LoRA on the embedding or the head, which PEFT cannot hold beside new_tokens."
            )
        return model.with_new_tokens(recipe.new_tokens, _template_text(recipe, model)), init

    reuse, of_model, data = reuse or Reuse(), [recipe.model, recipe.lora.init], recipe.data
    of_model += [str((recipe.new_tokens, data.chat_template))] if recipe.new_tokens else []
    model, init = reuse.get("model", of_model, open_both)
    of_data = [
        *of_model,
        str(recipe.reward),
        recipe.task,
        begun.today,
        data.train,
        data.valid,
        data.model_dump_json(exclude={"train", "valid"}),
    ]
    splits = reuse.get("data", of_data, lambda: read_data(recipe, model, _existing_labels(model, init), begun.today))
    return model, init, prepare(recipe, splits, splits_by_row=begun.is_legacy)


def set_up(recipe: Recipe, begun: Begun = _NOT_BEGUN, reuse: Reuse | None = None) -> Setup:
    model, init, dataset = open_data(recipe, begun, reuse)
    if init and not begun.is_legacy:
        refuse_other_shape(recipe.lora, init)
    architecture, bits = model.architecture, _bits(recipe, model)
    if init and init.metadata.recipe and init.metadata.quantize != bits:
        init_bits = init.metadata.quantize or "none"
        notice(f"lora.init was trained with quantize={init_bits}, and this run has {bits or 'none'}.")
    start = with_token_rows(_start(recipe, model, init), model, not dataset.labels, None)
    if start.whole and dataset.labels:
        classifier_class(architecture)  # Its result must be a model that transformers can load.
    start = start.with_head(new_head(architecture, len(dataset.labels), recipe.seed) if dataset.labels else {})
    return Setup(_resolved(recipe, model, bits, dataset, start), model, bits, dataset, start, init)


def plan_recipe(recipe: Recipe, device: Device) -> tuple[Plan, BaseModel]:
    model = open_model(recipe.model)
    if has_tokenizer(model.tokenizer_folder):
        return set_up(recipe).plan(device), model
    return _plan(
        recipe, model, _start(recipe, model, None), *estimated_examples(recipe, model), 0, device, _SINGLE_PROCESS
    ), model


def _plan(
    recipe: Recipe, model: BaseModel, adapter: Adapter, train: Examples, shift: int, evaluated_tokens: float,
    device: Device, group: ProcessGroup, *libraries: str,
) -> Plan:  # fmt: skip
    order, machine = Order(len(train), recipe.train.batch_size, recipe.seed), recipe.machine
    steps = total_steps(recipe.train, order.steps_per_epoch)

    def work(rank: int, ranks: int) -> Workload:
        return Workload(
            model.architecture,
            _bits(recipe, model),
            *describe_adapter(adapter, model.architecture),
            whole_layers=tuple(n for n, block in enumerate(model.architecture.blocks) if adapter.replaces(block)),
            dropout=recipe.lora.dropout > 0,
            shift=shift,
            examples=train,
            steps=heaviest_steps(train, order, steps, rank, ranks),
            process_bytes=process_bytes(device, *libraries),
            total_tokens=len(train.tokens) * steps / order.steps_per_epoch / ranks,
            evaluated_tokens=evaluated_tokens / ranks,
            usual_steps=usual_steps(train, order, steps, ranks),
        )

    if adapter.tokens and group.size > 1 and machine.split == "layers":
        raise MacftError("new_tokens needs the embedding and the head on one rank. Set machine.split=data.")
    if group.size == 1 or machine.split != "layers":
        plan = make_plan(work(group.rank, group.size), device, machine)
        may_split = group.size > 1 and machine.split == "auto" and not why_not_split(model.architecture, group.size)
        may_split = may_split and not adapter.tokens
        is_short = not plan.fits or (machine.stream == "auto" and plan.runtime.stream > 0)
        if not (may_split and all_gather(group, is_short).any()):
            is_sampled = recipe.task in TASKS and TASKS[recipe.task].samples_completions
            may_keep = group.size == 1 and steps > order.steps_per_epoch and not is_sampled
            return with_spare_room_used(plan, repeats_examples=may_keep)
    return plan_stage(work(0, 1), replace(device, unpacks_from=None), machine, group)


def _start(recipe: Recipe, model: BaseModel, init: Source | None) -> Adapter:
    """Before the weights are fetched, so DoRA's magnitudes have only their sizes."""
    if recipe.method == "full":
        return whole_blocks(model, recipe.lora)
    start = init.adapter if init else new_adapter(model.architecture, recipe.lora, recipe.seed)
    if not start.scales:
        raise MacftError(f"lora.init: {recipe.lora.init} has no LoRA matrices on the model's blocks.")
    if recipe.method == "dora" and any(map(start.adapts_experts, start.scales)):
        raise MacftError("lora.init adapts experts, which cannot have DoRA, as in PEFT.")
    if model.tables and any(
        change and (change.lora or change.table is not None) for change in (model.tables.embedding, model.tables.head)
    ):
        notice("What lora.init changes in the embedding and the head is kept as it is, and is not trained further.")
    return with_magnitudes(start, None) if recipe.method == "dora" else start


def _bits(recipe: Recipe, model: BaseModel) -> int | None:
    return None if recipe.method == "full" else choose_bits(model.architecture, recipe.quantize)


def _template_text(recipe: Recipe, model: BaseModel) -> str:
    """To tell a template's markers among the new tokens."""
    if not recipe.new_tokens:
        return ""
    setting = recipe.data.chat_template
    return (
        str(model.tokenizer.library.chat_template or "") if setting == "auto" else TemplateChoice(model, setting).text
    )


def _existing_labels(model: BaseModel, init: Source | None) -> list[str] | None:
    return (init and init.metadata.labels) or model.architecture.stored_labels


def _resolved(recipe: Recipe, model: BaseModel, bits: int | None, dataset: Dataset, start: Adapter) -> Recipe:
    train, reading = recipe.train, dataset.reading
    per_epoch = math.ceil(len(dataset.train) / train.batch_size)
    changes: dict[str, Any] = {
        "model": model.name,
        "task": dataset.task.name,
        "method": "dora" if start.is_dora else recipe.method,
        "quantize": bits or "none",
        "data.labels": dataset.labels or recipe.data.labels,
        "train.steps": total_steps(train, per_epoch),
    }
    if dataset.valid is None:
        changes["data.valid"] = "none"
    if reading.template:
        changes["data.chat_template"] = reading.template.setting
    if reading.choice:
        changes["data.template_options"] = reading.choice.all_options
    # Chats mixed with long plain text have two limits, which only `auto` can say.
    if not (reading.template and reading.split_texts):
        changes["data.max_length"] = dataset.task.longest_example(reading)
    if train.learning_rate == "auto":
        changes["train.learning_rate"] = dataset.task.learning_rates.default(model.architecture, recipe.method)
    if train.eval_every == "auto":
        rare_enough = max(_MOST_STEPS_BETWEEN_EVALUATIONS, 3 * len(dataset.valid or ()) // train.batch_size)
        changes["train.eval_every"] = math.ceil(per_epoch / math.ceil(per_epoch / rare_enough))
    if train.best_by == "auto":
        changes["train.best_by"] = dataset.task.measure_names[0] if train.score == "none" else "score"
    if train.beta == "auto":  # Earlier runs stored 0.1 for every task.
        changes["train.beta"] = getattr(dataset.task, "beta", 0.1)
    if train.patience == "auto":
        changes["train.patience"] = "none"
    if recipe.lora.init:
        changes |= {f"lora.{key}": value for key, value in settings_of(start, model.architecture).items()}
    return recipe.with_changes(changes)
