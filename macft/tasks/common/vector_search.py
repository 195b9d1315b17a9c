"""Searches all of a data set's passages for each of its queries, by the cosine similarity of their vectors."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from macft.data.examples import Examples
from macft.tasks.common.contrastive import MAX_SIMILARITIES_AT_ONCE
from macft.tasks.common.retrieval_rows import POSITIVE, QUERY_ALONE, Answers, keys_of_passages, keys_of_queries
from macft.tasks.metrics.retrieval import RANKING_METRICS, Rankings, ranks_among

SEARCH_COLUMNS = (*RANKING_METRICS, "rank", "loss")
"""What `search` gives for a query. `rank` is that of its best positive, and `loss` the contrastive loss."""

_MIN_NORM = 1e-12


def first_query_examples(examples: Examples) -> np.ndarray:
    """Returns the index of the first example that is each distinct query, in the order of the queries' keys."""
    assert examples.relevance is not None
    return _first_with_each_key(keys_of_queries(examples), examples.relevance == QUERY_ALONE)


def first_passage_examples(examples: Examples) -> np.ndarray:
    """Does what `first_query_examples` does, for the positives and the negatives."""
    assert examples.relevance is not None
    return _first_with_each_key(keys_of_passages(examples), examples.relevance != QUERY_ALONE)


def _first_with_each_key(keys: np.ndarray, is_candidate: np.ndarray) -> np.ndarray:
    """Returns the index of the first candidate that has each distinct key. Both arguments are (examples,)."""
    candidates = np.flatnonzero(is_candidate)
    _, firsts = np.unique(keys[candidates], return_index=True)
    return candidates[firsts]


def search(examples: Examples, vectors: np.ndarray, vector_of_example: np.ndarray, scale: float) -> np.ndarray:
    """Returns (examples, `SEARCH_COLUMNS`), with zeros for each passage. A query has the positives of all its rows.

    vectors: (distinct texts, dimensions).
    vector_of_example: (examples,).
    """
    scores = np.zeros((len(examples), len(SEARCH_COLUMNS)))
    if not np.isfinite(vectors).all():
        return np.full_like(scores, np.nan)

    # Each distinct query is ranked once, among the distinct passages.
    query_examples = first_query_examples(examples)
    corpus = _Corpus(examples)
    similarities = _cosine_similarities(
        queries=vectors[vector_of_example[query_examples]],
        passages=vectors[vector_of_example[corpus.examples]],
    )
    query_keys = keys_of_queries(examples)
    distinct_keys = query_keys[query_examples]
    candidates = map(corpus.candidates, distinct_keys.tolist(), similarities)
    scores_by_query = _score_queries(query_examples, candidates, scale)

    # Each row that repeats a query gets that query's scores too.
    is_query = examples.relevance == QUERY_ALONE
    query_numbers = np.searchsorted(distinct_keys, query_keys[is_query])
    scores[is_query] = scores_by_query[query_numbers]
    return scores


class _Candidates(NamedTuple):
    """One query's similarities with the passages that answer it, and with those that do not."""

    positives: np.ndarray
    """(its positives,)"""
    negatives: np.ndarray
    """(the other passages,)"""


class _Corpus:
    """A data set's distinct passages, and which of them answer each query."""

    def __init__(self, examples: Examples) -> None:
        assert examples.text_keys is not None
        self.examples = first_passage_examples(examples)
        """(passages,): the index of an example that is each passage."""
        self._answers = Answers.of_examples([examples])

        keys = keys_of_passages(examples)[self.examples]
        self._passage_of_key = {key: passage for passage, key in enumerate(keys.tolist())}

        self._positives: dict[int, set[int]] = {}
        """For each query's key, the passages that its rows give as positives."""
        positive_pairs = examples.text_keys[examples.relevance == POSITIVE]
        for query_key, passage_key in positive_pairs.tolist():
            positives = self._positives.setdefault(query_key, set())
            positives.add(self._passage_of_key[passage_key])

    def candidates(self, query_key: int, similarities: np.ndarray) -> _Candidates:
        """Divides a query's (passages,) similarities.

        A passage that is the query itself, or that has the query as its own positive, is in neither part.
        """
        positives = sorted(self._positives[query_key])
        answering_keys = self._passage_of_key.keys() & self._answers.to(query_key)
        answering = [self._passage_of_key[key] for key in answering_keys]
        return _Candidates(
            positives=similarities[positives],
            negatives=np.delete(similarities, answering),
        )


def _score_queries(query_examples: np.ndarray, candidates_by_query: Iterator[_Candidates], scale: float) -> np.ndarray:
    """Returns (queries, `SEARCH_COLUMNS`)."""
    ranks = []
    losses = []
    for positives, negatives in candidates_by_query:
        ranks.append(ranks_among(positives, negatives))
        losses.append(_contrastive_loss(scale * positives, scale * negatives))
    rankings = Rankings.from_ranks(query_examples, ranks)
    metrics = rankings.per_query.values()
    return np.column_stack([*metrics, rankings.first_ranks, losses])


def _cosine_similarities(queries: np.ndarray, passages: np.ndarray) -> Iterator[np.ndarray]:
    """Yields each query's (passages,) similarities, without ever holding those of all queries.

    Both arguments are (texts, dimensions).
    """
    queries = _normalized(queries)
    passages = _normalized(passages)
    queries_at_once = max(1, MAX_SIMILARITIES_AT_ONCE // len(passages))
    for start in range(0, len(queries), queries_at_once):
        some_queries = queries[start : start + queries_at_once]
        yield from some_queries @ passages.T


def _normalized(vectors: np.ndarray) -> np.ndarray:
    """Scales each row of (texts, dimensions) to a length of 1."""
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    unit_vectors = vectors / np.maximum(norms, _MIN_NORM)
    return np.asarray(unit_vectors, np.float32)


def _contrastive_loss(positive_logits: np.ndarray, negative_logits: np.ndarray) -> float:
    """Returns the mean over the positives of each one's cross-entropy against all the negatives."""
    if not len(negative_logits):
        return 0.0
    largest = negative_logits.max()
    exponentials = np.exp(negative_logits - largest)
    logsumexp = largest + np.log(exponentials.sum())
    # -log(e^p / (e^p + e^n)) is log(1 + e^(n - p)).
    losses = np.logaddexp(0, logsumexp - positive_logits)
    return float(losses.mean())
