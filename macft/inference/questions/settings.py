"""The settings of `macft questions`. The command line imports their defaults, so this file imports nothing slow."""

import math
from dataclasses import dataclass

from macft.errors import MacftError

MIN_PASSAGE_TOKENS = 16
_MAX_PER_PASSAGE = 1000


@dataclass(frozen=True)
class QuestionSettings:
    """What decides the questions, beside the documents and the model. Each field is a flag of the same name."""

    per_passage: int | None = None
    """By default, it follows the number of a passage's sentences."""
    passage_tokens: int = 256
    max_tokens: int | None = None
    """By default, it depends on whether the model reasons."""
    temperature: float = 0.7
    seed: int = 0
    instructions: str = ""

    def __post_init__(self) -> None:
        _check_whole_number("passage_tokens", self.passage_tokens, MIN_PASSAGE_TOKENS)
        _check_whole_number("seed", self.seed, 0)
        if self.max_tokens is not None:
            _check_whole_number("max_tokens", self.max_tokens, 1)
        if self.per_passage is not None:
            _check_whole_number("per_passage", self.per_passage, 1)
            if self.per_passage > _MAX_PER_PASSAGE:
                raise MacftError(f"per_passage is over the limit of {_MAX_PER_PASSAGE:,}.")
        if not isinstance(self.temperature, int | float) or not 0 <= self.temperature < math.inf:
            raise MacftError(f"temperature must be a number of at least 0, not {self.temperature!r}.")


def _check_whole_number(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise MacftError(f"{name} must be a whole number of at least {least}, not {value!r}.")
