"""From a recipe to examples that are ready to train on. It needs a tokenizer, and no weights."""

import datetime
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from macft.data.chat.template_choice import TemplateChoice
from macft.data.examples import Examples
from macft.data.reading.sources import choose_split, find_splits
from macft.data.reading.unsupported import refuse_unsupported
from macft.errors import MacftError, listing, suggestion
from macft.models.base import BaseModel
from macft.notices import notice, said_once, say
from macft.recipe import Recipe, Train
from macft.tasks.equal_inputs import rows_seen_in_training, with_groups
from macft.tasks.holdout import hold_out, share_of_format_1
from macft.tasks.reading import Reading, Reread, counted
from macft.tasks.registry import TASKS, task_for_rows
from macft.tasks.task import Task, TaskData


@dataclass(frozen=True)
class Overlap:
    """The validation rows whose inputs are also trained on."""

    rows: np.ndarray
    are_left_out: bool
    """They stay only if nothing else would be left."""
    fingerprint: str
    """Of the validation data with them in it."""

    @property
    def description(self) -> str:
        if self.are_left_out:
            return f"Validation leaves out {counted(len(self.rows), 'row')} that the training data also has."
        return (
            f"The training data also has {counted(len(self.rows), 'validation row')}, so the measures show what was "
            "learned by heart. For a true test, set data.valid to other rows or to a share, in a new run."
        )


@dataclass(frozen=True)
class Dataset:
    task: Task
    train: Examples
    valid: Examples | None
    labels: list[str] | None
    reading: Reading
    overlap: Overlap | None = None

    @property
    def row_counts(self) -> dict[str, int]:
        splits = {"train": self.train, "valid": self.valid}
        return {name: 0 if split is None else len(np.unique(split.rows)) for name, split in splits.items()}

    def duplicates(self) -> np.ndarray:
        """The training rows that repeat an earlier one."""
        first_copies = np.unique(self.train.row_hashes(), return_index=True)[1]
        return np.delete(np.unique(self.train.rows), first_copies)


@dataclass(frozen=True)
class Splits:
    """The rows as they were read, before any are held out."""

    reading: Reading
    data: TaskData


def read_data(
    recipe: Recipe, model: BaseModel, existing_labels: list[str] | None, today: datetime.date | None
) -> Splits:
    """`existing_labels` are those of a head that training may continue from."""
    setting = recipe.data.valid
    sources = [choose_split(splits := find_splits(recipe.data.train), "train")]
    keyword = setting if isinstance(setting, str) and setting in ("auto", "none") else None
    if keyword == "auto" and "valid" in splits:
        sources.append(splits["valid"])
    elif keyword is None and not isinstance(setting, float):
        sources.append(choose_split(find_splits(setting), "valid", "train", "test"))

    choice = TemplateChoice(model, recipe.data.chat_template, recipe.data.template_options, today)
    reading, data = read_splits(Reading(model, recipe.data, choice=choice), sources, recipe.task, existing_labels)
    if model.tokenizer.has_other_end and data.task_type.has_lm_head:
        notice(
            "The tokenizer's end token is a chat marker that this base model never learned. "
            f"Its end token is {model.tokenizer.eos_text} instead, which is saved with the adapter."
        )
    trainable = [data.task_type.trainable(reading, examples, recipe) for examples in data.splits]
    _refuse_empty(reading, trainable)
    return Splits(reading, replace(data, splits=trainable))


def prepare(recipe: Recipe, splits: Splits, *, splits_by_row: bool = False) -> Dataset:
    """A stored run that `splits_by_row` goes on with the validation rows that it began with, copies and all."""
    data = splits.data
    by_prompt = data.task_type.has_lm_head
    train = data.splits[0]
    has_own_valid = len(data.splits) > 1
    valid = data.splits[1] if has_own_valid else None
    if valid is None and recipe.data.valid != "none":
        share = None if recipe.data.valid == "auto" else recipe.data.valid
        if splits_by_row:
            train, valid = hold_out(train, share or share_of_format_1(train), recipe.seed)
        else:
            train, valid = hold_out(with_groups(train, by_prompt=by_prompt), share, recipe.seed)
    overlap = None
    if valid is not None and (has_own_valid or splits_by_row):
        valid, overlap = _without_overlap(train, valid, by_prompt=by_prompt, keeps_all=splits_by_row)
    task = data.task_type.for_training(recipe.train, data.labels, train)
    dataset = Dataset(task, train, valid, data.labels, splits.reading, overlap)
    _check_settings(recipe.train, dataset)
    _check_measures(recipe.train, dataset)
    _announce(dataset, inferred=recipe.task == "auto")
    return dataset


def _without_overlap(
    train: Examples, valid: Examples, *, by_prompt: bool, keeps_all: bool
) -> tuple[Examples, Overlap | None]:
    seen = rows_seen_in_training(train, valid, by_prompt=by_prompt)
    is_new = ~np.isin(valid.rows, seen)
    are_left_out = bool(is_new.any()) and not keeps_all
    overlap = Overlap(seen, are_left_out, valid.fingerprint()) if len(seen) else None
    if keeps_all:
        return valid, overlap
    if are_left_out:
        valid = valid.take(is_new)
    return with_groups(valid, by_prompt=by_prompt), overlap


def read_splits(
    reading: Reading, sources: list[list[Any]], task: str, existing_labels: list[str] | None = None
) -> tuple[Reading, TaskData]:
    """`task` is a recipe's. If a row needs another chat template, all are read again, under a new `Reading`."""
    with said_once():
        while True:
            try:
                return reading, _read_splits(reading, sources, task, existing_labels)
            except Reread as reread:
                reading = Reading(reading.model, reading.settings, choice=reread.choice)


def _read_splits(reading: Reading, sources: list[list[Any]], task: str, existing_labels: list[str] | None) -> TaskData:
    opened = [reading.rows(parts) for parts in sources]
    is_inferred = task == "auto"
    may_be_labelled = is_inferred or not TASKS[task].has_lm_head
    for sample, _ in opened:
        refuse_unsupported(sample, reading.settings, is_inferred=is_inferred, may_be_labelled=may_be_labelled)
    training_sample, _ = opened[0]
    data = task_for_rows(task, training_sample, reading.settings).read(reading, opened, existing_labels)
    _refuse_empty(reading, data.splits)
    reading.skipped.sort(key=lambda entry: (entry.file, entry.line))
    return data


def _refuse_empty(reading: Reading, splits: list[Examples]) -> None:
    for examples, name in zip(splits, ("training", "validation")):
        if not len(examples):
            raise reading.nothing_left(name)


def _check_settings(settings: Train, dataset: Dataset) -> None:
    used = dataset.task.used_settings
    if settings.threshold != 0.5 and "threshold" not in used:
        raise MacftError("train.threshold applies to multi-label data, or to two classes.")
    if settings.class_weights != "none" and "class_weights" not in used:
        raise MacftError("train.class_weights applies to classifiers only.")
    if dataset.valid is None and settings.threshold == "auto":
        raise MacftError("train.threshold=auto needs validation data.")
    if dataset.valid is None and isinstance(settings.patience, int):
        raise MacftError("train.patience needs validation data.")


def _check_measures(settings: Train, dataset: Dataset) -> None:
    has_scorer = settings.score != "none"
    if has_scorer and dataset.labels:
        raise MacftError(
            "train.score is for generated answers. A classifier is chosen by train.best_by, such as macro_f1."
        )
    if has_scorer and not dataset.reading.template:
        raise MacftError("train.score needs rows with a prompt and an answer, and these are plain text.")
    names = [*dataset.task.measure_names, *["score"] * has_scorer]
    if settings.best_by not in ("auto", *names):
        hint = " Set train.score." if settings.best_by == "score" else suggestion(settings.best_by, names)
        raise MacftError(f"train.best_by cannot be {settings.best_by[:40]}. This run has {listing(names)}.{hint}")
    if dataset.valid is None and (has_scorer or settings.best_by not in ("auto", names[0])):
        raise MacftError(f"train.{'score' if has_scorer else 'best_by'} needs validation data.")
    truth = dataset.valid.labels.sum(axis=0) if dataset.valid and dataset.valid.labels is not None else np.zeros(0)
    if settings.best_by == "roc_auc" and not ((truth > 0) & (truth < len(dataset.valid or ()))).any():
        raise MacftError("train.best_by=roc_auc needs a label that some validation rows have, and others do not.")


def _announce(dataset: Dataset, inferred: bool) -> None:
    reading, counts = dataset.reading, dataset.row_counts
    say(
        f"Task: {dataset.task.name}{', inferred from the data' if inferred else ''}: {'; '.join(reading.shapes)}. "
        f"{counted(counts['train'], 'row')} to train on, {counts['valid']:,} for validation."
    )
    reading.announce()
    if dataset.labels and dataset.train.labels is not None:
        say(f"{counted(len(dataset.labels), 'label')}: {listing(dataset.labels)}")
        if unused := [label for label, used in zip(dataset.labels, dataset.train.labels.sum(axis=0)) if not used]:
            notice(f"No training row has these labels, so they cannot be learned: {listing(unused)}.")
    if dataset.overlap:
        notice(dataset.overlap.description)
