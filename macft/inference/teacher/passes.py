"""A teacher's two passes over the examples: one writes the missing answers, and one finds its top logits.

Both go part by part, and compute only the parts that are not stored. The teacher is loaded for the first of those.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from macft.adapters.adapter import Tensors
from macft.backends.process_group import ProcessGroup
from macft.data.batching.objectives import TopK
from macft.data.batching.ranks import assign_to_ranks
from macft.data.examples import Examples
from macft.data.teacher_logits import NOT_COMPUTED, Part, TeacherLogits, read_part
from macft.errors import MacftError, counted
from macft.inference.generation.generator import not_finite_error
from macft.inference.teacher.answers import gather_answers, greedy_answers, load_teacher
from macft.inference.teacher.parts import PartStore, find_or_compute, in_parts, part_name
from macft.inference.teacher.plan import TOP_TOKENS, AnswerSettings, Split, TeacherPlan
from macft.models.base import BaseModel
from macft.notices import notice, say, tracked
from macft.runtime.engine import Engine
from macft.tasks.common.loss_positions import sequence_spans, target_counts
from macft.tasks.common.unanswered import with_answers

_Compute = Callable[[Examples, np.ndarray], Tensors]
"""Computes the part for some of the examples."""
_MAX_SHARE_CUT_OFF = 0.25


class TeacherPasses:
    """Computes for one student what it needs of one teacher. All ranks make the same calls, and share the work."""

    def __init__(
        self,
        make_plan: Callable[[], TeacherPlan],
        fingerprint: str,
        student: BaseModel,
        store: PartStore,
        process_group: ProcessGroup,
    ) -> None:
        """`make_plan` is called only if the teacher has to run. `fingerprint` is its `source_fingerprint`."""
        self._make_plan = make_plan
        self._fingerprint = fingerprint
        self._store = store
        self._group = process_group
        self._tokenizer = student.tokenizer
        # Either head may be padded beyond the tokenizer. Those rows count among the rest.
        vocab_size = min(student.spec.vocab_size, max(student.tokenizer.library.get_vocab().values()) + 1)
        self._top_k = TopK(min(TOP_TOKENS, vocab_size - 1), vocab_size)
        self._engine: Engine | None = None
        self._teacher_stops: set[int] = set()
        self.part_names: set[str] = set()
        """The parts that have been used."""

    def close(self) -> None:
        """Frees the teacher."""
        if self._engine:
            self._engine.close()
            self._engine = None

    def with_answers(self, split: Split, settings: AnswerSettings) -> Split:
        """Gives the examples that have no answer the teacher's greedy one."""
        examples = split.examples
        unanswered = split.unanswered
        if not len(unanswered):
            return split
        longest = examples.lengths[:, 0] + settings.limits(examples)
        parts = self._parts(
            "answers", settings, examples, in_parts(unanswered, longest[unanswered]), partial(self._answer, settings)
        )
        arrays = list(map(read_part, parts))
        answers = np.concatenate([part["tokens"] for part in arrays])
        lengths = np.concatenate([part["lengths"] for part in arrays])

        last_tokens = answers[np.cumsum(lengths) - 1]
        cut_off = int(np.count_nonzero(~np.isin(last_tokens, settings.stop_tokens)))
        if cut_off > _MAX_SHARE_CUT_OFF * len(lengths):
            notice(
                f"{cut_off:,} of the teacher's {counted(len(lengths), 'answer')} were cut off, at "
                f"train.max_new_tokens={settings.max_new_tokens} or data.max_length, so they do not teach how to end."
            )
        return Split(with_answers(examples, unanswered, answers, lengths), split.indices)

    def with_logits(self, split: Split) -> Examples:
        """Returns the examples with their `teacher_logits`."""
        examples = split.examples
        indices_by_part = in_parts(split.indices, examples.lengths[split.indices, 0])
        parts = self._parts("logits", (), examples, indices_by_part, self._top_tokens)

        counts = target_counts(examples)
        part_of_example = np.full(len(examples), NOT_COMPUTED)
        starts = np.zeros(len(examples), np.int64)
        for number, indices in enumerate(indices_by_part):
            part_of_example[indices] = number
            starts[indices] = np.cumsum(counts[indices]) - counts[indices]
        return replace(examples, teacher_logits=TeacherLogits(parts, part_of_example, starts, counts))

    def _parts(
        self,
        kind: str,
        settings: Sequence[object],
        examples: Examples,
        indices_by_part: list[np.ndarray],
        compute: _Compute,
    ) -> list[Part]:
        """Returns the parts with this kind of result for these examples. `settings` are what else it depends on."""
        identity = (self._fingerprint, self._top_k.count, self._top_k.vocab_size, *settings)
        parts: list[Part] = []

        def finish_each() -> Iterator[np.ndarray]:
            for indices in indices_by_part:
                name = part_name(kind, identity, examples, indices)
                self.part_names.add(name)
                parts.append(find_or_compute(self._store, name, partial(compute, examples, indices), self._group))
                yield indices

        finished_examples = chain.from_iterable(finish_each())
        total = sum(map(len, indices_by_part))
        self._run_with_progress(finished_examples, total, f"The teacher's {kind}")
        return parts

    def _run_with_progress(self, work: Iterator[object], total: int, title: str) -> None:
        """Goes through the work. It shows progress only once the teacher is loaded, and so none if all is stored."""
        done = 0
        for _ in work:
            done += 1
            if self._engine:
                break
        if self._engine:
            for _ in tracked(chain(range(done), work), total, title):
                pass

    def _answer(self, settings: AnswerSettings, examples: Examples, indices: np.ndarray) -> Tensors:
        """Returns these examples' answers, end to end as `tokens`, and their `lengths`."""
        engine = self._loaded_engine()
        local_indices = indices[self._group.rank :: self._group.size]
        answers = greedy_answers(engine, self._tokenizer, examples, local_indices, settings, self._teacher_stops)
        longest = int(settings.limits(examples)[indices].max())
        return gather_answers(answers, len(indices), longest, self._group)

    def _top_tokens(self, examples: Examples, indices: np.ndarray) -> Tensors:
        """Returns the fields of a `TopTokens` for these examples' loss positions."""
        engine = self._loaded_engine()
        counts = [np.count_nonzero(examples.loss_mask[span]) for span in sequence_spans(examples, indices.tolist())]
        position_count = sum(counts)
        positions_of = dict(zip(indices.tolist(), np.split(np.arange(position_count), np.cumsum(counts)[:-1])))
        tokens = np.zeros((position_count, self._top_k.count), np.int32)
        log_probs = np.zeros((position_count, self._top_k.count + 1), np.float32)
        local_indices = assign_to_ranks(examples, indices.tolist(), self._group.size, shares_prefixes=True)[
            self._group.rank
        ]

        def fill() -> np.ndarray:
            for batch_indices, top in engine.top_tokens(examples, local_indices, self._top_k):
                positions = np.concatenate([positions_of[index] for index in batch_indices])
                tokens[positions] = top.tokens
                log_probs[positions] = top.log_probs
            return log_probs

        engine.retry_on_overflow(partial(engine.retry_on_oom, fill))
        summed_log_probs = self._group.all_reduce(log_probs)
        if not np.isfinite(summed_log_probs).all():
            raise MacftError(f"teacher: {not_finite_error(engine)}")
        return {"tokens": self._group.all_reduce(tokens), "log_probs": summed_log_probs}

    def _loaded_engine(self) -> Engine:
        if self._engine:
            return self._engine
        planned = self._make_plan()
        teacher = planned.teacher
        plan = planned.plan
        if not plan.fits:
            raise MacftError(planned.does_not_fit_message())
        say(f"Running the teacher on {planned.tokens:,} tokens, for its top {self._top_k.count} logits.")
        if plan.runtime.stream:
            block_count = len(plan.workload.layers)
            notice(f"{plan.runtime.stream} of the teacher's {block_count} blocks are read from disk in each pass.")

        # A row that only pads the teacher's head is no token that the student could read.
        padding = range(self._top_k.vocab_size, teacher.model.spec.vocab_size)
        self._teacher_stops = teacher.model.tokenizer.model_stops.union(padding)
        self._engine = load_teacher(planned)
        return self._engine
