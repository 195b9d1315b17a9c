"""Reranking: a cross-encoder reads a query together with a passage, and its head's one output says how well they fit.

A training example is a list: a query joined with a positive, and then with each of a few negatives. The list stays in
one micro-batch, where a decoder computes the query's tokens once. An example to evaluate is a single pair.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from macft.adapters.metadata import AdapterMetadata
from macft.adapters.single_output import cross_encoder_config
from macft.data.batching.objectives import Array, ClassLoss, Framework, Totals
from macft.data.examples import Examples
from macft.errors import MacftError
from macft.json_types import JsonObject
from macft.models.outputs import ModelOutput
from macft.recipe import Recipe, Train
from macft.tasks.common.candidates import evaluation_pairs, given_pairs, training_lists
from macft.tasks.common.retrieval_rows import NEGATIVE, POSITIVE, read_retrieval_splits
from macft.tasks.common.row_reader import OpenedRows, RowReader
from macft.tasks.metrics.confidence_intervals import Jackknife
from macft.tasks.metrics.retrieval import RANKING_METRICS, Rankings, ranks_of_relevant
from macft.tasks.task import ExampleMetrics, LearningRates, Prediction, ScoringModel, Task, TaskData, WrongExample

_OUTPUT_NAME = "relevance"
_FAR_BELOW_ANY_LOGIT = -1e9


@dataclass(frozen=True)
class RankingLoss(ClassLoss):
    """The mean over a step's lists of a listwise loss and a pointwise one, for a positive p and n negatives.

    listwise  = -log softmax(logits)[p]
    pointwise = (-n * log sigmoid(logits[p]) - sum over the negatives of log sigmoid(-logit)) / (n + 1)

    They are sentence-transformers' `ListNetLoss`, and its `BinaryCrossEntropyLoss` with n for `pos_weight`. The first
    learns the order. It cannot see a shift of all the logits, so the second gives a score a meaning of its own.
    """

    is_negative: np.ndarray
    """float32 (lists, width). A list's first sequence is its positive, and any others that are 0 here fill it up."""
    list_weight: float

    def loss(self, framework: Framework, logits: Array) -> Totals:
        list_count, width = self.is_negative.shape
        logits = logits[: list_count * width].reshape(list_count, width)
        negative_counts = self.is_negative.sum(axis=1, keepdims=True)
        is_filling = (self.is_negative == 0) & (np.arange(width) > 0)

        in_list = logits + framework.upload(np.float32(_FAR_BELOW_ANY_LOGIT) * is_filling)
        listwise = framework.xp.logsumexp(in_list, 1) - logits[:, 0]
        positive_weights = framework.upload(negative_counts / (negative_counts + 1))
        negative_weights = framework.upload(self.is_negative / (negative_counts + 1))
        positive_losses = positive_weights * framework.softplus(-logits[:, :1])
        negative_losses = negative_weights * framework.softplus(logits)
        return {"loss": (listwise.sum() + positive_losses.sum() + negative_losses.sum()) * self.list_weight}


class _Query(NamedTuple):
    """One query's passages. Each array is (passages,)."""

    examples: np.ndarray
    logits: np.ndarray
    is_relevant: np.ndarray

    @property
    def ranks(self) -> np.ndarray:
        """The ranks of its relevant passages, from 1 and ascending."""
        return ranks_of_relevant(self.logits, self.is_relevant)

    @property
    def loss(self) -> float:
        """The `RankingLoss` of a list with all its negatives, averaged over its positives."""
        positives = self.logits[self.is_relevant]
        negatives = self.logits[~self.is_relevant]
        listwise = np.logaddexp(positives, np.logaddexp.reduce(negatives, initial=-np.inf)) - positives
        pointwise = len(negatives) * np.logaddexp(0, -positives) + np.logaddexp(0, negatives).sum()
        return float(np.mean(listwise + pointwise / (len(negatives) + 1)))


@dataclass(frozen=True)
class Rerank(Task):
    """Learns to score a query's answers above other passages. Its scores are the head's logits: (examples, width)."""

    label: str
    """The name of the head's one output."""
    applies_sigmoid: bool = True
    """Whether a score is the logit's sigmoid. Another tool's model may ask for the logit itself."""

    name = "rerank"
    description = "reranking"
    pipeline_tag = "text-ranking"
    learning_rates = LearningRates(lora_small=3e-4, lora_large=1e-4, full_small=3e-5, full_large=1e-5)
    metric_names = (*RANKING_METRICS, "loss")
    main_metric = "ndcg"
    output = ModelOutput.SEQUENCE_LOGITS

    # Reading rows.

    @classmethod
    def read(cls, reader: RowReader, sources: Sequence[OpenedRows], existing_labels: list[str] | None) -> TaskData:
        labels = [_OUTPUT_NAME]
        if existing_labels and len(existing_labels) == 1:
            labels = existing_labels  # The model is a cross-encoder already, and so keeps its head.
        elif reader.settings.labels != "auto":
            labels = reader.settings.labels
        if len(labels) != 1:
            raise MacftError("A reranker has one output, so data.labels does not apply. Leave it out.")
        splits = [given_pairs(reader, rows) for rows in read_retrieval_splits(reader, sources)]
        return TaskData(cls, splits, labels, has_pairs=True)

    @classmethod
    def examples_to_train(cls, reader: RowReader, train: Examples, data: TaskData, recipe: Recipe) -> Examples:
        return training_lists(reader, train, data.splits, recipe.train.negatives, recipe.seed)

    @classmethod
    def examples_to_evaluate(cls, reader: RowReader, examples: Examples) -> Examples:
        return evaluation_pairs(reader, examples)

    # Making an instance, and its settings.

    @classmethod
    def for_training(cls, settings: Train, labels: list[str] | None, train: Examples) -> Task:
        assert labels
        return cls(labels[0])

    @classmethod
    def for_scoring(cls, metadata: AdapterMetadata) -> Task:
        assert metadata.labels
        return cls(metadata.labels[0], metadata.applies_sigmoid)

    def with_stored_settings(self, metadata: AdapterMetadata) -> AdapterMetadata:
        return replace(metadata, labels=[self.label])

    @property
    def head_activation(self) -> str:
        return "sigmoid()" if self.applies_sigmoid else ""

    def head_config(self) -> JsonObject:
        return {
            "id2label": {"0": self.label},
            "label2id": {self.label: 0},
            "problem_type": None,
            **cross_encoder_config(self.applies_sigmoid),
        }

    # Training and evaluating.

    def objective(
        self, examples: Examples, micro_batch: Sequence[int], step: Sequence[int], padded_size: int
    ) -> RankingLoss:
        is_negative = _relevance(examples)[list(micro_batch)] == NEGATIVE
        return RankingLoss(is_negative.astype(np.float32), 1 / len(step))

    def results(self, examples: Examples, micro_batch: Sequence[int], outputs: np.ndarray) -> np.ndarray:
        return outputs

    def score(self, model: ScoringModel, examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
        """Scores each sequence as an example of its own, since with no gradient a list need not stay together."""
        width = examples.width
        rows = np.repeat(examples.rows, width)
        pairs = Examples(
            examples.tokens, examples.loss_mask, examples.offsets, rows, token_type_ids=examples.token_type_ids
        )
        if indices is not None:
            indices = [index * width + column for index in indices for column in range(width)]
        return model.results(self, pairs, indices).reshape(len(examples), width)

    def metrics(self, examples: Examples, scores: np.ndarray) -> dict[str, float]:
        if not np.isfinite(scores).all():
            return {"loss": float("nan")}
        queries = _queries(examples, scores)
        return {**_rankings(queries).metrics(), "loss": float(np.mean([query.loss for query in queries]))}

    def replicates(self, examples: Examples, scores: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        queries = _queries(examples, scores)
        rankings = _rankings(queries)
        loss_sums = np.bincount(rankings.examples, [query.loss for query in queries], len(examples))
        query_counts = np.bincount(rankings.examples, minlength=len(examples))
        return {**rankings.replicates(jackknife, len(examples)), "loss": jackknife.means(loss_sums, query_counts)}

    def per_example(self, examples: Examples, scores: np.ndarray) -> list[ExampleMetrics]:
        """Gives a line to each query, at the first of its examples. The other examples get none."""
        queries = _queries(examples, scores)
        rankings = _rankings(queries)
        lines: list[ExampleMetrics] = [{} for _ in range(len(examples))]
        for query, example, ndcg in zip(queries, rankings.examples, rankings.ndcg.tolist()):
            lines[example] = {
                "rank": int(query.ranks[0]),
                "passages": len(query.logits),
                "ndcg": ndcg,
                "loss": query.loss,
            }
        return lines

    # Reporting and predicting.

    def details(self, examples: Examples, scores: np.ndarray) -> dict[str, object]:
        return {"labels": [self.label]}

    def worst_mistakes(self, examples: Examples, scores: np.ndarray, count: int) -> list[WrongExample]:
        """Returns the queries whose answer is not ranked first, each as the pair of the query and that answer."""
        wrong_queries = [query for query in _queries(examples, scores) if query.ranks[0] > 1]
        wrong_queries.sort(key=lambda query: -query.loss)
        return [
            WrongExample(
                example=int(query.examples[query.is_relevant][0]),
                expected="rank 1",
                predicted=f"rank {query.ranks[0]:,} of {len(query.logits):,}",
                loss=query.loss,
            )
            for query in wrong_queries[:count]
        ]

    def example_labels(self, examples: Examples, index: int) -> list[str]:
        relevance = _relevance(examples)[index]
        if relevance[0] == NEGATIVE:
            return ["negative"]
        return ["positive"]

    def example_note(self, examples: Examples, index: int) -> str:
        if examples.width == 1:
            return ""
        return f"ranked against {np.count_nonzero(_relevance(examples)[index] == NEGATIVE)} of the other passages"

    def predictions(self, scores: np.ndarray) -> list[Prediction]:
        values = scores[:, 0]
        if self.applies_sigmoid:
            values = np.exp(-np.logaddexp(0, -values))
        return [{"value": value} for value in values.tolist()]

    def empty_prediction(self) -> Prediction:
        return {"value": None}

    @property
    def can_rerank(self) -> bool:
        return True


def _relevance(examples: Examples) -> np.ndarray:
    """Returns (examples, width): `POSITIVE` or `NEGATIVE` for each sequence, and NaN for one that fills a list up."""
    assert examples.values is not None
    return examples.values


def _queries(examples: Examples, scores: np.ndarray) -> list[_Query]:
    """Gathers the passages of each query: the pairs that have its text, or in training the sequences of one list."""
    relevance = _relevance(examples)
    example_of_pair, _ = np.nonzero(~np.isnan(relevance))
    logits = scores[~np.isnan(relevance)]
    is_relevant = relevance[~np.isnan(relevance)] == POSITIVE
    query_of_pair = example_of_pair if examples.text_keys is None else examples.text_keys[:, 0]

    by_query = np.argsort(query_of_pair, kind="stable")
    _, query_starts = np.unique(query_of_pair[by_query], return_index=True)
    pairs_by_query = np.split(by_query, query_starts[1:])
    pairs_by_query.sort(key=lambda pairs: pairs[0])
    queries = [_Query(example_of_pair[pairs], logits[pairs], is_relevant[pairs]) for pairs in pairs_by_query]
    # A selection of the rows may have left a query with none of its answers.
    return [query for query in queries if query.is_relevant.any()]


def _rankings(queries: Sequence[_Query]) -> Rankings:
    first_examples = np.array([query.examples[0] for query in queries])
    return Rankings.from_ranks(first_examples, (query.ranks for query in queries))
