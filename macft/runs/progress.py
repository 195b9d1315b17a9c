"""Where a run stands. With the adapter and the optimizer's moments, it is all that resuming needs."""

from dataclasses import dataclass, field, replace
from typing import Any

from macft.tasks.measures import Measure, Measures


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
    widened: bool = False
    """Whether the run has left float16, which its activations overflow."""
    skipped_in_a_row: int = 0
    evaluated_step: int = -1
    best_step: int | None = None
    best_metrics: dict[str, float] = field(default_factory=dict)
    evaluations_since_best: int = 0
    evaluations: dict[int, Measures] = field(default_factory=dict)
    """By step: the first, the last, the best, and the best by each other measure."""

    first_loss: tuple[int, float] | None = None
    """A step, and its training loss."""
    usual_loss: float = 0.0
    """The training loss that a diverged run lies far above."""
    recent_losses: list[float] = field(default_factory=list)
    sound_step: int = 0
    """The last saved step whose loss was no higher than usual."""
    divergence: str | None = None
    """What showed it."""

    answers: dict[str, int] = field(default_factory=dict)
    """For GRPO: how many were `drawn`, were `cut` off, and were in a group with `equal` rewards."""

    @staticmethod
    def from_record(record: dict[str, Any]) -> "Progress":
        evaluations = {
            int(step): {name: Measure(**fields) for name, fields in measures.items()}
            for step, measures in record.get("evaluations", {}).items()
        }
        return replace(Progress(**record), evaluations=evaluations)

    def count_answers(self, record: dict[str, Any], drawn: int, group_size: int) -> None:
        added = {"drawn": drawn, "cut": record["cut_answers"], "equal": record["equal_groups"] * group_size}
        self.answers = {name: self.answers.get(name, 0) + count for name, count in added.items()}

    def leader(self, name: str) -> int | None:
        """The step after the start with the best value of this measure. Among equals, the first."""
        found = {step: own[name] for step, own in self.evaluations.items() if step and name in own}
        return max(found, key=lambda step: found[step].gain_over(next(iter(found.values()))), default=None)

    def add_evaluation(self, measures: Measures) -> None:
        self.evaluations[self.step] = measures
        wanted = {
            0,
            self.step,
            self.best_step,
            *(self.leader(name) for own in self.evaluations.values() for name in own),
        }
        self.evaluations = {step: own for step, own in self.evaluations.items() if step in wanted}
