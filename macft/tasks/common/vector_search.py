"""Searches all of a data set's passages for each of its queries, by the cosine similarity of their vectors."""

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

    is_query = examples.relevance == QUERY_ALONE
    passage_keys, first_copies = np.unique(examples.text_keys[~is_query, 1], return_index=True)
    passages = vectors[vector_of_example[~is_query][first_copies]]
    column_of_key = {key: column for column, key in enumerate(passage_keys.tolist())}
    positive_columns: dict[int, set[int]] = {}
    for query_key, passage_key in examples.text_keys[examples.relevance == POSITIVE].tolist():
        positive_columns.setdefault(query_key, set()).add(column_of_key[passage_key])
    answers = Answers.of_examples([examples])

    query_examples = first_query_examples(examples)
    query_keys = examples.text_keys[query_examples, 0]
    queries_at_once = max(1, MAX_SIMILARITIES_AT_ONCE // len(passages))
    ranks = []
    losses = []
    for start in range(0, len(query_examples), queries_at_once):
        chunk = slice(start, start + queries_at_once)
        all_similarities = vectors[vector_of_example[query_examples[chunk]]] @ passages.T
        for query_key, similarities in zip(query_keys[chunk].tolist(), all_similarities):
            # A passage that is the query itself, or that has it as its own positive, is neither right nor wrong.
            answering_columns = [column_of_key[key] for key in column_of_key.keys() & answers.to(query_key)]
            negatives = np.delete(similarities, answering_columns)
            positives = similarities[sorted(positive_columns[query_key])]
            is_relevant = np.arange(len(positives) + len(negatives)) < len(positives)
            ranks.append(ranks_of_relevant(np.concatenate([positives, negatives]), is_relevant))
            losses.append(_contrastive_loss(scale * positives, scale * negatives))

    rankings = Rankings.from_ranks(query_examples, ranks)
    by_query = np.column_stack([*rankings.per_query.values(), rankings.first_ranks, losses])
    scores[is_query] = by_query[np.searchsorted(query_keys, examples.text_keys[is_query, 0])]
    return scores


def _contrastive_loss(positive_logits: np.ndarray, negative_logits: np.ndarray) -> float:
    """Returns the mean over the positives of each one's cross-entropy against all the negatives."""
    if not len(negative_logits):
        return 0.0
    largest = negative_logits.max()
    logsumexp = largest + np.log(np.exp(negative_logits - largest).sum())
    return float(np.logaddexp(0, logsumexp - positive_logits).mean())
