"""Reads a set of documents, and tells the user in one summary what was read and what was left out."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from macft.data.documents.document import Document, UnreadableDocument
from macft.data.documents.finding import files_in_folder, files_matching
from macft.data.documents.formats import SUFFIXES, format_of, is_document, read_content, require_libraries
from macft.data.reading.text_files import READ_AS_WINDOWS_1252
from macft.errors import MacftError, counted, listing, suggestion
from macft.files import MIB
from macft.notices import file_names, notice, say, tracked

_MAX_SUFFIXES_SHOWN = 6
_BYTES_WORTH_A_PROGRESS_BAR = 20 * MIB


class SkippedFile(NamedTuple):
    """A document that gave no text to train on."""

    file: str
    reason: str


@dataclass
class DocumentFiles:
    """The documents that a folder, a pattern or a file's name stands for."""

    name: str
    """What the user named."""
    folder: Path
    """The folder to which the documents' names are relative."""
    files: list[Path]
    other_files: list[Path] = field(default_factory=list)
    """The files beside them that are no documents."""
    skipped: list[SkippedFile] = field(default_factory=list)
    """The documents that `read` left out."""
    _documents: list[Document] | None = field(default=None, init=False, repr=False)

    @staticmethod
    def among(name: str, folder: Path, paths: Sequence[Path]) -> "DocumentFiles":
        """Tells the documents among these files from the others."""
        files = [path for path in paths if is_document(path)]
        other_files = [path for path in paths if not is_document(path)]
        return DocumentFiles(name, folder, files, other_files)

    def read(self, encoding: str) -> list[Document]:
        """Returns the documents that have text, each text once. Only the first call reads the files, and reports."""
        if self._documents is None:
            documents = self._read_each(encoding)
            if not documents:
                raise MacftError(f"Found no text in {self.name}. {' '.join(self._skip_summaries())}")
            self._announce(documents)
            self._documents = documents
        return self._documents

    def _read_each(self, encoding: str) -> list[Document]:
        require_libraries(self.files)
        self.skipped = []
        documents: dict[str, Document] = {}
        paths: Iterable[Path] = self.files
        if sum(map(_size, self.files)) > _BYTES_WORTH_A_PROGRESS_BAR:
            paths = tracked(self.files, len(self.files), "Reading documents")
        for path in paths:
            try:
                content = read_content(path, encoding)
            except UnreadableDocument as reason:
                self.skipped.append(SkippedFile(file=str(path), reason=str(reason)))
                continue
            if content.text in documents:
                self.skipped.append(SkippedFile(file=str(path), reason="the same text as an earlier file"))
            else:
                documents[content.text] = Document(path, self.name_of(path), content)
        return list(documents.values())

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _announce(self, documents: list[Document]) -> None:
        if len(self.files) > 1 or self.other_files:
            say(self._summary(documents))
        for summary in self._skip_summaries():
            notice(summary)
        scans = [document for document in documents if document.content.scanned_pages]
        if scans:
            pages = counted(sum(document.content.scanned_pages for document in scans), "page")
            notice(f"Found no text on {pages} of {file_names(scan.name for scan in scans)}. A scan needs OCR first.")
        guessed = [document.name for document in documents if document.content.is_windows_1252]
        if guessed:
            notice(READ_AS_WINDOWS_1252.format(file_names(guessed)))

    def _summary(self, documents: list[Document]) -> str:
        formats = Counter(format_of(document.path).name for document in documents)
        counts = ", ".join(f"{count:,} {name}" for name, count in formats.most_common())
        summary = f"Read {counted(len(documents), 'document')} in {self.name}: {counts}."
        if self.other_files:
            suffixes = Counter(path.suffix.lower() or path.name for path in self.other_files)
            commonest = listing((suffix for suffix, _ in suffixes.most_common()), _MAX_SUFFIXES_SHOWN)
            summary += f" Passed over {counted(len(self.other_files), 'other file')}: {commonest}."
        return summary

    def _skip_summaries(self) -> list[str]:
        """Returns a sentence for each reason for which files were skipped."""
        names_by_reason: dict[str, list[str]] = {}
        for skipped in self.skipped:
            names_by_reason.setdefault(skipped.reason, []).append(self.name_of(Path(skipped.file)))
        return [
            f"Skipped {counted(len(names), 'file')} ({file_names(names)}): {reason}."
            for reason, names in names_by_reason.items()
        ]


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # Reading it will say what is wrong.
        return 0


def files_named(name: str) -> DocumentFiles:
    """Finds the files of a folder, a pattern or a file's name. There may be none."""
    path = Path(name).expanduser()
    if path.is_dir():
        return DocumentFiles.among(name, path, files_in_folder(path))
    if path.exists():
        return DocumentFiles.among(name, path.parent, [path])
    return DocumentFiles.among(name, *files_matching(path))


def joined(parts: Sequence[DocumentFiles]) -> DocumentFiles:
    """Makes one set of several, so that they have one summary. A file that two of them have is read once."""
    if len(parts) == 1:
        return parts[0]
    files = list(dict.fromkeys(path.absolute() for part in parts for path in part.files))
    other_files = [path for part in parts for path in part.other_files]
    folder = Path(os.path.commonpath([part.folder.absolute() for part in parts]))
    return DocumentFiles(listing((part.name for part in parts), 3), folder, files, other_files)


def find_documents(source: str | Path | Sequence[str | Path]) -> DocumentFiles:
    """Finds the documents in one or several folders, patterns or files, and refuses one that has none."""
    names = [source] if isinstance(source, str | Path) else source
    parts = [files_named(os.fspath(name)) for name in names]
    for part in parts:
        path = Path(part.name).expanduser()
        if not path.exists() and not part.files and not part.other_files:
            neighbours = [neighbour.name for neighbour in path.parent.glob("*")]
            raise MacftError(f"There is no file or folder {part.name}.{suggestion(path.name, neighbours)}")
        if not part.files:
            raise MacftError(f"Found no documents in {part.name}. They end in {listing(SUFFIXES)}.")
    return joined(parts)


def read_documents(source: str | Path | Sequence[str | Path], encoding: str = "auto") -> list[Document]:
    """Reads the documents in one or several folders, patterns or files. `encoding` is as `data.encoding`."""
    return find_documents(source).read(encoding)
