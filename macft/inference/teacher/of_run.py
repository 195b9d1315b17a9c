"""Gives examples the logits of the teacher that a run was distilled from, so that the run can be evaluated."""

from collections.abc import Callable
from contextlib import closing
from functools import cache

from macft.adapters.fingerprint import source_fingerprint
from macft.adapters.source import Source
from macft.backends.choice import choose_device
from macft.backends.process_group import SingleProcess
from macft.data.examples import Examples
from macft.errors import MacftError
from macft.inference.teacher.model import check_context, open_teacher
from macft.inference.teacher.parts import PartStore
from macft.inference.teacher.passes import TeacherPasses
from macft.inference.teacher.plan import AnswerSettings, Split, TeacherPlan, plan_teacher
from macft.notices import notice
from macft.ownership.records import TEACHER_LOGITS, run_record
from macft.recipe import Machine


class _NoTeacher(MacftError):
    """The run's teacher is not to be had. The message says why."""


def with_runs_teacher(
    source: Source, examples: Examples, stop_tokens: set[int], machine: Machine, free_memory: Callable[[], None]
) -> Examples:
    """Returns the examples with the teacher's answers and logits or, with a notice, as they are if it is not to be had.

    The run has stored those of its held-out rows. For any others, `free_memory` is called and the teacher is loaded.
    """
    try:
        return _with_runs_teacher(source, examples, stop_tokens, machine, free_memory)
    except _NoTeacher as reason:
        if examples.is_unanswered is not None and examples.is_unanswered.all():
            raise MacftError(f"These rows have no answers, and there is no teacher to write them. {reason}") from None
        notice(f"{reason} So the loss is the cross-entropy of the rows' own answers, and not a KL divergence.")
        return examples


def _with_runs_teacher(
    source: Source, examples: Examples, stop_tokens: set[int], machine: Machine, free_memory: Callable[[], None]
) -> Examples:
    run = source.origin
    record = run_record(run) if run else None
    if not run or not record:
        raise _NoTeacher("Only a run's folder names its teacher.")
    settings = record["settings"]
    fingerprint = record["fingerprints"]["teacher"]
    split = Split.all_of(examples)

    @cache
    def teacher() -> Source:
        try:
            opened = open_teacher(settings["teacher"], source.model)
            is_same = source_fingerprint(opened) == fingerprint
        except MacftError as error:
            raise _NoTeacher(f"The run's teacher cannot be opened. {error}") from None
        if not is_same:
            raise _NoTeacher(f"The run's teacher, {settings['teacher']}, has changed since.")
        check_context(opened, examples)
        return opened

    max_length = source.metadata.max_length or source.model.spec.max_position_embeddings
    if examples.has_unanswered:
        max_length = min(max_length, teacher().model.spec.max_position_embeddings)
    answering = AnswerSettings(settings["train.max_new_tokens"], max_length, tuple(sorted(stop_tokens)))

    def make_plan() -> TeacherPlan:
        opened = teacher()
        free_memory()
        return plan_teacher(opened, [split], answering, choose_device(machine), machine)

    store = PartStore([run / TEACHER_LOGITS])
    with closing(TeacherPasses(make_plan, fingerprint, source.model, store, SingleProcess())) as passes:
        return passes.with_logits(passes.with_answers(split, answering))
