"""Token classification: named entities, or a tag for each word such as its part of speech."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np

from macft.adapters.adapter import Tensors
from macft.adapters.metadata import AdapterMetadata
from macft.data.batching.padding import padded
from macft.data.examples import ExampleBuilder, Examples
from macft.data.reading.shapes import RowKind
from macft.data.reading.tag_schemes import Span, find_spans
from macft.json_types import JsonObject
from macft.models.outputs import ModelOutput
from macft.recipe import Train
from macft.tasks.audit.noise import find_doubts
from macft.tasks.audit.targets import Classes
from macft.tasks.classify import CrossEntropy, log_softmax
from macft.tasks.common.loss_positions import sequence_spans, target_counts
from macft.tasks.common.row_reader import OpenedRows, RowReader
from macft.tasks.metrics.classification import label_table
from macft.tasks.metrics.confidence_intervals import Jackknife
from macft.tasks.metrics.entities import micro_averages
from macft.tasks.tagging.head_tags import HeadTags
from macft.tasks.tagging.reading import read_tagged_splits
from macft.tasks.tagging.scored_words import ScoredWords
from macft.tasks.tagging.windows import limit_window_length, windows
from macft.tasks.tagging.words import JoinedWords, Pieces, split_into_pieces, word_of_each_piece
from macft.tasks.task import ExampleMetrics, LearningRates, Prediction, Suspect, Task, TaskData, WrongExample

# The columns of the scores: the likeliest output, its probability, and the loss of the right one.
_PREDICTED, _CONFIDENCE, _LOSS = range(3)


@dataclass(frozen=True)
class Tagging(Task):
    """Learns a tag for the first token of each word. Its scores have a row for each loss position."""

    labels: list[str]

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
        return TaskData(cls, *read_tagged_splits(reader, sources, existing_labels))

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
        return {
            "id2label": {str(index): label for index, label in enumerate(self.labels)},
            "label2id": {label: index for index, label in enumerate(self.labels)},
        }

    # Training.

    def initial_head(
        self, head: Tensors, output: str, train: Examples, sample_inputs: Callable[[int], np.ndarray]
    ) -> Tensors:
        """Starts at the tags' frequencies. Otherwise the first steps bend the model only to say that most are O."""
        if f"{output}.bias" not in head:
            return head
        assert train.tags is not None
        counts = 1 + np.bincount(train.tags[train.loss_mask], minlength=len(self.labels))
        return head | {f"{output}.bias": np.log(counts / counts.mean()).astype(np.float32)}

    def objective(
        self, examples: Examples, micro_batch: Sequence[int], step: Sequence[int], padded_size: int
    ) -> CrossEntropy:
        positions_in_step = sum(np.count_nonzero(examples.loss_mask[span]) for span in sequence_spans(examples, step))
        is_target = _targets(examples, micro_batch)[:, None] == np.arange(len(self.labels))
        return CrossEntropy(padded(is_target.astype(np.float32) / np.float32(positions_in_step), padded_size))

    # Evaluating.

    @property
    def result_width(self) -> int:
        return _LOSS + 1

    def result_counts(self, examples: Examples) -> np.ndarray:
        return target_counts(examples)

    def results(self, examples: Examples, micro_batch: Sequence[int], outputs: np.ndarray) -> np.ndarray:
        log_probs = log_softmax(outputs)
        losses = np.zeros(len(outputs))
        if examples.tags is not None:
            losses = -log_probs[np.arange(len(outputs)), _targets(examples, micro_batch)]
        return np.column_stack([log_probs.argmax(axis=1), np.exp(log_probs.max(axis=1)), losses])

    def metrics(self, examples: Examples, scores: np.ndarray) -> dict[str, float]:
        if not np.isfinite(scores).all():
            return {"loss": float("nan")}
        counts = self._words(examples, scores).counts_by_example().sum(axis=0)
        averages = {name: float(value) for name, value in micro_averages(counts).items()}
        return averages | {"loss": float(scores[:, _LOSS].mean())}

    def replicates(self, examples: Examples, scores: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        counts = jackknife.sums(self._words(examples, scores).counts_by_example())
        losses = jackknife.means(_summed_losses(examples, scores), target_counts(examples))
        return micro_averages(counts) | {"loss": losses}

    def per_example(self, examples: Examples, scores: np.ndarray) -> list[ExampleMetrics]:
        """Gives each text's first window a line for the whole text, with a tag for each word."""
        words = self._words(examples, scores)
        losses = _summed_losses(examples, scores)
        position_counts = target_counts(examples)
        rows: list[ExampleMetrics] = [{} for _ in range(len(examples))]
        for text in words.texts:
            first_window, last_window = words.example_of_word[[text.start, text.stop - 1]]
            text_windows = slice(first_window, last_window + 1)
            rows[first_window] = {
                "predicted": " ".join(self._names(words.predicted_outputs[text])),
                "expected": " ".join(self._names(words.true_outputs[text])),
                "loss": float(losses[text_windows].sum() / position_counts[text_windows].sum()),
            }
        return rows

    def _words(self, examples: Examples, scores: np.ndarray) -> ScoredWords:
        return ScoredWords(examples, self._head, scores[:, _PREDICTED])

    def _names(self, outputs: np.ndarray) -> list[str]:
        return [self.labels[output] for output in outputs.tolist()]

    # Reporting.

    def details(self, examples: Examples, scores: np.ndarray) -> dict[str, object]:
        """Returns the head's labels, and each entity type's precision, recall, F1 and support."""
        counts = self._words(examples, scores).entities.counts_by_type(self._head.types)
        return {"labels": self.labels, "per_label": label_table(self._head.types, counts)}

    def example_labels(self, examples: Examples, index: int) -> list[str]:
        return self._names(_targets(examples, [index]))

    def worst_mistakes(self, examples: Examples, scores: np.ndarray, count: int) -> list[WrongExample]:
        """Lists the entities that each example's prediction lacks, and those that it has wrongly."""
        words = self._words(examples, scores)
        true = set(words.entities.true)
        predicted = set(words.entities.predicted)
        wrong_spans: dict[int, list[Span]] = {}
        for span in sorted(true ^ predicted):
            wrong_spans.setdefault(int(words.example_of_word[span.start]), []).append(span)

        losses = _summed_losses(examples, scores)
        mistakes = []
        for index in sorted(wrong_spans, key=lambda index: -losses[index])[:count]:
            missed = [words.in_tokens(span) for span in wrong_spans[index] if span in true]
            spurious = [words.in_tokens(span) for span in wrong_spans[index] if span in predicted]
            mistakes.append(WrongExample(index, missed, spurious, float(losses[index])))
        return mistakes

    def audit(self, examples: Examples, outputs: np.ndarray, features: np.ndarray) -> list[Suspect]:
        """Each text's suspect is its most doubtful word."""
        assert examples.tags is not None and examples.word_starts is not None
        starts_word = examples.word_starts[examples.loss_mask] > 0
        positions = np.flatnonzero(examples.loss_mask)[starts_word]
        tags = examples.tags[positions]
        example_of_position = np.searchsorted(examples.offsets, positions, side="right") - 1
        units = examples.independent_units[example_of_position]
        targets = Classes(tags[:, None] == np.arange(len(self.labels)))
        doubts = find_doubts(targets, outputs[starts_word], [features[starts_word]], units)
        suggestions = targets.likeliest_other(doubts.scores)
        confidences = doubts.chance_any_wrong

        most_doubtful_first = np.argsort(-confidences, kind="stable")
        _, first_of_row = np.unique(examples.rows[example_of_position[most_doubtful_first]], return_index=True)
        next_positions = np.append(positions[1:], len(examples.tokens))
        suspects = []
        for index in most_doubtful_first[first_of_row].tolist():
            example = int(example_of_position[index])
            start = examples.offsets[example]
            word = slice(positions[index] - start, next_positions[index] - start)
            label = self.labels[tags[index]]
            suspects.append(Suspect(example, label, self.labels[suggestions[index]], float(confidences[index]), word))
        return suspects

    # Predicting.

    def joined_words(self, words: Sequence[str]) -> str:
        return JoinedWords.of(words, always_spaces=self._head.are_plain)

    def tag_texts(
        self, reader: RowReader, texts: Sequence[str], score: Callable[[Examples], np.ndarray]
    ) -> list[Prediction]:
        limit_window_length(reader)
        all_pieces = [split_into_pieces(reader.model.tokenizer, text) for text in texts]
        builder = ExampleBuilder()
        for number, pieces in enumerate(all_pieces):
            for window in windows(reader, pieces):
                builder.add(number, window)
        examples = builder.build()
        scores = score(examples) if examples else np.zeros((0, self.result_width))
        text_ends = np.cumsum([len(pieces.starts) for pieces in all_pieces], dtype=int)
        return list(map(self._prediction, texts, all_pieces, np.split(scores, text_ends[:-1])))

    def abstain(self, prediction: Prediction, min_confidence: float) -> Prediction:
        """Leaves out the doubtful entities. `abstained` says that there were some."""
        entities = [entity for entity in prediction["entities"] if entity["confidence"] >= min_confidence]
        return prediction | {"entities": entities, "abstained": len(entities) < len(prediction["entities"])}

    def _prediction(self, text: str, pieces: Pieces, scores: np.ndarray) -> Prediction:
        """scores: (pieces, result_width). A text that came as a list of words also gets a tag for each."""
        word_of_piece = word_of_each_piece(text, pieces)
        words = list(_runs(word_of_piece))
        scores = scores[[word.start for word in words]]
        outputs = scores[:, _PREDICTED].astype(int).tolist()

        entities = []
        for span in find_spans([self._head.tags[output] for output in outputs]):
            start = pieces.starts[words[span.start].start]
            end = pieces.ends[words[span.end - 1].stop - 1]
            confidence = float(scores[span.start : span.end, _CONFIDENCE].mean())
            entity = {"label": span.label, "text": text[start:end], "start": start, "end": end}
            entities.append(entity | {"confidence": confidence})
        if not isinstance(text, JoinedWords):
            return {"entities": entities}
        tag_by_word = {word_of_piece[word.start]: self.labels[output] for word, output in zip(words, outputs)}
        return {"entities": entities, "tags": [tag_by_word.get(word) for word in range(len(text.word_spans))]}


def _targets(examples: Examples, indices: Sequence[int]) -> np.ndarray:
    """Returns the right output at each loss position of these examples."""
    assert examples.tags is not None
    return np.concatenate([examples.tags[span][examples.loss_mask[span]] for span in sequence_spans(examples, indices)])


def _summed_losses(examples: Examples, scores: np.ndarray) -> np.ndarray:
    """Returns the sum of each example's losses: (examples,)."""
    counts = target_counts(examples)
    return np.add.reduceat(scores[:, _LOSS], np.cumsum(counts) - counts)


def _runs(values: list[int]) -> Iterator[range]:
    """Yields the indices of each run of equal values."""
    start = 0
    for _, run in groupby(values):
        stop = start + len(list(run))
        yield range(start, stop)
        start = stop
