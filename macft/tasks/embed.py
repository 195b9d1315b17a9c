"""Embedding models: a query's vector learns to lie nearer to its passage's than to any other passage's in the step.

Each text is an example of its own. A row gives its query, then its positives, and then its negatives.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from macft.adapters.metadata import AdapterMetadata
from macft.data.batching.distinct import distinct_examples
from macft.data.batching.pooling import Pooling
from macft.data.examples import Examples
from macft.data.reading.shapes import RowKind
from macft.errors import MacftError
from macft.models.outputs import ModelOutput
from macft.models.sentence_modules.modules import SentenceModules
from macft.notices import notice
from macft.recipe import DEFAULT_SCALE, Train
from macft.tasks.common.contrastive import Contrastive
from macft.tasks.common.pooled_texts import PooledTextEncoder
from macft.tasks.common.retrieval_examples import tokenize_retrieval_splits
from macft.tasks.common.retrieval_rows import (
    NEGATIVE,
    POSITIVE,
    QUERY_ALONE,
    Answers,
    read_retrieval_splits,
)
from macft.tasks.common.row_reader import OpenedRows, RowReader
from macft.tasks.common.vector_search import SEARCH_COLUMNS, first_passage_examples, first_query_examples, search
from macft.tasks.metrics.confidence_intervals import Jackknife
from macft.tasks.metrics.retrieval import RANKING_METRICS
from macft.tasks.task import (
    ExampleMetrics,
    LearningRates,
    ScoringModel,
    StepBatch,
    StepContext,
    Task,
    TaskData,
    WrongExample,
)

_METRICS = (*RANKING_METRICS, "loss")
_ROLES = {QUERY_ALONE: "query", POSITIVE: "positive", NEGATIVE: "negative"}
# Among no more passages than this, every ranking has the answer in its first 10, and the metrics say little.
_FEW_PASSAGES = 10


@dataclass(frozen=True)
class Embed(Task):
    """Learns vectors for search. Its scores are the `SEARCH_COLUMNS` of each query, and zeros for each passage."""

    scale: float
    """The factor on cosine similarities in the loss."""
    modules: SentenceModules | None = None
    answers: Answers | None = None
    """Which passages answer which queries, in any split of the run's data."""

    name = "embed"
    description = "text embeddings"
    learning_rates = LearningRates(lora_small=1e-3, lora_large=1e-4, full_small=2e-5, full_large=1e-5)
    default_batch_size = 32
    inferred_from = RowKind.RETRIEVAL
    metric_names = _METRICS
    main_metric = "ndcg"
    output = ModelOutput.POOLED_STATE
    steps_by_row = True
    couples_examples = True

    @classmethod
    def read(cls, reader: RowReader, sources: Sequence[OpenedRows], existing_labels: list[str] | None) -> TaskData:
        splits = read_retrieval_splits(reader, sources)
        return TaskData(cls, tokenize_retrieval_splits(reader, splits))

    @classmethod
    def for_training(cls, settings: Train, labels: list[str] | None, train: Examples) -> Task:
        assert train.relevance is not None
        if _passage_count(train) < 2:
            raise MacftError("All the rows have the same passage, so no query has a negative to tell it from.")
        if settings.batch_size == 1 and not (train.relevance == NEGATIVE).any():
            raise MacftError(
                "With train.batch_size=1 and no negatives in the rows, a query has only its own passage to choose "
                "from. Raise train.batch_size, which needs no more memory."
            )
        return cls(settings.scale)

    def with_data(self, reader: RowReader, splits: Sequence[Examples]) -> Task:
        modules = PooledTextEncoder(reader).modules
        if modules.similarity != "cosine":
            notice(f"This model compares vectors by {modules.similarity[:20]}. It is trained and saved for cosine.")
        return replace(self, modules=replace(modules, similarity="cosine"), answers=Answers.of_examples(splits))

    @classmethod
    def for_scoring(cls, metadata: AdapterMetadata) -> Task:
        return cls(metadata.recipe.get("train.scale", DEFAULT_SCALE), metadata.sentence_modules)

    def with_stored_settings(self, metadata: AdapterMetadata) -> AdapterMetadata:
        assert self.modules
        return replace(metadata, sentence_modules=self.modules, pooling="+".join(self.modules.pooling))

    @property
    def used_settings(self) -> set[str]:
        return {"scale", "prompts"}

    def check_validation(self, settings: Train, valid: Examples) -> None:
        passage_count = _passage_count(valid)
        if passage_count <= _FEW_PASSAGES:
            notice(
                f"Validation ranks each query's passage among only {passage_count}, which flatters any model. "
                "For a harder test, name more rows with data.valid."
            )

    def step_batch(self, context: StepContext, indices: list[int]) -> StepBatch:
        assert self.answers
        texts = distinct_examples(context.examples, indices)
        loss = Contrastive.of_step(context.examples, indices, texts.places, self.answers, self.scale)
        return StepBatch(self, context.examples, texts.indices, step_loss=loss)

    def objective(
        self, examples: Examples, micro_batch: Sequence[int], step: Sequence[int], padded_size: int
    ) -> Pooling:
        assert self.modules
        return Pooling.of(self.modules, examples, micro_batch)

    @property
    def result_width(self) -> int:
        assert self.modules
        return self.modules.dimensions

    def results(self, examples: Examples, micro_batch: Sequence[int], outputs: np.ndarray) -> np.ndarray:
        return outputs

    def score(self, model: ScoringModel, examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
        """Ranks all the examples' passages for each query, so it takes no `indices`."""
        assert indices is None
        texts = distinct_examples(examples, range(len(examples)))
        vectors = model.results(self, examples.take(_mask(examples, texts.indices)))
        return search(examples, vectors, texts.places, self.scale)

    def metrics(self, examples: Examples, scores: np.ndarray) -> dict[str, float]:
        columns = _by_name(scores[first_query_examples(examples)])
        return {name: float(columns[name].mean()) for name in _METRICS}

    def replicates(self, examples: Examples, scores: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        is_counted = _mask(examples, first_query_examples(examples))
        columns = _by_name(scores)
        return {name: jackknife.means(columns[name] * is_counted, is_counted) for name in _METRICS}

    def per_example(self, examples: Examples, scores: np.ndarray) -> list[ExampleMetrics]:
        rows: list[ExampleMetrics] = [{} for _ in range(len(examples))]
        for index in np.flatnonzero(examples.relevance == QUERY_ALONE).tolist():
            columns = dict(zip(SEARCH_COLUMNS, scores[index].tolist()))
            rows[index] = {"rank": int(columns["rank"]), "ndcg": columns["ndcg"], "loss": columns["loss"]}
        return rows

    def details(self, examples: Examples, scores: np.ndarray) -> dict[str, object]:
        return {"passages": _passage_count(examples)}

    def example_labels(self, examples: Examples, index: int) -> list[str]:
        assert examples.relevance is not None
        return [_ROLES[int(examples.relevance[index])]]

    def worst_mistakes(self, examples: Examples, scores: np.ndarray, count: int) -> list[WrongExample]:
        """Returns the queries for which a wrong passage comes first."""
        columns = _by_name(scores)
        queries = first_query_examples(examples)
        wrong_queries = queries[columns["rank"][queries] > 1]
        worst_first = wrong_queries[np.argsort(-columns["loss"][wrong_queries], kind="stable")]
        passage_count = _passage_count(examples)
        return [
            WrongExample(
                example=index,
                expected="rank 1",
                predicted=f"rank {int(columns['rank'][index]):,} of {passage_count:,}",
                loss=float(columns["loss"][index]),
            )
            for index in worst_first[:count].tolist()
        ]


def _by_name(scores: np.ndarray) -> dict[str, np.ndarray]:
    """Returns each of the `SEARCH_COLUMNS` of (examples, columns) scores."""
    return dict(zip(SEARCH_COLUMNS, scores.T))


def _mask(examples: Examples, indices: Sequence[int] | np.ndarray) -> np.ndarray:
    """Marks the examples at these indices: bool (examples,)."""
    return np.isin(np.arange(len(examples)), indices)


def _passage_count(examples: Examples) -> int:
    return len(first_passage_examples(examples))
