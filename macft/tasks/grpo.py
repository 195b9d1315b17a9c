"""Group relative policy optimization (Shao et al., 2024), with the loss that TRL calls `dapo`.

An example is a prompt, then the row's own answer if it has one, and then an end token. What is trained on is drawn
anew in each step.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from macft.data.batching.objectives import Advantages, padded
from macft.data.chat.chat_tokens import encode_chats
from macft.data.chat.prompt_rows import PromptColumns, prompt_columns
from macft.data.chat.replies import Replies
from macft.data.examples import ExampleBuilder, Examples, Tokens
from macft.data.reading import columns as names
from macft.data.reading.by_file import ByFile
from macft.data.reading.columns import find_column
from macft.data.reading.rows import Row
from macft.data.reading.shapes import columns_of
from macft.recipe import SCORERS, Data
from macft.tasks.questions import question_of
from macft.tasks.reading import Reading
from macft.tasks.scorers import Scorer
from macft.tasks.sft import Supervised
from macft.tasks.task import trained_tokens

_ADDED_TO_SPREAD = 1e-4


@dataclass(frozen=True)
class GroupRelative(Supervised):
    """The loss on one step's answers. With no `advantages`, each counts as 1, which is enough to try their size."""

    beta: float = 0.0
    temperature: float = 1.0
    advantages: np.ndarray | None = None
    reference: Mapping[int, np.ndarray] = field(default_factory=dict)
    """By example, its tokens' log-probabilities under the model that the run began with."""
    measure_names, main_measure = ("reward",), "reward"

    @property
    def total_names(self) -> tuple[str, ...]:
        return ("loss", "kl") if self.beta else ("loss",)

    def objective(self, examples: Examples, part: Sequence[int], step: Sequence[int], size: int) -> Advantages:
        targets = trained_tokens(examples, part)
        own = np.ones(len(part)) if self.advantages is None else self.advantages[list(part)]
        # Answers that need no backward pass still count among the step's tokens.
        weights = np.full(sum(map(len, targets)), 1 / np.count_nonzero(examples.trained))
        reference = np.concatenate([self.reference[index] for index in part]) if self.reference else weights
        values = weights, np.repeat(own, list(map(len, targets))), reference
        weights, advantages, reference = (padded(column.astype(np.float32), size) for column in values)
        beta, flat = self.beta if self.reference else 0.0, padded(np.concatenate(targets), size)
        return Advantages(flat, weights, advantages, reference, beta, temperature=self.temperature)

    def rewarded(self, rewards: np.ndarray) -> tuple["GroupRelative", list[int]]:
        """From [prompts, answers]: the task, and the answers that have a gradient."""
        differs = rewards.max(axis=1, keepdims=True) > rewards.min(axis=1, keepdims=True)
        centred = (rewards - rewards.mean(axis=1, keepdims=True)) * differs
        advantages = (centred / (rewards.std(axis=1, ddof=1, keepdims=True) + _ADDED_TO_SPREAD)).ravel()
        return replace(self, advantages=advantages), np.flatnonzero((advantages != 0) | (self.beta > 0)).tolist()


def read_prompted(reading: Reading, sample: list[Row], rows: Iterable[Row]) -> Examples:
    settings, builder = reading.settings, ExampleBuilder()
    columns_for = ByFile(sample, settings, _prompt_and_answer_columns)

    def read(row: Row) -> tuple[Tokens, int]:
        columns, answer = columns_for(row)
        description = f"prompts in {columns.prompt or columns.chats}" + (f", answers in {answer}" if answer else "")
        chat, has_answer = columns.read(row, answer, settings.chat_template != "raw")
        row.used.update(row.fields)  # A reward may read any of them.
        reading.shapes[description] += 1
        chat.context_only = set(range(len(chat.messages) - 1))
        ((*_, last),) = encode_chats(reading.model.tokenizer, [reading.turns(chat)])
        start = last.trained.find(1)
        ids = last.ids if has_answer else last.ids[:start] + last.ids[-1:]
        return Tokens(ids, bytearray(start) + b"\1" * (len(ids) - start)), 4 * len(ids)

    for group in reading.in_groups(rows, read):
        for number, tokens in group:
            if reading.has_room(tokens):
                builder.add(number, tokens)
            else:
                reading.skip_too_long(number, tokens.trained.find(1) + 1)
    return builder.build()


def _prompt_and_answer_columns(sample: Sequence[Row], settings: Data) -> tuple[PromptColumns, str | None]:
    columns = prompt_columns(sample, settings)
    others = [column for column in columns_of(sample) if column not in (columns.prompt, columns.chats)]
    answer = find_column(others, names.COMPLETION, "completion_column", settings.completion_column)
    return columns, answer or find_column(others, ("ground_truth", "solution"), "completion_column")


def rewardable(reading: Reading, examples: Examples, rewards: Sequence[object]) -> Examples:
    """Without the rows that lack what a reward compares with."""
    scorers = [Scorer(name) for name in rewards if isinstance(name, str) and name in SCORERS]
    replies, kept = Replies(reading.model.tokenizer, reading.template), np.ones(len(examples), bool)
    for index in range(len(examples)) if scorers else ():
        question = question_of(examples, index, reading.model.tokenizer)
        expected = replies.plain(question.prompt, question.expected or "")
        if unsuited := next((scorer for scorer in scorers if not scorer.can_score(expected)), None):
            lack = unsuited.lack if expected else "is missing"
            reading.skip(int(examples.rows[index]), f"its own answer {lack}, and the reward {unsuited.name} needs that")
            kept[index] = False
    return examples.take(kept)


def longest_step(
    prompts: Examples, count: int, group_size: int, new_tokens: int, context: int, vocab_size: int
) -> Examples:
    """For planning: the longest prompts, each with answers that share nothing and never end by themselves."""
    builder = ExampleBuilder()
    lengths = prompts.lengths[:, 0] - np.add.reduceat(prompts.trained, prompts.offsets[:-1], dtype=np.int64)
    for index in np.argsort(-lengths, kind="stable")[:count].tolist():
        prompt = prompts.sequences(index)[0][: lengths[index]].tolist()
        size = min(new_tokens, context - len(prompt))
        for member in range(group_size):
            answer = [(index * group_size + member) % vocab_size] * size
            builder.add(index, Tokens(prompt + answer, bytearray(len(prompt)) + b"\1" * size))
    return builder.build()
