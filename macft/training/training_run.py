"""What the trainer works on: a run whose data is tokenized and whose model is loaded."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from macft.adapters.source import Source
from macft.data.examples import Examples
from macft.inference.session import InferenceSession
from macft.planning.planner import Plan
from macft.recipe import Recipe
from macft.runs.folder import RunFolder
from macft.runs.trainer_state import TrainerState
from macft.runtime.engine import Engine
from macft.tasks.datasets.replay import without_replay
from macft.tasks.scoring.generation_prompts import Question
from macft.tasks.scoring.scorers import Scorer
from macft.tasks.task import Task
from macft.training.interrupts import Interrupts
from macft.training.setup import Setup

_TRAINING_SEQUENCES_IN_REPORT = 200


@dataclass(frozen=True)
class TrainingRun:
    """A run that is ready for its next step. `startup.start_run` makes one on each rank."""

    setup: Setup
    plan: Plan
    engine: Engine
    interrupts: Interrupts
    """The trainer installs its signal handlers, and both the trainer and the engine check it."""
    folder: RunFolder | None
    """Only rank 0 has the folder, so the ranks need no shared disk."""
    source: Source
    """The model with its initial adapter, and the metadata that is saved beside each checkpoint."""
    state: TrainerState
    train_examples: Examples
    """The dataset's training split, with the reference model's log-probabilities if the task needs them."""
    valid_examples: Examples | None
    scorers: dict[str, Scorer]
    """The functions that judge generated text, by the metric that each gives: `score` or `reward`."""
    valid_questions: dict[str, list[Question]]
    """For each scorer, the validation prompts that it can score."""

    @property
    def recipe(self) -> Recipe:
        return self.setup.recipe

    @property
    def task(self) -> Task:
        return self.setup.dataset.task

    @cached_property
    def inference_session(self) -> InferenceSession:
        """Generates text with the model that is being trained."""
        return InferenceSession(self.source, self.recipe.machine, {}, self.engine)

    @property
    def report_examples(self) -> Examples:
        """The examples that the report shows results for."""
        if self.valid_examples:
            return self.valid_examples
        train = without_replay(self.train_examples, self.setup.dataset.mix)
        first_examples = train.first(max(1, _TRAINING_SEQUENCES_IN_REPORT // train.width))
        if self.task.steps_by_row:  # A part of a row cannot be scored.
            return train.take(np.isin(train.rows, first_examples.rows))
        return first_examples
