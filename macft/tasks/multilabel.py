"""Multi-label classification: a text has any number of labels, and each logit goes through a sigmoid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from macft.adapters.adapter import Tensors
from macft.data.batching.objectives import Array, ClassLoss, Framework, Totals
from macft.data.batching.padding import padded
from macft.data.examples import Examples
from macft.errors import MacftError
from macft.json_types import JsonObject
from macft.recipe import Train
from macft.tasks.audit.noise import find_doubts
from macft.tasks.audit.probes import token_features
from macft.tasks.audit.targets import LabelSets
from macft.tasks.common.classifier import Classifier, label_counts_in_epoch, true_labels
from macft.tasks.metrics.calibration import smoothing
from macft.tasks.metrics.classification import LabelCounts, macro_roc_auc, roc_auc_influences
from macft.tasks.metrics.confidence_intervals import Jackknife
from macft.tasks.task import LearningRates, Suspect

_EXAMPLES_IN_MEAN_HIDDEN_STATE = 32


@dataclass(frozen=True)
class BinaryCrossEntropy(ClassLoss):
    """The mean over a step's examples and labels of this loss, as in torch's `BCEWithLogitsLoss`.

    loss = -class_weight * log sigmoid(logit)   where the label applies
    loss = -log sigmoid(-logit)                 where it does not
    """

    positive_weights: np.ndarray
    """(examples, labels), with 0 where the label does not apply."""
    negative_weights: np.ndarray
    """(examples, labels), with 0 where the label applies."""

    def loss(self, framework: Framework, logits: Array) -> Totals:
        # softplus(-x) is -log(sigmoid(x)).
        positive_losses = framework.upload(self.positive_weights) * framework.softplus(-logits)
        negative_losses = framework.upload(self.negative_weights) * framework.softplus(logits)
        return {"loss": (positive_losses + negative_losses).sum()}


class MultiLabel(Classifier):
    """Learns to decide for each label whether it applies to a text."""

    name = "multilabel"
    description = "multi-label classification"
    learning_rates = LearningRates(lora_small=1e-3, lora_large=2e-4, full_small=1e-4, full_large=2e-5)
    metric_names = ("loss", "micro_f1", "macro_f1", "roc_auc", "hamming_loss")
    main_metric = "micro_f1"
    is_single_label = False
    problem_type = "multi_label_classification"
    head_activation = "sigmoid()"

    @property
    def used_settings(self) -> set[str]:
        return {"class_weights", "threshold"}

    def check_validation(self, settings: Train, valid: Examples) -> None:
        if settings.best_by != "roc_auc":
            return
        assert valid.labels is not None
        positive_counts = valid.labels.sum(axis=0)
        has_roc_curve = (positive_counts > 0) & (positive_counts < len(valid))
        if not has_roc_curve.any():
            raise MacftError("train.best_by=roc_auc needs a label that some validation rows have, and others do not.")

    def initial_head(
        self, head: Tensors, output: str, train: Examples, sample_inputs: Callable[[int], np.ndarray]
    ) -> Tensors:
        """Starts each label's probability at its frequency in the training data.

        A head that starts every label at a half spends its first steps unlearning that. Their large gradients blur the
        model's features, and make Adam's later steps small.
        """
        positive_counts, total = label_counts_in_epoch(train)
        negative_counts = total - positive_counts
        prior_log_odds = np.log((positive_counts + 1) / (negative_counts + 1)).astype(np.float32)
        bias_name = f"{output}.bias"
        if bias_name in head:
            return head | {bias_name: prior_log_odds}

        # A decoder's head has no bias in transformers. The direction that its inputs have in common serves as one.
        mean = sample_inputs(_EXAMPLES_IN_MEAN_HIDDEN_STATE).mean(axis=0)
        weight_name = f"{output}.weight"
        weight = head[weight_name] + np.outer(prior_log_odds, mean / (mean @ mean))
        return head | {weight_name: weight}

    def objective(
        self, examples: Examples, micro_batch: Sequence[int], step: Sequence[int], padded_size: int
    ) -> BinaryCrossEntropy:
        truth = true_labels(examples, micro_batch)
        logits_in_step = len(step) * len(self.labels)
        positive_weights = self._weighted(truth) / logits_in_step
        negative_weights = ~truth / logits_in_step
        return BinaryCrossEntropy(
            positive_weights=padded(positive_weights.astype(np.float32), padded_size),
            negative_weights=padded(negative_weights.astype(np.float32), padded_size),
        )

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -logits))  # This is a sigmoid that cannot overflow.

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return self.probabilities(logits) >= self.threshold

    def confidences(self, logits: np.ndarray) -> np.ndarray:
        """Multiplies the probabilities that each label is rightly given or rightly left out."""
        unweighted = self._unweighted(logits)
        logits_for_decision = np.where(self.decide(logits), unweighted, -unweighted)
        return self.probabilities(logits_for_decision).prod(axis=1)

    def _calibration_loss(self, truth: np.ndarray, logits: np.ndarray) -> float:
        positive_count = int(truth.sum())
        targets = np.where(truth, 1 - smoothing(positive_count), smoothing(truth.size - positive_count))
        return float((np.logaddexp(0, logits) - targets * logits).mean())

    def losses(self, examples: Examples, logits: np.ndarray) -> np.ndarray:
        logits_against_truth = np.where(true_labels(examples), -logits, logits)
        return np.logaddexp(0, logits_against_truth).mean(axis=1)

    def metrics(self, examples: Examples, scores: np.ndarray) -> dict[str, float]:
        from sklearn.metrics import f1_score, hamming_loss  # Slow to import.

        if not np.isfinite(scores).all():
            return {"loss": float("nan")}
        truth = true_labels(examples)
        predicted = self.decide(scores)
        return {
            "loss": float(self.losses(examples, scores).mean()),
            "micro_f1": float(f1_score(truth.ravel(), predicted.ravel(), zero_division=0)),
            "macro_f1": float(LabelCounts.of(truth, predicted).macro_f1()),
            "roc_auc": macro_roc_auc(truth, scores),
            "hamming_loss": float(hamming_loss(truth.ravel(), predicted.ravel())),
        }

    def replicates(self, examples: Examples, scores: np.ndarray, jackknife: Jackknife) -> dict[str, np.ndarray]:
        truth = true_labels(examples)
        predicted = self.decide(scores)
        counts = LabelCounts.without_each_group(truth, predicted, jackknife)
        hamming_losses = (truth != predicted).mean(axis=1)
        return {
            "loss": jackknife.means(self.losses(examples, scores)),
            "micro_f1": counts.micro_f1(),
            "macro_f1": counts.macro_f1(),
            "roc_auc": jackknife.means(roc_auc_influences(truth, scores)),
            "hamming_loss": jackknife.means(hamming_losses),
        }

    def audit(self, examples: Examples, outputs: np.ndarray, features: np.ndarray) -> list[Suspect]:
        truth = true_labels(examples)
        views = [features, token_features(examples)]
        doubts = find_doubts(LabelSets(truth), outputs, views, examples.independent_units)
        suggestions = truth ^ doubts.cells_to_change
        return [
            Suspect(index, self._label_names(truth[index]), self._label_names(suggestions[index]), confidence)
            for index, confidence in enumerate(doubts.chance_any_wrong.tolist())
        ]

    def _threshold_f1(self, truth: np.ndarray, predicted: np.ndarray) -> float:
        return float(LabelCounts.of(truth, predicted).micro_f1())

    def _label_entry(self, names: list[str]) -> JsonObject:
        return {"labels": names}
