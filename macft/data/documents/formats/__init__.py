"""Chooses a document's reader by its suffix, and turns whatever goes wrong with a file into a reason to skip it."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from macft.data.documents.document import Content, UnreadableDocument
from macft.data.documents.formats.html import read_html
from macft.data.documents.formats.markdown import read_markdown, read_plain_text
from macft.data.documents.formats.pdf import read_pdf
from macft.data.documents.formats.word import read_word
from macft.data.reading.rows import MAX_FILE_BYTES
from macft.data.reading.text_files import check_encoding
from macft.errors import MacftError, is_importable
from macft.files import MIB, readable

_MAX_TEXT_FILE_BYTES = 64 * MIB


class Format(NamedTuple):
    """One kind of document."""

    name: str
    suffixes: tuple[str, ...]
    read: Callable[[Path, str], Content]
    """Takes the file, and `data.encoding`."""
    max_bytes: int
    packages: tuple[str, ...] = ()
    """What it needs of the `data` extra."""


_FORMATS = (
    Format("Markdown", (".md", ".markdown", ".mdx"), read_markdown, _MAX_TEXT_FILE_BYTES),
    Format("text", (".txt", ".rst"), read_plain_text, _MAX_TEXT_FILE_BYTES),
    Format("HTML", (".html", ".htm", ".xhtml"), read_html, _MAX_TEXT_FILE_BYTES, ("lxml",)),
    Format("PDF", (".pdf",), read_pdf, MAX_FILE_BYTES, ("pypdfium2",)),
    Format("Word", (".docx", ".docm"), read_word, MAX_FILE_BYTES, ("lxml", "mammoth")),
)
_FORMAT_OF_SUFFIX = {suffix: document_format for document_format in _FORMATS for suffix in document_format.suffixes}
SUFFIXES = tuple(_FORMAT_OF_SUFFIX)
# These are documents too, and the user should hear of each that is left out.
_UNSUPPORTED_SUFFIXES = (".doc", ".rtf", ".odt", ".pages", ".epub", ".ppt", ".pptx")
_ICLOUD_SUFFIX = ".icloud"


def is_document(path: Path) -> bool:
    """Tells whether a file's name is a document's, even of a format that macft cannot read."""
    suffix = _suffix(path)
    return suffix in _FORMAT_OF_SUFFIX or suffix in _UNSUPPORTED_SUFFIXES


def format_of(path: Path) -> Format:
    return _FORMAT_OF_SUFFIX[_suffix(path)]


def require_libraries(paths: Iterable[Path]) -> None:
    """Says how to install all that these documents need and that is missing, before any of them is read."""
    formats = dict.fromkeys(format_of(path) for path in paths if _suffix(path) in _FORMAT_OF_SUFFIX)
    names = [each.name for each in formats if not all(map(is_importable, each.packages))]
    packages = sorted({package for each in formats for package in each.packages if not is_importable(package)})
    if packages:
        raise MacftError(
            f"Reading {' and '.join(names)} files needs macft's 'data' extra. Run: pip install {' '.join(packages)}"
        )


def read_content(path: Path, encoding: str) -> Content:
    """Reads one document, or raises `UnreadableDocument`."""
    check_encoding(encoding)
    if _suffix(path) in _UNSUPPORTED_SUFFIXES:
        raise UnreadableDocument("in a format that macft does not read. Save as .docx or PDF")
    if path.suffix == _ICLOUD_SUFFIX:
        raise UnreadableDocument("not downloaded from iCloud")
    document_format = format_of(path)
    _check_file(path, document_format)
    try:
        content = document_format.read(path, encoding)
    except (UnreadableDocument, ImportError):
        raise
    except Exception as error:
        # On a damaged file, the libraries raise almost any type, from KeyError to XML's ExpatError.
        raise UnreadableDocument(f"damaged, or not in the {document_format.name} format") from error
    if not content.text:
        raise UnreadableDocument("no text")
    return content


def _check_file(path: Path, document_format: Format) -> None:
    try:
        size = path.stat().st_size
        if not size:  # So is a pipe's, which must not be opened.
            raise UnreadableDocument("no text")
        path.open("rb").close()  # So that a file that cannot be opened is not reported as damaged.
    except OSError as error:
        raise UnreadableDocument(f"cannot be opened ({error.strerror})") from error
    if size > document_format.max_bytes:
        raise UnreadableDocument(f"over the limit of {readable(document_format.max_bytes)}")


def _suffix(path: Path) -> str:
    name = path.name.lower().removesuffix(_ICLOUD_SUFFIX).removesuffix(".gz")
    return Path(name).suffix
