"""Opens a text file, gzipped or not, and reads rows of plain text from it."""

import codecs
import gzip
import io
import logging
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import charset_normalizer

from macft.data.reading.rows import MAX_ROW_CHARACTERS, Row, check_unpacked_size, too_long_error
from macft.errors import MacftError
from macft.notices import report_of_file

WINDOWS_1252 = "cp1252"
READ_AS_WINDOWS_1252 = "Not UTF-8, and read as Windows-1252: {}. If that is wrong, set data.encoding."
_UNICODE_ENCODINGS = ("utf_8", "utf_16")
_GZIP_CHUNK_BYTES = 1 << 22


def open_text(path: Path, encoding: str) -> io.TextIOWrapper:
    """Returns a stream of the file's text, in which every kind of line end reads as a newline."""
    content = read_bytes(path)
    if encoding != "auto":
        return decoded_stream(content, encoding)
    detected = detect_encoding(content)
    if detected is None:
        raise MacftError(f"{path} is not in UTF-8, UTF-16 or Windows-1252. Name its encoding with data.encoding.")
    if detected == WINDOWS_1252:
        message = f"{path.name} is not UTF-8, and was read as Windows-1252. If it is not, set data.encoding."
        report_of_file(logging.WARNING, path.name, message, READ_AS_WINDOWS_1252)
    return decoded_stream(content, detected)


def read_bytes(path: Path) -> bytes:
    """Returns a file's content, unpacked if it is gzipped."""
    if path.suffix.lower() == ".gz":
        return _read_gzip(path)
    return path.read_bytes()


def decoded_stream(content: bytes, encoding: str) -> io.TextIOWrapper:
    try:
        if codecs.lookup(encoding).name == "utf-8":
            encoding = "utf-8-sig"  # This drops a byte-order mark.
        return io.TextIOWrapper(io.BytesIO(content), encoding)
    except (LookupError, ValueError):
        raise MacftError(f"data.encoding: there is no text encoding named {encoding}.") from None


def check_encoding(encoding: str) -> None:
    """Refuses a `data.encoding` that names none."""
    if encoding != "auto":
        decoded_stream(b"", encoding)


def detect_encoding(content: bytes, may_declare_encoding: bool = False) -> str | None:
    """Tells UTF-8 and UTF-16 from Windows-1252, or from the encoding that a web page declares in the place of that."""
    declared = charset_normalizer.utils.any_specified_encoding(content) if may_declare_encoding else None
    # A browser, too, takes ASCII and Latin-1 for Windows-1252.
    if declared in (None, "ascii", "latin_1", *_UNICODE_ENCODINGS):
        declared = WINDOWS_1252
    # With a sample this small only validity counts, so valid UTF-8 is never taken for anything else.
    match = charset_normalizer.from_bytes(
        content, steps=1, chunk_size=1, cp_isolation=[*_UNICODE_ENCODINGS, str(declared)], preemptive_behaviour=False
    ).best()
    return match.encoding if match else None


def read_lines(stream: io.TextIOWrapper, name: str) -> Iterator[str]:
    """Yields a stream's lines, and refuse one that is too long or is not text."""
    read_line = partial(stream.readline, MAX_ROW_CHARACTERS + 1)
    for number, line in enumerate(iter(read_line, ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long_error(f"{name}, line {number}")
        if "\0" in line:
            raise MacftError(f"{name}, line {number}: this is not text. If it is UTF-16, set data.encoding=utf-16-le.")
        yield line


def text_rows(stream: io.TextIOWrapper, name: str, unit: str) -> Iterator[Row]:
    """Yields a row for each paragraph or line. The unit `auto` means paragraphs if the file has several."""
    if unit == "auto":
        first_paragraphs = list(islice(_paragraph_rows(stream, name, stop_at_limit=True), 2))
        unit = "paragraphs" if len(first_paragraphs) == 2 else "lines"
        file_name = Path(name).name
        message = f"{file_name}: each of its {unit} is a row (data.text_unit)."
        summary = f"{{}}: each of their {unit} is a row. For one row a file, set data.text_unit=documents."
        report_of_file(logging.INFO, file_name, message, summary)
        stream.seek(0)
    if unit == "paragraphs":
        return _paragraph_rows(stream, name)
    return _line_rows(stream, name)


def _line_rows(stream: io.TextIOWrapper, name: str) -> Iterator[Row]:
    for number, line in enumerate(read_lines(stream, name), 1):
        if not line.isspace():
            yield Row(name, number, {"text": line.strip()})


def _paragraph_rows(stream: io.TextIOWrapper, name: str, stop_at_limit: bool = False) -> Iterator[Row]:
    """Yields the texts between empty lines. One that is too long is an error or, with `stop_at_limit`, the end."""
    lines: list[str] = []
    start = 0
    size = 0
    for number, line in enumerate(read_lines(stream, name), 1):
        if line.isspace():
            if lines:
                yield Row(name, start, {"text": "\n".join(lines)})
            lines = []
            size = 0
            continue
        if not lines:
            start = number
        lines.append(line.rstrip())
        size += len(line)
        if size > MAX_ROW_CHARACTERS:
            if stop_at_limit:
                return
            raise too_long_error(f"{name}, line {start}")
    if lines:
        yield Row(name, start, {"text": "\n".join(lines)})


def _read_gzip(path: Path) -> bytes:
    packed_bytes = path.stat().st_size
    with gzip.open(path) as file:
        # It is measured before it is held, so that a file past the limit costs no memory.
        size = 0
        while chunk := file.read(_GZIP_CHUNK_BYTES):
            size += len(chunk)
            check_unpacked_size(str(path), packed_bytes, size)
        file.seek(0)
        return file.read(size)
