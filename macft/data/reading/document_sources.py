"""Decides whether a folder or a pattern stands for documents or for files of rows, and makes a row of each document."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from macft.data.documents import Document, DocumentFiles
from macft.data.documents.formats import is_document
from macft.data.reading.columns import known_names, matching
from macft.data.reading.readers import kind_of, read_file
from macft.data.reading.rows import Row, columns_of, is_source_record
from macft.data.reading.shapes import RowShape
from macft.errors import MacftError, counted
from macft.notices import file_names, notice, quiet
from macft.recipe import Data

# A name that is a split's and nothing else, as in train-2 or wiki.valid. A document may be called training-plan.
_SPLIT_NAME = re.compile(
    r"(?:.*\.)?(?:(?P<train>train)|(?P<valid>valid|val|dev|eval|validation)|(?P<test>test))(?:[-_. ]?(?:\d+|data|set))?"
)
_UNMISTAKABLE_SPLIT = re.compile(r"\b(train|valid)(?![a-z])")
_ABOUT_THE_FOLDER = re.compile(r"(readme|licen[sc]e|copying|notice|sources|changelog|citation)\b", re.IGNORECASE)
_ROWS_TO_LOOK_AT = 20


@dataclass(slots=True, kw_only=True)
class DocumentRow(Row):
    """The one row of a document. Its `text` column is the document's text."""

    document: Document


def _read_document(row: Row) -> Document:
    assert isinstance(row, DocumentRow)
    row.used.add("text")
    return row.document


DOCUMENT_SHAPE = RowShape("documents", _read_document)


def document_rows(files: DocumentFiles, settings: Data) -> Iterator[Row]:
    for document in files.read(settings.encoding):
        yield DocumentRow(str(document.path), 1, {"text": document.text}, document=document)


def has_split_files(folder: Path, data_files: Sequence[Path]) -> bool:
    """Tells whether a file of rows is named `train` or `valid`, which settles that the folder is one of splits."""
    return any(_is_train_or_valid(path, folder) for path in data_files if not is_document(path))


def main_documents(documents: DocumentFiles) -> list[Path]:
    """Returns the documents but those, such as a README, that any folder of data may have."""
    return [path for path in documents.files if not _ABOUT_THE_FOLDER.match(path.name)]


def stands_for_documents(
    documents: DocumentFiles, data_files: Sequence[Path], are_one_set: bool, settings: Data
) -> bool:
    """Chooses between the documents and the data files in one place. A .txt file is among both.

    `are_one_set` says whether the data files could be read together. If so, and they hold rows to train on, they win.
    """
    if not data_files:
        return bool(documents.files)
    main_files = main_documents(documents)
    if not main_files:
        return False
    if settings.text_unit != "auto":
        return settings.text_unit == "documents"

    tables = [path for path in data_files if not is_document(path)]
    if tables:
        return not (are_one_set and any(_holds_rows(path, settings) for path in tables[:_ROWS_TO_LOOK_AT]))
    others = [path for path in main_files if kind_of(path) != "text"]
    if any(_is_train_or_valid(path, documents.folder) for path in data_files):
        return any(_split_of(path, documents.folder) for path in others)
    return bool(others) or not are_one_set


def splits_of_documents(documents: DocumentFiles) -> dict[str, list[DocumentFiles]]:
    """Divides a folder's documents into splits if their names clearly ask for that. Otherwise all are `train`."""
    files_by_split: dict[str | None, list[Path]] = {}
    for path in main_documents(documents):
        files_by_split.setdefault(_split_of(path, documents.folder), []).append(path)
    are_all_named = None not in files_by_split
    has_train = "train" in files_by_split and ("valid" in files_by_split or are_all_named)
    has_text_split = any(
        _is_train_or_valid(path, documents.folder) and kind_of(path) == "text" for path in documents.files
    )
    if not has_train and not has_text_split:
        return {"train": [documents]}

    unnamed = files_by_split.pop(None, [])
    if unnamed and "train" in files_by_split:
        names = file_names(map(documents.name_of, unnamed))
        notice(f"{documents.name} is a folder of splits, and these documents are in none: {names}.")
    elif unnamed:
        files_by_split["train"] = unnamed
    return {str(split): [replace(documents, files=files, other_files=[])] for split, files in files_by_split.items()}


def notice_unread_documents(documents: DocumentFiles, read_files: Sequence[object]) -> None:
    """Tells the user of the documents that lie beside the files of rows, in case those were meant."""
    read_paths = {path for path in read_files if isinstance(path, Path)}
    unread = [path for path in main_documents(documents) if path not in read_paths]
    if unread:
        names = file_names(map(documents.name_of, unread))
        notice(
            f"{documents.name} is read as rows, which leaves out {counted(len(unread), 'document')}: {names}. "
            "To read the documents instead, set data.text_unit=documents."
        )


def _split_name(path: Path, folder: Path) -> re.Match[str] | None:
    """Matches the name of the file, or of the outermost subfolder that it is in."""
    outermost, *inner = path.relative_to(folder).parts
    name = outermost.lower()
    if not inner:
        name = Path(name.removesuffix(".gz")).stem
    return _SPLIT_NAME.fullmatch(name)


def _split_of(path: Path, folder: Path) -> str | None:
    match = _split_name(path, folder)
    return match.lastgroup if match else None


def _is_train_or_valid(path: Path, folder: Path) -> bool:
    match = _split_name(path, folder)
    return bool(match and _UNMISTAKABLE_SPLIT.search(match[0]))


def _holds_rows(path: Path, settings: Data) -> bool:
    """Tells a file of rows to train on from one that merely lies among documents, as a package.json does."""
    if settings.header == 0 or kind_of(path) == "conll":
        return True
    try:
        with quiet(True):
            rows = list(islice(read_file(path, settings), _ROWS_TO_LOOK_AT))
    except MacftError:
        return path.suffix.lower() != ".json"  # Reading it as rows will say what is wrong.
    is_one_object = len(rows) == 1 and path.suffix.lower() == ".json"
    are_written_questions = any(is_source_record(*cell) for row in rows for cell in row.fields.items())
    if is_one_object or are_written_questions:
        return False
    return bool(matching(columns_of(rows), list(known_names(settings))))
