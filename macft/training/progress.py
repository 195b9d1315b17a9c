"""Where a run stands. With the adapter and the optimizer's moments, it is all that resuming needs."""

from dataclasses import dataclass, field


@dataclass
class Progress:
    step: int = 0
    """Steps taken. The position in the data and in the schedule, and all randomness, follow from it."""
    updates: int = 0
    """Steps that changed the adapter."""
    loss: float | None = None
    loss_scale: float = 8192.0
    """Used in float16 only."""
    updates_at_this_scale: int = 0
    skipped_in_a_row: int = 0
    evaluated_step: int = -1
    best_step: int | None = None
    best_metrics: dict[str, float] = field(default_factory=dict)
    evaluations_since_best: int = 0
