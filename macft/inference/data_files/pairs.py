"""Reads the pairs of texts to predict for, from a file or from Python objects."""

from collections.abc import Iterable, Mapping, Sequence

from macft.data.reading import columns as names
from macft.data.reading.columns import matching
from macft.data.reading.rows import Row, columns_of
from macft.data.reading.text_pairs import TextColumns, pair_columns
from macft.errors import MacftError, listing
from macft.inference.data_files.texts import Texts, cell_text, plain_items, read_all_rows, texts_of_rows, unused_cells
from macft.json_types import JsonObject
from macft.recipe import Data
from macft.tasks.common.text_inputs import NEEDS_PAIRS

# A model that needs pairs also finds them under these names, as rows for search have them.
_QUERIES = (*names.QUESTION, "anchor")
_PASSAGES = ("positive", "passage", "document", "context", "text", "answer")


def read_pairs(data: object, settings: Data, recipe: JsonObject, *, is_required: bool) -> Texts:
    """Reads a list of pairs or rows, a table, or a file. Unless pairs are required, single texts serve too.

    `recipe` has the settings of the model's training, whose columns are preferred if the data has them too.
    """
    is_one_row = isinstance(data, Mapping) and set(data) == {"text", "text_pair"} and _are_texts(data.values())
    is_one_pair = is_required and isinstance(data, tuple) and len(data) == 2 and _are_texts(data)
    if is_one_row or is_one_pair:
        data = [data]
    items = plain_items(data)
    if items is not None:
        return _pairs_of_items(items, is_required)

    rows = read_all_rows(data, settings)
    columns = _trained_columns(rows, settings, recipe) or pair_columns(rows, settings)
    if columns is None and not is_required:
        return texts_of_rows(rows, settings, "auto")
    columns = columns or _search_columns(columns_of(rows), settings)
    texts = [cell_text(row, columns.text) for row in rows]
    second_texts: list[str | None] = [cell_text(row, str(columns.pair)) for row in rows]
    return Texts(texts, other_cells=[unused_cells(row) for row in rows], second_texts=second_texts)


def _are_texts(values: Iterable[object]) -> bool:
    return all(isinstance(value, str) for value in values)


def _pairs_of_items(items: Sequence[object], is_required: bool) -> Texts:
    texts = []
    second_texts: list[str | None] = []
    for number, item in enumerate(items, 1):
        if isinstance(item, list | tuple) and len(item) == 2:
            row = Row("the list given", number, dict(zip(("text", "text_pair"), item)))
            second_texts.append(cell_text(row, "text_pair"))
        elif is_required:
            raise MacftError(
                f'This model is for pairs of texts, and item {number} is none. Give a list such as [("a", "b")].'
            )
        else:
            row = Row("the list given", number, {"text": item})
            second_texts.append(None)
        texts.append(cell_text(row, "text"))
    return Texts(texts, second_texts=second_texts)


def _trained_columns(rows: list[Row], settings: Data, recipe: JsonObject) -> TextColumns | None:
    """Returns the columns that training named, if the user names none and the rows have them."""
    trained = {key: recipe.get(f"data.{key}", "auto") for key in ("text_column", "pair_column")}
    if {settings.text_column, settings.pair_column} != {"auto"}:
        return None
    if not set(trained.values()) <= {"auto", *columns_of(rows)}:
        return None
    return pair_columns(rows, settings.model_copy(update=trained))


def _search_columns(columns: list[str], settings: Data) -> TextColumns:
    queries = matching(columns, _QUERIES)
    passages = matching(columns, _PASSAGES)
    if len(queries) != 1 or len(passages) != 1 or settings.text_column not in ("auto", queries[0]):
        raise MacftError(f"This model is for pairs of texts, and these rows have {listing(columns)}. {NEEDS_PAIRS}.")
    return TextColumns(queries[0], passages[0])
