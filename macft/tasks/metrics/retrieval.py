"""The metrics of a ranking: nDCG at 10, the mean reciprocal rank, and recall at 1."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from macft.tasks.metrics.confidence_intervals import Jackknife

RANKING_METRICS = ("ndcg", "mrr", "recall_at_1")
_NDCG_DEPTH = 10
_DISCOUNTS = 1 / np.log2(np.arange(_NDCG_DEPTH) + 2)


def ranks_of_relevant(scores: np.ndarray, is_relevant: np.ndarray) -> np.ndarray:
    """Returns the ranks, from 1 and ascending, of one query's relevant passages. Both arguments are (passages,).

    A relevant passage loses every tie, so that a model which scores all passages alike finds nothing.
    """
    best_first = np.sort(scores[is_relevant])[::-1]
    others = scores[~is_relevant]
    if len(best_first) == 1:  # This usual case needs no sort.
        return np.array([1 + np.count_nonzero(others >= best_first[0])])
    others_ahead = len(others) - np.searchsorted(np.sort(others), best_first, "left")
    return others_ahead + np.arange(1, len(best_first) + 1)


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
            gain = _DISCOUNTS[ranks[ranks <= _NDCG_DEPTH] - 1].sum()
            ideal_gain = _DISCOUNTS[: len(ranks)].sum()
            first_ranks.append(ranks[0])
            ndcg.append(gain / ideal_gain)
            recall_at_1.append((ranks[0] == 1) / len(ranks))
        return Rankings(examples, np.array(first_ranks), np.array(ndcg), np.array(recall_at_1))

    @property
    def per_query(self) -> dict[str, np.ndarray]:
        """Each of the `RANKING_METRICS`, before the mean is taken."""
        return {"ndcg": self.ndcg, "mrr": 1 / self.first_ranks, "recall_at_1": self.recall_at_1}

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
