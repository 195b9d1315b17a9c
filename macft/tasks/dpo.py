"""Direct preference optimization (Rafailov et al., 2023), with the sigmoid loss."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np

from macft.data.batching.objectives import Preferences, padded
from macft.data.chat.chat_tokens import encode_chats
from macft.data.examples import ExampleBuilder, Examples, Tokens
from macft.data.reading.by_file import ByFile
from macft.data.reading.rows import Row
from macft.data.reading.shapes import pair_shape
from macft.models.tokenizer import Tokenizer
from macft.tasks.measures import Jackknife
from macft.tasks.reading import Reading
from macft.tasks.sft import whole_text
from macft.tasks.task import sequence_sums, trained_tokens

_ROUNDING = 1e-4
"""Two passes of one model may differ by this much in a log ratio, which must not count as a preference."""


@dataclass(frozen=True)
class Preference:
    beta: float
    shift = result_width = 1
    measure_names, main_measure = ("loss", "reward_accuracy", "reward_margin"), "reward_accuracy"
    total_names = ("loss", "reward_margin", "reward_accuracy")

    def objective(self, examples: Examples, part: Sequence[int], step: Sequence[int], size: int) -> Preferences:
        targets = trained_tokens(examples, part)
        sequence = np.repeat(np.arange(len(targets)), [len(tokens) for tokens in targets])
        signs = np.zeros((len(part), size), np.float32)
        signs[sequence // 2, np.arange(len(sequence))] = 1 - 2 * (sequence % 2)
        reference = np.zeros(len(part)) if examples.reference is None else examples.reference[list(part)]
        return Preferences(
            padded(np.concatenate(targets), size), signs, reference.astype(np.float32), self.beta, 1 / len(step)
        )

    def results(self, examples: Examples, part: Sequence[int], scores: np.ndarray) -> np.ndarray:
        """How much likelier the chosen answer is than the rejected one, as a log ratio."""
        return sequence_sums(examples, part, scores) @ np.array([[1.0], [-1.0]])

    def metrics(self, examples: Examples, results: np.ndarray) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self._by_pair(examples, results).items()}

    def replicates(self, examples: Examples, results: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        return {name: jackknife.means(values) for name, values in self._by_pair(examples, results).items()}

    def of_each(self, examples: Examples, results: np.ndarray) -> list[dict[str, Any]]:
        columns = self._by_pair(examples, results)
        return [dict(zip(columns, row)) for row in np.column_stack(list(columns.values())).tolist()]

    def _by_pair(self, examples: Examples, results: np.ndarray) -> dict[str, np.ndarray]:
        assert examples.reference is not None
        margins = self.beta * (results[:, 0] - examples.reference)
        is_won = margins > self.beta * _ROUNDING
        return {"loss": np.logaddexp(0, -margins), "reward_accuracy": is_won, "reward_margin": margins}


def read_pairs(reading: Reading, sample: list[Row], rows: Iterable[Row]) -> Examples:
    tokenizer, builder = reading.model.tokenizer, ExampleBuilder()
    shape_of = ByFile(sample, reading.settings, pair_shape)

    def read(row: Row) -> tuple[list[list[Tokens]], int]:
        shape = shape_of(row)
        sides = shape.read(row)
        reading.shapes[shape.description] += 1
        if isinstance(sides[0], str):
            pair = _plain_pair(tokenizer, sides)
        else:
            pair = encode_chats(tokenizer, [reading.turns(side) for side in sides])
        return pair, 4 * len(pair[0][0].ids)

    for group in reading.in_groups(rows, read):
        for number, (chosen, rejected) in group:
            sides = [*chosen, *rejected]
            if len(sides) > 2:
                reading.skip(
                    number, "an answer has several turns, which this chat template cannot keep in one sequence"
                )
            elif not any(sides[0].trained) or not any(sides[1].trained) or sides[0].ids == sides[1].ids:
                reading.skip(number, "its two answers are the same")
            elif not all(map(reading.has_room, sides)) or len({tuple(s.ids[: reading.max_length]) for s in sides}) == 1:
                reading.skip_too_long(number, max(len(side.ids) for side in sides))
            else:
                builder.add(number, *map(reading.cut_to_fit, sides))
    return builder.build()


def _plain_pair(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[Tokens]]:
    """Two whole texts: the tokens that they start with are the prompt."""
    sides = [whole_text(tokenizer, ids) for ids in tokenizer.encode(texts)]
    shared = max(1, sum(1 for _ in takewhile(bool, map(eq, *sides))))
    return [[Tokens(ids, bytearray(shared) + b"\1" * (len(ids) - shared))] for ids in sides]
