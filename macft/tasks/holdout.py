"""Forwards to the new place of these names, until their importers have moved."""

from macft.tasks.datasets.validation_split import hold_out, share_of_format_1

__all__ = ["hold_out", "share_of_format_1"]
