"""Forwards to the new place of these names, until their importers have moved."""

from macft.tasks.scoring.scorers import Scorer, open_scorer

__all__ = ["Scorer", "open_scorer"]
