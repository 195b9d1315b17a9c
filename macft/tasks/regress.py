"""Regression: a head gives one number or several for a text, or for a pair of texts.

The loss takes each error in standard deviations of its target, so that targets in any units train alike. The head
always gives the targets' own units, as stock transformers needs. See `Adapter.output_scales`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from macft.adapters.adapter import Tensors
from macft.adapters.metadata import AdapterMetadata
from macft.adapters.output_layer import with_scaled_outputs
from macft.adapters.single_output import cross_encoder_config
from macft.data.batching.objectives import Array, ClassLoss, Framework, Totals
from macft.data.batching.padding import padded
from macft.data.examples import Examples
from macft.data.reading.shapes import RowKind
from macft.errors import MacftError
from macft.json_types import JsonObject
from macft.models.outputs import ModelOutput
from macft.notices import notice
from macft.recipe import Train
from macft.tasks.audit.noise import find_doubts
from macft.tasks.audit.probes import token_features
from macft.tasks.audit.targets import Numbers
from macft.tasks.common.row_reader import OpenedRows, RowReader
from macft.tasks.common.scored_texts import read_scored_splits
from macft.tasks.metrics.confidence_intervals import Jackknife
from macft.tasks.metrics.regression import REGRESSION_METRICS, mean_metrics, metrics_by_target
from macft.tasks.task import ExampleMetrics, LearningRates, Prediction, Suspect, Task, TaskData, WrongExample

# A decoder's head has no bias, so its weights are fitted to give a constant on this many examples' hidden states.
_EXAMPLES_FOR_A_CONSTANT = 256
# That fit is a ridge regression. This is its penalty, as a share of the hidden states' mean variance.
_RIDGE_PENALTY = 0.1
# The constant still varies by about a twentieth, so a mean of this many standard deviations brings one of noise.
_MAX_MEAN_WITHOUT_BIAS = 20


@dataclass(frozen=True)
class MeanSquaredError(ClassLoss):
    """torch's `MSELoss` on standardized targets: the mean over a step's numbers of ((output - target) / std) ** 2."""

    targets: np.ndarray
    """(examples, targets), with 0 where a row has no number."""
    weights: np.ndarray
    """(examples, targets): 1 / (std * sqrt(the step's numbers)), or 0. It is applied before squaring, for range."""

    def loss(self, framework: Framework, logits: Array) -> Totals:
        errors = (logits - framework.upload(self.targets)) * framework.upload(self.weights)
        return {"loss": (errors * errors).sum()}


@dataclass(frozen=True)
class Regression(Task):
    """Learns to give each text its numbers. Its scores are the head's outputs: (examples, targets)."""

    targets: list[str]
    """The targets' names, in the order of the head's outputs."""
    stds: np.ndarray
    """(targets,): each one's standard deviation in the training data."""

    name = "regress"
    description = "regression"
    learning_rates = LearningRates(lora_small=5e-4, lora_large=1e-4, full_small=5e-5, full_large=1e-5)
    inferred_from = RowKind.SCORED
    metric_names = ("loss", *REGRESSION_METRICS)
    main_metric = "spearman"
    output = ModelOutput.SEQUENCE_LOGITS
    can_audit = True

    @classmethod
    def read(cls, reader: RowReader, sources: Sequence[OpenedRows], existing_labels: list[str] | None) -> TaskData:
        data = read_scored_splits(reader, sources, existing_labels)
        return TaskData(cls, data.splits, data.targets, data.has_pairs)

    @classmethod
    def for_training(cls, settings: Train, labels: list[str] | None, train: Examples) -> Task:
        assert labels
        values = _values(train)
        for name, is_unknown in zip(labels, np.isnan(values).all(axis=0)):
            if is_unknown:
                raise MacftError(f"No training row has a number for {name}. Choose the targets with data.label_column.")
        is_constant = np.nanmin(values, axis=0) == np.nanmax(values, axis=0)
        if is_constant.all():
            raise MacftError("All the training rows have the same number, so there is nothing to learn from them.")
        return cls(labels, np.where(is_constant, 1.0, np.nanstd(values, axis=0)))

    @classmethod
    def for_scoring(cls, metadata: AdapterMetadata) -> Task:
        assert metadata.labels
        # Another tool's model has no record of its training data, so its loss is the plain mean squared error.
        stds = metadata.target_stds or [1.0] * len(metadata.labels)
        return cls(metadata.labels, np.array(stds))

    def with_stored_settings(self, metadata: AdapterMetadata) -> AdapterMetadata:
        return replace(metadata, labels=self.targets, target_stds=self.stds.tolist())

    # The head.

    @property
    def output_scales(self) -> np.ndarray:
        return np.exp2(np.round(np.log2(self.stds))).astype(np.float32)

    def initial_head(
        self, head: Tensors, output: str, train: Examples, sample_inputs: Callable[[int], np.ndarray]
    ) -> Tensors:
        """Starts each output at its target's mean, with random weights that are as small beside its spread as usual."""
        head = with_scaled_outputs(head, output, self.output_scales)
        values = _values(train)
        weights = train.occurrences[:, None] * ~np.isnan(values)
        means = np.average(np.nan_to_num(values), axis=0, weights=weights)
        bias_name = f"{output}.bias"
        if bias_name in head:
            return head | {bias_name: means.astype(np.float32)}
        if (np.abs(means) > _MAX_MEAN_WITHOUT_BIAS * self.stds).any():
            notice(
                "The numbers lie far from zero for their spread, and a decoder's head has no bias to give their mean. "
                "It learns better if you subtract that mean from them, or choose an encoder."
            )
        weight_name = f"{output}.weight"
        constant = _weights_for_a_constant(sample_inputs(_EXAMPLES_FOR_A_CONSTANT))
        return head | {weight_name: (head[weight_name] + np.outer(means, constant)).astype(np.float32)}

    def head_config(self) -> JsonObject:
        return {
            "id2label": {str(index): target for index, target in enumerate(self.targets)},
            "label2id": {target: index for index, target in enumerate(self.targets)},
            "problem_type": "regression",
            **cross_encoder_config(applies_sigmoid=False),
        }

    # Training and evaluating.

    def objective(
        self, examples: Examples, micro_batch: Sequence[int], step: Sequence[int], padded_size: int
    ) -> MeanSquaredError:
        values = _values(examples)
        numbers_in_step = np.count_nonzero(~np.isnan(values[list(step)]))
        targets = values[list(micro_batch)]
        weights = ~np.isnan(targets) / (self.stds * np.sqrt(numbers_in_step))
        return MeanSquaredError(
            targets=padded(np.nan_to_num(targets).astype(np.float32), padded_size),
            weights=padded(weights.astype(np.float32), padded_size),
        )

    @property
    def result_width(self) -> int:
        return len(self.targets)

    def results(self, examples: Examples, micro_batch: Sequence[int], outputs: np.ndarray) -> np.ndarray:
        return outputs

    def metrics(self, examples: Examples, scores: np.ndarray) -> dict[str, float]:
        if not np.isfinite(scores).all():
            return {"loss": float("nan")}
        loss = float(np.nanmean(self._squared_errors(examples, scores)))
        return {"loss": loss, **mean_metrics(_values(examples), scores)}

    def replicates(self, examples: Examples, scores: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        truth = _values(examples)
        by_group = [mean_metrics(truth[is_kept], scores[is_kept]) for is_kept in jackknife.masks()]
        replicates = {name: np.array([metrics[name] for metrics in by_group]) for name in REGRESSION_METRICS}
        loss_sums = np.nansum(self._squared_errors(examples, scores), axis=1)
        replicates["loss"] = jackknife.means(loss_sums, np.count_nonzero(~np.isnan(truth), axis=1))
        return replicates

    def per_example(self, examples: Examples, scores: np.ndarray) -> list[ExampleMetrics]:
        suffixes = [""] if len(self.targets) == 1 else [f"_{target}" for target in self.targets]
        losses = self.losses(examples, scores).tolist()
        rows = []
        for predicted, expected, loss in zip(scores.tolist(), _values(examples).tolist(), losses):
            row: ExampleMetrics = {}
            for suffix, predicted_value, expected_value in zip(suffixes, predicted, expected):
                row[f"predicted{suffix}"] = predicted_value
                row[f"expected{suffix}"] = expected_value
            rows.append(row | {"loss": loss})
        return rows

    def losses(self, examples: Examples, scores: np.ndarray) -> np.ndarray:
        """Returns each example's loss: (examples,)."""
        return np.nanmean(self._squared_errors(examples, scores), axis=1)

    def _squared_errors(self, examples: Examples, scores: np.ndarray) -> np.ndarray:
        """Returns (examples, targets) in units of each target's variance, with NaN where a row has no number."""
        return np.square((scores - _values(examples)) / self.stds)

    # Reporting and predicting.

    def details(self, examples: Examples, scores: np.ndarray) -> dict[str, object]:
        """Returns the targets' names, and for several targets each one's own metrics."""
        details: dict[str, object] = {"labels": self.targets}
        if len(self.targets) > 1:
            truth = _values(examples)
            row_counts = np.count_nonzero(~np.isnan(truth), axis=0).tolist()
            details["per_target"] = [
                {"target": self.targets[index], **metrics, "rows": row_counts[index]}
                for index, metrics in metrics_by_target(truth, scores).items()
            ]
        return details

    def worst_mistakes(self, examples: Examples, scores: np.ndarray, count: int) -> list[WrongExample]:
        losses = self.losses(examples, scores)
        return [
            WrongExample(
                example=index,
                expected=", ".join(self.example_labels(examples, index)),
                predicted=", ".join(self._named(scores[index])),
                loss=float(losses[index]),
            )
            for index in np.argsort(-losses, kind="stable")[:count].tolist()
        ]

    def audit(self, examples: Examples, outputs: np.ndarray, features: np.ndarray) -> list[Suspect]:
        values = _values(examples)
        targets = Numbers(values)
        doubts = find_doubts(targets, outputs, [features, token_features(examples)], examples.independent_units)
        suggestions = np.where(doubts.cells_to_change, targets.in_own_units(doubts.scores), values)

        def as_label(numbers: np.ndarray) -> object:
            known = {target: number for target, number in zip(self.targets, numbers.tolist()) if not np.isnan(number)}
            return known if len(self.targets) > 1 else float(numbers[0])

        return [
            Suspect(index, as_label(values[index]), as_label(suggestions[index]), confidence)
            for index, confidence in enumerate(doubts.chance_any_wrong.tolist())
        ]

    def example_labels(self, examples: Examples, index: int) -> list[str]:
        return self._named(_values(examples)[index])

    def _named(self, numbers: np.ndarray) -> list[str]:
        """Writes out (targets,) numbers, each after its target's name if there are several."""
        if len(self.targets) == 1:
            return [f"{numbers[0]:.7g}"]
        return [f"{target}={number:.7g}" for target, number in zip(self.targets, numbers) if not np.isnan(number)]

    def predictions(self, scores: np.ndarray) -> list[Prediction]:
        return [self._prediction(numbers) for numbers in scores.tolist()]

    def empty_prediction(self) -> Prediction:
        return self._prediction([None] * len(self.targets))

    def _prediction(self, numbers: Sequence[float | None]) -> Prediction:
        if len(self.targets) == 1:
            return {"value": numbers[0]}
        return {"values": dict(zip(self.targets, numbers))}

    @property
    def can_rerank(self) -> bool:
        return len(self.targets) == 1


def _values(examples: Examples) -> np.ndarray:
    assert examples.values is not None
    return examples.values


def _weights_for_a_constant(hidden_states: np.ndarray) -> np.ndarray:
    """Returns the (hidden_size,) weights whose product with (examples, hidden_size) states stays nearest to 1.

    They are C⁻¹ m, scaled, for the states' mean m and their covariance C with a ridge added.
    """
    states = hidden_states.astype(np.float64)
    mean = states.mean(axis=0)
    deviations = states - mean
    gram = deviations @ deviations.T
    ridge = _RIDGE_PENALTY * np.trace(gram) / min(states.shape) + np.finfo(np.float32).eps
    # By Woodbury's identity, this needs a system of only as many equations as there are examples.
    explained = np.linalg.solve(gram + ridge * np.eye(len(gram)), deviations @ mean)
    direction = mean - explained @ deviations
    return direction / (direction @ mean)
