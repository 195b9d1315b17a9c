"""Joins several columns of a row into one answer, which is trained as a JSON object."""

from collections.abc import Iterable, Iterator

from macft.data.reading.columns import find_column, matching, plain_name
from macft.data.reading.rows import Row, is_missing
from macft.errors import MacftError
from macft.recipe import Data


def with_json_answers(rows: Iterable[Row], settings: Data) -> Iterator[Row]:
    """Yields the rows, with one column in the place of those that `data.completion_column` lists, if it is a list.

    A row with none of those columns is left as it is, since it may be one that is yet to be answered.
    """
    keys = settings.completion_column
    if isinstance(keys, str):
        yield from rows
        return
    plain_keys = [plain_name(key) for key in keys]
    for row in rows:
        if matching(row.fields, plain_keys):
            answer = _take_answer(row, keys)
            row.fields[settings.answer_column] = answer
        yield row


def _take_answer(row: Row, keys: list[str]) -> dict[str, object] | None:
    """Removes the columns from the row. The object's keys are spelled as in `keys`, and an empty cell is null."""
    try:
        columns = {key: str(find_column(list(row.fields), (), "completion_column", key)) for key in keys}
    except MacftError as error:
        raise MacftError(f"{row.place}: {error}") from None
    cells = {key: row.fields[column] for key, column in columns.items()}
    row.fields = {column: value for column, value in row.fields.items() if column not in columns.values()}
    if all(map(is_missing, cells.values())):
        return None
    return {key: None if is_missing(value) else value for key, value in cells.items()}
