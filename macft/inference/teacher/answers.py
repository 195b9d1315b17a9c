"""Loads a model that runs before training, and has it answer prompts: a teacher, or a replay's starting model."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np

from macft.adapters.adapter import Tensors
from macft.backends.decoding.sampling import Sampling
from macft.backends.load_spec import LoadSpec
from macft.backends.process_group import ProcessGroup, SingleProcess
from macft.backends.self_check.runner import self_checked
from macft.data.examples import Examples
from macft.inference.generation.completions import TextCompletion
from macft.inference.generation.generator import generate_in_order
from macft.inference.teacher.plan import AnswerSettings, TeacherPlan
from macft.models.tokenization.tokenizer import Tokenizer
from macft.planning.fallback import leaner
from macft.planning.kv_cache import free_bytes_between_steps
from macft.runtime.engine import Engine


def load_teacher(planned: TeacherPlan) -> Engine:
    """Loads the whole model on this rank, as planned."""
    teacher = planned.teacher
    plan = planned.plan
    device = self_checked(plan.device, streams=plan.runtime.stream > 0)
    return Engine(
        LoadSpec(teacher.model.weights(teacher.bits), teacher.adapter, device, True, placement=plan.placement),
        plan.runtime,
        lambda runtime: leaner(runtime, plan),
        SingleProcess(),
        free_bytes=free_bytes_between_steps(plan),
        max_eval_tokens=plan.largest_tokens,
    )


def greedy_answers(
    engine: Engine,
    tokenizer: Tokenizer,
    examples: Examples,
    indices: np.ndarray,
    settings: AnswerSettings,
    other_stop_tokens: Collection[int] = (),
) -> Iterator[list[int]]:
    """Generates in batches, and yields the answer to each of these unanswered examples, in order.

    An answer has its end token, unless it was cut at its limit. `other_stop_tokens` end it too.
    """
    limits = settings.limits(examples)
    stop_tokens = {*settings.stop_tokens, *other_stop_tokens}

    def start(index: int) -> TextCompletion:
        (sequence,) = examples.sequences(index)
        return TextCompletion(sequence[:-1].tolist(), stop_tokens, Sampling(int(limits[index])), tokenizer)

    for index, completion in zip(indices, generate_in_order(engine, map(start, indices))):
        answer = completion.generated
        if completion.stop_token in settings.stop_tokens:
            answer.append(completion.stop_token)
        elif completion.stop_token is not None:
            # The student would not stop at that token, so the answer ends as the student's template ends one.
            (sequence,) = examples.sequences(index)
            answer.append(int(sequence[-1]))
        yield answer


def gather_answers(local_answers: Iterable[list[int]], count: int, longest: int, group: ProcessGroup) -> Tensors:
    """Gives every rank all `count` answers, end to end as `tokens`, and their `lengths`.

    The ranks take the answers in turn, so that this one has every `group.size`-th, from `group.rank` on.
    """
    table = np.zeros((count, longest), np.int32)
    lengths = np.zeros(count, np.int32)
    for answer, row in zip(local_answers, range(group.rank, count, group.size), strict=True):
        table[row, : len(answer)] = answer
        lengths[row] = len(answer)

    table = group.all_reduce(table)
    lengths = group.all_reduce(lengths)
    is_in_answer = np.arange(longest) < lengths[:, None]
    return {"tokens": table[is_in_answer], "lengths": lengths}
