"""Chooses a reader for a data file by its suffix."""

import gzip
import io
import mimetypes
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from macft.data.documents.formats import SUFFIXES
from macft.data.reading.columnar import parquet_rows
from macft.data.reading.columns import known_names
from macft.data.reading.conll import conll_rows
from macft.data.reading.conll_layout import SAMPLE_CHARACTERS, is_conll
from macft.data.reading.json_files import json_rows
from macft.data.reading.rows import MAX_FILE_BYTES, Row
from macft.data.reading.tables import delimited_rows, is_tab_separated, sheet_rows
from macft.data.reading.text_files import open_text, text_rows
from macft.errors import MacftError, first_line, listing
from macft.files import readable
from macft.notices import notice
from macft.recipe import Data

KINDS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "table",
    ".tsv": "table",
    ".tab": "table",
    ".parquet": "parquet",
    ".xlsx": "sheet",
    ".txt": "text",
    ".conll": "conll",
    ".conllu": "conll",
}
TABLES = ("table", "sheet")
"""The kinds of file that have a header."""
_BINARY_KINDS = ("parquet", "sheet")


def kind_of(path: Path) -> str | None:
    """Returns the kind of a data file, by its suffix before any `.gz`. CoNLL files have all manner of suffixes."""
    name = path.name.lower().removesuffix(".gz")
    kind = KINDS.get(Path(name).suffix)
    if kind is None and _starts_as_conll(path):
        return "conll"
    return kind


def _starts_as_conll(path: Path) -> bool:
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a long text)
        return False
    media_type, _ = mimetypes.guess_type(path.name)
    if media_type and media_type.startswith(("image/", "audio/", "video/")):  # A folder may have very many of these.
        return False
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rb") as file:
            start = file.read(SAMPLE_CHARACTERS)
    except (OSError, zlib.error, EOFError):
        return False
    if b"\0" in start:
        return False
    # Only the separators and the tags matter here, and they are ASCII.
    return is_conll(start.decode("latin-1").replace("\r", " "))


def read_file(path: Path, settings: Data, every_row: bool = False) -> Iterator[Row]:
    """Yields a file's rows. `every_row` is for a file of which each row must give a result, so that none is dropped."""
    kind = kind_of(path)
    if kind is None or (kind in _BINARY_KINDS and path.suffix.lower() == ".gz"):
        raise MacftError(
            f"Cannot tell how to read {path}. Data files end in {listing(KINDS)}; text may add .gz. Documents end in "
            f"{listing(SUFFIXES)}, and are named apart from those."
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise MacftError(f"{path} is over the limit of {readable(MAX_FILE_BYTES)} a file. Split it into several.")
    if kind in ("parquet", "json") and settings.header != "auto":
        notice(f"data.header does not apply to {path.name}, which is not a CSV, TSV or xlsx file.")
    try:
        with path.open("rb"):  # So that a file that cannot be opened is not reported as damaged.
            pass
        if kind in _BINARY_KINDS:
            yield from _read_binary(path, kind, settings, every_row)
        else:
            yield from _read_text(path, kind, settings, every_row)
    except UnicodeError as error:
        raise MacftError(f"{path} is not valid text ({first_line(error)}). Check data.encoding.") from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise _damaged_error(path, error) from error
    except OSError as error:
        raise MacftError(f"Cannot read {path}: {error.strerror or first_line(error)}.") from error


def _read_binary(path: Path, kind: str, settings: Data, every_row: bool) -> Iterator[Row]:
    try:
        if kind == "parquet":
            yield from parquet_rows(path)
        else:
            yield from sheet_rows(path, settings, every_row)
    except MacftError:
        raise
    except Exception as error:
        # On a damaged file, openpyxl and pyarrow raise almost any type, from KeyError to XML's ParseError.
        raise _damaged_error(path, error) from error


def _read_text(path: Path, kind: str, settings: Data, every_row: bool) -> Iterator[Row]:
    stream = open_text(path, settings.encoding)
    if kind == "json":
        return json_rows(stream, str(path), known_names(settings))
    if kind == "conll" or _is_conll_by_another_name(stream, path, settings):
        return conll_rows(stream, str(path), settings)
    # A spreadsheet's "Unicode Text" is a tab-separated table named .txt.
    if kind == "table" or is_tab_separated(stream, settings):
        return delimited_rows(stream, str(path), settings, every_row)
    return text_rows(stream, str(path), settings.text_unit)


def _is_conll_by_another_name(stream: io.TextIOWrapper, path: Path, settings: Data) -> bool:
    """Looks into a .txt or .tsv file. `data.text_unit=paragraphs` says that it is plain text all the same."""
    if ".csv" in path.name.lower() or settings.text_unit == "paragraphs":
        return False
    sample = stream.read(SAMPLE_CHARACTERS)
    stream.seek(0)
    return is_conll(sample)


def _damaged_error(path: Path, cause: Exception) -> MacftError:
    return MacftError(f"Cannot read {path}, which may be damaged: {first_line(cause)}")
