"""Lists every task, and finds one by its name or by the rows that it is to read."""

from collections.abc import Sequence

from macft.adapters.metadata import AdapterMetadata
from macft.data.reading.rows import Row
from macft.data.reading.shapes import guess_kind
from macft.errors import MacftError
from macft.recipe import Data, Recipe
from macft.tasks.classify import SingleLabel
from macft.tasks.distill import Distill
from macft.tasks.dpo import Dpo
from macft.tasks.embed import Embed
from macft.tasks.grpo import Grpo
from macft.tasks.kto import Kto
from macft.tasks.multilabel import MultiLabel
from macft.tasks.orpo import Orpo
from macft.tasks.regress import Regression
from macft.tasks.rerank import Rerank
from macft.tasks.sft import Supervised
from macft.tasks.tag import Tagging
from macft.tasks.task import Task

# A new task's name also goes in `TaskName` in macft/recipe.py, which cannot import this package.
_TASK_TYPES: list[type[Task]] = [
    Supervised,
    SingleLabel,
    MultiLabel,
    Regression,
    Tagging,
    Embed,
    Rerank,
    Dpo,
    Orpo,
    Kto,
    Grpo,
    Distill,
]
TASKS = {task.name: task for task in _TASK_TYPES}
_TASK_FOR_ROW_KIND = {task.inferred_from: task for task in _TASK_TYPES if task.inferred_from}


def check_recipe(recipe: Recipe) -> None:
    """Refuses settings that the recipe's task cannot honour. `task: auto` gets the checks that apply by default."""
    task_type = TASKS.get(recipe.task, Task)
    if task_type.has_teacher and not recipe.teacher:
        raise MacftError(
            f"task={recipe.task} needs a teacher. Add teacher=MODEL, which may also be a run or an adapter."
        )
    if recipe.teacher and not task_type.has_teacher:
        raise MacftError("teacher applies to task=distill only. Set that task, or leave teacher out.")
    task_type.check_recipe(recipe)


def task_for_rows(task_name: str, sample: Sequence[Row], settings: Data) -> type[Task]:
    """Returns the task that a recipe names, or for `auto` the one that a sample of the rows calls for."""
    if task_name != "auto":
        return TASKS[task_name]
    return _TASK_FOR_ROW_KIND[guess_kind(sample, settings)]


def stored_task(name: str) -> type[Task]:
    """Returns the task that a stored run or adapter names. A later release of macft may have written it."""
    if name not in TASKS:
        raise MacftError(f"This was trained for the task {name[:40]}, which this macft does not know. Upgrade macft.")
    return TASKS[name]


def task_for_scoring(metadata: AdapterMetadata) -> Task:
    """Builds the task that evaluates a finished adapter or model."""
    return stored_task(metadata.task).for_scoring(metadata)
