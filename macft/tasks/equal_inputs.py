"""Forwards to the new place of these names, until their importers have moved."""

from macft.tasks.datasets.duplicates import group_duplicates as with_groups
from macft.tasks.datasets.duplicates import rows_seen_in_training

__all__ = ["rows_seen_in_training", "with_groups"]
