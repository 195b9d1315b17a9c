"""Refuses to resume a stored run with a recipe, data or model that would not have produced it."""

import json

from macft.errors import MacftError
from macft.json_types import JsonObject
from macft.models.weights.store import Weights
from macft.recipe import DESTINATION_KEYS, Recipe
from macft.recipe_files import plain_settings, without_scorers_folders
from macft.runs import migrations
from macft.runs.folder import RunFolder

# Keys with these prefixes may change when a run resumes.
# The content of the data, the model, the teacher and lora.init is compared by fingerprint, so they may move.
_KEYS_FREE_TO_CHANGE = (
    "machine.",
    "data.",
    "model",
    "teacher",
    *DESTINATION_KEYS,
    "lora.init",
    "train.save_every",
    "train.calibrate",
    "train.epochs",
)
_KEYS_SET_BY_INIT = ("lora.rank", "lora.alpha", "lora.layers", "lora.targets", "lora.experts")
_LENGTH_KEYS = {"train.steps", "train.epochs"}
_MAX_REASONS_SHOWN = 6
_MAX_REASON_LENGTH = 160


def check_same_run(
    folder: RunFolder, recipe: Recipe, fingerprints: dict[str, str], weights: Weights | None = None
) -> None:
    """Raises, and names what differs, unless the folder holds no run or holds this one.

    Only the inputs in `fingerprints` are compared, so the data can be checked before the model is downloaded.
    """
    record = folder.record
    if not record:
        return
    # A scorer's file may move too. The round trip through JSON gives the values the types that were stored.
    old_settings = without_scorers_folders(migrations.stored_settings(record))
    new_settings = without_scorers_folders(json.loads(json.dumps(plain_settings(recipe))))
    old_fingerprints = migrations.stored_fingerprints(record, fingerprints)
    changed_inputs = [name for name, value in fingerprints.items() if old_fingerprints.get(name) != value]
    changed_keys = _changed_keys_that_matter(old_settings, new_settings, changed_inputs, recipe)

    reasons = [f"the content of {name} has changed" for name in changed_inputs]
    if weights and "model" not in changed_inputs:
        change = migrations.base_model_change(record, weights)
        if change:
            reasons.append(f"the content of model has changed, in that {change}")
    for key in changed_keys:
        reasons.append(f"{key} was {old_settings[key]} and is now {new_settings[key]}")
    if not reasons:
        return

    changed_data = [name for name in changed_inputs if name.startswith("data.")]
    if changed_data:
        advice = migrations.older_tokenization_advice(record, folder.path)
        if advice:
            raise MacftError(f"Cannot resume: {changed_data[0]} gives other tokens or labels than it did. {advice}")

    extend_hint = ""
    only_length_differs = not changed_inputs and set(changed_keys) <= _LENGTH_KEYS
    if only_length_differs:
        old_steps = old_settings["train.steps"]
        if new_settings["train.steps"] > old_steps:
            extend_hint = "Add --extend to train it further. "
        elif folder.steps_kept_before_extensions and not folder.result:
            raise MacftError(
                f"The run in {folder.path} was being extended, and has its earlier adapter until that is done. "
                f"To finish it, add train.steps={old_steps}"
            )
    differences = "; ".join(reason[:_MAX_REASON_LENGTH] for reason in reasons[:_MAX_REASONS_SHOWN])
    raise MacftError(
        f"{folder.output} holds another run: {differences}. "
        f"{extend_hint}Choose another output, or add --overwrite to replace it."
    )


def _changed_keys_that_matter(
    old_settings: JsonObject, new_settings: JsonObject, changed_inputs: list[str], recipe: Recipe
) -> list[str]:
    """Returns the changed keys that forbid resuming, after any that explain why a fingerprint or the length changed."""
    changed = []
    for key, old_value in old_settings.items():
        if key in new_settings and new_settings[key] != old_value:
            changed.append(key)

    free_prefixes: tuple[str, ...] = _KEYS_FREE_TO_CHANGE
    if recipe.lora.init:
        free_prefixes += _KEYS_SET_BY_INIT
    forbidden = [key for key in changed if not key.startswith(free_prefixes)]

    causes = []
    if any(name.startswith("data.") for name in changed_inputs):
        causes = [key for key in changed if key.startswith("data.") and key not in changed_inputs]
    if "train.steps" in forbidden and "train.epochs" in changed:
        causes.append("train.epochs")
    return causes + forbidden
