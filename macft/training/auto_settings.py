"""Gives each of a recipe's `auto` settings its value, from the model and the data."""

import math

from macft.adapters.adapter import Adapter
from macft.data.batching.order import order_of
from macft.models.base import BaseModel
from macft.models.weights.store import choose_bits
from macft.recipe import Recipe
from macft.runs.migrations import BETA_OF_TASKS_WITHOUT_ONE
from macft.tasks.datasets.dataset import Dataset
from macft.training.initial_adapter import lora_shape
from macft.training.schedule import total_steps

_MAX_STEPS_BETWEEN_EVALUATIONS = 500
# A large validation set is evaluated less often, so that evaluation does not take most of the time.
_MIN_TRAINED_PER_EVALUATED_EXAMPLE = 3


def resolved_batch_size(recipe: Recipe, dataset: Dataset) -> int:
    """Returns `train.batch_size` if the user has set it, and otherwise any default that the task has of its own."""
    if "batch_size" in recipe.train.model_fields_set:
        return recipe.train.batch_size
    return dataset.task.default_batch_size or recipe.train.batch_size


def quantization_bits(recipe: Recipe, model: BaseModel) -> int | None:
    if recipe.method == "full":
        return None
    return choose_bits(model.spec, recipe.quantize)


def resolve_auto_settings(
    recipe: Recipe, model: BaseModel, bits: int | None, dataset: Dataset, adapter: Adapter
) -> Recipe:
    """Returns the recipe as the run stores it, so that a later change of a default cannot change the run."""
    changes: dict[str, object] = {
        "model": model.name,
        "task": dataset.task.name,
        "method": "dora" if adapter.is_dora else recipe.method,
        "quantize": bits or "none",
    }
    changes |= _resolved_data_settings(recipe, dataset)
    changes |= _resolved_train_settings(recipe, model, dataset)
    if recipe.lora.init:
        changes |= lora_shape(adapter, model.spec).as_recipe_changes()
    return recipe.with_changes(changes)


def _resolved_data_settings(recipe: Recipe, dataset: Dataset) -> dict[str, object]:
    reader = dataset.reader
    changes: dict[str, object] = {"data.labels": dataset.labels or recipe.data.labels}
    if dataset.valid is None:
        changes["data.valid"] = "none"
    if reader.template:
        changes["data.chat_template"] = reader.template.setting
    if reader.choice:
        changes["data.template_options"] = reader.choice.all_options
    # Chats mixed with long plain text have two length limits, which only `auto` can express.
    has_two_limits = reader.template and reader.split_texts
    if not has_two_limits:
        changes["data.max_length"] = dataset.task.length_limit(reader)
    return changes


def _resolved_train_settings(recipe: Recipe, model: BaseModel, dataset: Dataset) -> dict[str, object]:
    settings = recipe.train
    task = dataset.task
    # Prefix groups take long to find, and do not change an epoch's length.
    ungrouped_order = order_of(dataset.train, settings.batch_size, recipe.seed, by_row=task.steps_by_row)
    steps_per_epoch = ungrouped_order.steps_per_epoch
    changes: dict[str, object] = {"train.steps": total_steps(settings, steps_per_epoch)}
    if settings.learning_rate == "auto":
        changes["train.learning_rate"] = task.learning_rates.default(model.spec, recipe.method)
    if settings.eval_every == "auto":
        changes["train.eval_every"] = _default_eval_every(dataset, settings.batch_size, steps_per_epoch)
    if settings.best_by == "auto":
        has_scorer = settings.score != "none"
        changes["train.best_by"] = "score" if has_scorer else task.metric_names[0]
    if settings.beta == "auto":
        changes["train.beta"] = BETA_OF_TASKS_WITHOUT_ONE
    if settings.patience == "auto":
        changes["train.patience"] = "none"
    return changes | task.resolved_settings


def _default_eval_every(dataset: Dataset, batch_size: int, steps_per_epoch: int) -> int:
    """Evaluates once in each epoch, or at even intervals within a long one."""
    valid_size = dataset.row_counts["valid"] if dataset.task.steps_by_row else len(dataset.valid or ())
    steps_to_outweigh_evaluation = _MIN_TRAINED_PER_EVALUATED_EXAMPLE * valid_size // batch_size
    longest_interval = max(_MAX_STEPS_BETWEEN_EVALUATIONS, steps_to_outweigh_evaluation)
    evaluations_per_epoch = math.ceil(steps_per_epoch / longest_interval)
    return math.ceil(steps_per_epoch / evaluations_per_epoch)
