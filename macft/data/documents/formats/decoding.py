"""Opens a document, which may be gzipped, and decodes those formats that are text."""

import io
from pathlib import Path
from typing import BinaryIO, NamedTuple

from macft.data.documents.document import UnreadableDocument
from macft.data.reading.text_files import WINDOWS_1252, decoded_stream, detect_encoding, read_bytes
from macft.errors import MacftError

_NOT_TEXT = "not text, or in another encoding. Name that with data.encoding"


class DecodedFile(NamedTuple):
    text: str
    """Every kind of line end is a newline here."""
    is_windows_1252: bool
    """Whether that encoding was guessed."""


def decode_file(path: Path, encoding: str, *, may_declare_encoding: bool = False) -> DecodedFile:
    """Reads a file in `encoding`. With `auto`, the one that it may declare is tried where it is not UTF-8 or UTF-16."""
    content = _unpacked_bytes(path)
    detected = detect_encoding(content, may_declare_encoding) if encoding == "auto" else encoding
    if detected is None:
        raise UnreadableDocument(_NOT_TEXT)
    try:
        text = decoded_stream(content, detected).read()
    except UnicodeError:
        raise UnreadableDocument(_NOT_TEXT) from None
    if "\0" in text:
        raise UnreadableDocument(_NOT_TEXT)
    return DecodedFile(text.lstrip("\ufeff"), is_windows_1252=encoding == "auto" and detected == WINDOWS_1252)


def open_binary(path: Path) -> BinaryIO:
    """Opens a file for a library that seeks in it. Only a gzipped one is read into memory."""
    if path.suffix.lower() == ".gz":
        return io.BytesIO(_unpacked_bytes(path))
    return path.open("rb")


def _unpacked_bytes(path: Path) -> bytes:
    try:
        return read_bytes(path)
    except MacftError:
        raise UnreadableDocument("over the limit on the unpacked size") from None
