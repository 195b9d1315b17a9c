"""The interface of a task: how its rows are read, what it trains on in each step, its loss and its metrics.

To add one, subclass `Task` in a file of its own and list it in `registry.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import numpy as np

from macft.adapters.adapter import Tensors
from macft.adapters.source import AdapterMetadata
from macft.data.batching.objectives import Objective
from macft.data.examples import Examples
from macft.data.reading.rows import Row
from macft.errors import MacftError
from macft.models.architecture import Architecture
from macft.recipe import Recipe, Train
from macft.tasks.measures import Jackknife, Measures, measures_of
from macft.tasks.reading import Reading

OpenedRows = tuple[list[Row], Iterable[Row]]
"""A sample to recognise a source's rows by, and then all of them."""
_LARGE_MODEL_PARAMETERS = 2_000_000_000


@dataclass(frozen=True)
class LearningRates:
    """The default peak learning rate, for a model below 2 billion parameters and for one from there up."""

    adapter: tuple[float, float]
    full: tuple[float, float]

    def default(self, architecture: Architecture, method: str) -> float:
        small, large = self.full if method == "full" else self.adapter
        return large if architecture.parameters >= _LARGE_MODEL_PARAMETERS else small


@dataclass(frozen=True)
class TaskData:
    """What a task has read. The rows may show it to be one of its subclasses."""

    task_type: type["Task"]
    splits: list[Examples]
    labels: list[str] | None = None
    """The names of the head's outputs, for a task that has a head of its own."""


@dataclass(frozen=True)
class Rollouts:
    """Completions that were sampled from the model as it stands, `train.group_size` for each prompt."""

    examples: Examples
    rewards: np.ndarray
    """[prompts, completions]."""
    is_truncated: np.ndarray
    """[prompts, completions]: whether it reached `train.max_new_tokens`."""


@dataclass(frozen=True)
class StepBatch:
    """What one optimizer step trains on."""

    task: "Task"
    """With anything that its loss needs for this step, such as advantages."""
    examples: Examples
    indices: list[int]
    """The examples that have a gradient."""
    metrics: dict[str, float] = field(default_factory=dict)
    """For the step's line of metrics.jsonl."""


class ScoringModel(Protocol):
    """A loaded model. All ranks must make the same calls, and all get the same results."""

    def results(self, task: "Task", examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
        """[examples, task.result_width], with no gradient. The examples that are not in `indices` get zeros."""


class StepContext(Protocol):
    """What the trainer offers a task for putting a step together."""

    @property
    def examples(self) -> Examples:
        """The training split."""

    @property
    def model(self) -> ScoringModel: ...

    def roll_out(self, indices: list[int]) -> Rollouts:
        """Samples completions for these examples' prompts, and rewards them."""

    def reference_log_probs(self, task: "Task", examples: Examples) -> Mapping[int, np.ndarray]:
        """By example, for this rank's: each loss position's log-probability under the starting model."""


class Task(ABC):
    name: ClassVar[str]
    """As in a recipe's `task`."""
    description: ClassVar[str]
    """Completes "a model for ..." in the model card."""
    learning_rates: ClassVar[LearningRates]

    measure_names: ClassVar[tuple[str, ...]]
    """The keys of `metrics`. By default, the first chooses the best checkpoint."""
    main_measure: ClassVar[str]
    """The one that `eval` gives an interval for."""

    has_lm_head: ClassVar[bool] = True
    """Whether the loss is of target tokens' log-probabilities. If not, it is of a classifier head's logits."""
    has_reference: ClassVar[bool] = False
    """Whether each example is scored once by the starting model, which gives `Examples.reference`."""
    step_runs_model: ClassVar[bool] = False
    """Whether `step_batch` runs the model, so that a step cannot be prepared while the one before is running."""
    samples_completions: ClassVar[bool] = False
    """Whether it trains on completions that the model writes, and not on the data's own."""

    # Reading rows.

    @classmethod
    def read(cls, reading: Reading, sources: Sequence[OpenedRows], existing_labels: list[str] | None) -> TaskData:
        """Tokenizes the training rows and any validation rows. `existing_labels` are those of the model's own head."""
        if reading.model.architecture.family.is_encoder:
            raise MacftError(
                f"{reading.model.name} is an encoder, which can classify but not write. This data has no labels."
            )
        return TaskData(cls, [cls.read_split(reading, sample, rows) for sample, rows in sources])

    @classmethod
    def read_split(cls, reading: Reading, sample: list[Row], rows: Iterable[Row]) -> Examples:
        """For a task whose splits can be read one at a time. Any other overrides `read`."""
        raise NotImplementedError

    @classmethod
    def trainable(cls, reading: Reading, examples: Examples, recipe: Recipe) -> Examples:
        """Leaves out the examples that this recipe cannot train on, and tells `reading` why."""
        return examples

    @classmethod
    def longest_example(cls, reading: Reading) -> int:
        """The limit on an example's tokens that applied in reading."""
        return reading.max_length

    # Making an instance.

    @classmethod
    @abstractmethod
    def for_training(cls, settings: Train, labels: list[str] | None, train: Examples) -> "Task": ...

    @classmethod
    @abstractmethod
    def for_scoring(cls, metadata: AdapterMetadata) -> "Task":
        """For a finished adapter or model."""

    @property
    def used_settings(self) -> set[str]:
        """Which of `train.class_weights` and `train.threshold` it applies. Setting another is refused."""
        return set()

    # Training.

    @property
    def shift(self) -> int:
        """How many positions before its target an output is read: 1 for a language model."""
        return int(self.has_lm_head)

    @property
    def total_names(self) -> tuple[str, ...]:
        """The keys of its objective's totals, which each step reports."""
        return ("loss",)

    def initial_head(
        self, head: Tensors, output: str, train: Examples, mean_input: Callable[[], np.ndarray]
    ) -> Tensors:
        """A new classifier head's first values. `mean_input` gives the mean input of the layer `output`."""
        return head

    def step_batch(self, context: StepContext, indices: list[int]) -> StepBatch:
        """`indices` are the step's examples in the data order."""
        return StepBatch(self, context.examples, indices)

    @abstractmethod
    def objective(self, examples: Examples, part: Sequence[int], step: Sequence[int], size: int) -> Objective:
        """The loss of the micro-batch `part`, weighted as its share of `step`, and padded to `size` loss positions."""

    # Measuring.

    @property
    def result_width(self) -> int:
        """How many numbers `results` gives for an example."""
        return 1

    @abstractmethod
    def results(self, examples: Examples, part: Sequence[int], outputs: np.ndarray) -> np.ndarray:
        """[len(part), result_width], from the log-probabilities or the logits at a micro-batch's loss positions."""

    def score(self, model: ScoringModel, examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
        """What `metrics` takes: a row of numbers for each example."""
        return model.results(self, examples, indices)

    def reference(self, model: ScoringModel, examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
        """`Examples.reference`, given the starting model. The examples that are not in `indices` get zeros."""
        return self.score(model, examples, indices)

    def with_loss(self, examples: Examples) -> Examples:
        """The examples that `metrics` applies to."""
        return examples

    def with_right_answers(self, examples: Examples) -> Examples:
        """The examples whose own answer a generated one can be compared with."""
        return examples

    @abstractmethod
    def metrics(self, examples: Examples, scores: np.ndarray) -> dict[str, float]: ...

    @abstractmethod
    def replicates(self, examples: Examples, scores: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        """Each metric again, with each of the jackknife's groups left out in turn."""

    @abstractmethod
    def per_example(self, examples: Examples, scores: np.ndarray) -> list[dict[str, float | str]]:
        """The columns that `eval --out` writes."""

    def details(self, examples: Examples, scores: np.ndarray) -> dict[str, object]:
        """Tables for `eval` and the report, beside the metrics."""
        return {}

    def example_note(self, examples: Examples, index: int) -> str:
        """What `macft data` says of an example, beside its tokens."""
        return ""


def measured(task: Task, examples: Examples, scores: np.ndarray, metrics: dict[str, float]) -> Measures:
    """The metrics with their uncertainty. There are none if the model's outputs are not finite."""
    if not np.isfinite(scores).all():
        return {}
    jackknife = Jackknife(examples.independent_units)
    row_count = len(np.unique(examples.rows))
    return measures_of(metrics, task.replicates(examples, scores, jackknife), row_count)


def target_tokens(examples: Examples, part: Sequence[int]) -> list[np.ndarray]:
    """For each sequence, the tokens to predict."""
    return [examples.tokens[span][examples.loss_mask[span]] for index in part for span in examples.spans(index)]


def target_counts(examples: Examples) -> np.ndarray:
    """[sequences]: how many tokens each has to predict."""
    return np.add.reduceat(examples.loss_mask, examples.offsets[:-1], dtype=np.int64)


def sequence_masks(targets: Sequence[np.ndarray], size: int) -> np.ndarray:
    """[sequences, size]: 1 at each sequence's own loss positions, given its targets."""
    owners = np.repeat(np.arange(len(targets)), [len(tokens) for tokens in targets])
    masks = np.zeros((len(targets), size), np.float32)
    masks[owners, np.arange(len(owners))] = 1
    return masks


def sequence_log_probs(examples: Examples, part: Sequence[int], log_probs: np.ndarray) -> np.ndarray:
    """[len(part), examples.width]: the sum over each sequence's loss positions."""
    counts = [len(tokens) for tokens in target_tokens(examples, part)]
    starts = np.cumsum([0, *counts[:-1]])
    return np.add.reduceat(log_probs.astype(np.float64), starts).reshape(len(part), -1)


def as_rows(columns: Mapping[str, np.ndarray]) -> list[dict[str, float | str]]:
    table = np.column_stack(list(columns.values()))
    return [dict(zip(columns, row)) for row in table.tolist()]
