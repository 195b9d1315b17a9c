"""Finds the images among the data that a model is to answer or to judge."""

import os
from collections.abc import Sequence
from pathlib import Path

from macft.data.images.reader import ImageReader
from macft.data.images.references import has_image_suffix, is_data_url, is_picture
from macft.data.reading.columns import matching, plain_name
from macft.data.reading.image_columns import (
    WITHOUT_IMAGES,
    checked_ahead,
    find_image_columns,
    image_column_of,
    with_image_columns,
)
from macft.data.reading.readers import kind_of
from macft.data.reading.rows import BadRow, Row, SkipRow, columns_of
from macft.data.reading.shapes import sample_of, text_column
from macft.data.reading.texts_with_images import TextWithImages, read_text_with_images
from macft.errors import MacftError
from macft.inference.data_files.texts import Texts, cell_text, plain_items, unused_cells
from macft.recipe import Data
from macft.tasks.common.row_reader import RowReader


def rows_of_images(data: object) -> list[Row]:
    """Returns a row for each image, if `data` is an image, a list of them, or a folder of images with no data file.

    A text in a list is never taken for a path, since the server passes its clients' texts that way.
    """
    images: Sequence[object] = []
    if isinstance(data, list | tuple) and all(map(_is_image, data)):
        images = data
    elif _is_image(data) or _is_image_name(data):
        images = [data]
    elif isinstance(data, os.PathLike) and Path(data).is_dir():
        images = _images_in(Path(data))
    cells = [os.fspath(image) if isinstance(image, os.PathLike) else image for image in images]
    return [Row("the images given", number, {"image": cell}) for number, cell in enumerate(cells, 1)]


def find_images(rows: list[Row], settings: Data, reader: ImageReader, *, is_users_choice: bool) -> list[Row]:
    """Returns the rows, each knowing its image columns. Those that training named serve only if the rows have them."""
    sample, _ = sample_of(rows)
    chosen = settings.image_column
    if not is_users_choice and chosen != "none":
        chosen_names = chosen.split(",") if isinstance(chosen, str) else chosen
        if not matching(columns_of(sample), [plain_name(name) for name in chosen_names]):
            settings = settings.model_copy(update={"image_column": "auto"})
    return list(with_image_columns(rows, find_image_columns(sample, settings, reader), settings))


def texts_with_images(data: object, reader: RowReader, trained_column: str, *, is_allowed: bool) -> Texts | None:
    """Reads plain items, or rows that `find_images` gave. It returns None if they have no image.

    Without `is_allowed`, rows with images are refused.
    """
    items = plain_items(data)
    if items is not None and is_allowed:
        return _items_with_images(items, reader)
    if items is not None:
        return None
    assert isinstance(data, list)
    image_column = image_column_of(data)
    if image_column is None:
        return None
    if not is_allowed:
        raise MacftError(f"The column {image_column} holds images, and this reads only texts. {WITHOUT_IMAGES}.")

    settings = reader.settings
    if settings.text_column == "auto" and trained_column in columns_of(data):
        column = trained_column
    else:
        column = text_column(data, settings) or image_column
    with_images = {}
    texts = []
    for index, row in enumerate(checked_ahead(data, reader.images)):
        texts.append("" if row.is_image_column(column) else cell_text(row, column))
        text_with_images = _read_row(row, column, reader)
        if text_with_images:
            with_images[index] = text_with_images
        # The results show which image each is for.
        row.used.difference_update(matching(row.fields, row.image_columns))
    return Texts(texts, other_cells=[unused_cells(row) for row in data], with_images=with_images)


def _items_with_images(items: Sequence[object], reader: RowReader) -> Texts | None:
    """Reads a list that has images among its texts, as data URLs or as they were read before."""
    if not any(isinstance(item, TextWithImages) or is_data_url(item) or _is_image(item) for item in items):
        return None
    with_images = {}
    texts = []
    for index, item in enumerate(items):
        row = Row("the list given", index + 1, {"input": item}, image_columns=("input",))
        if is_data_url(item) or _is_image(item):
            item = _read_row(row, "input", reader)
        if isinstance(item, TextWithImages):
            with_images[index] = item
            texts.append(item.text)
        else:
            texts.append(cell_text(row, "input"))
    return Texts(texts, with_images=with_images)


def _read_row(row: Row, column: str, reader: RowReader) -> TextWithImages | None:
    try:
        return read_text_with_images(row, column, reader.images, reader.max_length)
    except (SkipRow, BadRow) as problem:
        raise MacftError(f"{row.place}: {problem}.") from None


def _is_image(value: object) -> bool:
    return is_picture(value) or isinstance(value, bytes) or (isinstance(value, os.PathLike) and has_image_suffix(value))


def _is_image_name(value: object) -> bool:
    """A single word with an image's suffix counts even if no such file exists, so that a typo is reported."""
    if not isinstance(value, str) or not has_image_suffix(value):
        return False
    return len(value.split()) == 1 or os.path.isfile(value)  # noqa: PTH113 (Path.is_file raises on a long text)


def _images_in(folder: Path) -> list[Path]:
    paths = sorted([*folder.glob("[!.]*"), *folder.glob("[!.]*/[!.]*")])
    if any(map(kind_of, paths)):
        return []
    return [path for path in paths if has_image_suffix(path)]
