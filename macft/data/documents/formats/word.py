"""Reads a Word file. mammoth turns it into plain HTML, with its lists, tables, text boxes and footnotes."""

import re
import zipfile
from pathlib import Path

from macft.data.documents.document import Content, UnreadableDocument
from macft.data.documents.formats.decoding import open_binary
from macft.data.documents.formats.html import html_content
from macft.files import MIB, readable

# mammoth holds the XML as a DOM, which takes some thirty times its size. This much is about a thousand pages.
MAX_XML_BYTES = 32 * MIB

# An old .doc file begins like this, and so does a .docx file that has a password.
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_UNREAD_PART = re.compile(r".*(media|embeddings|fonts)/")
_STYLE_MAP = """
p[style-name='Title'] => h1:fresh
p[style-name^='toc '] => !
"""


def read_word(path: Path, encoding: str) -> Content:
    """Reads the text as it stands with its tracked changes accepted. Comments, headers and footers are left out."""
    import mammoth

    with open_binary(path) as file:
        if file.read(len(_COMPOUND_FILE)) == _COMPOUND_FILE:
            raise UnreadableDocument("locked with a password, or in the old .doc format. Save as a plain .docx")
        with zipfile.ZipFile(file) as archive:
            xml_bytes = sum(part.file_size for part in archive.infolist() if not _UNREAD_PART.match(part.filename))
        if xml_bytes > MAX_XML_BYTES:
            raise UnreadableDocument(f"over the limit of {readable(MAX_XML_BYTES)} of XML, once unpacked")
        converted = mammoth.convert_to_html(
            file, style_map=_STYLE_MAP, include_embedded_style_map=False, convert_image=lambda image: []
        )
    return html_content(converted.value)
