"""Odds ratio preference optimization (Hong et al., 2024), as `trl.experimental.orpo` has it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from macft.data.batching.objectives import OddsRatios, padded
from macft.data.examples import Examples
from macft.tasks.measures import Jackknife
from macft.tasks.task import trained_tokens


@dataclass(frozen=True)
class OddsRatio:
    beta: float
    shift, result_width = 1, 3
    measure_names, main_measure = ("loss", "reward_accuracy", "reward_margin"), "reward_accuracy"
    total_names = ("loss", "reward_margin", "reward_accuracy")

    def objective(self, examples: Examples, part: Sequence[int], step: Sequence[int], size: int) -> OddsRatios:
        sums, means = _weights(examples, part, size)
        likelihood = sums.sum(axis=0) / np.float32(_chosen_counts(examples, step).sum())
        targets = padded(np.concatenate(trained_tokens(examples, part)), size)
        return OddsRatios(targets, likelihood, means[0::2], means[1::2], self.beta, 1 / len(step))

    def results(self, examples: Examples, part: Sequence[int], scores: np.ndarray) -> np.ndarray:
        """The whole chosen sequence's log-probability, and the mean one of each answer's tokens."""
        sums, means = _weights(examples, part, len(scores))
        return np.column_stack([sums @ scores, (means @ scores).reshape(-1, 2)])

    def metrics(self, examples: Examples, results: np.ndarray) -> dict[str, float]:
        found = {name: float(values.mean()) for name, values in self._by_pair(results).items()}
        return found | {"loss": found["loss"] - float(results[:, 0].sum() / _chosen_counts(examples).sum())}

    def replicates(self, examples: Examples, results: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        found = {name: jackknife.means(values) for name, values in self._by_pair(results).items()}
        return found | {"loss": found["loss"] - jackknife.means(results[:, 0], _chosen_counts(examples))}

    def of_each(self, examples: Examples, results: np.ndarray) -> list[dict[str, Any]]:
        columns = self._by_pair(results)
        columns["loss"] -= results[:, 0] / _chosen_counts(examples)
        return [dict(zip(columns, row)) for row in np.column_stack(list(columns.values())).tolist()]

    def _by_pair(self, results: np.ndarray) -> dict[str, np.ndarray]:
        """Without the likelihood term, which is a mean over tokens."""
        means = np.minimum(results[:, 1:], -OddsRatios.LEAST_SURPRISE)
        log_odds, margins = means - np.log(-np.expm1(means)), self.beta * (results[:, 1] - results[:, 2])
        loss = self.beta * np.logaddexp(0, log_odds[:, 1] - log_odds[:, 0])
        return {"loss": loss, "reward_accuracy": margins > 0, "reward_margin": margins}


def with_chosen_prompts(pairs: Examples) -> Examples:
    """The likelihood term covers all of the chosen sequence."""
    is_chosen = np.repeat(np.arange(2 * len(pairs)) % 2 == 0, pairs.lengths.ravel())
    is_chosen[pairs.offsets[:-1]] = False
    return replace(pairs, trained=pairs.trained | is_chosen, answers=pairs.trained)


def _chosen_counts(examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
    firsts = 2 * (np.arange(len(examples)) if indices is None else np.array(indices))
    return examples.offsets[firsts + 1] - examples.offsets[firsts] - 1


def _weights(examples: Examples, part: Sequence[int], size: int) -> tuple[np.ndarray, np.ndarray]:
    """Over the picked positions: what sums each chosen sequence, and what averages each answer."""
    marks = [examples.in_answer[span][examples.trained[span]] for index in part for span in examples.spans(index)]
    owners = np.repeat(np.arange(len(marks)), list(map(len, marks)))
    members = np.zeros((len(marks), size), np.float32)
    members[owners, np.arange(len(owners))] = 1
    answers = members * padded(np.concatenate(marks), size)
    return members[0::2], answers / answers.sum(axis=1, keepdims=True)
