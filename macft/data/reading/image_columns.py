"""Finds the columns that hold a row's images, and reads their cells."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path

from macft.data.images.paths import is_file_nearby
from macft.data.images.reader import MAX_IMAGES, ImageReader
from macft.data.images.references import has_image_suffix, is_blank, is_embedded, is_url, unwrapped
from macft.data.reading import columns as names
from macft.data.reading.columns import find_column, is_id_column, matching, plain_name
from macft.data.reading.rows import BadRow, Row, SkipRow, columns_of, is_filled, parse_cell
from macft.errors import MacftError, counted, listing
from macft.notices import notice
from macft.recipe import Data

WITHOUT_IMAGES = "To go by the text alone, set data.image_column=none"
"""The way out wherever images cannot be used."""
IMAGE_TAG = "<image>"
"""What stands for an image in a row's text, as in LLaVA's and LLaMA-Factory's data."""

_IMAGE_NAME = re.compile(r"(?:.*_)?(?:image|img|picture|photo)(?:s|_?\d+|_(?:path|file|url|name)s?)?")
_FILE_NAME = re.compile(r"(?:file_?)?(?:name|path)s?|files?")
_NUMBERED_NAME = re.compile(r"(?P<stem>.*?)_?(?P<number>\d+)")
_SEPARATORS = re.compile(r"\s*[;|,\n]\s*")
_CELLS_INSPECTED = 20
_ROWS_AHEAD = 32
_MIN_WORDS_IN_A_PROMPT = 3


def find_image_columns(sample: Sequence[Row], settings: Data, reader: ImageReader) -> tuple[str, ...]:
    """Returns the normalised names of the columns that hold images, or refuses if the model reads none."""
    setting = settings.image_column
    if setting == "none":
        return ()
    columns = columns_of(sample)
    if setting != "auto":
        if isinstance(setting, str):
            setting = [setting] if setting in columns else setting.split(",")
        image_columns = [str(find_column(columns, (), "image_column", name)) for name in setting]
    elif not reader.refusal:
        rows_by_file = groupby(sample, key=lambda row: row.file)
        image_columns = [column for _, rows in rows_by_file for column in _recognised_columns(list(rows), settings)]
        for column in matching(columns, names.IMAGE):
            if not _first_cells(sample, column):
                notice(f"The column {column} is empty. Pictures that are pasted into a spreadsheet are not read.")
    elif settings.text_column == "auto":
        image_columns = [column for column in columns if _is_named_for_its_images(sample, column)]
    else:
        return ()  # For a model that reads only text, a text column that the user has chosen is taken alone.

    if image_columns and reader.refusal:
        column = image_columns[0]
        row = next((row for row in sample if is_filled(row.fields.get(column))), sample[0])
        raise MacftError(f"{row.place}: the column {column} holds images, and {reader.refusal}. {WITHOUT_IMAGES}.")
    image_names = tuple(dict.fromkeys(map(plain_name, image_columns)))
    if setting == "auto":
        return tuple(sorted(image_names, key=_name_and_number))
    return image_names


def with_image_columns(rows: Iterable[Row], image_columns: tuple[str, ...], settings: Data) -> Iterator[Row]:
    """Yields the rows, each knowing its image columns."""
    for row in rows:
        row.image_columns = image_columns
        row.takes_every_image_column = settings.image_column != "auto"
        yield row


def checked_ahead(rows: Iterable[Row], reader: ImageReader) -> Iterator[Row]:
    """Yields the rows, while the images of several at a time are checked on all cores."""
    rows = iter(rows)
    for batch in iter(lambda: list(islice(rows, _ROWS_AHEAD)), []):
        reader.read_ahead((item, folder_of(row)) for row in batch for item in _items_if_clear(row))
        yield from batch


def row_images(row: Row) -> list[object]:
    """Returns whatever names or holds each of a row's images, in order, and marks their columns as used."""
    items_by_column = {name: _items(row.cell(name)) for name in row.image_columns}
    filled = {name: items for name, items in items_by_column.items() if items}
    if len(filled) > 1 and not row.takes_every_image_column:
        filled = _one_set_of_columns(filled)
    return [item for items in filled.values() for item in items]


def check_image_count(place_count: int, what: str, images: Sequence[object]) -> None:
    """Refuses a row that has more or fewer places for images than images. `what` names such a place."""
    if place_count != len(images):
        raise BadRow(f"it has {counted(place_count, what)} and {counted(len(images), 'image')}, which must be as many")


def folder_of(row: Row) -> Path:
    """Returns where a row's relative paths start: beside its file, or in the working folder for a row in memory."""
    return Path(row.file).parent


def image_column_of(sample: Sequence[Row]) -> str | None:
    """Returns the first image column that any of these rows fills, as they spell it."""
    for name in sample[0].image_columns:
        for column in matching(columns_of(sample), [name]):
            if _first_cells(sample, column):
                return column
    return None


def with_image_as_prompt(sample: Sequence[Row], settings: Data) -> Data:
    """Names the columns of rows whose whole prompt is an image, such as those of pictures with captions."""
    image_column = image_column_of(sample)
    if not image_column:
        return settings
    columns = columns_of(sample)
    has_prompts_and_answers = matching(columns, names.PROMPT) and matching(columns, names.COMPLETION)
    names_no_column = settings.prompt_column == settings.completion_column == settings.text_column == "auto"
    if names_no_column and (has_prompts_and_answers or matching(columns, names.MESSAGES)):
        return settings

    answer = find_column(columns, names.COMPLETION, "completion_column", settings.answer_column)
    if answer is None and settings.text_column != "auto":
        answer = find_column(columns, (), "text_column", settings.text_column)
    answer = answer or find_column(columns, names.CAPTION, "completion_column")
    answer = answer or find_column(columns, names.TEXT, "completion_column")
    if answer is None:
        raise MacftError(
            f"Cannot tell what to learn of the images in {sample[0].file}, whose columns are {listing(columns, 30)}. "
            "Name the answers with data.completion_column, or the labels with data.label_column."
        )
    others = [column for column in columns if column != answer]
    prompt = find_column(others, names.PROMPT, "prompt_column", settings.prompt_column)
    prompt = prompt or find_column(others, ("input", "problem", *names.TEXT), "prompt_column")
    if prompt is None:
        refuse_possible_prompts(sample, [answer], "prompt_column")
    return settings.model_copy(update={"prompt_column": prompt or image_column, "completion_column": answer})


def refuse_possible_prompts(sample: Sequence[Row], known_columns: Sequence[str], key: str) -> None:
    """Refuses to take an image for a row's whole input while another column holds sentences, which may be part of it.

    `key` is the setting under `data` that names the input's column.
    """
    not_prompts = (*sample[0].image_columns, *map(plain_name, known_columns), *names.SYSTEM, *names.CAPTION)
    for column in columns_of(sample):
        if plain_name(column) in not_prompts or is_id_column(column):
            continue
        cells = _first_cells(sample, column)
        sentences = [cell for cell in cells if isinstance(cell, str) and _is_sentence(cell)]
        if len(sentences) > len(cells) / 2:
            raise MacftError(
                f"The column {column} may hold a text that goes with each image. If so, set data.{key}={column}. "
                f"To go by the images alone, set data.{key}={image_column_of(sample)}."
            )


def _is_sentence(text: str) -> bool:
    return IMAGE_TAG in text or text.rstrip().endswith(("?", "？")) or len(text.split()) >= _MIN_WORDS_IN_A_PROMPT


def _first_cells(sample: Sequence[Row], column: str) -> list[object]:
    cells = (row.fields.get(column) for row in sample)
    return list(islice(filter(is_filled, cells), _CELLS_INSPECTED))


def _recognised_columns(sample: Sequence[Row], settings: Data) -> list[str]:
    """Returns the image columns of one file's rows."""
    columns = columns_of(sample)
    named = [column for column in columns if _is_named_for_its_images(sample, column)]
    # Beside such a column, another file's name is a mask, a source or the like. Beside URLs, it is the copy.
    if not all(is_url(item) for column in named for item in _first_items(sample, column)):
        return named
    others = [column for column in columns if column not in named and _holds_images(sample, column, settings)]
    for column in others:
        notice(f"The column {column} is read as images. {WITHOUT_IMAGES}.")
    if not others and settings.text_column != "auto":
        return []  # A text that the user has chosen is taken alone, since no URL could be read anyway.
    return named + others


def _first_items(sample: Sequence[Row], column: str) -> list[object]:
    return [item for cell in _first_cells(sample, column) for item in _items(cell)]


def _holds_images(sample: Sequence[Row], column: str, settings: Data) -> bool:
    """Recognises a column of any name by most of its cells."""
    name = plain_name(column)
    if name in names.USUAL - {*names.IMAGE, "input", "document"}:
        return False
    if name in names.chosen_names(settings) - {plain_name(settings.prompt_column)}:
        return False
    rows = list(islice((row for row in sample if is_filled(row.fields.get(column))), _CELLS_INSPECTED))
    firsts = [(row, item) for row in rows for item in _items(row.fields[column])[:1]]
    if sum(is_embedded(item) for _, item in firsts) > len(rows) / 2:
        return True

    paths = [(str(item).strip(), folder_of(row)) for row, item in firsts if _may_be_path(item, name)]
    if len(paths) <= len(rows) / 2:
        return False
    if any(is_file_nearby(path, folder) for path, folder in paths):
        return True
    # Beside a text, the name of a file that is not there only says where the text came from.
    has_text = matching(columns_of(sample), (*names.TEXT, *names.MESSAGES))
    return bool(_FILE_NAME.fullmatch(name)) and not has_text and settings.text_column == "auto"


def _may_be_path(item: object, column_name: str) -> bool:
    if isinstance(item, str) and _IMAGE_NAME.fullmatch(column_name):
        return True  # It may have no suffix.
    return has_image_suffix(item) and not is_url(item)


def _is_named_for_its_images(sample: Sequence[Row], column: str) -> bool:
    """Tells a column of images from one of their captions, counts or sizes, which may have much the same name."""
    if not _IMAGE_NAME.fullmatch(plain_name(column)):
        return False
    for row in sample:
        cell = row.fields.get(column)
        cells = cell if isinstance(cell, list) else [cell]
        if any(isinstance(item, dict) and is_filled(item) for item in cells):
            return True
        for item in _items(cell):
            if isinstance(item, str):
                if has_image_suffix(item) or is_url(item) or is_embedded(item) or item.startswith("data:"):
                    return True
            elif not isinstance(item, int | float):
                return True
    return False


def _items(cell: object) -> list[object]:
    """Splits a cell into its images. A table holds several as a printed list, or as names with a separator."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) and cell.rstrip().endswith(("]", "}")):
        cell = _parse_printed(cell)
    if isinstance(cell, str) and has_image_suffix(cell) and not is_url(cell):
        pieces = _SEPARATORS.split(cell.strip())
        if all(map(has_image_suffix, pieces)):
            return list(pieces)
    items = cell if isinstance(cell, list | tuple) else [cell]
    return [unwrapped(item) for item in items if not is_blank(item) and item != {}]


def _parse_printed(text: str) -> object:
    try:
        return parse_cell(text, "images")
    except (SkipRow, BadRow):  # It may be typed as [a.png, b.png].
        return text.strip().strip("[]")


def _items_if_clear(row: Row) -> list[object]:
    used_columns = set(row.used)
    try:
        return row_images(row)[:MAX_IMAGES]
    except BadRow:  # It is raised again when the row's turn comes.
        return []
    finally:
        row.used = used_columns


def _one_set_of_columns(filled: dict[str, list[object]]) -> dict[str, list[object]]:
    """Chooses among a row's image columns. Beside an image itself, its path or its URL says only where it is from."""
    embedded = {name: items for name, items in filled.items() if is_embedded(items[0])}
    local = {name: items for name, items in filled.items() if not is_url(items[0])}
    # In a series such as image_1 and image_2, each column is another image, in whatever form it comes.
    stems = {_name_and_number(name)[0] for name in embedded or local or filled}
    chosen = {name: items for name, items in filled.items() if _name_and_number(name)[0] in stems}
    first_items = next(iter(chosen.values()))
    if all(items == first_items for items in chosen.values()):
        is_numbered = all(map(_NUMBERED_NAME.fullmatch, chosen))
        return chosen if is_numbered else {next(iter(chosen)): first_items}
    if len(stems) > 1:
        raise BadRow(
            f"the columns {listing(chosen)} each hold an image. Name those to use, in order, as with "
            f"data.image_column={','.join(chosen)}"
        )
    return chosen


def _name_and_number(name: str) -> tuple[str, int]:
    """Sorts `image_2` before `image_10`."""
    numbered = _NUMBERED_NAME.fullmatch(name)
    if numbered:
        return numbered["stem"], int(numbered["number"])
    return name, 0
