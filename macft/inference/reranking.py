"""Sorts texts for a query, with a model whose head gives one number for a pair."""

import math
from collections.abc import Iterable, Mapping, Sequence

from macft.data.reading.rows import is_missing
from macft.errors import MacftError
from macft.inference.classification import predict
from macft.inference.session import InferenceSession
from macft.json_types import JsonObject


def rerank(session: InferenceSession, query: str, texts: Iterable[str], top_n: int | None) -> list[JsonObject]:
    """Returns the `index`, `score` and `text` of all the texts or of the best `top_n`, the best first."""
    require_reranker(session)
    if not isinstance(query, str) or is_missing(query):
        raise MacftError("The query must be a text that is not empty.")
    if isinstance(texts, str | Mapping) or hasattr(texts, "columns") or not isinstance(texts, Iterable):
        raise MacftError("rerank takes a query and a list of texts. For a table, give one of its columns.")
    if top_n is not None and top_n < 1:
        raise MacftError(f"top_n must be at least 1, not {top_n}.")
    texts = list(texts)
    scores = [prediction["value"] for prediction in predict(session, [(query, text) for text in texts])]
    return [{"index": index, "score": scores[index], "text": texts[index]} for index in best_first(scores)[:top_n]]


def require_reranker(session: InferenceSession) -> None:
    if not session.task.can_rerank or session.data.takes_pairs is False:
        raise MacftError(
            "This model is not a reranker: it gives no single score for a pair of texts. Train one with task=rerank."
        )


def best_first(scores: Sequence[float | None]) -> list[int]:
    """Returns the indices of the scores from the highest down. Equal ones keep their order, and None comes last."""
    keys = [math.inf if score is None else -score for score in scores]
    return sorted(range(len(scores)), key=keys.__getitem__)
