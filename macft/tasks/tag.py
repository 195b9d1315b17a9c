"""Token classification: named entities, or a tag for each word such as its part of speech."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from macft.adapters.adapter import Tensors
from macft.adapters.metadata import AdapterMetadata
from macft.data.batching.padding import padded
from macft.data.examples import ExampleBuilder, Examples
from macft.data.reading.shapes import RowKind
from macft.json_types import JsonObject
from macft.models.outputs import ModelOutput
from macft.recipe import Train
from macft.tasks.classify import CrossEntropy, log_softmax
from macft.tasks.common.loss_positions import sequence_spans, target_counts
from macft.tasks.common.row_reader import OpenedRows, RowReader
from macft.tasks.metrics.classification import label_table
from macft.tasks.metrics.confidence_intervals import Jackknife
from macft.tasks.metrics.entities import micro_averages
from macft.tasks.tagging.head_tags import HeadTags
from macft.tasks.tagging.predictions import prediction_for, without_doubtful_entities
from macft.tasks.tagging.reading import read_tagged_splits
from macft.tasks.tagging.scored_words import ScoredWords
from macft.tasks.tagging.suspects import most_doubtful_words
from macft.tasks.tagging.windows import limit_window_length, windows
from macft.tasks.tagging.words import JoinedWords, split_into_pieces
from macft.tasks.task import ExampleMetrics, LearningRates, Prediction, Suspect, Task, TaskData, WrongExample

# The columns of the scores: the likeliest output, its probability, and the loss of the right one.
_PREDICTED, _CONFIDENCE, _LOSS = range(3)


@dataclass(frozen=True)
class Tagging(Task):
    """Learns a tag for the first token of each word.

    An example is one window of a text, and its scores have a row for each loss position.
    """

    labels: list[str]
    """The names of the head's outputs."""

    name = "tag"
    description = "token classification"
    learning_rates = LearningRates(lora_small=1e-3, lora_large=1e-4, full_small=5e-5, full_large=1e-5)
    inferred_from = RowKind.TAGGED
    # The loss starts to rise long before F1 stops improving, so it would choose too early a checkpoint.
    metric_names = ("f1", "precision", "recall", "loss")
    main_metric = "f1"
    output = ModelOutput.TOKEN_LOGITS
    can_audit = True
    gives_confidence = True

    @cached_property
    def _head(self) -> HeadTags:
        return HeadTags(self.labels)

    @classmethod
    def read(cls, reader: RowReader, sources: Sequence[OpenedRows], existing_labels: list[str] | None) -> TaskData:
        """Reads tagged words or spans, and makes an example of each window of each text."""
        splits, labels = read_tagged_splits(reader, sources, existing_labels)
        return TaskData(cls, splits, labels)

    @classmethod
    def for_training(cls, settings: Train, labels: list[str] | None, train: Examples) -> Task:
        assert labels
        return cls(labels)

    @classmethod
    def for_scoring(cls, metadata: AdapterMetadata) -> Task:
        assert metadata.labels
        return cls(metadata.labels)

    def with_stored_settings(self, metadata: AdapterMetadata) -> AdapterMetadata:
        return replace(metadata, labels=self.labels)

    def head_config(self) -> JsonObject:
        """Names the outputs in an export's config, where transformers' pipeline looks for them."""
        id2label = {}
        label2id = {}
        for index, label in enumerate(self.labels):
            id2label[str(index)] = label
            label2id[label] = index
        return {"id2label": id2label, "label2id": label2id}

    # Training.

    def initial_head(
        self, head: Tensors, output: str, train: Examples, sample_inputs: Callable[[int], np.ndarray]
    ) -> Tensors:
        """Starts at the tags' frequencies. Otherwise the first steps bend the model only to say that most are O."""
        bias_name = f"{output}.bias"
        if bias_name not in head:
            return head
        assert train.tags is not None
        # One more of each gives a logarithm to a tag that never occurs.
        occurrences = np.repeat(train.occurrences, target_counts(train))
        counts = 1 + np.bincount(train.tags[train.loss_mask], occurrences, minlength=len(self.labels))
        bias = np.log(counts / counts.mean())
        return head | {bias_name: bias.astype(np.float32)}

    def objective(
        self, examples: Examples, micro_batch: Sequence[int], step: Sequence[int], padded_size: int
    ) -> CrossEntropy:
        """Weighs each loss position of the step equally, so that any split into micro-batches gives the same loss."""
        positions_in_step = len(_targets(examples, step))
        is_target = _targets(examples, micro_batch)[:, None] == np.arange(len(self.labels))
        weights = is_target.astype(np.float32) / np.float32(positions_in_step)
        return CrossEntropy(padded(weights, padded_size))

    # Evaluating.

    @property
    def result_width(self) -> int:
        return _LOSS + 1

    def result_counts(self, examples: Examples) -> np.ndarray:
        """Each example has a row of scores for each of its loss positions."""
        return target_counts(examples)

    def results(self, examples: Examples, micro_batch: Sequence[int], outputs: np.ndarray) -> np.ndarray:
        """Turns (loss positions, labels) logits into (loss positions, result_width). New texts have losses of 0."""
        log_probs = log_softmax(outputs)
        predicted = log_probs.argmax(axis=1)
        confidences = np.exp(log_probs.max(axis=1))
        losses = np.zeros(len(outputs))
        if examples.tags is not None:
            losses = -log_probs[np.arange(len(outputs)), _targets(examples, micro_batch)]
        return np.column_stack([predicted, confidences, losses])

    def metrics(self, examples: Examples, scores: np.ndarray) -> dict[str, float]:
        """Returns F1, precision and recall over the entities of all texts, and the mean loss."""
        if not np.isfinite(scores).all():
            return {"loss": float("nan")}
        counts = self._words(examples, scores).counts_by_example()
        values = micro_averages(counts.sum(axis=0))
        values["loss"] = scores[:, _LOSS].mean()
        return {name: float(value) for name, value in values.items()}

    def replicates(self, examples: Examples, scores: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        """Returns the same metrics with each of the jackknife's groups left out."""
        counts = self._words(examples, scores).counts_by_example()
        values = micro_averages(jackknife.sums(counts))
        values["loss"] = jackknife.means(_summed_losses(examples, scores), target_counts(examples))
        return values

    def per_example(self, examples: Examples, scores: np.ndarray) -> list[ExampleMetrics]:
        """Gives each text's first window a line for the whole text, with a tag for each word."""
        words = self._words(examples, scores)
        losses = _summed_losses(examples, scores)
        position_counts = target_counts(examples)
        rows: list[ExampleMetrics] = [{} for _ in range(len(examples))]
        for text in words.texts:
            text_windows = words.windows_of(text)
            loss = losses[text_windows].sum() / position_counts[text_windows].sum()
            rows[text_windows.start] = {
                "predicted": " ".join(self._names(words.predicted_outputs[text])),
                "expected": " ".join(self._names(words.true_outputs[text])),
                "loss": float(loss),
            }
        return rows

    def _words(self, examples: Examples, scores: np.ndarray) -> ScoredWords:
        """Returns the examples' words, with the tags that these scores give them."""
        return ScoredWords(examples, self._head, scores[:, _PREDICTED])

    def _names(self, outputs: np.ndarray) -> list[str]:
        """Returns the label of each of these outputs."""
        return [self.labels[output] for output in outputs.tolist()]

    # Reporting.

    def details(self, examples: Examples, scores: np.ndarray) -> dict[str, object]:
        """Returns the head's labels, and each entity type's precision, recall, F1 and support."""
        counts = self._words(examples, scores).entities.counts_by_type(self._head.types)
        return {"labels": self.labels, "per_label": label_table(self._head.types, counts)}

    def example_labels(self, examples: Examples, index: int) -> list[str]:
        """Returns the right tag at each of an example's loss positions."""
        return self._names(_targets(examples, [index]))

    def worst_mistakes(self, examples: Examples, scores: np.ndarray, count: int) -> list[WrongExample]:
        """Lists the entities that each example's prediction lacks, and those that it has wrongly."""
        wrong_entities = self._words(examples, scores).wrong_entities()
        losses = _summed_losses(examples, scores).tolist()
        worst_first = sorted(wrong_entities, key=losses.__getitem__, reverse=True)
        mistakes = []
        for index in worst_first[:count]:
            missed, spurious = wrong_entities[index]
            mistakes.append(WrongExample(index, missed, spurious, losses[index]))
        return mistakes

    def audit(self, examples: Examples, outputs: np.ndarray, features: np.ndarray) -> list[Suspect]:
        """Each text's suspect is its most doubtful word."""
        return most_doubtful_words(self.labels, examples, outputs, features)

    # Predicting.

    def joined_words(self, words: Sequence[str]) -> str:
        """Joins the words as training did."""
        return JoinedWords.of(words, always_spaces=self._head.are_plain)

    def tag_texts(
        self, reader: RowReader, texts: Sequence[str], score: Callable[[Examples], np.ndarray]
    ) -> list[Prediction]:
        """Scores the windows of all texts together. They give a row for each piece of each text, in order."""
        limit_window_length(reader)
        all_pieces = [split_into_pieces(reader.model.tokenizer, text) for text in texts]
        builder = ExampleBuilder()
        for number, pieces in enumerate(all_pieces):
            for window in windows(reader, pieces):
                builder.add(number, window)
        examples = builder.build()
        scores = np.zeros((0, self.result_width))
        if examples:  # Every text may be empty.
            scores = score(examples)

        outputs = scores[:, _PREDICTED].astype(int)
        confidences = scores[:, _CONFIDENCE]
        predictions = []
        start = 0
        for text, pieces in zip(texts, all_pieces):
            rows = slice(start, start + len(pieces.starts))
            predictions.append(prediction_for(self._head, text, pieces, outputs[rows], confidences[rows]))
            start = rows.stop
        return predictions

    def abstain(self, prediction: Prediction, min_confidence: float) -> Prediction:
        """Leaves out the doubtful entities. `abstained` says that there were some."""
        return without_doubtful_entities(self._head, prediction, min_confidence)


def _targets(examples: Examples, indices: Sequence[int]) -> np.ndarray:
    """Returns the right output at each loss position of these examples: (loss positions,)."""
    assert examples.tags is not None
    targets = []
    for span in sequence_spans(examples, indices):
        has_loss = examples.loss_mask[span]
        targets.append(examples.tags[span][has_loss])
    return np.concatenate(targets)


def _summed_losses(examples: Examples, scores: np.ndarray) -> np.ndarray:
    """Returns the sum of each example's losses: (examples,)."""
    counts = target_counts(examples)
    first_positions = np.cumsum(counts) - counts
    return np.add.reduceat(scores[:, _LOSS], first_positions)
