"""Plans a teacher's pass: its memory, its time and the disk space of its logits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from macft.adapters.source import Source
from macft.backends.choice import process_bytes
from macft.backends.devices import Device
from macft.backends.memory_model import FLOAT32_BYTES
from macft.data.batching.order import DataOrder
from macft.data.examples import ExampleBuilder, Examples, Tokens
from macft.files import readable
from macft.inference.teacher.parts import MAX_PART_TOKENS
from macft.planning.advice import longest_that_fits
from macft.planning.duration import Rates, run_seconds
from macft.planning.kv_cache import free_bytes_between_steps, kv_cache_budget, with_kv_cache
from macft.planning.memory import BYTES_PER_TRAINED_PARAMETER
from macft.planning.planner import Plan, make_plan
from macft.planning.workload import Workload
from macft.recipe import Machine
from macft.tasks.common.loss_positions import target_counts
from macft.tasks.common.unanswered import answer_limits, unanswered_among, with_longest_answers

TOP_TOKENS = 64
"""How many of the teacher's likeliest tokens are kept at each loss position."""
_BYTES_PER_POSITION = 4 * (2 * TOP_TOKENS + 1)  # Each token's id and log-probability, and that of the rest.
_TOKENS_OF_LONGEST_EXAMPLES = 1 << 14


class Split(NamedTuple):
    """Training or validation examples, and those of them that the teacher is to read."""

    examples: Examples
    indices: np.ndarray
    """In ascending order."""

    @property
    def unanswered(self) -> np.ndarray:
        """Those of `indices` that wait for the teacher's answer."""
        return unanswered_among(self.examples, self.indices)

    @staticmethod
    def all_of(examples: Examples) -> "Split":
        return Split(examples, np.arange(len(examples)))

    @staticmethod
    def reached(examples: Examples, order: DataOrder, steps: int) -> "Split":
        """Returns the training examples that a run of this many steps reaches."""
        return Split(examples, np.sort(order.reached(steps).indices))


class AnswerSettings(NamedTuple):
    """What ends the teacher's answers."""

    max_new_tokens: int
    max_length: int
    """The most tokens in a prompt and its answer together, for the student and for the teacher."""
    stop_tokens: tuple[int, ...] = ()
    """Those at which the student will stop."""

    def limits(self, examples: Examples) -> np.ndarray:
        """Returns the most tokens in each example's answer: (examples,)."""
        return answer_limits(examples, self.max_new_tokens, self.max_length)

    def with_longest_answers(self, split: Split) -> Examples:
        return with_longest_answers(split.examples, split.indices, self.limits(split.examples))


@dataclass(frozen=True)
class TeacherPlan:
    """How a teacher will run. Each answer that it has to write counts as if it ran to its limit."""

    teacher: Source
    plan: Plan
    tokens: int
    """How many it reads."""
    positions: int
    """The loss positions, whose top logits are stored."""
    answers: int
    answer_tokens: int

    @property
    def logits_bytes(self) -> int:
        return self.positions * _BYTES_PER_POSITION

    def seconds(self, rates: Rates, ranks: int = 1) -> float:
        """Predicts the time of the answers and the logits. A download comes on top."""
        return (run_seconds(self.plan, rates) + self._decoding_seconds(rates)) / ranks

    def longest_that_fits(self) -> int:
        """Returns the most tokens that one example may have, or 0 if no length fits."""
        return longest_that_fits(self.plan, _for_teacher(Machine()))

    def does_not_fit_message(self) -> str:
        plan = self.plan
        return (
            f"The teacher does not fit, even streamed from disk: it needs {readable(plan.footprint.total)}, and the "
            f"budget on {plan.device.description} is {readable(plan.device.budget)}. "
            "Lower data.max_length, or name a quantized copy of it as teacher."
        )

    def _decoding_seconds(self, rates: Rates) -> float:
        """Counts each decoding step as a forward pass of one token for each answer that is under way."""
        if not self.answers:
            return 0.0
        plan = self.plan
        budget = kv_cache_budget(plan.workload.spec, plan.device, free_bytes_between_steps(plan))
        longest = int(plan.workload.examples.lengths.max())
        rows = max(count for count in range(1, min(self.answers, budget.max_rows) + 1) if budget.fits(count, longest))
        builder = ExampleBuilder()
        for row in range(rows):
            builder.add(row, Tokens([row, row], bytearray([0, 1])))  # The second token is only predicted.
        one_step = replace(
            plan.workload,
            examples=builder.build(),
            typical_steps=[list(range(rows))],
            evaluated_tokens=2 * self.answer_tokens,
        )
        return run_seconds(replace(plan, workload=one_step), rates)


class _Sample:
    """A few of the examples, from any split, in the steps that the planner takes."""

    def __init__(self) -> None:
        self.builder = ExampleBuilder()
        self.steps: list[list[int]] = []

    def add_step(self, examples: Examples, indices: np.ndarray, max_tokens: int) -> None:
        """Adds the first of these examples, as many as have at most `max_tokens` together, but at least one."""
        ends = np.cumsum(examples.lengths[indices, 0])
        count = max(1, int(np.searchsorted(ends, max_tokens, "right")))
        first = sum(map(len, self.steps))
        for number, index in enumerate(indices[:count].tolist(), first):
            (span,) = examples.spans(index)
            self.builder.add(
                number, Tokens(examples.tokens[span].tolist(), bytearray(examples.loss_mask[span].tobytes()))
            )
        self.steps.append(list(range(first, first + count)))


def plan_teacher(
    teacher: Source, splits: Sequence[Split], answering: AnswerSettings, device: Device, machine: Machine
) -> TeacherPlan:
    """Chooses the fastest settings that fit. A teacher that is too large is streamed, and never quantized for that."""
    sample = _Sample()
    tokens = 0
    prompt_tokens = 0
    positions = 0
    answers = 0
    answer_tokens = 0
    for split in splits:
        examples = answering.with_longest_answers(split)
        lengths = examples.lengths[:, 0]
        counts = target_counts(examples)
        unanswered = split.unanswered
        tokens += int(lengths[split.indices].sum())
        prompt_tokens += int((lengths - counts)[unanswered].sum())
        positions += int(counts[split.indices].sum())
        answers += len(unanswered)
        answer_tokens += int(counts[unanswered].sum())

        longest_first = split.indices[np.argsort(-lengths[split.indices], kind="stable")]
        sample.add_step(examples, split.indices, MAX_PART_TOKENS)
        sample.add_step(examples, longest_first, _TOKENS_OF_LONGEST_EXAMPLES)

    adapter_bytes = FLOAT32_BYTES * sum(tensor.size for tensor in teacher.adapter.tensors.values())
    # A forward pass needs no more memory than training the last block alone, with that block recomputed.
    workload = Workload(
        spec=teacher.model.spec,
        bits=teacher.bits,
        trained_parameters=adapter_bytes // BYTES_PER_TRAINED_PARAMETER,
        trained_layer_count=1,
        dropout=False,
        has_soft_targets=True,  # Finding the top tokens takes less than that loss.
        shift=1,
        examples=sample.builder.build(),
        steps=sample.steps,
        total_tokens=0,
        process_bytes=process_bytes(device),
        evaluated_tokens=tokens + prompt_tokens,
        typical_steps=sample.steps[:1],
    )
    plan = make_plan(workload, device, _for_teacher(machine))
    if machine.micro_batch_tokens != "auto":  # A user may have lowered it to keep a Mac's display responsive.
        tokens_at_once = min(machine.micro_batch_tokens, plan.runtime.micro_batch_tokens)
        plan = replace(plan, runtime=replace(plan.runtime, micro_batch_tokens=tokens_at_once))
    if answers and plan.fits:
        plan = with_kv_cache(plan, min(answers, kv_cache_budget(workload.spec, plan.device, 0).max_rows))
    return TeacherPlan(teacher, plan, tokens, positions, answers, answer_tokens)


def _for_teacher(machine: Machine) -> Machine:
    """Leaves out the settings that may have been chosen for the student. Only `stream=true` holds for both."""
    stream = True if machine.stream is True else "auto"
    changes = {"stream": stream, "recompute": True, "offload": False, "compile": False}
    return machine.model_copy(update=changes | {"micro_batch_tokens": "auto", "loss_chunk": "auto"})
