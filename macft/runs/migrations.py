"""The rules for runs and checkpoints that older versions of macft stored.

A stored run must open and resume in every later version. Stored files are never rewritten to a newer form: the rest
of the code asks this module, or is handed plain settings by it. Here `record` is the content of a run's run.json,
and is empty for a new run.

Three rules cannot be here. Exports and `macft.load` apply them too, from packages that are below `runs/`:

- `ownership/records.py` knows the files of a folder that has no list of them by their names.
- `models/identity.py` checks the base model of a run that stored only its fingerprint.
- `adapters/starting_model.py` rebuilds the initial rows of new tokens for a run that did not store them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from macft.adapters.adapter import B, Tensors
from macft.data.examples import Examples
from macft.data.mix import Mix, MixedSource
from macft.errors import MacftError
from macft.files import read_json
from macft.json_types import JsonObject
from macft.models.identity import base_change
from macft.models.weights.store import Weights
from macft.ownership.records import ADAPTER, FILES, METADATA, has_result
from macft.ownership.run_outputs import checkpoint_folders
from macft.recipe import KEYS, Recipe
from macft.runs.layout import REWARD_COLUMNS
from macft.runs.metrics_log import initial_metrics
from macft.runs.trainer_state import TrainerState
from macft.tasks.datasets.dataset import Overlap, TokenizedData, TrainAndValid, ValidationSplitter, split_by_input
from macft.tasks.datasets.duplicates import rows_seen_in_training
from macft.tasks.datasets.validation_split import hold_out
from macft.tasks.task import TaskData

TOKENIZATION_VERSION = 3
"""Stored in run.json as `reading`. Raise it whenever some rows give other tokens than they did."""

BETA_OF_TASKS_WITHOUT_ONE = 0.1
"""Older runs stored this `train.beta` for every task, and a resumed run must resolve `auto` to the same value."""

_TASK_FOR_PLAIN_TEXT = "sft"

# What a run did, if it was stored before these recipe keys existed.
_ADDED_SETTINGS = {
    "train.score": "none",
    "train.best_by": "loss",
    "method": "lora",
    "new_tokens": [],
    "train.group_by_prefix": False,
    "train.calibrate": False,
    "train.replay": 0.0,
    "data.image_column": "none",
}


# Setting a run up.


@dataclass(frozen=True)
class SetupRules:
    """The rules by which a run was set up, and which it keeps when it is resumed. The defaults are a new run's."""

    splits_by_row: bool = False
    """Whether validation rows are drawn one by one, so that copies of an input may fall on both sides."""
    splits_by_source: bool = True
    """Whether each source in a list gets validation rows, and the list is not split as if it were one file."""
    checks_init_settings: bool = True
    """Whether `lora.*` settings that disagree with the adapter in `lora.init` are refused, and not ignored."""
    refuses_adapter_in_model: bool = True
    """Whether a `model` folder that also holds an adapter is refused, and not read as the base alone."""
    groups_by_prefix: bool = True
    """What `train.group_by_prefix: auto` stands for."""
    calibrates: bool = True
    """What `train.calibrate: auto` stands for."""
    reads_images: bool = True
    """Whether `data.image_column: auto` looks for images, and does not stand for `none`."""
    prefers_documents: bool = True
    """Whether a folder with other documents beside its .txt files is read as documents, and not as rows."""
    inferred_task: str = "auto"
    """What `task: auto` stands for. Texts beside a column of scores were read as plain text before `regress`."""


CURRENT_RULES = SetupRules()
_RULES_WITHOUT_SPLIT_KEY = SetupRules(
    splits_by_row=True,
    checks_init_settings=False,
    refuses_adapter_in_model=False,
)


def setup_rules(record: JsonObject) -> SetupRules:
    """Returns the rules by which this run was set up. Three changed together, when run.json gained `split`."""
    if not record:
        return CURRENT_RULES
    rules = CURRENT_RULES if "split" in record else _RULES_WITHOUT_SPLIT_KEY
    settings = stored_settings(record)
    reads_images = "images" in record or settings["data.image_column"] != "none"
    # Resuming stores every key of the recipe, so from then on only the mark shows the run's age.
    predates_regression = "data.pair_column" not in settings or "inferred_task" in record
    if predates_regression and settings["task"] == _TASK_FOR_PLAIN_TEXT:
        rules = replace(rules, inferred_task=_TASK_FOR_PLAIN_TEXT)
    return replace(
        rules,
        groups_by_prefix=settings["train.group_by_prefix"],
        calibrates=settings["train.calibrate"],
        reads_images=reads_images,
        splits_by_source="sources" in record,
        prefers_documents="documents" in record,
    )


def validation_splitter(rules: SetupRules) -> ValidationSplitter:
    """Returns the function that chooses the run's validation rows."""
    return _split_by_row if rules.splits_by_row else split_by_input


def with_stored_sources(data: TokenizedData, rules: SetupRules) -> TokenizedData:
    """Takes an older run's list of files for one source. A recipe with a repeat is not that run's, and stays."""
    if rules.splits_by_source or data.task_data.mix.has_repeats:
        return data
    whole = MixedSource("data.train", rows=range(data.reader.row_count))
    return data._replace(task_data=replace(data.task_data, mix=Mix((whole,))))


def _split_by_row(recipe: Recipe, task_data: TaskData) -> TrainAndValid:
    """Returns the validation rows that an older run began with, even those that copy a training row."""
    train = task_data.splits[0]
    valid = None
    if len(task_data.splits) > 1:
        valid = task_data.splits[1]
    elif recipe.data.valid != "none":
        share = _default_share_by_row(train) if recipe.data.valid == "auto" else recipe.data.valid
        train, valid = hold_out(train, share, recipe.seed)
    if valid is None:
        return TrainAndValid(train, None)

    overlap = None
    seen_rows = rows_seen_in_training(train, valid, by_prompt=task_data.task_type.output.has_lm_head)
    if len(seen_rows):
        overlap = Overlap(seen_rows, are_left_out=False, fingerprint=valid.fingerprint())
    return TrainAndValid(train, valid, overlap)


def _default_share_by_row(examples: Examples) -> float | None:
    """Returns the share that `data.valid: auto` held out: 5%, up to 2,000 rows, and none of fewer than 10."""
    row_count = len(np.unique(examples.rows))
    if row_count < 10:
        return None
    return min(0.05, 2000 / row_count)


def version_marks(record: JsonObject) -> JsonObject:
    """Returns the entries of run.json that tell a later version which rules the run follows."""
    rules = setup_rules(record)
    marks: JsonObject = {"reading": TOKENIZATION_VERSION}
    if not rules.splits_by_row:
        marks["split"] = "by input"
    if rules.splits_by_source:
        marks["sources"] = "each validated"
    if rules.prefers_documents:
        marks["documents"] = "read"
    if rules.reads_images:
        marks["images"] = "read"
    if rules.inferred_task != CURRENT_RULES.inferred_task:
        marks["inferred_task"] = rules.inferred_task
    return marks


# Deciding whether a recipe continues a stored run.


def stored_settings(record: JsonObject) -> JsonObject:
    """Returns the run's settings, with the values that it had in effect for the keys that were added since."""
    return _ADDED_SETTINGS | record["settings"]


def stored_fingerprints(record: JsonObject, current: Mapping[str, str]) -> dict[str, str | None]:
    """Returns the run's fingerprints. One that its version did not take counts as unchanged."""
    return {REWARD_COLUMNS: current.get(REWARD_COLUMNS)} | record["fingerprints"]


def base_model_change(record: JsonObject, weights: Weights) -> str | None:
    """Describes how these weights differ from the run's base model. Older runs have only its fingerprint."""
    if "base" not in record:
        return None
    return base_change(record["base"], weights)


def older_tokenization_advice(record: JsonObject, run: Path) -> str | None:
    """For a run whose rows were tokenized by older rules, says why it cannot resume and how to keep its progress."""
    if not record or record.get("reading") == TOKENIZATION_VERSION:
        return None
    latest_weights = run / ADAPTER if has_result(run) else checkpoint_folders(run)[0]
    return (
        "An earlier macft began this run, and read some rows wrongly. If the data is unchanged, that is "
        f"the cause. To continue from its weights, train to another output with lora.init={latest_weights}"
    )


# Checkpoints.


def lacks_initial_evaluation(state: TrainerState) -> bool:
    """Tells whether the evaluation at step 0 must be repeated. Older runs logged its values, but no uncertainty."""
    return state.step > 0 and 0 not in state.evaluations


def lacks_checksums(checkpoint: Path) -> bool:
    """Tells whether a checkpoint is from before checksums, so that only `refuse_zeroed_tensors` can find damage."""
    return FILES not in read_json(checkpoint / METADATA)


def refuse_zeroed_tensors(weights: Tensors, exp_avg: Tensors, exp_avg_sq: Tensors, initial_weights: Tensors) -> None:
    """Raises if part of a checkpoint has been overwritten with zeros, as a power cut can leave it.

    A tensor that has had a gradient has nonzero values, and both of Adam's moments.
    """
    for name, weight in weights.items():
        has_values = weight.any()
        started_nonzero = initial_weights[name].any()
        has_first_moment = exp_avg[name].any()
        has_second_moment = exp_avg_sq[name].any()

        lost_weight = not has_values and (has_second_moment or started_nonzero)
        # An A has no gradient until its B has moved, and the square of a tiny gradient may be rounded to zero.
        has_moved = name.endswith(B) and has_values and not started_nonzero
        lost_moment = not has_first_moment and (has_second_moment or has_moved)
        if lost_weight or lost_moment:
            raise MacftError(f"{name} has been overwritten with zeros")


# Finished runs.


def with_initial_metrics(result: JsonObject, run: Path) -> JsonObject:
    """Returns a stored result with its `start`, which older runs have only in metrics.jsonl."""
    if result.get("start"):
        return result
    return result | {"start": initial_metrics(run)}


def settings_to_compare(record: JsonObject) -> JsonObject:
    """Returns a value for every current recipe key. One added since has the value in effect then, or its default."""
    settings = stored_settings(record)
    return {key: settings.get(key, field.default) for key, field in KEYS.items()}


def best_by(record: JsonObject) -> str:
    """Returns the metric that chose the run's checkpoint. Before `train.best_by`, it was always the loss."""
    name = record["settings"].get("train.best_by", "auto")
    if name == "auto":
        return "loss"
    return str(name)
