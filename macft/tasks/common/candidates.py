"""Gives each query the passages that a reranker ranks for it: a few negatives in training, and all in evaluation.

This comes after the validation rows are held out. A held-out passage must not be a negative in training, where the
model would learn that it never answers anything.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from macft.data.examples import ExampleBuilder, Examples, Tokens
from macft.data.reading.text_pairs import TextPair
from macft.errors import MacftError, counted
from macft.notices import notice, say
from macft.tasks.common.bm25 import Bm25Index
from macft.tasks.common.retrieval_rows import NEGATIVE, POSITIVE, Answers, RetrievalRow, text_key
from macft.tasks.common.row_reader import RowReader
from macft.tasks.common.text_inputs import InputEncoder

# An evaluation runs the model on each pair of a query and a passage. Past this many pairs, a query meets only the
# passages that BM25 finds for it, so that the work does not grow with the square of the rows.
_MAX_EVALUATED_PAIRS = 40_000
_MIN_CANDIDATES = 20
# A hard negative is drawn from this many of BM25's best matches for each one that is needed.
_MATCHES_PER_HARD_NEGATIVE = 3
# One query may have thousands of rows. A spare draw for each of its answers would cost the square of that.
_MAX_SPARE_DRAWS = 64
_ROWS_TOKENIZED_AT_ONCE = 256
_SEED_STREAM = 2  # The validation split and the calibration sample have 0 and 1.


def given_pairs(reader: RowReader, rows: Sequence[RetrievalRow]) -> Examples:
    """Returns an example for each passage of each row. Its two sequences are the bare query and the bare passage."""
    encoder = InputEncoder(reader)
    builder = ExampleBuilder()
    text_keys = []
    relevance = []
    for start in range(0, len(rows), _ROWS_TOKENIZED_AT_ONCE):
        pairs = []
        row_numbers = []
        for row in rows[start : start + _ROWS_TOKENIZED_AT_ONCE]:
            passages = row.positives + row.negatives
            query_key = text_key(row.query)
            pairs += [TextPair(row.query, passage) for passage in passages]
            row_numbers += [row.number] * len(passages)
            text_keys += [(query_key, text_key(passage)) for passage in passages]
            relevance += [POSITIVE] * len(row.positives) + [NEGATIVE] * len(row.negatives)
        for number, texts in zip(row_numbers, encoder.encode_texts(pairs)):
            length = encoder.full_length(texts)
            if length > reader.max_length:
                reader.cut.append(length)
            builder.add(number, *(Tokens(ids, bytearray(len(ids))) for ids in texts))
    keys = np.array(text_keys, np.int64).reshape(-1, 2)
    return replace(builder.build(), text_keys=keys, relevance=np.array(relevance, np.int32))


@dataclass
class _Row:
    """One row of `given_pairs`. Its passages are numbers in the `_Corpus`."""

    number: int
    group: int
    query: np.ndarray
    query_key: int
    positives: list[int] = field(default_factory=list)
    negatives: list[int] = field(default_factory=list)


class _Corpus:
    """The rows and the distinct passages of one split."""

    def __init__(self, reader: RowReader, pairs: Examples, answers: Answers) -> None:
        assert pairs.text_keys is not None and pairs.relevance is not None
        self._reader = reader
        self._answers = answers
        self.encoder = InputEncoder(reader)
        self.rows: list[_Row] = []
        self.passages: list[np.ndarray] = []
        self.passage_keys: list[int] = []
        self._passage_by_key: dict[int, int] = {}
        self._answering_by_query: dict[int, set[int]] = {}
        for index, (query_key, passage_key) in enumerate(pairs.text_keys.tolist()):
            query, passage = pairs.sequences(index)
            number = int(pairs.rows[index])
            if not self.rows or self.rows[-1].number != number:
                group = int(pairs.independent_units[index])
                self.rows.append(_Row(number, group, query, query_key))
            if passage_key not in self._passage_by_key:
                self._passage_by_key[passage_key] = len(self.passages)
                self.passages.append(passage)
                self.passage_keys.append(passage_key)
            row = self.rows[-1]
            if pairs.relevance[index] == POSITIVE:
                row.positives.append(self._passage_by_key[passage_key])
            else:
                row.negatives.append(self._passage_by_key[passage_key])

    def answering(self, row: _Row) -> set[int]:
        """Returns the passages that must not be negatives for the row's query. Its rows all share one set."""
        if row.query_key not in self._answering_by_query:
            keys = self._answers.to(row.query_key)
            passages = {self._passage_by_key[key] for key in keys if key in self._passage_by_key}
            self._answering_by_query[row.query_key] = passages
        return self._answering_by_query[row.query_key]

    def best_matches(self, rows: Sequence[_Row]) -> Iterator[np.ndarray]:
        """Yields for each row the passages that share a token with its query, in BM25's order."""
        if not rows:
            return iter(())
        max_length = self._reader.max_length
        vocab_size = self._reader.model.spec.vocab_size
        index = Bm25Index([passage[:max_length] for passage in self.passages], vocab_size)
        return index.search([row.query[:max_length] for row in rows])

    def at_random(self, count: int, excluded: set[int], taken: list[int], random: np.random.Generator) -> list[int]:
        """Draws up to `count` different passages that are neither `excluded` nor, of the others, already `taken`."""
        passage_count = len(self.passages)
        allowed_count = passage_count - len(excluded) - len(taken)
        draw_count = count + len(taken) + min(len(excluded), _MAX_SPARE_DRAWS)
        while True:
            drawn = random.choice(passage_count, min(passage_count, draw_count), replace=False)
            not_taken = drawn[~np.isin(drawn, taken)]
            passages = _first_allowed(not_taken, count, excluded)
            if len(passages) == min(count, allowed_count):
                return passages
            draw_count *= 2

    def joined(self, row: _Row, passage: int | None) -> Tokens:
        """Returns the model's input for a query and a passage. None stands for an empty passage."""
        passage_ids = [] if passage is None else self.passages[passage].tolist()
        return self.encoder.join([row.query.tolist(), passage_ids])


def training_lists(
    reader: RowReader, pairs: Examples, all_splits: Sequence[Examples], max_negatives: int, seed: int
) -> Examples:
    """Returns examples whose sequences are a query joined with a positive, and then with each of its negatives.

    Their `values` are 1 for the positive, 0 for a negative, and NaN for a sequence that only fills the example up.
    A row with more than `max_negatives` negatives, or with several positives, gives several examples.
    """
    corpus = _Corpus(reader, pairs, _answers_in(all_splits))
    _mine_negatives(corpus, max_negatives, np.random.default_rng([seed, _SEED_STREAM]))
    lists: list[tuple[_Row, list[int]]] = []
    for row in corpus.rows:
        if row.negatives:
            lists += [(row, passages) for passages in _lists_of(row, max_negatives)]
    if not lists:
        raise MacftError(
            "Every passage answers every query, so there is nothing to rank. Add rows with other passages."
        )
    rows_left_out = sum(not row.negatives for row in corpus.rows)
    if rows_left_out:
        notice(f"Left out {counted(rows_left_out, 'row')} whose query every passage answers.")

    width = max(len(passages) for _, passages in lists)
    builder = ExampleBuilder()
    values = np.full((len(lists), width), np.nan)
    for index, (row, passages) in enumerate(lists):
        padding = [None] * (width - len(passages))
        sequences = [corpus.joined(row, passage) for passage in [*passages, *padding]]
        builder.add(row.number, *sequences)
        values[index, : len(passages)] = NEGATIVE
    values[:, 0] = POSITIVE
    return replace(builder.build(), values=values)


def _mine_negatives(corpus: _Corpus, count: int, random: np.random.Generator) -> None:
    """Gives each row that has no negatives `count` for each positive: half from BM25's best matches, half at random.

    With only hard negatives, a model learns that words in common speak against a passage.
    """
    rows = [row for row in corpus.rows if not row.negatives]
    for row, matches in zip(rows, corpus.best_matches(rows)):
        excluded = corpus.answering(row)
        needed = count * len(row.positives)
        hard_count = math.ceil(needed / 2)
        best_matches = _first_allowed(matches, _MATCHES_PER_HARD_NEGATIVE * hard_count, excluded)
        hard = random.permutation(best_matches)[:hard_count].tolist()
        easy = corpus.at_random(needed - len(hard), excluded, hard, random)
        row.negatives = hard + easy
    if rows:
        say(f"Mined negatives for {counted(len(rows), 'row')}, among {counted(len(corpus.passages), 'passage')}.")


def _lists_of(row: _Row, max_negatives: int) -> Iterator[list[int]]:
    """Deals a row's passages into the fewest lists that use them all. Each has one positive, and then negatives."""
    list_count = max(len(row.positives), math.ceil(len(row.negatives) / max_negatives))
    negative_count = min(max_negatives, len(row.negatives))
    for number in range(list_count):
        # Every `list_count`th negative comes first, so that hard ones are spread over the lists. Others fill it up.
        negatives = row.negatives[number::list_count]
        others = (passage for passage in row.negatives if passage not in negatives)
        filling = list(islice(others, negative_count - len(negatives)))
        yield [row.positives[number % len(row.positives)], *negatives, *filling]


def evaluation_pairs(reader: RowReader, pairs: Examples) -> Examples:
    """Returns an example for each distinct query with each passage, or with its likeliest ones if there are too many.

    A query's own positives and negatives stay with the rows that gave them, and the others go with its first row.
    """
    corpus = _Corpus(reader, pairs, _answers_in([pairs]))
    candidates = _candidates_by_row(corpus)
    builder = ExampleBuilder()
    text_keys = []
    groups = []
    relevance = []
    for row in corpus.rows:
        for passage in candidates[row.number]:
            builder.add(row.number, corpus.joined(row, passage))
            text_keys.append((row.query_key, corpus.passage_keys[passage]))
            groups.append(row.group)
            relevance.append(POSITIVE if passage in row.positives else NEGATIVE)
    return replace(
        builder.build(),
        groups=np.array(groups, np.int64),
        values=np.array(relevance, np.float64)[:, None],
        text_keys=np.array(text_keys, np.int64),
        relevance=np.array(relevance, np.int32),
    )


def _candidates_by_row(corpus: _Corpus) -> dict[int, list[int]]:
    """Returns the passages to evaluate with each row, by its number. No query meets a passage twice."""
    candidates: dict[int, list[int]] = {}
    listed_by_query: dict[int, set[int]] = {}
    first_rows = []
    for row in corpus.rows:
        if row.query_key not in listed_by_query:
            first_rows.append(row)
        listed = listed_by_query.setdefault(row.query_key, set())
        row_passages = dict.fromkeys(row.positives + row.negatives)
        candidates[row.number] = [passage for passage in row_passages if passage not in listed]
        listed.update(row_passages)

    passage_count = len(corpus.passages)
    candidate_count = max(_MIN_CANDIDATES, _MAX_EVALUATED_PAIRS // len(first_rows))
    if passage_count > candidate_count:
        notice(
            f"Each of the {len(first_rows):,} queries to evaluate is ranked among {candidate_count:,} of the "
            f"{passage_count:,} passages: its own, and those that BM25 puts first."
        )
    random = np.random.default_rng(0)
    for row, matches in zip(first_rows, corpus.best_matches(first_rows)):
        listed = listed_by_query[row.query_key]
        excluded = listed | corpus.answering(row)
        needed = max(0, candidate_count - len(listed))
        matching = _first_allowed(matches, needed, excluded)
        others = corpus.at_random(needed - len(matching), excluded, matching, random)
        candidates[row.number] += matching + others
    return candidates


def _answers_in(splits: Sequence[Examples]) -> Answers:
    positive_pairs = []
    for split in splits:
        assert split.text_keys is not None
        positive_pairs += split.text_keys[split.relevance == POSITIVE].tolist()
    return Answers(positive_pairs)


def _first_allowed(passages: np.ndarray, count: int, excluded: set[int]) -> list[int]:
    allowed = (passage for passage in map(int, passages) if passage not in excluded)
    return list(islice(allowed, count))
