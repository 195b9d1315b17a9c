"""Forwards to the new place of these names, until their importers have moved."""

from macft.tasks.datasets.dataset import Dataset, Overlap, read_data, read_splits
from macft.tasks.datasets.dataset import TokenizedData as Splits
from macft.tasks.datasets.dataset import prepare_dataset as prepare

__all__ = ["Dataset", "Overlap", "Splits", "prepare", "read_data", "read_splits"]
