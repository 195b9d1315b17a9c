"""Describes a training run to the planner, and chooses between data parallelism and pipeline parallelism."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from macft.adapters.adapter import Adapter
from macft.backends.choice import process_bytes
from macft.backends.devices import Device
from macft.backends.process_group import ProcessGroup, all_gather
from macft.data.batching.distinct import distinct_examples
from macft.data.batching.order import DataOrder, order_of
from macft.data.batching.prefix_groups import PrefixGroups
from macft.data.batching.ranks import assign_to_ranks
from macft.data.examples import Examples
from macft.errors import MacftError
from macft.models.spec import ModelSpec
from macft.planning.headroom import with_headroom_spent
from macft.planning.images import ImageWork
from macft.planning.kv_cache import with_kv_cache
from macft.planning.pipeline_stages import plan_stage, why_not_pipeline
from macft.planning.planner import Plan, make_plan
from macft.planning.workload import (
    Validation,
    Workload,
    adapter_size,
    expert_lora_size,
    heaviest_steps,
    token_label_count,
    typical_steps,
)
from macft.recipe import Recipe
from macft.tasks.registry import TASKS
from macft.tasks.task import Task
from macft.training.schedule import total_steps


@dataclass(frozen=True)
class PlanInputs:
    """All that the memory and the duration of a run depend on, apart from the hardware."""

    recipe: Recipe
    spec: ModelSpec
    bits: int | None
    adapter: Adapter
    examples: Examples
    shift: int
    """As `Task.shift`."""
    evaluated_tokens: float = 0
    """The tokens in all of the run's passes over `examples` that have no gradient."""
    validation: Validation | None = None
    prefix_groups: PrefixGroups | None = None
    image_work: ImageWork | None = None
    extra_libraries: tuple[str, ...] = ()
    """The modules that the run will import later, whose memory counts too."""

    @property
    def task_type(self) -> type[Task]:
        """The recipe's task. While that is `auto`, the defaults of the interface stand in for it."""
        return TASKS.get(self.recipe.task, Task)

    @cached_property
    def order(self) -> DataOrder:
        batch_size = self.recipe.train.batch_size
        by_row = self.task_type.steps_by_row
        return order_of(self.examples, batch_size, self.recipe.seed, by_row=by_row, groups=self.prefix_groups)


def plan_training(inputs: PlanInputs, device: Device, process_group: ProcessGroup) -> Plan:
    """Returns this rank's plan. With `machine.split=auto`, the layers are split only if a rank cannot hold them all."""
    machine = inputs.recipe.machine
    wants_pipeline = process_group.size > 1 and machine.split == "layers"
    if wants_pipeline and inputs.adapter.tokens:
        raise MacftError("new_tokens needs the embedding and the head on one rank. Set machine.split=data.")
    if wants_pipeline and inputs.adapter.adapts_tower(inputs.spec):
        raise MacftError("lora.vision needs the whole model on each rank. Set machine.split=data.")

    if not wants_pipeline:
        workload = _workload(inputs, device, process_group.rank, process_group.size)
        plan = make_plan(workload, device, machine)
        if not _falls_back_to_pipeline(inputs, plan, process_group):
            repeats_examples = process_group.size == 1 and _repeats_examples(inputs)
            return with_headroom_spent(plan, repeats_examples=repeats_examples)

    # Every stage of a pipeline sees all of the examples.
    workload = _workload(inputs, device, rank=0, world_size=1)
    return plan_stage(workload, replace(device, unpacks_from=None), machine, process_group)


def plan_training_on_completions(task: Task, inputs: PlanInputs, device: Device, process_group: ProcessGroup) -> Plan:
    """Plans a task that samples its completions, as if each step had the longest that could be sampled."""
    settings = inputs.recipe.train
    if inputs.recipe.machine.split == "layers" and process_group.size > 1:
        raise MacftError("GRPO needs the whole model on each rank, to sample completions. Set machine.split=data.")
    worst_case = task.longest_step(inputs.examples, settings, inputs.spec)
    recipe = inputs.recipe.with_changes({"train.batch_size": len(worst_case), "machine.split": "data"})
    inputs = replace(inputs, recipe=recipe, examples=worst_case, prefix_groups=None)
    plan = plan_training(inputs, device, process_group)
    prompts_per_rank = math.ceil(settings.batch_size / process_group.size)
    return with_kv_cache(plan, prompts_per_rank * settings.group_size)


def _workload(inputs: PlanInputs, device: Device, rank: int, world_size: int) -> Workload:
    """Describes the work of one rank among `world_size` that share out the examples."""
    spec = inputs.spec
    examples = inputs.examples
    order = inputs.order
    steps = total_steps(inputs.recipe.train, order.steps_per_epoch)
    epoch_tokens = float(order.mean_counts @ examples.lengths.sum(axis=1))
    trained_parameters, trained_layers = adapter_size(inputs.adapter, spec)
    fully_tuned_layers = [index for index, block in enumerate(spec.blocks) if inputs.adapter.fully_trains(block)]

    def local_part(step: list[int]) -> list[int]:
        if inputs.task_type.couples_examples:
            step = distinct_examples(examples, step).indices
        parts = assign_to_ranks(examples, step, world_size, shares_prefixes=not spec.family.is_encoder)
        return parts[rank] or parts[0]  # A small step may leave this rank nothing.

    validation = inputs.validation
    if validation:
        validation = validation._replace(tokens=validation.tokens / world_size)
    return Workload(
        spec=spec,
        bits=inputs.bits,
        trained_parameters=trained_parameters,
        trained_layer_count=trained_layers,
        token_labels=token_label_count(inputs.adapter, spec),
        expert_lora_parameters=expert_lora_size(inputs.adapter),
        fully_trained_layers=tuple(fully_tuned_layers),
        dropout=inputs.recipe.lora.dropout > 0,
        has_soft_targets=inputs.recipe.teacher is not None,
        couples_examples=inputs.task_type.couples_examples,
        is_data_parallel=world_size > 1,
        shift=inputs.shift,
        examples=examples,
        steps=[local_part(step) for step in heaviest_steps(examples, order, steps)],
        process_bytes=process_bytes(device, *inputs.extra_libraries),
        total_tokens=epoch_tokens * steps / order.steps_per_epoch / world_size,
        evaluated_tokens=inputs.evaluated_tokens / world_size,
        validation=validation,
        image_work=inputs.image_work,
        typical_steps=[local_part(step) for step in typical_steps(order, steps)],
    )


def _falls_back_to_pipeline(inputs: PlanInputs, data_parallel_plan: Plan, process_group: ProcessGroup) -> bool:
    """Tells whether the layers may be split, and some rank lacks the memory for them all. All ranks agree on it."""
    machine = inputs.recipe.machine
    if process_group.size == 1 or machine.split != "auto":
        return False
    if why_not_pipeline(inputs.spec, process_group.size) or inputs.adapter.tokens:
        return False
    if inputs.adapter.adapts_tower(inputs.spec):
        return False
    has_to_stream = machine.stream == "auto" and data_parallel_plan.runtime.stream > 0
    lacks_memory = has_to_stream or not data_parallel_plan.fits
    return bool(all_gather(process_group, lacks_memory).any())


def _repeats_examples(inputs: PlanInputs) -> bool:
    """Tells whether the same tokens come up again, so that caching the frozen layers' output can pay."""
    if inputs.task_type.samples_completions:
        return False
    order = inputs.order
    steps = total_steps(inputs.recipe.train, order.steps_per_epoch)
    epochs_to_recur = 1 / order.mean_counts.max()
    return bool(steps > epochs_to_recur * order.steps_per_epoch)
