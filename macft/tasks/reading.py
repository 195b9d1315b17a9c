"""Forwards to the new place of these names, until their importers have moved."""

from macft.tasks.common.row_reader import RowReader as Reading
from macft.tasks.common.row_reader import Skipped, Unused, counted

__all__ = ["Reading", "Skipped", "Unused", "counted"]
