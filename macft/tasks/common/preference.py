"""What DPO, ORPO and KTO share: the setting `beta`, the names of their metrics, and the reader of preference pairs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from macft.adapters.metadata import AdapterMetadata
from macft.data.chat.tokenization import encode_chats
from macft.data.examples import ExampleBuilder, Examples, Tokens
from macft.data.reading.by_file import ByFile
from macft.data.reading.rows import Row
from macft.data.reading.shapes import pair_shape
from macft.errors import MacftError
from macft.models.tokenization.tokenizer import Tokenizer
from macft.recipe import Train
from macft.tasks.common.loss_positions import completion_tokens
from macft.tasks.common.plain_text import add_special_tokens
from macft.tasks.common.row_reader import CHARACTERS_PER_TOKEN, RowReader
from macft.tasks.task import Task

LOG_RATIO_ROUNDING = 1e-4
"""Two passes of one model may differ by this much in a log ratio, which must not count as a preference."""

_DEFAULT_BETA = 0.1  # As in TRL.


@dataclass(frozen=True)
class PreferenceTask(Task):
    """A task that gives each answer an implicit reward, which `beta` scales."""

    beta: float

    metric_names = ("loss", "reward_accuracy", "reward_margin")
    main_metric = "reward_accuracy"

    @classmethod
    def for_training(cls, settings: Train, labels: list[str] | None, train: Examples) -> Self:
        return cls._from_beta_setting(settings.beta)

    @classmethod
    def for_scoring(cls, metadata: AdapterMetadata) -> Self:
        return cls._from_beta_setting(metadata.recipe.get("train.beta", "auto"))

    @classmethod
    def _from_beta_setting(cls, beta: float | str) -> Self:
        if isinstance(beta, str):  # It is `auto`.
            return cls(_DEFAULT_BETA)
        if beta == 0:
            raise MacftError(f"train.beta must be above 0 for {cls.name}.")
        return cls(beta)

    @property
    def resolved_settings(self) -> dict[str, object]:
        return {"train.beta": self.beta}

    @property
    def total_names(self) -> tuple[str, ...]:
        return ("loss", "reward_margin", "reward_accuracy")


def read_pairs(reader: RowReader, sample: list[Row], rows: Iterable[Row]) -> Examples:
    """Tokenizes preference pairs. An example's first sequence has the chosen answer, and its second the rejected."""
    tokenizer = reader.model.tokenizer
    shape_for = ByFile(sample, reader.settings, pair_shape)

    def encode_pair(row: Row) -> tuple[list[list[Tokens]], int]:
        """Returns the chosen chat's sequences and the rejected chat's, with the row's size."""
        shape = shape_for(row)
        sides = shape.read(row)
        reader.shapes[shape.description] += 1
        if isinstance(sides[0], str):
            pair = _encode_plain_pair(tokenizer, sides)
        else:
            pair = encode_chats(tokenizer, [reader.turns(chat) for chat in sides])
        chosen = pair[0][0]
        return pair, CHARACTERS_PER_TOKEN * len(chosen.ids)

    builder = ExampleBuilder()
    for group in reader.in_groups(rows, encode_pair):
        for row_number, (chosen_sequences, rejected_sequences) in group:
            sequences = chosen_sequences + rejected_sequences
            if len(sequences) > 2:
                reason = "an answer has several turns, which this chat template cannot keep in one sequence"
                reader.skip(row_number, reason)
                continue
            chosen, rejected = sequences
            if not _answers_differ(chosen, rejected):
                reader.skip(row_number, "its two answers are the same")
            elif not _answers_differ_in_limit(reader, chosen, rejected):
                reader.skip_too_long(row_number, max(len(chosen.ids), len(rejected.ids)))
            else:
                builder.add(row_number, reader.truncate(chosen), reader.truncate(rejected))
    return builder.build()


def _answers_differ(chosen: Tokens, rejected: Tokens) -> bool:
    both_have_targets = any(chosen.loss_mask) and any(rejected.loss_mask)
    return both_have_targets and chosen.ids != rejected.ids


def _answers_differ_in_limit(reader: RowReader, chosen: Tokens, rejected: Tokens) -> bool:
    """Tells whether the pair still shows a preference once both sides are cut to the length limit."""
    if not reader.answer_starts_in_limit(chosen) or not reader.answer_starts_in_limit(rejected):
        return False
    return chosen.ids[: reader.max_length] != rejected.ids[: reader.max_length]


def _encode_plain_pair(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[Tokens]]:
    """Tokenizes two plain texts. The tokens that both begin with are taken as the prompt."""
    chosen, rejected = [add_special_tokens(tokenizer, ids) for ids in tokenizer.encode(texts)]
    # The first token has nothing before it to be predicted from.
    prompt_length = max(1, _common_prefix_length(chosen, rejected))
    return [
        [completion_tokens(chosen, prompt_length)],
        [completion_tokens(rejected, prompt_length)],
    ]


def _common_prefix_length(first: list[int], second: list[int]) -> int:
    for position, (first_token, second_token) in enumerate(zip(first, second)):
        if first_token != second_token:
            return position
    return min(len(first), len(second))
