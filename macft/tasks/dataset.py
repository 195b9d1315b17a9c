"""From a recipe to examples that are ready to train on. It needs a tokenizer, and no weights."""

import datetime
from dataclasses import dataclass
from typing import Any

import numpy as np

from macft.data.chat.template_choice import TemplateChoice
from macft.data.examples import Examples
from macft.data.reading.shapes import guess_kind
from macft.data.reading.sources import choose_split, find_splits
from macft.data.reading.unsupported import refuse_unsupported
from macft.errors import MacftError, listing, suggestion
from macft.models.base import BaseModel
from macft.models.source import About
from macft.notices import notice, said_once, say
from macft.recipe import Recipe, Train
from macft.tasks.classifier import Classifier, class_weights
from macft.tasks.dpo import Preference, read_pairs
from macft.tasks.equal_inputs import rows_seen_in_training, with_groups
from macft.tasks.grpo import GroupRelative, read_prompted, rewardable
from macft.tasks.holdout import hold_out, share_of_format_1
from macft.tasks.labelled import read_labelled, resolve_labels
from macft.tasks.orpo import OddsRatio, with_chosen_prompts
from macft.tasks.reading import Reading, Reread, counted
from macft.tasks.sft import Supervised, read_supervised
from macft.tasks.task import Task

CLASSIFIERS = ("classify", "multilabel")
_READERS = {"sft": read_supervised, "dpo": read_pairs, "orpo": read_pairs, "grpo": read_prompted}
_PREFERENCE_BETA = 0.1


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
    task_name: str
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
    task_name: str
    labels: list[str] | None
    parts: list[Examples]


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
    reading, name, labels, parts = read_splits(
        Reading(model, recipe.data, choice=choice), sources, recipe.task, existing_labels
    )
    if model.tokenizer.has_other_end and not labels:
        notice(
            "The tokenizer's end token is a chat marker that this base model never learned. "
            f"Its end token is {model.tokenizer.eos_text} instead, which is saved with the adapter."
        )
    if name == "grpo":
        parts = [rewardable(reading, part, recipe.reward) for part in parts]
        if not all(map(len, parts)):
            raise reading.nothing_left("validation" if len(parts[0]) else "training")
    return Splits(reading, name, labels, parts)


def prepare(recipe: Recipe, splits: Splits, *, splits_by_row: bool = False) -> Dataset:
    """A stored run that `splits_by_row` goes on with the validation rows that it began with, copies and all."""
    name, labels, (train, *given) = splits.task_name, splits.labels, splits.parts
    valid = given[0] if given else None
    if valid is None and recipe.data.valid != "none":
        share = None if recipe.data.valid == "auto" else recipe.data.valid
        if splits_by_row:
            train, valid = hold_out(train, share or share_of_format_1(train), recipe.seed)
        else:
            train, valid = hold_out(with_groups(train), share, recipe.seed)
    overlap = None
    if valid is not None and (given or splits_by_row):
        valid, overlap = _without_overlap(train, valid, keeps_all=splits_by_row)
    task = _task(recipe, name, labels, train, valid)
    dataset = Dataset(name, task, train, valid, labels, splits.reading, overlap)
    _check_measures(recipe.train, dataset)
    _announce(dataset, inferred=recipe.task == "auto")
    return dataset


def _without_overlap(train: Examples, valid: Examples, *, keeps_all: bool) -> tuple[Examples, Overlap | None]:
    seen = rows_seen_in_training(train, valid)
    is_new = ~np.isin(valid.rows, seen)
    are_left_out = bool(is_new.any()) and not keeps_all
    overlap = Overlap(seen, are_left_out, valid.fingerprint()) if len(seen) else None
    if keeps_all:
        return valid, overlap
    return with_groups(valid.take(is_new) if are_left_out else valid), overlap


def read_splits(
    reading: Reading, sources: list[list[Any]], task: str, existing_labels: list[str] | None = None
) -> tuple[Reading, str, list[str] | None, list[Examples]]:
    """The reading that stood, the task's name, its labels, and each source's examples."""
    with said_once():
        while True:
            try:
                return reading, *_read_splits(reading, sources, task, existing_labels)
            except Reread as reread:
                reading = Reading(reading.model, reading.settings, choice=reread.choice)


def _read_splits(
    reading: Reading, sources: list[list[Any]], task: str, existing_labels: list[str] | None
) -> tuple[str, list[str] | None, list[Examples]]:
    opened = [reading.rows(parts) for parts in sources]
    for sample, _ in opened:
        refuse_unsupported(sample, reading.settings, task)
    sample = opened[0][0]
    kind = "labelled" if task in CLASSIFIERS else guess_kind(sample, reading.settings) if task == "auto" else task
    labels = None
    if kind == "labelled":
        texts = [read_labelled(reading, *source) for source in opened]
        if not texts[0].labels:
            raise reading.nothing_left("training")
        task, labels, parts = resolve_labels(reading, texts, task, existing_labels)
    elif reading.model.architecture.family.is_encoder:
        raise MacftError(
            f"{reading.model.name} is an encoder, which can classify but not write. This data has no labels."
        )
    else:
        task, parts = kind, [_READERS[kind](reading, *source) for source in opened]
        parts = list(map(with_chosen_prompts, parts)) if task == "orpo" else parts
    for part, what in zip(parts, ("training", "validation")):
        if not len(part):
            raise reading.nothing_left(what)
    reading.skipped.sort(key=lambda entry: (entry.file, entry.line))
    return task, labels, parts


def task_for(about: About) -> Task:
    """The task of a finished adapter, for scoring."""
    if about.labels:
        return Classifier(about.labels, about.task == "classify", about.threshold)
    pairs = _pair_task(about.task, about.recipe.get("train.beta", "auto"))
    return pairs or Supervised()


def _pair_task(name: str, beta: float | str) -> Task | None:
    if name not in ("dpo", "orpo"):
        return None
    if beta == 0:
        raise MacftError(f"train.beta must be above 0 for {name}.")
    return (Preference if name == "dpo" else OddsRatio)(_PREFERENCE_BETA if isinstance(beta, str) else beta)


def _task(recipe: Recipe, name: str, labels: list[str] | None, train: Examples, valid: Examples | None) -> Task:
    settings = recipe.train
    has_threshold = name == "multilabel" or len(labels or ()) == 2
    if settings.threshold != 0.5 and not has_threshold:
        raise MacftError("train.threshold applies to multi-label data, or to two classes.")
    if valid is None and (settings.threshold == "auto" or isinstance(settings.patience, int)):
        raise MacftError(
            f"train.{'threshold=auto' if settings.threshold == 'auto' else 'patience'} needs validation data."
        )
    if labels is None:
        if settings.class_weights != "none":
            raise MacftError("train.class_weights applies to classifiers only.")
        if name == "grpo":
            return GroupRelative(0.0 if settings.beta == "auto" else settings.beta, settings.temperature)
        return _pair_task(name, settings.beta) or Supervised()
    weights = class_weights(settings.class_weights, labels, train, name == "classify")
    return Classifier(labels, name == "classify", 0.5 if settings.threshold == "auto" else settings.threshold, weights)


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
        f"Task: {dataset.task_name}{', inferred from the data' if inferred else ''}: {'; '.join(reading.shapes)}. "
        f"{counted(counts['train'], 'row')} to train on, {counts['valid']:,} for validation."
    )
    reading.announce()
    if dataset.labels and dataset.train.labels is not None:
        say(f"{counted(len(dataset.labels), 'label')}: {listing(dataset.labels)}")
        if unused := [label for label, used in zip(dataset.labels, dataset.train.labels.sum(axis=0)) if not used]:
            notice(f"No training row has these labels, so they cannot be learned: {listing(unused)}.")
    if dataset.overlap:
        notice(dataset.overlap.description)
