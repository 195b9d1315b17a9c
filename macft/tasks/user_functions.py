"""Forwards to the new place of these names, until their importers have moved."""

from macft.tasks.scoring.user_functions import ScorerFailed, TrainerState
from macft.tasks.scoring.user_functions import ScorerFunction as Function
from macft.tasks.scoring.user_functions import ScorerInput as Attempt

__all__ = ["Attempt", "Function", "ScorerFailed", "TrainerState"]
