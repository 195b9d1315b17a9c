"""Forwards to the new place of these names, until their importers have moved."""

from macft.tasks.classify import SingleLabel
from macft.tasks.common.classifier import Classifier, class_weights, true_labels
from macft.tasks.multilabel import MultiLabel

__all__ = ["Classifier", "MultiLabel", "SingleLabel", "class_weights", "true_labels"]
