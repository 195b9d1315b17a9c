"""Group Relative Policy Optimization (GRPO; Shao et al., 2024), with the loss that TRL calls `dapo`.

Each step samples a group of completions for each of its prompts, rewards them, and trains towards those that did
better than their group.

A stored example is a prompt, the row's expected answer if it has one, and an end token. The expected answer is only
there for rewards to compare with.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from macft.adapters.metadata import AdapterMetadata
from macft.data.batching.objectives import Array, Framework, TokenLoss, Totals
from macft.data.batching.padding import padded
from macft.data.chat.from_rows import PromptColumns, prompt_columns
from macft.data.chat.replies import ReplyParser
from macft.data.chat.tokenization import encode_chats
from macft.data.examples import ExampleBuilder, Examples, Tokens
from macft.data.images.record import is_image_key
from macft.data.reading import columns as column_names
from macft.data.reading.by_file import ByFile
from macft.data.reading.columns import find_column
from macft.data.reading.rows import Row, columns_of
from macft.errors import MacftError
from macft.models.spec import ModelSpec
from macft.recipe import Data, Recipe, Train
from macft.recipe_values import SCORERS
from macft.tasks.common.loss_positions import target_counts, target_tokens
from macft.tasks.common.row_reader import CHARACTERS_PER_TOKEN, RowReader
from macft.tasks.scoring.generation_prompts import question_of
from macft.tasks.scoring.scorers import Scorer
from macft.tasks.sft import Supervised
from macft.tasks.task import LearningRates, StepBatch, StepContext, Task

# This is added to a group's standard deviation before dividing by it, as in TRL.
_STD_EPSILON = 1e-4


@dataclass(frozen=True)
class GrpoLoss(TokenLoss):
    """The GRPO loss for each completion token, averaged over all those of a step.

        ratio = p(token) / p_sampling(token)
        kl = p_reference(token) / p(token) - log(p_reference(token) / p(token)) - 1
        loss = ratio * (beta * kl - advantage)

    Each completion is trained on once, by the model that sampled it. So the ratio is 1 and needs no clipping, and only
    its gradient matters.
    """

    weights: np.ndarray
    """(loss positions,): the weights that average over all completion tokens of the step."""
    advantages: np.ndarray
    """(loss positions,): the advantage of the completion that each token belongs to."""
    reference_log_probs: np.ndarray | None
    """(loss positions,) under the starting model, or None where there is no KL term."""
    beta: float

    def loss(self, framework: Framework, log_probs: Array) -> Totals:
        xp = framework.xp
        weights = framework.upload(self.weights)
        advantages = framework.upload(self.advantages)

        ratios = xp.exp(log_probs - framework.stop_gradient(log_probs))
        policy_loss = -(weights * ratios * advantages).sum()
        if self.reference_log_probs is None:
            return {"loss": policy_loss}

        reference_log_probs = framework.upload(self.reference_log_probs)
        is_not_padding = weights > 0  # At a padded position, the exponential could overflow.
        log_ratios = (reference_log_probs - log_probs) * is_not_padding
        kl = (weights * ratios * (xp.expm1(log_ratios) - log_ratios)).sum()
        return {"loss": policy_loss + self.beta * kl, "kl": kl}


@dataclass(frozen=True)
class Grpo(Supervised):
    """Learns from rewards for sampled completions. It scores given tokens as SFT does, and so inherits from it."""

    beta: float = 0.0
    """The weight of the KL term."""
    temperature: float = 1.0
    advantages: np.ndarray | None = None
    """(completions,) for the current step. With None each counts as 1, which is enough to measure their memory."""
    reference_log_probs: Mapping[int, np.ndarray] = field(default_factory=dict)
    """For each completion of the current step, its tokens' log-probabilities under the starting model."""

    name = "grpo"
    description = "learning from rewards (GRPO)"
    learning_rates = LearningRates(lora_small=1e-4, lora_large=1e-5, full_small=5e-6, full_large=1e-6)
    inferred_from = None
    metric_names = ("reward",)
    main_metric = "reward"
    step_runs_model = True
    samples_completions = True

    @classmethod
    def check_recipe(cls, recipe: Recipe) -> None:
        if not recipe.reward:
            raise MacftError("task=grpo needs a reward. Set one, such as reward=number or reward=FILE.py:NAME.")
        # The KL term runs the starting model in every step, and full tuning keeps no copy of it.
        has_kl_term = recipe.train.beta not in ("auto", 0)
        if has_kl_term and recipe.method == "full":
            raise MacftError(
                "method=full cannot be used with a KL term (train.beta). Leave that out, or use method=lora."
            )

    @classmethod
    def read_split(cls, reader: RowReader, sample: list[Row], rows: Iterable[Row]) -> Examples:
        return _read_prompts(reader, sample, rows)

    @classmethod
    def trainable(cls, reader: RowReader, examples: Examples, recipe: Recipe) -> Examples:
        """Skips the rows whose expected answer a built-in reward cannot compare with."""
        builtin_scorers = [Scorer(name) for name in recipe.reward if isinstance(name, str) and name in SCORERS]
        if not builtin_scorers:
            return examples
        return _skip_unscorable(reader, examples, builtin_scorers)

    @classmethod
    def for_training(cls, settings: Train, labels: list[str] | None, train: Examples) -> Task:
        beta = 0.0 if settings.beta == "auto" else settings.beta
        return cls(beta, settings.temperature)

    @classmethod
    def for_scoring(cls, metadata: AdapterMetadata) -> Task:
        return _ExpectedAnswerLoss()

    @property
    def resolved_settings(self) -> dict[str, object]:
        return {"train.beta": self.beta}

    @property
    def total_names(self) -> tuple[str, ...]:
        if self.beta:
            return ("loss", "kl")
        return ("loss",)

    def step_batch(self, context: StepContext, indices: list[int]) -> StepBatch:
        """Samples and rewards completions for these prompts. The step trains on those."""
        rollouts = context.roll_out(indices)
        rewards = rollouts.rewards
        advantages = group_advantages(rewards)
        task = replace(self, advantages=advantages)
        if self.beta:
            reference_log_probs = context.reference_log_probs(task, rollouts.examples)
            task = replace(task, reference_log_probs=reference_log_probs)

        has_gradient = (advantages != 0) | (self.beta > 0)
        has_equal_rewards = np.ptp(rewards, axis=1) == 0
        metrics = {
            "reward": float(rewards.mean()),
            "reward_std": float(rewards.std(axis=1, ddof=1).mean()),
            "answer_tokens": float(target_counts(rollouts.examples).mean()),
            "cut_answers": int(rollouts.is_truncated.sum()),
            "equal_groups": int(np.count_nonzero(has_equal_rewards)),
        }
        return StepBatch(task, rollouts.examples, np.flatnonzero(has_gradient).tolist(), metrics)

    def longest_step(self, train: Examples, settings: Train, spec: ModelSpec) -> Examples:
        """Returns the longest prompts, each with completions that share no token and run to the limit.

        The prompts share only what all prompts do. The longest are often about one document, unlike most steps'.
        """
        prompt_lengths = train.lengths[:, 0] - target_counts(train)
        longest_first = np.argsort(-prompt_lengths, kind="stable")[: settings.batch_size]
        if len(longest_first) < settings.batch_size:  # Only repeats can fill a step.
            longest_first = np.repeat(longest_first, np.ceil(train.occurrences[longest_first]).astype(int))
        common_length = _common_prefix_length(train, int(prompt_lengths.min()))
        builder = ExampleBuilder()
        for place, index in enumerate(longest_first[: settings.batch_size].tolist()):
            start = int(train.offsets[index])
            prompt = train.tokens_in(slice(start, start + prompt_lengths[index]))
            if len(prompt.ids) > common_length:
                _replace_text_token(prompt, common_length, place % spec.vocab_size)
            completion_length = min(settings.max_new_tokens, spec.max_position_embeddings - len(prompt.ids))
            for member in range(settings.group_size):
                distinct_token = (index * settings.group_size + member) % spec.vocab_size
                builder.add(index, prompt.followed_by([distinct_token] * completion_length))
        return builder.build()

    def objective(
        self, examples: Examples, micro_batch: Sequence[int], step: Sequence[int], padded_size: int
    ) -> GrpoLoss:
        def padded_floats(values: np.ndarray) -> np.ndarray:
            return padded(values.astype(np.float32), padded_size)

        targets = target_tokens(examples, micro_batch)
        lengths = [len(tokens) for tokens in targets]
        advantages = np.ones(len(micro_batch)) if self.advantages is None else self.advantages[list(micro_batch)]
        # `examples` is this step's completions. Those that need no backward pass still count among its tokens.
        tokens_in_step = np.count_nonzero(examples.loss_mask)
        weights = np.full(sum(lengths), 1 / tokens_in_step)
        reference_log_probs = None
        if self.reference_log_probs:
            per_completion = [self.reference_log_probs[index] for index in micro_batch]
            reference_log_probs = padded_floats(np.concatenate(per_completion))
        return GrpoLoss(
            targets=padded(np.concatenate(targets), padded_size),
            weights=padded_floats(weights),
            advantages=padded_floats(np.repeat(advantages, lengths)),
            reference_log_probs=reference_log_probs,
            beta=self.beta,
            temperature=self.temperature,
        )


class _ExpectedAnswerLoss(Supervised):
    """Evaluates a finished GRPO run by the SFT loss of the expected answers, on the rows that have one."""

    def with_loss(self, examples: Examples) -> Examples:
        has_answer = target_counts(examples) > 1  # Every prompt is followed by at least an end token.
        return examples.take(has_answer)


def group_advantages(rewards: np.ndarray) -> np.ndarray:
    """Standardises (prompts, group_size) rewards within each group, giving (prompts * group_size,).

    A group whose rewards are all equal gets exactly 0, whatever the rounding of its mean.
    """
    has_spread = np.ptp(rewards, axis=1, keepdims=True) > 0
    means = rewards.mean(axis=1, keepdims=True)
    standard_deviations = rewards.std(axis=1, ddof=1, keepdims=True)
    centred = (rewards - means) * has_spread
    advantages = centred / (standard_deviations + _STD_EPSILON)
    return advantages.ravel()


def _read_prompts(reader: RowReader, sample: list[Row], rows: Iterable[Row]) -> Examples:
    """Tokenizes each row's prompt, followed by its expected answer if it has one, and an end token."""
    columns_for = ByFile(sample, reader.settings, _find_prompt_and_answer_columns)
    uses_chat_template = reader.settings.chat_template != "raw"

    def encode_row(row: Row) -> tuple[Tokens, int]:
        columns, answer_column = columns_for(row)
        chat, has_answer = columns.read(row, answer_column, uses_chat_template)
        row.used.update(row.fields)  # A reward may read any column.
        description = f"prompts in {columns.prompt or columns.chats}"
        if answer_column:
            description += f", answers in {answer_column}"
        reader.shapes[description] += 1

        chat.context_only = set(range(len(chat.messages) - 1))
        (sequences,) = encode_chats(reader.model.tokenizer, [reader.turns(chat)])
        sequence = sequences[-1]
        prompt_length = sequence.loss_mask.find(1)
        answer = sequence.ids[prompt_length:] if has_answer else sequence.ids[-1:]
        tokens = sequence.truncated(prompt_length).followed_by(answer)
        return tokens, CHARACTERS_PER_TOKEN * len(tokens.ids)

    builder = ExampleBuilder()
    for group in reader.in_groups(rows, encode_row):
        for row_number, tokens in group:
            if reader.answer_starts_in_limit(tokens):
                builder.add(row_number, tokens)
            else:
                prompt_length = tokens.loss_mask.find(1)
                reader.skip_too_long(row_number, prompt_length + 1)
    return builder.build()


def _find_prompt_and_answer_columns(sample: Sequence[Row], settings: Data) -> tuple[PromptColumns, str | None]:
    columns = prompt_columns(sample, settings)
    candidates = [column for column in columns_of(sample) if column not in (columns.prompt, columns.chats)]
    answer_column = find_column(candidates, column_names.COMPLETION, "completion_column", settings.answer_column)
    if not answer_column:
        answer_column = find_column(candidates, ("ground_truth", "solution"), "completion_column")
    return columns, answer_column


def _skip_unscorable(reader: RowReader, examples: Examples, scorers: list[Scorer]) -> Examples:
    """Returns the examples whose expected answer every scorer can compare with, and records why the others fail."""
    tokenizer = reader.model.tokenizer
    replies = ReplyParser(tokenizer, reader.template)
    is_scorable = np.ones(len(examples), bool)
    for index in range(len(examples)):
        question = question_of(examples, index, tokenizer)
        expected = replies.plain(question.prompt, question.expected or "")
        for scorer in scorers:
            if scorer.can_score(expected):
                continue
            problem = scorer.unscorable_reason if expected else "is missing"
            reason = f"its expected answer {problem}, and the reward {scorer.name} needs that"
            reader.skip(int(examples.rows[index]), reason)
            is_scorable[index] = False
            break
    return examples.take(is_scorable)


def _common_prefix_length(examples: Examples, max_length: int) -> int:
    """Counts the tokens that every example begins with, up to `max_length`."""
    starts = examples.offsets[:-1]
    for position in range(max_length):
        keys = examples.keys[starts + position]
        if np.any(keys != keys[0]):
            return position
    return max_length


def _replace_text_token(tokens: Tokens, position: int, token_id: int) -> None:
    """Changes the token at this position or, if that is an image's, the last token of text before it."""
    if tokens.prefix_keys is not None:
        is_text = ~is_image_key(np.array(tokens.prefix_keys[: position + 1]))
        position = int(np.flatnonzero(is_text)[-1])
        tokens.prefix_keys[position] = token_id
    tokens.ids[position] = token_id
