"""Searches all of a data set's passages for each of its queries, by the cosine similarity of their vectors."""

from collections.abc import Iterator

import numpy as np

from macft.data.examples import Examples
from macft.tasks.common.contrastive import MAX_SIMILARITIES_AT_ONCE
from macft.tasks.common.retrieval_rows import POSITIVE, QUERY_ALONE, Answers
from macft.tasks.metrics.retrieval import RANKING_METRICS, Rankings, ranks_of_relevant

SEARCH_COLUMNS = (*RANKING_METRICS, "rank", "loss")
"""What `search` gives for a query. `rank` is that of its best positive, and `loss` the contrastive loss."""

_MIN_NORM = 1e-12


def first_query_examples(examples: Examples) -> np.ndarray:
    """Returns the index of the first example that is each distinct query, in the order of the queries' keys."""
    assert examples.text_keys is not None
    query_examples = np.flatnonzero(examples.relevance == QUERY_ALONE)
    _, firsts = np.unique(examples.text_keys[query_examples, 0], return_index=True)
    return query_examples[firsts]


def search(examples: Examples, vectors: np.ndarray, vector_of_example: np.ndarray, scale: float) -> np.ndarray:
    """Returns (examples, `SEARCH_COLUMNS`), with zeros for each passage. A query has the positives of all its rows.

    vectors: (distinct texts, dimensions).
    vector_of_example: (examples,).
    """
    assert examples.text_keys is not None
    scores = np.zeros((len(examples), len(SEARCH_COLUMNS)))
    if not np.isfinite(vectors).all():
        return np.full_like(scores, np.nan)
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors = (vectors / np.maximum(norms, _MIN_NORM)).astype(np.float32)

    corpus = _Corpus(examples)
    passages = vectors[vector_of_example[corpus.examples]]
    query_examples = first_query_examples(examples)
    queries = vectors[vector_of_example[query_examples]]
    query_keys = examples.text_keys[query_examples, 0]

    ranks = []
    losses = []
    for query_key, similarities in zip(query_keys.tolist(), _similarities(queries, passages)):
        positives, negatives = corpus.positives_and_negatives(query_key, similarities)
        candidates = np.concatenate([positives, negatives])
        is_relevant = np.arange(len(candidates)) < len(positives)
        ranks.append(ranks_of_relevant(candidates, is_relevant))
        losses.append(_contrastive_loss(scale * positives, scale * negatives))

    rankings = Rankings.from_ranks(query_examples, ranks)
    scores_by_query = np.column_stack([*rankings.per_query.values(), rankings.first_ranks, losses])
    is_query = examples.relevance == QUERY_ALONE
    query_of_example = np.searchsorted(query_keys, examples.text_keys[is_query, 0])
    scores[is_query] = scores_by_query[query_of_example]
    return scores


class _Corpus:
    """A data set's distinct passages, and which of them answer each query."""

    def __init__(self, examples: Examples) -> None:
        assert examples.text_keys is not None
        passage_examples = np.flatnonzero(examples.relevance != QUERY_ALONE)
        keys, first_copies = np.unique(examples.text_keys[passage_examples, 1], return_index=True)
        self.examples = passage_examples[first_copies]
        """(passages,): the index of an example that is each passage."""

        self._passage_of_key = {key: passage for passage, key in enumerate(keys.tolist())}
        self._answers = Answers.of_examples([examples])
        self._positives: dict[int, set[int]] = {}
        for query_key, passage_key in examples.text_keys[examples.relevance == POSITIVE].tolist():
            self._positives.setdefault(query_key, set()).add(self._passage_of_key[passage_key])

    def positives_and_negatives(self, query_key: int, similarities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Divides a query's (passages,) similarities.

        A passage that is the query itself, or that has the query as its own positive, is in neither part.
        """
        positives = sorted(self._positives[query_key])
        answering_keys = self._passage_of_key.keys() & self._answers.to(query_key)
        answering = [self._passage_of_key[key] for key in answering_keys]
        return similarities[positives], np.delete(similarities, answering)


def _similarities(queries: np.ndarray, passages: np.ndarray) -> Iterator[np.ndarray]:
    """Yields each query's (passages,) products, without ever holding those of all queries."""
    queries_at_once = max(1, MAX_SIMILARITIES_AT_ONCE // len(passages))
    for start in range(0, len(queries), queries_at_once):
        yield from queries[start : start + queries_at_once] @ passages.T


def _contrastive_loss(positive_logits: np.ndarray, negative_logits: np.ndarray) -> float:
    """Returns the mean over the positives of each one's cross-entropy against all the negatives."""
    if not len(negative_logits):
        return 0.0
    largest = negative_logits.max()
    logsumexp = largest + np.log(np.exp(negative_logits - largest).sum())
    return float(np.logaddexp(0, logsumexp - positive_logits).mean())
