"""Group relative policy optimization (Shao et al., 2024), with the loss that TRL calls `dapo`.

An example is a prompt, then the row's own answer if it has one, and then an end token. What is trained on is drawn
anew in each step.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from macft.adapters.source import AdapterMetadata
from macft.data.batching.objectives import Array, Framework, TokenLoss, Totals, padded
from macft.data.chat.chat_tokens import encode_chats
from macft.data.chat.prompt_rows import PromptColumns, prompt_columns
from macft.data.chat.replies import Replies
from macft.data.examples import ExampleBuilder, Examples, Tokens
from macft.data.reading import columns as names
from macft.data.reading.by_file import ByFile
from macft.data.reading.columns import find_column
from macft.data.reading.rows import Row
from macft.data.reading.shapes import columns_of
from macft.recipe import SCORERS, Data, Recipe, Train
from macft.tasks.questions import question_of
from macft.tasks.reading import Reading
from macft.tasks.scorers import Scorer
from macft.tasks.sft import Supervised
from macft.tasks.task import LearningRates, StepBatch, StepContext, Task, target_counts, target_tokens

_ADDED_TO_STD = 1e-4


@dataclass(frozen=True)
class GrpoLoss(TokenLoss):
    weights: np.ndarray
    """[positions]: what averages over all completion tokens of the step."""
    advantages: np.ndarray
    reference_log_probs: np.ndarray | None
    beta: float

    def loss(self, framework: Framework, log_probs: Array) -> Totals:
        xp = framework.xp
        weights = framework.upload(self.weights)
        # Each completion is trained on once, by the model that sampled it. So the ratio is 1, and needs no clipping.
        ratios = xp.exp(log_probs - framework.stop_gradient(log_probs))
        policy_loss = -(weights * ratios * framework.upload(self.advantages)).sum()
        if self.reference_log_probs is None:
            return {"loss": policy_loss}
        is_real = weights > 0  # At a padded position, the exponential could overflow.
        log_ratios = (framework.upload(self.reference_log_probs) - log_probs) * is_real
        kl = (weights * ratios * (xp.expm1(log_ratios) - log_ratios)).sum()
        return {"loss": policy_loss + self.beta * kl, "kl": kl}


@dataclass(frozen=True)
class Grpo(Supervised):
    beta: float = 0.0
    temperature: float = 1.0
    advantages: np.ndarray | None = None
    """For each of one step's completions. Without them each counts as 1, which is enough to measure their memory."""
    reference_log_probs: Mapping[int, np.ndarray] = field(default_factory=dict)
    """By completion, under the starting model."""

    name = "grpo"
    description = "learning from rewards (GRPO)"
    learning_rates = LearningRates(adapter=(1e-4, 1e-5), full=(5e-6, 1e-6))
    measure_names = ("reward",)
    main_measure = "reward"
    step_runs_model = True
    samples_completions = True

    @classmethod
    def read_split(cls, reading: Reading, sample: list[Row], rows: Iterable[Row]) -> Examples:
        return _read_prompts(reading, sample, rows)

    @classmethod
    def trainable(cls, reading: Reading, examples: Examples, recipe: Recipe) -> Examples:
        return _rewardable(reading, examples, recipe.reward)

    @classmethod
    def for_training(cls, settings: Train, labels: list[str] | None, train: Examples) -> Task:
        beta = 0.0 if settings.beta == "auto" else settings.beta
        return cls(beta, settings.temperature)

    @classmethod
    def for_scoring(cls, metadata: AdapterMetadata) -> Task:
        return _OwnAnswers()

    @property
    def total_names(self) -> tuple[str, ...]:
        return ("loss", "kl") if self.beta else ("loss",)

    def step_batch(self, context: StepContext, indices: list[int]) -> StepBatch:
        rollouts = context.roll_out(indices)
        rewards = rollouts.rewards
        advantages = group_advantages(rewards)
        task = replace(self, advantages=advantages)
        if self.beta:
            task = replace(task, reference_log_probs=context.reference_log_probs(task, rollouts.examples))
        has_gradient = (advantages != 0) | (self.beta > 0)
        metrics = {
            "reward": float(rewards.mean()),
            "reward_std": float(rewards.std(axis=1, ddof=1).mean()),
            "answer_tokens": float(target_counts(rollouts.examples).mean()),
            "cut_answers": int(rollouts.is_truncated.sum()),
            "equal_groups": int(np.count_nonzero(np.ptp(rewards, axis=1) == 0)),
        }
        return StepBatch(task, rollouts.examples, np.flatnonzero(has_gradient).tolist(), metrics)

    def objective(self, examples: Examples, part: Sequence[int], step: Sequence[int], size: int) -> GrpoLoss:
        def per_position(values: np.ndarray) -> np.ndarray:
            return padded(values.astype(np.float32), size)

        targets = target_tokens(examples, part)
        lengths = [len(tokens) for tokens in targets]
        advantages = np.ones(len(part)) if self.advantages is None else self.advantages[list(part)]
        # Completions that need no backward pass still count among the step's tokens.
        weights = np.full(sum(lengths), 1 / np.count_nonzero(examples.loss_mask))
        reference = None
        if self.reference_log_probs:
            reference = per_position(np.concatenate([self.reference_log_probs[index] for index in part]))
        return GrpoLoss(
            targets=padded(np.concatenate(targets), size),
            weights=per_position(weights),
            advantages=per_position(np.repeat(advantages, lengths)),
            reference_log_probs=reference,
            beta=self.beta,
            temperature=self.temperature,
        )


class _OwnAnswers(Supervised):
    """A finished run's loss is that of the answers in the data, for the rows that have one."""

    def with_loss(self, examples: Examples) -> Examples:
        return examples.take(target_counts(examples) > 1)  # Every prompt is followed by at least an end token.


def group_advantages(rewards: np.ndarray) -> np.ndarray:
    """From [prompts, completions] to [prompts * completions]. Equal rewards give exactly 0."""
    is_varied = np.ptp(rewards, axis=1, keepdims=True) > 0
    centred = (rewards - rewards.mean(axis=1, keepdims=True)) * is_varied
    return (centred / (rewards.std(axis=1, ddof=1, keepdims=True) + _ADDED_TO_STD)).ravel()


def _read_prompts(reading: Reading, sample: list[Row], rows: Iterable[Row]) -> Examples:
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
        start = last.loss_mask.find(1)
        ids = last.ids if has_answer else last.ids[:start] + last.ids[-1:]
        return Tokens(ids, bytearray(start) + b"\1" * (len(ids) - start)), 4 * len(ids)

    for group in reading.in_groups(rows, read):
        for number, tokens in group:
            if reading.has_room(tokens):
                builder.add(number, tokens)
            else:
                reading.skip_too_long(number, tokens.loss_mask.find(1) + 1)
    return builder.build()


def _prompt_and_answer_columns(sample: Sequence[Row], settings: Data) -> tuple[PromptColumns, str | None]:
    columns = prompt_columns(sample, settings)
    others = [column for column in columns_of(sample) if column not in (columns.prompt, columns.chats)]
    answer = find_column(others, names.COMPLETION, "completion_column", settings.completion_column)
    return columns, answer or find_column(others, ("ground_truth", "solution"), "completion_column")


def _rewardable(reading: Reading, examples: Examples, rewards: Sequence[object]) -> Examples:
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
    lengths = prompts.lengths[:, 0] - target_counts(prompts)
    for index in np.argsort(-lengths, kind="stable")[:count].tolist():
        prompt = prompts.sequences(index)[0][: lengths[index]].tolist()
        size = min(new_tokens, context - len(prompt))
        for member in range(group_size):
            answer = [(index * group_size + member) % vocab_size] * size
            builder.add(index, Tokens(prompt + answer, bytearray(len(prompt)) + b"\1" * size))
    return builder.build()
