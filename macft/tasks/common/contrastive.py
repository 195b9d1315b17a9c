"""The contrastive loss of embedding models: InfoNCE, which sentence-transformers calls MultipleNegativesRankingLoss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from macft.data.batching.objectives import Array, Framework, Totals
from macft.data.batching.pooling import VectorLoss, normalized
from macft.data.examples import Examples
from macft.tasks.common.retrieval_rows import POSITIVE, QUERY_ALONE, Answers, keys_of_passages, keys_of_queries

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
        assert examples.relevance is not None
        indices = list(step)
        relevance = examples.relevance[indices]
        is_query = relevance == QUERY_ALONE
        is_passage = ~is_query
        is_positive = relevance == POSITIVE

        row_of_text = np.cumsum(is_query) - 1
        query_of_row = vector_of_text[is_query]
        queries = query_of_row[row_of_text[is_positive]]

        # The logits have a column for each distinct passage.
        passages, copies = np.unique(vector_of_text[is_passage], return_counts=True)
        column_of_text = np.searchsorted(passages, vector_of_text)
        answering_columns = _answering_columns(
            query_keys=keys_of_queries(examples)[indices][is_positive],
            passage_keys=keys_of_passages(examples)[indices][is_passage],
            passage_columns=column_of_text[is_passage],
            answers=answers,
        )
        return Contrastive(
            queries=queries.astype(np.int32),
            passages=passages.astype(np.int32),
            positives=column_of_text[is_positive].astype(np.int32),
            answers=answering_columns,
            copies=copies,
            scale=scale,
            pair_weight=1 / len(queries),
        )

    def loss(self, framework: Framework, vectors: Array) -> Totals:
        upload = framework.upload
        queries = normalized(framework, vectors[upload(self.queries)])
        passages = normalized(framework, vectors[upload(self.passages)])
        similarities = queries @ passages.T
        # Adding the log of a count is the same as having the passage that often in the softmax.
        logits = self.scale * similarities + upload(self._log_counts())

        pairs = np.arange(len(self.queries), dtype=np.int32)
        positive_logits = logits[upload(pairs), upload(self.positives)]
        losses = framework.xp.logsumexp(logits, 1) - positive_logits
        return {"loss": self.pair_weight * losses.sum()}

    def parts(self) -> Iterator["Contrastive"]:
        pairs_at_once = max(1, MAX_SIMILARITIES_AT_ONCE // len(self.passages))
        for start in range(0, len(self.queries), pairs_at_once):
            part = slice(start, start + pairs_at_once)
            yield replace(
                self,
                queries=self.queries[part],
                positives=self.positives[part],
                answers=self.answers[part],
            )

    def _log_counts(self) -> np.ndarray:
        """Returns (pairs, passages): the log of how often each passage counts in each pair's softmax."""
        log_copies = np.log(self.copies).astype(np.float32)
        log_counts = np.tile(log_copies, (len(self.queries), 1))
        for row, answering, positive in zip(log_counts, self.answers, self.positives):
            row[answering] = -np.inf
            row[positive] = 0
        return log_counts


def _answering_columns(
    query_keys: np.ndarray, passage_keys: np.ndarray, passage_columns: np.ndarray, answers: Answers
) -> list[list[int]]:
    """Returns, for each query, the columns of all the step's passages that answer it.

    query_keys: (pairs,).
    passage_keys, passage_columns: (the step's passages, with their repeats,).
    """
    # Passages that differ only in letter case have one key, and may have other tokens and so other columns.
    columns_by_key: dict[int, set[int]] = {}
    for key, column in zip(passage_keys.tolist(), passage_columns.tolist()):
        columns_by_key.setdefault(key, set()).add(column)

    columns_by_query = []
    for query_key in query_keys.tolist():
        columns: list[int] = []
        for key in columns_by_key.keys() & answers.to(query_key):
            columns += columns_by_key[key]
        columns_by_query.append(columns)
    return columns_by_query
