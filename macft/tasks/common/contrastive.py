"""The contrastive loss of embedding models: InfoNCE, which sentence-transformers calls MultipleNegativesRankingLoss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from macft.data.batching.objectives import Array, Framework, Totals
from macft.data.batching.pooling import VectorLoss, normalized
from macft.data.examples import Examples
from macft.tasks.common.retrieval_rows import POSITIVE, QUERY_ALONE, Answers

MAX_SIMILARITIES_AT_ONCE = 1 << 21
"""This bounds the memory of comparing queries with passages, in a step and in an evaluation."""


@dataclass(frozen=True)
class Contrastive(VectorLoss):
    """The mean, over pairs of a query and a positive, of -log softmax(scale * cosine similarities)[positive].

    The softmax is over the positive and each of the step's passages that does not answer the query. A passage that
    several rows have is computed once, and counts once for each.
    """

    queries: np.ndarray
    """(pairs,): the index of each pair's query among the vectors."""
    passages: np.ndarray
    """(passages,): the index of each distinct passage among the vectors."""
    positives: np.ndarray
    """(pairs,): the index of each pair's positive in `passages`."""
    answers: list[list[int]]
    """For each pair, the indices in `passages` of all that answer its query."""
    copies: np.ndarray
    """(passages,): how often the step has each."""
    scale: float
    pair_weight: float

    @staticmethod
    def of_step(
        examples: Examples, step: Sequence[int], vector_of_text: np.ndarray, answers: Answers, scale: float
    ) -> "Contrastive":
        """`step` has whole rows, each a query and then its passages. `vector_of_text`, (step,), says where each is."""
        assert examples.text_keys is not None and examples.relevance is not None
        query_keys, passage_keys = examples.text_keys[list(step)].T
        relevance = examples.relevance[list(step)]
        is_query = relevance == QUERY_ALONE
        is_positive = relevance == POSITIVE
        query_of_text = np.flatnonzero(is_query)[np.cumsum(is_query) - 1]

        passages, copies = np.unique(vector_of_text[~is_query], return_counts=True)
        column_of_text = np.searchsorted(passages, vector_of_text)
        columns_by_key: dict[int, set[int]] = {}
        for key, column in zip(passage_keys[~is_query].tolist(), column_of_text[~is_query].tolist()):
            columns_by_key.setdefault(key, set()).add(column)
        answering_columns = []
        for query in query_keys[is_positive].tolist():
            answering_keys = columns_by_key.keys() & answers.to(query)
            answering_columns.append([column for key in answering_keys for column in columns_by_key[key]])

        return Contrastive(
            queries=vector_of_text[query_of_text[is_positive]].astype(np.int32),
            passages=passages.astype(np.int32),
            positives=column_of_text[is_positive].astype(np.int32),
            answers=answering_columns,
            copies=copies,
            scale=scale,
            pair_weight=1 / len(answering_columns),
        )

    def loss(self, framework: Framework, vectors: Array) -> Totals:
        queries = normalized(framework, vectors[framework.upload(self.queries)])
        passages = normalized(framework, vectors[framework.upload(self.passages)])
        logits = self.scale * (queries @ passages.T) + framework.upload(self._log_counts())
        pairs = np.arange(len(self.queries), dtype=np.int32)
        positive_logits = logits[framework.upload(pairs), framework.upload(self.positives)]
        losses = framework.xp.logsumexp(logits, 1) - positive_logits
        return {"loss": self.pair_weight * losses.sum()}

    def parts(self) -> Iterator["Contrastive"]:
        pairs_at_once = max(1, MAX_SIMILARITIES_AT_ONCE // len(self.passages))
        for start in range(0, len(self.queries), pairs_at_once):
            part = slice(start, start + pairs_at_once)
            yield replace(self, queries=self.queries[part], positives=self.positives[part], answers=self.answers[part])

    def _log_counts(self) -> np.ndarray:
        """Returns (pairs, passages): the log of how often each passage counts in each pair's softmax."""
        log_counts = np.tile(np.log(self.copies).astype(np.float32), (len(self.queries), 1))
        for row, answering, positive in zip(log_counts, self.answers, self.positives):
            row[answering] = -np.inf
            row[positive] = 0
        return log_counts
