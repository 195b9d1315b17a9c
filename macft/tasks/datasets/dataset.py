"""Turns a recipe into examples that are ready to train on. This needs the model's tokenizer, but no weights.

`read_data` tokenizes the rows, which is the slow part, and a sweep reuses its result. `prepare_dataset` then holds out
validation rows, builds the task and checks the recipe's settings against the data.
"""

import datetime
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from macft.data.chat.template_choice import TemplateChoice
from macft.data.examples import Examples, concatenated
from macft.data.mix import Mix
from macft.data.reading.tagged_rows import refuse_word_tags
from macft.data.reading.unsupported import refuse_media
from macft.errors import MacftError, counted, listing, suggestion
from macft.models.base import BaseModel
from macft.models.outputs import ModelOutput
from macft.notices import notice, said_once, say, summed_up
from macft.recipe import DEFAULT_SCALE, DEFAULT_THRESHOLD, Recipe, Train
from macft.tasks.common.row_reader import RowReader, SplitParts, TemplateChanged
from macft.tasks.datasets.duplicates import group_duplicates, rows_seen_in_training
from macft.tasks.datasets.held_out_passages import hold_out_keeping_documents
from macft.tasks.datasets.mixed_splits import MixedSplits
from macft.tasks.datasets.replay import users_mix, with_replay, without_replay
from macft.tasks.datasets.source_checks import announce_sources, refuse_unusable_sources
from macft.tasks.registry import task_for_rows
from macft.tasks.task import Task, TaskData


@dataclass(frozen=True)
class Overlap:
    """The validation rows whose inputs are also in the training data."""

    rows: np.ndarray
    """The numbers of those rows."""
    are_left_out: bool
    """Whether they were removed from the validation data. They stay if nothing else would be left."""
    fingerprint: str
    """The fingerprint of the validation data before they were removed."""

    @property
    def description(self) -> str:
        if self.are_left_out:
            return f"Validation leaves out {counted(len(self.rows), 'row')} that the training data also has."
        return (
            f"The training data also has {counted(len(self.rows), 'validation row')}, so the metrics show what was "
            "memorised. For a true test, set data.valid to other rows or to a fraction, in a new run."
        )


@dataclass(frozen=True)
class Dataset:
    """A run's training and validation examples, with the task that trains on them."""

    task: Task
    train: Examples
    valid: Examples | None
    labels: list[str] | None
    """The names of the head's outputs, for a task that has a head of its own."""
    reader: RowReader
    """The reader, which knows where each row came from and what was skipped or cut."""
    overlap: Overlap | None = None
    has_pairs: bool | None = None
    """As `TaskData.has_pairs`."""
    mix: Mix = field(default_factory=Mix)

    @property
    def train_without_replay(self) -> Examples:
        """The training examples that come from the user's rows."""
        return without_replay(self.train, self.mix)

    @property
    def row_counts(self) -> dict[str, int]:
        """How many rows each split has. One row may have given several examples."""
        train_rows = len(np.unique(self.train_without_replay.rows))
        valid_rows = 0 if self.valid is None else len(np.unique(self.valid.rows))
        return {"train": train_rows, "valid": valid_rows}

    def duplicates(self) -> np.ndarray:
        """Returns the numbers of the training rows that repeat an earlier one."""
        train = self.train_without_replay
        _, first_copies = np.unique(train.row_hashes(), return_index=True)
        return np.delete(np.unique(train.rows), first_copies)


class TokenizedData(NamedTuple):
    """The examples as they were read, before any are held out."""

    reader: RowReader
    task_data: TaskData


class TrainAndValid(NamedTuple):
    """The examples once the validation rows are settled."""

    train: Examples
    valid: Examples | None
    overlap: Overlap | None = None


ValidationSplitter = Callable[[Recipe, TaskData], TrainAndValid]


def read_data(
    recipe: Recipe,
    model: BaseModel,
    existing_labels: list[str] | None,
    today: datetime.date | None,
    *,
    prefers_documents: bool = True,
) -> TokenizedData:
    """Tokenizes the recipe's training rows, and its validation rows if it has separate ones.

    `existing_labels` are those of a head that training may continue from. `today` is the date for chat templates.
    Without `prefers_documents`, a folder that has any data files stands for those, whatever documents it has.
    """
    finding_settings = recipe.data if prefers_documents else recipe.data.model_copy(update={"text_unit": "lines"})
    sources = MixedSplits(recipe.data.train, recipe.data.valid, finding_settings)
    choice = TemplateChoice(model, recipe.data.chat_template, recipe.data.template_options, today)
    reader = RowReader(model, recipe.data, choice=choice)
    reader, task_data = read_splits(reader, sources.splits, recipe.task, existing_labels)
    task_type = task_data.task_type
    if model.tokenizer.has_other_end and task_type.output.has_lm_head:
        notice(
            "The tokenizer's end token is a chat marker that this base model never learned. "
            f"Its end token is {model.tokenizer.eos_text} instead, which is saved with the adapter."
        )
    trainable_splits = [task_type.trainable(reader, examples, recipe) for examples in task_data.splits]
    _refuse_empty(reader, trainable_splits)
    mix = sources.mix(reader.rows_per_part)
    return TokenizedData(reader, replace(task_data, splits=trainable_splits, mix=mix, documents=reader.documents))


def read_splits(
    reader: RowReader, sources: list[SplitParts], task_name: str, existing_labels: list[str] | None = None
) -> TokenizedData:
    """Tokenizes each source for the named task, or for the one that the rows call for if the name is `auto`.

    If a row needs another chat template, all rows are read again with a new reader, and that one is returned.
    """
    with summed_up(), said_once():
        while True:
            try:
                task_data = _read_splits_once(reader, sources, task_name, existing_labels)
            except TemplateChanged as change:
                reader = RowReader(reader.model, reader.settings, choice=change.choice)
            else:
                return TokenizedData(reader, task_data)


def _read_splits_once(
    reader: RowReader, sources: list[SplitParts], task_name: str, existing_labels: list[str] | None
) -> TaskData:
    opened_splits = [reader.rows(parts) for parts in sources]
    is_inferred = task_name == "auto"
    if reader.settings.text_column == "auto":  # A text column that the user has chosen is taken alone.
        for split in opened_splits:
            refuse_media(split.sample)

    task_type = task_for_rows(task_name, opened_splits[0].sample, reader.settings)
    if task_type.output is ModelOutput.SEQUENCE_LOGITS:
        for split in opened_splits:
            refuse_word_tags(split.sample, reader.settings)
    if is_inferred:
        task_data = task_type.read_inferred(reader, opened_splits, existing_labels)
    else:
        task_data = task_type.read(reader, opened_splits, existing_labels)
    _refuse_empty(reader, task_data.splits)
    reader.skipped.sort(key=lambda row: (row.file, row.line))
    return task_data


def _refuse_empty(reader: RowReader, splits: list[Examples]) -> None:
    for examples, split_name in zip(splits, ("training", "validation")):
        if len(examples) == 0:
            raise reader.no_usable_rows_error(split_name)


def split_by_input(recipe: Recipe, task_data: TaskData) -> TrainAndValid:
    """Returns training and validation examples that share no input, as far as the data allows."""
    by_prompt = task_data.task_type.output.has_lm_head
    if len(task_data.splits) == 1:
        (examples,) = task_data.splits
        if recipe.data.valid == "none":
            return TrainAndValid(examples, None)
        share = None if recipe.data.valid == "auto" else recipe.data.valid
        grouped = group_duplicates(examples, by_prompt=by_prompt, mix=task_data.mix)
        return TrainAndValid(*hold_out_keeping_documents(grouped, task_data, share, recipe.seed))

    train, valid = task_data.splits
    held_out = None
    is_automatic = isinstance(recipe.data.valid, str) and recipe.data.valid == "auto"
    if is_automatic and task_data.mix.is_mixed:  # Some sources have a validation split, and others may have none.
        grouped = group_duplicates(train, by_prompt=by_prompt, mix=task_data.mix)
        train, held_out = hold_out_keeping_documents(grouped, task_data, None, recipe.seed)

    overlap = None
    seen_rows = rows_seen_in_training(train, valid, by_prompt=by_prompt)
    if len(seen_rows):
        is_unseen = ~np.isin(valid.rows, seen_rows)
        overlap = Overlap(seen_rows, are_left_out=bool(is_unseen.any()), fingerprint=valid.fingerprint())
        if overlap.are_left_out:
            valid = valid.take(is_unseen)
    if held_out is not None:
        valid = concatenated([held_out, valid])
    return TrainAndValid(train, group_duplicates(valid, by_prompt=by_prompt), overlap)


def prepare_dataset(recipe: Recipe, tokenized: TokenizedData, split: ValidationSplitter = split_by_input) -> Dataset:
    """Settles the validation rows, builds the task, checks the recipe against both, and tells the user what it found.

    A stored run gives the `split` that it began with.
    """
    task_data = tokenized.task_data
    task_type = task_data.task_type
    refuse_unusable_sources(task_data.mix, tokenized.reader, task_data.splits, task_type.name)
    train, valid, overlap = split(recipe, task_data)
    train = task_type.examples_to_train(tokenized.reader, train, task_data, recipe)
    train = task_data.mix.with_repeats(train)
    if valid is not None:
        valid = task_type.examples_to_evaluate(tokenized.reader, valid)
    task = task_type.for_training(recipe.train, task_data.labels, train)
    task = task.with_data(tokenized.reader, task_data.splits)
    mix = task_data.mix
    if recipe.train.replay:
        train, mix = with_replay(recipe.train.replay, task, tokenized.reader, train, mix)
    dataset = Dataset(task, train, valid, task_data.labels, tokenized.reader, overlap, task_data.has_pairs, mix)
    _check_settings(recipe, dataset)
    _check_score_and_best_by(recipe.train, dataset)
    if valid is not None:
        task.check_validation(recipe.train, valid)
    _announce(dataset, is_inferred=recipe.task == "auto")
    return dataset


def _check_settings(recipe: Recipe, dataset: Dataset) -> None:
    """Refuses settings that the task would ignore, or that need validation data where there is none."""
    settings = recipe.train
    used_settings = dataset.task.used_settings
    if settings.scale != DEFAULT_SCALE and "scale" not in used_settings:
        raise MacftError("train.scale applies to task=embed only.")
    if {recipe.data.query_prompt, recipe.data.document_prompt} != {"auto"} and "prompts" not in used_settings:
        raise MacftError("data.query_prompt and data.document_prompt apply to task=embed only.")
    if settings.threshold != DEFAULT_THRESHOLD and "threshold" not in used_settings:
        raise MacftError("train.threshold applies to multi-label data, or to two classes.")
    if settings.class_weights != "none" and "class_weights" not in used_settings:
        raise MacftError("train.class_weights applies to KTO and to classifiers only.")
    if dataset.valid is None and settings.threshold == "auto":
        raise MacftError("train.threshold=auto needs validation data.")
    if dataset.valid is None and isinstance(settings.patience, int):
        raise MacftError("train.patience needs validation data.")


def _check_score_and_best_by(settings: Train, dataset: Dataset) -> None:
    """Refuses a scorer, or a metric to choose the checkpoint by, that this run cannot compute."""
    metric_names = list(dataset.task.metric_names)
    if settings.score != "none":
        if not dataset.task.output.has_lm_head:
            raise MacftError(
                "train.score is for generated answers. This model is chosen by train.best_by, which may be "
                f"{listing(metric_names)}."
            )
        if not dataset.reader.template:
            raise MacftError("train.score needs rows with a prompt and an answer, and these are plain text.")
        metric_names.append("score")

    best_by = settings.best_by
    if best_by != "auto" and best_by not in metric_names:
        hint = " Set train.score." if best_by == "score" else suggestion(best_by, metric_names)
        raise MacftError(f"train.best_by cannot be {best_by[:40]}. This run has {listing(metric_names)}.{hint}")

    if dataset.valid is None:
        if settings.score != "none":
            raise MacftError("train.score needs validation data.")
        # A stored recipe names the default metric even where the run had no validation data.
        if best_by not in ("auto", metric_names[0]):
            raise MacftError("train.best_by needs validation data.")


def _announce(dataset: Dataset, is_inferred: bool) -> None:
    """Tells the user the task, the number of rows, the labels, and whatever was left out."""
    task_name = dataset.task.name
    if is_inferred:
        task_name += ", inferred from the data"
    row_layouts = "; ".join(dataset.reader.shapes)
    row_counts = dataset.row_counts
    say(
        f"Task: {task_name}: {row_layouts}. "
        f"{counted(row_counts['train'], 'row')} to train on, {row_counts['valid']:,} for validation."
    )
    announce_sources(users_mix(dataset.mix), dataset.train_without_replay, dataset.valid)
    dataset.reader.announce()

    if dataset.labels and dataset.train.labels is not None:
        say(f"{counted(len(dataset.labels), 'label')}: {listing(dataset.labels)}")
        label_counts = dataset.train.labels.sum(axis=0)
        absent_labels = [label for label, count in zip(dataset.labels, label_counts) if count == 0]
        if absent_labels:
            notice(f"No training row has these labels, so they cannot be learned: {listing(absent_labels)}.")
    if dataset.overlap:
        notice(dataset.overlap.description)
