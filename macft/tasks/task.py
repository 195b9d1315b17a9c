"""The interface of a task: how its rows are read, what each step trains on, its loss and its metrics.

To add a task:

1. Subclass `Task` in a new file beside this one, and set its class attributes. `dpo.py` is a short example.
2. Tokenize its rows in `read_split`, and build an instance from the settings in `for_training` and `for_scoring`.
3. Write its loss as a subclass of `TokenLoss`, which is given the log-probabilities of target tokens, or of
   `ClassLoss`, which is given a head's logits. Return it from `objective`. Write only the formula: each backend
   differentiates it.
4. Write `results`, `metrics`, `replicates` and `per_example`, which validation and `macft eval` use. If a new metric
   is better when lower, or lies between 0 and 1, say so at the top of `metrics/confidence_intervals.py`.
5. List the class in `registry.py`, and its name in `TaskName` in `macft/recipe.py`.

Every other method has a default. Override `step_batch` if a step needs more than its own examples, as in KTO and
GRPO. Set `has_reference` if the loss compares with the model that the run began from. A task with a head of its own
sets `output`, and overrides `read` and the methods that `Task` groups under "A head of its own".

Code outside this package asks a task through this interface. It never tests a task's name or its class.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import numpy as np

from macft.adapters.adapter import Tensors
from macft.adapters.metadata import AdapterMetadata
from macft.data.batching.objectives import Objective
from macft.data.batching.pooling import VectorLoss
from macft.data.examples import Examples
from macft.data.mix import Mix
from macft.data.reading.rows import Row
from macft.data.reading.shapes import RowKind
from macft.data.reading.tag_schemes import Span
from macft.errors import MacftError
from macft.json_types import JsonObject
from macft.models.outputs import ModelOutput
from macft.models.spec import ModelSpec
from macft.recipe import Recipe, Train
from macft.tasks.common.document_examples import DocumentCuts
from macft.tasks.common.row_reader import OpenedRows, RowReader
from macft.tasks.metrics.confidence_intervals import Jackknife, Measures, finite_measures

ExampleMetrics = dict[str, float | str]
"""One example's line in the file that `macft eval --out` writes, by column."""
Prediction = JsonObject
"""What `predict` gives for one text, such as its `label` and the `scores` of all labels."""

_LARGE_MODEL_PARAMETERS = 2_000_000_000


@dataclass(frozen=True)
class LearningRates:
    """A task's default peak learning rates. A model is large from 2 billion parameters up."""

    lora_small: float
    lora_large: float
    full_small: float
    full_large: float

    def default(self, spec: ModelSpec, method: str) -> float:
        """Returns the rate for this model and the recipe's `method`. DoRA takes LoRA's rate."""
        is_large = spec.parameters >= _LARGE_MODEL_PARAMETERS
        if method == "full":
            return self.full_large if is_large else self.full_small
        return self.lora_large if is_large else self.lora_small


@dataclass(frozen=True)
class TaskData:
    """The examples that a task has read."""

    task_type: type["Task"]
    """The task that they are for. With `task: auto`, reading the rows can change the first guess."""
    splits: list[Examples]
    """The training examples, followed by the validation examples if the data has its own."""
    labels: list[str] | None = None
    """The names of the head's outputs, for a task that has a head of its own."""
    has_pairs: bool | None = None
    """For a head on the pooled state, whether it judges pairs of texts."""
    mix: Mix = field(default_factory=Mix)
    """The sources that the rows came from. It is filled in for a run, once the task has read them."""
    documents: DocumentCuts = field(default_factory=DocumentCuts)
    """Which rows are documents, and where passages may be cut out of them."""


@dataclass(frozen=True)
class Rollouts:
    """Completions that were sampled from the current model, `train.group_size` for each prompt."""

    examples: Examples
    rewards: np.ndarray
    """(prompts, group_size)"""
    is_truncated: np.ndarray
    """(prompts, group_size): whether the completion reached `train.max_new_tokens`."""


@dataclass(frozen=True)
class StepBatch:
    """What one optimizer step trains on."""

    task: "Task"
    """The task, holding anything that its loss needs for this step, such as advantages."""
    examples: Examples
    indices: list[int]
    """The examples that need a backward pass."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Extra values for the step's line of metrics.jsonl."""
    step_loss: VectorLoss | None = None
    """For a task that `couples_examples`, the loss of the examples' vectors, in the order of `indices`."""


@dataclass(frozen=True)
class Calibration:
    """The outcome of fitting a task's settings, such as a decision threshold, to the validation data."""

    task: "Task"
    """The task with the fitted settings."""
    scores: np.ndarray
    """The validation scores that they were fitted to, so that the caller need not compute them again."""
    description: str
    """A sentence that tells the user what was chosen."""
    temperature: float = 1.0
    """What the head's logits are to be divided by. `scores` already are."""


@dataclass(frozen=True)
class WrongExample:
    """An example that the model gets wrong, as the report shows it."""

    example: int
    expected: str | list[Span]
    """A label, or entities by their places among the example's tokens."""
    predicted: str | list[Span]
    loss: float


@dataclass(frozen=True)
class Suspect:
    """A row's label as `macft audit` doubts it. Both labels are as its JSON gives them."""

    example: int
    label: object
    suggested: object
    confidence: float
    """The estimated probability that `label` is wrong."""
    word: slice | None = None
    """Where each word has a label, the tokens within the example that begin with the one in doubt."""


class ScoringModel(Protocol):
    """A loaded model. All ranks must make the same calls, and all get the same results."""

    def results(self, task: "Task", examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
        """Runs the model with no gradient, and returns `task.results`: (rows, task.result_width).

        The examples that are not in `indices` get zeros.
        """


class StepContext(Protocol):
    """What the trainer offers a task for putting a step together."""

    @property
    def examples(self) -> Examples:
        """The training examples."""

    @property
    def model(self) -> ScoringModel:
        """The model that is being trained."""

    def roll_out(self, indices: list[int]) -> Rollouts:
        """Samples completions for these examples' prompts, and rewards them."""

    def reference_log_probs(self, task: "Task", examples: Examples) -> Mapping[int, np.ndarray]:
        """Returns the starting model's log-probability at each loss position, for each of this rank's examples."""


class Task(ABC):
    """One thing that a model can be trained to do. The class reads rows, and an instance trains and evaluates.

    An instance is immutable. It holds the settings that its loss needs, and a step that needs more makes a copy.
    """

    name: ClassVar[str]
    """The value of `task` in a recipe. It is stored with every adapter."""
    description: ClassVar[str]
    """The words that complete "a model for ..." in the model card."""
    pipeline_tag: ClassVar[str | None] = None
    """The name of its task on the Hub, where that is not the one that its `output` has."""
    learning_rates: ClassVar[LearningRates]
    default_batch_size: ClassVar[int | None] = None
    """Takes the place of the recipe's default for `train.batch_size`."""
    inferred_from: ClassVar[RowKind | None] = None
    """The kind of rows for which `task: auto` chooses this task. With None, a recipe has to name it."""

    metric_names: ClassVar[tuple[str, ...]]
    """The keys that `metrics` returns. By default, the first one chooses the best checkpoint."""
    main_metric: ClassVar[str]
    """The metric that `macft eval` gives a confidence interval for."""
    export_metric: ClassVar[str] = "loss"
    """The metric by whose gain over the base a quantized export's share of the tuning is measured."""

    output: ClassVar[ModelOutput] = ModelOutput.LOG_PROBS
    """What its loss takes from the model. The head's shapes, PEFT's `task_type` and an export's class follow."""
    has_reference: ClassVar[bool] = False
    """Whether the starting model scores each example once before training, which fills `Examples.reference`."""
    has_teacher: ClassVar[bool] = False
    """Whether the recipe's `teacher` reads each example once before training, which fills `Examples.teacher_logits`."""
    takes_replay: ClassVar[bool] = False
    """Whether its loss can train on a plain prompt and answer, as `train.replay` adds them."""
    steps_by_row: ClassVar[bool] = False
    """Whether `train.batch_size` counts rows, so that all of a row's examples are in one step."""
    couples_examples: ClassVar[bool] = False
    """Whether its loss compares a step's examples with each other. `step_batch` then gives each input once, with a
    `step_loss`, and `objective` gives a `Pooling`."""
    step_runs_model: ClassVar[bool] = False
    """Whether `step_batch` runs the model, so that a step cannot be prepared while the one before is running."""
    samples_completions: ClassVar[bool] = False
    """Whether it trains on completions that the model generates, and not on the answers in the data."""

    # Reading rows.

    @classmethod
    def check_recipe(cls, recipe: Recipe) -> None:
        """Refuses settings that this task cannot honour. It is called before any row is read."""
        if recipe.reward:
            raise MacftError("reward applies to task=grpo only.")

    @classmethod
    def read(cls, reader: RowReader, sources: Sequence[OpenedRows], existing_labels: list[str] | None) -> TaskData:
        """Tokenizes the training rows, and the validation rows if `sources` has them.

        `existing_labels` are the labels of a head that the model already has.
        """
        if reader.model.spec.family.is_encoder:
            raise MacftError(
                f"{reader.model.name} is an encoder, which can classify but not write. This data has no labels."
            )
        splits = [cls.read_split(reader, source.sample, source.rows) for source in sources]
        return TaskData(cls, splits)

    @classmethod
    def read_inferred(
        cls, reader: RowReader, sources: Sequence[OpenedRows], existing_labels: list[str] | None
    ) -> TaskData:
        """Does what `read` does, when `task: auto` chose this task. It may hand the rows to a task that fits better."""
        return cls.read(reader, sources, existing_labels)

    @classmethod
    def read_split(cls, reader: RowReader, sample: list[Row], rows: Iterable[Row]) -> Examples:
        """Tokenizes one split's `rows`. `sample` is a few of them, to recognise the columns by.

        A task that has to see all splits together, to collect their labels for example, overrides `read` instead.
        """
        raise NotImplementedError

    @classmethod
    def trainable(cls, reader: RowReader, examples: Examples, recipe: Recipe) -> Examples:
        """Returns the examples that this recipe can train on, and tells `reader` why each other one is skipped."""
        return examples

    @classmethod
    def examples_to_train(cls, reader: RowReader, train: Examples, data: TaskData, recipe: Recipe) -> Examples:
        """Returns what steps are made of, given the part of `data` that is left once validation rows are held out."""
        return train

    @classmethod
    def examples_to_evaluate(cls, reader: RowReader, examples: Examples) -> Examples:
        """Returns what the metrics are computed on, given the validation rows or the data of `macft eval`."""
        return examples

    @classmethod
    def length_limit(cls, reader: RowReader) -> int:
        """Returns the limit on an example's tokens that applied while reading, not the length of any example."""
        return reader.max_length

    # Making an instance, and its settings.

    @classmethod
    @abstractmethod
    def for_training(cls, settings: Train, labels: list[str] | None, train: Examples) -> "Task":
        """Builds the task for a run, from the recipe's `train` section, the head's labels and the training examples."""

    @classmethod
    @abstractmethod
    def for_scoring(cls, metadata: AdapterMetadata) -> "Task":
        """Builds the task for evaluating a finished adapter or model, from what was stored with it."""

    def with_data(self, reader: RowReader, splits: Sequence[Examples]) -> "Task":
        """Returns the task of a run with whatever it needs of the model and of all splits, before any is held out."""
        return self

    def with_stored_settings(self, metadata: AdapterMetadata) -> AdapterMetadata:
        """Returns `metadata` with whatever `for_scoring` will need beside the recipe."""
        return metadata

    @property
    def used_settings(self) -> set[str]:
        """Which of `class_weights`, `threshold`, `scale` and `prompts` it applies. A recipe may set no other."""
        return set()

    @property
    def resolved_settings(self) -> dict[str, object]:
        """The values that it uses for recipe keys that may be `auto`, by dotted key. The run stores them."""
        return {}

    def check_validation(self, settings: Train, valid: Examples) -> None:
        """Refuses settings that these validation examples cannot serve."""
        return None

    # Training.

    @property
    def shift(self) -> int:
        """The label shift: 1 for a language model, whose output predicts the next token, and 0 for another head."""
        return int(self.output.has_lm_head)

    @property
    def total_names(self) -> tuple[str, ...]:
        """The keys that its loss returns. Each is summed over a step's micro-batches, and logged."""
        return ("loss",)

    def step_batch(self, context: StepContext, indices: list[int]) -> StepBatch:
        """Puts one optimizer step together. `indices` are the training examples whose turn it is."""
        return StepBatch(self, context.examples, indices)

    def longest_step(self, train: Examples, settings: Train, spec: ModelSpec) -> Examples:
        """Returns the largest step that could be sampled, to plan memory for. `samples_completions` requires it."""
        raise NotImplementedError

    @abstractmethod
    def objective(
        self, examples: Examples, micro_batch: Sequence[int], step: Sequence[int], padded_size: int
    ) -> Objective:
        """Returns the formula of one micro-batch's loss, with its arrays padded to `padded_size` loss positions.

        `micro_batch` and `step` are indices into `examples`. Normalise the loss over all of `step`: the micro-batches'
        gradients are only added, and their sum must not depend on how the step was split.
        """

    # Evaluating.

    @property
    def result_width(self) -> int:
        """How many numbers `results` gives in each row."""
        return 1

    def result_counts(self, examples: Examples) -> np.ndarray:
        """Returns how many rows `results` gives for each example: (examples,). It is usually one."""
        return np.ones(len(examples), int)

    @abstractmethod
    def results(self, examples: Examples, micro_batch: Sequence[int], outputs: np.ndarray) -> np.ndarray:
        """Reduces a micro-batch's outputs to (rows, result_width), with its examples' rows in their order.

        outputs: (loss positions,) log-probabilities, or (loss positions, labels) logits from a head of its own.
        """

    def score(self, model: ScoringModel, examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
        """Runs the model, and returns the `scores` that the methods below take. See `result_counts`.

        By default, they are the `results` of all micro-batches.
        """
        return model.results(self, examples, indices)

    def reference(self, model: ScoringModel, examples: Examples, indices: Sequence[int] | None = None) -> np.ndarray:
        """Computes `Examples.reference` with the starting model. The examples that are not in `indices` get zeros."""
        return self.score(model, examples, indices)

    def with_loss(self, examples: Examples) -> Examples:
        """Returns the examples that `metrics` applies to."""
        return examples

    def with_right_answers(self, examples: Examples) -> Examples:
        """Returns the examples whose answer is one to imitate, so that a generated answer can be compared with it."""
        return examples

    @abstractmethod
    def metrics(self, examples: Examples, scores: np.ndarray) -> dict[str, float]:
        """Returns each metric over all the examples."""

    @abstractmethod
    def replicates(self, examples: Examples, scores: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        """Returns each metric with each of the jackknife's groups left out in turn: (groups,)."""

    @abstractmethod
    def per_example(self, examples: Examples, scores: np.ndarray) -> list[ExampleMetrics]:
        """Returns what `macft eval --out` writes for each example. One with no columns gets no line."""

    def calibrate(
        self, settings: Train, model: ScoringModel, valid: Examples, *, fits_temperature: bool = True
    ) -> Calibration | None:
        """Fits settings to the validation data after training. It returns None if there is nothing to fit."""
        return None

    # Reporting.

    def details(self, examples: Examples, scores: np.ndarray) -> dict[str, object]:
        """Returns the tables that `macft eval` and the report show beside the metrics."""
        return {}

    def example_note(self, examples: Examples, index: int) -> str:
        """Returns what `macft data` says of an example beside its tokens."""
        return ""

    # A head of its own. These matter only where `output` is not `LOG_PROBS`.

    @property
    def head_activation(self) -> str:
        """The torch method, if any, that turns the head's logits into scores, as the model card's example calls it."""
        return ""

    @property
    def output_scales(self) -> np.ndarray | None:
        """The usual size of each of the head's outputs, if that is not about 1. See `Adapter.output_scales`."""
        return None

    @property
    def can_rerank(self) -> bool:
        """Whether its prediction is one `value`, by which texts can be sorted for a query."""
        return False

    def example_labels(self, examples: Examples, index: int) -> list[str]:
        """Returns what the head is to give for an example, as `macft data` shows it."""
        return []

    def initial_head(
        self, head: Tensors, output: str, train: Examples, sample_inputs: Callable[[int], np.ndarray]
    ) -> Tensors:
        """Returns a new head's initial values, given random ones in `head`.

        `output` names the head's last layer. `sample_inputs` runs the model on up to so many examples, and returns
        their pooled hidden states: (examples, hidden_size).
        """
        return head

    def head_config(self) -> JsonObject:
        """Returns the entries of an exported config.json that describe the head to transformers."""
        return {}

    def predictions(self, scores: np.ndarray) -> list[Prediction]:
        """Returns what `predict` gives for each row of `scores`."""
        raise NotImplementedError

    def empty_prediction(self) -> Prediction:
        """Returns what `predict` gives for an empty text."""
        raise NotImplementedError

    def joined_words(self, words: Sequence[str]) -> str:
        """For a head on each token, returns the text that `tag_texts` takes for a list of words."""
        raise NotImplementedError

    def tag_texts(
        self, reader: RowReader, texts: Sequence[str], score: Callable[[Examples], np.ndarray]
    ) -> list[Prediction]:
        """For a head on each token, returns what `predict` gives for each text. `score` runs the model."""
        raise NotImplementedError

    gives_confidence: ClassVar[bool] = False
    """Whether its predictions have a `confidence`, so that it can `abstain`."""

    def abstain(self, prediction: Prediction, min_confidence: float) -> Prediction:
        """Returns the prediction without whatever has less confidence than this."""
        raise NotImplementedError

    can_audit: ClassVar[bool] = False

    def audit(self, examples: Examples, outputs: np.ndarray, features: np.ndarray) -> list[Suspect]:
        """Returns one suspect for each row. Both arrays have a row for each loss position.

        `outputs` are the tuned head's, and `features` are from a model that has not seen the labels.
        """
        raise NotImplementedError

    def worst_mistakes(self, examples: Examples, scores: np.ndarray, count: int) -> list[WrongExample]:
        """Returns up to `count` wrongly predicted examples for the report, the highest loss first."""
        return []


def with_intervals(task: Task, examples: Examples, scores: np.ndarray, metrics: dict[str, float]) -> Measures:
    """Adds a confidence interval to each of `task.metrics`. There are none if the model's outputs are not finite."""
    if not np.isfinite(scores).all():
        return {}
    jackknife = Jackknife(examples.independent_units)
    replicates = task.replicates(examples, scores, jackknife)
    row_count = len(np.unique(examples.rows))
    return finite_measures(metrics, replicates, row_count)


def rows_from_columns(columns: Mapping[str, np.ndarray]) -> list[ExampleMetrics]:
    """Turns named (examples,) arrays into what `Task.per_example` returns."""
    table = np.column_stack(list(columns.values()))
    return [dict(zip(columns, row)) for row in table.tolist()]
