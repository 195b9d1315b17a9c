"""Reads data for a model in the way that its training did."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from macft.adapters.run_results import HELD_OUT_ROWS
from macft.adapters.source import Source
from macft.data.chat.template import ChatTemplate
from macft.data.chat.template_choice import TemplateChoice
from macft.data.examples import Examples
from macft.data.images.reader import ImageReader
from macft.data.reading.columns import COLUMN_KEYS
from macft.data.reading.rows import Row
from macft.data.reading.sources import choose_split, find_splits, local_files
from macft.errors import MacftError, counted
from macft.files import read_json
from macft.inference.data_files.images import find_images, rows_of_images, texts_with_images
from macft.inference.data_files.pairs import read_pairs
from macft.inference.data_files.texts import Texts, plain_items, read_all_rows, read_texts
from macft.inference.data_files.words import read_texts_to_tag
from macft.json_types import JsonObject
from macft.models.outputs import ModelOutput
from macft.notices import notice
from macft.ownership.records import OVERLAP, RUN
from macft.recipe import Data
from macft.tasks.common.row_reader import RowReader, SplitParts
from macft.tasks.common.text_inputs import NEEDS_PAIRS
from macft.tasks.datasets.dataset import read_splits
from macft.tasks.datasets.duplicates import group_duplicates
from macft.tasks.datasets.stored_rows import load_rows
from macft.tasks.task import Task


class EvalData(NamedTuple):
    """Examples to score, and a way to the rows that they were made from."""

    examples: Examples
    load_rows: Callable[[], dict[int, Row]]
    """Returns the rows by number. It returns none for a run that stored its held-out rows only as tokens."""


class DataReader:
    """Reads rows with a source's columns, limits and chat template. It never loads the weights.

    Where a method takes `data`, that is what a recipe's `data.train` may be: a file, a Hub id, rows or a table.
    """

    def __init__(
        self, source: Source, task: Task, overrides: JsonObject, template: Callable[[], ChatTemplate | None]
    ) -> None:
        """`overrides` are the user's `data.*` settings. `template` is called only if a chat is to be rendered."""
        self.source = source
        self.task = task
        self._overrides = overrides
        self._template = template
        if "labels" in overrides and not self.tags_words:
            raise MacftError(
                "data.labels applies to training only, and to the integer tags that a tagger is scored on."
            )

    @cached_property
    def prompt_images(self) -> ImageReader:
        """Reads the images of single prompts, at the size that training had."""
        return ImageReader(self.source.model, self.settings().image_size, is_for_data_set=False)

    @property
    def takes_pairs(self) -> bool | None:
        """Whether the model judges pairs of texts or single ones. That is not known of another tool's classifier."""
        metadata = self.source.metadata
        if metadata.recipe or not metadata.output.is_pooled:
            return bool(metadata.has_pairs)
        return metadata.has_pairs

    @property
    def judges_images(self) -> bool:
        """Whether images among the inputs to `predict` are read."""
        return bool(self.source.model.spec.vision) and not self.takes_pairs and self.settings().image_column != "none"

    @property
    def _trained_image_column(self) -> str | list[str]:
        """A head that was trained on texts alone has never seen an image, so it is given none."""
        metadata = self.source.metadata
        has_text_head = metadata.recipe and not metadata.output.has_lm_head and not metadata.has_images
        if has_text_head and self.source.model.spec.vision:
            return "none"
        return metadata.recipe.get("data.image_column", "auto")

    def settings(self, *inherited: str) -> Data:
        """Returns the user's data settings, over the values that the `inherited` keys had in training."""
        metadata = self.source.metadata
        settings: JsonObject = {"train": "", "labels": metadata.labels or "auto"}
        settings["image_size"] = metadata.image_size or "auto"
        settings["image_column"] = self._trained_image_column
        if self.task.can_rerank and metadata.has_pairs and not metadata.recipe:
            # sentence-transformers truncates a cross-encoder's pairs at its tokenizer's limit.
            model = self.source.model
            settings["max_length"] = min(model.tokenizer.library.model_max_length, model.spec.max_position_embeddings)
        if metadata.recipe.get("data.text_unit") == "documents":
            settings["text_unit"] = "documents"
        for key in inherited:
            if f"data.{key}" in metadata.recipe:
                settings[key] = metadata.recipe[f"data.{key}"]
        return Data(**settings | self._overrides)

    def row_reader(self, *inherited: str) -> RowReader:
        """Starts reading data, with the training's `max_length` and its values for the `inherited` keys."""
        return RowReader(self.source.model, self.settings("max_length", *inherited))

    def reader_as_in_training(self, *inherited: str) -> RowReader:
        """Starts reading rows to tokenize, with the columns and the chat template that training had."""
        reader = self.row_reader(*COLUMN_KEYS, *self._inherited_header, *inherited)
        reader.head_labels = self.source.metadata.labels
        reader.template = self._template() if self.source.has_lm_head else None
        if reader.template is None:
            settings = reader.settings
            reader.choice = TemplateChoice(self.source.model, settings.chat_template, settings.template_options)
        return reader

    def input_files(self, data: object = None) -> list[Path]:
        """Returns the files that a command on this data reads, and so must not overwrite."""
        template_files = local_files(self._overrides.get("chat_template"))
        return [*self.source.files, *local_files(data), *template_files]

    @property
    def tags_words(self) -> bool:
        """Whether its head is on each token. It then reads a text of any length, in windows."""
        return self.source.output is ModelOutput.TOKEN_LOGITS

    def read_texts(self, data: object, *, may_be_pairs: bool = False) -> Texts:
        """Reads the texts to run the model on. With `may_be_pairs`, they may be pairs, or have images, too."""
        trained_column = self.source.metadata.recipe.get("data.text_column", "auto")
        if may_be_pairs and self.tags_words:
            return read_texts_to_tag(data, self.settings(), trained_column, self.task)
        if self.judges_images and not isinstance(data, Mapping):
            if plain_items(data) is None or (may_be_pairs and rows_of_images(data)):
                data = self._read_rows(data, self.settings())
            with_images = texts_with_images(data, self.row_reader(), trained_column, is_allowed=may_be_pairs)
            if with_images:
                return with_images
            if self.source.metadata.has_images and may_be_pairs:
                notice("This model was trained on images, and these inputs have none.")
        if may_be_pairs and self.takes_pairs is not False:
            return read_pairs(data, self.settings(), self.source.metadata.recipe, is_required=bool(self.takes_pairs))
        return read_texts(data, self.settings(), trained_column)

    def read_rows(self, data: object) -> list[Row]:
        """Reads every row of the data. Images that are given in its place are each a row."""
        if isinstance(data, str) and os.path.isdir(data):  # noqa: PTH112 (Path.is_dir raises on a long name)
            data = Path(data)
        return self._read_rows(data, self.settings(*self._inherited_header))

    def _read_rows(self, data: object, settings: Data) -> list[Row]:
        rows = rows_of_images(data) or read_all_rows(data, settings)
        return find_images(rows, settings, self.prompt_images, is_users_choice="image_column" in self._overrides)

    @property
    def _inherited_header(self) -> tuple[str, ...]:
        """Columns that training named by number need a table with no header, so `header: 0` is inherited."""
        if self.source.metadata.recipe.get("data.header") == 0:
            return ("header",)
        return ()

    def held_out(self) -> EvalData:
        """Returns the validation examples that the run has stored."""
        if self.source.validation_examples_file is None:
            raise MacftError("No held-out rows are stored here. Name the data to score, with --data FILE.")
        rows_file = self.source.validation_examples_file.with_name(HELD_OUT_ROWS)

        def stored_rows() -> dict[int, Row]:
            return load_rows(rows_file) if rows_file.is_file() else {}

        return EvalData(Examples.load(self.source.validation_examples_file), stored_rows)

    def tokenize(self, split: SplitParts, *inherited: str) -> tuple[RowReader, Examples]:
        """Reads rows as in training, and refuses those that the model is not for. The reader knows their places."""
        metadata = self.source.metadata
        reader = self.reader_as_in_training(*inherited)
        knows_its_task = bool(metadata.labels or metadata.recipe)
        task_name = metadata.task if knows_its_task else "auto"
        reader, task_data = read_splits(reader, [split], task_name)
        (examples,) = task_data.splits
        if task_data.task_type.name != metadata.task:
            raise MacftError(f"This is data for {task_data.task_type.name}, and the model was not trained for that.")
        if self.takes_pairs and not task_data.has_pairs:
            raise MacftError(f"This model is for pairs of texts, and these rows have single ones. {NEEDS_PAIRS}.")
        if task_data.has_pairs and self.takes_pairs is False:
            raise MacftError("This model is for single texts, and these rows have pairs. Choose with data.text_column.")
        reader.announce()
        return reader, examples

    def to_evaluate(self, data: object) -> EvalData:
        """Tokenizes the data's test split, or else the nearest that it has."""
        reader, examples = self.tokenize(choose_split(find_splits(data, self.settings()), "test", "valid", "train"))
        # If this is the run's own validation file, the run dropped the rows that were also in its training data.
        overlap = read_json(self.source.run / RUN).get(OVERLAP) if self.source.run else None
        if overlap and overlap["fingerprint"] == examples.fingerprint():
            notice(f"As in the run, this leaves out {counted(overlap['rows'], 'row')} that the training data also has.")
            return self.held_out()
        grouped = group_duplicates(examples, by_prompt=self.task.output.has_lm_head)
        grouped = self.task.examples_to_evaluate(reader, grouped)
        return EvalData(grouped, partial(reader.rows_again, examples.rows.tolist()))
