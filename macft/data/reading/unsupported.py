"""Refuses rows for tasks that macft does not have. Read as its own kinds of row, they would train the wrong thing."""

import re
from collections.abc import Sequence

from macft.data.reading.columns import plain_name
from macft.data.reading.rows import Row, is_filled
from macft.errors import MacftError

_MEDIA_COLUMN = re.compile(r"(?:.*_)?(audio|video)(?:s|_?\d+|_(?:path|file|url|name)s?)?")
_MEDIA_FILE = re.compile(r"(?i)^(?:data:|https?://)|\.(?:png|jpe?g|gif|wav|mp3|flac|mp4)\b")


def refuse_media(rows: Sequence[Row]) -> None:
    """Refuses rows that hold sound or video."""
    for row in rows:
        for column, value in row.fields.items():
            if _MEDIA_COLUMN.fullmatch(plain_name(column)) and _is_media(value):
                raise MacftError(
                    f"{row.place}: the column {column} holds sound or video, which macft does not read. If "
                    "nothing depends on it, remove that column."
                )


def _is_media(value: object) -> bool:
    """Tells whether a cell holds media or names a media file, as against a caption or a count."""
    if not is_filled(value):
        return False
    if isinstance(value, list):
        value = value[0]
    if isinstance(value, str):
        return bool(_MEDIA_FILE.search(value))
    return not isinstance(value, int | float)
