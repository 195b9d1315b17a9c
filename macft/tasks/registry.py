"""Every task, by the name that a recipe gives it."""

from collections.abc import Sequence

from macft.adapters.source import AdapterMetadata
from macft.data.reading.rows import Row
from macft.data.reading.shapes import RowKind, guess_kind
from macft.errors import MacftError
from macft.recipe import Data
from macft.tasks.classifier import Classifier, MultiLabel, SingleLabel
from macft.tasks.dpo import Dpo
from macft.tasks.grpo import Grpo
from macft.tasks.kto import Kto
from macft.tasks.orpo import Orpo
from macft.tasks.sft import Supervised
from macft.tasks.task import Task

_TASK_TYPES: list[type[Task]] = [Supervised, SingleLabel, MultiLabel, Dpo, Orpo, Kto, Grpo]
TASKS = {task.name: task for task in _TASK_TYPES}
_INFERRED: dict[RowKind, type[Task]] = {
    RowKind.CHATS_OR_TEXTS: Supervised,
    RowKind.LABELLED: Classifier,  # type: ignore[type-abstract]  # Its `read` names the subclass.
    RowKind.PAIRS: Dpo,
}


def task_for_rows(setting: str, sample: Sequence[Row], settings: Data) -> type[Task]:
    """`setting` is the recipe's `task`."""
    return _INFERRED[guess_kind(sample, settings)] if setting == "auto" else TASKS[setting]


def stored_task(name: str) -> type[Task]:
    if name not in TASKS:
        raise MacftError(f"This was trained for the task {name[:40]}, which this macft does not know. Upgrade macft.")
    return TASKS[name]


def task_for_scoring(metadata: AdapterMetadata) -> Task:
    return stored_task(metadata.task).for_scoring(metadata)
