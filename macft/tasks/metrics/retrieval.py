"""The metrics of a ranking: nDCG at 10, the mean reciprocal rank, and recall at 1."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from macft.tasks.metrics.confidence_intervals import Jackknife

RANKING_METRICS = ("ndcg", "mrr", "recall_at_1")
_NDCG_DEPTH = 10
_DISCOUNTS = 1 / np.log2(np.arange(_NDCG_DEPTH) + 2)


def ranks_of_relevant(scores: np.ndarray, is_relevant: np.ndarray) -> np.ndarray:
    """Does what `ranks_among` does, given one query's (passages,) scores and a mask on the relevant ones."""
    return ranks_among(scores[is_relevant], scores[~is_relevant])


def ranks_among(relevant_scores: np.ndarray, other_scores: np.ndarray) -> np.ndarray:
    """Returns the ranks, from 1 and ascending, of one query's relevant passages among all of its passages.

    A relevant passage loses every tie, so that a model which scores all passages alike finds nothing.
    """
    if len(relevant_scores) == 1:  # This usual case needs no sort.
        ahead_count = np.count_nonzero(other_scores >= relevant_scores)
        return np.array([ahead_count + 1])
    best_first = np.flip(np.sort(relevant_scores))
    others_behind = np.searchsorted(np.sort(other_scores), best_first, "left")
    others_ahead = len(other_scores) - others_behind
    relevant_ahead = np.arange(len(best_first))
    return others_ahead + relevant_ahead + 1


def _ndcg(ranks: np.ndarray) -> float:
    """Returns the discounted gain of the relevant passages at these ranks, over what the first ranks would give."""
    counted_ranks = ranks[ranks <= _NDCG_DEPTH]
    gain = _DISCOUNTS[counted_ranks - 1].sum()
    ideal_gain = _DISCOUNTS[: len(ranks)].sum()
    return float(gain / ideal_gain)


@dataclass(frozen=True)
class Rankings:
    """How well each query's passages were ranked. Every array is (queries,)."""

    examples: np.ndarray
    """The index of an example that stands for the query, by which the jackknife groups it."""
    first_ranks: np.ndarray
    """The rank of the best relevant passage, from 1."""
    ndcg: np.ndarray
    recall_at_1: np.ndarray
    """The share of the query's relevant passages that come first, which is at most 1 / their number."""

    @staticmethod
    def from_ranks(examples: np.ndarray, ranks_by_query: Iterable[np.ndarray]) -> "Rankings":
        """Takes, for each query, what `ranks_of_relevant` gave."""
        first_ranks = []
        ndcg = []
        recall_at_1 = []
        for ranks in ranks_by_query:
            first_rank = ranks[0]
            first_ranks.append(first_rank)
            ndcg.append(_ndcg(ranks))
            recall_at_1.append((first_rank == 1) / len(ranks))
        return Rankings(
            examples,
            first_ranks=np.array(first_ranks),
            ndcg=np.array(ndcg),
            recall_at_1=np.array(recall_at_1),
        )

    @property
    def per_query(self) -> dict[str, np.ndarray]:
        """Each of the `RANKING_METRICS`, before the mean is taken."""
        return {
            "ndcg": self.ndcg,
            "mrr": 1 / self.first_ranks,
            "recall_at_1": self.recall_at_1,
        }

    def metrics(self) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self.per_query.items()}

    def replicates(self, jackknife: Jackknife, example_count: int) -> dict[str, np.ndarray]:
        """Returns each metric with each group's queries left out in turn. The passages stay the same."""
        query_counts = np.bincount(self.examples, minlength=example_count)
        replicates = {}
        for name, values in self.per_query.items():
            sums = np.bincount(self.examples, values, example_count)
            replicates[name] = jackknife.means(sums, query_counts)
        return replicates
