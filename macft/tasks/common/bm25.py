"""A BM25 index over token ids, which finds the passages that look most like an answer to a query.

Token ids serve as its terms, so it needs no rules for any language, and finds names that two languages share.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# The usual values of BM25's two parameters.
_K1 = 1.2
_B = 0.75
# A term keeps only the passages in which it weighs most, so that a search costs the same in a corpus of any size.
_MAX_PASSAGES_PER_TERM = 256
_QUERIES_AT_ONCE = 256


class Bm25Index:
    """Holds each term's weight in each passage."""

    def __init__(self, passages: Sequence[np.ndarray], vocab_size: int) -> None:
        """`passages` are arrays of token ids."""
        from scipy.sparse import csr_array  # Slow to import.

        self._vocab_size = vocab_size
        counts = _term_counts(passages, vocab_size).tocoo()
        passage_of_entry, term_of_entry = counts.coords
        lengths = np.array([len(passage) for passage in passages])
        passage_counts = np.bincount(term_of_entry, minlength=vocab_size)
        idf = np.log1p((len(passages) - passage_counts + 0.5) / (passage_counts + 0.5))
        saturation = _K1 * (1 - _B + _B * lengths / max(1, lengths.mean()))
        weights = idf[term_of_entry] * counts.data / (counts.data + saturation[passage_of_entry])

        heaviest_first = np.lexsort((-weights, term_of_entry))
        term_starts = np.cumsum(passage_counts) - passage_counts
        rank_in_term = np.arange(len(weights)) - term_starts[term_of_entry[heaviest_first]]
        kept = heaviest_first[rank_in_term < _MAX_PASSAGES_PER_TERM]
        entries = (weights[kept], (term_of_entry[kept], passage_of_entry[kept]))
        self._weights = csr_array(entries, shape=(vocab_size, len(passages)))

    def search(self, queries: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """Yields for each query the numbers of the passages that share a term with it, the best match first."""
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            terms = _term_counts(queries[start : start + _QUERIES_AT_ONCE], self._vocab_size).sign()
            scores = terms @ self._weights
            for first, last in zip(scores.indptr, scores.indptr[1:]):
                passages = scores.indices[first:last]
                # In float32, the order does not depend on the last bits of a machine's logarithm.
                yield passages[np.lexsort((passages, -scores.data[first:last].astype(np.float32)))]


def _term_counts(texts: Sequence[np.ndarray], vocab_size: int) -> "csr_array":
    """Returns how often each token occurs in each text: (texts, vocab_size)."""
    from scipy.sparse import csr_array  # Slow to import.

    offsets = np.cumsum([0, *map(len, texts)])
    terms = np.concatenate(texts)
    counts = csr_array((np.ones(len(terms), np.float32), terms, offsets), shape=(len(texts), vocab_size))
    counts.sum_duplicates()
    return counts
