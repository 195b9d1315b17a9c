"""The trainer's state, which a checkpoint stores as progress.json."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from macft.json_types import JsonObject
from macft.tasks.metrics.confidence_intervals import Measure, Measures

# The fields that have another name in progress.json.
_KEY_BY_FIELD = {
    "has_left_float16": "widened",
    "baseline_loss": "usual_loss",
    "last_good_step": "sound_step",
    "completion_counts": "answers",
}
_FIELD_BY_KEY = {key: name for name, key in _KEY_BY_FIELD.items()}


@dataclass
class TrainerState:
    """How far a run has got. With the weights and the optimizer's moments, it is all that resuming needs."""

    step: int = 0
    """The steps taken. The position in the data and in the schedule, and all randomness, follow from it."""
    updates: int = 0
    """The steps that changed the weights. A step whose gradient is not finite is skipped."""
    loss: float | None = None
    """The training loss of the last update."""

    # Dynamic loss scaling, which only float16 uses.
    loss_scale: float = 8192.0
    updates_at_this_scale: int = 0
    has_left_float16: bool = False
    """Whether the run has changed to a wider dtype, because its activations overflow float16."""
    skipped_in_a_row: int = 0

    # Evaluation and early stopping.
    evaluated_step: int = -1
    """The last step that was evaluated."""
    best_step: int | None = None
    best_metrics: dict[str, float] = field(default_factory=dict)
    evaluations_since_best: int = 0
    evaluations: dict[int, Measures] = field(default_factory=dict)
    """By step, for the first evaluation, the last, the best, and the best by each other metric."""
    initial_by_source: list[Measures] = field(default_factory=list)
    """For a mix, the first evaluation of each source that has validation rows."""

    # Detecting divergence.
    first_loss: tuple[int, float] | None = None
    """The first step with a finite training loss, and that loss."""
    baseline_loss: float = 0.0
    """A training loss far above this one suggests that the run has diverged."""
    recent_losses: list[float] = field(default_factory=list)
    last_good_step: int = 0
    """The last saved step whose loss was no higher than the baseline."""
    divergence: str | None = None
    """The evidence that the run has diverged, worded for the user."""

    completion_counts: dict[str, int] = field(default_factory=dict)
    """How many completions were sampled (`drawn`), truncated (`cut`), and in a group of equal rewards (`equal`)."""

    @staticmethod
    def from_json(record: JsonObject) -> "TrainerState":
        """Reads what `to_json` gave. An empty record gives the state of a new run."""
        values = {_FIELD_BY_KEY.get(key, key): value for key, value in record.items()}
        evaluations = {}
        for step, measures in record.get("evaluations", {}).items():
            evaluations[int(step)] = _read_measures(measures)
        values["evaluations"] = evaluations
        values["initial_by_source"] = [_read_measures(measures) for measures in record.get("initial_by_source", [])]
        return TrainerState(**values)

    def to_json(self) -> JsonObject:
        """Returns the content of progress.json."""
        return {_KEY_BY_FIELD.get(name, name): value for name, value in asdict(self).items()}

    def count_completions(self, step_metrics: Mapping[str, float], sampled: int, group_size: int) -> None:
        """Adds one step's sampled completions to the run's counts."""
        step_counts = {
            "drawn": sampled,
            "cut": int(step_metrics["cut_answers"]),
            "equal": int(step_metrics["equal_groups"]) * group_size,
        }
        for name, count in step_counts.items():
            self.completion_counts[name] = self.completion_counts.get(name, 0) + count

    def best_step_by(self, name: str) -> int | None:
        """Returns the step after 0 with the best value of this metric. A tie goes to the earlier step."""
        measure_by_step = {}
        for step, measures in self.evaluations.items():
            if step > 0 and name in measures:
                measure_by_step[step] = measures[name]
        if not measure_by_step:
            return None
        first = next(iter(measure_by_step.values()))
        return max(measure_by_step, key=lambda step: measure_by_step[step].gain_over(first))

    def add_evaluation(self, measures: Measures) -> None:
        """Records the current step's evaluation, and forgets those that the final assessment will not need."""
        self.evaluations[self.step] = measures
        needed_steps = {0, self.step, self.best_step}
        for evaluation in self.evaluations.values():
            for name in evaluation:
                needed_steps.add(self.best_step_by(name))
        for step in self.evaluations.keys() - needed_steps:
            del self.evaluations[step]


def _read_measures(record: JsonObject) -> Measures:
    return {name: Measure(**fields) for name, fields in record.items()}
